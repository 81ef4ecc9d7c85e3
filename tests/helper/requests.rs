//! Tests in which a client writes its own requests to `steprun-helper`, and asks for what it must
//! not get.
#![allow(unsafe_code, reason = "a client is a fork that has become a user")]

use std::fs;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{setgroups, setresgid, setresuid};
use serde_json::{Value, json};
use steprun_helper::protocol::Channel;
use steprun_sys::fork;
use support::cgroups::Job;
use support::{NOBODY, Run, Site, eventually, isolated};

use crate::site;

/// Runs `body` in a forked child, and fails if the child panics. Call this only inside `isolated`,
/// where no other test runs in the same process.
pub fn in_a_child(body: impl FnOnce()) {
    // SAFETY: the only other thread is the test harness's, which holds no lock while it waits.
    let Some(child) = unsafe { fork::fork() }.unwrap() else {
        fork::exit_now(catch_unwind(AssertUnwindSafe(body)).is_err().into())
    };
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
}

fn become_uid(uid: u32) {
    setgroups(&[]).and(setresgid(uid.into(), uid.into(), uid.into())).unwrap();
    setresuid(uid.into(), uid.into(), uid.into()).unwrap();
}

/// Runs `body` in a forked child that has become the user `uid`.
pub fn as_uid(uid: u32, body: impl FnOnce()) {
    in_a_child(|| {
        become_uid(uid);
        body();
    });
}

/// Moves this process into the cgroups of `job`.
pub fn enter(job: &Job) {
    for cgroup in job.directories() {
        fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
    }
}

/// Runs `body` in a forked child that is an ordinary user's process in the cgroups of `job`.
pub fn in_job(job: &Job, body: impl FnOnce()) {
    in_a_child(|| {
        enter(job);
        become_uid(NOBODY);
        body();
    });
}

/// A connection to `steprun-helper`, on which a test can send any JSON as a request.
pub struct Client(Channel);

impl Client {
    pub fn connect(site: &Site) -> Self {
        let socket =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)
                .unwrap();
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(&site.path("helper.sock")).unwrap())
            .unwrap();
        Self(Channel(socket))
    }

    /// Connects to `steprun-helper`, and sends the `probe` request that must come first, which asks
    /// what the helper can enforce. `memory` says whether that request asks about memory limits.
    pub fn probed(site: &Site, memory: bool) -> Self {
        let client = Self::connect(site);
        let wanted = json!({"cpus": true, "devices": true, "memory": memory});
        assert!(client.ask(json!({"probe": {"wanted": wanted, "devices": []}})).contains("offer"));
        client
    }

    pub fn answer(&self) -> String {
        self.0.receive::<Value>(Duration::from_secs(120)).unwrap().unwrap().0.to_string()
    }

    pub fn ask(&self, request: Value) -> String {
        self.0.send(&request).unwrap();
        self.answer()
    }

    #[track_caller]
    pub fn is_refused(&self, request: Value, cause: &str) {
        let answer = self.ask(request);
        assert!(answer.contains("refused") && answer.contains(cause), "{answer}");
    }

    #[track_caller]
    pub fn confine(&self, spec: Value) {
        let answers = [self.ask(json!({"create": spec})), self.ask(json!({"enter": 0}))];
        assert!(answers[0].contains("created") && answers[1].contains("entered"), "{answers:?}");
    }
}

/// Returns the text of `/proc/self/cgroup`.
pub fn cgroups() -> String {
    fs::read_to_string("/proc/self/cgroup").unwrap()
}

fn wait_until_as_found(job: &Job) {
    eventually("the cgroups go", || job.children().is_empty());
}

