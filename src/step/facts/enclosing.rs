//! A step that a task starts through `env -i`, or in a container, is still inside that task's step.

use steprun_discover::machine::Machine;
use steprun_ledger::EnclosingHolder;

use crate::config::Config;

/// Sets the variables by which a nested step knows its parent, if they have been cleared. The
/// ledger knows what the parent step has, but not how that is divided among its tasks.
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
        // SAFETY: the launcher has one thread.
        #[expect(unsafe_code)]
        unsafe {
            std::env::set_var(name, value)
        };
    }
}
