//! Tests with real MPI libraries and launchers, which `install-mpi.sh` installs. All their traffic
//! stays on this node.

use std::path::Path;
use std::process::Command;

use support::{Run, Site, isolated, project};

use crate::ports::STRAY_CALLS;

const SUMS: [&str; 3] =
    ["rank 0 of 3: sum 6, GPU 2", "rank 1 of 3: sum 6, GPU 0", "rank 2 of 3: sum 6, GPU 1"];
const BINDING: &str = "-O --gpu-bind=map_gpu:2,0,1";

/// One release of an MPI library.
struct Library {
    /// The command line of the MPI library's compiler wrapper, such as `mpicc`.
    compiler: String,
    launcher: String,
    /// The `--mpi` flag with which steprun speaks the start-up protocol that this MPI library
    /// needs.
    flag: &'static str,
}

/// Returns the commands of the compiler and the launcher of an MPI library that `install-mpi.sh`
/// has taken from conda-forge.
fn from_conda(name: &str) -> (String, String) {
    let cache = std::env::var("XDG_CACHE_HOME")
        .unwrap_or_else(|_| format!("{}/.cache", std::env::var("HOME").unwrap()));
    let prefix = format!("{cache}/steprun/mpi/{name}");
    assert!(Path::new(&prefix).is_dir(), "run tests/parallel/install-mpi.sh first");
    (format!("{prefix}/bin/mpicc -Wl,-rpath,{prefix}/lib"), format!("{prefix}/bin/mpirun"))
}

fn mpich_library(compiler: &str, launcher: &str) -> Library {
    Library {
        compiler: format!("MPICH_CC=cc {compiler}"),
        launcher: format!("{launcher} -hosts localhost"),
        flag: "--mpi=pmi2",
    }
}

/// Returns MPICH's versions 4 and 5.
fn mpich() -> [Library; 2] {
    let (compiler_5, launcher_5) = from_conda("mpich5");
    [mpich_library("mpicc.mpich", "mpirun.mpich"), mpich_library(&compiler_5, &launcher_5)]
}

fn open_mpi_library(compiler: &str, launcher: &str) -> Library {
    Library {
        compiler: format!("OMPI_CC=cc {compiler}"),
        // Open MPI 5 will not use the loopback device while another network device exists, so its
        // launcher runs in a network namespace of its own.
        launcher: format!(
            "unshare --map-root-user --net sh -ec 'ip link set lo up; exec \"$@\"' - \
             {launcher} --allow-run-as-root --map-by slot --oversubscribe --mca oob_tcp_if_include lo \
             --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
        ),
        flag: "--mpi=pmix",
    }
}

/// Returns Open MPI's versions 4 and 5.
fn open_mpi() -> [Library; 2] {
    let (compiler_5, launcher_5) = from_conda("openmpi5");
    [
        open_mpi_library("mpicc.openmpi", "mpirun.openmpi"),
        open_mpi_library(&compiler_5, &launcher_5),
    ]
}

fn libraries() -> impl Iterator<Item = Library> {
    mpich().into_iter().chain(open_mpi())
}

/// Makes a test fixture in which `source` has been compiled to `./app`.
fn site_with(compiler: &str, source: &str, libraries: &str) -> Site {
    // The test harness shows the compiler's name if the test fails.
    println!("with {compiler}");
    let site = Site::new().with_gpus(3);
    let source = project("tests/parallel/programs").join(source);
    line(&site, &format!("{compiler} -o app {source:?} {libraries}")).run().succeeds();
    site
}

fn line(site: &Site, script: &str) -> Command {
    let mut command = site.shell(script);
    command.env("UCX_TLS", "self,posix").env("HOME", site.path("")).env("TMPDIR", site.path(""));
    command.env("OMPI_MCA_pml", "ob1").env("OMPI_MCA_btl", "self,vader");
    command
}

