//! Tests of what steprun does, inside a job, with every flag and input variable in the manual of
//! Slurm 25.11's `srun`.

use std::process::Command;

use support::{Run, Site};

/// The flags of `srun` that steprun implements. Here they only have to be accepted; other tests
/// check what each does.
const IMPLEMENTED: &str = "--chdir=. -D. --cpu-bind=none --cpus-per-gpu=1,--gres=gpu:1 -c1 -mblock \
    --error=none --exact -xother --exclusive --export=ALL --gpu-bind=none -G1 --gpus-per-node=1 \
    --gpus-per-socket=1 --gpus-per-task=1 --gres=none --gres-flags=allow-task-sharing \
    --hint=nomultithread -I --input=none -Ja --jobid=7 -K -l --mem=0 --mem-bind=none \
    --mem-per-cpu=1M --mem-per-gpu=1M,--gres=gpu:1 --mpi=none --multi-prog -wn1 -N1 -n1 \
    --ntasks-per-core=1 --ntasks-per-gpu=1 --ntasks-per-node=1 --ntasks-per-socket=1 \
    --open-mode=append --output=none -O --overlap --pty -Q --signal=USR1 --task-epilog=true \
    --task-prolog=true --threads-per-core=1 -t1 --tres-bind=gres/gpu:none --tres-per-task=cpu=1 \
    -u -v -W1 --help -V --accel-bind=gn";

/// The flags of `srun` that steprun accepts and ignores, because they do not matter to a step
/// inside a job.
const HARMLESS: &str = "-Aa --acctg-freq=1 --bb=a --bbf=a -bnow --cluster-constraint=a -Ma \
    --comment,a --consolidate-segments --contiguous -S1 --cores-per-socket=1 --deadline=a \
    --delay-boot=1 -dsingleton -X --extra=a -H -La --mail-type=ALL --mail-user=a --mcs-label=a \
    --mincpus=1 --msg-timeout=1 --nice --nice=1 -k -s -p,gpu --partit=gpu --prefer=a -E \
    --priority=1 --propagate --propagate=STACK -qa --quit-on-interrupt --reboot --reservation=a \
    --resources=a --segment=1 --slurmd-debug=1 --sockets-per-node=1 --spread-job \
    --spread-segments --stepmgr --switches=1 --thread-spec=1 --time-min=1 --tmp=1 --treewidth=2 \
    --use-min-nodes --wckey=a --x11 --whole";

/// The flags of `srun` that steprun refuses here, because it cannot do what they ask.
const REFUSED: &str = "--bcast --bcast-exclude --compress --constraint -C --container \
    --container-id --cpu-freq --epilog --external-launcher --extra-node-info -B --gpu-freq \
    --het-group --network --no-allocate -Z --nodefile -F --oom-kill-step --profile --prolog \
    --relative -r --resv-ports --send-libs --test-only -T --usage --wait-for-children";

fn in_job(site: &Site, words: &str) -> Command {
    let mut step = site.steprun(words);
    let job = [("SLURM_JOB_ID", "7"), ("SLURMD_NODENAME", "n1"), ("SLURM_JOB_GPUS", "0")];
    step.envs(job).env("SLURM_JOB_NAME", "fit");
    step
}

#[test]
fn each_flag_is_obeyed_or_harmless_or_refused_by_name() {
    let site = Site::new().with_gpus(1);
    for flags in IMPLEMENTED.split_whitespace() {
        in_job(&site, &format!("{} --dry-run true", flags.replace(',', " "))).run().succeeds();
    }
    for flags in HARMLESS.split_whitespace() {
        in_job(&site, &format!("{} echo ran", flags.replace(',', " "))).run().prints(&["ran"]);
    }
    for flag in REFUSED.split_whitespace() {
        in_job(&site, &format!("{flag} true")).run().is_refused(&[&format!("srun's {flag}")]);
    }
}

