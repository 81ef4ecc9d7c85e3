//! All that a step is planned from: the site's config, the node, the job and the request.

mod enclosing;
mod gpus;

use std::path::Path;

use anyhow::{Context, Result};
use nix::unistd::getuid;
use steprun_discover::input::{FileKind, read_text, text_of};
use steprun_discover::job::{AllocationFile, CpuSource, Job};
use steprun_discover::machine::{Machine, driver};
use steprun_helper::call::Configs;
use steprun_plan::message::{Notice, RefusalKind};
use steprun_plan::policy::Outsiders;
use steprun_plan::request::Request;
use steprun_plan::{Enforceable, Inputs};

use crate::config::Config;
use crate::exit::refused;
use crate::multinode::outer::{self, SrunHandoff};
use crate::spec::{Mpi, StepSpec};
use crate::step::user::User;

/// The file of `--allocation`, and its `user`. `read` is its bytes, if root has read them.
pub fn read_allocation(
    path: Option<&Path>,
    read: Option<&[u8]>,
) -> Result<(Option<AllocationFile>, Option<User>)> {
    let Some(path) = path else { return Ok((None, None)) };
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    let text = match read {
        Some(bytes) => {
            text_of(bytes, FileKind::ALLOCATION).with_context(|| format!("cannot read {name}"))
        }
        None => read_text(path, FileKind::ALLOCATION),
    };
    let parse = |text: String| {
        let file = AllocationFile::named(name.clone(), &text);
        let both = file.and_then(|file| Ok((Some(file), User::in_allocation(&text)?)));
        both.with_context(|| format!("bad allocation in {name}"))
    };
    text.and_then(parse).map_err(refused(RefusalKind::BadJob))
}

pub struct Facts {
    pub config: Config,
    pub node: Machine,
    pub allocation: Job,
    pub request: Request,
    /// Whom a manager has called us for.
    pub user: Option<User>,
    /// Whether the step's keeper will measure its GPUs while it runs.
    pub is_metered: bool,
    /// False in a manager's job, whose GPUs are its own whatever else runs on them.
    pub can_have_outsiders: bool,
    /// Kept for finding the job again.
    file: Option<AllocationFile>,
}

impl Facts {
    /// Leaves the driver process running for admission, which ends it. A caller that execs without
    /// being admitted must call `driver::release`.
    pub fn gather(
        spec: &StepSpec,
        file: Option<AllocationFile>,
        user: Option<User>,
        from_root: Option<&Configs>,
        handoff: Option<&SrunHandoff>,
    ) -> Result<Self> {
        driver::keep();
        Self::read(spec, file, user, from_root, handoff).inspect_err(|_| driver::release())
    }

    /// For a step that has been admitted: ends the driver process, unless the keeper will need it.
    pub fn finish_with_driver(&self) {
        if self.is_metered {
            driver::leave_for_meter();
        } else {
            driver::release();
        }
    }

    fn read(
        spec: &StepSpec,
        file: Option<AllocationFile>,
        user: Option<User>,
        from_root: Option<&Configs>,
        handoff: Option<&SrunHandoff>,
    ) -> Result<Self> {
        let (logger, bad_node) = (spec.logger(), refused(RefusalKind::BadNode));
        let config =
            load_config(spec, user.as_ref(), from_root).map_err(refused(RefusalKind::BadConfig))?;
        let gpus = config.gpus.as_deref();
        let (node, cpu_source) = match &spec.inputs.topology {
            Some(path) => (Machine::load(path), CpuSource::Described),
            None if spec.parallel.per_rank => {
                (Machine::discover_quickly(gpus), outer::cpu_source())
            }
            None => (Machine::discover_quickly(gpus), CpuSource::Process),
        };
        let node = node.map_err(&bad_node)?;
        if user.is_none() && handoff.is_none() {
            enclosing::restore_variables(&config, &node);
        }
        if cpu_source == CpuSource::Described && gpus.is_some_and(|gpus| !gpus.is_empty()) {
            logger.say(&Notice::note(
                "the config's [[gpu]] entries do not apply to a described node",
            ));
        }
        let on = |node| {
            Self::on_node(
                spec,
                config.clone(),
                node,
                (file.clone(), user.clone()),
                cpu_source,
                handoff,
            )
        };
        let has_late_gpus = node.has_late_gpus;
        let mut facts = on(node);
        // Only a step that cannot do without a slow GPU waits for it.
        if has_late_gpus && facts.as_ref().ok().is_none_or(gpus::needs_faulty_gpus) {
            facts = on(Machine::discover(gpus).map_err(bad_node)?);
        }
        let mut facts = facts?;
        let outcome = gpus::learn_of_gpus(&mut facts, spec);
        // The caller of a step that was handed over has said these things already.
        let is_handed_over = handoff.is_some_and(|handoff| handoff.caller.is_some());
        if !spec.parallel.per_rank && !is_handed_over {
            logger.say_all(facts.node.notices.iter().chain(&facts.allocation.notices));
        }
        Ok(outcome.map(|()| facts)?)
    }

