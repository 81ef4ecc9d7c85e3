//! Gathers everything that a step is planned from: the site's config, the node, the job and the
//! request.

mod enclosing;
mod gpus;
mod job_defaults;

use std::path::Path;

use anyhow::Result;
use nix::unistd::getuid;
use steprun_discover::job::{AllocationFile, CpuSource, Job};
use steprun_discover::machine::{Machine, driver};
use steprun_helper::call::Configs;
use steprun_plan::message::Notice;
use steprun_plan::policy::Outsiders;
use steprun_plan::request::Request;
use steprun_plan::{Enforceable, Inputs};

pub use self::job_defaults::JobDefaults;
use crate::config::Config;
use crate::spec::{Mpi, StepSpec};
use crate::step::user::User;

/// Parses the file of `--allocation`, and the `user` object in it. When a resource manager calls
/// steprun as root for a user, the file was read before root's rights were dropped, and
/// `read_by_root` holds its bytes.
pub fn read_allocation(
    path: Option<&Path>,
    read_by_root: Option<&[u8]>,
) -> Result<(Option<AllocationFile>, Option<User>)> {
    let Some(path) = path else { return Ok((None, None)) };
    let (file, text) = AllocationFile::read(path, read_by_root)?;
    let user = User::in_allocation(&text).map_err(|error| file.refusal(error))?;
    Ok((Some(file), user))
}

/// The sources from which steprun reads a step's job, apart from environment variables and the
/// kernel.
#[derive(Clone)]
pub struct JobSources {
    /// The file of `--allocation`, which describes the job's resources.
    pub file: Option<AllocationFile>,
    /// The user for whom a resource manager has called steprun as root.
    pub user: Option<User>,
    /// Where to read which CPUs the job has.
    pub cpus: CpuSource,
    /// In a steprun that `srun` has started: the job's default flags and memory size, as the job's
    /// batch script saw them.
    pub defaults: Option<JobDefaults>,
}

/// The config, node, job and request from which steps are planned, read once for a step or for a
/// whole sweep.
pub struct Facts {
    pub config: Config,
    pub node: Machine,
    pub allocation: Job,
    pub request: Request,
    /// The user for whom a resource manager has called steprun as root.
    pub user: Option<User>,
    /// Whether the step's GPUs are measured while it runs, for `--report` or to keep the step
    /// within the GPU memory that it has reserved.
    pub is_metered: bool,
    /// Whether a process that steprun did not start makes a GPU busy. It does not in a manager's
    /// job, whose GPUs are its own whatever else runs on them.
    pub can_have_outsiders: bool,
    /// Where the job is described. This is kept so that the job can be found again, if steprun
    /// reads the node again because a GPU was slow to answer.
    sources: Option<JobSources>,
}

impl Facts {
    /// Reads the config, the node and the job. Notes about the node and the job are printed if
    /// `prints_notices` is set. `configs_from_root` are the config files that were read as root,
    /// when a resource manager calls steprun for a user.
    ///
    /// The child process that calls the GPU driver is left running, and admission ends it. A caller
    /// that execs without being admitted must call `driver::release`.
    pub fn gather(
        spec: &StepSpec,
        sources: JobSources,
        configs_from_root: Option<&Configs>,
        prints_notices: bool,
    ) -> Result<Self> {
        driver::keep();
        let facts = Self::read(spec, sources, configs_from_root, prints_notices);
        if facts.is_err() {
            driver::release();
        }
        facts
    }

    /// Builds the planner's inputs for `steprun-starter`, which has read the node and the job
    /// itself.
    pub fn for_starter(
        spec: &StepSpec,
        request: Request,
        config: Config,
        node: Machine,
        allocation: Job,
    ) -> Result<Self> {
        let mut facts = Self {
            request,
            // If the resource manager gives the job only a number of GPUs, and does not say which,
            // the job chooses among all the node's, and must avoid those that are in use.
            can_have_outsiders: !allocation.names_gpus,
            config,
            node,
            allocation,
            user: None,
            is_metered: false,
            sources: None,
        };
        driver::keep();
        if let Err(refusal) = gpus::learn_of_gpus(&mut facts, spec) {
            driver::release();
            return Err(refusal.into());
        }
        Ok(facts)
    }

    fn read(
        spec: &StepSpec,
        sources: JobSources,
        configs_from_root: Option<&Configs>,
        prints_notices: bool,
    ) -> Result<Self> {
        let logger = spec.logger();
        let config = load_config(spec, sources.user.as_ref(), configs_from_root)?;
        let configured_gpus = config.gpus.as_deref();
        let node = match &spec.inputs.topology {
            Some(path) => Machine::load(path)?,
            None => Machine::discover_quickly(configured_gpus)?,
        };
        if sources.user.is_none() && sources.defaults.is_none() {
            enclosing::restore_variables(&config, &node);
        }
        if spec.inputs.topology.is_some() && configured_gpus.is_some_and(|gpus| !gpus.is_empty()) {
            let text = "the config's [[gpu]] entries do not apply to a described node";
            logger.say(&Notice::note(text));
        }

        let has_late_gpus = node.has_late_gpus;
        let mut facts = Self::on_node(spec, config.clone(), node, &sources);
        // A GPU that was slow to answer counts as faulty so far. Only a step that cannot do without
        // that GPU reads the node again, with the driver's full timeout.
        if has_late_gpus && facts.as_ref().ok().is_none_or(gpus::needs_faulty_gpus) {
            let node = Machine::discover(configured_gpus)?;
            facts = Self::on_node(spec, config, node, &sources);
        }
        let mut facts = facts?;

        // Notes and warnings about the node and the job are printed before any refusal, since they
        // often explain it.
        let outcome = gpus::learn_of_gpus(&mut facts, spec);
        if prints_notices {
            logger.say_all(facts.notices());
        }
        outcome?;
        Ok(facts)
    }

