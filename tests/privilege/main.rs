//! Tests in which a resource manager runs steprun as root for an unprivileged user, who tries to
//! get more than the manager has given.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::{Value, json};
use support::{NOBODY, Outcome, Run, Site, eventually, isolated, other_processes, project};

/// The uid and gid of the user for whom the tests start steps as root. They differ from those of
/// `nobody`, the user as whom a steprun run by root parses its input, so the tests notice if
/// steprun becomes the wrong user.
const USER: u32 = 4711;
const SECRET: &str = "only root may read this";

/// Returns a test fixture with two stand-in GPUs. Only root may read its file `secret`, run its
/// program `tool`, or enter its directory `vault`.
fn site() -> Site {
    let site = Site::confined().with_device_files(2);
    let script = format!(
        "umask 077; echo '0 echo {SECRET}' >secret; mkdir -p vault/open; chmod 777 vault/open"
    );
    site.shell(&script).run().succeeds();
    site.shell(&format!("printf '#!/bin/sh\\necho print {SECRET}' >tool; chmod 700 tool"))
        .run()
        .succeeds();
    site
}

/// Writes `job.json`, the allocation of a job that has GPU 0, and returns the steprun command that
/// a resource manager would run on that file. The keys of `user` are added to the allocation's
/// `user`, or replace its defaults.
fn call(site: &Site, flags: &str, user: Value) -> Command {
    let mut all =
        json!({"uid": USER, "gid": USER, "cwd": site.path(""), "env": {"PATH": "/usr/bin:/bin"}});
    all.as_object_mut().unwrap().extend(user.as_object().unwrap().clone());
    site.write("job.json", json!({"job": "7", "gpus": [0], "user": all}).to_string());
    site.shell(&format!("exec steprun --allocation - {flags} <job.json"))
}

/// Runs steprun as root for a user, as a resource manager would. The user's own flags and command
/// are the words of `args`.
fn as_user(site: &Site, args: &str) -> Outcome {
    call(site, "", json!({"args": args.split(' ').collect::<Vec<_>>()})).run()
}

/// Runs steprun as root with `flags`, as a resource manager would. The user's command is the shell
/// script `script`.
fn script(site: &Site, flags: &str, script: &str) -> Outcome {
    call(site, flags, json!({"args": ["sh", "-c", script]})).run()
}

