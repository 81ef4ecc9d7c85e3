//! `steprun.so`, the plugin for Slurm. It decides nothing: it tells `stepctl` of a step, in `srun`
//! and in each task, and does as that says. As root it only keeps two things for the tasks.
#![allow(unsafe_code, reason = "Slurm calls it, and it calls Slurm, through C")]

mod options;
mod program;
mod slurm;

use std::ffi::{CStr, OsString, c_char, c_int};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::time::TimeVal;

use self::options::SrunOptions;
use self::slurm::{Handle, Place};

/// What `srun`'s call of `stepctl` leaves for the tasks' calls. Without it they make none.
const FOR_TASKS: &CStr = c"SLURM_STEPRUN";
const REFUSED: c_int = 125;

/// In `srun`: the value of `--gres-inherit`.
static INHERIT: Mutex<Option<OsString>> = Mutex::new(None);
/// In `srun`: how many parts of a heterogeneous step have come before this one.
static PARTS: AtomicUsize = AtomicUsize::new(0);
/// In `slurmstepd`: the GPUs of the whole step, and a file in memory that its tasks share.
static STEP: Mutex<Option<(OsString, Option<OwnedFd>)>> = Mutex::new(None);

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init(handle: Handle, _: c_int, _: *const *const c_char) -> c_int {
    match slurm::place() {
        Place::Srun => {
            // SAFETY: `srun` has started no thread yet.
            unsafe { libc::unsetenv(FOR_TASKS.as_ptr()) };
            handle.add_option(c"gres-inherit", c"all|none|require", INHERIT_HELP, take_inherit);
        }
        Place::Node if handle.variable(FOR_TASKS).is_some() => {
            let gpus = handle.variable(c"SLURM_STEP_GPUS").unwrap_or_default();
            let shared = memfd_create("steprun", MFdFlags::MFD_CLOEXEC).ok();
            *STEP.lock().unwrap() = Some((gpus, shared));
        }
        Place::Node | Place::Other => {}
    }
    0
}

const INHERIT_HELP: &CStr = c"what a step that asks for no GPUs gets of its job's";

/// Slurm calls it for each part of a heterogeneous step that has the flag.
extern "C" fn take_inherit(_: c_int, value: *const c_char, _: c_int) -> c_int {
    // SAFETY: Slurm passes a string that lasts for this call.
    *INHERIT.lock().unwrap() = unsafe { slurm::text(value) };
    0
}

/// A refusal here comes before the step exists. Later, it would leak the step.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init_post_opt(
    _: Handle,
    count: c_int,
    words: *const *const c_char,
) -> c_int {
    if slurm::place() != Place::Srun {
        return 0;
    }
    // SAFETY: Slurm passes the words of our line in plugstack.conf.
    let mut stepctl = program::stepctl(&unsafe { slurm::words(count, words) }, "srun");
    let say = |line: &str| program::to_stderr(line);
    let outcome = SrunOptions::find().and_then(|options| {
        let inherit = INHERIT.lock().unwrap().take();
        stepctl.arg(format!("part={}", PARTS.fetch_add(1, Ordering::Relaxed)));
        stepctl.args(options.words());
        stepctl.args(inherit.map(|mode| joined("--gres-inherit=", &mode)));
        program::obey(stepctl.stdin(Stdio::null()), &say, |verb, text| {
            match verb {
                "option" => options.set(text)?,
                // SAFETY: `srun` has started no thread that reads the environment yet.
                "for-tasks" => unsafe { std::env::set_var(for_tasks(), text) },
                _ => return Err(program::unknown(verb)),
            }
            Ok(())
        })
    });
    if outcome.inspect_err(|cause| say(&format!("steprun: error: {cause}"))) != Ok(true) {
        std::process::exit(REFUSED);
    }
    0
}

