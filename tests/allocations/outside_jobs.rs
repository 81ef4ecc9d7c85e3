//! Tests of a login outside any job, on a node whose GPUs a resource manager hands out.

use support::{Outcome, Run, Site, is_root, isolated};

use crate::four_gpus;

/// Two shell functions. `daemon NAME` starts a process called NAME as a child of init. `under
/// PARENT NAME` starts it as a child of a process called PARENT, which is a child of init.
const FUNCTIONS: &str = r#"
    runs() { until grep -qsx $1 /proc/[0-9]*/comm; do sleep 0.01; done; }
    daemon() { ln -s /bin/sleep $1; (./$1 600 & echo $! >pid); runs $1; }
    under() { ln -s /bin/sh $1; ln -s /bin/sleep $2; (./$1 -c "./$2 600; :" &); runs $2; }
"#;

/// Runs `script` as the init process of a new PID namespace, in which /run and /etc are empty.
fn on_node(site: &Site, script: &str) -> Outcome {
    let mut command = site.command("unshare");
    if !is_root() {
        command.args(["--user", "--map-root-user"]);
    }
    let empty = "set -e; mount -n -t tmpfs run /run; mount -n -t tmpfs etc /etc; \
        mount -n -t tmpfs spool /var/spool; cd $(mktemp -dp .)";
    command.args(["--pid", "--fork", "--mount-proc", "sh", "-c"]);
    command.arg(format!("{empty}; {FUNCTIONS} {script}; exit $?")).run()
}

const SLURM: &str = "mkdir /etc/slurm; daemon slurmd";

#[test]
fn a_step_outside_any_job_gets_no_gpu_of_a_managers_node() {
    isolated(|| {
        for (set_up, daemon) in [
            (SLURM, "slurmd"),
            ("daemon slurmd; cp pid /run/slurmd.pid", "slurmd"),
            (
                "mkdir -p /run/systemd/units; ln -s 1 /run/systemd/units/invocation:slurmd.service",
                "slurmd",
            ),
            ("touch /etc/pbs.conf; daemon pbs_mom", "pbs_mom"),
            ("export LSF_ENVDIR=/lsf; under lim sbatchd", "sbatchd"),
            ("export SGE_ROOT=/sge; daemon sge_execd", "sge_execd"),
            ("mkdir /etc/condor; under condor_master condor_startd", "condor_startd"),
            ("mkdir /run/flux; daemon flux-broker-3", "flux-broker"),
        ] {
            for flags in ["--gres=gpu:1", ""] {
                on_node(&four_gpus(), &format!("{set_up}; steprun {flags} echo ran")).is_refused(
                    &[&format!("{daemon} gives this node's GPUs"), "gres.outside_jobs"],
                );
            }
        }
    });
}

#[track_caller]
fn assert_runs_on_a_slurm_node(site: Site, step: &str) {
    on_node(&site, &format!("{SLURM}; {step} echo ran")).prints(&["ran"]);
}

#[test]
fn a_managers_node_runs_the_steps_that_take_no_jobs_gpu() {
    isolated(|| {
        assert_runs_on_a_slurm_node(four_gpus(), "steprun --gres=none");
        assert_runs_on_a_slurm_node(four_gpus(), "CUDA_VISIBLE_DEVICES= steprun");
        assert_runs_on_a_slurm_node(
            four_gpus(),
            "SLURM_JOB_ID=1 SLURM_JOB_GPUS=1 steprun --gres=gpu:1 steprun",
        );
        assert_runs_on_a_slurm_node(
            four_gpus(),
            "echo '{\"gpus\": [1]}' >job; steprun --allocation job steprun",
        );
        assert_runs_on_a_slurm_node(four_gpus().set("gres.inherit", "'none'"), "steprun");
        assert_runs_on_a_slurm_node(
            four_gpus().set("gres.outside_jobs", "'allow'"),
            "steprun --gres=gpu:1",
        );
        assert_runs_on_a_slurm_node(Site::new(), "steprun");
    });
}

#[test]
fn a_client_or_a_stale_pid_file_is_no_daemon() {
    isolated(|| {
        for set_up in [
            "mkdir /etc/slurm; daemon slurmctld",
            "mkdir /etc/condor; under condor_master condor_schedd",
            "echo 4000 >/run/slurmd.pid",
            "daemon other; cp pid /run/slurmd.pid",
        ] {
            on_node(&four_gpus(), &format!("{set_up}; steprun --gres=gpu:1 echo ran"))
                .prints(&["ran"]);
        }
    });
}

#[test]
#[ignore = "needs a guest with Grid Engine"]
fn the_real_sge_execd_keeps_its_gpus_from_a_login() {
    support::managers::assert_that_a_login_gets_no_gpu("sge_execd");
}

#[test]
#[ignore = "needs a guest with HTCondor"]
fn the_real_condor_startd_keeps_its_gpus_from_a_login() {
    support::managers::assert_that_a_login_gets_no_gpu("condor_startd");
}
