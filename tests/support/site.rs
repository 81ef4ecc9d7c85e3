//! The fixture of one test: a working directory, a config and a state directory that no other test
//! shares.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use tempfile::TempDir;

use super::programs;

/// The uid and gid of the user `nobody`.
pub const NOBODY: u32 = 65534;

/// Devices that anyone can open. The tests use them as stand-ins for GPUs.
const OPEN_DEVICES: [&str; 4] = ["/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// One test's directory and config. Its methods make commands that run there. Dropping this value
/// removes its files.
pub struct Site {
    directory: TempDir,
    /// The config's dotted keys, and their values as TOML.
    keys: Vec<(String, String)>,
    /// The bodies of the config's `[[gpu]]` tables. With `None`, steprun discovers the GPUs.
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
    /// Makes a test fixture with no GPUs and no cgroups, which behaves the same for any user on any
    /// machine.
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(directory.path(), Permissions::from_mode(0o1777)).unwrap();
        crate::clean_up::on_panic(directory.path());
        let site = Self { directory, keys: Vec::new(), gpus: Some(Vec::new()) };
        let state = format!("{:?}", site.path("state"));
        site.set("state_dir", &state)
            .set("confine.devices", "'none'")
            .set("confine.cpus", "false")
            .set("confine.memory", "false")
            .set("confine.helper", "false")
    }

    /// Makes a test fixture whose steps get a cpuset and a device filter, but no memory limit.
    /// Needs root.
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

    /// Has steprun discover the machine's own GPUs. Commands then keep `LD_LIBRARY_PATH`, to find
    /// the driver.
    pub fn discovering_gpus(mut self) -> Self {
        self.gpus = None;
        self.saved()
    }

    /// Adds a `[[gpu]]` table with this body.
    pub fn with_gpu(mut self, body: &str) -> Self {
        self.gpus.get_or_insert_default().push(body.into());
        self.saved()
    }

    /// Adds up to four stand-in GPUs, for tests with no device filter. Needs no root.
    pub fn with_gpus(mut self, count: usize) -> Self {
        for file in &OPEN_DEVICES[..count] {
            self = self.with_gpu(&format!("file = '{file}'"));
        }
        self
    }

    /// Adds up to four stand-in GPUs, as the device files `gpu0`, `gpu1` and so on in the test's
    /// directory. They have the device numbers of `OPEN_DEVICES`, so they open unless a filter
    /// denies them. Needs root.
    pub fn with_device_files(mut self, count: usize) -> Self {
        for (index, &minor) in [5, 7, 8, 9][..count].iter().enumerate() {
            let file = self.path(&format!("gpu{index}"));
            mknod(&file, SFlag::S_IFCHR, Mode::empty(), makedev(1, minor)).unwrap();
            fs::set_permissions(&file, Permissions::from_mode(0o666)).unwrap();
            self = self.with_gpu(&format!("file = {file:?}"));
        }
        self
    }

    /// Gives 16G of memory to each GPU added so far, so that steps can ask for part of a GPU's
    /// memory.
    pub fn of_16g_each(mut self) -> Self {
        for gpu in self.gpus.iter_mut().flatten() {
            gpu.push_str("\nmemory = '16G'");
        }
        self.saved()
    }

    /// Writes the config file.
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

    /// Removes the file in `/var/tmp` that says which step ids this test has used.
    pub fn forget_used_ids(&self) {
        let _ = fs::remove_file(format!("/var/tmp/steprun-ids{}", self.suffix_on_disk()));
    }

    /// The folder in `/var/tmp` that has the usage logs of the user `uid` for this test.
    pub fn history_folder(&self, uid: u32) -> PathBuf {
        format!("/var/tmp/steprun-history{}-{uid}", self.suffix_on_disk()).into()
    }

    /// The hash of the state directory's path, which steprun adds to the names of this test's files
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

    /// Returns the text of a file in the test's directory, or an empty string if there is no such
    /// file.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Returns a `steprun` command with the arguments in `words`, which are split at spaces.
    pub fn steprun(&self, words: &str) -> Command {
        let mut command = self.command(programs().join("steprun"));
        command.args(words.split_whitespace());
        command
    }

    /// Returns a `steprun` command with `flags`, whose tasks run `script` in a shell.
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

    /// Returns a command that runs `program` in the test's directory, with the test's config. The
    /// environment is cleared, so that the program does not find itself in a manager's job.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", format!("{}:{}", programs().display(), std::env::var("PATH").unwrap()))
            .env("STEPRUN_CONFIG", self.path("config.toml"))
            .current_dir(self.directory.path())
            .stdin(Stdio::null());
        if self.gpus.is_none()
            && let Some(path) = std::env::var_os("LD_LIBRARY_PATH")
        {
            command.env("LD_LIBRARY_PATH", path);
        }
        command
    }

    /// Copies the programs to where any user can run them, and returns that directory.
    pub fn install_programs(&self) -> PathBuf {
        let programs = ["steprun", "stepctl"].map(|name| programs().join(name));
        // A child process copies the executables. If this process wrote them, a fork by another
        // test's thread could keep them open for writing, and running them would fail with
        // `ETXTBSY`.
        let mut install = self.command("install");
        assert!(install.args(["-D", "-t", "bin"]).args(programs).status().unwrap().success());
        self.path("bin")
    }
}
