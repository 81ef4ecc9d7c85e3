//! Runs the commands of `docs/lab.md` as they are written, as two users on eight stand-in GPUs.

use support::{isolated, project};

use crate::on_gpus;

/// Shell commands that make stand-ins for the programs that the page runs. They also define
/// `shows`, which succeeds if each pattern on its input matches a line of the file `out`.
const SET_UP: &str = r#"
    echo '#!/bin/sh
    . ./functions; use 0 5; until_exists end' >notebook
    echo '#!/bin/sh
    . ./functions; echo training "$@"; use $STEPRUN_GPUS 3; until_exists end' >train
    chmod 755 notebook train; install -d -o 7001 home7001; install -d -o 7002 home7002
    shows() { while read -r line; do grep -qxE -- "$line" out || return 1; done; }
    fail() { cat out >&2; touch end; exit 1; }
"#;

/// Turns a line of output that the page shows into a pattern for `grep -E`. `...` stands for any
/// text, and a space for any number of spaces.
fn pattern(shown: &str) -> String {
    let words: Vec<&str> = shown.split_whitespace().collect();
    let line = words.join(" +").replace("...", ".*");
    line.replace(['[', ']', '(', ')', '{', '}', '$', '\''], ".") + " *"
}

#[test]
#[ignore = "needs root and a C compiler"]
fn the_walk_for_a_lab_goes_as_its_page_says() {
    let page = std::fs::read_to_string(project("docs/lab.md")).unwrap();
    let page = page.replace("ada", "7001").replace("bob", "7002");
    let blocks = page.split("```shell-session\n").skip(1);
    let mut commands: Vec<(&str, &str, String)> = Vec::new();
    for line in blocks.flat_map(|rest| rest.split("```").next().unwrap().lines()) {
        match line.split_once("$ ") {
            Some((user, command)) => commands.push((user, command, String::new())),
            None => commands.last_mut().unwrap().2 += &format!(" '{}'", pattern(line)),
        }
    }
    let mut script = SET_UP.to_owned();
    for (user, command, shown) in &commands {
        let check = if shown.is_empty() { ":" } else { "shows" };
        script += &format!(
            "try() {{ as {user} env XDG_STATE_HOME=$PWD/home{user} sh -c '{command}' >out 2>&1 &&
                printf '%s\\n' {shown} | {check}; }}\n"
        );
        // A command that only looks, such as `stepctl steps`, is repeated until it matches, because
        // the effect of the command before it takes a moment.
        let only_looks = command.starts_with("stepctl") && !command.contains("cancel");
        script += if only_looks { "(until_true try) || fail\n" } else { "try || fail\n" };
    }
    script += "touch end; until_true '! stepctl steps | grep -q running'
        grep '\"status\":0' seeds.log | wc -l";
    isolated(|| drop(on_gpus(8, &script).prints(&["40"])));
}