/// Runs `test` once for each MPI library and each way in which steprun can start that library's
/// programs.
fn with_each_mpi(test: impl Fn(&Site, &str)) {
    isolated(|| {
        Site::new().shell("mount -t tmpfs shm /dev/shm").run().succeeds();
        for Library { compiler, flag, .. } in libraries() {
            let site = site_with(&compiler, "allreduce.c", "");
            test(&site, "steprun -n3");
            test(&site, &format!("steprun -n3 {flag}"));
            // MPICH 5 leaves a shared memory segment behind after an abort, even under its own
            // `mpiexec`, so its segments do not count as leaks.
            assert_eq!(site.shell("ls /dev/shm | grep -v ^mpich_shm_").run().stdout, "");
        }
    });
}

#[test]
#[ignore = "needs MPI"]
fn a_sweeps_items_side_by_side_are_each_a_world() {
    // Each of the sweep's four items waits until all twelve ranks have finished with MPI, so the
    // items must really run side by side.
    let task =
        "./app | cut -d, -f1 && echo >>done && until [ $(wc -l <done) = 12 ]; do sleep 0.1; done";
    with_each_mpi(|site, steprun| {
        site.write("task", task);
        let sweep = format!("rm -f done; {steprun} -Q -O --overlap -t1 --array=1-4%4 sh task");
        let sums = ["rank 0 of 3: sum 6", "rank 1 of 3: sum 6", "rank 2 of 3: sum 6"];
        line(site, &sweep).run().prints(&sums.repeat(4));
    });
}

#[test]
#[ignore = "needs MPI"]
fn stray_requests_before_and_after_do_not_disturb_open_mpi() {
    isolated(|| {
        for Library { compiler, .. } in open_mpi() {
            let site = site_with(&compiler, "allreduce.c", "");
            site.write("task", format!("{STRAY_CALLS}\n./app\n{STRAY_CALLS}"));
            let outcome = line(&site, &format!("steprun -n3 {BINDING} bash task")).run();
            outcome.prints(&[&SUMS[..], &["dropped"; 12]].concat());
        }
    });
}

#[test]
#[ignore = "needs MPI"]
fn ranks_given_torchs_variables_are_still_one_mpi_world() {
    isolated(|| {
        for Library { compiler, launcher, .. } in libraries() {
            let site = site_with(&compiler, "allreduce.c", "");
            let rank =
                format!("{launcher} -n 3 steprun --per-rank -Q --mpi=torch --gpu-visible=task");
            line(&site, &format!("{rank} {BINDING} ./app")).run().prints(&SUMS);
            line(&site, &format!("{rank} -O ./app abort")).run().exits(42);
            // When steprun wraps a program that never calls MPI_Init, `mpirun` must not take the
            // result for an MPI program that failed.
            line(&site, &format!("{rank} -O printenv RANK")).run().prints(&["0", "1", "2"]);
        }
    });
}

#[test]
#[ignore = "needs MPI"]
fn programs_started_by_steprun_reduce() {
    with_each_mpi(|site, steprun| {
        line(site, &format!("PMIX_MCA_gds=ds21 {steprun} {BINDING} ./app")).run().prints(&SUMS);
        let as_torch = format!("{steprun} -Q --mpi=torch --gpu-visible=task {BINDING} ./app");
        line(site, &as_torch).run().prints(&SUMS);
    });
}

