//! Fuzzes the parsers for `--export`, the output of a task prolog, `--multi-prog` files, and the
//! file name patterns of `--output`.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use steprun::exec::launch::export::{self, Environment};
use steprun::exec::launch::multi_prog::MultiProg;
use steprun::spec::targets::{Names, Target};
use steprun_plan::node::visibility::Variable;

use crate::support::assert_printable;

fn planned() -> [Variable; 2] {
    [("CUDA_VISIBLE_DEVICES", Some("1".into())), ("HIP_VISIBLE_DEVICES", None)]
}

fn inherited() -> Environment {
    let pairs = [("A", "1"), ("B", "2"), ("SLURM_JOB_ID", "7"), ("HIP_VISIBLE_DEVICES", "0")];
    Environment::from_pairs(pairs.map(|(name, value)| (name, Some(value)))).unwrap()
}

/// Checks that a task's environment has each name only once, and still has the GPU variables as the
/// plan set them.
fn check_environment(base: &Environment, changes: &Environment) {
    let mut names = HashSet::new();
    let merged = base.with(changes.clone());
    for entry in merged.strings().map(|entry| entry.to_bytes()) {
        let name = entry.split(|&byte| byte == b'=').next().unwrap();
        assert!(!name.is_empty() && name != entry && names.insert(name), "{entry:?}");
    }
    assert!(merged.strings().any(|entry| entry == c"CUDA_VISIBLE_DEVICES=1"));
    assert!(!names.contains(&b"HIP_VISIBLE_DEVICES"[..]));
}

pub fn export(input: &[u8]) {
    let mut environment = inherited();
    if environment.export(OsStr::from_bytes(input), &planned()).is_ok() {
        check_environment(&environment, &Environment::from_pairs(planned()).unwrap());
        assert!(environment.get("SLURM_JOB_ID").is_some());
        assert!(environment.get("A").is_none() || input.contains(&b'A') || input.contains(&b'a'));
    }
}

pub fn prolog(input: &[u8]) {
    let mut changes = Environment::from_pairs(planned()).unwrap();
    if let Ok(printed) = export::apply_prolog_lines(input, &mut changes, &planned()) {
        check_environment(&inherited(), &changes);
        assert!(printed.len() <= input.len().min(4096));
    }
}

pub fn multi_prog(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for tasks in [1, 4] {
        let file = match MultiProg::parse("file", &text, tasks) {
            Ok(file) => file,
            Err(refusal) => {
                assert_printable(&refusal.to_string());
                continue;
            }
        };
        // A --multi-prog command that is written out again with every character quoted must parse
        // to the same words.
        let command = file.command(tasks - 1);
        let line: String = command.iter().map(|word| quoted(word)).collect();
        assert!(!command.is_empty());
        assert_eq!(MultiProg::parse("file", &format!("0 {line}"), 1).unwrap().command(0), command);
    }
}

/// Returns a word for a `--multi-prog` file with each character quoted separately, followed by a
/// space.
fn quoted(word: &OsStr) -> String {
    let mut text = String::new();
    for character in word.to_str().unwrap().chars() {
        match character {
            '\'' => text += "\\'",
            _ => text += &format!("'{character}'"),
        }
    }
    text + "'' "
}

fn count_slashes(name: &[u8]) -> usize {
    name.iter().filter(|&&byte| byte == b'/').count()
}

pub fn pattern(input: &[u8]) {
    let pattern = match Target::parse("--output", Some(OsStr::from_bytes(input))) {
        Ok(Target::File(pattern)) => pattern,
        Ok(_) => return,
        Err(refusal) => return assert_printable(&refusal.to_string()),
    };
    let array = Some(("6", "11"));
    let names = Names { job: "7", step: "0.1", name: "a/b", node_rank: 2, array, item: None };
    let [first, second] = [1, 10].map(|rank| pattern.expand(&names, rank).into_os_string());
    assert_eq!(first != second, pattern.is_per_task());
    assert!(!first.is_empty());
    assert_eq!(count_slashes(first.as_bytes()), count_slashes(input));
}
