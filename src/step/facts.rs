//! All that a step is planned from: the site's config, the node, the job and the request.

use anyhow::Result;
use nix::unistd::getuid;

use super::mpi::Mpi;
use super::{Options, details};
use crate::allocation::{Allocation, AllocationFile, Truth, User};
use crate::config::{Config, Visible};
use crate::hold;
use crate::message::Notice;
use crate::node::Node;
use crate::outer::{self, Spread};
use crate::plan::{Enforceable, Inputs};
use crate::request::Request;

pub struct Facts {
    pub config: Config,
    pub node: Node,
    pub allocation: Allocation,
    pub request: Request,
}

impl Facts {
    pub fn gather(
        options: &Options,
        file: Option<AllocationFile>,
        spread: Option<&Spread>,
    ) -> Result<Self> {
        let voice = options.voice();
        let config = load_config(options, file.as_ref().and_then(|file| file.user.as_ref()))?;
        let gpus = config.gpus.clone();
        let (node, truth) = match &options.inputs.topology {
            Some(path) => (Node::load(path)?, Truth::Described),
            None if options.parallel.per_rank => (Node::outline(gpus.as_deref())?, outer::truth()),
            None => (Node::outline(gpus.as_deref())?, Truth::Process),
        };
        if truth == Truth::Described && gpus.as_ref().is_some_and(|gpus| !gpus.is_empty()) {
            voice.say(&Notice::note(
                "the config's [[gpu]] entries do not apply to a described node",
            ));
        }
        let on = |config, node, file| Self::on_node(options, config, node, file, truth, spread);
        let again = node.has_late_gpus.then(|| (config.clone(), file.clone()));
        let mut facts = on(config, node, file);
        // Only a step that cannot do without a slow GPU waits for it.
        if let Some((config, file)) = again
            && facts.as_ref().ok().is_none_or(details::needs_faulty_gpus)
        {
            facts = on(config, Node::discover(gpus.as_deref())?, file);
        }
        let mut facts = facts?;
        let outcome = details::learn_of_gpus(&mut facts, options);
        if !options.parallel.per_rank {
            voice.say_all(facts.node.notices.iter().chain(&facts.allocation.notices));
        }
        Ok(outcome.map(|()| facts)?)
    }

    fn on_node(
        options: &Options,
        config: Config,
        mut node: Node,
        file: Option<AllocationFile>,
        truth: Truth,
        spread: Option<&Spread>,
    ) -> Result<Self> {
        if node.gpus.iter().any(|gpu| node.nvml_knows(gpu)) {
            node.nvml.cache_directory = hold::state_directory(config.state_dir.as_deref());
        }
        let mut allocation = Allocation::find(&node, file, truth)?;
        spread.inspect(|spread| spread.restore_defaults(&mut allocation));
        let mut request = Request::new(&options.placement, &allocation.inherited)?;
        request.opens_gpu_by_rank = options.parallel.mpi == Mpi::Torch;
        let mut facts = Self { config, node, allocation, request };
        // An outer launcher's count of tasks is yet to be put in the request.
        details::learn_layout(&mut facts, options, options.parallel.per_rank || spread.is_some())?;
        Ok(facts)
    }

    pub fn inputs<'a>(&'a self, enforceable: &'a Enforceable) -> Inputs<'a> {
        let Self { config, node, allocation, request } = self;
        Inputs { node, allocation, config, request, enforceable }
    }
}

fn load_config(options: &Options, user: Option<&User>) -> Result<Config> {
    let file = options.inputs.config.as_deref();
    let mut config = match user {
        _ if options.inputs.topology.is_some() => Config::load_alone(file)?,
        Some(_) if getuid().is_root() => Config::load_as_root(file)?,
        _ => Config::load(file)?,
    };
    if let Some(user) = user {
        config.apply_variables(|name| user.env.get(name).map(Into::into))?;
    }
    if options.parallel.mpi == Mpi::Torch && options.policy.gpu_visible.is_none() {
        config.apply_flag("gres.visible", "--mpi=torch", Some(Visible::Step))?;
    }
    config.apply_flags(&options.policy)?;
    config.confine.required &= options.inputs.topology.is_none();
    Ok(config)
}
