//! Tests of the config key `confine.cgroup_parent`, which names the v2 cgroup that steps are made in.

use std::fs;

use support::cgroups::{Job, guest_site};
use support::{Run, Site};

#[test]
fn a_parent_that_is_no_cgroup_is_refused() {
    for (parent, why) in [("'/missing'", "No such file"), ("'/dev'", "not a cgroup v2 directory")] {
        let site = Site::new().set("confine.cgroup_parent", parent);
        site.steprun("echo started").run().is_refused(&["confine.cgroup_parent", why]);
        assert!(site.stepctl("check").run().exits(1).stdout.contains(why));
    }
}

#[test]
#[ignore = "needs the guest"]
fn steps_and_the_steps_inside_them_go_beneath_the_parent() {
    let job = Job::new();
    let tree = Job::new();
    let site = tree.on_v2(guest_site());
    let name = tree.v2().file_name().unwrap().display();
    let script = "steprun -c4 sh -c 'cat /proc/self/cgroup; steprun -c1 cat /proc/self/cgroup'";
    let places = job.batch(&site, script).run().succeeds().stdout;
    let (outer, inner) = places.split_once('\n').unwrap();
    assert!(outer.starts_with(&format!("0::/{name}/steprun-")), "{places}");
    assert!(inner.starts_with(&format!("{outer}/steprun-")), "{places}");
    job.assert_as_found();
    tree.assert_as_found();
}

#[test]
#[ignore = "needs the guest"]
fn controllers_that_were_on_or_that_others_use_stay_on() {
    let tree = Job::new();
    let site = tree.on_v2(guest_site());
    let control = tree.v2().join("cgroup.subtree_control");
    fs::write(&control, "+memory").unwrap();
    site.steprun("-c2 --mem=64M sh widest").run().prints(&["0-1"]);
    assert_eq!(fs::read_to_string(&control).unwrap(), "memory\n");

    let theirs = tree.v2().join("theirs");
    let task = format!("mkdir {0} && echo 5 >{0}/cpuset.cpus", theirs.display());
    site.script("-c2", &task).run().succeeds();
    assert_eq!(fs::read_to_string(theirs.join("cpuset.cpus")).unwrap(), "5\n");
    assert_eq!(tree.children(), [theirs]);
}

#[test]
#[ignore = "needs the guest"]
fn a_parent_that_lacks_the_steps_cpus_is_refused() {
    let tree = Job::new();
    fs::write(tree.v2().join("cpuset.cpus"), "1-15").unwrap();
    let site = tree.on_v2(guest_site());
    site.steprun("-c2 echo started").run().is_refused(&["asks for CPU 0", "1-15"]);
    tree.assert_as_found();
}
