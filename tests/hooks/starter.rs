//! Tests of `steprun-starter`, which a resource manager runs in front of each job to confine it.
//! The jobs' variables are made up, and follow the managers' manuals.

use support::{NOBODY, Outcome, Run, Site, eventually, isolated, other_processes};

#[test]
fn it_starts_nothing_outside_a_job_or_without_a_command() {
    let site = Site::new();
    site.shell("steprun-starter echo started").run().exits(125).says(&["in no resource manager's"]);
    site.shell("LSB_JOBID=1 steprun-starter").run().exits(125).says(&["no command to run"]);
}

#[test]
fn the_job_has_the_process_words_input_and_status_that_it_would_have_had() {
    let site = Site::new();
    site.write("script", "[ $$ = $1 ] && shift; printf '[%s]' \"$@\" \"$(cat)\"; kill -PIPE $$");
    let line = "LSB_JOBID=1 exec steprun-starter ./script $$ --help 'a b' '$(x)' <input";
    let job = site.shell(&format!("echo typed >input; chmod +x script; {line}")).run();
    assert_eq!((job.status, &*job.stdout), (None, "[--help][a b][$(x)][typed]"));
}

#[test]
fn each_manager_hears_of_a_failure_in_its_own_way() {
    let site = Site::new();
    site.write("ad", "Cpus = 1\nName = \"slot1\"");
    let condor = "_CONDOR_MACHINE_AD=ad _CONDOR_WRAPPER_ERROR_FILE=failed";
    site.shell(&format!("{condor} steprun-starter ./gone")).run().exits(127);
    assert!(!site.path("failed").exists());
    site.shell(&format!("{condor} steprun-starter")).run().exits(125);
    assert!(site.read("failed").starts_with("steprun-starter: there is no command"));
    site.shell("JOB_ID=1 SGE_JOB_SPOOL_DIR=. steprun-starter").run().exits(100);
}

/// Runs `script` with the test's config installed in `/etc/steprun`. In the script, `start
/// NAME=value… WORDS` runs a user's job through `steprun-starter`.
fn on_node(script: &str) -> Outcome {
    let site = Site::confined().with_device_files(3).with_helper_socket();
    site.install_programs();
    site.shell("cp $(command -v steprun-starter) bin").run().succeeds();
    let _helper = site.start_helper();
    site.write(
        "opens",
        "for n in 0 1 2; do { true <gpu$n; } 2>&- && printf $n; done; echo :$CUDA_VISIBLE_DEVICES",
    );
    let set_up = format!(
        "set -e; install -d -m 1777 state; mount -t tmpfs none /etc
         install -D -m 644 config.toml /etc/steprun/config.toml; PATH=$PWD/bin:$PWD:$PATH
         start() {{ uid=$1; shift; setpriv --reuid $uid --regid {NOBODY} --clear-groups env \"$@\"; }}"
    );
    let script = format!("{set_up}\n{script}");
    let outcome = site.command("unshare").args(["--mount", "sh", "-c", &script]).run();
    eventually("only the helper is left", || other_processes() == ["steprun-helper"]);
    outcome
}

#[test]
#[ignore = "needs root"]
fn a_job_can_open_only_the_gpus_that_its_manager_names() {
    isolated(|| {
        on_node(
            "start 7001 LSB_JOBID=1 CUDA_VISIBLE_DEVICES=0 CUDA_VISIBLE_DEVICES_ORIG=2 steprun-starter sh opens
             start 7001 FLUX_JOB_ID=f1 CUDA_VISIBLE_DEVICES=1,2 steprun-starter sh opens
             start 7001 FLUX_JOB_ID=f1 CUDA_VISIBLE_DEVICES=-1 steprun-starter sh opens
             start 7001 PBS_JOBID=1 CUDA_VISIBLE_DEVICES=1 steprun-starter steprun sh opens",
        )
        .prints(&["2:0", "12:0,1", ":", "1:0"]);
    });
}

#[test]
#[ignore = "needs root"]
fn counted_gpus_are_held_against_other_jobs_and_shared_by_the_starts_of_one() {
    isolated(|| {
        on_node(
            "first='PBS_JOBID=1 STEPRUN_STARTER_GPUS=2 CUDA_VISIBLE_DEVICES=2'
             mkfifo -m 666 running over
             start 7001 $first steprun-starter sh -c 'echo >running; cat over' &
             cat running >/dev/null
             start 7001 $first steprun-starter sh opens
             start 7002 PBS_JOBID=2 STEPRUN_STARTER_GPUS=1 STEPRUN_CONFIG=/gone steprun-starter sh opens
             : >over; wait
             start 7002 PBS_JOBID=3 STEPRUN_STARTER_GPUS=3 steprun-starter sh opens",
        )
        .prints(&["01:0,1", "2:0", "012:0,1,2"]);
    });
}

#[test]
#[ignore = "needs root"]
fn grid_engines_count_may_be_for_each_slot_and_more_slots_than_cpus_do_not_stop_a_job() {
    isolated(|| {
        on_node(
            "printf '#!/bin/sh\\necho hard resource_list: h_rt=60,gpu=1' >qstat
             printf '#!/bin/sh\\necho gpu g INT \"<=\" YES $KIND 0 0' >qconf; chmod 755 qstat qconf
             job='SGE_JOB_SPOOL_DIR=. NSLOTS=2 SGE_HGR_gpu=1.000000'
             start 7001 $job JOB_ID=1 KIND=YES steprun-starter sh opens | cut -d: -f2
             start 7001 $job JOB_ID=2 KIND=JOB steprun-starter sh opens | cut -d: -f2
             start 7001 $job JOB_ID=3 SGE_HGR_gpu=gpu2 steprun-starter sh opens
             mkfifo -m 666 over; last=$(($(nproc) + 1))
             for id in $(seq $last); do
                 start 7001 LSB_JOBID=$id LSB_DJOB_NUMPROC=1 steprun-starter sh -c 'nproc; exec >&-; read -r _ <&3' 3<over &
             done | { exec 4>over; head -n $last; } | sort -n | uniq | sed \"s/^$(nproc)$/all/\"",
        )
        .prints(&["0,1", "0", "2:0", "1", "all"]);
    });
}
