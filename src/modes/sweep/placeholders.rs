//! The checks, made before any item starts, that each placeholder is meant and that an item stays text.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use steprun_plan::message::Refusal;

use super::items::Items;
use super::scripts::{self, Environment, Script};
use crate::render::shell_words;
use crate::spec::OpenMode;
use crate::spec::StepSpec;
use crate::spec::export_list::assignments;
use crate::spec::placeholder::Placeholder;
use crate::spec::targets::{Names, Pattern, Target};

/// With letters and digits, the characters that mean nothing to a shell inside a word.
const PLAIN_PUNCTUATION: &str = "%+,-./:=@_";

pub fn check(spec: &StepSpec, items: &Items) -> Result<()> {
    let placeholder = spec.sweep.placeholder();
    if spec.sweep.placeholder.is_none() {
        for word in words_with_placeholders(spec) {
            ensure_braces_are_clear(&word.to_string_lossy())?;
        }
    }
    if let Some(list) = &spec.task.export {
        ensure_only_in_values(list, &placeholder)?;
    }
    for script in scripts::find(&spec.command) {
        ensure_no_item_is_code(&script, &placeholder, items)?;
    }
    if let Some(directory) = &spec.task.chdir {
        ensure_inside("--chdir", directory.as_ref(), true, &placeholder, items)?;
    }
    let task = &spec.task;
    let files = [("--input", &task.input), ("--output", &task.output), ("--error", &task.error)];
    for (flag, name) in files {
        let Some(name) = name else { continue };
        let Target::File(pattern) = Target::parse(flag, Some(name))? else { continue };
        if placeholder.as_str().contains(['%', '\\']) && placeholder.is_in(name) {
            let cause = format!("in {flag}, a placeholder cannot have a % or a backslash");
            return Err(Refusal::bad_flag(cause).remedy("pick another, such as @@").into());
        }
        let is_input = flag == "--input";
        let without_backslashes = name.as_bytes().iter().copied().filter(|&it| it != b'\\');
        let name = Vec::from_iter(without_backslashes);
        ensure_inside(flag, OsStr::from_bytes(&name), is_input, &placeholder, items)?;
        if !is_input && task.open_mode != Some(OpenMode::Append) {
            ensure_a_file_each(flag, &pattern, spec, items)?;
        }
    }
    Ok(())
}

fn words_with_placeholders(spec: &StepSpec) -> Vec<OsString> {
    let task = &spec.task;
    let mut words = spec.command.clone();
    words.extend(
        [&task.export, &task.input, &task.output, &task.error].into_iter().flatten().cloned(),
    );
    words.extend(task.chdir.clone().map(OsString::from));
    words.extend(spec.step.job_name.clone().map(OsString::from));
    words
}

/// Refuses `{}` inside other braces, as in JSON, and the replacement strings of GNU parallel.
fn ensure_braces_are_clear(word: &str) -> Result<(), Refusal> {
    const REMEDY: &str = "to leave all braces alone, pick another mark for the item, as in \
        --placeholder=@@";
    // For each brace that is still open: where it is, and whether `{}` has come since.
    let mut open: Vec<(usize, bool)> = Vec::new();
    for (at, brace) in word.match_indices(['{', '}']) {
        if brace == "{" {
            open.push((at, false));
            continue;
        }
        let Some((start, has_placeholder)) = open.pop() else { continue };
        let inside = &word[start + 1..at];
        if has_placeholder {
            let cause =
                format!("in {word:.80}, {{}} is inside other braces, and may not mean the item");
            return Err(Refusal::bad_flag(cause).remedy(REMEDY));
        } else if inside.is_empty() {
            if let Some((_, outer_has_placeholder)) = open.last_mut() {
                *outer_has_placeholder = true;
            }
        } else if is_of_gnu_parallel(inside) && !word[..start].ends_with('$') {
            let cause =
                format!("{{{inside:.40}}} is a placeholder of GNU parallel, not of steprun");
            return Err(Refusal::bad_flag(cause)
                .detail("{} is the whole item, and $STEPRUN_ITEM_INDEX is its number")
                .detail(
                    r#"a shell can take an item apart, as in sh -c 'echo "${STEPRUN_ITEM%.*}"'"#,
                )
                .remedy(REMEDY));
        }
    }
    Ok(())
}

/// Whether GNU parallel would replace these characters and the braces around them.
fn is_of_gnu_parallel(inside: &str) -> bool {
    let column = inside.strip_prefix('-').unwrap_or(inside);
    let modifier = match column.starts_with(|first| ('1'..='9').contains(&first)) {
        true => column.trim_start_matches(|it: char| it.is_ascii_digit()),
        false => inside,
    };
    let is_perl = modifier.len() > 1 && modifier.starts_with('=') && modifier.ends_with('=');
    is_perl || ["", ".", "/", "//", "/."].contains(&modifier) || ["#", "%"].contains(&inside)
}

/// An item may be in a variable's value, and cannot choose which variables are set.
fn ensure_only_in_values(list: &OsStr, placeholder: &Placeholder) -> Result<(), Refusal> {
    let in_values = assignments(list).into_iter().map(|(_, value)| placeholder.count_in(value));
    if in_values.sum::<usize>() == placeholder.count_in(list) {
        return Ok(());
    }
    let mark = placeholder.as_str();
    Err(Refusal::bad_flag(format!("in --export, {mark} can only be in a variable's value"))
        .remedy(format!("name the variable, as in --export=ALL,SEED={mark}")))
}

