//! Finds the step that encloses this steprun when the environment no longer names it, as when a task
//! runs steprun through `env -i` or in a container.

use steprun_discover::machine::Machine;
use steprun_ledger::EnclosingHolder;

use crate::config::Config;

/// Sets `STEPRUN_STEP_ID` and the other variables by which a nested step knows its parent, if they have
/// been cleared. They then describe the whole parent step, because the ledger does not record what
/// each of the parent's tasks has.
pub fn restore_variables(config: &Config, node: &Machine) {
    if !node.live || std::env::var_os("STEPRUN_STEP_ID").is_some() {
        return;
    }
    let Some(holder) = EnclosingHolder::find(config.state_dir.as_deref(), node) else { return };
    let host = nix::unistd::gethostname().unwrap_or_default();
    let gpus: Vec<String> = holder.uses.gpus.iter().map(ToString::to_string).collect();
    let mut variables = vec![
        ("STEPRUN_STEP_ID", holder.step_id),
        ("STEPRUN_JOB_ID", holder.job.unwrap_or_default()),
        ("STEPRUN_CPUS", holder.uses.cpus.to_string()),
        ("STEPRUN_GPUS", gpus.join(",")),
        ("STEPRUN_CONTEXT", format!("host={}{}", host.display(), holder.lineage)),
    ];
    if holder.uses.memory.0 > 0 {
        variables.push(("STEPRUN_MEMORY", holder.uses.memory.to_string()));
    }
    for (name, value) in variables {
        // SAFETY: this process has one thread.
        #[expect(unsafe_code)]
        unsafe {
            std::env::set_var(name, value)
        };
    }
}
