//! Finds the words of a command that a shell or an interpreter will read as code.

use std::ffi::OsString;
use std::path::Path;

/// A piece of code in a command, such as the argument of `python -c`.
pub struct Script {
    /// The code that a command gives to an interpreter: `print(1)` for `python -c'print(1)'`.
    pub code: String,
    /// The name of the interpreter, such as `sh` or `python`, that runs this piece of code.
    pub program: String,
    pub variables: Variables,
    language: Language,
}

impl Script {
    /// Returns the code that reads an environment variable in this script's language, or `None` if
    /// the language is a shell's.
    pub fn expression_for(&self, variable: &str) -> Option<String> {
        match self.language {
            Language::Shell => None,
            Language::ReadsVariableBy(template) => Some(template.replace("NAME", variable)),
        }
    }
}

/// Whether the task's environment variables reach a script in its command, such as the argument of
/// `sh -c` or `ssh`.
#[derive(Clone, Copy, PartialEq)]
pub enum Variables {
    Kept,
    /// Another program starts the script in the task's command, and may drop the task's environment
    /// variables, as `docker run` and `sudo` do.
    MayBeDropped,
    /// The script in the task's command runs on another host, as with `ssh`, and gets none of the
    /// task's environment variables.
    Lost,
}

#[derive(Clone, Copy)]
enum Language {
    Shell,
    /// A language other than a shell's. The string is the language's expression for the environment
    /// variable `NAME`, such as `os.environ["NAME"]`.
    ReadsVariableBy(&'static str),
}

/// Where on its command line a program takes code.
enum CodeIn {
    /// The interpreter runs its first operand as code if one of the options is `-c`, as for `sh`.
    OperandAfterC,
    /// The interpreter runs its first operand as code, unless the option `-f` names a file of code.
    /// The value of `-e` is code too.
    Operand,
    /// The interpreter runs the value of one of these options as code, if the option precedes the
    /// first operand.
    Option(&'static [&'static str]),
    /// The interpreter runs the value of one of these options as code, even after an operand.
    OptionAnywhere(&'static [&'static str]),
    /// The program joins all the operands after the host's name and runs them as one shell command,
    /// as `ssh` does.
    OperandsAfterHost,
}

/// A program that takes code on its command line.
struct Interpreter {
    /// The names of the interpreter's program, such as `python`, with no version number.
    names: &'static [&'static str],
    code: CodeIn,
    /// The interpreter's one-letter options that take a value which is not code.
    letters_with_value: &'static str,
    language: Language,
}