    /// Finds the job on `node`, and works out the step's request in that job.
    fn on_node(
        spec: &StepSpec,
        config: Config,
        mut node: Machine,
        sources: &JobSources,
    ) -> Result<Self> {
        if node.gpus.iter().any(|gpu| node.nvml_knows(gpu)) {
            node.nvml.cache_directory =
                steprun_ledger::state_directory(config.state_dir.as_deref());
        }
        let mut allocation = Job::find(&node, sources.file.clone(), sources.cpus)?;
        if let Some(defaults) = &sources.defaults {
            defaults.restore(&mut allocation);
        }
        let mut request = spec.placement.request(&allocation.inherited)?;
        request.opens_gpu_by_rank = spec.parallel.mpi == Mpi::Torch;
        if request.nic_bind.is_some() {
            node.learn_nics()?;
        }
        Ok(Self {
            is_metered: spec.step.report || config.report || request.gpu_part.is_some(),
            can_have_outsiders: matches!(allocation.manager, None | Some("container")),
            user: sources.user.clone(),
            sources: Some(sources.clone()),
            config,
            node,
            allocation,
            request,
        })
    }

    /// Returns the notes and warnings that reading the node and the job has produced.
    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.node.notices.iter().chain(&self.allocation.notices)
    }

    /// Ends the child process that calls the GPU driver, unless the step's GPUs are to be measured.
    pub fn finish_with_driver(&self) {
        if self.is_metered {
            driver::leave_for_meter();
        } else {
            driver::release();
        }
    }

    /// Lets the processes that a sweep forks from now on share the sweep's one GPU driver process.
    pub fn share_driver(&self) {
        let has_gpus_to_watch = self.allocation.gpus.iter().any(|&gpu| self.node.can_watch(gpu));
        if self.node.has_late_gpus || has_gpus_to_watch {
            driver::share();
        }
    }

    /// For a sweep's item: reads the node again if a GPU was too slow to answer when the sweep
    /// began. The child that calls the GPU driver queries such a GPU only now and then, so most
    /// items do not wait for an answer.
    pub fn with_late_gpus_tried_again(&self, spec: &StepSpec) -> Option<Self> {
        if !self.node.has_late_gpus {
            return None;
        }
        let node = Machine::discover_quickly(self.config.gpus.as_deref()).ok()?;
        self.on_node_read_again(node, spec)
    }

    /// Reads the node again, and gives each GPU the driver's full timeout to answer.
    pub fn with_late_gpus_awaited(&self, spec: &StepSpec) -> Option<Self> {
        let node = Machine::discover(self.config.gpus.as_deref()).ok()?;
        self.on_node_read_again(node, spec)
    }

    fn on_node_read_again(&self, node: Machine, spec: &StepSpec) -> Option<Self> {
        let sources = self.sources.as_ref()?;
        let mut facts = Self::on_node(spec, self.config.clone(), node, sources).ok()?;
        gpus::learn_of_gpus(&mut facts, spec).ok()?;
        Some(facts)
    }

    /// Whether steprun, in choosing a step's GPUs, may ask the GPU driver about the health and use
    /// of the job's GPUs.
    pub fn may_ask_driver(&self) -> bool {
        self.config.gres.outsiders == Outsiders::Avoid
            && self.allocation.gpus.iter().any(|&gpu| self.node.can_watch(gpu))
    }

    /// Returns the planner's inputs. `request` is the part of the step's request that falls on this node.
    pub fn inputs<'a>(&'a self, request: &'a Request, enforceable: &'a Enforceable) -> Inputs<'a> {
        let Self { config, node, allocation, .. } = self;
        Inputs { node, allocation, policy: config, request, enforceable }
    }

    /// Returns the uid that the step's tasks run as.
    pub fn uid(&self) -> u32 {
        match &self.user {
            Some(user) => user.identity.uid,
            None => getuid().as_raw(),
        }
    }
}

/// Loads the config files, and applies the variables and flags that override them.
fn load_config(
    spec: &StepSpec,
    user: Option<&User>,
    configs_from_root: Option<&Configs>,
) -> Result<Config> {
    let is_described = spec.inputs.topology.is_some();
    let mut config = match configs_from_root {
        Some(files) => Config::load_from_root(files)?,
        None => Config::load(spec.inputs.config.as_deref(), is_described)?,
    };
    if let Some(user) = user {
        config.apply_variables(|name| user.env.get(name).map(Into::into))?;
    }
    if spec.parallel.mpi == Mpi::Torch && spec.policy.gpu_visible.is_none() {
        config.apply_flag("gres.visible", "--mpi=torch", Some("step"))?;
    }
    config.apply_flags(&spec.policy)?;
    // No cgroup can be made on a node that is only described in a `--topology` file, and that is no
    // reason to refuse its plan.
    if is_described {
        config.confine.required = false;
    }
    Ok(config)
}
