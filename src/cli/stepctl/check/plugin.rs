//! Checks that Slurm on this host loads steprun's SPANK plugin, and that the plugin will work.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use steprun_discover::slurm_conf;

use super::health::{OTHERS_READ, OTHERS_RUN, is_closed_to_users};
use super::hook::{Hook, HookState, can_run};

/// The releases of Slurm that steprun's plugin supports, each as a year and a month. The plugin's
/// own copy of this range is in `crates/spank/src/release.rs`.
const KNOWN_RELEASES: RangeInclusive<(u32, u32)> = (23, 11)..=(26, 11);

/// The directories in which the usual builds of Slurm look for plugins. `*` stands for Debian's
/// name for the architecture, such as `x86_64-linux-gnu`.
const PLUGIN_DIRECTORIES: [&str; 4] =
    ["/usr/lib64/slurm", "/usr/local/lib/slurm", "/usr/lib/*/slurm-wlm", "/usr/lib/*/slurm"];

/// Checks steprun's plugin for Slurm. Returns `None` on a host that has no `slurm.conf`.
pub fn find() -> Option<Hook> {
    let (state, text) = check(&slurm_conf::find()?);
    Some(Hook { manager: "slurm", state, text })
}

/// Checks the `plugstack.conf` that belongs to the `slurm.conf` at `conf`. Returns the plugin's
/// state, and a sentence that says what is wrong or else names the file.
fn check(conf: &Path) -> (HookState, String) {
    let stack = slurm_conf::plugstack(conf);
    let file = stack.display();
    let lines = slurm_conf::lines(&stack);
    let Some(position) = lines.iter().position(|line| names_plugin(line, "steprun")) else {
        return (HookState::Missing, format!("add `optional steprun.so` to {file}"));
    };
    if lines[..position].iter().any(|line| names_plugin(line, "pyxis")) {
        let fault = "has pyxis first, whose containers lack stepctl; move steprun's line up";
        return (HookState::Wrong, format!("{file} {fault}"));
    }
    if let Err(fault) = check_line(conf, &lines[position]) {
        return (HookState::Wrong, format!("{file} {fault}"));
    }
    match slurm_release() {
        Some((year, month)) if !KNOWN_RELEASES.contains(&(year, month)) => {
            let text = format!("steprun.so does not know Slurm {year}.{month:02}; upgrade steprun");
            (HookState::Wrong, text)
        }
        _ => (HookState::Installed, file.to_string()),
    }
}

/// Whether a line of `plugstack.conf` loads a plugin whose file name contains `name`.
fn names_plugin(line: &str, name: &str) -> bool {
    line.split_whitespace().take(2).any(|word| word.contains(name))
}

/// Checks the line of `plugstack.conf` that loads steprun's plugin. The error is the end of a
/// sentence whose subject is the file, such as "needs /usr/bin/stepctl".
fn check_line(conf: &Path, line: &str) -> Result<(), String> {
    let words: Vec<&str> = line.split_whitespace().collect();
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
    let Some(plugin) = plugin_paths(conf, name).into_iter().find(|path| path.is_file()) else {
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

/// Returns the paths at which Slurm would look for the plugin file `name`, in Slurm's order.
fn plugin_paths(conf: &Path, name: &str) -> Vec<PathBuf> {
    let architecture = format!("{}-linux-gnu", std::env::consts::ARCH);
    let usual = PLUGIN_DIRECTORIES.join(":").replace('*', &architecture);
    let directories = slurm_conf::value(conf, "PluginDir").unwrap_or(usual);
    directories.split(':').map(|directory| Path::new(directory).join(name)).collect()
}

/// Returns the year and month of Slurm's release, from what `srun --version` prints, such as
/// `slurm-wlm 24.11.5`.
fn slurm_release() -> Option<(u32, u32)> {
    let mut srun = Command::new("timeout");
    let output = srun.args(["20", "srun", "--version"]).stdin(Stdio::null()).output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut numbers = text.split_whitespace().nth(1)?.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
