//! Tests of reading the jobs of resource managers other than Slurm, from variables and files as
//! each manager's documentation and source describe them.

use serde_json::{Value, json};
use steprun_discover::machine::Machine;
use support::{Outcome, Run, Site};

use crate::slurm::BATCH;
use crate::{WithVariables, first_cpu, four_gpus, host, job, our_cpus, visible};

const PBS: &str = "PBS_JOBID=81.head;PBS_NODEFILE=nodes;NCPUS=1";
const TORQUE: &str =
    "PBS_JOBID=82.head;PBS_VERSION=TORQUE-6.1.3;PBS_NODEFILE=nodes;PBS_GPUFILE=gpus";
const LSF: &str = "LSB_JOBID=83;LSB_JOBINDEX=0;LSB_MCPU_HOSTS=HOST 1 ";
const GRID_ENGINE: &str = "JOB_ID=84;SGE_ROOT=/sge;SGE_TASK_ID=undefined;NSLOTS=1;NHOSTS=1";
const HTCONDOR: &str = "_CONDOR_MACHINE_AD=machine.ad;_CONDOR_JOB_AD=job.ad";
const FLUX: &str = "FLUX_JOB_ID=ƒ2Ab;FLUX_URI=local:///run/flux/local;FLUX_JOB_NNODES=1";

/// Makes a test fixture with the files that each resource manager writes for a job that has one
/// slot on this host, and GPUs 1 and 2.
fn site() -> Site {
    let site = four_gpus();
    let host = host();
    site.write("nodes", format!("{host}.cluster.example\n"));
    site.write("gpus", format!("{host}-gpu2\n{host}-gpu1\nother-gpu0\n"));
    site.write(
        "machine.ad",
        "TotalCpus = 64\nCpus = 1\nMemory = 128\nAssignedGPUs = \"CUDA1,CUDA2\"\n",
    );
    site.write("job.ad", "AutoClusterId = 3\nClusterId = 85\nProcId = 4\n");
    site
}

fn with_gpus() -> [(&'static str, &'static str, String); 6] {
    [
        ("pbs", "81.head", format!("{PBS};CUDA_VISIBLE_DEVICES=1,2")),
        ("torque", "82.head", format!("{TORQUE};CUDA_VISIBLE_DEVICES=2,1")),
        ("lsf", "83", format!("{LSF};CUDA_VISIBLE_DEVICES_ORIG=1,2;CUDA_VISIBLE_DEVICES=1,2")),
        ("gridengine", "84", format!("{GRID_ENGINE};SGE_HGR_gpu=gpu1 gpu2")),
        ("htcondor", "85.4", format!("{HTCONDOR};CUDA_VISIBLE_DEVICES=CUDA1,CUDA2")),
        ("flux", "ƒ2Ab", format!("{FLUX};CUDA_VISIBLE_DEVICES=1,2")),
    ]
}

fn source<'a>(job: &'a Value, fact: &str) -> &'a str {
    job["sources"][fact].as_str().unwrap_or_default()
}

#[test]
fn under_each_manager_tasks_get_the_jobs_id_and_gpus_and_no_slurm_variable() {
    for (manager, id, variables) in with_gpus() {
        let site = site();
        assert_eq!(job(&site, &variables)["manager"], manager);
        let script = "echo $STEPRUN_JOB_ID $CUDA_VISIBLE_DEVICES $(env | grep -c ^SLURM_)";
        let outcome = site.script("-O -n2 --gpus-per-task=1", script).with(&variables).run();
        outcome.prints(&[&format!("{id} 1 0"), &format!("{id} 2 0")]);
        site.steprun("--gres=gpu:3 echo ran").with(&variables).run().is_refused(&["needs 3 GPUs"]);
    }
}

