//! Many steps over four GPUs, each with a random fate, and a count of all that went wrong.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::background::{listed, process_status};
use crate::orphans::kill_up_to;
use crate::support::{Rng, Run, Site};

const LINES: usize = 200;

/// With no step ending for this long, some step is starved or stuck.
const STUCK_AFTER: Duration = Duration::from_secs(300);

/// The first task of a holding step locks a file for each of its GPUs, and leaves a daemon with
/// those locks. So a lock is refused if any process of the GPU's last holder is still alive. One with
/// half a GPU shares that lock, and takes one of the GPU's two others.
const TASK: &str = r#"
    set -- /proc/$$/fd/*
    # Each holding step around a task passes it one.
    for number in 100 101; do [ ! -e /proc/$$/fd/$number ] || shift; done
    [ $# = "$DESCRIPTORS" ] || echo "$*" >> extra-descriptors
    if [ "$HOLDS$STEPRUN_RANK" = yes0 ]; then
        exec 8>> "lock${STEPRUN_GPUS%%[,-]*}"
        flock -n 8; [ $? != 1 ] || echo "$STEPRUN_STEP_ID" >> double-bookings
        case $STEPRUN_GPUS in ?[,-]?)
            exec 9>> "lock${STEPRUN_GPUS##*[,-]}"
            flock -n 9; [ $? != 1 ] || echo "$STEPRUN_STEP_ID" >> double-bookings
        esac
        setsid sleep 3600 > /dev/null 2>&1 &
    fi
    if [ "$HOLDS$STEPRUN_RANK" = half0 ]; then
        exec 8>> "lock$STEPRUN_GPUS" 9>> "lock${STEPRUN_GPUS}a"
        flock -sn 8; [ $? != 1 ] || echo "$STEPRUN_STEP_ID" >> double-bookings
        flock -n 9 || { exec 9>> "lock${STEPRUN_GPUS}b"; flock -n 9; }
        [ $? != 1 ] || echo "$STEPRUN_STEP_ID" >> double-bookings
        setsid sleep 3600 > /dev/null 2>&1 &
    fi
    line=0
    while [ $line -lt "$LINES" ]; do echo "line $line"; line=$((line + 1)); done
    [ "$STEPRUN_RANK" != 0 ] || { echo "ready $$ $PPID ${!:-0}"; read -r _; }
    exit 0"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Finishes,
    /// These two come at any moment: while the launcher starts, waits, launches or ends.
    Signalled(Signal),
    Paused,
    /// These five come once the task runs.
    LauncherKilled,
    KeeperKilled,
    TaskKilled,
    /// Every launcher and keeper at once. The task's daemon lives on for a while.
    AllKilled,
    /// With `AllKilled` too, before or after, in some cases.
    DirectoryEmptied,
    ClosedPipe,
    /// These two need the mounts that the soak makes.
    FullDirectory,
    ReadOnlyDirectory,
}

#[derive(Debug, Default, PartialEq)]
pub struct Faults {
    double_bookings: usize,
    lost_lines: usize,
    leaked_processes: Vec<String>,
    leaked_descriptors: usize,
    leaked_holds: usize,
    leaked_files: String,
    /// Steps that should have succeeded and did not, or that panicked.
    wrong_endings: Vec<String>,
}

pub struct Churn<'a> {
    pub site: &'a Site,
    /// Makes a `steprun` command with no arguments yet, for any of the users.
    pub steprun: &'a (dyn Fn(&mut Rng) -> Command + Sync),
    /// The directory that has the ledger's files, or each user's directory of them.
    pub state: &'a Path,
    pub steps: usize,
    pub at_once: usize,
    pub fate: fn(&mut Rng) -> Fate,
}

impl Churn<'_> {
    /// Only inside `isolated`.
    pub fn run(&self) -> Faults {
        let baseline = self.site.shell("set -- /proc/$$/fd/*; printf $#").run().stdout;
        let locks = "for n in 0 1 2 3; do touch lock$n lock${n}a lock${n}b; done
            touch double-bookings extra-descriptors; chmod 666 lock* d*s e*s";
        self.site.shell(locks).run().succeeds();
        let (next, ended, ran) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicUsize::new(0));
        let faults = Mutex::new(Faults::default());
        let work = || {
            while let seed = next.fetch_add(1, Relaxed)
                && seed < self.steps
            {
                ran.fetch_add(self.one_step(seed as u64, &baseline, &faults).into(), Relaxed);
                ended.fetch_add(1, Relaxed);
            }
        };
        scope(|scope| {
            (0..self.at_once).for_each(|_| drop(scope.spawn(work)));
            self.watch(&ended);
        });
        let ran = ran.into_inner();
        println!("\n{} steps, of which {ran} were seen to run", self.steps);
        assert!(ran >= self.steps / 3, "too few steps ran to show anything: {faults:#?}");
        self.count_leaks(faults.into_inner().unwrap())
    }

    fn watch(&self, ended: &AtomicUsize) {
        let (mut count, mut since) = (0, Instant::now());
        while count < self.steps {
            sleep(Duration::from_millis(100));
            if ended.load(Relaxed) > count {
                (count, since) = (ended.load(Relaxed), Instant::now());
            } else if since.elapsed() > STUCK_AFTER {
                let steps = self.site.stepctl("steps").run().stdout;
                eprintln!("stuck after {count} steps:\n{steps}{:#?}", other_processes());
                // A panic would wait for the stuck threads.
                std::process::exit(1);
            }
        }
    }

    /// Returns whether its task was seen to run.
    fn one_step(&self, seed: u64, descriptors: &str, faults: &Mutex<Faults>) -> bool {
        let rng = &mut Rng::with_seed(seed);
        let fate = (self.fate)(rng);
        let (request, holds) = match rng.u8(..16) {
            0 => ("--gres=none", "no"),
            1 => ("--gres=gpu:1 --overlap", "no"),
            2 => ("--gres=gpu:2", "yes"),
            3..8 => ("--gres=gpu:0.5", "half"),
            _ => ("--gres=gpu:1", "yes"),
        };
        let (shape, tasks) = [("-n1", 1), ("-n1 -l", 1), ("-n2 -O -l", 2)][rng.usize(..3)];
        let mut command = (self.steprun)(rng);
        // An outer step that holds nothing, and one that holds what the inner one shares out.
        let outer = ["-n1", "--gres=gpu:2"].get(rng.usize(..8));
        command.args(outer.iter().flat_map(|flag| [flag, "steprun"]));
        // A sweep's items read no input, so they wait for no other fate.
        let may_sweep = matches!(fate, Fate::Finishes | Fate::Signalled(_) | Fate::Paused);
        let items =
            if may_sweep && outer.is_none() && holds != "no" && rng.u8(..6) == 0 { 3 } else { 1 };
        command.args((items > 1).then(|| format!("--array=1-{items}")));
        // With no grace, the task's daemon is not waited for.
        command.args(request.split(' ').chain(shape.split(' '))).args([
            "--grace=0",
            "sh",
            "-c",
            TASK,
        ]);
        command.envs([
            ("HOLDS", holds),
            ("DESCRIPTORS", descriptors),
            ("LINES", &LINES.to_string()),
        ]);
        let ballast = self.site.path(&format!("state/ballast{seed}"));
        match fate {
            Fate::ReadOnlyDirectory => drop(command.env("STEPRUN_CONFIG", "read-only.toml")),
            Fate::FullDirectory => {
                let _ = fs::File::create(&ballast)
                    .and_then(|mut file| std::io::copy(&mut std::io::repeat(0), &mut file));
            }
            _ => {}
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut launcher = command.spawn().unwrap();
        if fate == Fate::FullDirectory {
            sleep(Duration::from_millis(rng.u64(..20)));
            let _ = fs::remove_file(&ballast);
        }
        let (lines, has_run) = self.meet(fate, &mut launcher, rng);
        let mut errors = String::new();
        launcher.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
        let status = launcher.wait().unwrap();

        let is_left_alone = matches!(
            fate,
            Fate::Finishes | Fate::Paused | Fate::FullDirectory | Fate::ReadOnlyDirectory
        );
        // A step that holds nothing is left only the GPUs that no other user holds.
        let had_too_few =
            (outer == Some(&"-n1") || holds == "no") && errors.contains("held by other users");
        let had_no_ledger = ["No space left", "Read-only"].iter().any(|why| errors.contains(why));
        // A sweep can be refused after some items. It has the output of those that it calls done.
        let done =
            (1..items).find(|done| errors.contains(&format!("{done} of {items} items done")));
        let is_rightly_refused = (had_no_ledger || had_too_few)
            && status.code() == Some(125)
            && lines == done.unwrap_or(0) * tasks * LINES;
        let mut faults = faults.lock().unwrap();
        if errors.contains("panicked") || is_left_alone && !status.success() && !is_rightly_refused
        {
            faults
                .wrong_endings
                .push(format!("{seed} {fate:?} {outer:?} {request} {shape}: {status} {errors}"));
        } else if is_left_alone && status.success() {
            faults.lost_lines += (items * tasks * LINES).abs_diff(lines);
        }
        has_run
    }

    fn count_leaks(&self, faults: Faults) -> Faults {
        // A killed launcher's keeper closes its output a moment before it is gone.
        let start = Instant::now();
        while !other_processes().is_empty() && start.elapsed() < Duration::from_secs(30) {
            sleep(Duration::from_millis(10));
        }
        Faults {
            double_bookings: self.site.read("double-bookings").lines().count(),
            leaked_descriptors: self.site.read("extra-descriptors").lines().count(),
            leaked_processes: other_processes(),
            // A killed step cannot remove its own dead record. The next reader does, as here.
            leaked_holds: listed(self.site).len(),
            leaked_files: self
                .site
                .command("find")
                .arg(self.state)
                .args(["-name", "*,*,*,*"])
                .run()
                .succeeds()
                .stdout,
            ..faults
        }
    }
}

impl Churn<'_> {
    /// Returns how many whole lines came, and whether the task was seen to run.
    fn meet(&self, fate: Fate, launcher: &mut Child, rng: &mut Rng) -> (usize, bool) {
        let pid = Pid::from_raw(launcher.id() as i32);
        let (mut input, output) = (launcher.stdin.take(), launcher.stdout.take().unwrap());
        let waits_for_task = matches!(
            fate,
            Fate::LauncherKilled
                | Fate::KeeperKilled
                | Fate::TaskKilled
                | Fate::AllKilled
                | Fate::DirectoryEmptied
        );
        input.take_if(|_| !waits_for_task);
        let mut at_any_moment = |signal| {
            pause(rng);
            kill(pid, signal).unwrap();
        };
        match fate {
            Fate::Signalled(signal) => at_any_moment(signal),
            Fate::Paused => [SIGSTOP, SIGCONT].into_iter().for_each(at_any_moment),
            Fate::ClosedPipe => return (0, false),
            _ => {}
        }
        let (mut lines, mut has_run) = (0, false);
        for line in BufReader::new(output).lines().map(Result::unwrap) {
            let unlabelled = line.strip_prefix("0: ").or(line.strip_prefix("1: ")).unwrap_or(&line);
            match unlabelled.split(' ').collect::<Vec<_>>()[..] {
                ["line", number] if number.parse::<usize>().is_ok() => lines += 1,
                ["ready", task, keeper, daemon] => {
                    has_run = true;
                    let [task, keeper, daemon] =
                        [task, keeper, daemon].map(|id| Pid::from_raw(id.parse().unwrap()));
                    match fate {
                        Fate::LauncherKilled => kill(pid, SIGKILL).unwrap(),
                        Fate::KeeperKilled => kill(keeper, SIGKILL).unwrap(),
                        Fate::TaskKilled => kill(task, SIGKILL).unwrap(),
                        Fate::AllKilled | Fate::DirectoryEmptied => {
                            self.destroy(fate, [pid, keeper, daemon], rng);
                            input = None;
                        }
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        drop(input);
        (lines, has_run)
    }

    /// The pauses give other steps the time to take the GPU, if they wrongly can.
    fn destroy(&self, fate: Fate, [launcher, keeper, daemon]: [Pid; 3], rng: &mut Rng) {
        const KILL: bool = true;
        let orders: [&[bool]; 4] = [&[KILL], &[!KILL], &[!KILL, KILL], &[KILL, !KILL]];
        let blows = orders[if fate == Fate::AllKilled { 0 } else { rng.usize(1..4) }];
        for &blow in blows {
            if blow == KILL {
                kill_up_to(keeper, launcher);
            } else {
                // It fails where a step makes a file in a directory that is about to go.
                self.site.command("find").arg(self.state).args(["-mindepth", "1", "-delete"]).run();
            }
            pause(rng);
        }
        if blows.contains(&KILL) && daemon.as_raw() != 0 {
            kill(daemon, SIGKILL).unwrap();
        }
    }
}

fn pause(rng: &mut Rng) {
    let longest = 1 << rng.u8(8..19);
    sleep(Duration::from_micros(rng.u64(..longest)));
}

/// All in the PID namespace but its init and the test.
fn other_processes() -> Vec<String> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
    let others = pids.filter(|&pid| pid != 1 && pid != std::process::id() as i32);
    let describe = |pid| ["Pid", "PPid", "Name", "State"].map(|key| process_status(pid, key));
    others.map(|pid| describe(Pid::from_raw(pid)).join(" ")).collect()
}
