//! Tests that a sweep confines each of its items, and leaves no cgroup behind however it ends.

use support::cgroups::{Job, as_nobody, confined_site, guest_site};
use support::{Run, Site, eventually, isolated};

/// The script of a sweep's item N. It prints which GPUs it can open, writes its parent's and its
/// own process id to the file `atN`, and stays until there is a file `goN`.
const ITEM: &str = "echo $(sh opens gpu0 gpu1); echo $PPID $$ >new$1; mv new$1 at$1
    until [ -e go$1 ]; do sleep 0.05; done";

/// Returns the test fixture with a socket configured for `steprun-helper`, and with programs and a
/// state directory that any user can use.
fn site_for_users(site: Site) -> Site {
    let site = site.with_helper_socket();
    site.install_programs();
    site.write("item", ITEM);
    site.shell("install -d -m 1777 state").run().succeeds();
    site
}

#[test]
#[ignore = "needs root"]
fn whichever_of_a_sweep_and_a_keeper_is_killed_the_tasks_end_and_the_cgroups_go() {
    isolated(|| {
        // When root runs the sweep, steprun makes the cgroups itself. When the user `nobody` runs
        // it, `steprun-helper` makes them.
        for user in [String::new(), as_nobody()] {
            let job = Job::new();
            let site = site_for_users(confined_site(2));
            let _helper = site.start_helper();
            let script = format!(
                "{user} bin/steprun -Q --array=1-3 --gres=gpu:1 sh item {{}} &
                until [ -e at1 -a -e at2 ]; do sleep 0.05; done
                read keeper task <at1; kill -9 $keeper
                until [ -e at3 ]; do sleep 0.05; done
                [ -e /proc/$task ] || echo ended; kill -9 $!"
            );
            job.batch(&site, &script).run().prints(&[
                "open EPERM",
                "EPERM open",
                "open EPERM",
                "ended",
            ]);
            job.wait_until_empty();
            eventually("the cgroups are removed", || job.children().is_empty());
            job.assert_as_found();
        }
    });
}

/// For a single step, a steprun that is alone in its cgroup moves into a child cgroup that is
/// removed when the step ends. For a sweep it must not, or the end of one of the sweep's items
/// would remove the cgroups of the other items.
#[test]
#[ignore = "needs the guest"]
fn a_sweep_that_is_alone_in_its_cgroup_stays_there_while_its_items_overlap() {
    for has_helper in [false, true] {
        let job = Job::new();
        let site = site_for_users(guest_site());
        job.delegate();
        let _helper = if has_helper { Some(site.start_helper()) } else { None };
        site.write(
            "item",
            "touch at$1; until [ -e at2 ]; do sleep 0.05; done
            [ $1 != 2 ] || until [ -e at3 ]; do sleep 0.05; done
            sh widest | grep -c '^[0-9]*$'",
        );
        let sweep = "bin/steprun -Q --array=1-3%2 -c1 --mem=64M sh item {}";
        job.batch(&site, &format!("exec {} {sweep}", as_nobody())).run().prints(&["1", "1", "1"]);
        job.assert_as_found();
    }
}
