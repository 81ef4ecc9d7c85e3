//! Tests of parallel programs in real batch jobs on a virtual machine's two Slurm nodes, `guest`
//! and `second`, which have four GPUs each.

use std::process::Command;

use support::{Outcome, Run, project};

/// Runs `script` as a batch job of two nodes.
fn job(flags: &str, script: &str) -> Outcome {
    sbatch(&format!("-N2 {flags}"), script)
}

/// Runs `script` as a batch job, to its end. In the script, `$SHOW` is a command that prints a
/// task's rank, node, GPUs and number of CPUs.
fn sbatch(flags: &str, script: &str) -> Outcome {
    let directory = tempfile::tempdir_in("/tmp").unwrap();
    let mut sbatch = Command::new("sbatch");
    sbatch.args(["--wait", "-o", "out", "-e", "err"]).args(flags.split_whitespace());
    sbatch.args(["--wrap", script]).current_dir(&directory);
    let show = "echo $STEPRUN_RANK/$STEPRUN_NTASKS $(hostname) gpu=$STEPRUN_GPUS cpus=$(nproc)";
    let submitted = sbatch.env("SHOW", show).run();
    let [stdout, stderr] = ["out", "err"]
        .map(|name| std::fs::read_to_string(directory.path().join(name)).expect(&submitted.stderr));
    Outcome { status: submitted.status, stdout, stderr }
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn a_bare_step_has_the_jobs_shape_on_both_nodes() {
    job("--ntasks-per-node=2 -c4 --gpus-per-task=v100:1", r#"steprun -l sh -c "$SHOW""#).prints(&[
        "0: 0/4 guest gpu=0 cpus=4",
        "1: 1/4 guest gpu=1 cpus=4",
        "2: 2/4 second gpu=0 cpus=4",
        "3: 3/4 second gpu=1 cpus=4",
    ]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn a_refusal_on_the_other_node_starts_nothing_on_this_one() {
    let outcome = job("-n3 -c2 --gpus-per-task=v100:1", "steprun -n2 --gres=gpu:2 echo started");
    outcome.is_refused(&["refused on second"]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn input_output_and_the_exit_status_span_the_nodes() {
    let script = "echo stale > log; echo hello | steprun -n4 -O -l -o log \
        sh -c 'cat; exit $STEPRUN_RANK'; echo status $?; cat log";
    job("", script).prints(&["status 3", "0: hello", "1: hello", "2: hello", "3: hello"]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn ranks_of_srun_are_bound_each_to_its_own_gpu() {
    let script = r#"srun -m cyclic steprun --per-rank --gpu-bind=map_gpu:1,0 sh -c "$SHOW""#;
    job("--ntasks-per-node=2 -c4 --gres=gpu:v100:2", script).prints(&[
        "0/4 guest gpu=1 cpus=4",
        "1/4 second gpu=1 cpus=4",
        "2/4 guest gpu=0 cpus=4",
        "3/4 second gpu=0 cpus=4",
    ]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn each_item_of_a_sweep_can_have_both_nodes() {
    let script = "steprun -Q -N2 --array=1-2 sh -c 'echo {} $(hostname); [ $STEPRUN_ITEM = 1 ]'; echo status $?";
    let outcome = job("--ntasks-per-node=1", script).says(&["item 2 failed"]);
    outcome.prints(&["1 guest", "1 second", "2 guest", "2 second", "status 1"]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn ranks_beneath_a_daemon_with_one_tasks_cpus_are_refused_and_the_remedy_works() {
    let script = r#"mpirun="mpirun.openmpi --allow-run-as-root -n 4 steprun --per-rank"
        $mpirun true || echo refused
        $mpirun -c4 true || echo refused
        mpirun.openmpi --allow-run-as-root --map-by ppr:1:node --bind-to none steprun -n2 true || echo refused
        $mpirun -c2 true && echo fits
        unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK
        $mpirun sh -c 'echo $(hostname) $(nproc)'"#;
    let outcome = job("--ntasks-per-node=2 -c4", script).says(&[
        "this node's 2 ranks would share 4 CPUs",
        "unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK",
    ]);
    assert!(!outcome.stderr.contains("--bind-to none"), "{outcome:?}");
    outcome.prints(&[
        "refused", "refused", "refused", "fits", "guest 4", "guest 4", "second 4", "second 4",
    ]);
}

/// Asserts that four ranks of the MPI `program` print the right sum, on one node and then on two.
fn reduces_on_one_node_and_on_two(program: &str) {
    let step = format!("-n4 {program} | cut -d, -f1 | sort");
    let script = format!("export {NETWORK}; steprun -N1 {step}; steprun -N2 {step}");
    let sums = String::from_iter((0..4).map(|rank| format!("rank {rank} of 4: sum 10\n")));
    let outcome = job("--ntasks-per-node=4", &script).succeeds();
    assert_eq!(outcome.stdout, sums.repeat(2), "{program}: {}", outcome.stderr);
}

/// Variables that make the MPI libraries use TCP. The two nodes share a kernel, and the libraries
/// would otherwise try shared memory.
const NETWORK: &str = "UCX_TLS=self,tcp FI_PROVIDER=tcp OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp";

#[test]
#[ignore = "needs a guest with two Slurm nodes and MPI"]
fn mpich_and_open_mpi_are_one_world_with_no_flag_and_an_abort_ends_it() {
    for mpi in ["mpich", "openmpi"] {
        let program = project("target/mpi").join(mpi).display().to_string();
        reduces_on_one_node_and_on_two(&program);
        let outcome = job("--ntasks-per-node=1", &format!("{NETWORK} steprun {program} abort"));
        let outcome = outcome.says(&["task 1 aborted with code 42"]);
        assert!(outcome.status != Some(0) && !outcome.stdout.contains("sum"), "{outcome:?}");
    }
}

/// Starts a step with `flags` for each word of `steps`, and asserts that the steps run at the same
/// time. They have four tasks in all, and each task stays until all four have started.
fn assert_steps_run_together(steps: &str, flags: &str) {
    let task = "echo $(hostname) gpu=$STEPRUN_GPUS | tee -a met; \
            until [ $(wc -l <met) = 4 ]; do sleep 1; done";
    let step = format!("steprun -Q -t 1:30 {flags} --exact --gres=gpu:1 -o %J.%n sh -c '{task}'");
    let script = format!("for step in {steps}; do {step} || echo failed & done; wait; cat *.srun*");
    job("--ntasks-per-node=2 -c2 --gres=gpu:v100:2", &script).prints(&[
        "guest gpu=0",
        "guest gpu=1",
        "second gpu=0",
        "second gpu=1",
    ]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes"]
fn exact_steps_that_fit_together_run_together_on_all_the_jobs_nodes() {
    assert_steps_run_together("1 2 3 4", "-N1 -n1");
    assert_steps_run_together("1 2", "-N2 -n2");
}

/// Runs a batch script from the manual, with stand-ins for its programs `app` and `train`.
fn run_documented_script(script: &str) -> Outcome {
    let flags = script.lines().find_map(|line| line.strip_prefix("#SBATCH ")).unwrap();
    let app = project("target/mpi/mpich");
    let set_up = format!("set -e; export {NETWORK}; ln -s {app:?} app; ln -s /bin/echo train");
    sbatch(flags, &format!("{set_up}\n{script}\n[ ! -d logs ] || cat logs/*")).succeeds()
}

#[test]
#[ignore = "needs a guest with two Slurm nodes and MPI"]
fn the_walk_for_a_job_goes_as_its_page_says() {
    let page = include_str!("../../../docs/job.md");
    let scripts = page.split("```bash\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let [first, second] = &Vec::from_iter(scripts.map(run_documented_script))[..] else {
        panic!("not two scripts")
    };
    assert!(
        first.stdout.contains("task 1") && first.stdout.matches(": sum 10").count() == 4,
        "{first:?}"
    );
    assert!(first.stderr.contains("efficiency"), "{first:?}");
    assert_eq!(second.stdout, "1\n2\n3\n4\n5\n6\n7\n8\n");
}

#[test]
#[ignore = "needs a guest with two Slurm nodes, mpi4py and minutes"]
fn mpi4py_is_one_world_on_each_library() {
    for mpi in ["mpich4", "openmpi4", "openmpi5"] {
        let python = project("target/mpi").join(mpi).join("bin/python");
        let program = project("tests/parallel/programs/mpi4py_sum.py");
        reduces_on_one_node_and_on_two(&format!("{} {}", python.display(), program.display()));
    }
}

/// Counts the lines of output that start with the node's name. Each task prints one such line.
fn tasks_on(outcome: &Outcome, node: &str) -> usize {
    outcome.stdout.lines().filter(|line| line.starts_with(node)).count()
}

#[test]
#[ignore = "needs a guest with two Slurm nodes and minutes"]
fn nine_in_ten_published_lines_do_what_they_mean_and_the_rest_are_told_what_to_do() {
    let mut ran = 0;
    let mut all = 0;
    let mut wrong = String::new();
    for row in include_str!("published_lines.txt").lines().filter(|row| !row.starts_with('#')) {
        let columns = Vec::from_iter(row.split('|').map(str::trim));
        let [count, of_job, of_step, meant] = columns[..] else { panic!("{row}") };
        let steprun = env!("CARGO_BIN_EXE_steprun");
        let task = "/bin/sh -c 'read h </proc/sys/kernel/hostname; IFS=,; set -- $STEPRUN_GPUS; echo $h $#'";
        let outcome = sbatch(of_job, &format!("{steprun} {of_step} {task}"));
        let mut gpus =
            Vec::from_iter(outcome.stdout.lines().filter_map(|line| line.split(' ').nth(1)));
        gpus.dedup();
        let did = format!(
            "{},{} x{}",
            tasks_on(&outcome, "guest"),
            tasks_on(&outcome, "second"),
            gpus.join("/")
        )
        .replace(",0 ", " ");
        let count: usize = count.parse().unwrap();
        all += count;
        match meant.strip_prefix("refused: ") {
            Some(words) if outcome.status == Some(125) && outcome.stderr.contains(words) => {}
            None if outcome.status == Some(0) && did == meant => ran += count,
            _ => wrong += &format!("{row}\n  did {did}: {}\n", outcome.stderr),
        }
    }
    assert!(wrong.is_empty() && ran * 10 >= all * 9, "{ran} of {all} ran\n{wrong}");
}

#[test]
#[ignore = "needs a guest with two Slurm nodes and minutes"]
fn a_job_with_more_on_one_node_keeps_its_layout_and_all_its_gpus() {
    job("-n3 -c2 --gpus-per-task=v100:1", r#"steprun sh -c "$SHOW""#).prints(&[
        "0/3 guest gpu=0 cpus=2",
        "1/3 guest gpu=1 cpus=2",
        "2/3 second gpu=0 cpus=2",
    ]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes and minutes"]
fn a_failure_ends_the_other_node_when_asked_to() {
    let script =
        "steprun -K -n2 sh -c '[ $STEPRUN_RANK = 0 ] && exit 3; exec sleep 1000' || echo ended";
    job("", script).prints(&["ended"]);
}

#[test]
#[ignore = "needs a guest with two Slurm nodes and minutes"]
fn both_nodes_name_one_master_whoever_calls_srun() {
    for launch in ["steprun -n4", "srun -n2 --whole --cpu-bind=none steprun -n2"] {
        let show = "echo $MASTER_ADDR:$MASTER_PORT $RANK/$WORLD_SIZE $PMI_FD";
        let outcome = job("", &format!("{launch} -O --mpi=torch sh -c '{show}'"));
        let master = outcome.stdout.split(' ').next().unwrap().to_owned();
        assert!(master.starts_with("guest:"), "{outcome:?}");
        let expected = [0, 1, 2, 3].map(|rank| format!("{master} {rank}/4"));
        outcome.prints(&expected.each_ref().map(String::as_str));
    }
}

#[test]
#[ignore = "needs a guest with two Slurm nodes and minutes"]
fn gpus_that_srun_split_are_refused_and_the_advice_works() {
    let script = r#"srun steprun --per-rank echo started
    unset SLURM_TRES_PER_TASK SLURM_TRES_BIND
    srun --gpus-per-node=2 steprun --per-rank --gpus-per-task=1 sh -c "$SHOW""#;
    let outcome = job("--ntasks-per-node=2 -c2 --gpus-per-task=v100:1", script);
    outcome.says(&["already split the GPUs", "--gpus-per-node"]).prints(&[
        "0/4 guest gpu=0 cpus=2",
        "1/4 guest gpu=1 cpus=2",
        "2/4 second gpu=0 cpus=2",
        "3/4 second gpu=1 cpus=2",
    ]);
}
