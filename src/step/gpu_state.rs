//! Is a GPU free? [`GpuState::of`] decides, from the driver's snapshot and the ledger's holds.
//!
//! Use of a GPU is explained only by a step that holds that GPU in this ledger. Any other use
//! counts as a use from outside steprun (an [`Outsider`]), whoever started it and whether or not
//! the driver lists a process for it.

use steprun_discover::machine::activity::{Activity, ComputeMode, GpuProcess, UnlistedMemory};
use steprun_discover::machine::driver::DriverFailure;
use steprun_discover::processes::Process;
use steprun_ledger::GpuHold;
use steprun_plan::message::printable;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;

use crate::render::logger::user_name;

/// The program name of NVIDIA's MPS server. The server outlasts its clients and keeps a context on every
/// GPU that they have used, so its presence does not make a GPU busy.
const MPS_SERVER: &str = "nvidia-cuda-mps";

/// The programs that count as the desktop, and not as users of a GPU, however much memory they take.
const DISPLAY_SERVERS: [&str; 6] =
    ["X", "Xorg", "Xwayland", "gnome-shell", "kwin_x11", "kwin_wayland"];

/// A GPU with less memory in use than this is idle. An X server takes 4M of cards with no screen.
const IDLE_BYTES: u64 = 32 << 20;

/// The size of a small CUDA context. A GPU that lists no process, but has this much memory in use
/// and is at least `BUSY_PERCENT` busy, is used by a process outside steprun that cannot be seen
/// from here.
const CONTEXT_BYTES: u64 = 128 << 20;
const BUSY_PERCENT: u64 = 30;

pub enum GpuState {
    /// The driver says that the GPU cannot be used, for this reason.
    Faulty(String),
    /// The GPU driver did not answer a query about the GPU, for this reason.
    Unchecked(String),
    Sound(GpuUse),
}

/// Who is using a GPU that has no fault.
#[derive(Default)]
pub struct GpuUse {
    pub is_held: bool,
    pub outsiders: Vec<Outsider>,
    /// Whether the GPU's compute mode allows only one process, so that no step can share the GPU.
    pub is_exclusive: bool,
    /// Whether the GPU is free, but has a little memory in use, as by a desktop. A step gets such a
    /// GPU only after the GPUs that are completely idle.
    pub is_barely_used: bool,
}

/// A use of a GPU by something other than a step that holds the GPU. A field is `None` if neither the
/// driver nor `/proc` tells it.
pub struct Outsider {
    /// The process id that the GPU driver reports. If steprun runs in a container, this may be an
    /// id in the host's PID namespace.
    pub pid: Option<u32>,
    pub uid: Option<u32>,
    pub program: Option<String>,
    pub bytes: Option<u64>,
}

impl GpuState {
    /// Decides from the driver's `activity` whether `gpu` is faulty, free or in use. `holds` says
    /// which steps have reserved which of the node's GPUs.
    pub fn of(
        gpu: NodeIndex,
        activity: &Result<Activity, DriverFailure>,
        holds: &[GpuHold],
    ) -> Self {
        match activity {
            Err(failure @ DriverFailure::Unanswered(_)) => Self::Unchecked(one_line(failure)),
            Err(failure) => Self::Faulty(one_line(failure)),
            Ok(activity) => {
                if let Some(fault) = activity.fault() {
                    return Self::Faulty(fault.into());
                }
                let holds: Vec<&GpuHold> = holds.iter().filter(|hold| hold.gpu == gpu).collect();
                Self::Sound(GpuUse::of(activity, &holds))
            }
        }
    }

    pub fn is_free(&self) -> bool {
        matches!(self, Self::Sound(used) if !used.is_held && used.outsiders.is_empty())
    }

    pub fn outsiders(&self) -> &[Outsider] {
        match self {
            Self::Sound(used) => &used.outsiders,
            _ => &[],
        }
    }
}

fn one_line(failure: &DriverFailure) -> String {
    failure.to_string().replace('\n', "; ")
}

/// To whom a process on a GPU belongs.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Holder,
    MpsServer,
    Desktop,
    Outsider,
    /// `/proc` does not show the process, so it may or may not belong to a step that holds the GPU.
    Unknown,
}

impl GpuUse {
    fn of(activity: &Activity, holds: &[&GpuHold]) -> Self {
        let mut owners: Vec<Owner> =
            activity.processes.iter().map(|process| owner_of(process, activity, holds)).collect();
        // Small graphics programs count as the desktop only while their total GPU memory is small.
        // So a simulator's many small workers make the GPU busy.
        let is_crowded = bytes_of(Owner::Desktop, activity, &owners) > activity.desktop_bytes();
        let mut outsiders = Vec::new();
        for (process, owner) in activity.processes.iter().zip(&mut owners) {
            let is_outsider = match *owner {
                Owner::Desktop => is_crowded && !is_display_server(process),
                Owner::Unknown => holds.is_empty(),
                other => other == Owner::Outsider,
            };
            if is_outsider {
                *owner = Owner::Outsider;
                outsiders.push(Outsider::of(process));
            }
        }
        if let Some(bytes) = unexplained_bytes(activity, &owners, holds) {
            outsiders.push(Outsider { pid: None, uid: None, program: None, bytes: Some(bytes) });
        }
        let idle_bytes = IDLE_BYTES + bytes_of(Owner::MpsServer, activity, &owners);
        let used_bytes = listed_bytes(activity).saturating_add(unlisted_bytes(activity));
        Self {
            is_held: !holds.is_empty(),
            // Exclusive compute mode allows one process on the GPU. If that process is NVIDIA's MPS
            // server, its clients can still share the GPU through it.
            is_exclusive: activity.compute_mode == ComputeMode::Exclusive
                && !owners.contains(&Owner::MpsServer),
            is_barely_used: holds.is_empty() && outsiders.is_empty() && used_bytes >= idle_bytes,
            outsiders,
        }
    }
}

