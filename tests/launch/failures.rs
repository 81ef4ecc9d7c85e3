//! Tests that a failure at any stage of a launch starts no task, and leaves behind no process,
//! output file or reserved GPU.

use std::os::unix::process::CommandExt;
use std::process::Command;

use support::{NOBODY, Outcome, Run, Site, isolated, other_processes};

/// The flags of a step that holds a GPU and has an output file for each task.
const STEP: &str = "-O -n3 --gres=gpu:1 -l -o out.%t";
/// The same for one task, which shares its parent's memory until it calls `exec`.
const ONE_TASK: &str = "--gres=gpu:1 -l -o out.%t";

fn site() -> Site {
    let site = Site::new().with_gpus(1);
    site.write("out.0", "from before");
    site
}

/// Runs a launch that must fail. Asserts that no task ran, no output file was made or changed, no
/// process is left and the GPU is free.
#[track_caller]
fn leaves_nothing(site: &Site, command: &mut Command) -> Outcome {
    let outcome = command.run();
    assert!(!site.path("ran").exists() && !site.path("out.1").exists(), "{outcome:?}");
    assert_eq!(site.read("out.0"), "from before");
    assert_eq!(other_processes(), [] as [String; 0]);
    site.steprun("-I --gres=gpu:1 true").run().succeeds();
    outcome
}

#[test]
fn when_the_last_output_file_cannot_be_opened() {
    isolated(|| {
        let site = site();
        std::fs::create_dir(site.path("out.2")).unwrap();
        leaves_nothing(&site, &mut site.steprun(&format!("{STEP} touch ran")))
            .is_refused(&["out.2", "directory"]);
    });
}

#[test]
fn when_the_command_is_missing_or_not_executable() {
    isolated(|| {
        let site = site();
        site.write("plain", "");
        let run = |command| leaves_nothing(&site, &mut site.steprun(&format!("{STEP} {command}")));
        run("no-such-program").exits(127).says(&["no-such-program", "PATH"]);
        run("./gone").exits(127).says(&["no such file"]);
        run("./plain").exits(126).says(&["executable"]);
        run("/tmp").exits(126).says(&["directory"]);
    });
}

#[test]
fn when_exec_fails_for_one_task_the_others_are_ended() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        site.shell("printf '#!/bin/sh\\r\\n' >dos; echo words >text; chmod +x dos text")
            .run()
            .succeeds();
        for (program, cause) in [("dos", "line endings"), ("text", "#!/bin/sh")] {
            site.write("programs", format!("0 sleep 1000\n1 ./{program}"));
            site.steprun("-I -O -n2 --gres=gpu:1 --multi-prog programs")
                .run()
                .exits(126)
                .says(&[program, cause]);
            assert_eq!(other_processes(), [] as [String; 0]);
        }
    });
}

#[test]
fn when_exec_fails_for_the_only_task() {
    let site = Site::new();
    site.shell("echo words >text; chmod +x text").run().succeeds();
    site.steprun("./text").run().exits(126).says(&["text", "#!/bin/sh"]);
}

/// Runs a step that prints `ran`, with a library built from the C `source` in `LD_PRELOAD`.
fn step_with_preloaded(source: &str) -> Outcome {
    let site = Site::new();
    site.write("library.c", source);
    site.shell("cc -shared -fPIC -o library.so library.c").run().succeeds();
    site.steprun("echo ran").env("LD_PRELOAD", site.path("library.so")).run()
}

#[test]
fn a_task_is_forked_if_it_cannot_share_its_parents_memory() {
    let refusing_clone = r#"
        #include <errno.h>
        #include <stdlib.h>
        #include <unistd.h>
        __attribute__((constructor)) static void hide(void) { unsetenv("LD_PRELOAD"); }
        int clone() { errno = write(1, "refused\n", 8) < 0 ? EIO : EINVAL; return -1; }"#;
    step_with_preloaded(refusing_clone).prints(&["refused", "ran"]);
}

#[test]
fn a_preloaded_wrapper_of_execve_runs_in_memory_of_its_own() {
    let wrapper = r#"
        #include <sys/syscall.h>
        #include <unistd.h>
        static volatile int has_called_execve;
        int execve(const char *path, char *const *words, char *const *environment) {
            has_called_execve = write(1, "wrapped\n", 8);
            return syscall(SYS_execve, path, words, environment);
        }
        int wait4(int pid, int *status, int flags, void *usage) {
            if (has_called_execve && write(1, "shared\n", 7) < 0) _exit(1);
            return syscall(SYS_wait4, pid, status, flags, usage);
        }"#;
    step_with_preloaded(wrapper).prints(&["wrapped", "ran"]);
}