    fn on_node(
        spec: &StepSpec,
        config: Config,
        mut node: Machine,
        (file, user): (Option<AllocationFile>, Option<User>),
        cpu_source: CpuSource,
        handoff: Option<&SrunHandoff>,
    ) -> Result<Self> {
        if node.gpus.iter().any(|gpu| node.nvml_knows(gpu)) {
            node.nvml.cache_directory =
                steprun_ledger::state_directory(config.state_dir.as_deref());
        }
        let found = Job::find(&node, file.clone(), cpu_source);
        let mut allocation = found.map_err(refused(RefusalKind::BadJob))?;
        if let Some(handoff) = handoff {
            handoff.restore_defaults(&mut allocation);
        }
        let mut request = spec.placement.request(&allocation.inherited)?;
        request.opens_gpu_by_rank = spec.parallel.mpi == Mpi::Torch;
        if request.nic_bind.is_some() {
            node.learn_nics().map_err(refused(RefusalKind::BadNode))?;
        }
        let is_metered = spec.step.report || config.report || request.gpu_part.is_some();
        let can_have_outsiders = matches!(allocation.manager, None | Some("container"));
        Ok(Self { config, node, allocation, request, user, is_metered, can_have_outsiders, file })
    }

    /// In a sweep, before each item is forked: has the items use the sweep's one driver process.
    pub fn share_driver(&self) {
        if self.node.has_late_gpus || self.allocation.gpus.iter().any(|&it| self.node.can_watch(it))
        {
            driver::share();
        }
    }

    /// In a sweep's item: reads the node again if a GPU was too slow to answer when the sweep began.
    /// The driver process pauses between its tries of such a GPU, so most items do not wait for it.
    pub fn with_late_gpus_tried_again(
        &self,
        spec: &StepSpec,
        handoff: Option<&SrunHandoff>,
    ) -> Option<Self> {
        if !self.node.has_late_gpus {
            return None;
        }
        let node = Machine::discover_quickly(self.config.gpus.as_deref()).ok()?;
        self.on_node_read_again(node, spec, handoff)
    }

    /// Reads the node again, and gives each GPU the driver's whole timeout to answer.
    pub fn with_late_gpus_awaited(
        &self,
        spec: &StepSpec,
        handoff: Option<&SrunHandoff>,
    ) -> Option<Self> {
        let node = Machine::discover(self.config.gpus.as_deref()).ok()?;
        self.on_node_read_again(node, spec, handoff)
    }

    fn on_node_read_again(
        &self,
        node: Machine,
        spec: &StepSpec,
        handoff: Option<&SrunHandoff>,
    ) -> Option<Self> {
        let source = (self.file.clone(), self.user.clone());
        let config = self.config.clone();
        let mut facts =
            Self::on_node(spec, config, node, source, CpuSource::Process, handoff).ok()?;
        gpus::learn_of_gpus(&mut facts, spec).ok()?;
        Some(facts)
    }

    /// Whether admission may ask the driver about the job's GPUs.
    pub fn may_ask_driver(&self) -> bool {
        self.config.gres.outsiders == Outsiders::Avoid
            && self.allocation.gpus.iter().any(|&gpu| self.node.can_watch(gpu))
    }

    /// For a caller that has found the node and the job itself.
    pub fn new(spec: &StepSpec, config: Config, node: Machine, allocation: Job) -> Result<Self> {
        let request = spec.placement.request(&[])?;
        // Where the manager only counts GPUs, the job chooses among all the node's.
        let can_have_outsiders = !allocation.names_gpus;
        let mut facts = Self {
            config,
            node,
            allocation,
            request,
            user: None,
            is_metered: false,
            can_have_outsiders,
            file: None,
        };
        driver::keep();
        gpus::learn_of_gpus(&mut facts, spec).inspect_err(|_| driver::release())?;
        Ok(facts)
    }

    /// `request` is this node's part of [`Self::request`].
    pub fn inputs<'a>(&'a self, request: &'a Request, enforceable: &'a Enforceable) -> Inputs<'a> {
        let Self { config, node, allocation, .. } = self;
        Inputs { node, allocation, policy: config, request, enforceable }
    }

    pub fn uid(&self) -> u32 {
        self.user.as_ref().map_or(getuid().as_raw(), |user| user.identity.uid)
    }
}

fn load_config(
    spec: &StepSpec,
    user: Option<&User>,
    from_root: Option<&Configs>,
) -> Result<Config> {
    let file = spec.inputs.config.as_deref();
    let mut config = match from_root {
        Some(files) => Config::load_from_root(files)?,
        None => Config::load(file, spec.inputs.topology.is_some())?,
    };
    if let Some(user) = user {
        config.apply_variables(|name| user.env.get(name).map(Into::into))?;
    }
    if spec.parallel.mpi == Mpi::Torch && spec.policy.gpu_visible.is_none() {
        config.apply_flag("gres.visible", "--mpi=torch", Some("step"))?;
    }
    config.apply_flags(&spec.policy)?;
    config.confine.required &= spec.inputs.topology.is_none();
    Ok(config)
}
