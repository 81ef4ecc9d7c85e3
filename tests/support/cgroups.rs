//! A job's cgroups, as a manager would make them, beneath the test's own.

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

/// Runs what follows as a user with no rights.
pub fn as_nobody() -> String {
    format!("setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups")
}

/// A site whose tasks can run `sh opens FILE...` and `sh widest`.
pub fn site_with(site: Site) -> Site {
    for (name, script) in TASK_SCRIPTS {
        site.write(name, script);
    }
    site.set("cpu.unit", "'thread'")
}

pub fn confined_site(gpus: usize) -> Site {
    site_with(Site::confined().with_device_files(gpus))
}

/// Memory limits are set only in a guest.
pub fn guest_site() -> Site {
    assert!(is_guest(), "this test needs the guest");
    site_with(Site::confined()).set("confine.memory", "true")
}

fn is_guest() -> bool {
    fs::read_to_string("/proc/cmdline").unwrap().contains("guest_cgroup=")
}

pub struct Job {
    /// Each v1 controller's, and under the empty name that of v2.
    cgroups: Vec<(&'static str, PathBuf)>,
}

impl Job {
    /// Named as a systemd unit is.
    pub fn new() -> Self {
        Self::with_suffix(".scope")
    }

    pub fn with_suffix(suffix: &str) -> Self {
        assert!(is_root(), "this test needs root");
        let name = format!("test-{:x}{suffix}", fastrand::u64(..));
        let mut job = Self { cgroups: Vec::new() };
        for controller in
            ["cpuset", "devices", ""].into_iter().chain(is_guest().then_some("memory"))
        {
            let Some(own) = own_cgroup(controller) else { continue };
            fs::create_dir(own.join(&name)).unwrap();
            job.cgroups.push((controller, own.join(&name)));
            for file in ["cpuset.mems", "cpuset.cpus"].iter().filter(|_| controller == "cpuset") {
                fs::write(own.join(&name).join(file), fs::read(own.join(file)).unwrap()).unwrap();
            }
        }
        // As systemd sets it. Since Linux 5.11 it is always on.
        job.find("memory").inspect(|it| fs::write(it.join("memory.use_hierarchy"), "1").unwrap());
        job
    }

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

    /// A batch script. Its shell stays in the job beside what it runs, unless it says `exec`.
    pub fn batch(&self, site: &Site, script: &str) -> Command {
        let enter =
            |cgroup: &Path| format!("echo 0 >'{}/cgroup.procs' || exit\n", cgroup.display());
        let entry: String = self.directories().map(enter).collect();
        site.shell(&format!("{entry}{script}\nexit $?"))
    }

    /// Has steps made in the job's v2 cgroup, and so filtered by BPF on a hybrid host too.
    pub fn on_v2(&self, site: Site) -> Site {
        site.set("confine.cgroup_parent", &format!("{:?}", self.v2()))
    }

    /// The manager's own filter, which denies one of the kernel's memory devices.
    pub fn deny(&self, minor: u32, descendants: Descendants) {
        attach_filter(self.v2(), minor, descendants);
    }

    /// Gives the job's v2 cgroup to the user, as systemd does.
    pub fn delegate(&self) {
        for file in [".", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control"] {
            std::os::unix::fs::chown(self.v2().join(file), Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    pub fn children(&self) -> Vec<PathBuf> {
        self.directories().flat_map(children).collect()
    }

    /// No cgroup is left beneath the job's, and no controller is left turned on.
    #[track_caller]
    pub fn assert_as_found(&self) {
        assert_eq!(self.children(), Vec::<PathBuf>::new());
        if let Some(v2) = self.find("") {
            assert_eq!(fs::read_to_string(v2.join("cgroup.subtree_control")).unwrap().trim(), "");
            assert_eq!(fs::read_to_string(v2.join("cgroup.type")).unwrap(), "domain\n");
        }
    }

    pub fn wait_until_empty(&self) {
        let is_empty = |cgroup: &PathBuf| {
            ["tasks", "cgroup.threads"]
                .iter()
                .all(|list| fs::read(cgroup.join(list)).unwrap_or_default().is_empty())
        };
        eventually("the job's processes end", || {
            self.directories().flat_map(tree).all(|it| is_empty(&it))
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for cgroup in self.directories().flat_map(tree) {
            // A process leaves its cgroup a moment after it ends.
            for _ in 0..200 {
                if fs::remove_dir(&cgroup).is_ok() || !cgroup.exists() {
                    break;
                }
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
    }
}

pub fn attach_filter(cgroup: &Path, minor: u32, descendants: Descendants) {
    let program = filter::program(&[(1, minor)].into());
    let (cgroup, program) = (File::open(cgroup).unwrap(), bpf::load_device_filter(&program));
    bpf::attach_device_filter(cgroup.as_fd(), program.unwrap().as_fd(), descendants).unwrap();
}

fn children(cgroup: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
}

/// The deepest first.
fn tree(cgroup: &Path) -> Vec<PathBuf> {
    children(cgroup).iter().flat_map(|child| tree(child)).chain([cgroup.to_owned()]).collect()
}

fn own_cgroup(controller: &str) -> Option<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = memberships.lines().find_map(|line| line.split_once(&format!(":{controller}:/")))?.1;
    let mounts = if controller.is_empty() { vec!["unified", ""] } else { vec![controller] };
    let mut places = mounts.iter().map(|mount| Path::new("/sys/fs/cgroup").join(mount).join(own));
    places.find(|place| place.join("cgroup.procs").exists())
}