/// Runs `script` as a step of a job, with `variable`, which is `NAME=value`, and `MINE=kept` set.
fn with_variable(site: &Site, variable: &str, script: &str) -> support::Outcome {
    let (name, value) = variable.split_once('=').unwrap();
    in_job(site, "sh -c").arg(script).env(name, value).env("MINE", "kept").run()
}

#[test]
fn each_variable_that_changes_a_step_is_obeyed_or_named() {
    let site = Site::new().with_gpus(1);
    for name in ["SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"] {
        with_variable(&site, &format!("{name}=NONE"), "echo ${MINE-gone}").prints(&["gone"]);
    }
    for name in ["SLURM_WORKING_DIR", "SLURM_REMOTE_CWD"] {
        with_variable(&site, &format!("{name}=/usr"), "pwd").prints(&["/usr"]);
    }
    for name in ["SLURM_EXACT", "SLURM_EXCLUSIVE"] {
        with_variable(&site, &format!("{name}=1"), "stepctl steps --job=7 | grep -c holds.CPU")
            .prints(&["1"]);
    }
    with_variable(&site, "SLURM_MPI_TYPE=pmi2", "echo $PMI_SIZE").prints(&["1"]);
    with_variable(&site, "SLURM_IMMEDIATE=soon", "").is_refused(&["SLURM_IMMEDIATE"]);
    with_variable(&site, "SLURM_SIGNAL=soon", "").is_refused(&["SLURM_SIGNAL"]);
    let steps = in_job(&site, "-c1 stepctl steps --job=7").env("SLURM_OVERLAP", "1").run().stdout;
    assert!(steps.contains("shares GPU 0, CPU"), "{steps}");
    let named = "SLURM_BCAST SLURM_CPU_FREQ_REQ SLURM_GPU_FREQ SLURM_EPILOG SLURM_PROLOG \
        SLURM_PROFILE SLURM_RESV_PORTS SLURM_STEP_GRES SRUN_CONTAINER SRUN_CONTAINER_ID";
    for name in named.split_whitespace() {
        with_variable(&site, &format!("{name}=1"), "")
            .succeeds()
            .says(&[&format!("{name} is not read")]);
    }
}

#[test]
fn what_only_the_sites_srun_can_do_gets_the_line_that_would_work() {
    let site = Site::new().with_gpus(1);
    for flag in ["--container-image=a.sqsh", "--uenv=prgenv"] {
        in_job(&site, &format!("-n1 {flag} ./app"))
            .run()
            .is_refused(&[&format!("srun -n1 {flag} ./app")]);
    }
    in_job(&site, "--jobid=8 true").run().is_refused(&["steprun runs in job 7"]);
    in_job(&site, "-w n2 true").run().is_refused(&["can have only n1"]);
    in_job(&site, "-x n[1-2] true").run().is_refused(&["leaves the step no node"]);
}

#[test]
fn a_colon_between_parts_is_refused_and_any_other_is_the_commands() {
    let site = Site::new().with_gpus(1);
    in_job(&site, "echo a : b").run().is_refused(&["lone colon", "--multi-prog"]);
    site.steprun("echo a : -n2 b").run().is_refused(&["lone colon"]);
    in_job(&site, "-- echo a : b").run().prints(&["a : b"]);
    site.steprun("echo -d : -f1").run().prints(&["-d : -f1"]);
}

#[test]
fn output_is_named_for_the_job_in_directories_that_only_a_started_step_leaves() {
    let site = Site::new().with_gpus(1);
    in_job(&site, "-o logs/%x/%j echo a").run().succeeds();
    in_job(&site, "-J own -o logs/%x/%j echo b").run().succeeds();
    assert_eq!([site.read("logs/fit/7"), site.read("logs/own/7")], ["a\n", "b\n"]);
    in_job(&site, "-o new/deep/out -e logs echo c").run().is_refused(&["cannot write to logs"]);
    assert!(!site.path("new").exists());
}
