//! Makes cgroups for a made-up job, as a resource manager would, beneath the test's own cgroups.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use steprun_cgroup::filter;
use steprun_sys::bpf::{self, Descendants};

use crate::{NOBODY, Site, eventually, is_root};

/// Scripts for tasks. `opens FILE...` prints `open` or `EPERM` for each file, and `widest` prints
/// the CPUs that the task has after it asked for all.
const TASK_SCRIPTS: [(&str, &str); 2] = [
    (
        "opens",
        r#"for file; do
            case $( (: <"$file") 2>&1) in
            '') said="$said open" ;;
            *'not permitted') said="$said EPERM" ;;
            *) said="$said other" ;;
            esac
        done
        echo $said"#,
    ),
    (
        "widest",
        r"taskset -pc 0-1023 $$ >/dev/null
        sed -n 's/^Cpus_allowed_list:\s*//p' /proc/$$/status",
    ),
];

/// Returns the start of a shell command line that runs a program as the user `nobody`.
pub fn as_nobody() -> String {
    format!("setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups")
}

/// Adds the scripts for `sh opens FILE...` and `sh widest` to the test's directory, and has steprun
/// count CPUs by thread.
pub fn site_with(site: Site) -> Site {
    for (name, script) in TASK_SCRIPTS {
        site.write(name, script);
    }
    site.set("cpu.unit", "'thread'")
}

/// Returns a test fixture whose steps get a cpuset, a device filter and this many stand-in GPUs.
/// Needs root.
pub fn confined_site(gpus: usize) -> Site {
    site_with(Site::confined().with_device_files(gpus))
}

/// Returns a test fixture whose steps get a cpuset, a device filter and a memory limit. Tests may
/// set memory limits only in a guest.
pub fn guest_site() -> Site {
    assert!(is_guest(), "this test needs the guest");
    site_with(Site::confined()).set("confine.memory", "true")
}

fn is_guest() -> bool {
    fs::read_to_string("/proc/cmdline").unwrap().contains("guest_cgroup=")
}

/// The cgroups of a made-up job. Dropping this value removes them, with every cgroup beneath them.
pub struct Job {
    /// The job's cgroup directory in each hierarchy, by the name of the v1 controller. The empty
    /// name stands for cgroup v2.
    cgroups: Vec<(&'static str, PathBuf)>,
}

impl Job {
    /// Makes a job whose cgroups are named like a systemd scope.
    pub fn new() -> Self {
        Self::with_suffix(".scope")
    }

    pub fn with_suffix(suffix: &str) -> Self {
        assert!(is_root(), "this test needs root");
        let name = format!("test-{:x}{suffix}", fastrand::u64(..));
        let mut job = Self { cgroups: Vec::new() };
        let mut controllers = vec!["cpuset", "devices", ""];
        if is_guest() {
            controllers.push("memory");
        }
        for controller in controllers {
            let Some(own) = own_cgroup(controller) else { continue };
            let cgroup = own.join(&name);
            fs::create_dir(&cgroup).unwrap();
            job.cgroups.push((controller, cgroup.clone()));
            if controller == "cpuset" {
                for file in ["cpuset.mems", "cpuset.cpus"] {
                    fs::write(cgroup.join(file), fs::read(own.join(file)).unwrap()).unwrap();
                }
            }
            if controller == "memory" {
                // systemd turns `memory.use_hierarchy` on, so the made-up job's cgroup has it on as
                // well. Since Linux 5.11 it is always on.
                fs::write(cgroup.join("memory.use_hierarchy"), "1").unwrap();
            }
        }
        job
    }

    /// Returns the job's cgroup for a v1 controller, or for cgroup v2 if the name is empty.
    pub fn find(&self, controller: &str) -> Option<&Path> {
        let found = self.cgroups.iter().find(|(name, _)| *name == controller);
        found.map(|(_, path)| path.as_path())
    }

    pub fn v2(&self) -> &Path {
        self.find("").expect("this test needs cgroup v2")
    }

    pub fn v1(&self, controller: &str) -> &Path {
        self.find(controller).expect("this test needs cgroup v1")
    }