const INTERPRETERS: [Interpreter; 16] = [
    Interpreter {
        names: &["sh", "ash", "bash", "csh", "dash", "ksh", "mksh", "rbash", "tcsh", "yash", "zsh"],
        code: CodeIn::OperandAfterC,
        letters_with_value: "oO",
        language: Language::Shell,
    },
    Interpreter {
        names: &["fish"],
        code: CodeIn::Option(&["-c", "--command"]),
        letters_with_value: "",
        language: Language::Shell,
    },
    Interpreter {
        names: &["su", "runuser", "sg", "flock"],
        code: CodeIn::OptionAnywhere(&["-c", "--command"]),
        letters_with_value: "",
        language: Language::Shell,
    },
    Interpreter {
        names: &["sbatch"],
        code: CodeIn::OptionAnywhere(&["--wrap"]),
        letters_with_value: "",
        language: Language::Shell,
    },
    Interpreter {
        names: &["ssh"],
        code: CodeIn::OperandsAfterHost,
        letters_with_value: "BbcDEeFIiJLlmOoPpQRSWw",
        language: Language::Shell,
    },
    Interpreter {
        names: &["python", "pypy", "ipython"],
        code: CodeIn::Option(&["-c"]),
        letters_with_value: "WX",
        language: Language::ReadsVariableBy(r#"os.environ["NAME"]"#),
    },
    Interpreter {
        names: &["perl"],
        code: CodeIn::Option(&["-e", "-E"]),
        letters_with_value: "IMmF",
        language: Language::ReadsVariableBy("$ENV{NAME}"),
    },
    Interpreter {
        names: &["ruby"],
        code: CodeIn::Option(&["-e"]),
        letters_with_value: "CEIr",
        language: Language::ReadsVariableBy(r#"ENV["NAME"]"#),
    },
    Interpreter {
        names: &["node", "nodejs", "bun"],
        code: CodeIn::Option(&["-e", "-p", "--eval", "--print"]),
        letters_with_value: "r",
        language: Language::ReadsVariableBy("process.env.NAME"),
    },
    Interpreter {
        names: &["julia"],
        code: CodeIn::Option(&["-e", "-E", "--eval", "--print"]),
        letters_with_value: "CJLpt",
        language: Language::ReadsVariableBy(r#"ENV["NAME"]"#),
    },
    Interpreter {
        names: &["R", "Rscript"],
        code: CodeIn::Option(&["-e"]),
        letters_with_value: "",
        language: Language::ReadsVariableBy(r#"Sys.getenv("NAME")"#),
    },
    Interpreter {
        names: &["php"],
        code: CodeIn::Option(&["-r", "--run"]),
        letters_with_value: "cd",
        language: Language::ReadsVariableBy(r#"getenv("NAME")"#),
    },
    Interpreter {
        names: &["lua", "luajit"],
        code: CodeIn::Option(&["-e"]),
        letters_with_value: "l",
        language: Language::ReadsVariableBy(r#"os.getenv("NAME")"#),
    },
    Interpreter {
        names: &["matlab", "octave"],
        code: CodeIn::OptionAnywhere(&["-batch", "-r", "--eval"]),
        letters_with_value: "",
        language: Language::ReadsVariableBy(r#"getenv("NAME")"#),
    },
    Interpreter {
        names: &["awk", "gawk", "mawk"],
        code: CodeIn::Operand,
        letters_with_value: "Fv",
        language: Language::ReadsVariableBy(r#"ENVIRON["NAME"]"#),
    },
    Interpreter {
        names: &["sed"],
        code: CodeIn::Operand,
        letters_with_value: "l",
        language: Language::ReadsVariableBy(r#"awk and ENVIRON["NAME"]"#),
    },
];

/// Returns all the code in a command. Any word may name the interpreter, since wrappers such as
/// `env`, `conda run` and `apptainer exec` can come first.
pub fn find(command: &[OsString]) -> Vec<Script> {
    let words: Vec<String> = command.iter().map(|word| word.to_string_lossy().into()).collect();
    let mut scripts = Vec::new();
    for (position, word) in words.iter().enumerate() {
        let program = Path::new(word).file_name().unwrap_or_default().to_string_lossy();
        let name = program.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let Some(interpreter) = INTERPRETERS.iter().find(|it| it.names.contains(&name)) else {
            continue;
        };
        let variables = if matches!(interpreter.code, CodeIn::OperandsAfterHost) {
            Variables::Lost
        } else if position > 0 || ["su", "runuser"].contains(&name) {
            Variables::MayBeDropped
        } else {
            Variables::Kept
        };
        for code in interpreter.code_in(&words[position + 1..]) {
            let program = program.to_string();
            scripts.push(Script { code, program, variables, language: interpreter.language });
        }
    }
    scripts
}

impl Interpreter {
    /// Whether the value of this option, such as `-c` or `--eval`, is code.
    fn takes_code_after(&self, option: &str) -> bool {
        match self.code {
            CodeIn::Option(options) | CodeIn::OptionAnywhere(options) => options.contains(&option),
            CodeIn::Operand => ["-e", "--expression", "--source"].contains(&option),
            CodeIn::OperandAfterC | CodeIn::OperandsAfterHost => false,
        }
    }

    /// Returns each piece of code in the arguments that follow the program's name.
    fn code_in(&self, arguments: &[String]) -> Vec<String> {
        let mut found = Vec::new();
        let mut letters_seen = String::new();
        let mut follows_long_option = false;
        let mut rest = arguments.iter().map(String::as_str);
        while let Some(word) = rest.next() {
            // steprun does not know which of an interpreter's long options take a value, so the
            // word after a long option may be that option's value or an operand.
            let may_be_a_value = std::mem::take(&mut follows_long_option);
            let (option, joined) = word.split_once('=').unwrap_or((word, ""));
            if self.takes_code_after(option) {
                found.extend(option_value(joined, &mut rest));
            } else if word.starts_with("--") {
                follows_long_option = joined.is_empty() && word != "--";
            } else if let Some(letters) = word.strip_prefix(['-', '+']) {
                for (offset, letter) in letters.char_indices() {
                    letters_seen.push(letter);
                    let joined = &letters[offset + letter.len_utf8()..];
                    // In `node -pe CODE`, the `e` is a second option and not the code of `-p`.
                    if self.takes_code_after(&format!("-{letter}")) && joined != "e" {
                        found.extend(option_value(joined, &mut rest));
                        break;
                    } else if self.letters_with_value.contains(letter) {
                        option_value(joined, &mut rest);
                        break;
                    }
                }
            } else {
                match self.code {
                    CodeIn::OptionAnywhere(_) => {}
                    CodeIn::OperandAfterC if letters_seen.contains('c') => {
                        return vec![word.into()];
                    }
                    CodeIn::Operand if !letters_seen.contains('f') && found.is_empty() => {
                        return vec![word.into()];
                    }
                    CodeIn::OperandsAfterHost => return vec![rest.collect::<Vec<_>>().join(" ")],
                    _ if may_be_a_value => {}
                    _ => break,
                }
            }
        }
        found
    }
}

/// Returns an option's value: the text that is `joined` to the option, or else the next word.
fn option_value<'a>(joined: &'a str, rest: &mut impl Iterator<Item = &'a str>) -> Option<String> {
    if joined.is_empty() { rest.next().map(String::from) } else { Some(joined.into()) }
}
