//! Benchmarks steprun against comparable programs, in the same run. `benches/run` installs those
//! programs and runs this one.
//!
//! With arguments, this program runs only the benchmarks that they name.

mod compare;
mod detached;
mod footprint;
mod neighbour;
mod peers;
mod sweep;

const PARTS: [(&str, fn()); 15] = [
    ("one", peers::one_task),
    ("release", peers::against_the_last_release),
    ("large", peers::on_a_large_node),
    ("confined", peers::one_confined_task),
    ("helper", peers::through_the_helper),
    ("mpi", peers::mpi_programs),
    ("many", peers::many_tasks),
    ("output", peers::output),
    ("sweep", sweep::against_other_queues),
    ("large-sweep", sweep::confined_and_larger),
    ("detached", detached::against_pueue_and_gflow),
    ("usage", detached::usage_of_a_long_history),
    ("memory", footprint::memory),
    ("idle", footprint::wake_ups),
    ("neighbour", neighbour::beside_a_flood),
];

fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["bare-loop", count] => peers::bare_loop(count.parse().unwrap()),
        ["spin"] => neighbour::spin(),
        ["flood"] => neighbour::flood(),
        ["guest"] => peers::in_the_guest(),
        ["systemd"] => peers::in_a_guest_with_systemd(),
        ["in-large-node"] => peers::in_a_large_node(),
        ["two-nodes", items] => sweep::submit_to_two_nodes(items),
        ["in-two-node-job", items] => sweep::against_a_loop_of_srun(items),
        ["in-job", bin] => peers::in_a_job(bin),
        ref chosen => {
            for (name, part) in PARTS {
                if chosen.is_empty() || chosen.contains(&name) {
                    part();
                }
            }
        }
    }
}

/// Returns the path of this program, which some benchmarks run as a task, or as the command that
/// steprun is compared with.
fn ourselves() -> String {
    std::env::current_exe().unwrap().display().to_string()
}
