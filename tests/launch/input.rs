//! Tests of how the tasks get standard input, and that input which they do not read is left for the
//! command after steprun.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use support::{Run, Site};

#[test]
fn every_task_gets_all_of_a_pipe_or_a_file() {
    let site = Site::new();
    let sum = site.shell("head -c 20000000 /dev/urandom >data; cksum <data").run().stdout;
    for script in [
        "cat data | steprun -O -n3 cksum",
        "steprun -O -n3 cksum <data",
        "steprun -O -n3 -i data cksum",
    ] {
        site.shell(script).run().prints(&[sum.trim(); 3]);
    }
}

#[test]
fn tasks_go_on_from_where_the_shell_has_read_to() {
    let site = Site::new();
    site.write("list", "first\nsecond\n");
    site.shell("{ read line; steprun -O -n2 cat; } <list").run().prints(&["second", "second"]);
}

#[test]
fn input_chooses_a_rank_nobody_or_a_file_for_each() {
    let site = Site::new();
    site.shell("echo hi | steprun -l -O -n3 -i 1 cat").run().prints(&["1: hi"]);
    site.shell("echo hi | { steprun -i none cat; echo then; cat; }").run().prints(&["then", "hi"]);
    site.shell("echo a >in0; echo b >in1; steprun -l -O -n2 -i in%t cat")
        .run()
        .prints(&["0: a", "1: b"]);
    site.shell("mkfifo fifo; echo hi >fifo & steprun -O -n2 -i fifo cat")
        .run()
        .prints(&["hi", "hi"]);
    site.steprun("-O -n3 -i in%t cat").run().is_refused(&["in2"]);
}

#[test]
fn tasks_that_do_not_read_hold_up_neither_the_others_nor_the_end() {
    let site = Site::new();
    site.shell("yes | steprun -O -n2 echo done").run().prints(&["done", "done"]);
    site.write("task", "if [ $STEPRUN_RANK = 0 ]; then wc -c; touch read; else until [ -e read ]; do sleep 0.05; done; fi");
    site.shell("head -c 1000000 /dev/zero | steprun -O -n2 sh task").run().prints(&["1000000"]);
}

#[test]
fn a_task_that_stalls_the_others_is_named() {
    let site = Site::new();
    site.write("task", "if [ $STEPRUN_RANK = 0 ]; then wc -c; else until grep -q reading log; do sleep 0.05; done; fi");
    site.shell("head -c 20000000 /dev/zero | steprun -O -n2 sh task 2>log")
        .run()
        .prints(&["20000000"]);
    assert!(
        site.read("log").contains("task 1 is not reading")
            && site.read("log").contains("--input=0")
    );
}

#[test]
fn an_allocation_on_standard_input_is_not_the_tasks_to_read() {
    let site = Site::new();
    site.write("job.json", "{}");
    site.shell("steprun --allocation - readlink /proc/self/fd/0 <job.json")
        .run()
        .prints(&["/dev/null"]);
}

#[test]
fn input_that_no_task_reads_is_left_for_the_next_command() {
    let site = Site::new().with_gpus(2);
    site.shell("seq 5 | while read f; do steprun -O -n2 --gres=gpu:2 sleep .1; echo $f; done")
        .run()
        .prints(&["1", "2", "3", "4", "5"]);
    // The tasks use the shell's `read` and `head -c`, because those take no more input than they
    // use.
    let reads_a_line = "[ $STEPRUN_RANK = 0 ] || { read f; echo task $f; }";
    site.shell(&format!("seq 3 | {{ steprun -O -n2 sh -c '{reads_a_line}'; cat; }}"))
        .run()
        .prints(&["task 1", "2", "3"]);
    site.shell("head -c 300000 /dev/zero | { steprun -O -n2 -o none head -c 200001; wc -c; }")
        .run()
        .prints(&["99999"]);

    let (mut writer, mut socket) = UnixStream::pair().unwrap();
    writer.write_all(b"1\n2\n").and_then(|()| writer.shutdown(Shutdown::Write)).unwrap();
    let input = OwnedFd::from(socket.try_clone().unwrap());
    site.script("-O -n2", reads_a_line).stdin(input).run().prints(&["task 1"]);
    let mut rest = String::new();
    socket.read_to_string(&mut rest).unwrap();
    assert_eq!(rest, "2\n");
}

#[test]
fn each_tasks_named_pipe_may_get_its_writer_later_and_in_any_order() {
    let script = "mkfifo in0 in2; echo b >in1
        { until [ -e up0 -a -e up2 ]; do sleep 0.02; done; sleep 0.2
          timeout 20 sh -c 'echo c >in2; echo a >in0'; } >/dev/null 2>&1 &
        steprun -l -O -n3 -i in%t sh -c 'touch up$STEPRUN_RANK; cat'";
    Site::new().shell(script).run().prints(&["0: a", "1: b", "2: c"]);
}
