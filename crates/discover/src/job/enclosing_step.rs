//! Nested steps. When a task of one step runs steprun again, that task's CPUs and GPUs are the
//! allocation of the inner step.

use steprun_plan::message::Refusal;
use steprun_plan::node::visibility::SELECTORS;
use steprun_plan::node::{NodeIndex, named_gpus};
use steprun_plan::units::{Bytes, CpuSet};

use super::Context;
use super::grant::{Grant, gpu_at};
use super::kernel::Kernel;
use super::managers::SurroundingJob;
use super::variables::numbers;
use crate::fact::Fact;
use crate::machine::inherited::inherited;

/// The step whose task started this process, and what that task was given.
pub struct EnclosingStep {
    id: String,
    job: Option<Fact<String>>,
    cpus: Fact<CpuSet>,
    gpus: Fact<Vec<NodeIndex>>,
    /// Whether `gpus` includes GPUs that the enclosing task's `CUDA_VISIBLE_DEVICES` and the like
    /// leave out. If so, those variables must not take GPUs from the nested step.
    is_widened: bool,
    memory: Option<Fact<Bytes>>,
}

/// Returns the value of `STEPRUN_CONTEXT`: a word that names the host, and a word for each
/// manager's job that this process is in.
pub fn surroundings_of(kernel: &Kernel, jobs: &[SurroundingJob]) -> String {
    let mut words = vec![format!("host={}", kernel.host)];
    for job in jobs {
        words.push(format!("{}={}", job.manager.name, job.job_key));
    }
    words.join(" ")
}

/// Returns the GPUs that the enclosing step left out of `CUDA_VISIBLE_DEVICES` and the like only
/// because other users' steps had reserved those GPUs. There are none if the task has since chosen
/// GPUs itself, by changing those variables.
fn left_out_gpus(
    Context { node, kernel, variables }: Context,
    recorded: &str,
    task_gpus: &[NodeIndex],
) -> Result<Vec<NodeIndex>, Refusal> {
    let indices =
        recorded.split(' ').filter_map(|word| word.strip_prefix("left_out=")?.parse().ok());
    let left_out: Vec<NodeIndex> =
        indices.map(NodeIndex).filter(|gpu| kernel.gpus.contains(gpu)).collect();
    if left_out.is_empty() {
        return Ok(left_out);
    }
    let is_unchanged =
        inherited(node, &kernel.gpus, &|name| variables.raw(name))?.is_none_or(|(shown, _)| {
            shown.len() == task_gpus.len() && shown.iter().all(|gpu| task_gpus.contains(gpu))
        });
    Ok(if is_unchanged { left_out } else { Vec::new() })
}

impl EnclosingStep {
    /// Reads the enclosing step from the `STEPRUN_*` variables, if this process is in a step's
    /// task.
    pub fn find(
        Context { node, kernel, variables }: Context,
        surroundings: &str,
    ) -> Result<Option<Self>, Refusal> {
        let Some(id) = variables.get("STEPRUN_STEP_ID") else { return Ok(None) };
        // `sbatch` and `qsub -V` copy a task's `STEPRUN_*` variables into a new job, where they
        // mean nothing. So the variables count only if `STEPRUN_CONTEXT` names this host and every
        // job that this process is in. `STEPRUN_CONTEXT` may also name other jobs, whose variables
        // `--export` has removed.
        let recorded =
            variables.get("STEPRUN_CONTEXT").unwrap_or_else(|| surroundings_of(kernel, &[]));
        if surroundings.split(' ').any(|word| !recorded.split(' ').any(|known| known == word)) {
            return Ok(None);
        }
        let cpus = variables.parse("STEPRUN_CPUS")?.ok_or_else(|| {
            Refusal::bad_job(format!("this is a task of step {id}, but STEPRUN_CPUS is not set"))
                .remedy("keep a task's STEPRUN_* variables for the steps that it starts")
        })?;
        let gpus = variables.read("STEPRUN_GPUS", |list| {
            numbers(list)?.into_iter().map(|index| gpu_at(node, index)).collect()
        });
        let gpus = gpus.map_err(|refusal| {
            refusal.remedy(
                "give this step the outer one's --config, or export STEPRUN_CONFIG for both",
            )
        })?;
        let mut gpus = gpus.unwrap_or_else(|| Fact::new(Vec::new(), "STEPRUN_GPUS"));
        let left_out = left_out_gpus(Context { node, kernel, variables }, &recorded, &gpus.value)?;
        gpus.value.extend(&left_out);
        Ok(Some(Self {
            id,
            job: variables.text("STEPRUN_JOB_ID"),
            cpus,
            gpus,
            is_widened: !left_out.is_empty(),
            memory: variables.parse("STEPRUN_MEMORY")?,
        }))
    }

    /// Returns the enclosing task's CPUs, GPUs and memory as all that the nested step may use.
    pub fn grant(self, manager: Option<&'static str>) -> Grant {
        Grant {
            manager,
            job: self.job,
            cpus: Some(self.cpus),
            gpus: Some(self.gpus),
            memory: self.memory,
            within_task: true,
            ignored_variables: if self.is_widened { SELECTORS.into() } else { Vec::new() },
            parent_step: Some(self.id),
            ..Grant::default()
        }
    }

    /// Confines what an `--allocation` file grants to the CPUs, GPUs and memory of the task that
    /// started this steprun. A nested step that reached outside its task would wait forever for
    /// CPUs or GPUs that its own parent step has reserved.
    pub fn narrow(self, mut file: Grant) -> Result<Grant, Refusal> {
        if self.is_widened {
            file.ignored_variables.extend(SELECTORS);
        }
        if let Some(Fact { value: gpus, source }) = &file.gpus
            && gpus.iter().any(|gpu| !self.gpus.value.contains(gpu))
        {
            let granted = named_gpus(gpus);
            let ours = named_gpus(&self.gpus.value);
            return Err(Refusal::bad_job(format!(
                "{source} gives {granted}, but the task that started this step has {ours}"
            )));
        }
        Ok(Grant {
            job: self.job,
            within_task: file.cpus.is_none(),
            cpus: file.cpus.or(Some(self.cpus)),
            gpus: file.gpus.or(Some(self.gpus)),
            memory: file.memory.into_iter().chain(self.memory).min_by_key(|memory| memory.value),
            parent_step: Some(self.id),
            ..file
        })
    }
}
