//! Tests of the mistakes that a newcomer makes on a lab's machine, and of the message that each
//! mistake gets.

use std::fs::File;
use std::io::{Read, Write};

use nix::pty::openpty;
use nix::unistd::geteuid;
use support::running::Running;
use support::{Outcome, Run, Site, isolated};

#[test]
fn a_command_that_is_not_a_program_gets_a_remedy_that_fits() {
    let site = Site::new();
    for (words, remedy) in [
        ("train.py", "write: python train.py"),
        ("pyhton train.py", "check the spelling"),
        ("cd /tmp", "-D DIRECTORY"),
        ("source venv/bin/activate", "run it before steprun"),
        ("--param lr=0.1 0.01 echo {lr}", "--param lr=0.1,0.01"),
        ("--param seed=1 seed=2 echo {seed}", "--param seed=1,2,3"),
    ] {
        site.steprun(words).run().exits(127).says(&[remedy]);
    }
    site.write("train.py", "print(1)");
    site.steprun("./train.py").run().exits(126).says(&["chmod +x", "python"]);
}

#[test]
fn a_guessed_flag_or_subcommand_is_answered_with_the_real_one() {
    let site = Site::new().with_gpus(1).of_16g_each();
    for (mut command, remedy) in [
        (site.steprun("-g1 true"), "-G1"),
        (site.steprun("--gpu 1 true"), "-G1"),
        (site.steprun("--name=x true"), "-J NAME"),
        (site.steprun("--detach true"), "--async"),
        (site.steprun("--after=train true"), "--dependency=afterok:STEP"),
        (site.steprun("--dependency=Train true"), "--dependency=afterok:Train"),
        (site.steprun("--gpu-memory=12 true"), "write 12G"),
        (site.stepctl("status"), "`stepctl steps`"),
        (site.stepctl("kill 3"), "`stepctl cancel STEP`"),
        (site.stepctl("cancel --all"), "--user=$USER"),
        (site.stepctl("update 3 --time=2h"), "cannot be changed"),
    ] {
        command.run().is_refused(&[remedy]);
    }
    site.steprun("--gpu-memory=12000 true").run().succeeds();
}

#[test]
fn a_refusal_that_an_exported_variable_causes_names_the_variable() {
    let site = Site::new().with_gpus(4);
    for (visible, flags) in [("3", "-G2"), ("", "-G1"), ("3", "--gpu-list=2")] {
        let mut command = site.steprun(&format!("{flags} true"));
        command
            .env("CUDA_VISIBLE_DEVICES", visible)
            .run()
            .is_refused(&["unset CUDA_VISIBLE_DEVICES"]);
    }
    site.steprun("-G5 true").run().is_refused(&["it has GPUs 0-3", "ask for no more"]);
}

#[test]
fn a_sweep_that_is_probably_mistyped_runs_with_a_warning() {
    let site = Site::new();
    for (list, warning) in
        [("x=1..3", "as 1-10"), ("x=[1,2]", "brackets"), ("x=1, 2", "a space after a comma")]
    {
        site.steprun("--param").args([list, "echo", "{x}"]).run().succeeds().says(&[warning]);
    }
    site.steprun("--param lr=1,2 echo --lr").run().succeeds().says(&["{lr}", "STEPRUN_PARAM_LR"]);
    site.write("jobs.txt", "true\nCUDA_VISIBLE_DEVICES=0 true\n");
    site.steprun("--each-line=jobs.txt")
        .run()
        .succeeds()
        .says(&["line 2 sets CUDA_VISIBLE_DEVICES"]);

    for words in [r#"--param x="1..3" echo {x}"#, "--param x=1 printenv STEPRUN_PARAM_X"] {
        assert_eq!(site.steprun(words).run().succeeds().stderr, "");
    }
}

#[test]
fn a_gpu_flag_after_the_command_is_pointed_out() {
    let outcome = Site::new().steprun("echo train -G1").run().succeeds();
    outcome.says(&["-G1 comes after the command"]).prints(&["train -G1"]);
}

#[test]
fn a_shell_on_a_terminal_is_told_of_pty() {
    let terminal = openpty(None, None).unwrap();
    let mut keyboard = File::from(terminal.master);
    keyboard.write_all(b"exit\n").unwrap();
    let site = Site::new();
    site.steprun("sh").stdin(terminal.slave).run().succeeds().says(&["put --pty before sh"]);
    assert_eq!(site.steprun("sh").run().succeeds().stderr, "");
}

#[test]
fn wait_tells_a_person_but_not_a_script_that_a_step_failed() {
    isolated(|| {
        let site = Site::new();
        let home = site.path("");
        site.steprun("--async false").env("HOME", &home).run().says(&["`stepctl logs 0`"]);
        assert_eq!(site.stepctl("wait 0").env("HOME", &home).run().exits(1).stderr, "");

        let terminal = openpty(None, None).unwrap();
        site.stepctl("wait 0").env("HOME", &home).stderr(terminal.slave).status().unwrap();
        let mut shown = Vec::new();
        // Reading a terminal fails with EIO, and does not give end-of-file, once the other side closes.
        let _ = File::from(terminal.master).read_to_end(&mut shown);
        let shown = String::from_utf8(shown).unwrap();
        assert!(shown.contains("step 0 ended with status 1"), "{shown}");
    });
}

#[track_caller]
fn steps_of_user(site: &Site, user: u32) -> String {
    site.stepctl(&format!("steps --user={user}")).run().succeeds().stdout
}

#[test]
fn steps_can_list_one_users_steps() {
    isolated(|| {
        let site = Site::new();
        let _step = Running::start(&mut site.script("-J mine", "echo started; cat"));
        let uid = geteuid().as_raw();
        assert!(steps_of_user(&site, uid).contains("mine"));
        assert!(!steps_of_user(&site, uid + 1).contains("mine"));
    });
}

fn rerun(site: &Site, words: &str) -> Outcome {
    site.stepctl(&format!("rerun {words}")).env("HOME", site.path("")).run()
}

#[test]
fn rerun_takes_steprun_flags_with_no_dashes_before_them() {
    let site = Site::new();
    site.steprun("-J greet echo hello").run().succeeds();
    rerun(&site, "greet -l").succeeds().prints(&["0: hello"]);
    rerun(&site, "greet other").is_refused(&["other is not a flag", "one step at a time"]);
}
