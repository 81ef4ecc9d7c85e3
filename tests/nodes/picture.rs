//! Tests of the text picture of a node, and of a step's placement on that node.

use serde_json::json;
use support::{Rng, Run, Site, project};

fn draw(site: &Site, node: &str, step: Option<&str>) -> String {
    let mut command = match step {
        Some(flags) => site.steprun(&format!("{flags} --topology")),
        None => site.stepctl("node --topology"),
    };
    let path = if node.starts_with('{') { site.write("node.json", node) } else { project(node) };
    command.arg(path).run().succeeds().stdout
}

#[track_caller]
fn assert_has(picture: &str, lines: &[&str]) {
    assert!(picture.contains(&lines.join("\n")), "{picture}");
}

#[test]
fn the_node_shows_each_cores_cpus_beside_the_gpus_that_are_near() {
    assert_has(
        &draw(&Site::new(), "examples/lab.json", None),
        &[
            "┌─ NUMA 0, socket 0 ─┐ ┌─ NUMA 1, socket 1 ─┐",
            "│ 0 1 │ GPU 0        │ │ 2 3 │ GPU 2        │",
            "│ 4 5 │ GPU 1        │ │ 6 7 │ GPU 3        │",
            "└────────────────────┘ └────────────────────┘",
        ],
    );
}

#[test]
fn a_plan_shows_each_tasks_cpus_and_gpus_and_what_is_left() {
    let site = Site::new();
    site.write("job.json", r#"{"cpus": "0-2,4-6", "gpus": [0, 1, 2]}"#);
    let flags = "--allocation job.json -n3 --cpu-bind=mask_cpu:11,12,4 --gpu-bind=map_gpu:0,0,2";
    assert_has(
        &draw(&site, "examples/lab.json", Some(flags)),
        &[
            "│ CPU 0-1  0 1 │ GPU 0  tasks 0-1     │ │ CPU 2-3  2 x │ GPU 2  task 2        │",
            "│ CPU 4-5  * · │ GPU 1  idle          │ │ CPU 6-7  · x │ GPU 3  not the job's │",
        ],
    );
}

#[test]
fn a_nodes_name_cannot_drive_the_terminal() {
    let picture = draw(&Site::new(), r#"{"name": "a\u001b[2J\nb", "cores": ["0"]}"#, None);
    assert!(picture.starts_with("a\\u{1b}[2J\\nb: 1 core, 1 CPU, no GPUs\n"), "{picture}");
}

#[test]
fn any_node_fits_100_columns_and_shows_every_cpu_and_gpu() {
    let site = Site::new();
    let mut rng = Rng::with_seed(11);
    for round in 0..24 {
        let (cores, threads) =
            if round == 0 { (128, 2) } else { (8 * rng.usize(1..40), rng.usize(1..5)) };
        let first = rng.usize(..2) * 5000;
        let domains = 1 << rng.usize(..4);
        let cpus_of = |of: &dyn Fn(usize) -> bool| {
            let cpus = (0..cores * threads).filter(|cpu| of(cpu % cores));
            cpus.map(|cpu| (first + cpu).to_string()).collect::<Vec<_>>().join(",")
        };
        let interleaved = rng.bool();
        let domain = |id| {
            cpus_of(&|core| id == if interleaved { core % domains } else { core * domains / cores })
        };
        let gpus: Vec<_> = (0..rng.usize(1..17))
            .map(|_| json!({"type": "t".repeat(rng.usize(1..40)), "cpus": domain(rng.usize(..=domains))}))
            .collect();
        let node = json!({
            "name": "n".repeat(rng.usize(1..200)),
            "cores": (0..cores).map(|core| cpus_of(&|it| it == core)).collect::<Vec<_>>(),
            "numa": (0..domains).map(|id| json!({"id": id, "cpus": domain(id)})).collect::<Vec<_>>(),
            "gpus": gpus,
        });
        let alone = draw(&site, &node.to_string(), None);
        let words: Vec<&str> = alone.split_whitespace().collect();
        assert!(
            (first..first + cores * threads).all(|cpu| words.contains(&&*cpu.to_string())),
            "{alone}"
        );
        assert!(alone.lines().all(|line| line.chars().count() <= 100), "{alone}");
        let planned =
            draw(&site, &node.to_string(), Some(&format!("-n{cores} --gpu-bind=closest")));
        let boxes: Vec<&str> =
            planned.lines().filter(|line| line.starts_with(['┌', '│', '└'])).collect();
        let mut drawn = planned.lines().take_while(|line| !line.is_empty());
        assert!(drawn.all(|line| line.chars().count() <= 100), "{planned}");
        assert_eq!(boxes.concat().matches("GPU ").count(), gpus.len(), "{planned}");
    }
}
