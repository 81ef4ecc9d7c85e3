//! Tests that with labelled output (`-l`) the tasks' lines never mix or get lost, and steprun's
//! memory stays bounded.

use std::collections::HashMap;

use support::{Rng, Run, Site};

/// A shell command that limits memory to 64 MiB, far less than the output of the tests that use it.
const CAP_MEMORY: &str = "ulimit -v 65536";

#[test]
fn lines_written_in_pieces_arrive_whole_and_in_order() {
    let site = Site::new();
    site.write("task", "seq 30000 | sed \"s/$/ of $STEPRUN_RANK/\" | dd obs=777 status=none >&$((STEPRUN_RANK % 2 + 1))");
    let output = site.shell("steprun -l -O -n6 sh task 2>&1").run().succeeds().stdout;
    let mut counts: HashMap<&str, usize> = HashMap::new();
    for line in output.lines() {
        let rank = &line[..1];
        let count = counts.entry(rank).and_modify(|count| *count += 1).or_insert(1);
        assert_eq!(line, format!("{rank}: {count} of {rank}"));
    }
    assert_eq!(counts.into_values().collect::<Vec<_>>(), [30000; 6]);
}

#[test]
fn steps_that_share_a_pipe_do_not_mix_their_lines() {
    let script = "{ for word in aaaaaaaaaaaa bbbbbbbbbbbb; do steprun -l sh -c \"yes $word | head -n 200000\" & done; wait; }";
    Site::new()
        .shell(&format!("{script} | sort | uniq -c | xargs"))
        .run()
        .prints(&["200000 0: aaaaaaaaaaaa 200000 0: bbbbbbbbbbbb"]);
}

#[test]
fn binary_output_is_changed_only_by_the_labels_and_a_last_newline() {
    let site = Site::new();
    let mut rng = Rng::with_seed(7);
    let mut data: Vec<u8> = (0..1_000_000).map(|_| rng.u8(..)).collect();
    data.push(0);
    site.write("data", &data);
    let expected: Vec<u8> =
        data.split(|&byte| byte == b'\n').flat_map(|line| [b"0: ", line, b"\n"].concat()).collect();
    assert!(site.steprun("-l cat data").output().unwrap().stdout == expected);
}

#[test]
fn a_line_of_a_gigabyte_passes_whole_in_bounded_memory() {
    let script = format!("{CAP_MEMORY}; steprun -l head -c 1000000000 /dev/zero | wc -lc | xargs");
    Site::new().shell(&script).run().prints(&["1 1000000004"]);
}

#[test]
fn long_lines_of_two_tasks_never_share_a_line() {
    let site = Site::new();
    site.write("task", "head -c 5000000 /dev/zero | tr '\\0' $STEPRUN_RANK");
    let mut totals = [0, 0];
    for line in site.steprun("-l -O -n2 sh task").run().succeeds().stdout.lines() {
        let (rank, text) = line.split_once(": ").unwrap();
        assert!(text.bytes().all(|byte| byte == rank.as_bytes()[0]));
        totals[rank.parse::<usize>().unwrap()] += text.len();
    }
    assert_eq!(totals, [5_000_000; 2]);
}

/// Returns a shell loop that waits for `file` to exist.
fn until_exists(file: &str) -> String {
    format!("until [ -e {file} ]; do sleep 0.05; done")
}

#[test]
fn a_task_in_the_middle_of_a_long_line_may_wait_for_another() {
    let site = Site::new();
    let first = until_exists("written");
    let second = until_exists("begun");
    site.write("0", format!("head -c 500000 /dev/zero; touch begun; {first}"));
    site.write("1", format!("{second}; seq 100000; touch written"));
    let output = site.script("-l -O -n2", ". ./$STEPRUN_RANK").run().succeeds().stdout;
    assert_eq!(output.lines().filter(|line| line.starts_with("1: ")).count(), 100_000);
    assert_eq!(output.matches('\0').count(), 500_000);
}

#[test]
fn a_slow_reader_holds_the_tasks_back_and_loses_nothing() {
    let script = format!(
        "{CAP_MEMORY}; steprun -l -O -n2 sh -c 'yes $(seq -s, 300) | head -n 100000' | {{ sleep 1; wc -l; }}"
    );
    Site::new().shell(&script).run().prints(&["200000"]);
}

#[test]
fn a_closed_pipe_reaches_the_tasks_as_it_would_without_us() {
    let outcome =
        Site::new().shell("{ steprun -l -O -n2 yes; echo $? >&2; } | head -n 1 | cut -c2-").run();
    assert_eq!(outcome.prints(&[": y"]).stderr, "141\n");
}

#[test]
fn a_full_disk_ends_the_step_and_is_never_success() {
    let site = Site::new();
    for command in ["echo once", "yes", "sh -c 'echo once; sleep 1000'"] {
        site.shell(&format!("steprun -l {command} >/dev/full"))
            .run()
            .is_refused(&["standard output", "No space left"]);
    }
}

#[test]
fn a_thousand_tasks_run_under_the_usual_limit_and_still_see_it() {
    let outcome =
        Site::new().shell("ulimit -Sn 1024; echo | steprun -l -O -n1000 sh -c 'ulimit -Sn'").run();
    let expected: Vec<String> = (0..1000).map(|rank| format!("{rank}: 1024")).collect();
    outcome.prints(&expected.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
fn an_endless_line_from_a_process_left_behind_does_not_keep_the_step_going() {
    support::isolated(|| {
        let task = "{ head -c 500000 /dev/zero; touch begun; cat /dev/zero; } & until [ -e begun ]; do sleep 0.02; done";
        let step = format!("timeout 100 steprun -l --grace=1 sh -c '{task}' >/dev/null");
        Site::new().shell(&step).run().succeeds();
    });
}
