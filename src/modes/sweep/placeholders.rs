//! The checks of a sweep's placeholders, which are made before any item starts. They refuse braces
//! that may mean something else, and any item that would be read as code or lead out of a directory.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use steprun_plan::message::Refusal;

use super::braces;
use super::items::Items;
use super::scripts::{self, Script, Variables};
use crate::render::shell_words;
use crate::spec::export_list::assignments;
use crate::spec::targets::{Names, Pattern, Target};
use crate::spec::{ItemFiles, ItemValues, OpenMode, Placeholder, Placeholders, StepSpec, WordPart};

/// Besides letters and digits, the characters that mean nothing to a shell inside a word.
const PLAIN_PUNCTUATION: &str = "%+,-./:=@_";

/// Checks every word of the command line that may have a placeholder against every item.
pub fn check(spec: &StepSpec, items: &Items) -> Result<(), Refusal> {
    let Some(first_item) = items.iter().next() else {
        return Ok(());
    };
    let chosen_mark = spec.sweep.placeholder.as_deref();
    let checker = Checker { spec, items, marks: first_item.placeholders(chosen_mark) };
    for word in words_with_placeholders(spec) {
        braces::check(&word.to_string_lossy(), &first_item, chosen_mark)?;
    }
    if let Some(list) = &spec.task.export {
        checker.check_export(list)?;
    }
    for script in scripts::find(&spec.command) {
        checker.check_script(&script)?;
    }
    if let Some(directory) = &spec.task.chdir
        && !checker.marks.is_whole_word(directory)
    {
        checker.ensure_stays_inside("--chdir", directory.as_ref())?;
    }
    checker.check_file("--input", spec.task.input.as_deref())?;
    checker.check_file("--output", spec.task.output.as_deref())?;
    checker.check_file("--error", spec.task.error.as_deref())
}

/// Returns the words of the command line in which placeholders are replaced.
pub fn words_with_placeholders(spec: &StepSpec) -> Vec<OsString> {
    let mut words = spec.command.clone();
    words.extend(spec.task.export.clone());
    words.extend(spec.task.input.clone());
    words.extend(spec.task.output.clone());
    words.extend(spec.task.error.clone());
    words.extend(spec.task.chdir.clone().map(OsString::from));
    words.extend(spec.step.job_name.clone().map(OsString::from));
    words
}

struct Checker<'a> {
    spec: &'a StepSpec,
    items: &'a Items,
    /// The placeholders of the sweep's first item. Every other item has the same placeholders, such
    /// as `{lr}`, with other values.
    marks: Placeholders,
}