fn ensure_no_item_is_code(
    script: &Script,
    placeholder: &Placeholder,
    items: &Items,
) -> Result<(), Refusal> {
    // With `sh -c {}`, each item is meant to be a script.
    if script.code == placeholder.as_str() || !placeholder.is_in(&script.code) {
        return Ok(());
    }
    let Some(&index) = items.indices.iter().find(|&&index| !is_plain_word(&items.text(index)))
    else {
        return Ok(());
    };
    let program = &script.program;
    let cause = format!("line {index} is not a plain word, and {program} would read it as code");
    let mut refusal = Refusal::bad_flag(cause).detail(quote_line(items, index));
    if script.environment == Environment::MayBeDropped {
        refusal = refusal.detail(
            "containers, sudo and login shells get STEPRUN_ITEM only if it is passed on, \
             as by docker's -e STEPRUN_ITEM",
        );
    }
    Err(refusal.remedy(remedy_for(script, placeholder)))
}

/// The remedy must not be a script that runs with an empty item, such as `rm -r out/`.
fn remedy_for(script: &Script, placeholder: &Placeholder) -> String {
    if let Some(variable) = script.variable {
        return format!("in place of {}, use {variable}", placeholder.as_str());
    }
    let (word, in_quotes) = match script.environment {
        Environment::Kept => ("$STEPRUN_ITEM", "${STEPRUN_ITEM}"),
        Environment::MayBeDropped => ("${STEPRUN_ITEM:?}", "${STEPRUN_ITEM:?}"),
        Environment::Remote => {
            let example = r#"bash -c 'ssh HOST ls "${STEPRUN_ITEM@Q}"'"#;
            return format!("have a shell on this host quote the item, as in {example}");
        }
    };
    let code = with_shell_variable(&script.code, placeholder, word, in_quotes);
    format!("write the script with the variable: {}", shell_words(&[code.into()]))
}

fn is_plain_word(text: &OsStr) -> bool {
    text.to_str().is_some_and(|text| {
        text.chars().all(|it| it.is_alphanumeric() || PLAIN_PUNCTUATION.contains(it))
    })
}

/// Rewrites a shell's script to read the item from its variable, quoted as each place needs.
/// The variable is spelled `word` where it gets quotes of its own, and otherwise `in_quotes`.
fn with_shell_variable(
    script: &str,
    placeholder: &Placeholder,
    word: &str,
    in_quotes: &str,
) -> String {
    let mut pieces = script.split(placeholder.as_str()).peekable();
    let mut rewritten = String::new();
    let mut open_quote = None;
    while let Some(piece) = pieces.next() {
        rewritten += piece;
        let mut characters = piece.chars();
        while let Some(character) = characters.next() {
            match (character, open_quote) {
                ('\\', None | Some('"')) => drop(characters.next()),
                ('\'' | '"', None) => open_quote = Some(character),
                _ if open_quote == Some(character) => open_quote = None,
                _ => {}
            }
        }
        if pieces.peek().is_some() {
            rewritten += &match open_quote {
                None => format!(r#""{word}""#),
                Some('"') => in_quotes.into(),
                Some(_) => format!(r#"'"{word}"'"#),
            };
        }
    }
    rewritten
}

/// Refuses an item that would lead out of the directory that `name` gives. Where the item
/// `may_be_whole_path` and is all of `name`, there is no such directory.
fn ensure_inside(
    flag: &str,
    name: &OsStr,
    may_be_whole_path: bool,
    placeholder: &Placeholder,
    items: &Items,
) -> Result<(), Refusal> {
    if !placeholder.is_in(name) || (may_be_whole_path && name == placeholder.as_str()) {
        return Ok(());
    }
    let as_typed = ways_out(name);
    for &index in &items.indices {
        if ways_out(&placeholder.fill(name, &items.text(index))) > as_typed {
            let cause = format!(
                "line {index} would lead out of the directory in {flag}={}",
                name.display()
            );
            return Err(Refusal::bad_flag(cause)
                .detail(quote_line(items, index))
                .remedy("list paths with no leading / and no .., or name output files by %a"));
        }
    }
    Ok(())
}

/// Counts the `..` components of a path, and its leading slash.
fn ways_out(path: &OsStr) -> usize {
    let components = Path::new(path).components();
    components.filter(|it| matches!(it, Component::ParentDir | Component::RootDir)).count()
}

/// Refuses two items whose text gives them the same output file, which the second would empty.
fn ensure_a_file_each(
    flag: &str,
    pattern: &Pattern,
    spec: &StepSpec,
    items: &Items,
) -> Result<(), Refusal> {
    let mut item = crate::spec::ItemFiles::new(spec, OsString::new());
    if pattern.has_number_of_item() || !pattern.depends_on_text_of(&item) {
        return Ok(());
    }
    let name_template = spec.step.job_name.clone().unwrap_or_default();
    let directory_template = spec.task.chdir.clone().unwrap_or_default();
    let mut index_by_path: HashMap<PathBuf, u32> = HashMap::new();
    for &index in &items.indices {
        item.text = items.text(index);
        let name = item.placeholder.fill(&name_template, &item.text);
        let name = &name.to_string_lossy();
        let names =
            Names { job: "0", step: "0", name, node_rank: 0, array: None, item: Some(&item) };
        let directory = item.placeholder.fill(&directory_template, &item.text);
        let path = Path::new(".").join(directory).join(pattern.expand(&names, 0));
        if let Some(earlier) = index_by_path.insert(path, index) {
            let cause = format!("lines {earlier} and {index} would have the same file for {flag}");
            return Err(Refusal::bad_flag(cause)
                .detail(quote_line(items, index))
                .remedy("add %a to the file's name"));
        }
    }
    Ok(())
}

fn quote_line(items: &Items, index: u32) -> String {
    format!("line {index}: {:.200}", items.text(index).to_string_lossy())
}
