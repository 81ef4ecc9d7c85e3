//! The same command lines through steprun and through Slurm's srun.

use serde_json::Value;
use support::{Run, Site, project};

struct Line {
    flags: &'static str,
    steprun: &'static str,
    srun: &'static str,
    difference: Option<&'static str>,
}

/// Words of each line that steprun refuses, and of its message.
const REFUSALS: [(&str, &str); 13] = [
    ("-n17", "needs 17 CPUs for 17 tasks"),
    ("-c17", "needs 17 CPUs (1 task"),
    ("gpu:5", "needs 5 GPUs, and the job has 4"),
    ("a100:3", "too few of that type"),
    ("-n3 -c2 --gpu-bind=per_task:2", "needs 6 GPUs for 3 tasks"),
    ("map_gpu:3,2,1,4,3", "GPU 4 is out of range"),
    ("mask_gpu:2,0xFF", "GPUs 4-7 are out of range"),
    ("mask_gpu:10", "reads differently in hex and in decimal"),
    ("map_cpu:16", "CPU 16 is not in this step"),
    ("mask_cpu:1ffff", "CPU 16 is not in this step"),
    ("map_ldom:2", "NUMA node 2 is not in this step"),
    ("-c9 --threads-per-core=1", "1 thread of each core"),
    ("-c2 --cpus-per-gpu=2", "contradict each other"),
];

fn lines() -> Vec<Line> {
    let rows = include_str!("lines.txt").lines().filter(|row| !row.starts_with('#'));
    let line = |row: &'static str| match row.split(" | ").collect::<Vec<_>>()[..] {
        [flags, both] => Line { flags, steprun: both, srun: both, difference: None },
        [flags, steprun, srun, name] => Line { flags, steprun, srun, difference: Some(name) },
        _ => panic!("malformed: {row}"),
    };
    rows.map(line).collect()
}

#[test]
fn the_plan_for_each_line_is_what_ran_beside_srun() {
    let site = Site::new();
    for Line { flags, steprun, .. } in lines() {
        let mut step = site.steprun(&format!("--json {flags} --topology"));
        let outcome = step.arg(project("tests/slurm/comparison/node.json")).run();
        if steprun == "refused" {
            let cause = REFUSALS.iter().find(|(words, _)| flags.contains(words));
            outcome.is_refused(&[cause.unwrap_or_else(|| panic!("no cause for {flags}")).1]);
            continue;
        }
        let place = |task: &Value| {
            let gpus = task["gpus"].to_string();
            format!("{}@{}", task["cpus"].as_str().unwrap(), gpus.trim_matches(['[', ']']))
        };
        let places: Vec<String> =
            outcome.json()["tasks"].as_array().unwrap().iter().map(place).collect();
        assert_eq!(places.join(" "), steprun, "{flags}");
    }
}

#[test]
fn every_difference_is_in_the_manual() {
    let manual = std::fs::read_to_string(project("docs/from-srun.md")).unwrap();
    for name in lines().iter().filter_map(|line| line.difference) {
        assert!(manual.contains(&format!("\n| {name} |")), "{name}");
    }
}

#[test]
#[ignore = "needs a guest with Slurm and minutes"]
fn both_launchers_place_each_line_as_the_table_says() {
    let (site, lines) = (Site::new(), lines());
    site.write("lines", lines.iter().map(|line| format!("{}\n", line.flags)).collect::<String>());
    let mut job = site.command("sbatch");
    job.env_remove("STEPRUN_CONFIG")
        .args("--wait --exclusive --gres=gpu:4 --mem=1000 -o out -e errors".split(' '))
        .arg(project("tests/slurm/comparison/batch.sh"))
        .arg("lines")
        .arg(project("tests/slurm/comparison/task.sh"));
    job.run().succeeds();

    let (results, errors) = (site.read("out"), site.read("errors"));
    assert_eq!(results.lines().count(), lines.len(), "{errors}");
    let surprise = |(line, result): (&Line, &str)| {
        let (srun, steprun) = result.split_once('|').unwrap();
        let is_expected = (srun.trim(), steprun.trim()) == (line.srun, line.steprun);
        (!is_expected).then(|| format!("{} | {steprun}| {srun}", line.flags))
    };
    let surprises: Vec<String> = lines.iter().zip(results.lines()).filter_map(surprise).collect();
    assert!(surprises.is_empty(), "{errors}\n{}", surprises.join("\n"));
}
