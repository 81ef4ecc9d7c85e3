//! Tests of what a step does when `steprun-helper` is absent, hung, killed, of another version, or
//! not running as root.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;

use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};
use nix::unistd::Pid;
use support::cgroups::Job;
use support::running::Running;
use support::{NOBODY, Run, Site, eventually, isolated, processes};

use crate::requests::as_uid;
use crate::{as_user, site};

const STEP: &str = "steprun --gres=gpu:1 sh opens gpu0 gpu1";

/// Returns the ids of the processes in the test's PID namespace that have one of these names.
fn ids_of(names: &[&str]) -> Vec<Pid> {
    let named = processes().into_iter().filter(|process| names.contains(&process.name.as_str()));
    named.map(|process| process.pid).collect()
}

/// Listens on the socket where the test's steps look for `steprun-helper`, so that the test can
/// pose as the helper.
pub fn listen(site: &Site) -> OwnedFd {
    let listener =
        socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)
            .unwrap();
    socket::bind(listener.as_raw_fd(), &UnixAddr::new(&site.path("helper.sock")).unwrap()).unwrap();
    site.shell("chmod 666 helper.sock").run().succeeds();
    socket::listen(&listener, Backlog::MAXCONN).unwrap();
    listener
}

#[test]
#[ignore = "needs root"]
fn with_no_helper_a_step_runs_unconfined_in_silence_unless_that_is_required() {
    let site = site();
    let job = Job::new();
    assert_eq!(as_user(&job, &site, STEP).run().prints(&["open open"]).stderr, "");
    drop(site.start_helper());
    as_user(&job, &site, STEP)
        .run()
        .prints(&["open open"])
        .says(&["without the helper", "refused"]);
    as_user(&job, &site.set("confine.required", "true"), STEP)
        .run()
        .is_refused(&["cannot be confined"]);
}

#[test]
#[ignore = "needs root"]
fn a_helper_that_hangs_does_not_hang_the_launch() {
    let site = site();
    let job = Job::new();
    let helper = site.start_helper();
    kill(Pid::from_raw(helper.0.id() as i32), Signal::SIGSTOP).unwrap();
    as_user(&job, &site, STEP).run().prints(&["open open"]).says(&["did not answer in 10 s"]);
}

#[test]
#[ignore = "needs root"]
fn a_helper_of_another_version_is_not_used() {
    let site = site();
    let job = Job::new();
    let listener = UnixListener::from(listen(&site));
    std::thread::scope(|scope| {
        let peer = scope.spawn(|| {
            let (peer, _) = listener.accept().unwrap();
            socket::send(peer.as_raw_fd(), br#"{"version":2,"new":[]}"#, MsgFlags::empty())
                .unwrap();
            peer
        });
        as_user(&job, &site, STEP).run().prints(&["open open"]).says(&["has version 2"]);
        drop(peer.join());
    });
}

#[test]
#[ignore = "needs root"]
fn a_socket_that_is_not_roots_is_not_used() {
    isolated(|| {
        let site = site();
        as_uid(NOBODY - 1, || {
            let _listener = listen(&site);
            let mut step = site.command(site.path("bin/steprun"));
            step.arg("true").run().succeeds().says(&["the socket is uid 65533's, and not root's"]);
        });
    });
}

#[test]
#[ignore = "needs root"]
fn killing_the_helper_harms_no_step_and_the_next_helper_removes_the_cgroups() {
    isolated(|| {
        let site = site();
        let job = Job::new();
        let _first = site.start_helper();
        let line = "steprun -c1 --gres=gpu:1 sh -c 'echo; cat; sh opens gpu0 gpu1; sh widest'";
        let step = Running::start(&mut as_user(&job, &site, line));
        for helper in ids_of(&["steprun-helper"]) {
            let _ = kill(helper, Signal::SIGKILL);
        }
        eventually("the helper's processes end", || ids_of(&["steprun-helper"]).is_empty());
        let _second = site.start_helper();
        assert_eq!(step.finish(), "open EPERM\n0");
        eventually("the cgroups go", || {
            job.children().is_empty() && ids_of(&["steprun-helper"]).len() == 1
        });
        job.assert_as_found();
    });
}

#[test]
#[ignore = "needs root"]
fn what_a_killed_step_leaves_stays_confined_and_its_cgroups_go_after_it() {
    isolated(|| {
        let site = site();
        let job = Job::new();
        let _helper = site.start_helper();
        site.write("left", "until [ -e go ]; do sleep 0.1; done; sh opens gpu0 gpu1 >saw");
        site.write("task", "setsid sh left <&- >&- 2>&- & echo; cat");
        let step = Running::start(&mut as_user(&job, &site, "steprun --gres=gpu:1 sh task"));
        // steprun and its child `stepkeeper` are both stopped before they are killed, so that
        // neither can clean up after the other.
        let launcher_and_keeper = ids_of(&["steprun", "stepkeeper"]);
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            for &process in &launcher_and_keeper {
                let _ = kill(process, signal);
            }
        }
        drop(step);
        site.write("go", "");
        eventually("the cgroups go", || job.children().is_empty());
        assert_eq!(site.read("saw"), "open EPERM\n");
    });
}
