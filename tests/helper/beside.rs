//! Tests of memory limits on cgroup v2 when steprun's own cgroup has other processes, as a login
//! session's has. `steprun-helper` then makes the step's cgroup beside steprun's, and not beneath
//! it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;
use serde_json::json;
use steprun_sys::bpf::Descendants;
use support::cgroups::{Job, as_nobody, attach_filter};
use support::running::Running;
use support::{Helper, Run, Site, eventually, isolated, other_processes};

use crate::requests::{Client, cgroups};

/// A command that uses 100 MiB of memory.
const HOG: &str = "dd if=/dev/zero of=/dev/null bs=100M count=1";

/// The cgroups of a login as systemd makes them: a slice with one login session in it. Both are
/// made inside `job`, which removes them at the end.
struct Login {
    site: Site,
    job: Job,
    session: PathBuf,
}

impl Login {
    fn new(slice: &str) -> Self {
        let site = crate::site().set("confine.memory", "true");
        let job = Job::new();
        let session = job.v2().join(slice).join("session-1.scope");
        fs::create_dir_all(&session).unwrap();
        for above in [job.v2(), session.parent().unwrap()] {
            fs::write(above.join("cgroup.subtree_control"), "+cpuset +cpu +memory +pids").unwrap();
        }
        Self { site, job, session }
    }

    /// Returns a command that runs `line` as an ordinary user, from a shell in the login session's
    /// cgroup.
    fn shell(&self, line: &str) -> Command {
        self.site.shell(&format!(
            "echo 0 >{:?}/cgroup.procs; {} {line}; exit $?",
            self.session,
            as_nobody()
        ))
    }

    /// Returns the number of cgroups that steprun has made beside the login session's cgroup.
    fn steps(&self) -> usize {
        let entries = fs::read_dir(self.session.parent().unwrap()).unwrap().flatten();
        entries.filter(|entry| entry.file_name().to_str().unwrap().starts_with("steprun")).count()
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_step_beside_its_caller_has_its_limit_and_keeps_the_callers_cpus_filter_and_slice() {
    let login = Login::new("user-7.slice");
    let _helper = login.site.start_helper();
    login.shell(&format!("bin/steprun --mem=30M {HOG}")).run().exits(137).says(&["limit 30M"]);
    let nested = format!("bin/steprun --mem=200M bin/steprun --mem=30M {HOG}");
    login.shell(&nested).run().exits(137).says(&["limit 30M"]);

    fs::write(login.session.join("cpuset.cpus"), "2-3").unwrap();
    attach_filter(&login.session, 8, Descendants::Refused);
    fs::write(login.job.v2().join("memory.max"), "60M").unwrap();
    login
        .site
        .write("loose.toml", login.site.read("config.toml").replace("cpus = true", "cpus = false"));
    let step = "bin/steprun --config loose.toml --mem=200M";
    login
        .shell(&format!("{step} sh -c 'sh widest; sh opens /dev/random'"))
        .run()
        .prints(&["2-3", "EPERM"]);
    login.shell(&format!("{step} {HOG}")).run().exits(137);
    assert_eq!(login.steps(), 0);
}

#[test]
#[ignore = "needs the guest"]
fn a_limit_of_the_callers_own_is_never_left_behind() {
    isolated(|| {
        for (slice, file, value, cause) in [
            ("user-7.slice", "memory.max", "500M", "escape its memory.max"),
            ("user-7.slice", "memory.swap.max", "0", "escape its memory.swap.max"),
            ("user-7.slice", "pids.max", "100", "escape its pids.max"),
            ("user-7.slice", "cpu.max", "90000", "escape its cpu.max"),
            ("user-7.slice", "cpu.weight", "10", "escape its cpu.weight"),
            ("system.slice", "pids.max", "max", "holds processes"),
        ] {
            let login = Login::new(slice);
            let _helper = login.site.start_helper();
            fs::write(login.session.join(file), value).unwrap();
            let _shell = Running::start(&mut login.shell("sh -c 'echo; cat'"));
            fs::write(login.session.join("cgroup.procs"), "0").unwrap();
            let before = cgroups();
            Client::probed(&login.site, true)
                .is_refused(json!({"create": {"memory_bytes": 1 << 30}}), cause);
            assert_eq!(cgroups(), before);
            fs::write("/sys/fs/cgroup/cgroup.procs", "0").unwrap();
        }
    });
}

#[test]
#[ignore = "needs the guest"]
fn killing_the_callers_cgroup_kills_the_step_even_if_its_keeper_is_stopped() {
    isolated(|| {
        let login = Login::new("user-7.slice");
        let _helper = login.site.start_helper();
        login.site.write("task", "setsid sleep 1000 & kill -STOP $PPID; echo; wait");
        let step = Running::start(&mut login.shell("bin/steprun --mem=30M setsid sh task"));
        assert_eq!(login.steps(), 1);
        // The login session's processes are killed one by one, since older kernels have no
        // `cgroup.kill`.
        for id in fs::read_to_string(login.session.join("cgroup.procs")).unwrap().lines() {
            let _ = kill(Pid::from_raw(id.parse().unwrap()), SIGKILL);
        }
        drop(step);
        eventually("all is gone", || other_processes() == ["steprun-helper"] && login.steps() == 0);
    });
}

#[test]
#[ignore = "needs the guest"]
fn a_helper_that_cannot_copy_device_filters_makes_no_cgroup_beside_its_caller() {
    isolated(|| {
        let login = Login::new("user-7.slice");
        attach_filter(&login.session, 8, Descendants::Refused);
        let helper = "setpriv --bounding-set=-sys_admin steprun-helper --listen helper.sock";
        let _helper = Helper(login.site.shell(&format!("exec {helper}")).spawn().unwrap());
        eventually("the helper has its socket", || login.site.path("helper.sock").exists());
        let step = "bin/steprun -v --mem=200M sh opens /dev/random";
        eventually("the helper answers", || {
            !login.shell(step).run().stderr.contains("without the helper")
        });
        login.shell(step).run().prints(&["EPERM"]).says(&["cannot copy its device filters"]);
        assert_eq!(login.steps(), 0);
    });
}