/// Returns the events that steprun has written to `--status-fd`, which the tests redirect to the
/// file `status`.
fn events(site: &Site) -> Vec<Value> {
    site.read("status").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Asserts that no process of the step has outlived steprun. Root's process that removes the cgroups
/// answers steprun just before it exits, so that process alone is given time to go.
#[track_caller]
fn assert_no_process_is_left() {
    let left = other_processes();
    assert!(left.is_empty() || left == ["steprun"], "{left:?}");
    eventually("root's last process has exited", || other_processes().is_empty());
}

#[test]
#[ignore = "needs root"]
fn the_task_has_the_users_identity_and_no_capability() {
    let site = site();
    let probe = "grep -E '^(Uid|Gid|Groups|CapInh|CapPrm|CapEff|CapAmb)' /proc/self/status | xargs";
    // The gid differs from the uid, so that mixing the two up is noticed.
    let user = json!({"uid": 4711, "gid": 4712, "groups": [100, 200], "args": ["sh", "-c", probe]});
    call(&site, "", user);
    // `setpriv` stands in for a resource manager that has arranged for its capabilities to survive
    // a change of uid.
    let manager =
        "setpriv --groups 0 --inh-caps +chown --ambient-caps +chown --securebits +no_setuid_fixup";
    let none = "0000000000000000";
    site.shell(&format!("{manager} steprun --allocation job.json")).run().prints(&[&format!(
        "Uid: 4711 4711 4711 4711 Gid: 4712 4712 4712 4712 Groups: 100 200 CapInh: {none} CapPrm: {none} CapEff: {none} CapAmb: {none}"
    )]);
    call(&site, "", json!({"uid": 4711, "gid": 4712, "args": ["id", "-G"]}))
        .run()
        .prints(&["4712"]);
}

#[test]
#[ignore = "needs root"]
fn root_and_its_group_are_refused_as_the_user() {
    let site = site();
    for (user, cause) in [
        (json!({"uid": 0}), "user.uid: 0 is root"),
        (json!({"uid": -1}), "user.uid: -1 is not an id"),
        (json!({"uid": u32::MAX}), "user.uid: 4294967295 is not an id"),
        (json!({"gid": 0}), "user.gid: 0 is root"),
        (json!({"groups": [0]}), "user.groups: 0 is root"),
    ] {
        call(&site, "echo ran", user).run().is_refused(&[cause]);
    }
}

#[test]
#[ignore = "needs root"]
fn the_environment_directory_and_limits_are_the_users_and_not_the_managers() {
    let site = site();
    let user = json!({"cwd": "/usr", "umask": "027", "limits": {"nofile": [100, 200]}, "env": {"MINE": "yes"},
        "args": ["sh", "-c", "echo $MINE/$MANAGERS $(pwd) $(umask) $(ulimit -Sn) $(ulimit -Hn) $(ls /proc/self/fd)"]});
    call(&site, "7<secret --status-fd=8 8>status", user)
        .env("MANAGERS", "token")
        .run()
        .prints(&["yes/ /usr 0027 100 200 0 1 2 3"]);
}

#[test]
#[ignore = "needs root"]
fn no_flag_reads_a_file_that_only_root_may() {
    let site = site();
    let attempts = [
        ("-i secret cat", "denied"),
        ("-D vault/open pwd", "denied"),
        ("--multi-prog secret", "denied"),
        ("--task-prolog ./tool true", "denied"),
        ("--task-epilog ./tool true", "denied"),
        ("./tool", "denied"),
        ("-i /proc/self/environ cat", "denied"),
        ("--config secret true", "manager's"),
        ("--topo=secret true", "manager's"),
        ("--topology secret", "manager's"),
        ("--allocation secret true", "manager's"),
    ];
    for (args, cause) in attempts {
        let outcome = as_user(&site, args).says(&[cause]);
        assert!(
            outcome.status > Some(124) && !format!("{outcome:?}").contains(SECRET),
            "{outcome:?}"
        );
    }
    call(&site, "pwd", json!({"cwd": site.path("vault/open")})).run().is_refused(&["denied"]);
}

#[test]
#[ignore = "needs root"]
fn no_flag_writes_a_file_that_only_root_may() {
    let site = site();
    script(&site, "", "ln -s secret link").succeeds();
    let before = site.read("secret");
    for args in ["-o secret", "-e link", "-l -o secret", "-o vault/open/new"] {
        as_user(&site, &format!("{args} echo overwritten")).is_refused(&["denied"]);
    }
    for descriptor in 3..24 {
        let args =
            json!({"args": ["-o", format!("/proc/self/fd/{descriptor}"), "echo", "overwritten"]});
        call(&site, "7>>secret --status-fd=8 8>status", args)
            .run()
            .is_refused(&["no such descriptor"]);
        assert!(!site.read("status").contains("overwritten"));
    }
    assert_eq!(site.read("secret"), before);
    as_user(&site, "-o mine true").succeeds();
    assert_eq!(site.path("mine").metadata().unwrap().uid(), USER);
}

#[test]
#[ignore = "needs root"]
fn the_users_environment_steers_nothing_that_root_does() {
    let site = site();
    site.write(
        "mine.toml",
        format!("state_dir = {:?}\nconfine.devices = 'none'", site.path("vault/state")),
    );
    let env = json!({"STEPRUN_CONFIG": site.path("mine.toml"), "TMPDIR": site.path("vault/open"),
        "CUDA_VISIBLE_DEVICES": "0,1", "SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0,1", "STEPRUN_GPUS": "0,1"});
    call(&site, "", json!({"env": env, "args": ["sh", "-c", "echo $STEPRUN_GPUS; : <gpu1"]}))
        .run()
        .says(&["not permitted"]);
    site.shell("find vault -mindepth 1").run().prints(&["vault/open"]);
}

#[test]
#[ignore = "needs root"]
fn the_user_cannot_loosen_the_confinement_or_the_managers_flags() {
    let site = site();
    as_user(&site, "--confine-devices=none true").is_refused(&["--confine-devices", "manager's"]);
    as_user(&site, "--status-fd=1 true").is_refused(&["manager's"]);
    for unopened in ["--status-fd=3", "--status-fd=5"] {
        call(&site, unopened, json!({"args": ["true"]})).run().is_refused(&["is not open"]);
    }
    as_user(&site, "--per-rank true").is_refused(&["--per-rank"]);
    as_user(&site, "--gres=gpu:2 true").is_refused(&["2 GPUs", "the job has 1"]);
    as_user(&site, "-i gpu1 true").is_refused(&["not permitted"]);
    call(&site, "-t 5", json!({"args": ["-t", "0", "true"]}))
        .run()
        .is_refused(&["--time", "manager's"]);
    call(&site, "-- echo ran", json!({"args": ["id"]})).run().is_refused(&["the command"]);
    call(&site, "-l -- echo ran", json!({"args": ["-O", "-n2"]}))
        .run()
        .prints(&["0: ran", "1: ran"]);
}

#[test]
#[ignore = "needs root"]
fn the_user_cannot_take_a_held_gpu_or_outlive_the_managers_time_limit() {
    let site = site();
    call(&site, "--gres=gpu:1", json!({"args": ["--overlap", "echo", "ran"]}))
        .run()
        .is_refused(&["--overlap could loosen the manager's --gres"]);
    call(&site, "--time=0:01", json!({"args": ["--grace=4000000000", "echo", "ran"]}))
        .run()
        .is_refused(&["--grace could loosen the manager's --time"]);
}

/// Plans a step with the resource manager's flags on the command line and the user's flags in the
/// allocation file.
fn plan_with_flags(site: &Site, managers: &str, users: &str) -> Outcome {
    let flags = format!("--topology {} {managers}", project("examples/lab.json").display());
    let args: Vec<&str> = users.split(' ').collect();
    site.write("job.json", json!({"user": {"uid": USER, "gid": USER, "args": args}}).to_string());
    site.steprun(&format!("--allocation job.json {flags}")).run()
}

#[test]
#[ignore = "needs root"]
fn no_flag_gets_the_user_more_than_the_managers_line_gives() {
    let site = site();
    for (managers, users, loosened) in [
        ("--gres=gpu:1", "-G4", "--gres"),
        ("--gres=none", "--tres-per-task=gres/gpu=1", "--gres"),
        ("--gpus-per-task=1", "-n4", "--gpus-per-task"),
        ("-c2", "-n4", "--cpus-per-task"),
        ("-c2", "--gres=gpu:4", "--cpus-per-task"),
        ("-c2", "--mpi=Torch", "--cpus-per-task"),
        ("-n1 -c2", "--cpu-bind=sockets", "--cpus-per-task"),
        ("-n1 -c2", "--hint=nomultithread", "--cpus-per-task"),
        ("-n1", "--ntasks-per-node=4", "--ntasks"),
        ("--cpus-per-gpu=1", "-G4", "--cpus-per-gpu"),
        ("--mem=1G", "--mem-per-cpu=9G", "--mem"),
        ("--mem-per-cpu=1G", "-c8", "--mem-per-cpu"),
        ("--mem=1G", "--overl", "--mem"),
        ("--exact", "--overlap", "--exact"),
        ("-n2 --gpus-per-task=1", "--gpu-bind=none", "--gpus-per-task"),
        ("--gpu-bind=closest", "--tres-bind=gres/gpu:none", "--gpu-bind"),
        ("--gpu-bind=map_gpu:7", "--bad-binding=warn", "--gpu-bind"),
        ("--confine-devices=task", "--gpu-visible=step", "--confine-devices"),
        ("-K", "--grace=31", "--kill-on-bad-exit"),
        ("--mpi=torch", "-K0", "--mpi=torch"),
        ("-v", "-Q", "--verbose"),
    ] {
        plan_with_flags(&site, managers, users)
            .is_refused(&[&format!("could loosen the manager's {loosened}\n")]);
    }
    for (managers, users) in [
        ("--gres=gpu:2 --mem=1G -t5", "-n2 -c2 --gpu-bind=closest --grace=5 -K -l --mpi=pmi2"),
        ("-n2 -c2", "--gpus-per-task=1 --mem=1G"),
        ("-t5", "--overlap --gres=gpu:1"),
        ("--gres=gpu:1", "--grace=600"),
    ] {
        plan_with_flags(&site, managers, users).succeeds();
    }
}

#[test]
#[ignore = "needs root"]
fn the_managers_inheritance_variable_outranks_the_users_variable_and_flag() {
    let site = site();
    let show = ["printenv", "CUDA_VISIBLE_DEVICES"];
    call(&site, "", json!({"env": {"STEPRUN_GRES_INHERIT": "all"}, "args": show}))
        .env("STEPRUN_GRES_INHERIT", "none")
        .run()
        .prints(&[""]);
    call(&site, "", json!({"args": ["--gres-inherit=all", "true"]}))
        .env("STEPRUN_GRES_INHERIT", "none")
        .run()
        .is_refused(&["--gres-inherit is the manager's to set"]);
}

#[test]
#[ignore = "needs root"]
fn the_user_may_set_the_inheritance_mode_unless_it_is_locked() {
    let user = json!({"env": {"STEPRUN_GRES_INHERIT": "none"}, "args": ["printenv", "CUDA_VISIBLE_DEVICES"]});
    call(&site(), "", user.clone()).run().prints(&[""]);
    call(&site().set("locked", "['gres']"), "", user).run().is_refused(&["locks"]);
}

#[test]
#[ignore = "needs root"]
fn root_trusts_no_config_that_another_could_have_changed() {
    let tampering = [
        "cp config.toml used; chown nobody used",
        "cp config.toml used; chmod 666 used",
        "ln -s config.toml used; chown -h nobody used",
        "mkdir theirs; cp config.toml theirs; chown nobody theirs; ln -s theirs/config.toml used",
        // These two cases reach the config through a chain of symbolic links. The chain's middle
        // link is the only part that a user other than root can replace.
        "ln -s config.toml middle; chown -h nobody middle; ln -s middle used",
        "mkdir theirs; ln -s ../config.toml theirs/middle; chown nobody theirs; ln -s theirs/middle used",
    ];
    for change in tampering {
        let site = site();
        site.shell(change).run().succeeds();
        call(&site, "--config used echo ran", json!({})).run().is_refused(&["does not trust"]);
    }
}

#[test]
#[ignore = "needs root"]
fn root_follows_its_own_links_to_a_config_but_not_for_ever() {
    let site = site();
    let links = "mkdir etc; ln -s $PWD/config.toml etc/last; ln -s etc linked; ln -s . here
        ln -s here/linked/../etc/last used; ln -s loop loop";
    site.shell(links).run().succeeds();
    call(&site, "--config used echo ran", json!({})).run().prints(&["ran"]);
    call(&site, "--config loop echo ran", json!({})).run().is_refused(&["too many symbolic links"]);
}

#[test]
#[ignore = "needs root"]
fn root_parses_no_allocation_itself_when_it_cannot_make_the_parser() {
    let site = site();
    site.write("job.json", "malformed");
    // One free descriptor is enough to read the allocation file, but not for the pipe from the
    // unprivileged process that would parse it.
    let outcome = site
        .shell("exec prlimit --nofile=4 steprun --allocation job.json echo ran")
        .run()
        .is_refused(&["root cannot make the unprivileged process"]);
    assert!(!outcome.stderr.contains("bad allocation"), "{outcome:?}");
    site.steprun("--allocation vault/absent true").run().is_refused(&["No such file"]);
}

#[test]
#[ignore = "needs root"]
fn a_root_that_cannot_change_its_uid_runs_its_own_steps_and_no_users() {
    let site = site().set("confine.cpus", "false").set("confine.devices", "'none'");
    let steprun = "setpriv --bounding-set -setuid steprun --allocation job.json echo ran";
    site.write("job.json", json!({"job": "7"}).to_string());
    site.shell(steprun).run().prints(&["ran"]);
    call(&site, "", json!({}));
    site.shell(steprun).run().is_refused(&["root cannot make the unprivileged process"]);
}

#[test]
#[ignore = "needs root"]
fn the_task_cannot_reach_into_the_keeper_and_killing_it_ends_the_step() {
    isolated(|| {
        let site = site();
        script(&site, "", "cat /proc/$PPID/environ || ls /proc/$PPID/fd/")
            .exits(2)
            .says(&["denied"]);
        script(&site, "--status-fd=3 3>status", "setsid sleep 1000 & kill -KILL $PPID; wait")
            .is_refused(&["keeper"]);
        assert_no_process_is_left();
        assert_eq!(events(&site).last().unwrap()["status"], 125);
    });
}

#[test]
#[ignore = "needs root"]
fn stopping_the_keeper_does_not_put_off_the_managers_time_limit() {
    isolated(|| {
        let site = site();
        let task = ["sh", "-c", "kill -STOP $PPID; exec sleep 1000"];
        call(&site, "", json!({"args": task}));
        let manager = "timeout -s KILL 60 steprun --allocation job.json --time=0:01 --grace=0";
        site.shell(&format!("{manager} >log 2>&1")).run().exits(124);
        assert!(site.read("log").contains("out of time"));
        assert_no_process_is_left();
    });
}

/// A shell command that sets `$launcher` to the id of the task's grandparent, the `steprun` process.
const FIND_LAUNCHER: &str = "read _ _ _ launcher _ </proc/$PPID/stat";

#[test]
#[ignore = "needs root"]
fn stopping_the_launcher_too_does_not_put_off_the_time_limit() {
    isolated(|| {
        let site = site();
        let task = format!("{FIND_LAUNCHER}; kill -STOP $PPID $launcher; exec sleep 1000");
        call(&site, "", json!({"args": ["sh", "-c", task]}));
        let manager = "timeout -s KILL 60 steprun --allocation job.json --time=0:01 --grace=0";
        site.shell(&format!("{manager} --status-fd=3 3>status >log 2>&1")).run().exits(124);
        assert!(site.read("log").contains("out of time"));
        assert_eq!(events(&site).last().unwrap()["status"], 124);
        eventually("nothing is left", || other_processes().is_empty());
    });
}

#[test]
#[ignore = "needs root"]
fn killing_the_launcher_and_the_keeper_ends_an_unconfined_step_too() {
    isolated(|| {
        let site = site().set("confine.cpus", "false").set("confine.devices", "'none'");
        let task = "setsid sleep 1000 & kill -STOP $PPID; kill -KILL $launcher $PPID; wait";
        script(&site, "", &format!("{FIND_LAUNCHER}; {task}")).is_refused(&["launcher was killed"]);
        eventually("nothing is left", || other_processes().is_empty());
    });
}

#[test]
#[ignore = "needs root"]
fn planning_is_not_done_as_root_and_roots_own_files_still_count() {
    let site = site();
    let state = site.path("made/by/root");
    let site = site.set("state_dir", &format!("{state:?}")).set("gres.inherit", "'none'");
    let task =
        format!("{FIND_LAUNCHER}; grep ^Uid /proc/$launcher/status | xargs; echo /$STEPRUN_GPUS/");
    call(&site, "", json!({"args": ["sh", "-c", task]}));
    site.shell("mkdir made; chmod 600 config.toml job.json; steprun --allocation job.json")
        .run()
        .prints(&["Uid: 4711 4711 4711 4711", "//"]);
    assert!(state.join(format!("user-{USER}")).exists());
}

#[test]
#[ignore = "needs root"]
fn the_managers_signal_reaches_the_tasks() {
    let site = site();
    let task = "trap 'exit 7' TERM; touch ready; while sleep 0.1; do :; done; exit 7";
    let mut step = call(&site, "", json!({"args": ["sh", "-c", task]})).spawn().unwrap();
    eventually("the task starts", || site.path("ready").exists());
    site.shell(&format!("kill {}", step.id())).run().succeeds();
    assert_eq!(step.wait().unwrap().code(), Some(7));
}

fn task_event(rank: u32, status: i32, signal: Value) -> Value {
    json!({"version": 1, "event": "task", "rank": rank, "status": status, "signal": signal,
           "ended_by_steprun": false, "out_of_memory": false})
}

#[test]
#[ignore = "needs root"]
fn the_status_stream_has_the_plan_each_tasks_end_and_any_error() {
    isolated(|| {
        let site = site();
        script(&site, "-Q -O -n2 --status-fd=3 3>status", "[ $STEPRUN_RANK = 0 ] || kill -TERM $$")
            .exits(143);
        let seen = events(&site);
        assert_eq!(seen[0]["plan"]["tasks"][1]["gpus"], json!([0]));
        assert_eq!(
            seen[1..],
            [
                task_event(0, 0, Value::Null),
                task_event(1, 143, 15.into()),
                json!({"version": 1, "event": "end", "status": 143})
            ]
        );

        call(&site, "--status-fd=3 3>status", json!({"args": ["gone"]})).run().exits(127);
        let kinds: Vec<Value> = events(&site).iter().map(|event| event["event"].clone()).collect();
        assert_eq!(kinds, ["plan", "error", "end"]);
    });
}

#[test]
#[ignore = "needs root"]
fn steprun_refuses_to_run_setuid_or_to_name_a_user_without_root() {
    let site = site();
    let program = site.install_programs().join("steprun");
    call(&site, "", json!({}));
    site.command(&program)
        .args(["--allocation", "job.json", "true"])
        .uid(NOBODY - 1)
        .run()
        .is_refused(&["only root"]);
    // A real uid that differs from the effective uid is how a setuid program starts. Unlike a setuid
    // file, this works on a file system that is mounted with `nosuid`.
    site.command("setpriv")
        .args(["--ruid", "65534"])
        .arg(&program)
        .arg("true")
        .run()
        .is_refused(&["setuid"]);
}

#[test]
#[ignore = "needs root and jq"]
fn the_example_hook_runs_a_users_step() {
    let site = site();
    let mut hook = site.command(project("examples/manager-hook"));
    hook.args([
        "4711",
        "nobody",
        "1",
        "/tmp",
        "-l",
        "sh",
        "-c",
        "echo $(id -un) $STEPRUN_JOB_ID $STEPRUN_GPUS '$(id)'; exit 3",
    ]);
    let outcome = hook.run().exits(3).says(&["job 4711: task 0 ended with status 3"]);
    assert_eq!(outcome.stdout, "0: nobody 4711 1 $(id)\n");
}

#[test]
#[ignore = "needs root"]
fn the_managers_descriptors_lead_nowhere() {
    let site = site();
    let mut step = call(&site, "9<vault/open", json!({"args": ["-D", "/proc/self/fd/9", "pwd"]}));
    step.run().is_refused(&["cannot work in"]);
}

#[test]
#[ignore = "needs root"]
fn the_task_has_neither_the_managers_signal_state_nor_its_shelter_from_oom() {
    let site = site();
    let probe = [
        "grep",
        "-hE",
        "^Sig(Blk|Ign)|^-?[0-9]+$",
        "/proc/self/status",
        "/proc/self/oom_score_adj",
    ];
    call(&site, "", json!({"args": probe}));
    // Inside a container even root may be unable to lower its OOM score, so the write to
    // `oom_score_adj` is allowed to fail.
    let manager =
        "echo -500 >/proc/$$/oom_score_adj; exec env --ignore-signal=HUP --block-signal=TERM";
    let outcome = site.shell(&format!("{manager} steprun --allocation job.json")).run().succeeds();
    let seen: Vec<&str> =
        outcome.stdout.lines().map(|line| line.rsplit('\t').next().unwrap()).collect();
    // Only signals 1 to 28 are compared, since the C library reserves two higher ones for itself.
    assert!(seen[..2].iter().all(|mask| mask.ends_with("0000000")), "{outcome:?}");
    assert!(!seen[2].starts_with('-'), "{outcome:?}");
}
