//! Root's steps in the cgroups of real Slurm jobs, on cgroup v2 with `ConstrainDevices`.

mod guest_slurm {
    use crate::job::guest_site;
    use crate::running::Running;
    use crate::support::{Run, Site, eventually};

    const JOB: &str = "srun --quiet -n1 -c4 --mem=200M --gres=gpu:v100:2";

    /// The node's other two GPUs are left out, so that only Slurm's filter denies them.
    fn site() -> Site {
        let site = guest_site().with_gpu("file = '/dev/gpu0'").with_gpu("file = '/dev/gpu1'");
        site.set("confine.required", "true")
    }

    fn wait_until_slurm_has_cleaned_up(site: &Site) {
        let left = "find /sys/fs/cgroup -name 'job_*' -o -name 'steprun*'";
        eventually("the job's cgroups are gone", || site.shell(left).run().stdout.is_empty());
        let state = || site.shell("sinfo --noheader --format=%T").run().stdout;
        eventually("the node is idle", || state() == "idle\n");
    }

    #[test]
    #[ignore = "needs the guest with Slurm"]
    fn a_step_narrows_the_job_and_keeps_slurms_filter() {
        let site = site();
        site.write("task", r#"test "$(sh widest)" = $STEPRUN_CPUS && sh opens /dev/gpu[0-3]"#);
        let step = "steprun -n1 -c1 --gres=gpu:1 sh task";
        let script = format!("{JOB} sh -c '{step}; sh opens /dev/gpu[0-3]; exec {step} '");
        let narrowed = "open EPERM EPERM EPERM";
        site.shell(&script).run().prints(&[narrowed, "open open EPERM EPERM", narrowed]);
        wait_until_slurm_has_cleaned_up(&site);
    }

    #[test]
    #[ignore = "needs the guest with Slurm"]
    fn slurm_still_ends_the_tasks_and_removes_the_cgroups() {
        let site = site();
        site.write("task", "setsid sleep 999 & echo $SLURM_JOB_ID; exec sleep 999");
        for step in ["steprun -n1 -c1 sh task; exit", "exec steprun -n1 -c1 --mem=50M sh task"] {
            let job = Running::start(&mut site.shell(&format!("{JOB} sh -c '{step}'")));
            site.shell(&format!("scancel --signal=KILL {}", job.first_line)).run().succeeds();
            drop(job);
            wait_until_slurm_has_cleaned_up(&site);
        }
    }
}
