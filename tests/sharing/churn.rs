//! Runs many steps over four GPUs, does something random to each step, such as killing it, and
//! counts all that went wrong.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, RwLock};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use support::{Rng, Run, Site, eventually};

use crate::background::{listed, process_status};
use crate::orphans::kill_up_to;

/// How many lines of output each task writes.
const LINES: usize = 200;

/// Keeps apart two faults that steprun does not promise to survive together: the removal of a
/// step's record from the state directory, and the killing of both of steprun's own processes for
/// the step. After both, only a GPU driver could show the step's remaining processes, and these
/// tests have no driver. A thread that removes records takes this lock for writing.
static RECORDS_ARE_IN_PLACE: RwLock<()> = RwLock::new(());

/// If no step ends for this long, some step is starved or stuck, and the test fails.
const STUCK_AFTER: Duration = Duration::from_secs(300);

/// The script that each task runs. The first task of a step that holds GPUs locks a file for each GPU, and
/// starts a daemon that inherits the locks. So a lock is refused if any process of the GPU's previous step
/// is still alive. A step with half a GPU takes a shared lock on that file, and locks one of two more files.
const TASK: &str = r#"
    set -- /proc/$$/fd/*
    # A task inherits one descriptor, from 100 up, for each enclosing step that holds resources.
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

/// What the test does to one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Finishes,
    /// The step's `steprun` process gets this signal at a random moment: while it starts, waits,
    /// launches or ends.
    Signalled(Signal),
    /// The step's `steprun` process gets `SIGSTOP` and then `SIGCONT`, each at a random moment.
    Paused,
    LauncherKilled,
    KeeperKilled,
    TaskKilled,
    /// All of steprun's own processes for the step are killed at once. A daemon that the step's
    /// task has started lives a while longer.
    AllKilled,
    /// Every step's record is removed from the state directory. In half of the cases steprun's
    /// processes for this step are then killed, as in `AllKilled`.
    DirectoryEmptied,
    /// Nobody reads the step's output.
    ClosedPipe,
    /// The state directory is full when the step starts. A test that uses this fault must have
    /// mounted a small file system on that directory.
    FullDirectory,
    /// The step sees the state directory read-only. A test that uses this fault must have made a
    /// read-only mount of that directory, and the config `read-only.toml` that names the mount.
    ReadOnlyDirectory,
}

impl Fate {
    /// Whether the test inflicts this fault only once the step's task is running.
    fn strikes_running_task(self) -> bool {
        use Fate::*;
        matches!(self, LauncherKilled | KeeperKilled | TaskKilled | AllKilled | DirectoryEmptied)
    }
}

/// All that went wrong in one stress run of many steps. A sound run leaves every field at its
/// default.
#[derive(Debug, Default, PartialEq)]
pub struct Faults {
    double_bookings: usize,
    lost_lines: usize,
    leaked_processes: Vec<String>,
    leaked_descriptors: usize,
    leaked_holds: usize,
    leaked_files: String,
    /// A description of each step that panicked, or that should have succeeded and did not.
    wrong_endings: Vec<String>,
}

/// One stress run, which starts many steps and inflicts random faults on them.
pub struct Churn<'a> {
    pub site: &'a Site,
    /// Makes a `steprun` command with no arguments yet, which may run as any of the test's users.
    pub steprun: &'a (dyn Fn(&mut Rng) -> Command + Sync),
    /// The state directory, or the directory that contains each user's state directory.
    pub state: &'a Path,
    pub steps: usize,
    pub at_once: usize,
    pub fate: fn(&mut Rng) -> Fate,
}

impl Churn<'_> {
    /// Runs all the steps. The caller must be inside `isolated`, because this kills processes.
    pub fn run(&self) -> Faults {
        let baseline = self.site.shell("set -- /proc/$$/fd/*; printf $#").run().stdout;
        let locks = "for n in 0 1 2 3; do touch lock$n lock${n}a lock${n}b; done
            touch double-bookings extra-descriptors; chmod 666 lock* d*s e*s";
        self.site.shell(locks).run().succeeds();
        let next = AtomicUsize::new(0);
        let ended = AtomicUsize::new(0);
        let ran = AtomicUsize::new(0);
        let faults = Mutex::new(Faults::default());
        scope(|scope| {
            for _ in 0..self.at_once {
                scope.spawn(|| {
                    while let seed = next.fetch_add(1, Relaxed)
                        && seed < self.steps
                    {
                        let has_run = self.one_step(seed as u64, &baseline, &faults);
                        ran.fetch_add(has_run.into(), Relaxed);
                        ended.fetch_add(1, Relaxed);
                    }
                });
            }
            self.watch(&ended);
        });
        let ran = ran.into_inner();
        println!("\n{} steps, of which {ran} were seen to run", self.steps);
        assert!(ran >= self.steps / 3, "too few steps ran to show anything: {faults:#?}");
        self.count_leaks(faults.into_inner().unwrap())
    }

    /// Waits until all the steps have ended, and ends the test if they stop making progress.
    fn watch(&self, ended: &AtomicUsize) {
        let mut count = 0;
        let mut since = Instant::now();
        while count < self.steps {
            sleep(Duration::from_millis(100));
            if ended.load(Relaxed) > count {
                count = ended.load(Relaxed);
                since = Instant::now();
            } else if since.elapsed() > STUCK_AFTER {
                let steps = self.site.stepctl("steps").run().stdout;
                eprintln!("stuck after {count} steps:\n{steps}{:#?}", other_processes());
                // A panic would not end the test, because `thread::scope` would wait for the stuck
                // threads.
                std::process::exit(1);
            }
        }
    }

    /// Starts one step with random flags, inflicts a randomly chosen `Fate` on it, such as a kill,
    /// and adds whatever went wrong to `faults`. Returns whether its task was seen to run.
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
        // Some steps run inside an outer step, which holds either nothing or two GPUs for the inner step.
        let outer = ["-n1", "--gres=gpu:2"].get(rng.usize(..8));
        command.args(outer.iter().flat_map(|flag| [flag, "steprun"]));
        // A sweep's items read no input and end at once, so a sweep cannot be given a fault that
        // needs a running task.
        let may_sweep = matches!(fate, Fate::Finishes | Fate::Signalled(_) | Fate::Paused);
        let items =
            if may_sweep && outer.is_none() && holds != "no" && rng.u8(..6) == 0 { 3 } else { 1 };
        if items > 1 {
            command.arg(format!("--array=1-{items}"));
        }
        // With --grace=0, the step kills its task's daemon at once when the task has ended.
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
        let (lines, has_run) = self.meet(fate, &mut launcher, outer.is_some(), rng);
        let mut errors = String::new();
        launcher.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
        let status = launcher.wait().unwrap();

        let is_left_alone = matches!(
            fate,
            Fate::Finishes | Fate::Paused | Fate::FullDirectory | Fate::ReadOnlyDirectory
        );
        // A step that reserves no GPU is given only the GPUs that no other user has reserved, which
        // may be too few for its tasks.
        let had_too_few =
            (outer == Some(&"-n1") || holds == "no") && errors.contains("held by other users");
        let had_no_ledger = ["No space left", "Read-only"].iter().any(|why| errors.contains(why));
        // steprun can refuse to go on with a sweep after some of the sweep's items have run. The
        // output of the finished items must be whole.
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
        // When steprun is killed, its child `stepkeeper` closes the step's output a moment before
        // it exits, so wait for leftover processes to end.
        let start = Instant::now();
        while !other_processes().is_empty() && start.elapsed() < Duration::from_secs(30) {
            sleep(Duration::from_millis(10));
        }
        Faults {
            double_bookings: self.site.read("double-bookings").lines().count(),
            leaked_descriptors: self.site.read("extra-descriptors").lines().count(),
            leaked_processes: other_processes(),
            // A killed step cannot remove its own record from the state directory. `stepctl steps`
            // removes the records of dead steps as it lists the live ones.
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
    /// Reads a step's output, and inflicts `fate` on the step. Returns how many whole lines of output came,
    /// and whether the step's task was seen to run.
    fn meet(
        &self,
        fate: Fate,
        launcher: &mut Child,
        is_nested: bool,
        rng: &mut Rng,
    ) -> (usize, bool) {
        let pid = Pid::from_raw(launcher.id() as i32);
        let output = launcher.stdout.take().unwrap();
        // The task runs until its input is closed.
        let mut input = launcher.stdin.take();
        if !fate.strikes_running_task() {
            input = None;
        }
        let mut _records_stay_in_place = None;
        match fate {
            Fate::Signalled(signal) => {
                pause(rng);
                // When an outer step's `steprun` process is killed, the whole nested step is killed
                // at once. No step's record may be removed from the state directory meanwhile,
                // since steprun does not promise to survive both faults together.
                if is_nested && signal == SIGKILL {
                    _records_stay_in_place = Some(RECORDS_ARE_IN_PLACE.read().unwrap());
                }
                kill(pid, signal).unwrap();
            }
            Fate::Paused => {
                for signal in [SIGSTOP, SIGCONT] {
                    pause(rng);
                    kill(pid, signal).unwrap();
                }
            }
            Fate::ClosedPipe => return (0, false),
            _ => {}
        }
        let mut lines = 0;
        let mut has_run = false;
        for line in BufReader::new(output).lines().map(Result::unwrap) {
            match without_label(&line).split(' ').collect::<Vec<_>>()[..] {
                ["line", number] if number.parse::<usize>().is_ok() => lines += 1,
                ["ready", task, keeper, daemon] => {
                    has_run = true;
                    let [task, keeper, daemon] =
                        [task, keeper, daemon].map(|id| Pid::from_raw(id.parse().unwrap()));
                    match fate {
                        Fate::LauncherKilled => {
                            if is_nested {
                                _records_stay_in_place = Some(RECORDS_ARE_IN_PLACE.read().unwrap());
                            }
                            kill(pid, SIGKILL).unwrap();
                        }
                        Fate::KeeperKilled => kill(keeper, SIGKILL).unwrap(),
                        Fate::TaskKilled => kill(task, SIGKILL).unwrap(),
                        Fate::AllKilled | Fate::DirectoryEmptied => {
                            if fate == Fate::DirectoryEmptied {
                                self.empty_state_directory(rng);
                            }
                            if fate == Fate::AllKilled || rng.bool() {
                                kill_steprun_then_daemon([pid, keeper, task, daemon], rng);
                            }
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

    /// Removes every step's record from the state directory, and waits until the running steps have
    /// written their records again.
    fn empty_state_directory(&self, rng: &mut Rng) {
        let _no_step_is_killed_whole = RECORDS_ARE_IN_PLACE.write().unwrap();
        // The status of `find` is ignored, since it fails if a running step creates a file in a
        // directory that `find` is about to remove.
        self.site.command("find").arg(self.state).args(["-mindepth", "1", "-delete"]).run();
        pause(rng);
        eventually("every record is back", || {
            !self.site.stepctl("steps").run().succeeds().stderr.contains("was removed")
        });
    }
}

/// Kills both of steprun's own processes for a step, and after a pause the daemon that the step's
/// task started. The pause gives other steps the time to take the step's GPU, if steprun wrongly
/// counts it as free.
fn kill_steprun_then_daemon([launcher, keeper, task, daemon]: [Pid; 4], rng: &mut Rng) {
    let _records_stay_in_place = RECORDS_ARE_IN_PLACE.read().unwrap();
    kill_up_to(keeper, launcher);
    pause(rng);
    // The task of a step that reserves no GPU starts no daemon, and reports the daemon's pid as 0.
    if daemon.as_raw() != 0 {
        kill(daemon, SIGKILL).unwrap();
        eventually("the step's processes end", || !is_alive(daemon) && !is_alive(task));
    }
}

/// Removes the label that `-l` puts before a line: the task's rank, and before that the number of a
/// sweep's item.
fn without_label(line: &str) -> &str {
    let line =
        ["[1] ", "[2] ", "[3] "].iter().find_map(|item| line.strip_prefix(item)).unwrap_or(line);
    line.strip_prefix("0: ").or(line.strip_prefix("1: ")).unwrap_or(line)
}

fn is_alive(pid: Pid) -> bool {
    process_status(pid, "State").starts_with(['R', 'S', 'D', 'T'])
}

/// Sleeps for a random time of up to a quarter of a second. Short times are the most likely.
fn pause(rng: &mut Rng) {
    let longest = 1 << rng.u8(8..19);
    sleep(Duration::from_micros(rng.u64(..longest)));
}

/// Describes each process in the PID namespace, except its init and the test itself.
fn other_processes() -> Vec<String> {
    let mut descriptions = Vec::new();
    for entry in fs::read_dir("/proc").unwrap().flatten() {
        if let Ok(pid) = entry.file_name().to_string_lossy().parse::<i32>()
            && pid != 1
            && pid != std::process::id() as i32
        {
            let keys = ["Pid", "PPid", "Name", "State"];
            descriptions.push(keys.map(|key| process_status(Pid::from_raw(pid), key)).join(" "));
        }
    }
    descriptions
}
