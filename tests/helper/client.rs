//! Tests of the client library of `steprun-helper`, through which the Slurm plugin has a task
//! confined.

use std::os::unix::net::UnixListener;
use std::time::Duration;

use steprun_cgroup::{CgroupSpec, Wanted};
use steprun_helper::protocol::client::confine_this_process;
use steprun_helper::protocol::{Channel, Reply, Request};
use support::cgroups::Job;
use support::{NOBODY, Run, Site, eventually, isolated};

use crate::failures::listen;
use crate::requests::{as_uid, in_job};
use crate::site;

/// Asks `steprun-helper` to deny this process the test's second GPU, with the requests that the
/// Slurm plugin sends.
fn confine(site: &Site) -> anyhow::Result<()> {
    let wanted = Wanted { cpus: false, devices: true, memory: false, caller_stays: false };
    let requests = [
        Request::Probe { wanted, devices: [(1, 7)].into() },
        Request::Create(CgroupSpec { denied: [(1, 7)].into(), ..CgroupSpec::default() }),
        Request::Enter(0),
    ];
    confine_this_process(&site.path("helper.sock"), &requests)
}

#[test]
#[ignore = "needs root"]
fn the_filter_outlasts_the_connection() {
    isolated(|| {
        let site = site();
        let job = Job::new();
        let _helper = site.start_helper();
        in_job(&job, || {
            confine(&site).unwrap();
            site.shell("sh opens gpu0 gpu1").run().prints(&["open EPERM"]);
        });
        eventually("the cgroups go", || job.children().is_empty());
    });
}

#[test]
#[ignore = "needs root"]
fn a_listener_that_is_not_root_is_not_believed() {
    isolated(|| {
        let site = site();
        as_uid(NOBODY - 1, || {
            let _listener = listen(&site);
            assert!(confine(&site).unwrap_err().to_string().contains("not root's"));
        });
    });
}

#[test]
#[ignore = "needs root"]
fn a_reply_to_another_request_is_not_success() {
    let site = site();
    let listener = UnixListener::from(listen(&site));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let peer = Channel(listener.accept().unwrap().0.into());
            while let Ok(Some(_)) = peer.receive::<Request>(Duration::ZERO) {
                peer.send(&Reply::Entered).unwrap();
            }
        });
        assert_eq!(confine(&site).unwrap_err().to_string(), "the helper gave a wrong answer");
    });
}