#[test]
fn under_each_manager_a_job_that_was_given_no_gpu_has_none() {
    let site = site();
    site.write("machine.ad", "Cpus = 1\nGPUs = 0\n");
    for variables in [
        format!("{PBS};CUDA_VISIBLE_DEVICES="),
        format!("{TORQUE};PBS_GPUFILE=never-written"),
        LSF.into(),
        GRID_ENGINE.into(),
        format!("{HTCONDOR};GPU_DEVICE_ORDINAL=10000"),
        format!("{FLUX};CUDA_VISIBLE_DEVICES=-1"),
    ] {
        assert_eq!(visible(&site, "", &variables), ["[]"], "{variables}");
    }
    site.steprun("true")
        .with(PBS)
        .run()
        .succeeds()
        .says(&["PBS names no GPU", "CUDA_VISIBLE_DEVICES"]);
}

#[test]
fn a_count_of_cpus_is_kept_to_and_said_to_be_shared() {
    let site = site().set("cpu.unit", "'thread'");
    let node = Machine::discover(Some(&[])).unwrap();
    let ours = our_cpus();
    // If this test is itself bound to one core, steprun takes that core to be the job's set of
    // CPUs, and ignores the job's count of CPUs.
    let is_one_core = node.cores.iter().any(|core| ours.is_subset(core));
    let has_a_set = ours.len() == 1 || is_one_core && ours != node.cpus();
    for variables in [BATCH, TORQUE, LSF, GRID_ENGINE, HTCONDOR] {
        if has_a_set {
            assert_eq!(job(&site, variables)["cpu_count"], json!(null));
            continue;
        }
        let outcome = site.steprun("nproc").with(variables).run();
        outcome.prints(&["1"]).says(&["gives 1 CPU but no set", "not this job's alone"]);
        site.steprun("-c2 echo ran").with(variables).run().is_refused(&["needs 2 CPUs"]);
    }
}

#[test]
fn a_managers_binding_pins_the_tasks() {
    let cpu = our_cpus().iter().last().unwrap();
    for variables in
        [format!("{LSF};LSB_BIND_CPU_LIST={cpu}"), format!("{GRID_ENGINE};SGE_BINDING={cpu} ")]
    {
        let outcome =
            site().steprun("grep Cpus_allowed_list /proc/self/status").with(&variables).run();
        outcome.prints(&[&format!("Cpus_allowed_list:\t{cpu}")]);
    }
}

#[test]
fn a_wrapped_rank_stays_within_a_job_that_is_bound_by_affinity_alone() {
    let site = site();
    let cpu = our_cpus().iter().last().unwrap();
    let rank = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_LOCAL_RANK=0 \
        OMPI_COMM_WORLD_LOCAL_SIZE=1 steprun --per-rank printenv STEPRUN_CPUS; exit";
    site.write("job.sh", rank);
    let script = format!(
        "ln -s /bin/sh condor_starter; ./condor_starter -c 'taskset -c {cpu} sh job.sh; exit'"
    );
    site.shell(&script).with(HTCONDOR).run().prints(&[&cpu.to_string()]);
}

#[test]
fn host_lists_give_the_nodes_and_this_ones_slots() {
    let site = site();
    let host = host();
    let slots = "gives 5000 CPUs";
    site.write("nodes", format!("{}far\nfar\n", format!("{host}-ib0\r\n").repeat(5000)));
    site.write("pe", format!("far 2 all.q@far UNDEFINED\n{host} 5000 all.q@{host} UNDEFINED\n"));
    for variables in [
        TORQUE,
        "LSB_JOBID=1;LSB_MCPU_HOSTS=far 2 HOST 5000",
        &format!("{GRID_ENGINE};PE_HOSTFILE=pe"),
    ] {
        let job = site.stepctl("job --json").with(variables).run().says(&[slots]).json();
        assert_eq!([&job["nodes"], &job["defaults"]], [&json!(2), &json!({})], "{variables}");
    }
    let pbs = job(&site, PBS);
    assert_eq!([&pbs["nodes"], &pbs["defaults"]["ntasks"]["value"]], [&json!(2), &json!("5000")]);
}

