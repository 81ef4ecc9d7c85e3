//! A grid of parameters: every combination of the values of `--param` and the rows of
//! `--param-file`.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use steprun_plan::message::{Notice, Refusal};

use super::dimension::{Dimension, check_name, is_whole_number};
use super::{MAX_ITEMS, MAX_TEXT_BYTES, table};
use crate::spec::parameter_variable;

/// Every combination of the values of a sweep's parameters. The combinations are not stored: each
/// is worked out from its number.
pub struct Grid {
    /// The sweep's parameters. From one item to the next, the last dimension changes fastest.
    dimensions: Vec<Dimension>,
}

impl Grid {
    /// Builds a sweep's grid of parameters. `flags` are the values of each `--param`. Remarks about
    /// the file of `--param-file` are added to `notices`.
    pub fn read(
        file: Option<&Path>,
        flags: &[String],
        notices: &mut Vec<Notice>,
    ) -> Result<Self, Refusal> {
        let mut grid = Self { dimensions: Vec::new() };
        if let Some(path) = file {
            grid.dimensions.push(table::read(path, notices)?);
        }
        for flag in flags {
            grid.dimensions.push(parse_flag(flag)?);
            grid.ensure_within_item_limit()?;
        }
        grid.ensure_names_differ()?;
        if grid.dimensions.iter().map(Dimension::longest_text).sum::<usize>() > MAX_TEXT_BYTES {
            return Err(Refusal::bad_flag("an item's values are past the limit of 127 KiB")
                .remedy("put long text in a file, and make the file's name the value"));
        }
        Ok(grid)
    }

    pub fn count(&self) -> usize {
        self.dimensions.iter().map(Dimension::row_count).fold(1, usize::saturating_mul)
    }

    /// Returns the parameters' names and values in the grid's combination with this number, from 1.
    pub fn parameters(&self, number: u32) -> Vec<(String, String)> {
        let mut parameters = Vec::new();
        let mut items_per_row = self.count();
        for dimension in &self.dimensions {
            items_per_row /= dimension.row_count();
            let row = (number as usize - 1) / items_per_row % dimension.row_count();
            let values = dimension.row(row).iter().cloned();
            parameters.extend(dimension.names.iter().cloned().zip(values));
        }
        parameters
    }

    fn ensure_within_item_limit(&self) -> Result<(), Refusal> {
        if self.count() <= MAX_ITEMS {
            return Ok(());
        }
        let sizes: Vec<String> =
            self.dimensions.iter().map(|dimension| dimension.row_count().to_string()).collect();
        let sizes = sizes.join(" by ");
        Err(Refusal::bad_flag(format!("a grid of {sizes} is past the limit of {MAX_ITEMS} items"))
            .remedy("give fewer values, or list the combinations that you want in --param-file"))
    }

    /// Refuses two parameters that would have the same environment variable.
    fn ensure_names_differ(&self) -> Result<(), Refusal> {
        let mut name_by_variable = HashMap::new();
        for name in self.dimensions.iter().flat_map(|dimension| &dimension.names) {
            let variable = parameter_variable(name);
            let Some(earlier) = name_by_variable.insert(variable.clone(), name) else {
                continue;
            };
            let cause = if earlier == name {
                format!("the parameter {name} is given twice")
            } else {
                format!("the parameters {earlier} and {name} would both be in {variable}")
            };
            return Err(Refusal::bad_flag(cause)
                .remedy("give each parameter a name of its own, with all its values in one list"));
        }
        Ok(())
    }
}

/// Parses `NAME=VALUE,VALUE,...`, the value of one `--param`.
fn parse_flag(flag: &str) -> Result<Dimension, Refusal> {
    parse_assignment(flag).map_err(|cause| {
        Refusal::bad_flag(format!("--param {flag:.80}: {cause}"))
            .detail("write a name and its values, as in lr=0.1,1e-3 or seed=1-10 or size=0-64:8")
            .remedy(r#"a value in double quotes is taken as it is: --param 'x="64,64","1-3",""'"#)
    })
}

fn parse_assignment(flag: &str) -> Result<Dimension, String> {
    let (name, list) = flag.split_once('=').ok_or("there is no = after the name")?;
    check_name(name)?;
    let mut values = Vec::new();
    for entry in split_outside_quotes(list)? {
        if let Some(quoted) = entry.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            values.push(quoted.to_owned());
        } else if entry.is_empty() {
            return Err("a value is missing; the list must have no spaces".into());
        } else if let Some((first, last, stride)) = as_range(entry) {
            let room = MAX_ITEMS.saturating_sub(values.len());
            values.extend(expand_range(first, last, stride, room)?);
        } else {
            values.push(entry.to_owned());
        }
    }
    let mut seen = HashSet::new();
    for value in &values {
        if !seen.insert(value) {
            return Err(format!("the value {value:.40} is given twice"));
        }
    }
    Ok(Dimension { names: vec![name.into()], values })
}

/// Splits the list of a `--param`'s values at its commas. An entry that starts with a double quote
/// runs to the next quote.
fn split_outside_quotes(list: &str) -> Result<Vec<&str>, &'static str> {
    let mut entries = Vec::new();
    let mut rest = list;
    loop {
        let length = match rest.strip_prefix('"') {
            Some(inside) => inside.find('"').ok_or("a double quote is not closed")? + 2,
            None => rest.find(',').unwrap_or(rest.len()),
        };
        let (entry, after) = rest.split_at(length);
        entries.push(entry);
        if after.is_empty() {
            return Ok(entries);
        }
        rest = after.strip_prefix(',').ok_or("a closing quote must be followed by a comma")?;
    }
}

/// Returns the three numbers of `FIRST-LAST` or `FIRST-LAST:STRIDE`, as they are written.
fn as_range(entry: &str) -> Option<(&str, &str, &str)> {
    let (range, stride) = entry.split_once(':').unwrap_or((entry, "1"));
    let (first, last) = range.split_once('-')?;
    if [first, last, stride].into_iter().all(is_whole_number) {
        Some((first, last, stride))
    } else {
        None
    }
}

/// Lists the numbers of a range in `--param`, unless there are more than `room`. All have at least
/// as many digits as the first, so `007-009` keeps its zeros.
fn expand_range(first: &str, last: &str, stride: &str, room: usize) -> Result<Vec<String>, String> {
    let too_many = format!("the limit is {MAX_ITEMS} items");
    let (Ok(start), Ok(end), Ok(stride)) =
        (first.parse::<usize>(), last.parse::<usize>(), stride.parse::<usize>())
    else {
        return Err(too_many);
    };
    if start > end || stride == 0 {
        return Err(format!("the range from {first} to {last} has no value"));
    }
    if (end - start) / stride >= room {
        return Err(too_many);
    }
    let width = first.len();
    Ok((start..=end).step_by(stride).map(|number| format!("{number:0>width$}")).collect())
}
