//! Runs real batch jobs in a guest. A job's script runs whatever commands the test sends it, so one
//! job serves many steps.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::sys::stat::Mode;

use crate::{Outcome, Run, Site, eventually, project};

/// The shell commands that drive one resource manager.
pub struct Manager {
    /// The command that submits the file `script`, and prints the job's id first. The word
    /// `OPTIONS` in it is replaced by the job's options.
    pub submit: &'static str,
    /// The command that prints something for as long as job `$1` has resources.
    pub show: &'static str,
    /// The command that cancels job `$1`.
    pub cancel: &'static str,
}

/// A running batch job. Dropping this value ends the job.
pub struct Job {
    pub id: String,
    manager: &'static Manager,
    site: Site,
    /// The FIFO through which the test sends shell commands for the job's batch script to run.
    commands: File,
    /// The number of shell commands that the test has sent to the job so far. Each command's output
    /// files are named by its number.
    started: Cell<usize>,
}

/// A shell command that the test has sent to a job's batch script, and that is running there.
pub struct Started<'a> {
    job: &'a Job,
    number: usize,
}

impl Manager {
    /// Submits a job, and waits until its script is running.
    pub fn job(&'static self, user: &str, options: &str) -> Job {
        let site = Site::new();
        let pipe = site.path("commands");
        nix::unistd::mkfifo(&pipe, Mode::empty()).unwrap();
        let built = crate::programs();
        let programs = project("tests/support/programs");
        let path = format!("{}:{}:/usr/bin", built.display(), programs.display());
        let server = programs.join("job-script");
        let here = site.path("");
        let script =
            site.write("script", format!("#!/bin/sh\nexec {server:?} {here:?} {path:?}\n"));
        for file in [&pipe, &script] {
            std::fs::set_permissions(file, PermissionsExt::from_mode(0o777)).unwrap();
        }
        let commands = File::options().read(true).write(true).open(pipe).unwrap();

        let mut submit = site.command("runuser");
        submit.args(["-u", user, "--", "sh", "-c", &self.submit.replace("OPTIONS", options)]);
        let said = submit.env_remove("STEPRUN_CONFIG").run().succeeds().stdout;
        let id = said.chars().take_while(char::is_ascii_digit).collect();
        let job = Job { id, manager: self, site, commands, started: Cell::new(0) };
        eventually("the job starts", || job.site.path("started").exists());
        job
    }
}

impl Job {
    /// Has the job's script start a one-line shell command in the background.
    pub fn start(&self, command: &str) -> Started<'_> {
        let number = self.started.replace(self.started.get() + 1);
        (&self.commands).write_all(format!("{number} {command}\n").as_bytes()).unwrap();
        Started { job: self, number }
    }

    pub fn run(&self, command: &str) -> Outcome {
        self.start(command).wait()
    }

    /// Cancels the job, and waits until the manager has taken the job's resources back.
    pub fn cancel(&self) {
        self.ask(self.manager.cancel).succeeds();
        self.wait_for_end();
    }

    fn wait_for_end(&self) {
        eventually("the job ends", || self.ask(self.manager.show).stdout.is_empty());
    }

    fn ask(&self, command: &str) -> Outcome {
        Command::new("sh").args(["-c", command, "sh", &self.id]).run()
    }
}

/// Ends the job even after a failure, because the next test expects an empty node.
impl Drop for Job {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.ask(self.manager.cancel);
        }
        self.commands.write_all(b"\n").unwrap();
        self.wait_for_end();
    }
}

impl Started<'_> {
    /// Waits until the command has printed `count` lines, and returns its lines sorted.
    pub fn lines(&self, count: usize) -> Vec<String> {
        eventually("the step prints", || self.has_printed(count) || self.has_ended());
        assert!(self.has_printed(count), "{:#?}", self.wait());
        let mut lines: Vec<_> = self.read("out").lines().map(str::to_owned).collect();
        lines.sort_unstable();
        lines
    }

    /// Waits until the command's standard error has `phrase`.
    pub fn wait_until_it_says(&self, phrase: &str) {
        eventually(phrase, || self.read("err").contains(phrase) || self.has_ended());
        assert!(self.read("err").contains(phrase), "{:#?}", self.wait());
    }

    pub fn wait(&self) -> Outcome {
        eventually("the command ends", || self.has_ended());
        let status = self.read("status").trim().parse().ok();
        Outcome { status, stdout: self.read("out"), stderr: self.read("err") }
    }

    fn has_printed(&self, lines: usize) -> bool {
        self.read("out").matches('\n').count() >= lines
    }

    fn has_ended(&self) -> bool {
        self.read("status").ends_with('\n')
    }

    fn read(&self, extension: &str) -> String {
        self.job.site.read(&format!("{}.{extension}", self.number))
    }
}

/// A task that prints its CPUs and GPUs, and stays until the job's script runs `touch leave`.
pub const PROBE_AND_STAY: &str = "sh -c 'probe; until [ -e leave ]; do sleep 0.5; done'";

/// Asserts that cancelling `job` ends tasks that ignore signals and have children that called
/// `setsid`. `launch` is the start of a command line that starts `tasks` tasks.
pub fn assert_that_cancelling_ends_every_task(job: &Job, launch: &str, tasks: usize) {
    let task = "trap \"\" TERM HUP INT; setsid sleep 7777 & echo ready; exec sleep 7777";
    job.start(&format!("{launch} sh -c '{task}'")).lines(tasks);

    eventually("each task has its child", || count_processes("^sleep 7777") == 2 * tasks);
    job.cancel();
    eventually("no task, launcher or keeper is left", || count_processes("sleep 7777") == 0);
}

fn count_processes(pattern: &str) -> usize {
    Command::new("pgrep").args(["-f", pattern]).run().stdout.lines().count()
}

/// Asserts that a step outside any job is refused a GPU while the manager's `daemon` is running.
/// The guest's own config lists the manager's GPUs.
pub fn assert_that_a_login_gets_no_gpu(daemon: &str) {
    let site = Site::new();
    let with_gpu = site.steprun("--gres=gpu:1 echo ran").env_remove("STEPRUN_CONFIG").run();
    with_gpu.is_refused(&[&format!("{daemon} gives this node's GPUs")]);
    site.steprun("--gres=none echo ran").env_remove("STEPRUN_CONFIG").run().prints(&["ran"]);
}