#[test]
#[ignore = "needs root"]
fn a_bad_request_is_refused_with_its_cause_and_leaves_nothing() {
    isolated(|| {
        let site = site();
        let job = Job::new();
        let _helper = site.start_helper();
        fs::write(job.find("cpuset").unwrap_or_else(|| job.v2()).join("cpuset.cpus"), "0").unwrap();
        in_job(&job, || {
            let before = cgroups();
            for (spec, cause) in [
                (json!({"cpus": [1]}), "asks for CPU 1"),
                (json!({"cpus": [0, 1]}), "asks for CPU 1"),
                (json!({"cpus": []}), "is empty"),
                (json!({"memory_nodes": [77]}), "asks for memory node 77"),
                (json!({"memory_bytes": 1}), "turned off"),
                (json!({"denied": [[1, 3]]}), "1:3 is not of a GPU driver"),
                (json!({"task_filters": [[[1, 9]]]}), "1:9 is not of a GPU driver"),
                // The BPF filter packs a device's major and minor numbers into 32 bits, where a
                // minor this large would change the major.
                (json!({"denied": [[195, 4 << 20]]}), "there can be no device"),
                (json!({"task_filters": vec![[[1, 5]]; 65]}), "64 task filters"),
                (json!({"cpus": [0], "pid": 1}), "unknown field `pid`"),
                (json!({"cpus": [0], "parent": "/"}), "unknown field `parent`"),
            ] {
                Client::probed(&site, false).is_refused(json!({"create": spec}), cause);
            }
            let probed = Client::probed(&site, false);
            in_a_child(|| probed.is_refused(json!({"create": {}}), "another process"));
            Client::connect(&site).is_refused(json!({"create": {}}), "out of order");
            Client::probed(&site, false).is_refused(json!({"enter": 0}), "out of order");
            let client = Client::probed(&site, false);
            client.ask(json!({"create": {"cpus": [0]}}));
            client.is_refused(json!({"enter": 1}), "no such task filter");
            for (bytes, cause) in [
                (&b"\xff"[..], "malformed"),
                (br#"{"version": 2, "anything": 1}"#, "has version 2"),
                (&[b' '; 129 << 10], "past the limit"),
            ] {
                let client = Client::connect(&site);
                socket::send(client.0.0.as_raw_fd(), bytes, MsgFlags::empty()).unwrap();
                assert!(client.answer().contains(cause));
            }
            assert_eq!(cgroups(), before);
        });
        wait_until_as_found(&job);
    });
}

#[test]
#[ignore = "needs root"]
fn a_connection_moves_no_process_of_another_user_or_another_job() {
    isolated(|| {
        let site = site();
        let job = Job::new();
        let other = Job::new();
        let _helper = site.start_helper();
        // The test connects to `steprun-helper` as root, since only root can change its uid or its
        // cgroups after connecting.
        let cases: [(&dyn Fn(), _); 2] = [
            (&|| become_uid(NOBODY), "not a process of uid 0"),
            (&|| enter(&other), "other cgroups"),
        ];
        for (change, cause) in cases {
            in_a_child(|| {
                enter(&job);
                let client = Client::probed(&site, false);
                client.ask(json!({"create": {"cpus": [0]}}));
                change();
                let before = cgroups();
                client.is_refused(json!({"enter": 0}), cause);
                assert_eq!(cgroups(), before);
            });
        }
        wait_until_as_found(&job);
    });
}

#[test]
#[ignore = "needs root"]
fn asking_again_for_less_confinement_gains_nothing_and_stays_in_the_job() {
    isolated(|| {
        let site = site();
        let job = Job::new();
        let _helper = site.start_helper();
        in_job(&job, || {
            let first = Client::probed(&site, false);
            let second = Client::probed(&site, false);
            first.confine(json!({"cpus": [0], "denied": [[1, 7]]}));
            // The second connection sent its opening `probe` request while this process was in the
            // job's cgroups. The process has since left those cgroups, so `steprun-helper` must
            // refuse to create a cgroup for it.
            second.is_refused(json!({"create": {"cpus": [1]}}), "other cgroups");
            Client::probed(&site, false)
                .is_refused(json!({"create": {"cpus": [1]}}), "asks for CPU 1");
            Client::probed(&site, false).confine(json!({"memory_nodes": [0], "denied": [[1, 5]]}));
            site.shell("sh opens gpu0 gpu1; sh widest").run().prints(&["EPERM EPERM", "0"]);
            let name = job.directories().next().unwrap().file_name().unwrap().to_str().unwrap();
            assert_eq!(cgroups().matches(name).count(), job.directories().count());
        });
        wait_until_as_found(&job);
    });
}

/// Once a process's first thread has exited, `/proc` shows the process in each v1 hierarchy's root.
#[test]
#[ignore = "needs a guest with cgroup v1"]
fn a_process_whose_first_thread_has_exited_cannot_leave_its_job() {
    isolated(|| {
        let site = &*Box::leak(Box::new(site()));
        let job = Job::new();
        let _helper = site.start_helper();
        in_job(&job, || {
            std::thread::spawn(|| {
                let outcome = catch_unwind(|| {
                    eventually("the first thread exits", || cgroups().contains(":cpuset:/\n"));
                    let client = Client::probed(site, false);
                    client.ask(json!({"create": {"cpus": [0]}}));
                    client.is_refused(json!({"enter": 0}), "is exiting");
                });
                fork::exit_now(outcome.is_err().into())
            });
            // SAFETY: `SYS_exit` ends only this thread, and the other thread borrows nothing from its stack.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
    });
}

#[test]
#[ignore = "needs root and many processes"]
fn a_user_at_the_limit_is_refused_and_others_are_served() {
    isolated(|| {
        let site = site();
        let job = Job::new();
        let _helper = site.start_helper();
        let kept: Vec<Client> = (0..512).map(|_| Client::connect(&site)).collect();
        assert!(Client::connect(&site).answer().contains("a user may have 512"));
        crate::as_user(&job, &site, "steprun --gres=gpu:1 sh opens gpu0 gpu1")
            .run()
            .prints(&["open EPERM"]);
        // `steprun-helper` closes idle connections, so that a user cannot keep the root processes
        // that serve those connections alive for ever.
        for client in &kept {
            assert!(matches!(client.0.receive::<Value>(Duration::from_secs(120)), Ok(None)));
        }
    });
}

#[test]
#[ignore = "needs the guest"]
fn ending_a_step_kills_nothing_beneath_the_cgroup_that_its_client_was_moved_to() {
    isolated(|| {
        let site = site();
        let job = Job::new();
        job.delegate();
        let _helper = site.start_helper();
        in_job(&job, || {
            // This process is alone in the job's cgroup. So when it asks for a memory limit,
            // `steprun-helper` moves it into a child cgroup.
            let first = Client::probed(&site, true);
            assert!(first.ask(json!({"create": {"memory_bytes": 1 << 30}})).contains("created"));
            assert!(cgroups().contains("/steprun-"));
            let second = Client::probed(&site, true);
            second.confine(json!({"memory_bytes": 1 << 30}));

            // `steprun-helper` closes the connection when it has finished cleaning up after that
            // connection's step.
            first.0.send(&json!("done")).unwrap();
            assert!(first.0.receive::<Value>(Duration::from_secs(120)).unwrap().is_none());
        });
    });
}
