//! Tests of `stepctl usage` on Slurm's accounting, with a stand-in for `sacct`. The stand-in's rows
//! have the form that the real `sacct` gives in `tests/slurm/jobs/accounting.rs`.

use serde_json::{Value, json};
use support::{Outcome, Run, Site};

/// The rows that the stand-in for `sacct` prints. `@N` stands for the time N seconds ago. The GPU
/// figures are written as in the example in Slurm's documentation of generic resources.
const ROWS: &str = "\
4711|ada|COMPLETED|@7300|@7200|@0|7200|1440|2||gpu[1-2]|billing=64,cpu=64,gres/gpu:a100=4,gres/gpu=4,mem=409600M,node=2|04:00:00|||train
4711.batch||COMPLETED|@7200|@7200|@0|7200||1|1|gpu1|cpu=32,gres/gpu=2,mem=204800M,node=1|00:01.500|cpu=00:00:01,gres/gpumem=0,gres/gpuutil=0,mem=1073741824|cpu=00:00:01|batch
4711.0||COMPLETED|@7200|@7200|@3600|3600||2|4|gpu[1-2]|cpu=64,gres/gpu=4,mem=409600M,node=2|02:00:00|cpu=00:30:00,gres/gpumem=0,gres/gpuutil=0,mem=4294967296|cpu=02:00:00|python
4711.1||COMPLETED|@3600|@3600|@0|3600||2|4|gpu[1-2]|cpu=64,gres/gpu=4,mem=409600M,node=2|00:00:00|cpu=00:30:00,gres/gpumem=0,gres/gpuutil=0,mem=2147483648|cpu=01:59:58|python
4712|bob|COMPLETED|@90000|@90000|@3600|86400|UNLIMITED|1||gpu3|cpu=8,gres/gpu:a100=1,mem=16G,node=1|7-12:00:00|||sim
4712.batch||COMPLETED|@90000|@90000|@3600|86400||1|1|gpu3|cpu=8,mem=16G,node=1|7-12:00:00|cpu=7-12:00:00,gres/gpumem=36266M,gres/gpuutil=100,mem=12884901888|cpu=7-12:00:00|batch
4713|bob|OUT_OF_MEMORY|@60|@60|@30|30|10|1||gpu3|cpu=2,mem=500M,node=1|00:20.000|||hungry
4713.batch||OUT_OF_MEMORY|@60|@60|@30|30||1|1|gpu3|cpu=2,mem=500M,node=1|00:20.000|cpu=00:00:20,mem=524288000|cpu=00:00:20|batch
4714|eve|RUNNING|@60|@60|Unknown|60|10|1||gpu3|cpu=8,mem=8G,node=1|00:00:00|||going
4714.batch||RUNNING|@60|@60|Unknown|60||1|1|gpu3|cpu=8,mem=8G,node=1|00:00:00|||batch
4715|eve|CANCELLED by 1002|@60|@60|@0|60|10|1||gpu3|cpu=8,gres/gpu=1,mem=8G,node=1|00:00:00|||ungathered
4715.batch||CANCELLED|@60|@60|@0|60||1|1|gpu3|cpu=8,mem=8G,node=1|00:00:00|||batch
4716|eve|COMPLETED|@900000|@900000|@800000|100000|10|1||gpu3|cpu=8,mem=8G,node=1|00:01.000|||unreported
4716.batch||COMPLETED|@900000|@900000|@800000|100000||1|1|gpu3|cpu=8,mem=8G,node=1|00:01.000|cpu=00:00:01,mem=524288|cpu=00:00:01|batch
4716.0||COMPLETED|@900000|@900000|@800000|100000||1|1|gpu3|cpu=8,mem=8G,node=1|00:00:00|||work
";

