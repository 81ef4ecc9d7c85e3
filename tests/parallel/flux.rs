//! Tests in Flux jobs, with a stand-in `flux` command that answers as that of Flux 0.88 does.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use support::{Outcome, Run, Site};

use crate::under;

const REPORT: &str = "sh -c 'echo $STEPRUN_RANK/$STEPRUN_NTASKS $STEPRUN_GPUS'";

/// A Flux job's resource set. Brokers 3 and 9 have GPUs 2 and 3. Broker 5, which is the job's
/// second node, has GPU 1.
const RESOURCES: &str = r#"{"version": 1, "execution": {"R_lite": [
    {"rank": "3,9", "children": {"core": "0-1", "gpu": "2-3"}},
    {"rank": "5", "children": {"core": "0", "gpu": "1"}}]}}"#;

/// Makes a test fixture for a node of four GPUs in a Flux instance of two nodes, where the job `f1`
/// has the given raw task map. This node's copy of the job's event log lacks the map until a task
/// writes to the job's key-value store.
fn site_with_flux(task_map: &str) -> Site {
    let site = Site::new().with_gpus(4);
    site.write(
        "flux",
        format!(
            r#"#!/bin/sh
            case $* in
            'getattr size') echo 2 ;;
            'job info f1 guest.exec.eventlog')
                echo '{{"name": "shell.init", "context": {{}}}}'
                [ ! -e fresh ] || echo '{{"name": "shell.start", "context": {{"taskmap": [7]}}}}' ;;
            'kvs put steprun.refresh=1') touch fresh ;;
            'job taskmap --to=raw [7]') echo '{task_map}' ;;
            'job info f1 R') echo '{RESOURCES}' ;;
            *) echo "unknown: $*" >&2; exit 1 ;;
            esac"#
        ),
    );
    site.shell("chmod +x flux").run().succeeds();
    site
}

fn run(site: &Site, variables: &str, command: &str) -> Outcome {
    under(variables, site.shell(&format!("PATH=$PWD:$PATH; {command}"))).run()
}

/// Returns the variables that Flux gives one task of a job with five tasks on three nodes.
fn task(rank: usize, local_rank: usize, gpus: &str) -> String {
    format!(
        "FLUX_JOB_ID=f1 FLUX_KVS_NAMESPACE=job-1 FLUX_JOB_SIZE=5 FLUX_JOB_NNODES=3 FLUX_TASK_RANK={rank} \
         FLUX_TASK_LOCAL_ID={local_rank} CUDA_VISIBLE_DEVICES={gpus}"
    )
}

#[test]
fn the_gpus_that_flux_gave_the_job_on_this_node_are_divided_and_others_are_not() {
    let site = site_with_flux("0-1;2;3-4");
    let step = format!("steprun --per-rank -O --gpus-per-task=1 {REPORT}");
    run(&site, &task(0, 0, "2,3"), &step).prints(&["0/5 2"]);
    run(&site, &task(4, 1, "2,3"), &step).prints(&["4/5 3"]);
    run(&site, &task(4, 1, "0,1"), &step).is_refused(&["split the GPUs", "gpu-affinity"]);

    let one_node = format!("{} FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1", task(1, 1, "2,3"));
    run(&site, &one_node, &step).prints(&["1/2 3"]);
}

#[test]
fn a_node_with_fewer_tasks_than_the_others_plans_for_its_own() {
    let site = site_with_flux("0,3;1;2,4");
    let step = format!("steprun --per-rank -O --gpus-per-task=1 {REPORT}");
    run(&site, &task(1, 0, "1"), &step).prints(&["1/5 1"]);

    let torch = "MASTER_ADDR=n1 MASTER_PORT=2000 steprun --per-rank -O --mpi=torch \
        sh -c 'echo $GROUP_RANK/$GROUP_WORLD_SIZE $LOCAL_WORLD_SIZE'";
    run(&site, &task(1, 0, "1"), torch).prints(&["1/3 1"]);
    run(&site, &task(4, 1, "2,3"), torch).prints(&["2/3 2"]);
}

