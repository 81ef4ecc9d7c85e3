//! Runs the command lines of `lines.txt` through steprun and through Slurm's `srun`, and compares
//! where each puts the tasks.

use support::{Run, Site, project};

/// One row of `lines.txt`: some flags, and where steprun and `srun` each place the tasks with those
/// flags. Each placement is `CPUS@GPUS` for every task, or `refused`.
pub struct Comparison {
    pub flags: &'static str,
    pub steprun: &'static str,
    pub srun: &'static str,
    /// If steprun and `srun` place the tasks differently, the name that `docs/from-srun.md` gives
    /// to that difference.
    difference: Option<&'static str>,
}

/// For each command line that steprun refuses: a piece of that line, and a piece of the error
/// message.
const REFUSALS: [(&str, &str); 13] = [
    ("-n17", "needs 17 CPUs for 17 tasks"),
    ("-c17", "needs 17 CPUs (1 task"),
    ("gpu:5", "needs 5 GPUs, and the machine has 4"),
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

pub fn comparisons() -> Vec<Comparison> {
    let mut comparisons = Vec::new();
    for row in include_str!("lines.txt").lines().filter(|row| !row.starts_with('#')) {
        comparisons.push(match row.split(" | ").collect::<Vec<_>>()[..] {
            [flags, both] => Comparison { flags, steprun: both, srun: both, difference: None },
            [flags, steprun, srun, name] => {
                Comparison { flags, steprun, srun, difference: Some(name) }
            }
            _ => panic!("malformed: {row}"),
        });
    }
    comparisons
}

#[test]
fn the_plan_for_each_line_is_what_ran_beside_srun() {
    let site = Site::new();
    for Comparison { flags, steprun, .. } in comparisons() {
        let mut step = site.steprun(&format!("--json {flags} --topology"));
        let outcome = step.arg(project("tests/slurm/comparison/node.json")).run();
        if steprun == "refused" {
            let cause = REFUSALS.iter().find(|(words, _)| flags.contains(words));
            outcome.is_refused(&[cause.unwrap_or_else(|| panic!("no cause for {flags}")).1]);
            continue;
        }
        let mut places = Vec::new();
        for task in outcome.json()["tasks"].as_array().unwrap() {
            let cpus = task["cpus"].as_str().unwrap();
            places.push(format!("{cpus}@{}", task["gpus"].to_string().trim_matches(['[', ']'])));
        }
        assert_eq!(places.join(" "), steprun, "{flags}");
    }
}

#[test]
fn every_difference_is_in_the_manual() {
    let manual = std::fs::read_to_string(project("docs/from-srun.md")).unwrap();
    for name in comparisons().iter().filter_map(|line| line.difference) {
        assert!(manual.contains(&format!("\n| {name} |")), "{name}");
    }
}

#[test]
#[ignore = "needs a guest with Slurm and minutes"]
fn both_launchers_place_each_line_as_the_table_says() {
    let site = Site::new();
    let lines = comparisons();
    site.write("lines", lines.iter().map(|line| format!("{}\n", line.flags)).collect::<String>());
    let mut job = site.command("sbatch");
    job.env_remove("STEPRUN_CONFIG")
        .args("--wait --exclusive --gres=gpu:4 --mem=1000 -o out -e errors".split(' '))
        .arg(project("tests/slurm/comparison/batch.sh"))
        .arg("lines")
        .arg(project("tests/slurm/comparison/task.sh"));
    job.run().succeeds();

    let results = site.read("out");
    let errors = site.read("errors");
    assert_eq!(results.lines().count(), lines.len(), "{errors}");
    let mut surprises = Vec::new();
    for (line, result) in lines.iter().zip(results.lines()) {
        let (srun, steprun) = result.split_once('|').unwrap();
        if srun.trim() != line.srun || steprun.trim() != line.steprun {
            surprises.push(format!("{} | {steprun}| {srun}", line.flags));
        }
    }
    assert!(surprises.is_empty(), "{errors}\n{}", surprises.join("\n"));
}
