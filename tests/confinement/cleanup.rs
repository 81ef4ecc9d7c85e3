//! Nothing is left behind.

use crate::job::{Job, confined_site, guest_site};
use crate::running::Running;
use crate::support::{Run, isolated};

const STEP: &str = "steprun -c1 --gres=gpu:1 --confine-devices=task";

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_steps_cgroups_are_beneath_the_jobs_while_it_runs_and_then_gone() {
        let (job, site) = (Job::new(), confined_site(2));
        let step = Running::start(&mut job.batch(&site, &format!("{STEP} sh -c 'echo; cat'")));
        assert!(!job.children().is_empty());
        step.finish();
        job.assert_as_found();

        for (task, status) in [("false", 1), ("./missing", 127), ("-D missing true", 125)] {
            job.batch(&site, &format!("{STEP} {task}")).run().exits(status);
            job.assert_as_found();
        }
    }

    #[test]
    #[ignore = "needs root"]
    fn daemons_and_nested_steps_end_with_the_step() {
        isolated(|| {
            let (job, site) = (Job::new(), confined_site(2));
            let nested = "setsid steprun --gres=gpu:0 sh -c \": >ready; exec sleep 999\"";
            let task =
                format!("setsid sleep 999 & {nested} & until test -e ready; do sleep 0.01; done");
            job.batch(&site, &format!("{STEP} sh -c '{task}'")).run().succeeds();
            job.assert_as_found();
        });
    }

    #[test]
    #[ignore = "needs root"]
    fn the_next_step_removes_what_a_killed_launcher_left() {
        isolated(|| {
            let (job, site) = (Job::new(), confined_site(2));
            let script = format!(r#"exec {STEP} sh -c "echo $$ \$PPID; exec cat""#);
            let step = Running::start(&mut job.batch(&site, &script));
            // Either would clean up after the other.
            let (launcher, keeper) = step.first_line.split_once(' ').unwrap();
            site.shell(&format!("kill -STOP {launcher}; kill -9 {keeper} {launcher}"))
                .run()
                .succeeds();
            drop(step);
            job.wait_until_empty();
            assert!(!job.children().is_empty());

            job.batch(&site, &format!("{STEP} true")).run().succeeds();
            job.assert_as_found();
        });
    }
}

mod guest {
    use std::fs;

    use super::*;

    #[test]
    #[ignore = "needs the guest"]
    fn a_cgroup_that_cannot_be_made_starts_nothing_and_leaves_nothing() {
        for steprun in ["steprun", "exec steprun --mem=64M"] {
            let site = guest_site().with_device_files(3);
            let flags = "-n2 -c1 --gpus-per-task=1 --confine-devices=task";
            let script = format!("{steprun} {flags} echo started");
            // Each limit lets the launch get one cgroup further.
            let failures = (0..).take_while(|limit: &u32| {
                let job = Job::new();
                fs::write(job.v2().join("cgroup.max.descendants"), limit.to_string()).unwrap();
                let outcome = job.batch(&site, &script).run();
                job.assert_as_found();
                outcome.status != Some(0) && {
                    outcome.is_refused(&["cannot make a cgroup"]);
                    true
                }
            });
            assert!(failures.count() >= 4);
        }
    }
}

mod guest_v1 {
    use std::fs;

    use super::*;

    #[test]
    #[ignore = "needs a guest with cgroup v1"]
    fn a_cpuset_that_cannot_be_filled_starts_nothing_and_leaves_nothing() {
        let (job, site) = (Job::new(), guest_site());
        let cpuset = job.v1("cpuset");
        let theirs = cpuset.join("theirs");
        fs::create_dir(&theirs).unwrap();
        fs::write(theirs.join("cpuset.cpus"), "0").unwrap();
        for cgroup in [cpuset, &theirs] {
            fs::write(cgroup.join("cpuset.cpu_exclusive"), "1").unwrap();
        }
        job.batch(&site, "steprun -c2 --mem=64M echo started")
            .run()
            .is_refused(&["cannot confine CPUs"]);
        assert_eq!(job.children(), [theirs]);
    }
}
