//! Tests of `--mpi=pmi2` with shell scripts as its clients, and of several stepruns that coordinate
//! through the PMI of the MPI launcher that started them.

use support::{Outcome, Run, Site, isolated};

const ASK: &str = r#"ask() { echo "$1" >&"$PMI_FD"; read -r reply <&"$PMI_FD"; }"#;

fn step(site: &Site, flags: &str, script: &str) -> Outcome {
    site.steprun(&format!("--mpi=pmi2 -O {flags} bash -c")).arg(format!("{ASK}\n{script}")).run()
}

#[test]
fn a_hundred_tasks_read_their_neighbours_keys() {
    let script = r#"ask "cmd=put key=k$PMI_RANK value=$PMI_RANK"; ask cmd=barrier_in
        next=$(((PMI_RANK + 1) % PMI_SIZE)); ask "cmd=get key=k$next"; echo "${reply##*=}""#;
    let ranks: Vec<String> = (0..100).map(|rank| rank.to_string()).collect();
    isolated(|| {
        step(&Site::new(), "-n100", script)
            .prints(&ranks.iter().map(String::as_str).collect::<Vec<_>>());
    });
}

#[test]
fn a_task_that_never_joins_ends_the_step_with_its_status() {
    isolated(|| {
        let script = "[ $PMI_RANK = 1 ] && exit 7; ask cmd=barrier_in";
        step(&Site::new(), "-n2", script)
            .exits(7)
            .says(&["task 1 ended while other tasks wait", "--mpi=none"]);
    });
}

#[test]
fn a_flood_ends_the_step() {
    isolated(|| {
        let flood = r#"yes cmd=get_appnum >&"$PMI_FD""#;
        step(&Site::new(), "-n2", flood).exits(1).says(&["without reading the replies"]);
    });
}

/// Shell code that makes a task look like the only process that MPICH's launcher started on its
/// node.
const AS_A_NODE: &str = "unset STEPRUN_STEP_ID; export MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1";

#[test]
fn copies_agree_on_a_master_through_the_launchers_socket_and_hide_it() {
    isolated(|| {
        let script = format!(
            "{AS_A_NODE}; steprun --mpi=torch -O -n2 sh -c 'echo $MASTER_ADDR:$MASTER_PORT $PMI_FD'"
        );
        let outcome = step(&Site::new(), "-n3", &script).succeeds();
        let lines = outcome.sorted_lines();
        assert!(lines.len() == 6 && lines[0] == lines[5] && !lines[0].contains(' '), "{lines:?}");
    });
}

#[test]
fn a_rank_that_has_met_the_others_passes_the_launchers_pmi_on_to_its_program() {
    isolated(|| {
        let site = Site::new();
        let rank = "unset STEPRUN_STEP_ID; export MPI_LOCALRANKID=$PMI_RANK MPI_LOCALNRANKS=2
            steprun --per-rank --mpi=torch -O bash program";
        let program = r#"ask "cmd=init pmi_version=1 pmi_subversion=1"
            ask "cmd=put key=k$RANK value=$RANK"; ask cmd=barrier_in
            ask "cmd=get key=k$((1 - RANK))"; echo "$RANK hears ${reply##*=}"; ask cmd=finalize"#;
        site.write("program", format!("{ASK}\n{program}"));
        step(&site, "-n2", rank).prints(&["0 hears 1", "1 hears 0"]);

        let program = r#"ask "cmd=init pmi_version=2 pmi_subversion=0"; echo "$reply"; exit 1"#;
        site.write("program", format!("{ASK}\n{program}"));
        let outcome = step(&site, "-n2", rank).exits(1);
        assert!(outcome.stdout.contains("rc=-1"), "{outcome:?}");
    });
}

#[test]
fn ranks_that_meet_find_that_their_nodes_differ() {
    isolated(|| {
        // The three nodes have 2, 1 and 1 ranks. No node can tell from its own variables that the
        // nodes have different numbers of ranks.
        let script = "unset STEPRUN_STEP_ID
            export MPI_LOCALRANKID=$((PMI_RANK == 1)) MPI_LOCALNRANKS=$((PMI_RANK < 2 ? 2 : 1))
            steprun --per-rank --mpi=torch -O printenv GROUP_RANK";
        step(&Site::new(), "-n4", script).is_refused(&["different numbers of tasks"]);
    });
}

#[test]
fn a_late_refusal_on_one_node_starts_nothing_on_any() {
    isolated(|| {
        let site = Site::new();
        site.shell("mkdir node0 node1; echo kept > node0/log; touch node2").run().succeeds();
        let script = format!("{AS_A_NODE}; steprun --mpi=torch -O -n2 -o node%n/log touch ran");
        step(&site, "-n3", &script).is_refused(&["node2/log", "starts nowhere"]);
        assert!(!site.path("ran").exists() && !site.path("node1/log").exists());
        assert_eq!(site.read("node0/log"), "kept\n");
    });
}

#[test]
fn a_type_that_is_not_served_is_refused_with_what_to_do_instead() {
    Site::new().steprun("--mpi=cray_shasta true").run().is_refused(&["steprun --per-rank"]);
    Site::new().steprun("--mpi=other true").run().is_refused(&["pmi2, pmix, torch and none"]);
}

#[test]
fn copies_with_different_numbers_of_tasks_are_refused() {
    isolated(|| {
        let script = format!("{AS_A_NODE}; steprun --mpi=torch -O -n$((PMI_RANK + 1)) echo ran");
        step(&Site::new(), "-n2", &script).is_refused(&["different numbers of tasks"]);
    });
}
