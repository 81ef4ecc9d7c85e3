//! The values of a sweep's item, and the placeholders that stand for them on the command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::{Deserialize, Serialize};
use steprun_plan::message::printable;

/// The variable that gives an item's text to its tasks.
pub const ITEM_VARIABLE: &str = "STEPRUN_ITEM";

/// An item's label is cut off after this many characters, so that it fits a table or a log.
const MAX_LABEL_CHARS: usize = 100;

/// What makes one item of a sweep differ from the other items.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ItemValues {
    /// The item's number: its index in `--array`, its line in a file, or its place in a grid.
    pub index: u32,
    pub content: ItemContent,
}

/// What an item of a sweep has besides its number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ItemContent {
    /// An item of `--array` has only its number.
    Number,
    /// A line of the `--each-line` file, without its line ending.
    Line(OsString),
    /// The name and value of each parameter of a grid.
    Parameters(Vec<(String, String)>),
}

impl ItemValues {
    /// Returns the value of `STEPRUN_ITEM`: the number, the line, or text such as `lr=0.1 seed=2`.
    pub fn text(&self) -> OsString {
        match &self.content {
            ItemContent::Number => self.index.to_string().into(),
            ItemContent::Line(line) => line.clone(),
            ItemContent::Parameters(parameters) => {
                let assignments = parameters.iter().map(|(name, value)| format!("{name}={value}"));
                assignments.collect::<Vec<_>>().join(" ").into()
            }
        }
    }

    /// Returns the names and values of the item's parameters. Only the items of a grid have any.
    pub fn parameters(&self) -> &[(String, String)] {
        match &self.content {
            ItemContent::Parameters(parameters) => parameters,
            ItemContent::Number | ItemContent::Line(_) => &[],
        }
    }

    /// Returns the word for this kind of item in messages: "line" or "item".
    pub fn noun(&self) -> &'static str {
        match self.content {
            ItemContent::Line(_) => "line",
            ItemContent::Number | ItemContent::Parameters(_) => "item",
        }
    }

    /// Returns a name for the item, such as `line 3`, which other users of the machine may read.
    pub fn public_label(&self) -> String {
        format!("{} {}", self.noun(), self.index)
    }

    /// Returns a name that includes the item's text, such as `item 3: lr=0.1 seed=2`. The text may
    /// be secret, so this name is only for the sweep's owner.
    pub fn label(&self) -> String {
        match self.content {
            ItemContent::Number => self.public_label(),
            _ => format!("{}: {}", self.public_label(), self.short_text()),
        }
    }

    /// Returns what `--label` puts before each line of the item's output, such as `[3] `.
    pub fn output_prefix(&self) -> String {
        match self.content {
            ItemContent::Parameters(_) => format!("[{} {}] ", self.index, self.short_text()),
            _ => format!("[{}] ", self.index),
        }
    }

    fn short_text(&self) -> String {
        printable(&format!("{:.MAX_LABEL_CHARS$}", self.text().to_string_lossy()))
    }

    /// Returns the item's placeholders. `chosen_mark` is the text of `--placeholder`, if any.
    pub fn placeholders(&self, chosen_mark: Option<&str>) -> Placeholders {
        let ItemContent::Parameters(parameters) = &self.content else {
            return Placeholders(vec![Placeholder {
                mark: chosen_mark.unwrap_or("{}").into(),
                variable: ITEM_VARIABLE.into(),
                value: self.text(),
            }]);
        };
        let opening = chosen_mark.unwrap_or("{");
        let closing = chosen_mark.unwrap_or("}");
        let placeholders = parameters.iter().map(|(name, value)| Placeholder {
            mark: format!("{opening}{name}{closing}"),
            variable: parameter_variable(name),
            value: value.into(),
        });
        Placeholders(placeholders.collect())
    }
}

/// Returns the name of the variable that has a parameter's value: `STEPRUN_PARAM_BATCH_SIZE` for
/// `batch-size`.
pub fn parameter_variable(name: &str) -> String {
    let upper_case = name.to_ascii_uppercase();
    format!("STEPRUN_PARAM_{}", upper_case.replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
}

/// A piece of text on a sweep's command line that is replaced by one of an item's values.
#[derive(Clone, Debug)]
pub struct Placeholder {
    /// The text that is replaced, such as `{}` or `{lr}`. It is never empty.
    pub mark: String,
    /// The environment variable in which the tasks of a sweep's item find the value of this
    /// placeholder.
    pub variable: String,
    pub value: OsString,
}

/// A part of a word of the command line, as [`Placeholders::split`] divides the word.
pub enum WordPart<'a> {
    /// Text outside any placeholder, which is the same for every item of a sweep.
    Literal(&'a [u8]),
    Placeholder(&'a Placeholder),
}

/// All the placeholders of one item of a sweep, such as `{lr}`, with their values. Every item of
/// the sweep has the same placeholders, with other values.
#[derive(Clone, Debug)]
pub struct Placeholders(Vec<Placeholder>);

impl Placeholders {
    pub fn all(&self) -> &[Placeholder] {
        &self.0
    }

    /// Divides `word` into its placeholders and the text around them.
    pub fn split<'a>(&'a self, word: &'a OsStr) -> Vec<WordPart<'a>> {
        let bytes = word.as_bytes();
        let mut parts = Vec::new();
        let mut literal_start = 0;
        let mut offset = 0;
        while offset < bytes.len() {
            let rest = &bytes[offset..];
            let Some(found) = self.0.iter().find(|it| rest.starts_with(it.mark.as_bytes())) else {
                offset += 1;
                continue;
            };
            parts.push(WordPart::Literal(&bytes[literal_start..offset]));
            parts.push(WordPart::Placeholder(found));
            offset += found.mark.len();
            literal_start = offset;
        }
        parts.push(WordPart::Literal(&bytes[literal_start..]));
        parts
    }

    /// Returns each placeholder that occurs in `word`, as often as it occurs.
    pub fn found_in<'a>(&'a self, word: &'a OsStr) -> Vec<&'a Placeholder> {
        let mut found = Vec::new();
        for part in self.split(word) {
            if let WordPart::Placeholder(placeholder) = part {
                found.push(placeholder);
            }
        }
        found
    }

    /// Whether any placeholder occurs in `word`.
    pub fn occur_in(&self, word: impl AsRef<OsStr>) -> bool {
        !self.found_in(word.as_ref()).is_empty()
    }

    /// Whether `word` is one placeholder and nothing else.
    pub fn is_whole_word(&self, word: impl AsRef<OsStr>) -> bool {
        self.0.iter().any(|placeholder| word.as_ref() == placeholder.mark.as_str())
    }

    /// Returns `word` with each placeholder replaced by its value. A value that itself looks like a
    /// placeholder is left as it is.
    pub fn fill(&self, word: impl AsRef<OsStr>) -> OsString {
        let mut filled = Vec::new();
        for part in self.split(word.as_ref()) {
            match part {
                WordPart::Literal(bytes) => filled.extend(bytes),
                WordPart::Placeholder(placeholder) => filled.extend(placeholder.value.as_bytes()),
            }
        }
        OsString::from_vec(filled)
    }
}
