//! Writes the shells' completions beneath a directory such as `/usr/share`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::{Shell, generate};
use steprun::cli::stepctl::Stepctl;

fn main() -> Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).context("name a directory")?);
    for mut command in [steprun::cli::steprun::command(), Stepctl::command()] {
        let name = command.get_name().to_owned();
        for (shell, directory, file) in [
            (Shell::Bash, "bash-completion/completions", name.clone()),
            (Shell::Zsh, "zsh/site-functions", format!("_{name}")),
            (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
        ] {
            let mut script = Vec::new();
            generate(shell, &mut command, &name, &mut script);
            fs::create_dir_all(share.join(directory))?;
            fs::write(share.join(directory).join(file), script)?;
        }
    }
    Ok(())
}