/// It runs in the task's own process, as the user, after Slurm has bound it.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_task_init(
    handle: Handle,
    count: c_int,
    words: *const *const c_char,
) -> c_int {
    let Some((gpus, shared)) = STEP.lock().unwrap().take() else { return 0 };
    // SAFETY: Slurm passes the words of our line in plugstack.conf.
    let mut stepctl = program::stepctl(&unsafe { slurm::words(count, words) }, "task");
    let is_for_loader = |name: &OsString| name == "LD_PRELOAD" || name == "LD_AUDIT";
    stepctl.env_clear().envs(handle.environment().filter(|(name, _)| !is_for_loader(name)));
    handle.unset(FOR_TASKS);
    // A batch script has the variable if a task's prolog submitted it, and is no step of srun's.
    let Some((rank, tasks)) = handle.local_rank_and_tasks() else { return 0 };
    stepctl.args([rank.to_string(), tasks.to_string()]).arg(gpus);
    stepctl.stdin(shared.map_or(Stdio::null(), |file| File::from(file).into()));

    let mut helper = None;
    let outcome = program::obey(&mut stepctl, &slurm::log, |verb, text| {
        match verb {
            "variable" => handle.set(text)?,
            "cpus" => pin(text).map_err(|errno| format!("cannot pin a task: {errno}"))?,
            "end-step" => end_step(text, handle.variable(c"SLURM_CONF")),
            "helper" => helper = connect(text).ok(),
            "request" => helper = helper.take().filter(|helper| ask(helper, text)),
            "require-helper" if helper.is_none() => return Err(text.into()),
            "require-helper" => {}
            _ => return Err(program::unknown(verb)),
        }
        Ok(())
    });
    if outcome.inspect_err(|cause| slurm::log(&format!("steprun: error: {cause}"))) != Ok(true) {
        // SAFETY: `_exit` has no preconditions, and this process is the task's alone.
        unsafe { libc::_exit(REFUSED) };
    }
    0
}

fn for_tasks() -> &'static std::ffi::OsStr {
    std::ffi::OsStr::from_bytes(FOR_TASKS.to_bytes())
}

fn joined(prefix: &str, value: &OsString) -> OsString {
    OsString::from_vec([prefix.as_bytes(), value.as_bytes()].concat())
}

/// Slurm would leave the other nodes' tasks running.
fn end_step(id: &str, slurm_conf: Option<OsString>) {
    // This process is still a `slurmstepd`, which is installed in the `sbin` beside `scancel`'s `bin`.
    let beside = std::env::current_exe().unwrap_or_default().with_file_name("../bin/scancel");
    let mut scancel = Command::new(if beside.exists() { beside } else { "scancel".into() });
    scancel.env_clear().envs(slurm_conf.map(|file| ("SLURM_CONF", file)));
    if !scancel.args(["--signal=KILL", id]).status().is_ok_and(|status| status.success()) {
        slurm::log(&format!("steprun: error: cannot end step {id} on its other nodes"));
    }
}

/// `words` are those of a CPU mask, the lowest first.
fn pin(words: &str) -> nix::Result<()> {
    let mask: Vec<u64> = words.split(' ').filter_map(|word| word.parse().ok()).collect();
    // SAFETY: the kernel reads that many bytes of the mask.
    let result = unsafe { libc::sched_setaffinity(0, size_of_val(&*mask), mask.as_ptr().cast()) };
    nix::errno::Errno::result(result).map(drop)
}

/// The helper confines only the process that asks, so the task itself must send the requests.
fn connect(path: &str) -> nix::Result<OwnedFd> {
    let (family, patience) = (AddressFamily::Unix, TimeVal::new(10, 0));
    let helper = socket::socket(family, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
    socket::setsockopt(&helper, sockopt::SendTimeout, &patience)?;
    socket::setsockopt(&helper, sockopt::ReceiveTimeout, &patience)?;
    socket::connect(helper.as_raw_fd(), &UnixAddr::new(path)?).map(|()| helper)
}

/// Whether the helper has done it.
fn ask(helper: &OwnedFd, request: &str) -> bool {
    let mut reply = [0; 64];
    let length = socket::send(helper.as_raw_fd(), request.as_bytes(), MsgFlags::MSG_NOSIGNAL)
        .and_then(|_| socket::recv(helper.as_raw_fd(), &mut reply, MsgFlags::empty()));
    length.is_ok_and(|it| it > 0 && !String::from_utf8_lossy(&reply).contains("\"refused\""))
}
