//! A helper that is absent, hung, killed, of another version, or not root's.

pub mod root {
    use std::os::fd::{AsRawFd, OwnedFd};
    use std::os::unix::net::UnixListener;

    use nix::sys::signal::{Signal, kill};
    use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};
    use nix::unistd::Pid;

    use crate::job::Job;
    use crate::requests::as_uid;
    use crate::running::Running;
    use crate::support::{NOBODY, Run, Site, eventually, isolated, processes};
    use crate::{as_user, site};

    const STEP: &str = "steprun --gres=gpu:1 sh opens gpu0 gpu1";

    pub fn listen(site: &Site) -> OwnedFd {
        let listener =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)
                .unwrap();
        socket::bind(listener.as_raw_fd(), &UnixAddr::new(&site.path("helper.sock")).unwrap())
            .unwrap();
        site.shell("chmod 666 helper.sock").run().succeeds();
        socket::listen(&listener, Backlog::MAXCONN).unwrap();
        listener
    }

    #[test]
    #[ignore = "needs root"]
    fn with_none_a_step_runs_unconfined_in_silence_unless_that_is_required() {
        let (site, job) = (site(), Job::new());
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
    fn one_that_hangs_does_not_hang_the_launch() {
        let (site, job) = (site(), Job::new());
        let helper = site.start_helper();
        kill(Pid::from_raw(helper.0.id() as i32), Signal::SIGSTOP).unwrap();
        as_user(&job, &site, STEP).run().prints(&["open open"]).says(&["did not answer in 10 s"]);
    }

    #[test]
    #[ignore = "needs root"]
    fn one_of_another_version_is_not_used() {
        let (site, job) = (site(), Job::new());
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
                step.arg("true")
                    .run()
                    .succeeds()
                    .says(&["the socket is uid 65533's, and not root's"]);
            });
        });
    }

    #[test]
    #[ignore = "needs root"]
    fn killing_it_harms_no_step_and_the_next_one_removes_the_cgroups() {
        isolated(|| {
            let (site, job) = (site(), Job::new());
            let _first = site.start_helper();
            let line = "steprun -c1 --gres=gpu:1 sh -c 'echo; cat; sh opens gpu0 gpu1; sh widest'";
            let step = Running::start(&mut as_user(&job, &site, line));
            let helpers = || processes().into_iter().filter(|it| it.name == "steprun-helper");
            helpers().for_each(|it| _ = kill(it.pid, Signal::SIGKILL));
            eventually("they end", || helpers().count() == 0);
            let _second = site.start_helper();
            assert_eq!(step.finish(), "open EPERM\n0");
            eventually("the cgroups go", || job.children().is_empty() && helpers().count() == 1);
            job.assert_as_found();
        });
    }

    #[test]
    #[ignore = "needs root"]
    fn what_a_killed_step_leaves_stays_confined_and_its_cgroups_go_after_it() {
        isolated(|| {
            let (site, job) = (site(), Job::new());
            let _helper = site.start_helper();
            site.write("left", "until [ -e go ]; do sleep 0.1; done; sh opens gpu0 gpu1 >saw");
            site.write("task", "setsid sh left <&- >&- 2>&- & echo; cat");
            let step = Running::start(&mut as_user(&job, &site, "steprun --gres=gpu:1 sh task"));
            let ours =
                processes().into_iter().filter(|it| ["steprun", "stepkeeper"].contains(&&*it.name));
            let ours: Vec<Pid> = ours.map(|it| it.pid).collect();
            for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
                ours.iter().for_each(|&pid| _ = kill(pid, signal));
            }
            drop(step);
            site.write("go", "");
            eventually("the cgroups go", || job.children().is_empty());
            assert_eq!(site.read("saw"), "open EPERM\n");
        });
    }
}
