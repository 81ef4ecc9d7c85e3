//! Tests of how steprun reads its command line, and of the errors for wrong flags.

use support::{Run, Site};

#[test]
fn malformed_flags_are_refused_by_name() {
    let site = Site::new();
    let faults: &[(&str, &[&str])] = &[
        ("--frobnicate true", &["--frobnicate"]),
        ("-n many true", &["many"]),
        ("-t 5x true", &["--time", "MM:SS"]),
        ("-K2 true", &["--kill-on-bad-exit"]),
        ("--gres-inherit=some true", &["some", "require"]),
        ("--gpu=1 true", &["--gpus", "--gpu-bind"]),
        ("--gpu_bind=none true", &["write --gpu-bind"]),
        ("--pty -l true", &["--pty", "--label"]),
        ("--pty true", &["terminal"]),
        ("--json true", &["--dry-run"]),
        ("--status-fd=77 true", &["77", "not open"]),
        ("-n1", &["no command"]),
    ];
    for (words, phrases) in faults {
        let said = site.steprun(words).run().is_refused(phrases).stderr;
        assert!(!said.contains("Usage:") && !said.contains("'-- "), "{said}");
    }
    site.stepctl("").run().is_refused(&["requires a subcommand", "node, job"]);
}

#[test]
fn an_optional_value_that_became_the_command_is_pointed_out() {
    for flags in ["-I 30", "--immediate 30", "-K 1"] {
        Site::new().steprun(&format!("{flags} true")).run().says(&["cannot run", "as in -I30"]);
    }
}

#[test]
fn a_flag_of_sruns_that_we_lack_is_refused_with_what_to_do() {
    let site = Site::new();
    site.steprun("-p gpu true").run().is_refused(&["srun's -p", "leave it out"]);
    site.steprun("--partit=gpu true").run().is_refused(&["srun's --partition"]);
    site.steprun("--relative=1 true")
        .env("SLURM_JOB_ID", "1")
        .run()
        .is_refused(&["srun --ntasks-per-node=1 --relative ... steprun"]);
    site.steprun("--threads=2 true").run().is_refused(&["srun's --threads"]);
}

#[test]
fn sruns_spellings_are_accepted() {
    let site = Site::new();
    for flags in [
        "-K",
        "-K0",
        "-lK1",
        "-I",
        "-I60 -K1",
        "--lab",
        "--kill",
        "--cpu_bind=none",
        "-n5 -n1",
        "-vv -Q",
        "-Q --",
    ] {
        site.steprun(&format!("{flags} true")).run().succeeds();
    }
}

#[test]
fn huge_counts_are_refused_in_little_memory() {
    let site = Site::new().with_gpus(1);
    for (flags, cause) in [
        ("-n 4000000000", "--ntasks=4000000000"),
        ("-O -n 65537", "--ntasks=65537"),
        ("--gpu-bind=map_gpu:0*4000000000", "--gpu-bind=map_gpu:0*4000000000"),
    ] {
        site.shell(&format!("ulimit -v 65536; set -f; steprun {flags} true"))
            .run()
            .is_refused(&[cause, "65536"]);
    }
}

#[test]
fn users_text_cannot_drive_the_terminal() {
    let site = Site::new();
    for words in ["\u{1b}[2Jx", "--\u{1b}[2J true", "-D \u{1b}[2J true", "-o /proc/\u{1b}[2J true"]
    {
        let outcome = site.steprun(words).run().says(&["error", "[2J"]);
        assert!(!outcome.stderr.contains('\u{1b}'), "{outcome:?}");
    }
}

#[test]
fn verbose_prints_the_plan_and_help_succeeds() {
    let site = Site::new().with_gpus(1);
    site.steprun("-v echo ran")
        .run()
        .prints(&["ran"])
        .says(&["1 task on CPUs", "CUDA_VISIBLE_DEVICES=0"]);
    assert!(site.steprun("--help").run().succeeds().stdout.contains("--gpu-bind"));
}
