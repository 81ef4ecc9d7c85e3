//! Measures what a slow GPU driver costs one step's launch and a sweep (one command that runs many
//! steps), and the CPU time that a long queue of steps uses while it waits.
//!
//! The GPU driver is the fake one that the tests use. Each case runs this program again, in a mount
//! namespace that has the fake driver's GPUs. Idle CPU time is that of every process but this one,
//! so run the benchmark in a PID namespace of its own.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::time::clock_getcpuclockid;
use nix::unistd::{SysconfVar, sysconf};
use support::{Run, Site, StandInDriver, eventually, processes};

const GPUS: usize = 8;
const START_SECONDS: u32 = 2;
const SWEEP_ITEMS: usize = 16;
const SHORT_QUEUE: usize = 30;
const LONG_QUEUE: usize = 300;
const IDLE_TIME: Duration = Duration::from_secs(20);

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("slow-driver") => slow_driver(),
        Some("outsider") => behind_an_outsider(),
        Some("large-step") => behind_a_large_step(),
        _ => {
            assert!(processes().len() < 4, "run this in a PID namespace of its own");
            for (case, gpus) in [("slow-driver", GPUS), ("outsider", 1), ("large-step", 2)] {
                let site = Site::new().discovering_gpus();
                let driver = StandInDriver { gpus, fault: "", real_devices: false };
                let mut command = driver.shell(&site, "exec \"$0\" \"$1\"");
                command.arg(std::env::current_exe().unwrap()).arg(case);
                assert!(command.status().unwrap().success());
            }
        }
    }
}

fn steprun(words: &str) -> Command {
    let mut command = Command::new("steprun");
    command.arg("-Q").args(words.split(' '));
    command
}

fn slow_driver() {
    fs::write("/dev/shm/slow", START_SECONDS.to_string()).unwrap();
    println!("a driver that takes {START_SECONDS} s to start, and {GPUS} GPUs");
    let sweep = format!("--gres=gpu:1 --array=1-{SWEEP_ITEMS} true");
    let sweep_of_parts = format!("--gres=gpu:0.5 --array=1-{SWEEP_ITEMS} true");
    for words in ["--gres=gpu:2 true", "--gpu-memory=1G --report true", &sweep, &sweep_of_parts] {
        let began = Instant::now();
        steprun(words).run().succeeds();
        report_starts(words, began, "1 start");
    }

    let began = Instant::now();
    let mut steps: Vec<Child> = (0..GPUS).map(|_| start_holder("--gres=gpu:1")).collect();
    for step in &mut steps {
        wait_until_running(step);
    }
    report_starts(&format!("{GPUS} launches at once, until all have begun"), began, "5 s");
    end_steps(steps);
}

/// Prints how often NVML was started since the last call, and the time since `began`.
fn report_starts(what: &str, began: Instant, target: &str) {
    let seconds = began.elapsed().as_secs_f64();
    let starts = fs::read_to_string("/dev/shm/starts").unwrap().lines().count();
    fs::remove_file("/dev/shm/starts").unwrap();
    let ratio = seconds / f64::from(START_SECONDS);
    println!(
        "  {what}: {starts} starts, {seconds:.2} s, {ratio:.2} times one start (target: {target})"
    );
}

/// Starts a step that prints a line, and then runs until its input is closed.
fn start_holder(flags: &str) -> Child {
    let mut step = steprun(flags);
    step.args(["sh", "-c", "echo; exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    step.spawn().unwrap()
}

fn wait_until_running(holder: &mut Child) {
    let read = BufReader::new(holder.stdout.as_mut().unwrap()).read_line(&mut String::new());
    assert_eq!(read.unwrap(), 1);
}

/// Closes each step's input in turn, and waits for the step to succeed.
fn end_steps(steps: impl IntoIterator<Item = Child>) {
    for mut step in steps {
        assert!(step.wait().unwrap().success());
    }
}

fn behind_an_outsider() {
    let mut outsider = Command::new("sleep").arg("3600").spawn().unwrap();
    fs::write(format!("/dev/shm/use0.{}", outsider.id()), (9u64 << 30).to_string()).unwrap();
    let waiters = measure_queue("an outsider", 0);
    outsider.kill().unwrap();
    outsider.wait().unwrap();
    end_steps(waiters);
}

/// Measures the idle CPU time of steps that queue behind a large step. A running step has one of
/// two GPUs, and the other GPU is kept free for the large step, which waits for both.
fn behind_a_large_step() {
    let mut holder = start_holder("--gres=gpu:1");
    wait_until_running(&mut holder);
    let large = steprun("--gres=gpu:2 true").spawn().unwrap();
    wait_for_waiters(1);
    let waiters = measure_queue("a large step", 1);
    end_steps([holder, large].into_iter().chain(waiters));
}

/// Queues `SHORT_QUEUE` steps for a GPU and then grows the queue to `LONG_QUEUE`. Prints the CPU
/// time that the waiting steps use at each length, and returns the steps. `ahead` other steps are
/// already waiting.
fn measure_queue(obstacle: &str, ahead: usize) -> Vec<Child> {
    let mut waiters = Vec::new();
    let [short, long] = [SHORT_QUEUE, LONG_QUEUE].map(|length| {
        waiters.resize_with(length, || steprun("--gres=gpu:1 true").spawn().unwrap());
        wait_for_waiters(ahead + length);
        sleep(Duration::from_secs(3));
        let before = cpu_time();
        sleep(IDLE_TIME);
        cpu_time().saturating_sub(before)
    });
    println!(
        "idle CPU in {IDLE_TIME:?} behind {obstacle}: {short:.1?} with {SHORT_QUEUE} waiters, \
         {long:.1?} with {LONG_QUEUE}, which is {:.2} times as much (target: 2)",
        long.as_secs_f64() / short.as_secs_f64()
    );
    waiters
}

fn wait_for_waiters(count: usize) {
    eventually("all are waiting", || {
        let steps = Command::new("stepctl").arg("steps").run().succeeds().stdout;
        steps.matches(" waiting ").count() == count
    });
}

/// Returns the CPU time of every process in the PID namespace but this one, including the CPU time
/// of the children that those processes have reaped.
fn cpu_time() -> Duration {
    let ticks_per_second = sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as u32;
    let mut total = Duration::ZERO;
    for process in processes() {
        let own = clock_getcpuclockid(process.pid).and_then(|clock| clock.now());
        let stat = fs::read_to_string(format!("/proc/{}/stat", process.pid));
        let (Ok(own), Ok(stat)) = (own, stat) else { continue };
        // In `/proc/PID/stat`, `cutime` and `cstime` are the 14th and 15th fields after the name.
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ').skip(13).take(2);
        let ticks: u64 = fields.map(|field| field.parse::<u64>().unwrap()).sum();
        total += Duration::from(own) + Duration::from_secs(ticks) / ticks_per_second;
    }
    total
}