impl Checker<'_> {
    fn placeholders_of(&self, item: &ItemValues) -> Placeholders {
        item.placeholders(self.spec.sweep.placeholder.as_deref())
    }

    /// Refuses a sweep's placeholder in the name of a variable in `--export`, where an item's value
    /// could choose which variable is set.
    fn check_export(&self, list: &OsStr) -> Result<(), Refusal> {
        let in_list = self.marks.found_in(list);
        let in_values: usize =
            assignments(list).iter().map(|(_, value)| self.marks.found_in(value).len()).sum();
        if in_values == in_list.len() {
            return Ok(());
        }
        let mark = &self.marks.all()[0].mark;
        Err(Refusal::bad_flag("in --export, a placeholder can only be in a variable's value")
            .remedy(format!("name the variable, as in --export=ALL,SEED={mark}")))
    }

    /// Refuses a sweep's item whose value, put in place of a placeholder in `script`, would change
    /// the meaning of that code.
    fn check_script(&self, script: &Script) -> Result<(), Refusal> {
        // With `sh -c {}`, each of the sweep's items is meant to be a script.
        if self.marks.is_whole_word(&script.code) || !self.marks.occur_in(&script.code) {
            return Ok(());
        }
        for item in self.items.iter() {
            let placeholders = self.placeholders_of(&item);
            let in_script = placeholders.found_in(script.code.as_ref());
            if let Some(placeholder) = in_script.iter().find(|it| !is_plain_word(&it.value)) {
                return Err(self.refuse_code(script, &item, placeholder));
            }
        }
        Ok(())
    }

    fn refuse_code(&self, script: &Script, item: &ItemValues, unsafe_one: &Placeholder) -> Refusal {
        let Placeholder { mark, variable, .. } = unsafe_one;
        let subject = if self.items.is_grid() {
            format!("{mark} of {}", item.public_label())
        } else {
            item.public_label()
        };
        let program = &script.program;
        let cause = format!("{subject} is not a plain word, and {program} would read it as code");
        let mut refusal = Refusal::bad_flag(cause).detail(item.label());
        if script.variables == Variables::MayBeDropped {
            refusal = refusal.detail(format!(
                "containers, sudo and login shells get {variable} only if it is passed on, \
                 as by docker's -e {variable}"
            ));
        }
        refusal.remedy(if let Some(expression) = script.expression_for(variable) {
            format!("in place of {mark}, use {expression}")
        } else if script.variables == Variables::Lost {
            let example = format!(r#"bash -c 'ssh HOST ls "${{{variable}@Q}}"'"#);
            format!("have a shell on this host quote the item, as in {example}")
        } else {
            let code = with_shell_variables(script, &self.marks);
            format!("write the script with the variable: {}", shell_words(&[code.into()]))
        })
    }

    /// Checks the file name that the sweep's items get from `--input`, `--output` or `--error`,
    /// once their values replace its placeholders.
    fn check_file(&self, flag: &str, name: Option<&OsStr>) -> Result<(), Refusal> {
        let Some(name) = name else { return Ok(()) };
        let Target::File(pattern) = Target::parse(flag, Some(name))? else { return Ok(()) };
        if self.marks.found_in(name).iter().any(|it| it.mark.contains(['%', '\\'])) {
            let cause = format!("in {flag}, a placeholder cannot have a % or a backslash");
            return Err(Refusal::bad_flag(cause).remedy("pick another mark, such as @@"));
        }
        // As with srun, the backslashes in a pattern are not part of the file's name.
        let bytes = name.as_bytes().iter().copied().filter(|&byte| byte != b'\\');
        let name = OsString::from_vec(bytes.collect());
        let is_input = flag == "--input";
        if !(is_input && self.marks.is_whole_word(&name)) {
            self.ensure_stays_inside(flag, &name)?;
        }
        if !is_input && self.spec.task.open_mode != Some(OpenMode::Append) {
            self.ensure_a_file_each(flag, &pattern)?;
        }
        Ok(())
    }

    /// Refuses a sweep's item whose value, put in place of a placeholder in `path`, would lead out
    /// of the directory that `path` names.
    fn ensure_stays_inside(&self, flag: &str, path: &OsStr) -> Result<(), Refusal> {
        if !self.marks.occur_in(path) {
            return Ok(());
        }
        let as_typed = count_ways_out(path);
        for item in self.items.iter() {
            if count_ways_out(&self.placeholders_of(&item).fill(path)) > as_typed {
                let cause = format!(
                    "{} would lead out of the directory in {flag}={}",
                    item.public_label(),
                    path.display()
                );
                return Err(Refusal::bad_flag(cause)
                    .detail(item.label())
                    .remedy("list paths with no leading / and no .., or name output files by %a"));
            }
        }
        Ok(())
    }

    /// Refuses two of a sweep's items whose values give them the same output file, which the second
    /// would empty.
    fn ensure_a_file_each(&self, flag: &str, pattern: &Pattern) -> Result<(), Refusal> {
        let mut files = ItemFiles::new(self.spec, self.marks.clone());
        if pattern.has_number_of_item() || !pattern.depends_on_values_of(&files) {
            return Ok(());
        }
        let name_template = self.spec.step.job_name.clone().unwrap_or_default();
        let directory_template = self.spec.task.chdir.clone().unwrap_or_default();
        let mut index_by_path: HashMap<PathBuf, u32> = HashMap::new();
        for item in self.items.iter() {
            files.placeholders = self.placeholders_of(&item);
            let step_name = files.placeholders.fill(&name_template);
            let names = Names {
                job: "0",
                step: "0",
                name: &step_name.to_string_lossy(),
                node_rank: 0,
                array: None,
                item: Some(&files),
            };
            let directory = files.placeholders.fill(&directory_template);
            let path = Path::new(".").join(directory).join(pattern.expand(&names, 0));
            if let Some(earlier) = index_by_path.insert(path, item.index) {
                let cause = format!(
                    "{}s {earlier} and {} would have the same file for {flag}",
                    item.noun(),
                    item.index
                );
                return Err(Refusal::bad_flag(cause)
                    .detail(item.label())
                    .remedy("add %a, the item's number, to the file's name"));
            }
        }
        Ok(())
    }
}

fn is_plain_word(value: &OsStr) -> bool {
    let Some(text) = value.to_str() else { return false };
    text.chars().all(|c| c.is_alphanumeric() || PLAIN_PUNCTUATION.contains(c))
}

/// Counts the ways in which a path can lead out of a directory: its `..` components, and a leading
/// slash.
fn count_ways_out(path: &OsStr) -> usize {
    let components = Path::new(path).components();
    components.filter(|it| matches!(it, Component::ParentDir | Component::RootDir)).count()
}

/// Rewrites a shell's script to read variables in place of placeholders, each quoted as its place
/// in the script requires.
fn with_shell_variables(script: &Script, placeholders: &Placeholders) -> String {
    let mut rewritten = String::new();
    let mut open_quote = None;
    for part in placeholders.split(script.code.as_ref()) {
        let variable = match part {
            WordPart::Placeholder(placeholder) => &placeholder.variable,
            WordPart::Literal(bytes) => {
                let text = String::from_utf8_lossy(bytes);
                open_quote = quote_open_after(&text, open_quote);
                rewritten += &text;
                continue;
            }
        };
        let expansion = if script.variables == Variables::MayBeDropped {
            // The shell's `:?` stops a script such as `rm -r out/$STEPRUN_ITEM` if a wrapper such
            // as `sudo` has dropped the variable.
            format!("${{{variable}:?}}")
        } else if open_quote == Some('"') {
            format!("${{{variable}}}")
        } else {
            format!("${variable}")
        };
        rewritten += &match open_quote {
            None => format!(r#""{expansion}""#),
            Some('"') => expansion,
            Some(_) => format!(r#"'"{expansion}"'"#),
        };
    }
    rewritten
}

/// Returns the quote that is open after a shell has read `text`, given the quote open before it.
fn quote_open_after(text: &str, mut open_quote: Option<char>) -> Option<char> {
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character == '\\' && open_quote != Some('\'') {
            characters.next();
        } else if open_quote == Some(character) {
            open_quote = None;
        } else if open_quote.is_none() && ['\'', '"'].contains(&character) {
            open_quote = Some(character);
        }
    }
    open_quote
}
