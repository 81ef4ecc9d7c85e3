//! Tests of steps that root runs in the cgroups of real Slurm jobs, on cgroup v2 with
//! `ConstrainDevices`.

use support::cgroups::guest_site;
use support::{Run, Site, eventually};

const JOB: &str = "--quiet -n1 -c4 --mem=200M --gres=gpu:v100:2";
const STEP: &str = "steprun -n1 -c1 --gres=gpu:1";

/// Returns a test fixture whose config lists only the job's two GPUs, so that only Slurm's filter
/// denies the node's other two.
fn site() -> Site {
    let site = guest_site().with_gpu("file = '/dev/gpu0'").with_gpu("file = '/dev/gpu1'");
    site.write("task", r#"test "$(sh widest)" = $STEPRUN_CPUS && sh opens /dev/gpu[0-3]"#);
    site
}

fn job_cgroups(site: &Site) -> String {
    site.shell("find /sys/fs/cgroup -name 'job_*' -o -name 'steprun*' | sort").run().stdout
}

fn wait_until_slurm_has_cleaned_up(site: &Site) {
    eventually("the job's cgroups are gone", || job_cgroups(site).is_empty());
    eventually("the node is idle", || {
        site.shell("sinfo --noheader --format=%T").run().stdout == "idle\n"
    });
}

#[test]
#[ignore = "needs a guest with Slurm"]
fn in_a_batch_script_a_step_narrows_the_job_and_keeps_slurms_filter() {
    let site = site().set("confine.required", "true");
    let script = format!("{STEP} sh task; sh opens /dev/gpu[0-3]");
    let job = site.shell(&format!("sbatch {JOB} --wait -o out --wrap '{script}'; cat out")).run();
    job.prints(&["open EPERM EPERM EPERM", "open open EPERM EPERM"]);
    wait_until_slurm_has_cleaned_up(&site);
}

#[test]
#[ignore = "needs a guest with Slurm"]
fn under_srun_a_step_is_filtered_unless_slurm_has_bound_the_task() {
    let site = site();
    site.shell(&format!("srun {JOB} {STEP} sh task")).run().prints(&["open EPERM EPERM EPERM"]);

    // With `--gpu-bind`, Slurm gives each task a filter narrower than its step's. steprun must
    // leave the task behind that filter.
    let bound = "--quiet -n2 -c2 --mem=200M --gres=gpu:v100:2 --gpu-bind=map_gpu:0,0";
    let job =
        site.shell(&format!("srun {bound} steprun -N1 -n1 --overlap --gres=none -v sh task")).run();
    job.prints(&["open EPERM EPERM EPERM"; 2]).says(&["advisory", "allows no other beneath it"]);
    wait_until_slurm_has_cleaned_up(&site);
}
