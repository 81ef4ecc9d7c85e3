//! Finds the words of a command that a shell or an interpreter will read as code.

use std::ffi::OsString;
use std::path::Path;

/// A piece of code in a command.
pub struct Script {
    /// The code, without the flag that it may be joined to.
    pub code: String,
    /// The name of the program that reads the code.
    pub program: String,
    /// How the language reads `STEPRUN_ITEM`. `None` for a shell.
    pub variable: Option<&'static str>,
    pub environment: Environment,
}

/// Whether a piece of code runs with the task's variables.
#[derive(Clone, Copy, PartialEq)]
pub enum Environment {
    Kept,
    /// Another program starts the code, and may drop variables as `docker run` and `sudo` do.
    MayBeDropped,
    /// The code runs on another host, with none of them.
    Remote,
}

/// Where on its command line a program takes code.
enum Code {
    /// In the first operand, if one of the options is `-c`.
    OperandAfterC,
    /// In the first operand, unless an option `-f` names a file of code. Also after `-e`.
    Operand,
    /// In the value of one of these options, before the first operand.
    Option { letters: &'static str, names: &'static [&'static str] },
    /// In the value of one of these options, which may follow operands.
    OptionAnywhere { letters: &'static str, names: &'static [&'static str] },
    /// In all the operands after the first, which are joined into one shell command.
    AfterHost,
}

struct Interpreter {
    /// The program's names, with no version number.
    names: &'static [&'static str],
    code: Code,
    /// Its other one-letter options that take a value.
    letters_with_value: &'static str,
    variable: Option<&'static str>,
}

const fn interpreter(
    names: &'static [&'static str],
    code: Code,
    letters_with_value: &'static str,
    variable: Option<&'static str>,
) -> Interpreter {
    Interpreter { names, code, letters_with_value, variable }
}

const fn option(letters: &'static str, names: &'static [&'static str]) -> Code {
    Code::Option { letters, names }
}

const fn anywhere(letters: &'static str, names: &'static [&'static str]) -> Code {
    Code::OptionAnywhere { letters, names }
}

const SHELLS: &[&str] =
    &["sh", "ash", "bash", "csh", "dash", "ksh", "mksh", "rbash", "tcsh", "yash", "zsh"];

#[rustfmt::skip]
const INTERPRETERS: [Interpreter; 16] = [
    interpreter(SHELLS, Code::OperandAfterC, "oO", None),
    interpreter(&["fish"], option("c", &["--command"]), "", None),
    interpreter(&["su", "runuser", "sg", "flock"], anywhere("c", &["--command"]), "", None),
    interpreter(&["sbatch"], anywhere("", &["--wrap"]), "", None),
    interpreter(&["ssh"], Code::AfterHost, "BbcDEeFIiJLlmOoPpQRSWw", None),
    interpreter(&["python", "pypy", "ipython"], option("c", &[]), "WX", Some(r#"os.environ["STEPRUN_ITEM"]"#)),
    interpreter(&["perl"], option("eE", &[]), "IMmF", Some("$ENV{STEPRUN_ITEM}")),
    interpreter(&["ruby"], option("e", &[]), "CEIr", Some(r#"ENV["STEPRUN_ITEM"]"#)),
    interpreter(&["node", "nodejs", "bun"], option("ep", &["--eval", "--print"]), "r", Some("process.env.STEPRUN_ITEM")),
    interpreter(&["julia"], option("eE", &["--eval", "--print"]), "CJLpt", Some(r#"ENV["STEPRUN_ITEM"]"#)),
    interpreter(&["R", "Rscript"], option("e", &[]), "", Some(r#"Sys.getenv("STEPRUN_ITEM")"#)),
    interpreter(&["php"], option("r", &["--run"]), "cd", Some(r#"getenv("STEPRUN_ITEM")"#)),
    interpreter(&["lua", "luajit"], option("e", &[]), "l", Some(r#"os.getenv("STEPRUN_ITEM")"#)),
    interpreter(&["matlab", "octave"], anywhere("", &["-batch", "-r", "--eval"]), "", Some(r#"getenv("STEPRUN_ITEM")"#)),
    interpreter(&["awk", "gawk", "mawk"], Code::Operand, "Fv", Some(r#"ENVIRON["STEPRUN_ITEM"]"#)),
    interpreter(&["sed"], Code::Operand, "l", Some(r#"awk and ENVIRON["STEPRUN_ITEM"]"#)),
];

/// Any word may be the interpreter, since wrappers such as `env`, `conda run` and
/// `apptainer exec` come before it.
pub fn find(command: &[OsString]) -> Vec<Script> {
    let words = Vec::from_iter(command.iter().map(|word| word.to_string_lossy().into_owned()));
    let mut scripts = Vec::new();
    for (start, word) in words.iter().enumerate() {
        let program = Path::new(word).file_name().unwrap_or_default().to_string_lossy();
        let name = program.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.');
        let Some(interpreter) = INTERPRETERS.iter().find(|it| it.names.contains(&name)) else {
            continue;
        };
        let environment = match interpreter.code {
            Code::AfterHost => Environment::Remote,
            _ if start > 0 || ["su", "runuser"].contains(&name) => Environment::MayBeDropped,
            _ => Environment::Kept,
        };
        for code in interpreter.code_in(&words[start + 1..]) {
            scripts.push(Script {
                code,
                program: program.to_string(),
                variable: interpreter.variable,
                environment,
            });
        }
    }
    scripts
}

impl Interpreter {
    /// Returns each piece of code in `arguments`.
    fn code_in(&self, arguments: &[String]) -> Vec<String> {
        let (code_letters, code_names): (&str, &[&str]) = match self.code {
            Code::Option { letters, names } | Code::OptionAnywhere { letters, names } => {
                (letters, names)
            }
            Code::Operand => ("e", &["--expression", "--source"]),
            Code::OperandAfterC | Code::AfterHost => ("", &[]),
        };
        let mut found = Vec::new();
        let mut letters_seen = String::new();
        let mut follows_long_option = false;
        let mut rest = arguments.iter().map(String::as_str);
        while let Some(word) = rest.next() {
            // We do not know which long options take a value, so the word after one may be either.
            let may_be_a_value = std::mem::take(&mut follows_long_option);
            let (name, joined) = word.split_once('=').unwrap_or((word, ""));
            if code_names.contains(&name) {
                found.extend(value(joined, &mut rest));
            } else if word.starts_with("--") {
                follows_long_option = joined.is_empty() && word != "--";
            } else if let Some(letters) = word.strip_prefix(['-', '+']) {
                for (at, letter) in letters.char_indices() {
                    letters_seen.push(letter);
                    let joined = &letters[at + letter.len_utf8()..];
                    // `node -pe CODE` has two letters for one piece of code.
                    if code_letters.contains(letter) && joined != "e" {
                        found.extend(value(joined, &mut rest));
                        break;
                    } else if self.letters_with_value.contains(letter) {
                        value(joined, &mut rest);
                        break;
                    }
                }
            } else {
                match self.code {
                    Code::OptionAnywhere { .. } => {}
                    Code::OperandAfterC if letters_seen.contains('c') => return vec![word.into()],
                    Code::Operand if !letters_seen.contains('f') && found.is_empty() => {
                        return vec![word.into()];
                    }
                    Code::AfterHost => return vec![Vec::from_iter(rest).join(" ")],
                    _ if may_be_a_value => {}
                    _ => break,
                }
            }
        }
        found
    }
}

/// An option's value: the text that is `joined` to it, or else the next word.
fn value<'a>(joined: &'a str, rest: &mut impl Iterator<Item = &'a str>) -> Option<String> {
    if joined.is_empty() { rest.next().map(String::from) } else { Some(joined.into()) }
}
