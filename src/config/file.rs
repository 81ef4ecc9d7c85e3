//! One config file, laid over what came before it.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, bail};
use serde::Deserialize;
use steprun_discover::input::check_utf8;
use steprun_plan::message::Refusal;
use steprun_plan::policy::Origin;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use super::Config;
use super::keys::{self, KEYS};

struct Source<'a> {
    path: &'a Path,
    text: &'a str,
    origin: Origin,
}

pub fn apply(config: &mut Config, path: &Path, text: &str, origin: Origin) -> Result<()> {
    let source = Source { path, text, origin };
    let mut table = DeTable::parse(text).map_err(|error| source.syntax_fault(&error))?.into_inner();
    table.values().try_for_each(|value| source.check_strings(value))?;
    let locked = table.remove("locked");
    source.apply_table(config, "", table)?;
    locked.map_or(Ok(()), |names| source.lock(config, names))
}

impl Source<'_> {
    fn check_strings(&self, value: &Spanned<DeValue<'_>>) -> Result<()> {
        match value.get_ref() {
            DeValue::String(text) => {
                Ok(check_utf8(text).map_err(|cause| self.fault(value.span(), cause))?)
            }
            DeValue::Array(list) => list.iter().try_for_each(|value| self.check_strings(value)),
            DeValue::Table(table) => table.values().try_for_each(|value| self.check_strings(value)),
            _ => Ok(()),
        }
    }

    fn apply_table(&self, config: &mut Config, prefix: &str, table: DeTable<'_>) -> Result<()> {
        for (name, value) in table {
            let (place, name) = (name.span(), format!("{prefix}{name}"));
            if let Some(key) = keys::named(&name) {
                let changed = (key.set)(config, value.into()).map_err(|error| {
                    let span = error.span().unwrap_or(place.clone());
                    self.fault(span, &format!("{name}: {}", error.message()))
                })?;
                config.note(key, changed, self.origin.clone())?;
            } else if keys::within(&name).next().is_none() {
                bail!(self.fault(place, &format!("unknown key {name}")).remedy(known(prefix)));
            } else if let DeValue::Table(inner) = value.into_inner() {
                self.apply_table(config, &format!("{name}."), inner)?;
            } else {
                bail!(
                    self.fault(place, &format!("{name} is a table; write [{name}] above its keys"))
                );
            }
        }
        Ok(())
    }

    fn lock(&self, config: &mut Config, names: Spanned<DeValue<'_>>) -> Result<()> {
        let place = names.span();
        let names = Vec::<String>::deserialize(ValueDeserializer::from(names)).map_err(|_| {
            self.fault(place.clone(), "locked is a list of keys, as in [\"gres.inherit\"]")
        })?;
        for name in names {
            let keys: Vec<_> = keys::named(&name).into_iter().chain(keys::within(&name)).collect();
            if keys.is_empty() {
                bail!(
                    self.fault(place, &format!("cannot lock {name}: unknown key"))
                        .remedy(known(""))
                );
            }
            for key in keys {
                if config.locked_by(key.name).is_none() {
                    config.locks.push((key.name, self.path.to_owned()));
                }
            }
        }
        Ok(())
    }

    /// The parser takes a bare `none` or `task` for a misspelt `nan` or `true`.
    fn syntax_fault(&self, error: &toml::de::Error) -> Refusal {
        let place = error.span().unwrap_or_default();
        // Text that was pasted from a page has quotes and spaces that only look like TOML's.
        let line = self.text.lines().nth(self.line_at(&place) - 1).unwrap_or_default();
        if let Some(c) = line.chars().take_while(|&c| c != '#').find(|c| "\u{a0}‘’“”".contains(*c))
        {
            return self
                .fault(place, &format!("{c:?} is not a plain space or quote; type it again"));
        }
        let cause = match error.message() {
            cause if cause.starts_with("invalid float") || cause.starts_with("invalid boolean") => {
                "a value must be quoted, unless it is a number, true or false"
            }
            cause => cause,
        };
        self.fault(place, cause)
    }

    fn fault(&self, place: Range<usize>, cause: &str) -> Refusal {
        Refusal::bad_config(format!(
            "{}, line {}: {cause}",
            self.path.display(),
            self.line_at(&place)
        ))
    }

    fn line_at(&self, place: &Range<usize>) -> usize {
        self.text.bytes().take(place.start).filter(|&byte| byte == b'\n').count() + 1
    }
}

fn known(prefix: &str) -> String {
    let names: Vec<&str> = KEYS.iter().filter_map(|key| key.name.strip_prefix(prefix)).collect();
    match prefix.strip_suffix('.') {
        Some(table) => {
            format!("[{table}] has {}; top-level keys go above the first table", names.join(", "))
        }
        None => format!("the keys are locked, {}", names.join(", ")),
    }
}
