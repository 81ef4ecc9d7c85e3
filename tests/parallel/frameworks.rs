//! Tests with the real PyTorch, Lightning and JAX on CPUs, which `install-frameworks.sh` installs.

use std::path::PathBuf;

use support::{Run, Site, isolated, project};

/// The start of a command that runs two stepruns, whose variables say that MPICH's `mpiexec`
/// started them on two nodes.
const TWO_NODES: &str = "steprun --mpi=pmi2 -O -n2 env -u STEPRUN_STEP_ID \
    MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1 MASTER_ADDR=127.0.0.1";

fn default_prefix() -> PathBuf {
    PathBuf::from(std::env::var_os("HOME").unwrap()).join(".cache/steprun/frameworks")
}

/// Runs `script` with the Python program in `$APP`, in a network namespace that has only the
/// loopback device. Returns the sums that the ranks print.
fn sums(script: &str, program: &str) -> Vec<String> {
    let prefix =
        std::env::var_os("STEPRUN_TEST_FRAMEWORKS").map_or_else(default_prefix, PathBuf::from);
    let python = prefix.join("bin/python");
    assert!(python.exists(), "run tests/parallel/install-frameworks.sh first");
    let program = project("tests/parallel/programs").join(program);
    let site = Site::new();
    let outcome =
        (site.command("unshare").args(["--map-root-user", "--net", "--uts", "sh", "-ec"]))
            .arg(format!("ip link set lo up; hostname localhost; {script}"))
            .env("APP", format!("{} {}", python.display(), program.display()))
            .run()
            .succeeds();
    outcome
        .sorted_lines()
        .into_iter()
        .filter(|it| it.starts_with("rank "))
        .map(Into::into)
        .collect()
}

fn expected(ranks: usize) -> Vec<String> {
    (0..ranks).map(|rank| format!("rank {rank}: sum {}", ranks * (ranks + 1) / 2)).collect()
}

#[test]
#[ignore = "needs PyTorch and minutes"]
fn two_torch_steps_side_by_side_each_reduce_among_their_own() {
    isolated(|| {
        let script = "steprun --mpi=torch -O -n2 $APP & steprun --mpi=torch -O -n3 $APP; wait $!";
        let mut both = [expected(2), expected(3)].concat();
        both.sort();
        assert_eq!(sums(script, "torch_sum.py"), both);
    });
}

#[test]
#[ignore = "needs MPI, PyTorch and minutes"]
fn torch_reduces_when_wrapped_rank_by_rank() {
    isolated(|| {
        let script = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo \
            --mca orte_tmpdir_base \"$PWD\" -n 2 steprun --per-rank --mpi=torch -O $APP";
        assert_eq!(sums(script, "torch_sum.py"), expected(2));
    });
}

#[test]
#[ignore = "needs PyTorch and minutes"]
fn each_framework_reduces_on_one_node_and_on_two() {
    isolated(|| {
        for program in ["torch_sum.py", "lightning_sum.py", "jax_sum.py"] {
            assert_eq!(sums("steprun --mpi=torch -O -n2 $APP", program), expected(2), "{program}");
            let script = format!("{TWO_NODES} steprun --mpi=torch -O -n2 $APP");
            assert_eq!(sums(&script, program), expected(4), "{program}");
        }
    });
}