#[test]
fn a_host_that_is_not_the_jobs_is_refused() {
    let site = site();
    site.write("nodes", "far\n");
    site.write("pe", "far 2 all.q@far UNDEFINED\n");
    for variables in
        [PBS, TORQUE, "LSB_JOBID=1;LSB_MCPU_HOSTS=far 2", &format!("{GRID_ENGINE};PE_HOSTFILE=pe")]
    {
        let outcome = site.steprun("echo ran").with(variables).run();
        outcome.is_refused(&[&host(), "is not one of the job's nodes", "far"]);
    }
}

#[test]
fn an_amount_of_a_grid_engine_consumable_is_not_a_gpus_id() {
    let variables = format!("{GRID_ENGINE};SGE_HGR_gpu=1.000000;CUDA_VISIBLE_DEVICES=3");
    assert_eq!(job(&site(), &variables)["gpus"], json!([3]));
}

#[test]
fn each_element_of_an_array_is_a_job() {
    assert_eq!(job(&site(), &format!("{LSF};LSB_JOBINDEX=7"))["job"], "83[7]");
    assert_eq!(job(&site(), &format!("{GRID_ENGINE};SGE_TASK_ID=7"))["job"], "84.7");
}

#[test]
fn htcondor_gives_the_slots_memory() {
    let job = job(&site(), HTCONDOR);
    assert_eq!(
        (&job["memory"], source(&job, "memory")),
        (&json!("128M"), "Memory in _CONDOR_MACHINE_AD")
    );
}

#[test]
fn a_task_of_pbsdsh_on_the_first_node_finds_the_node_file_that_no_variable_names() {
    let site = site();
    site.shell("mkdir -p spool/aux").run().succeeds();
    site.write("spool/aux/81.head", format!("{}\nother\n", host()));
    let task = "PBS_JOBID=81.head;PBS_TASKNUM=00000002;PBS_NODENUM=0;NCPUS=1;PBS_CONF_FILE=conf";
    for config in ["#PBS_HOME=/old\nPBS_HOME=spool\n", "PBS_MOM_HOME=spool\r\nPBS_HOME=/server"] {
        site.write("conf", config);
        assert_eq!(job(&site, task)["nodes"], 2);
        site.steprun("printenv STEPRUN_NTASKS").with(task).run().prints(&["2"]);
    }
}

#[test]
fn a_flux_batch_script_is_a_job_without_a_job_id() {
    let site = site();
    let instance = "FLUX_URI=local:///tmp/flux-Xy12/local-0";
    let batch = job(&site, &format!("{instance};FLUX_ENCLOSING_ID=ƒ9;CUDA_VISIBLE_DEVICES=3"));
    assert_eq!([&batch["job"], &batch["gpus"]], [&json!("ƒ9"), &json!([3])]);
    assert_eq!(job(&site, instance)["job"], "flux-Xy12");
    let proxy = format!("{instance};FLUX_PROXY_REMOTE=far");
    site.steprun("echo ran").with(&proxy).run().is_refused(&["flux proxy", "flux run"]);
}

#[test]
fn a_login_shells_variables_are_no_job() {
    let login = "SGE_ROOT=/sge;JOB_ID=my-ci;FLUX_URI=local:///run/flux/local;LSF_ENVDIR=/lsf";
    assert_eq!(job(&site(), login)["job"], json!(null));
}

/// Returns the resource manager that `stepctl job` reports when its parent process is named `inner`
/// and its grandparent `outer`.
fn manager_found_beneath(site: &Site, outer: &str, inner: &str) -> Value {
    let script = format!(
        "ln -sf /bin/sh {outer}; ln -sf /bin/sh {inner}; ./{outer} -c \"./{inner} -c 'stepctl job --json; exit'; exit\""
    );
    site.shell(&script).with(&format!("{BATCH};{FLUX};{HTCONDOR}")).run().json()["manager"].clone()
}

