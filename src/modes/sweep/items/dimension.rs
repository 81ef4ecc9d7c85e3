//! One dimension of a grid of parameters, and the rules for the parameters' names.

/// Characters that would give a parameter's name another meaning in a placeholder, a file name
/// pattern, `--export` or a CSV file.
const NOT_IN_NAMES: &str = r#"{}%\=,;"'"#;

const NAME_RULE: &str =
    r#"a parameter's name starts with a letter or _, and has none of { } % \ = , ; " '"#;

/// Parameters whose values change together: one `--param`, or all the columns of `--param-file`.
pub struct Dimension {
    pub names: Vec<String>,
    /// The values of a sweep's parameters, row after row. Each row has one value for each
    /// parameter.
    pub values: Vec<String>,
}

impl Dimension {
    pub fn row_count(&self) -> usize {
        self.values.len() / self.names.len()
    }

    pub fn row(&self, row: usize) -> &[String] {
        &self.values[row * self.names.len()..][..self.names.len()]
    }

    /// Returns the most bytes that one row of parameter values adds to the text of a sweep's item,
    /// which is `name=value ...`.
    pub fn longest_text(&self) -> usize {
        let names: usize = self.names.iter().map(|name| name.len() + "= ".len()).sum();
        let rows = self.values.chunks(self.names.len());
        names + rows.map(|row| row.iter().map(String::len).sum()).max().unwrap_or(0)
    }
}

/// Returns the rule that `name` breaks, if it cannot be the name of a parameter.
pub fn check_name(name: &str) -> Result<(), &'static str> {
    let starts_well = name.starts_with(|first: char| first.is_alphabetic() || first == '_');
    let has_bad_character = name.contains(|c: char| c.is_control() || NOT_IN_NAMES.contains(c));
    if starts_well && !has_bad_character { Ok(()) } else { Err(NAME_RULE) }
}

/// Whether `text` is one or more digits and nothing else.
pub fn is_whole_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