    pub fn directories(&self) -> impl Iterator<Item = &Path> {
        self.cgroups.iter().map(|(_, path)| path.as_path())
    }

    /// Returns a command that runs `script` inside the job's cgroups, like a batch script. The
    /// shell stays in the job beside the script's commands, unless the script uses `exec`.
    pub fn batch(&self, site: &Site, script: &str) -> Command {
        let mut entry = String::new();
        for cgroup in self.directories() {
            entry += &format!("echo 0 >'{}/cgroup.procs' || exit\n", cgroup.display());
        }
        site.shell(&format!("{entry}{script}\nexit $?"))
    }

    /// Configures steprun to make its steps' cgroups in the job's v2 cgroup. Their devices are then
    /// filtered by BPF, even on a host that also has cgroup v1.
    pub fn on_v2(&self, site: Site) -> Site {
        site.set("confine.cgroup_parent", &format!("{:?}", self.v2()))
    }

    /// Attaches a device filter to the job's cgroup, as a resource manager would. The filter denies
    /// the character device 1:`minor`.
    pub fn deny(&self, minor: u32, descendants: Descendants) {
        attach_filter(self.v2(), minor, descendants);
    }

    /// Delegates the job's v2 cgroup to the user `nobody`, as systemd would.
    pub fn delegate(&self) {
        for file in [".", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control"] {
            std::os::unix::fs::chown(self.v2().join(file), Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    pub fn children(&self) -> Vec<PathBuf> {
        self.directories().flat_map(children).collect()
    }

    /// Asserts that no cgroup is left beneath the job's, and that no controller is left turned on.
    #[track_caller]
    pub fn assert_as_found(&self) {
        assert_eq!(self.children(), Vec::<PathBuf>::new());
        if let Some(v2) = self.find("") {
            assert_eq!(fs::read_to_string(v2.join("cgroup.subtree_control")).unwrap().trim(), "");
            assert_eq!(fs::read_to_string(v2.join("cgroup.type")).unwrap(), "domain\n");
        }
    }

    pub fn wait_until_empty(&self) {
        eventually("the job's processes end", || {
            self.directories().flat_map(tree).all(|cgroup| is_empty(&cgroup))
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for cgroup in self.directories() {
            remove_tree(cgroup);
        }
    }
}

/// Removes a cgroup and every cgroup beneath it, as far as they hold no process.
pub(crate) fn remove_tree(top: &Path) {
    for cgroup in tree(top) {
        // A process leaves its cgroup only a moment after it ends, so removing the cgroup is
        // retried.
        for _ in 0..200 {
            if fs::remove_dir(&cgroup).is_ok() || !cgroup.exists() {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
}

fn is_empty(cgroup: &Path) -> bool {
    let lists = ["tasks", "cgroup.threads"];
    lists.iter().all(|list| fs::read(cgroup.join(list)).unwrap_or_default().is_empty())
}

/// Attaches a BPF device filter that denies the character device 1:`minor` to a v2 cgroup.
pub fn attach_filter(cgroup: &Path, minor: u32, descendants: Descendants) {
    let program = filter::program(&[(1, minor)].into());
    let cgroup = File::open(cgroup).unwrap();
    let program = bpf::load_device_filter(&program);
    bpf::attach_device_filter(cgroup.as_fd(), program.unwrap().as_fd(), descendants).unwrap();
}

fn children(cgroup: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
}

/// Lists a cgroup and every cgroup beneath it, children before their parents.
fn tree(cgroup: &Path) -> Vec<PathBuf> {
    children(cgroup).iter().flat_map(|child| tree(child)).chain([cgroup.to_owned()]).collect()
}

/// Returns the directory of the test's own cgroup for a v1 controller, or for cgroup v2 if the name
/// is empty.
fn own_cgroup(controller: &str) -> Option<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = memberships.lines().find_map(|line| line.split_once(&format!(":{controller}:/")))?.1;
    let mounts = if controller.is_empty() { vec!["unified", ""] } else { vec![controller] };
    let mut places = mounts.iter().map(|mount| Path::new("/sys/fs/cgroup").join(mount).join(own));
    places.find(|place| place.join("cgroup.procs").exists())
}