fn owner_of(process: &GpuProcess, activity: &Activity, holds: &[&GpuHold]) -> Owner {
    let is_small_graphics = activity.is_small_graphics(process);
    let Some(found) = process.identify() else {
        return if is_small_graphics { Owner::Desktop } else { Owner::Unknown };
    };
    if found.runs(MPS_SERVER) {
        Owner::MpsServer
    } else if is_of_a_holder(found, holds) {
        Owner::Holder
    } else if is_small_graphics || is_display_server(process) {
        Owner::Desktop
    } else {
        Owner::Outsider
    }
}

/// Whether `process` or one of its ancestors belongs to a step that holds the GPU. Ancestors count
/// because a nested step or `su` replaces the `RLIMIT_LOCKS` value by which a step's processes are
/// recognised.
fn is_of_a_holder(process: Process, holds: &[&GpuHold]) -> bool {
    !holds.is_empty()
        && process.with_ancestors().any(|it| holds.iter().any(|hold| hold.has_process(it.id)))
}

fn is_display_server(process: &GpuProcess) -> bool {
    process.is_graphics
        && process.identify().is_some_and(|it| DISPLAY_SERVERS.contains(&it.program.as_str()))
}

fn sum_of_bytes<'a>(processes: impl Iterator<Item = &'a GpuProcess>) -> u64 {
    processes.filter_map(|process| process.bytes).fold(0, u64::saturating_add)
}

fn bytes_of(owner: Owner, activity: &Activity, owners: &[Owner]) -> u64 {
    let owned = activity.processes.iter().zip(owners).filter(|(_, it)| **it == owner);
    sum_of_bytes(owned.map(|(process, _)| process))
}

fn listed_bytes(activity: &Activity) -> u64 {
    sum_of_bytes(activity.processes.iter())
}

fn unlisted_bytes(activity: &Activity) -> u64 {
    if activity.unlisted_memory == UnlistedMemory::MayBeCache {
        return 0;
    }
    activity.used_bytes.unwrap_or(0).saturating_sub(listed_bytes(activity))
}

/// Returns how much of a GPU's used memory neither a known process nor a step's hold accounts for,
/// or `None` if that is too little to mean that a process outside steprun is using the GPU.
fn unexplained_bytes(activity: &Activity, owners: &[Owner], holds: &[&GpuHold]) -> Option<u64> {
    // If a step holds the whole GPU, all the memory in use on that GPU may be the step's own, and
    // none of it points to a process outside steprun. This then returns `None`.
    let parts: Vec<Bytes> = holds.iter().map(|hold| hold.part).collect::<Option<_>>()?;
    let held = parts.iter().map(|part| part.0).fold(0, u64::saturating_add);
    let room_in_parts = held.saturating_sub(bytes_of(Owner::Holder, activity, owners));
    let unexplained = unlisted_bytes(activity)
        .saturating_add(bytes_of(Owner::Unknown, activity, owners))
        .saturating_sub(room_in_parts);
    let is_busy_for_no_reason = owners.is_empty()
        && holds.is_empty()
        && activity.busy_percent.is_some_and(|percent| percent >= BUSY_PERCENT);
    let least = match activity.unlisted_memory {
        UnlistedMemory::MayBeDesktop => activity.desktop_bytes(),
        _ if is_busy_for_no_reason => CONTEXT_BYTES,
        _ => activity.small_bytes(),
    };
    (unexplained >= least).then_some(unexplained)
}

impl Outsider {
    fn of(process: &GpuProcess) -> Self {
        let found = process.identify();
        Self {
            pid: Some(process.pid),
            uid: found.as_ref().and_then(Process::real_uid),
            program: found.map(|it| it.program),
            bytes: process.bytes,
        }
    }

    /// Describes this process, which uses a GPU from outside steprun, for a message, as in
    /// `ada's python, process 4242, 9G`.
    pub fn text(&self) -> String {
        let who = match (self.pid, self.uid, &self.program) {
            (Some(pid), Some(uid), Some(program)) => {
                format!("{}'s {}, process {pid}", user_name(uid), printable(program))
            }
            (Some(pid), ..) => format!("process {pid}"),
            (None, ..) => "a process that cannot be seen from here".into(),
        };
        match self.bytes {
            Some(bytes) => format!("{who}, {}", Bytes(bytes).rounded()),
            None => who,
        }
    }
}
