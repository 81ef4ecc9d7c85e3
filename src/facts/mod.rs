//! All that a step is planned from: the site's config, the node, the job and the request.

mod gpus;

use std::path::Path;

use anyhow::{Context, Result};
use nix::unistd::getuid;
use steprun_discover::input::{FileKind, read_text, text_of};
use steprun_discover::job::{AllocationFile, CpuSource, Job};
use steprun_discover::machine::Machine;
use steprun_helper::call::Configs;
use steprun_plan::message::{Notice, RefusalKind};
use steprun_plan::request::Request;
use steprun_plan::{Enforceable, Inputs};

use crate::config::Config;
use crate::exit::refused;
use crate::options::{Mpi, Options};
use crate::outer::{self, SrunHandoff};
use crate::user::User;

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
}

impl Facts {
    pub fn gather(
        options: &Options,
        file: Option<AllocationFile>,
        user: Option<User>,
        from_root: Option<&Configs>,
        handoff: Option<&SrunHandoff>,
    ) -> Result<Self> {
        let (logger, bad_node) = (options.logger(), refused(RefusalKind::BadNode));
        let config = load_config(options, user.as_ref(), from_root)
            .map_err(refused(RefusalKind::BadConfig))?;
        let gpus = config.gpus.as_deref();
        let (node, cpu_source) = match &options.inputs.topology {
            Some(path) => (Machine::load(path), CpuSource::Described),
            None if options.parallel.per_rank => {
                (Machine::discover_quickly(gpus), outer::cpu_source())
            }
            None => (Machine::discover_quickly(gpus), CpuSource::Process),
        };
        let node = node.map_err(&bad_node)?;
        if cpu_source == CpuSource::Described && gpus.is_some_and(|gpus| !gpus.is_empty()) {
            logger.say(&Notice::note(
                "the config's [[gpu]] entries do not apply to a described node",
            ));
        }
        let on = |mut node: Machine| {
            if node.gpus.iter().any(|gpu| node.nvml_knows(gpu)) {
                node.nvml.cache_directory =
                    steprun_ledger::state_directory(config.state_dir.as_deref());
            }
            let found = Job::find(&node, file.clone(), cpu_source);
            let mut allocation = found.map_err(refused(RefusalKind::BadJob))?;
            handoff.inspect(|handoff| handoff.restore_defaults(&mut allocation));
            let mut request = options.placement.request(&allocation.inherited)?;
            request.opens_gpu_by_rank = options.parallel.mpi == Mpi::Torch;
            if request.nic_bind.is_some() {
                node.learn_nics().map_err(refused(RefusalKind::BadNode))?;
            }
            anyhow::Ok(Self {
                config: config.clone(),
                node,
                allocation,
                request,
                user: user.clone(),
            })
        };
        let has_late_gpus = node.has_late_gpus;
        let mut facts = on(node);
        // Only a step that cannot do without a slow GPU waits for it.
        if has_late_gpus && facts.as_ref().ok().is_none_or(gpus::needs_faulty_gpus) {
            facts = on(Machine::discover(gpus).map_err(bad_node)?);
        }
        let mut facts = facts?;
        let outcome = gpus::learn_of_gpus(&mut facts, options);
        if !options.parallel.per_rank {
            logger.say_all(facts.node.notices.iter().chain(&facts.allocation.notices));
        }
        Ok(outcome.map(|()| facts)?)
    }

    /// For a caller that has found the node and the job itself.
    pub fn new(options: &Options, config: Config, node: Machine, allocation: Job) -> Result<Self> {
        let request = options.placement.request(&[])?;
        let mut facts = Self { config, node, allocation, request, user: None };
        gpus::learn_of_gpus(&mut facts, options)?;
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
    options: &Options,
    user: Option<&User>,
    from_root: Option<&Configs>,
) -> Result<Config> {
    let file = options.inputs.config.as_deref();
    let mut config = match from_root {
        Some(files) => Config::load_from_root(files)?,
        None => Config::load(file, options.inputs.topology.is_some())?,
    };
    if let Some(user) = user {
        config.apply_variables(|name| user.env.get(name).map(Into::into))?;
    }
    if options.parallel.mpi == Mpi::Torch && options.policy.gpu_visible.is_none() {
        config.apply_flag("gres.visible", "--mpi=torch", Some("step"))?;
    }
    config.apply_flags(&options.policy)?;
    config.confine.required &= options.inputs.topology.is_none();
    Ok(config)
}
