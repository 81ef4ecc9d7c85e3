//! A scratch site: a working directory, a config and a ledger that no other test shares.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use tempfile::TempDir;

use super::programs;

pub const NOBODY: u32 = 65534;

/// Devices that anyone can open, to stand in for GPUs where nothing is confined.
const OPEN_DEVICES: [&str; 4] = ["/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

pub struct Site {
    directory: TempDir,
    /// Dotted keys and their TOML values.
    keys: Vec<(String, String)>,
    /// The bodies of the `[[gpu]]` tables. `None` has the GPUs discovered.
    gpus: Option<Vec<String>>,
}

impl Drop for Site {
    fn drop(&mut self) {
        self.forget_used_ids();
        let prefix = format!("steprun-history{}-", self.suffix_on_disk());
        for entry in fs::read_dir("/var/tmp").into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}

impl Site {
    /// No GPUs and no cgroups, whoever runs the test and wherever.
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(directory.path(), Permissions::from_mode(0o1777)).unwrap();
        let site = Self { directory, keys: Vec::new(), gpus: Some(Vec::new()) };
        let state = format!("{:?}", site.path("state"));
        site.set("state_dir", &state)
            .set("confine.devices", "'none'")
            .set("confine.cpus", "false")
            .set("confine.memory", "false")
            .set("confine.helper", "false")
    }

    /// With a cpuset and a device filter. Only guests turn `confine.memory` on.
    pub fn confined() -> Self {
        assert!(super::is_root(), "this test needs root");
        Self::new().set("confine.devices", "'step'").set("confine.cpus", "true")
    }

    /// Sets a config key to a TOML value.
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.keys.retain(|(other, _)| other != key);
        self.keys.push((key.into(), value.into()));
        self.saved()
    }

    /// With the machine's own GPUs, and the path to their libraries.
    pub fn discovering_gpus(mut self) -> Self {
        self.gpus = None;
        self.saved()
    }

    /// Adds a `[[gpu]]` table with this body.
    pub fn with_gpu(mut self, body: &str) -> Self {
        self.gpus.get_or_insert_default().push(body.into());
        self.saved()
    }

    /// Up to four stand-in GPUs, without root.
    pub fn with_gpus(self, count: usize) -> Self {
        let files = OPEN_DEVICES[..count].iter();
        files.fold(self, |site, file| site.with_gpu(&format!("file = '{file}'")))
    }

    /// Up to four stand-in GPUs, `gpu0` and on in the working directory. Needs root. They have
    /// the numbers of `OPEN_DEVICES`, so they open unless a filter denies them.
    pub fn with_device_files(self, count: usize) -> Self {
        [5, 7, 8, 9][..count].iter().enumerate().fold(self, |site, (index, &minor)| {
            let file = site.path(&format!("gpu{index}"));
            mknod(&file, SFlag::S_IFCHR, Mode::empty(), makedev(1, minor)).unwrap();
            fs::set_permissions(&file, Permissions::from_mode(0o666)).unwrap();
            site.with_gpu(&format!("file = {file:?}"))
        })
    }

    /// Gives each GPU so far a size, so that it can be shared.
    pub fn of_16g_each(mut self) -> Self {
        self.gpus.iter_mut().flatten().for_each(|gpu| gpu.push_str("\nmemory = '16G'"));
        self.saved()
    }

    fn saved(self) -> Self {
        let keys: String =
            self.keys.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
        let gpus = match self.gpus.as_deref() {
            None => String::new(),
            Some([]) => "gpu = []\n".into(),
            Some(bodies) => bodies.iter().map(|body| format!("[[gpu]]\n{body}\n")).collect(),
        };
        self.write("config.toml", keys + &gpus);
        self
    }

    /// Removes the file in `/var/tmp` that says which step ids this site has used.
    pub fn forget_used_ids(&self) {
        let _ = fs::remove_file(format!("/var/tmp/steprun-ids{}", self.suffix_on_disk()));
    }

    /// The folder in `/var/tmp` that has the usage logs of the user `uid` in this site.
    pub fn history_folder(&self, uid: u32) -> PathBuf {
        format!("/var/tmp/steprun-history{}-{uid}", self.suffix_on_disk()).into()
    }

    /// The hash of the state directory's path, which steprun adds to the names of the site's files
    /// in `/var/tmp`.
    fn suffix_on_disk(&self) -> String {
        let quoted = self.keys.iter().find(|(key, _)| key == "state_dir").map(|(_, path)| path);
        let path = quoted.map_or("", |quoted| quoted.trim_matches(['"', '\'']));
        format!("-{:016x}", steprun_ledger::stable_hash(path))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// The file's text, or nothing if it is not there.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// `steprun` with `words`, split at spaces.
    pub fn steprun(&self, words: &str) -> Command {
        let mut command = self.command(programs().join("steprun"));
        command.args(words.split_whitespace());
        command
    }

    /// `steprun` with `flags`, whose tasks run the shell `script`.
    pub fn script(&self, flags: &str, script: &str) -> Command {
        let mut command = self.steprun(flags);
        command.args(["sh", "-c", script]);
        command
    }

    pub fn stepctl(&self, words: &str) -> Command {
        let mut command = self.command(programs().join("stepctl"));
        command.args(words.split_whitespace());
        command
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", script]);
        command
    }

    /// Any program, in this site, with an environment that has no job in it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let driver_libraries = std::env::var_os("LD_LIBRARY_PATH").filter(|_| self.gpus.is_none());
        let driver_libraries = driver_libraries.map(|path| ("LD_LIBRARY_PATH", path));
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", format!("{}:{}", programs().display(), std::env::var("PATH").unwrap()))
            .envs(driver_libraries)
            .env("STEPRUN_CONFIG", self.path("config.toml"))
            .current_dir(self.directory.path())
            .stdin(Stdio::null());
        command
    }

    /// Copies the programs to where any user can run them, and returns that directory.
    pub fn install_programs(&self) -> PathBuf {
        let programs = ["steprun", "stepctl"].map(|name| programs().join(name));
        // By another process: a file that we had open for writing could be busy in a fork of ours.
        let mut install = self.command("install");
        assert!(install.args(["-D", "-t", "bin"]).args(programs).status().unwrap().success());
        self.path("bin")
    }
}
