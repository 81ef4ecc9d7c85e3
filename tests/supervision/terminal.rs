//! Tests of Ctrl-C, Ctrl-Z and `--pty`, which are typed at an interactive shell on a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::pty::openpty;
use support::{Run, Site, eventually, isolated, processes};

use crate::{until_stopped, until_there_are};

const PROMPT: &str = "ready> ";

/// An interactive `bash` on a pseudo-terminal, which the test types at and reads from.
struct Session {
    site: Site,
    /// The master side of the pseudo-terminal.
    keyboard: File,
    /// The slave side of the pseudo-terminal, which the shell uses.
    line: File,
    /// The terminal's output that the method `sees` has not matched yet.
    screen: String,
    shell: Child,
}

impl Session {
    fn open() -> Self {
        let site = Site::new().with_gpus(1);
        let pty = openpty(None, None).unwrap();
        let keyboard = File::from(pty.master);
        let line = File::from(pty.slave);
        let mut shell = site.command("setsid");
        shell.args(["--ctty", "bash", "--norc", "--noediting", "-i"]).env("PS1", PROMPT);
        let shell = shell
            .stdin(line.try_clone().unwrap())
            .stdout(line.try_clone().unwrap())
            .stderr(line.try_clone().unwrap())
            .spawn()
            .unwrap();
        fcntl(&keyboard, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        let mut session = Self { site, keyboard, line, screen: String::new(), shell };
        session.sees(PROMPT);
        session
    }

    fn types(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits until `text` appears on the terminal, and discards the output up to the end of that
    /// text.
    #[track_caller]
    fn sees(&mut self, text: &str) -> &mut Self {
        eventually(&format!("the screen shows {text:?}"), || {
            let mut new = Vec::new();
            let _ = self.keyboard.read_to_end(&mut new);
            print!("{}", String::from_utf8_lossy(&new));
            self.screen += &String::from_utf8_lossy(&new);
            self.screen.contains(text)
        });
        self.screen = self.screen.split_once(text).unwrap().1.to_owned();
        self
    }

    fn stty(&self, settings: &str) -> String {
        self.site
            .shell(&format!("stty {settings}"))
            .stdin(self.line.try_clone().unwrap())
            .run()
            .succeeds()
            .stdout
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shell.kill().unwrap();
        self.shell.wait().unwrap();
    }
}

#[test]
fn ctrl_c_ends_the_tasks_and_the_shells_loop() {
    isolated(|| {
        let mut session = Session::open();
        for (flags, tasks) in [("", 1), ("-l -O -n2", 2)] {
            session
                .types(&format!("bash -c 'for i in 1 2; do steprun {flags} sleep 1000; done'\n"));
            until_there_are(tasks, "sleep");
            session
                .types("\x03")
                .sees(PROMPT)
                .types("echo status $?\n")
                .sees("status 130")
                .sees(PROMPT);
            assert_eq!(processes().len(), 1);
        }
    });
}

#[test]
fn after_ctrl_z_the_shell_has_the_keyboard_and_after_fg_the_tasks_do() {
    isolated(|| {
        let mut session = Session::open();
        for (flags, tasks) in [("", 1), ("-O -n2", 2)] {
            session.types(&format!("steprun {flags} sed -u s/a/b/\n"));
            until_there_are(tasks, "sed");
            session.types("a1\n").sees("b1").types("\x1a").sees("Stopped").sees(PROMPT);
            until_stopped("sed", true);
            session.types("bg\n").sees(PROMPT);
            until_stopped("sed", false);
            session.types("echo $((6 * 7))\n").sees("42").sees(PROMPT);
            session
                .types("fg\n")
                .sees("s/a/b/")
                .types("a2\n")
                .sees("b2")
                .types("\x04")
                .sees(PROMPT);
        }
    });
}

#[test]
fn a_task_that_wants_the_terminal_fails_and_does_not_hang() {
    isolated(|| {
        Session::open().types("steprun cat /dev/tty\n").sees("No such device").sees(PROMPT);
    });
}

#[test]
fn a_labelled_step_in_the_background_outlives_its_terminal() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        site.write(
            "train",
            "touch up; until [ -e gone ]; do sleep 0.02; done; seq 99999; sleep 1; touch done",
        );
        for flags in ["-l", "-u"] {
            let pty = openpty(None, None).unwrap();
            fcntl(&pty.master, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
            let mut step = site.steprun(&format!("{flags} --gres=gpu:1 sh train"));
            let mut step = step
                .stdin(pty.slave.try_clone().unwrap())
                .stdout(pty.slave.try_clone().unwrap())
                .stderr(pty.slave.try_clone().unwrap())
                .spawn()
                .unwrap();
            eventually("it runs", || site.path("up").exists());
            drop(pty);
            site.write("gone", "");
            assert_eq!(step.wait().unwrap().code(), Some(0));
            site.shell("rm up gone done").run().succeeds();
        }
    });
}

/// Starts a step whose task reads one line. Types that line, and then a line and a half more that
/// no task reads.
fn type_ahead(flags: &str) -> Session {
    let mut session = Session::open();
    session
        .site
        .write("task", "touch up; read line; echo got $line; until [ -e go ]; do sleep 0.02; done");
    session.types(&format!("steprun {flags} sh task\n"));
    eventually("it runs", || session.site.path("up").exists());
    session.types("one\necho $((6 * 7))\necho $((7 *").sees("got one");
    session.site.write("go", "");
    session
}

#[test]
fn keys_that_no_task_reads_reach_the_shell_or_are_reported() {
    isolated(|| {
        let setting = std::fs::read_to_string("/proc/sys/dev/tty/legacy_tiocsti");
        let is_forbidden = setting.is_ok_and(|it| it == "0\n") && !support::is_root();
        for flags in ["", "-O -n2"] {
            if is_forbidden {
                type_ahead(flags).sees("takes no input back");
            } else {
                type_ahead(flags).sees("42\r").types(" 8))\n").sees("56\r");
            }
        }
    });
}

#[test]
fn pty_gives_a_whole_terminal_and_puts_ours_back() {
    isolated(|| {
        let mut session = Session::open();
        session.stty("rows 30 cols 90");
        let usual = session.stty("-g");
        session
            .types("PS1='in''side> ' steprun --pty --gres=gpu:1 bash --norc --noediting\n")
            .sees("inside> ");
        assert_ne!(session.stty("-g"), usual);
        session.types("stty size; echo gpu $CUDA_VISIBLE_DEVICES\n").sees("30 90").sees("gpu 0");
        session.stty("rows 40");
        session.types("until stty size | grep ^4; do :; done\n").sees("40 90").sees("inside> ");

        session.types("sleep 1000\n");
        until_there_are(1, "sleep");
        session.types("\x1a").sees("Stopped").sees("inside> ").types("fg\n");
        until_stopped("sleep", false);
        session.types("\x03").sees("inside> ").types("exit 5\n").sees(PROMPT);
        session.types("echo status $?\n").sees("status 5");
        assert_eq!(session.stty("-g"), usual);
    });
}