#[test]
#[ignore = "needs MPI"]
fn mpi_abort_ends_the_step_with_its_code() {
    with_each_mpi(|site, steprun| {
        let outcome = line(site, &format!("{steprun} -O ./app abort")).run();
        assert_eq!(outcome.exits(42).says(&["task 2 aborted with code 42"]).stdout, "");
    });
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_that_deserts_an_all_reduce_or_never_joins_it_ends_the_step() {
    with_each_mpi(|site, steprun| {
        let outcome = line(site, &format!("{steprun} -O ./app desert")).run();
        outcome.exits(1).says(&["task 2 ended without calling MPI_Finalize", "--mpi=none"]);
        let outcome =
            line(site, &format!("{steprun} -O sh -c '[ $STEPRUN_RANK = 1 ] || ./app'")).run();
        outcome.exits(1).says(&["task 1 ended while other tasks wait"]);
    });
}

#[test]
#[ignore = "needs MPI"]
fn slurms_pmi2_client_exchanges_and_aborts() {
    isolated(|| {
        let site = site_with("cc", "pmi2.c", "-lpmi2");
        site.steprun("--mpi=pmi2 -O -n2 ./app").run().prints(&[
            "rank 0 of 2: sum 3, (vector,(0,1,2)), a b=c, port7",
            "rank 1 of 2: sum 3, (vector,(0,1,2)), a b=c, port7",
        ]);
        let outcome = site.steprun("--mpi=pmi2 -O -n2 ./app no;luck").run();
        outcome.exits(1).says(&["task 1 aborted with code 1: no;luck"]);
    });
}

#[test]
#[ignore = "needs MPI"]
fn ranks_wrapped_under_their_own_launcher_reduce_on_the_gpus_named() {
    isolated(|| {
        for Library { compiler, launcher, .. } in libraries() {
            let site = site_with(&compiler, "allreduce.c", "");
            let wrapped = format!("{launcher} -n 3 steprun --per-rank {BINDING} ./app");
            line(&site, &wrapped).run().prints(&SUMS);
            let crowded = line(&site, &format!("{launcher} -n 3 steprun ./app")).run();
            assert!(!crowded.exits(125).says(&["3 copies", "--per-rank"]).stdout.contains("sum"));
        }
    });
}

#[test]
#[ignore = "needs MPI"]
fn open_mpi_5_may_give_local_ranks_in_another_order_than_ranks() {
    isolated(|| {
        let (_, launcher) = from_conda("openmpi5");
        let launch = format!(
            "HWLOC_SYNTHETIC='pack:2 core:2 pu:1' unshare --map-root-user --net sh -ec 'ip link set lo up
             {launcher} --allow-run-as-root --bind-to none --map-by package -n 4 \
             steprun --per-rank --mpi=torch --gpu-visible=task --gpus-per-task=1 -O sh report'"
        );
        let site = Site::new().with_gpus(4);
        site.write("report", "echo $STEPRUN_RANK $RANK $STEPRUN_LOCAL_RANK $CUDA_VISIBLE_DEVICES");
        line(&site, &launch).run().prints(&["0 0 0 0", "1 1 2 2", "2 2 1 1", "3 3 3 3"]);
    });
}

#[test]
#[ignore = "needs MPI"]
fn copies_under_hydra_get_global_ranks_and_one_master() {
    isolated(|| {
        // MPICH's launcher, Hydra, takes the two host names for two nodes, but starts both on this
        // machine.
        let launcher =
            "mpirun.mpich -launcher fork -iface lo -hosts 127.0.0.1,127.0.0.2 -ppn 1 -n 2";
        let report = "echo $MASTER_PORT $RANK/$WORLD_SIZE $GROUP_RANK";
        let site = Site::new();
        let step = format!("{launcher} steprun --mpi=torch -O -n2 sh -c '{report}'");
        let outcome = line(&site, &step).run();
        let port = outcome.stdout.split(' ').next().unwrap().to_owned();
        let expected = ["0/4 0", "1/4 0", "2/4 1", "3/4 1"].map(|rest| format!("{port} {rest}"));
        outcome.prints(&expected.each_ref().map(String::as_str));
    });
}

#[test]
#[ignore = "needs MPI"]
fn mpichs_block_and_cyclic_layouts_get_their_nodes_numbers() {
    isolated(|| {
        let hosts = "-launcher fork -localhost 127.0.0.1 -hosts 127.0.0.2,127.0.0.3,127.0.0.4";
        let rank = "steprun --per-rank -O --mpi=torch sh -c 'echo $RANK:$GROUP_RANK'";
        let site = Site::new();
        for (each, expected) in [
            (1, ["0:0", "1:1", "2:2", "3:0", "4:1", "5:2"]),
            (2, ["0:0", "1:0", "2:1", "3:1", "4:2", "5:2"]),
        ] {
            line(&site, &format!("mpirun.mpich {hosts} -ppn {each} -n 6 {rank}"))
                .run()
                .prints(&expected);
        }
    });
}