#[test]
fn when_the_hard_limit_on_open_files_is_too_low() {
    isolated(|| {
        let site = site();
        let mut step =
            site.shell("ulimit -n 256; exec steprun -O -n1000 --gres=gpu:1 -l touch ran");
        leaves_nothing(&site, &mut step).is_refused(&["1000 tasks", "256", "ulimit -Hn"]);
    });
}

#[test]
fn a_flag_for_slurms_jobs_is_sent_to_sbatch_only_where_there_is_one() {
    let site = Site::new();
    let refused = |flag: &str| {
        site.steprun(&format!("{flag} x true")).env("PATH", site.path("")).run().is_refused(&[flag])
    };
    for flag in ["--partition", "--relative", "--bcast"] {
        let said = refused(flag).says(&["leave it out"]).stderr;
        assert!(!["sbatch", "srun -", "sbcast"].iter().any(|word| said.contains(word)), "{said}");
    }
    site.shell("install /dev/null sbatch").run().succeeds();
    refused("--partition").says(&["give it to sbatch"]);
}

#[test]
#[ignore = "needs root"]
fn when_a_fork_fails() {
    isolated(|| {
        // Use a uid that nothing else has, since `RLIMIT_NPROC` counts all of a user's processes.
        let uid = NOBODY - 4321;
        // With each higher limit on processes, a later fork fails: that of the tasks' supervisor,
        // of each of the three tasks, and of the output relay.
        for limit in 1..=5 {
            let site = site();
            std::os::unix::fs::chown(site.path("out.0"), Some(uid), None).unwrap();
            site.shell("mkdir -m 1777 state").run().succeeds();
            let mut step = site.command("prlimit");
            step.arg(format!("--nproc={limit}")).arg(site.install_programs().join("steprun"));
            step.args(STEP.split(' '))
                .args(["/bin/touch", "ran"])
                .uid(uid)
                .gid(uid)
                .env("PATH", "/usr/bin");
            leaves_nothing(&site, &mut step).is_refused(&["cannot make"]);
        }
    });
}

#[test]
#[ignore = "needs root and strace"]
fn when_the_affinity_cannot_be_set() {
    isolated(|| {
        let site = site();
        let fail = "strace -f -o /dev/null -e inject=sched_setaffinity:error=EINVAL";
        for flags in [STEP, ONE_TASK] {
            let mut step = site.shell(&format!("exec {fail} steprun {flags} touch ran"));
            leaves_nothing(&site, &mut step).is_refused(&["pinned", "Invalid argument"]);
        }
    });
}

#[test]
fn a_program_can_tell_refusals_apart_by_their_kind() {
    let site = site();
    site.write("wrong.toml", "gres = 1");
    site.write("locked.toml", "locked = ['gres.inherit']");
    site.write("job.json", "{");
    for (flags, kind) in [
        ("--mem=1M --mem-per-cpu=1M", "bad_flag"),
        ("--config=wrong.toml", "bad_config"),
        ("--config=locked.toml --gres-inherit=none", "locked"),
        ("--topology=job.json", "bad_node"),
        ("--allocation=job.json", "bad_job"),
        ("--gres-inherit=require", "gpus_unstated"),
        ("--gpu-bind=map_gpu:1", "bad_gpu_binding"),
        ("--cpu-bind=map_cpu:8000", "bad_cpu_binding"),
        ("--gres=gpu:2", "no_fit"),
        ("-o job.json/out", "cannot_start"),
    ] {
        site.shell(&format!("steprun --status-fd=3 {flags} true 3>status")).run().exits(125);
        assert!(site.read("status").contains(&format!(r#""kind":"{kind}""#)), "{flags}");
    }
}

#[test]
fn a_closed_standard_stream_becomes_dev_null_and_not_one_of_stepruns_files() {
    let site = Site::new();
    let task = "streams=$(readlink /proc/$$/fd/0 /proc/$$/fd/1 /proc/$$/fd/2); echo $streams >seen";
    site.write("task", task);
    site.shell("steprun sh task <&- >&- 2>&-").run().succeeds();
    assert_eq!(site.read("seen"), "/dev/null /dev/null /dev/null\n");
}

#[test]
fn a_message_to_a_closed_pipe_does_not_kill_steprun() {
    let site = Site::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let status = site.steprun("--no-such-flag").stderr(writer).status().unwrap();
    assert_eq!(status.code(), Some(125));
}
