//! Applies one TOML config file on top of the defaults and of any config file that was read before.

use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use steprun_discover::input::check_utf8;
use steprun_plan::message::Refusal;
use steprun_plan::policy::Origin;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use super::Config;
use super::keys::{self, KEYS};

/// The no-break space and the curly quotes that text pasted from a web page has in place of TOML's
/// spaces and quotes.
const LOOKALIKES: &str = "\u{a0}‘’“”";

/// A config file that is being applied. Its text is kept to turn positions into line numbers.
struct ConfigFile<'a> {
    path: &'a Path,
    text: &'a str,
    origin: Origin,
}

/// Sets the config keys that `text` has, and then locks those in its `locked` list, so that no
/// later file, variable or flag can change them.
pub fn apply(config: &mut Config, path: &Path, text: &str, origin: Origin) -> Result<(), Refusal> {
    let file = ConfigFile { path, text, origin };
    let mut table = DeTable::parse(text).map_err(|error| file.syntax_fault(&error))?.into_inner();
    for value in table.values() {
        file.check_strings(value)?;
    }
    let locked = table.remove("locked");
    file.apply_table(config, "", table)?;
    if let Some(names) = locked {
        file.lock(config, names)?;
    }
    Ok(())
}

impl ConfigFile<'_> {
    /// Refuses a config value that contains a string whose bytes in the config file are not valid
    /// UTF-8.
    fn check_strings(&self, value: &Spanned<DeValue<'_>>) -> Result<(), Refusal> {
        match value.get_ref() {
            DeValue::String(text) => {
                check_utf8(text).map_err(|cause| self.fault(value.span(), cause))
            }
            DeValue::Array(list) => list.iter().try_for_each(|value| self.check_strings(value)),
            DeValue::Table(table) => table.values().try_for_each(|value| self.check_strings(value)),
            _ => Ok(()),
        }
    }

    /// Sets each key of a TOML table. `prefix` is the table's name with a dot, as in `gres.`, and
    /// is empty for the top level.
    fn apply_table(
        &self,
        config: &mut Config,
        prefix: &str,
        table: DeTable<'_>,
    ) -> Result<(), Refusal> {
        for (name, value) in table {
            let span = name.span();
            let name = format!("{prefix}{name}");
            if let Some(key) = keys::named(&name) {
                let has_changed = (key.set)(config, value.into())
                    .map_err(|error| self.value_fault(&name, span, &error))?;
                config.record_origin(key, has_changed, self.origin.clone())?;
            } else if keys::within(&name).next().is_none() {
                return Err(self
                    .fault(span, &format!("unknown key {name}"))
                    .remedy(known_keys(prefix)));
            } else if let DeValue::Table(inner) = value.into_inner() {
                self.apply_table(config, &format!("{name}."), inner)?;
            } else {
                return Err(
                    self.fault(span, &format!("{name} is a table; write [{name}] above its keys"))
                );
            }
        }
        Ok(())
    }

    /// Locks the keys in a config file's `locked` list, so that no later file, variable or flag can
    /// change them. The name of a TOML table locks all the table's keys.
    fn lock(&self, config: &mut Config, names: Spanned<DeValue<'_>>) -> Result<(), Refusal> {
        let span = names.span();
        let Ok(names) = Vec::<String>::deserialize(ValueDeserializer::from(names)) else {
            return Err(self.fault(span, "locked is a list of keys, as in [\"gres.inherit\"]"));
        };
        for name in names {
            let keys: Vec<_> = keys::named(&name).into_iter().chain(keys::within(&name)).collect();
            if keys.is_empty() {
                let cause = format!("cannot lock {name}: unknown key");
                return Err(self.fault(span, &cause).remedy(known_keys("")));
            }
            for key in keys {
                if config.locked_by(key.name).is_none() {
                    config.locks.push((key.name, self.path.to_owned()));
                }
            }
        }
        Ok(())
    }

    /// Returns the refusal for a value that the key `name` does not accept. `span` is the key's
    /// position in the file.
    fn value_fault(&self, name: &str, span: Range<usize>, error: &toml::de::Error) -> Refusal {
        let message = error.message();
        let refusal = self.fault(error.span().unwrap_or(span), &format!("{name}: {message}"));
        // TOML makes a key that was appended to the file a field of the last `[[gpu]]` table.
        if message.starts_with("unknown field") {
            return refusal.remedy("if the key is not a GPU's, move it above the first table");
        }
        refusal
    }

    /// Returns the refusal for a file that is not valid TOML. Common mistakes get a clearer
    /// message than the parser's own.
    fn syntax_fault(&self, error: &toml::de::Error) -> Refusal {
        let span = error.span().unwrap_or_default();
        let line = self.text.lines().nth(self.line_number(&span) - 1).unwrap_or_default();
        let mut before_comment = line.chars().take_while(|&character| character != '#');
        if let Some(lookalike) = before_comment.find(|&character| LOOKALIKES.contains(character)) {
            let cause = format!("{lookalike:?} is not a plain space or quote; type it again");
            return self.fault(span, &cause);
        }
        // The TOML parser takes an unquoted `none` or `task` for a misspelt `nan` or `true`.
        let message = error.message();
        if message.starts_with("invalid float") || message.starts_with("invalid boolean") {
            return self
                .fault(span, "a value must be quoted, unless it is a number, true or false");
        }
        // TOML does not allow the header `[gres]` after a key such as `gres.inherit`.
        if message.starts_with("duplicate key") && line.trim_start().starts_with('[') {
            let table = self.text.get(span.clone()).unwrap_or_default();
            let cause = format!("earlier lines already set {table}.KEY, or have [{table}]");
            let remedy = format!("move those keys below [{table}], each without \"{table}.\"");
            return self.fault(span, &cause).remedy(remedy);
        }
        self.fault(span, message)
    }

    /// Returns a refusal that names the file, and the line on which the bytes `span` start.
    fn fault(&self, span: Range<usize>, cause: &str) -> Refusal {
        Refusal::bad_config(format!(
            "{}, line {}: {cause}",
            self.path.display(),
            self.line_number(&span)
        ))
    }

    fn line_number(&self, span: &Range<usize>) -> usize {
        self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1
    }
}

/// Lists the valid keys whose names start with `prefix`, as the remedy for an unknown key.
fn known_keys(prefix: &str) -> String {
    let names: Vec<&str> = KEYS.iter().filter_map(|key| key.name.strip_prefix(prefix)).collect();
    match prefix.strip_suffix('.') {
        Some(table) => {
            format!("[{table}] has {}; top-level keys go above the first table", names.join(", "))
        }
        None => format!("the keys are locked, {}", names.join(", ")),
    }
}
