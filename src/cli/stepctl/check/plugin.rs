//! Whether Slurm on this host has steprun's plugin, and whether the plugin will work.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use steprun_discover::slurm_conf;

use super::health::{OTHERS_READ, OTHERS_RUN, is_closed_to_users};
use super::hooks::{Hook, State, can_run};

/// The years and months of the releases that the plugin knows, as in `crates/spank/src/release.rs`.
const KNOWN_RELEASES: RangeInclusive<(u32, u32)> = (23, 11)..=(26, 11);

/// Where Slurm's usual builds look for a plugin. `*` is Debian's name for the architecture.
const PLUGIN_DIRECTORIES: [&str; 4] =
    ["/usr/lib64/slurm", "/usr/local/lib/slurm", "/usr/lib/*/slurm-wlm", "/usr/lib/*/slurm"];

/// `None` on a host with no Slurm.
pub fn find() -> Option<Hook> {
    let (state, text) = state(&slurm_conf::find()?);
    Some(Hook { manager: "slurm", state, text })
}

/// `main` is `slurm.conf`.
fn state(main: &Path) -> (State, String) {
    let stack = slurm_conf::plugstack(main);
    let file = stack.display();
    let lines = slurm_conf::lines(&stack);
    let Some(at) = lines.iter().position(|line| names_plugin(line, "steprun")) else {
        return (State::Missing, format!("add `optional steprun.so` to {file}"));
    };
    if lines[..at].iter().any(|line| names_plugin(line, "pyxis")) {
        let fault = "has pyxis first, whose containers lack stepctl; move steprun's line up";
        return (State::Wrong, format!("{file} {fault}"));
    }
    if let Err(fault) = check_line(main, &lines[at]) {
        return (State::Wrong, format!("{file} {fault}"));
    }
    match slurm_release() {
        Some((year, month)) if !KNOWN_RELEASES.contains(&(year, month)) => {
            let text = format!("steprun.so does not know Slurm {year}.{month:02}; upgrade steprun");
            (State::Wrong, text)
        }
        _ => (State::Installed, file.to_string()),
    }
}

fn names_plugin(line: &str, name: &str) -> bool {
    line.split_whitespace().take(2).any(|word| word.contains(name))
}

/// The error completes a sentence that starts with the name of `plugstack.conf`.
fn check_line(main: &Path, line: &str) -> Result<(), String> {
    let words = Vec::from_iter(line.split_whitespace());
    let [need @ ("required" | "optional"), name, ref settings @ ..] = words[..] else {
        return Err("must say `optional steprun.so` or `required steprun.so`".into());
    };
    let mut stepctl = "/usr/bin/stepctl";
    for &word in settings {
        if let Some(path) = word.strip_prefix("stepctl=") {
            stepctl = path;
        } else if word == "on_error=refuse" && need == "optional" {
            return Err("must say `required` with on_error=refuse, or Slurm may go on without \
                        the plugin"
                .into());
        } else if word != "on_error=refuse" && word != "on_error=warn" {
            return Err(format!(
                "has the unknown word {word}; the plugin takes stepctl=PATH and on_error=warn|refuse"
            ));
        }
    }
    let Some(plugin) = places(main, name).into_iter().find(|place| place.is_file()) else {
        return Err(format!("names {name}, which Slurm cannot find; install steprun-slurm"));
    };
    if !can_run(stepctl.as_ref()) {
        return Err(format!("needs {stepctl}; install it, or add stepctl=PATH to the line"));
    }
    for (file, access) in [(plugin.as_path(), OTHERS_READ), (stepctl.as_ref(), OTHERS_RUN)] {
        if is_closed_to_users(file, access) {
            return Err(format!("needs {}, which is closed to users by a mode", file.display()));
        }
    }
    Ok(())
}

/// Where Slurm would look for the plugin `name`.
fn places(main: &Path, name: &str) -> Vec<PathBuf> {
    let architecture = format!("{}-linux-gnu", std::env::consts::ARCH);
    let usual = PLUGIN_DIRECTORIES.join(":").replace('*', &architecture);
    let directories = slurm_conf::value(main, "PluginDir").unwrap_or(usual);
    directories.split(':').map(|directory| Path::new(directory).join(name)).collect()
}

/// The year and month in what `srun --version` prints, such as `slurm-wlm 24.11.5`.
fn slurm_release() -> Option<(u32, u32)> {
    let mut srun = Command::new("timeout");
    let output = srun.args(["20", "srun", "--version"]).stdin(Stdio::null()).output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut numbers = text.split_whitespace().nth(1)?.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