#[test]
fn the_innermost_manager_is_the_job() {
    let site = site();
    // Copies of the shell, named as the resource managers' daemons are, stand in for those daemons
    // in the process tree.
    assert_eq!(manager_found_beneath(&site, "slurmstepd", "flux-broker-0"), "flux");
    assert_eq!(manager_found_beneath(&site, "slurmstepd", "condor_starter"), "htcondor");
    assert_eq!(manager_found_beneath(&site, "flux-shell", "slurmstepd"), "slurm");
    assert_eq!(job(&site, &format!("{BATCH};{PBS}"))["manager"], "slurm", "Slurm imitating PBS");
}

#[test]
fn a_missing_or_garbled_file_is_refused_by_its_variable() {
    let site = site();
    site.write("junk", "Cpus = many\n");
    for (variables, phrases) in [
        (format!("{PBS};PBS_NODEFILE=gone"), ["PBS_NODEFILE", "gone"]),
        (format!("{TORQUE};PBS_GPUFILE=junk"), ["PBS_GPUFILE", "HOST-gpuN"]),
        (format!("{LSF};LSB_MCPU_HOSTS=HOST"), ["LSB_MCPU_HOSTS", "no count"]),
        (
            format!("{LSF};LSB_BIND_CPU_LIST={},8000", first_cpu()),
            ["LSB_BIND_CPU_LIST", "this node has"],
        ),
        (format!("{GRID_ENGINE};PE_HOSTFILE=junk"), ["PE_HOSTFILE", "Cpus = many"]),
        (format!("{GRID_ENGINE};SGE_HGR_gpu=GPU-feed"), ["SGE_HGR_gpu", "GPU-feed"]),
        (format!("{HTCONDOR};_CONDOR_MACHINE_AD=junk"), ["Cpus in _CONDOR_MACHINE_AD", "many"]),
        (format!("{HTCONDOR};_CONDOR_MACHINE_AD=job.ad"), ["_CONDOR_MACHINE_AD", "no Cpus"]),
    ] {
        site.steprun("echo ran").with(&variables).run().is_refused(&phrases);
    }
}

#[test]
fn a_rank_on_another_node_does_without_the_first_nodes_files() {
    let elsewhere = "PMI_RANK=4;PBS_NODEFILE=gone;PBS_GPUFILE=gone;PE_HOSTFILE=gone";
    let pbs = "PALS_RANKID=4;PBS_NODEFILE=gone";
    for variables in [
        format!("{PBS};{pbs}"),
        format!("{TORQUE};{elsewhere}"),
        format!("{GRID_ENGINE};{elsewhere}"),
    ] {
        let job = job(&site(), &format!("{variables};CUDA_VISIBLE_DEVICES=3"));
        assert_eq!(job["gpus"], json!([3]), "{variables}");
    }
}

#[test]
fn a_flux_instance_in_a_job_without_gpus_has_none() {
    let site = site();
    let instance = "FLUX_URI=local:///tmp/flux-Xy12/local-0";
    assert_eq!(job(&site, &format!("{instance};{PBS}"))["gpus"], json!([]));
    let script = "ln -s /bin/sh slurmstepd; ./slurmstepd -c 'stepctl job --json; exit'";
    assert_eq!(site.shell(script).with(instance).run().json()["gpus"], json!([]));
}

fn flux_step_with_visible_devices(site: &Site, list: &str) -> Outcome {
    let variables = format!("{FLUX};CUDA_VISIBLE_DEVICES={list}");
    site.steprun("printenv STEPRUN_GPUS").with(&variables).run()
}

#[test]
fn a_managers_gpu_that_is_not_there_is_warned_of() {
    let site = site();
    flux_step_with_visible_devices(&site, "1,7").prints(&["1"]).says(&[
        "CUDA_VISIBLE_DEVICES=1,7",
        "4 GPUs",
        "using GPU 1",
    ]);
    flux_step_with_visible_devices(&site, "1,1")
        .prints(&[""])
        .says(&["CUDA_VISIBLE_DEVICES=1,1 repeats an entry"]);
    flux_step_with_visible_devices(&site, "7").succeeds().says(&["using no GPU"]);
    for list in ["-1", "", "3,1"] {
        assert_eq!(flux_step_with_visible_devices(&site, list).succeeds().stderr, "");
    }
}