/// A stand-in for `sacct`. It prints the file `rows` with the requested delimiter, and then the
/// file `rest` unchanged.
const SACCT: &str = r#"#!/bin/sh
job=[0-9]*
for word; do
    case $word in --delimiter=*) delimiter=${word#*=} ;; --jobs=*) job=${word#*=} ;; esac
done
grep "^$job[.|]" rows | sed "s/|/$delimiter/g"; cat rest
"#;

fn cluster() -> Site {
    let site = Site::new();
    let now = steprun_ledger::seconds_since_1970();
    let mut rows = String::new();
    for field in ROWS.split_inclusive('|') {
        match field.strip_prefix('@').map(|ago| ago.trim_end_matches('|').parse::<u64>()) {
            Some(ago) => rows += &format!("{}|", now - ago.unwrap()),
            None => rows += field,
        }
    }
    site.write("rows", rows);
    site.write("rest", "");
    install_sacct(&site, SACCT);
    site
}

fn install_sacct(site: &Site, script: &str) {
    site.write("script", script);
    site.shell("install -D script bin/sacct").run().succeeds();
}

fn usage(site: &Site, words: &str) -> Outcome {
    let path = format!("{}:/usr/bin:/bin", site.path("bin").display());
    site.stepctl(&format!("usage {words}")).env("PATH", path).run()
}

#[track_caller]
fn assert_is_in_the_manual(outcome: Outcome, expected: &str) {
    assert_eq!(outcome.succeeds().stdout, expected);
    assert!(include_str!("../../../docs/usage.md").contains(expected));
}

#[test]
fn a_job_that_never_ran_steprun_gets_a_report_with_advice_on_each_resource() {
    // The peak on gpu1 is 9G: the batch script's 1G ran beside two tasks of 4G each, and later
    // beside two of 2G.
    let expected = "job 4711 (train) of ada: COMPLETED
  time    2h00m of 24h00m on 2 nodes, after waiting 1m40s
  CPUs    held 64, efficiency 3%, CPU time 3h59m
  memory  held 200G a node, peak 9G
  GPUs    held 4, busy at most 0%, peak memory 0K
  advice  the job had 2 GPUs a node, and used 0: try a job with no GPU
  advice  the job had 200G a node, and used 9G: try #SBATCH --mem=12G
  advice  the job had 32 CPUs a node, and used 1.0: try #SBATCH --cpus-per-task=1, for 2 tasks a node
";
    assert_is_in_the_manual(usage(&cluster(), "--job 4711"), expected);
}

fn job_usage(site: &Site, id: u32) -> Value {
    usage(site, &format!("--json --job {id}")).json()["slurm_jobs"][0].take()
}

#[test]
fn no_advice_rests_on_a_frugal_job_a_running_one_or_figures_that_were_not_gathered() {
    let site = cluster();
    for id in [4712, 4714, 4715, 4716] {
        assert_eq!(job_usage(&site, id)["advice"], json!([]), "{id}");
    }
    assert_eq!(job_usage(&site, 4712)["cpu_seconds"], 7.5 * 86_400.0);
    assert_eq!(job_usage(&site, 4712)["gpu_peak_memory_bytes"], 36_266_u64 << 20);
    assert_eq!(
        job_usage(&site, 4713)["advice"][0],
        "the job's 500M was not enough: try #SBATCH --mem=1G"
    );
    let text = usage(&site, "--job 4715").succeeds().stdout;
    assert!(text.contains("CANCELLED\n") && text.matches("unknown").count() == 5, "{text}");
}

#[test]
fn users_are_ranked_by_what_they_left_unused() {
    let expected = "\
USER  JOBS  GPU-HOURS  UNUSED   CPU-HOURS  UNUSED   GIB-HOURS  UNUSED
ada   1     8.00       8.00     128        124      800        766
bob   2     24         0.00     192        12       384        96
eve   1     0.02       unknown  0.13       unknown  0.13       unknown
";
    assert_is_in_the_manual(usage(&cluster(), "--since=7d --by-user"), expected);
}

/// Returns the ids of the jobs that `stepctl usage` lists with these arguments.
fn listed_jobs(site: &Site, words: &str) -> Vec<serde_json::Value> {
    let jobs = usage(site, &format!("--json {words}")).json()["slurm_jobs"].take();
    Vec::from_iter(jobs.as_array().unwrap().iter().map(|job| job["job"].clone()))
}

#[test]
fn since_lists_the_jobs_that_ended_in_that_time_with_the_worst_first() {
    let site = cluster();
    assert_eq!(listed_jobs(&site, "--since=2h"), ["4711", "4712", "4713", "4715"]);
    assert_eq!(listed_jobs(&site, "--since=30m"), ["4711", "4713", "4715"]);
    assert_eq!(listed_jobs(&site, "--since=1w --failed"), ["4713", "4715"]);
    assert_eq!(listed_jobs(&site, "--since=1w --name=sim"), ["4712"]);
    let text = usage(&site, "--since=2h").succeeds().stdout;
    assert!(text.starts_with("the last 2h00m: 4 jobs, 2 failed\n  advice  job 4711: "), "{text}");
    usage(&site, "--since=7").is_refused(&["as in 7d"]);
}

#[test]
fn a_jobs_name_cannot_add_a_row_to_the_ranking() {
    let site = cluster();
    site.write("rest", site.read("rows").replace("ada", "framed"));
    let ranking = usage(&site, "--since=7d --by-user").succeeds().stdout;
    assert!(ranking.contains("ada") && !ranking.contains("framed"), "{ranking}");
}

#[test]
fn the_steps_own_records_follow_slurms_and_do_not_need_it() {
    let site = cluster();
    site.write("job.json", r#"{"job": "4711"}"#);
    site.steprun("--allocation job.json -J mine true").run().succeeds();
    let both = usage(&site, "--job 4711").succeeds().stdout;
    assert!(both.contains("of ada: COMPLETED") && both.contains("mine"), "{both}");
    let own = usage(&site, "--job 4711 --local").succeeds().stdout;
    assert!(own.starts_with("job 4711: 1 step, 0 failed"), "{own}");
    usage(&site, "--job 9").succeeds().says(&["accounting has no job 9"]);

    install_sacct(
        &site,
        "#!/bin/sh\necho 'sacct: error: Problem talking to the database' >&2; exit 1",
    );
    assert_eq!(
        usage(&site, "--job 4711").succeeds().says(&["talking to the database"]).stdout,
        own
    );
    usage(&site, "--since=1d").is_refused(&["talking to the database", "add --local"]);
    install_sacct(&site, "#!/bin/sh\necho 'Slurm accounting storage is disabled' >&2; exit 1");
    let without = usage(&site, "--job 4711").succeeds();
    assert_eq!((without.stdout, without.stderr), (own, String::new()));
}

#[test]
fn with_no_slurm_the_ranking_is_of_what_this_nodes_steps_held() {
    let site = Site::new().with_gpus(2);
    site.steprun("sleep 0.1").run().succeeds();
    site.steprun("--gres=gpu:1 sleep 0.1").run().succeeds();
    let held = usage(&site, "--json").json()["steps"][1]["seconds"].as_f64().unwrap();
    let ranking = usage(&site, "--local --since=1h --by-user --json").json();
    let user = &ranking["users"][0];
    assert_eq!((&ranking["unit"], &user["runs"]), (&json!("steps"), &json!(2)));
    assert!((user["gpu_hours_held"].as_f64().unwrap() * 3600.0 - held).abs() < 1e-6, "{ranking}");
}
