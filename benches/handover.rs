//! Measures how soon a freed GPU reaches the next of 200 waiting steps, and what the waiting costs.
//!
//! A hand-over runs from the last instant of one task to the first of the next, so it includes the
//! end of one step and the launch of another. The peer is a queue of `flock` commands on one file:
//! the kernel's own hand-over, with nothing to plan.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use support::{Site, eventually};

const WAITERS: usize = 200;
const ROUNDS: usize = 3;
const IDLE_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Figures {
    handovers: Vec<Duration>,
    idle_cpu: Duration,
    idle_wakeups: u64,
}

/// Returns a `flock` command that locks one file, still without the program to run. A queue of such
/// commands is the baseline that steprun's queue is compared with.
fn flock(site: &Site) -> Command {
    let mut flock = site.command("flock");
    flock.arg("gpu");
    flock
}

fn percentile(sorted: &[Duration], percent: usize) -> Duration {
    sorted[sorted.len() * percent / 100]
}

fn main() {
    if std::env::args().nth(1).as_deref() == Some("task") {
        let now = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap());
        return println!("{}", now.as_nanos());
    }
    let mut ours = Figures::default();
    let mut theirs = Figures::default();
    for _ in 0..ROUNDS {
        let site = Site::new().with_gpus(1);
        queue(&site, || site.steprun("-Q --gres=gpu:1"), &mut ours);
        queue(&site, || flock(&site), &mut theirs);
    }
    println!("{WAITERS} waiters, {ROUNDS} rounds; CPU and wake-ups are of all waiters while idle");
    println!("           median      90th      99th   idle CPU  wake-ups");
    let medians = [("steprun", ours), ("flock", theirs)].map(|(name, mut figures)| {
        figures.handovers.sort_unstable();
        let Figures { idle_cpu, idle_wakeups, .. } = figures;
        let median = percentile(&figures.handovers, 50);
        let high = percentile(&figures.handovers, 90);
        let highest = percentile(&figures.handovers, 99);
        println!("{name:<7} {median:>9.2?} {high:>9.2?} {highest:>9.2?} {idle_cpu:>10.2?} {idle_wakeups:>9}");
        median.as_secs_f64()
    });
    println!("steprun's median is {:.2} times flock's", medians[0] / medians[1]);
}

/// Starts a command that waits for its turn in the queue of `launcher` (steprun or `flock`), and
/// then appends the time to the file `times`.
fn start_waiter(site: &Site, launcher: impl Fn() -> Command) -> Child {
    let times = File::options().append(true).open(site.path("times")).unwrap();
    launcher().arg(std::env::current_exe().unwrap()).arg("task").stdout(times).spawn().unwrap()
}

/// Queues many commands of `launcher` (steprun or `flock`) behind one that has the GPU or the lock.
/// Measures what they cost while they wait, and then the time from each one's end to the next one's
/// start.
fn queue(site: &Site, launcher: impl Fn() -> Command, figures: &mut Figures) {
    site.write("times", "");
    site.write("held", "");
    let mut holder = launcher();
    holder.args(["sh", "-c", "echo > held; exec cat"]).stdin(Stdio::piped());
    let mut holder = holder.spawn().unwrap();
    eventually("the holder runs", || !site.read("held").is_empty());
    let mut waiters: Vec<Child> = (0..WAITERS).map(|_| start_waiter(site, &launcher)).collect();

    eventually("all are asleep", || waiters.iter().all(is_asleep));
    sleep(Duration::from_millis(500));
    let before = scheduled(&waiters);
    sleep(IDLE_TIME);
    let after = scheduled(&waiters);
    figures.idle_cpu += Duration::from_nanos(after[0] - before[0]);
    figures.idle_wakeups += after[1] - before[1];

    assert!(holder.wait().unwrap().success());
    assert!(waiters.iter_mut().all(|waiter| waiter.wait().unwrap().success()));
    let times: Vec<u64> = site.read("times").lines().map(|time| time.parse().unwrap()).collect();
    assert_eq!(times.len(), WAITERS);
    figures.handovers.extend(times.windows(2).map(|pair| Duration::from_nanos(pair[1] - pair[0])));
}

fn is_asleep(process: &Child) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap().contains(") S ")
}

fn cpu_time(process: &Child) -> u64 {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(process.id() as i32));
    Duration::from(clock.unwrap().now().unwrap()).as_nanos() as u64
}

fn sleeps(process: &Child) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse::<u64>().unwrap()
}

/// Returns the CPU time of the processes in nanoseconds, and their number of voluntary context
/// switches.
fn scheduled(processes: &[Child]) -> [u64; 2] {
    [processes.iter().map(cpu_time).sum(), processes.iter().map(sleeps).sum()]
}
