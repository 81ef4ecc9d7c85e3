//! Tests of usage reports under a real Slurm with its accounting, on the nodes `guest` and
//! `second`.

use std::process::Command;

use serde_json::{Value, json};
use support::{Outcome, Run, Site, eventually, programs, project};

/// A test directory from which jobs are submitted, as on a login node. The jobs use the virtual
/// machine's installed steprun config, not the test's.
struct Login(Site);

impl Login {
    fn new() -> Self {
        Self(Site::new())
    }

    fn run(&self, user: &str, script: &str) -> Outcome {
        let mut runuser = self.0.command("runuser");
        let path = format!("PATH={}:/usr/bin", programs().display());
        runuser.args(["-u", user, "--", "env", &path, "sh", "-c", script]);
        runuser.env_remove("STEPRUN_CONFIG").run()
    }

    /// Submits `script` as alice, and returns the job's id. The job's output goes to the file
    /// `out`.
    fn submit(&self, flags: &str, script: &str) -> String {
        self.0.write("script", format!("#!/bin/sh\n{script}\n"));
        let sbatch = format!("sbatch --parsable -o out {flags} script");
        self.run("alice", &sbatch).succeeds().stdout.trim().into()
    }

    /// Waits until Slurm's accounting has the end of the job and of all its steps. Returns the
    /// output of `stepctl usage --json` for the job.
    fn accounted(&self, id: &str) -> Value {
        let mut usage = Value::Null;
        eventually("the job is accounted for", || {
            std::thread::sleep(std::time::Duration::from_secs(1));
            usage = self.run("alice", &format!("stepctl usage --json --job {id}")).json();
            usage["slurm_jobs"][0]["cpu_seconds"].is_number()
        });
        usage
    }
}

fn as_root(script: &str) -> Outcome {
    Command::new("sh").args(["-c", script]).run()
}

fn mailbox_text() -> String {
    std::fs::read_to_string("/tmp/mailbox").unwrap_or_default()
}

#[test]
#[ignore = "needs a guest with Slurm's accounting"]
fn a_job_without_steprun_is_reported_ranked_and_mailed() {
    // Install Slurm's `MailProg` with the manual's own commands. A stand-in for `mail` appends each
    // message to a file.
    let manual = std::fs::read_to_string(project("docs/usage.md")).unwrap();
    let mut blocks = manual.split("```sh\n").filter_map(|rest| rest.split("```").next());
    let install = blocks.find(|block| block.starts_with("install examples/slurm-mail")).unwrap();
    let mailbox =
        "printf '#!/bin/sh\\n{ echo \"$*\"; cat; } >>/tmp/mailbox\\n' >/usr/local/bin/mail";
    let project = project("");
    let programs = programs();
    as_root(&format!(
        "set -e; cd {project:?}; {mailbox}; chmod +x /usr/local/bin/mail
        ln -sf {programs:?}/stepctl /usr/local/bin; {install}"
    ))
    .succeeds();

    let login = Login::new();
    let flags = "-N2 --ntasks-per-node=1 -c8 --mem=800M --gres=gpu:2 -J 'a|b' --mail-type=END";
    let holds_60m = "dd if=/dev/zero bs=60M count=1 2>/dev/null | { sleep 4; cat >/dev/null; }";
    let id = login.submit(flags, &format!("srun sh -c '{holds_60m}'"));
    let job = login.accounted(&id)["slurm_jobs"][0].take();
    let held =
        ["name", "user", "nodes", "cpus", "gpus", "memory_bytes"].map(|key| job[key].clone());
    assert_eq!(json!(held), json!(["a|b", "alice", 2, 16, 4, 1600 << 20]));
    let peak = job["node_peak_memory_bytes"].as_u64().unwrap();
    assert!((60 << 20..120 << 20).contains(&peak), "{job}");
    assert_eq!(job["gpu_seconds_at_most"], Value::Null);

    let report = login.run("alice", &format!("stepctl usage --job {id}")).succeeds().stdout;
    for advice in
        ["had 800M a node, and used", "try #SBATCH --mem=", "try #SBATCH --cpus-per-task="]
    {
        assert!(report.contains(advice), "{report}");
    }
    eventually("the mail has come", || mailbox_text().contains("advice"));
    assert!(
        mailbox_text().contains(&format!("Job_id={id}")) && mailbox_text().contains(&report),
        "{}",
        mailbox_text()
    );

    let ranking = login.run("bob", "stepctl usage --since=1d --by-user --json --name 'a|b'").json();
    let first = &ranking["users"][0];
    assert_eq!((&first["user"], &first["runs"]), (&json!("alice"), &json!(1)), "{ranking}");
    assert_eq!(first["gpu_hours_held"], job["gpu_hours_held"]);
    let of_bob = login.run("bob", "stepctl usage --since=1d --user=bob --name 'a|b'").succeeds();
    assert!(of_bob.stdout.contains(": 0 jobs"), "{of_bob:?}");
}

/// Returns the report of the step with this name, and asserts that `output` has exactly one.
fn report_of<'a>(output: &'a str, name: &str) -> &'a str {
    let heading = format!("({name}) ended with status ");
    assert_eq!(output.matches(&heading).count(), 1, "{output}");
    output.split_once(&heading).unwrap().1.split("steprun: ").next().unwrap()
}