#[test]
fn if_flux_does_not_answer_no_count_of_ranks_is_guessed() {
    let site = site_with_flux("");
    site.write("flux", "#!/bin/sh\nexit 1");
    let first = task(0, 0, "-1");
    run(&site, &first, "steprun --per-rank -O true")
        .is_refused(&["Flux did not say how many ranks", "--ntasks-per-node"]);
    run(&site, &first, "steprun --per-rank -O --ntasks-per-node=2 echo ran").prints(&["ran"]);
    run(&site, &first, "steprun true").is_refused(&["copies of steprun", "--per-rank"]);
}

#[test]
fn a_flux_that_hangs_does_not_hang_a_step() {
    let site = site_with_flux("");
    site.write("flux", "#!/bin/sh\nexec sleep infinity");
    run(&site, "FLUX_URI=local://./flux-abc/local-0", "steprun echo ran")
        .says(&["`flux getattr size` gave no answer in 10 s"])
        .prints(&["ran"]);
}

#[test]
fn a_batch_script_knows_how_many_nodes_its_job_has() {
    let site = site_with_flux("");
    let batch = "FLUX_URI=local:///tmp/flux-a/local-0 FLUX_ENCLOSING_ID=f9 CUDA_VISIBLE_DEVICES=-1";
    assert_eq!(run(&site, batch, "stepctl job --json").json()["nodes"], 2);
    run(&site, batch, "steprun -N2 true")
        .is_refused(&["this job has 2 nodes", "flux run -N NODES --tasks-per-node=1 steprun"]);
    run(&site, batch, "steprun -N1 echo ran").prints(&["ran"]);

    site.write("flux", "#!/bin/sh\necho 'no broker' >&2; exit 1");
    run(&site, batch, "steprun echo ran").prints(&["ran"]).says(&["one node", "no broker"]);
}

/// Serves PMI-1 to one rank as if the other ranks were always ready, and returns the last command
/// that the rank sent.
fn last_pmi_command(mut socket: &UnixStream) -> String {
    let mut values = HashMap::new();
    let mut last_command = String::new();
    for line in BufReader::new(socket).lines() {
        let line = line.unwrap();
        let fields: HashMap<_, _> = line.split(' ').filter_map(|it| it.split_once('=')).collect();
        let reply = match fields["cmd"] {
            "init" => "response_to_init rc=0 pmi_version=1 pmi_subversion=1".to_owned(),
            "get_my_kvsname" => "my_kvsname rc=0 kvsname=f1".to_owned(),
            "barrier_in" => "barrier_out rc=0".to_owned(),
            "finalize" => "finalize_ack rc=0".to_owned(),
            "put" => {
                values.insert(fields["key"].to_owned(), fields["value"].to_owned());
                "put_result rc=0".to_owned()
            }
            _ => match values.get(fields["key"]) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=4".to_owned(),
            },
        };
        writeln!(socket, "cmd={reply}").unwrap();
        last_command = fields["cmd"].to_owned();
    }
    last_command
}

#[test]
fn flux_gets_no_finalize_after_a_rank_has_ended_and_mpich_does() {
    let site = Site::new();
    let flux = format!("{} FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1", task(0, 0, "-1"));
    let mpich = "PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2";
    for (launcher, expected) in [(flux.as_str(), "barrier_in"), (mpich, "finalize")] {
        let (ours, ranks) = UnixStream::pair().unwrap();
        let step = "PMI_FD=5 exec steprun --per-rank --mpi=torch -O true 5<&0 </dev/null";
        let mut rank =
            under(launcher, site.shell(step)).stdin(OwnedFd::from(ranks)).spawn().unwrap();
        assert_eq!(last_pmi_command(&ours), expected);
        assert!(rank.wait().unwrap().success());
    }
}
