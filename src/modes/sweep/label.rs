//! Shows the values of a running item to the sweep's owner and to root, and to nobody else.
//!
//! Every user can read the ledger, and an item's values may be secret, as a signed URL is. So an
//! item's record in the ledger has only the item's number. The process that supervises the item's
//! tasks keeps an empty memory file open whose name has the values, and the kernel shows that name
//! in `/proc` only to that process's owner and to root.

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;
use steprun_discover::processes;
use steprun_ledger::StepView;

use crate::spec::{ItemContent, ItemValues};

const NAME_PREFIX: &str = "steprun-item ";
/// The longest name that `memfd_create` accepts.
const MAX_NAME_BYTES: usize = 249;

/// Makes the values of a sweep's item readable to its owner and to root, as the name of a memory
/// file that this process keeps open for as long as it lives.
pub(super) fn attach(item: &ItemValues) {
    if matches!(item.content, ItemContent::Number) {
        return;
    }
    let mut name = format!("{NAME_PREFIX}{}", item.label());
    while name.len() > MAX_NAME_BYTES {
        name.pop();
    }
    // If the memory file cannot be made, `stepctl` shows only the number of the sweep's item, and
    // not its values.
    std::mem::forget(memfd_create(name.as_str(), MFdFlags::MFD_CLOEXEC));
}

/// Gives each running item of a sweep among `steps` a label with its values, such as `lr=0.1`, if
/// this user may read those values.
pub fn reveal(steps: &mut [StepView]) {
    for step in steps.iter_mut().filter(|step| step.label.is_some() && !step.is_waiting) {
        if let Some(label) = step.launcher.and_then(attached_to) {
            step.label = Some(label);
        }
    }
}

fn attached_to(process: Pid) -> Option<String> {
    let names = processes::memory_files_of(process);
    names.iter().find_map(|name| name.strip_prefix(NAME_PREFIX)).map(String::from)
}
