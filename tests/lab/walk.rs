//! Runs the commands of `docs/lab.md` as they are written, by two users on eight stand-in GPUs.

use support::{isolated, project};

use crate::on_gpus;

/// Makes the programs that `docs/lab.md` runs, and defines the shell functions that check the page.
/// `train` and `jupyter` use their GPU until the file `end` exists. `docker` stands in for Docker,
/// and lists the GPUs that its `--gpus` option names. `shows` succeeds if each pattern on its input
/// matches a whole line of the file `out`.
const SET_UP: &str = r#"
    cat >train <<'END'
#!/bin/sh
. ./functions; echo training "$@"; use $STEPRUN_GPUS 3; until_exists end
END
    cat >evaluate <<'END'
#!/bin/sh
touch evaluated
END
    cat >bin/jupyter <<'END'
#!/bin/sh
. ./functions; echo 'Jupyter Server is running at http://localhost:8888/lab?token=0'
trap 'rm /dev/shm/use*.$$; exit' TERM
use ${STEPRUN_GPUS:-$CUDA_VISIBLE_DEVICES} 5; until_exists end
END
    cat >bin/docker <<'END'
#!/bin/sh
[ "$1" != info ] || echo '{"CPUSet": true, "MemoryLimit": true}'
for word; do case $word in device=GPU-*) echo "GPU 0: Tesla T4 (UUID: ${word#device=})" ;; esac; done
END
    mkdir /dev/pts; mount -t devpts -o ptmxmode=666 none /dev/pts; ln -s pts/ptmx /dev/ptmx
    chmod 755 train evaluate bin/jupyter bin/docker
    install -d -o 7001 home7001; install -d -o 7002 home7002
    retry() { for _ in $(seq 1200); do ! try || return 0; sleep 0.1; done; return 1; }
    shows() { while read -r line; do grep -qxE -- "$line" out || return 1; done; }
    fail() { echo "$1 printed:" >&2; cat out >&2; touch end; exit 1; }
"#;

/// Shell code that lets all the steps of `docs/lab.md` end. It then prints how many items of that
/// page's parameter sweep succeeded, and whether the last step of its `--dependency` chain ran.
const FINISH: &str = r#"
    touch end; until_true '[ $(stepctl steps | wc -l) = 1 ]'
    grep -c '"status":0' grid.log; ls evaluated
"#;

/// One command that `docs/lab.md` shows.
#[derive(Default)]
struct Example {
    /// The uid of the user whom the manual shows in the command's prompt.
    user: String,
    command: String,
    /// The lines that the manual shows after `> `, which are typed into the command.
    typed: Vec<String>,
    /// A regular expression for each line of output that the manual shows.
    patterns: Vec<String>,
}

fn examples(page: &str) -> Vec<Example> {
    let mut examples: Vec<Example> = Vec::new();
    for block in page.split("```shell-session\n").skip(1) {
        for line in block.split("```").next().unwrap().lines() {
            if let Some(typed) = line.strip_prefix("> ") {
                examples.last_mut().unwrap().typed.push(typed.into());
            } else if let Some((user, command)) = line.split_once("$ ") {
                let example =
                    Example { user: user.into(), command: command.into(), ..Example::default() };
                examples.push(example);
            } else {
                examples.last_mut().unwrap().patterns.push(pattern(line));
            }
        }
    }
    examples
}

/// Turns a line of output from the manual into a regular expression. `...` stands for any text, and
/// a run of spaces for any number of spaces.
fn pattern(shown: &str) -> String {
    let words: Vec<String> = shown
        .split_whitespace()
        .map(|word| word.replace(['[', ']', '(', ')', '{', '}', '$', '?', '\''], "."))
        .collect();
    words.join(" +").replace("...", ".*") + " *"
}

impl Example {
    /// Returns shell code that runs this example's command, and exits if the output differs from
    /// what the manual shows.
    fn script(&self) -> String {
        let Self { user, command, .. } = self;
        // If the manual's example types input into the command, run the command under `script(1)`,
        // which gives it a terminal.
        let shell = if self.typed.is_empty() { "sh -c" } else { "script -qe /dev/null -c" };
        let mut run =
            format!("as {user} env XDG_STATE_HOME=$PWD/home{user} {shell} '{command}' >out 2>&1");
        if !self.typed.is_empty() {
            // The shell's terminal puts a prompt or control characters before each line of output.
            let clean = r"sed -i 's/\r$//; s/.*\r//; s/.*[$] //' out";
            run = format!("printf '%s\\n' {} | {run} && {clean}", quoted(&self.typed));
        }
        if !self.patterns.is_empty() {
            run += &format!(" && printf '%s\\n' {} | shows", quoted(&self.patterns));
        }
        // A read-only `stepctl` command is retried until its output matches the manual's, since the
        // steps before it take a moment to start.
        let only_looks = ["gpus", "logs", "steps", "usage"]
            .iter()
            .any(|subcommand| command.starts_with(&format!("stepctl {subcommand}")));
        let attempt = if only_looks { "retry" } else { "try" };
        format!("try() {{ {run}; }}\n{attempt} || fail '{command}'\n")
    }
}

fn quoted(lines: &[String]) -> String {
    lines.iter().map(|line| format!("'{line}' ")).collect()
}

#[test]
#[ignore = "needs root and a C compiler"]
fn the_walk_for_a_lab_goes_as_its_page_says() {
    let page = std::fs::read_to_string(project("docs/lab.md")).unwrap();
    let page = page.replace("ada", "7001").replace("bob", "7002");
    let walk: String = examples(&page).iter().map(Example::script).collect();
    isolated(|| {
        on_gpus(8, &format!("{SET_UP}{walk}{FINISH}")).prints(&["16", "evaluated"]);
    });
}