#[test]
#[ignore = "needs a guest with Slurm's accounting"]
fn a_step_has_one_report_for_all_nodes_which_advises_on_the_jobs_request() {
    // In the step `uneven`, steprun serves no PMI, and one node fails long before the other ends.
    // In `broken`, one node's task exits while the other's waits in a PMI barrier, which ends the
    // step.
    let script = r#"steprun --report -J both sleep 3
        steprun --report -J uneven --mpi=none sh -c '[ $STEPRUN_RANK = 1 ] || exit 3; sleep 3'
        steprun --report -J single -N1 -n1 sleep 3
        steprun --report -J met --mpi=pmi2 bash meet
        steprun --report -J broken --mpi=pmi2 bash meet desert; true"#;
    let login = Login::new();
    let meet = r#"ask() { echo "cmd=$*" >&$PMI_FD; read -r reply <&$PMI_FD; }
        ask init pmi_version=1 pmi_subversion=1
        if [ "$1$STEPRUN_RANK" = desert1 ]; then until [ -e waits ]; do sleep 0.2; done; sleep 1; exit 4; fi
        [ -z "$1" ] || touch waits
        ask barrier_in; ask finalize"#;
    login.0.write("meet", meet);
    let id = login.submit("-N2 --ntasks-per-node=1 -c4 --mem=380M", script);
    login.accounted(&id);
    let output = login.0.read("out");
    for (name, phrases) in [
        (
            "both",
            &["0 on 2 nodes", "had 8,", "the job's 380M a node", "\n  guest ", "\n  second "][..],
        ),
        ("both", &["try #SBATCH --mem=100M", "try #SBATCH --cpus-per-task=1"]),
        ("uneven", &["3 on 2 nodes", "\n  guest   3 ", "\n  second  0 "]),
        ("single", &["0\n", "the job's 380M,", "try #SBATCH --mem=100M", "--cpus-per-task=1"]),
        ("met", &["0 on 2 nodes"]),
        ("broken", &["4 on "]),
    ] {
        for phrase in phrases {
            assert!(
                report_of(&output, name).contains(phrase),
                "no {phrase:?} for {name} in {output}"
            );
        }
    }
}

/// Submits a job, and waits until its tasks have made a file `NAME.up` for each of `names`.
fn submit_until_up(flags: &str, script: &str, names: &[&str]) -> (Login, String) {
    let login = Login::new();
    let id = login.submit(&format!("-w guest --mem=300M {flags}"), script);
    eventually("the tasks run", || {
        names.iter().all(|name| login.0.path(&format!("{name}.up")).exists())
    });
    (login, id)
}

/// Returns `NAME STATUS ENDED_BY` for each step in the JSON of `stepctl usage`, sorted.
fn step_endings(usage: &Value) -> String {
    let steps = usage["steps"].as_array().unwrap().iter();
    let mut ends = Vec::from_iter(
        steps.map(|step| format!("{} {} {}", step["name"], step["status"], step["ended_by"])),
    );
    ends.sort();
    ends.join("; ").replace('"', "")
}

#[test]
#[ignore = "needs a guest with Slurm's accounting"]
fn a_step_that_slurm_ends_has_a_record_that_says_how() {
    let steps = r#"stay='touch $0.up; sleep 1000 & wait'
        steprun -J obeys sh -c "$stay" obeys &
        steprun -J saves sh -c "trap 'exit 0' TERM; $stay" saves &
        steprun -J ignores sh -c "trap '' TERM; $stay" ignores &
        steprun -J local --local sh -c "$stay" local &
        trap '' TERM; wait"#;
    let (timed, timed_id) =
        submit_until_up("-t 1", "steprun sh -c 'touch timed.up; sleep 1000'", &["timed"]);
    let (login, id) = submit_until_up("", steps, &["obeys", "saves", "ignores", "local"]);
    as_root(&format!("scancel {id}")).succeeds();
    let usage = login.accounted(&id);
    let expected = "ignores 137 manager; local 137 kill; obeys 143 manager; saves 0 manager";
    assert_eq!(
        (step_endings(&usage).as_str(), &usage["total"]["failed_steps"]),
        (expected, &json!(4))
    );
    assert_eq!(usage["slurm_jobs"][0]["state"], "CANCELLED");

    let usage = timed.accounted(&timed_id);
    assert_eq!(step_endings(&usage), "sh 143 job-time-limit");
    assert_eq!(usage["slurm_jobs"][0]["state"], "TIMEOUT");
}

#[test]
#[ignore = "needs a guest with Slurm's accounting"]
fn a_slurm_step_that_stepctl_cancels_has_failed_even_if_it_exits_with_0() {
    let script = r#"export XDG_STATE_HOME=$PWD/home
        saver='trap "exit 0" TERM; touch $0; sleep 1000 & wait'
        id=$(steprun -Q --async sh -c "$saver" detached)
        steprun -J attached --gres=gpu:1 sh -c "$saver" attached &
        until [ -e detached ] && [ -e attached ]; do sleep 0.5; done
        stepctl cancel $id attached
        wait $!; echo attached $?; stepctl wait $id; echo detached $?; stepctl logs $id"#;
    let login = Login::new();
    login.accounted(&login.submit("-w guest --mem=200M --gres=gpu:1", script));
    let output = login.0.read("out");
    assert!(output.contains("attached 143\ndetached 143\n"), "{output}");
    assert_eq!(output.matches("cancelled by alice (stepctl cancel)").count(), 2, "{output}");
}
