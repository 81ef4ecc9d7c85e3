//! Builds the config from its layers. Each layer overrides those before it, unless an earlier file
//! has locked the key: the defaults, the site's file, the user's file, environment variables, and
//! flags.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Context;
use steprun_discover::input::{FileKind, read_text, text_of};
use steprun_discover::refusal::OrRefuse;
use steprun_discover::slurm_conf;
use steprun_helper::call::Configs;
use steprun_plan::message::{Refusal, RefusalKind};
use steprun_plan::policy::Origin;
use toml::Spanned;
use toml::de::DeValue;

use super::keys::{self, KEYS, Key};
use super::{Config, file};

const SITE_FILE: &str = "/etc/steprun/config.toml";

/// The flags that set config keys.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Site policy (see steprun.toml(5))")]
pub struct PolicyFlags {
    /// Say what a step gets if no flag asks for GPUs: all the available GPUs, none, or an error
    /// that requires it to ask [env: STEPRUN_GRES_INHERIT]
    #[arg(long, value_name = "MODE", value_parser = ["all", "none", "require"])]
    gres_inherit: Option<String>,
    /// Say whether a --gpu-bind list that does not fit the step is an error, or only a warning
    #[arg(long, value_name = "ACTION", value_parser = ["error", "warn"])]
    bad_binding: Option<String>,
    /// Say whether CUDA_VISIBLE_DEVICES and the like show a task its own GPUs, or all the step's
    /// GPUs
    #[arg(long, value_name = "SCOPE", value_parser = ["task", "step"])]
    pub gpu_visible: Option<String>,
    /// Say whether CUDA_VISIBLE_DEVICES and the like name GPUs by index or by UUID
    #[arg(long, value_name = "KIND", value_parser = ["index", "uuid"])]
    gpu_ids: Option<String>,
    /// Say whether a task's CPUs are rounded up to whole cores, or counted by the thread
    #[arg(long, value_name = "UNIT", value_parser = ["core", "thread"])]
    cpu_unit: Option<String>,
    /// Say which GPUs the kernel lets a task open: only the step's GPUs, only the task's own GPUs,
    /// or with none any GPU
    #[arg(long, value_name = "SCOPE", value_parser = ["step", "task", "none"])]
    confine_devices: Option<String>,
    /// In a Slurm job, start the tasks directly on this node, and not as a Slurm step through srun
    #[arg(long)]
    local: bool,
}

impl Config {
    /// Returns the path of the site's config file, unless that file is known not to exist. A file
    /// that cannot be checked may lock keys, so it is returned, and reading it then fails.
    pub fn site_file() -> Option<PathBuf> {
        match Path::new(SITE_FILE).try_exists() {
            Ok(false) => None,
            Ok(true) | Err(_) => Some(SITE_FILE.into()),
        }
    }

    /// Returns the config files to read, in order: the site's, and then `file` or else the file in
    /// `STEPRUN_CONFIG`. This machine's site file does not apply to a node described by
    /// `--topology`.
    pub fn files(file: Option<&Path>, is_described: bool) -> Vec<PathBuf> {
        let mut files = Vec::new();
        if !is_described {
            files.extend(Self::site_file());
        }
        let named = std::env::var_os("STEPRUN_CONFIG").filter(|path| !path.is_empty());
        files.extend(file.map(PathBuf::from).or(named.map(PathBuf::from)));
        files
    }

    /// Reads the files that [`Self::files`] returns, and then applies the environment variables.
    pub fn load(file: Option<&Path>, is_described: bool) -> Result<Self, Refusal> {
        let mut config = Self::read(Self::files(file, is_described))?;
        config.apply_variables(|name| std::env::var_os(name))?;
        if !is_described && let Ok(node) = std::env::var("SLURMD_NODENAME") {
            config.count_sockets_as_slurm_does(&node);
        }
        Ok(config)
    }

    /// Takes from `slurm.conf` whether L3 caches or NUMA nodes count as sockets on this node,
    /// unless a config file has set `cpu.l3_as_socket`.
    fn count_sockets_as_slurm_does(&mut self, node: &str) {
        if self.origin("cpu.l3_as_socket").is_some() {
            return;
        }
        let parameters = slurm_conf::slurmd_parameters(node);
        self.cpu.l3_as_socket = parameters.iter().any(|it| it == "l3cache_as_socket");
        self.cpu.numa_as_socket = parameters.iter().any(|it| it == "numa_node_as_socket");
    }

    /// Reads only the site's file, for decisions that a job's environment must not influence.
    pub fn load_for_site() -> Result<Self, Refusal> {
        Self::read(Self::site_file())
    }

    fn read(files: impl IntoIterator<Item = PathBuf>) -> Result<Self, Refusal> {
        let mut config = Self::default();
        for path in files {
            config.apply_file(
                &path,
                &read_text(&path, FileKind::CONFIG).or_refuse(RefusalKind::BadConfig)?,
            )?;
        }
        Ok(config)
    }

    /// Builds the config of a step that a resource manager starts as root for a user: from the
    /// files that steprun read while still root, and then from the environment. The step must be
    /// confined by cgroups, unless one of the files says otherwise.
    pub fn load_from_root(files: &Configs) -> Result<Self, Refusal> {
        let mut config = Self::default();
        config.confine.required = true;
        for (path, bytes) in files {
            let text = text_of(&bytes[..], FileKind::CONFIG)
                .with_context(|| format!("cannot read {}", path.display()))
                .or_refuse(RefusalKind::BadConfig)?;
            config.apply_file(path, &text)?;
        }
        config.apply_variables(|name| std::env::var_os(name))?;
        Ok(config)
    }

    /// Applies `text`, the contents of the config file at `path`.
    pub fn apply_file(&mut self, path: &Path, text: &str) -> Result<(), Refusal> {
        let origin = if path == Path::new(SITE_FILE) { Origin::SiteFile } else { Origin::UserFile };
        file::apply(self, path, text, origin(path.into()))
    }

    /// Sets each key whose environment variable has a value. `variable` looks a variable up.
    ///
    /// A key that its variable has set already is left alone. When a manager starts a step for a
    /// user, the manager's environment is applied first, and so wins over the user's.
    pub fn apply_variables(
        &mut self,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<(), Refusal> {
        for key in KEYS {
            if let Some(name) = key.variable
                && self.origin(key.name) != Some(&Origin::Variable(name))
                && let Some(value) = variable(name)
                && !value.is_empty()
            {
                self.set_word(key, &value.to_string_lossy(), Origin::Variable(name))?;
            }
        }
        Ok(())
    }

    /// Sets the config keys for which flags were given. Flags override files and variables.
    pub fn apply_flags(&mut self, flags: &PolicyFlags) -> Result<(), Refusal> {
        self.apply_flag("gres.inherit", "--gres-inherit", flags.gres_inherit.as_deref())?;
        self.apply_flag("gres.bad_binding", "--bad-binding", flags.bad_binding.as_deref())?;
        self.apply_flag("gres.visible", "--gpu-visible", flags.gpu_visible.as_deref())?;
        self.apply_flag("gres.ids", "--gpu-ids", flags.gpu_ids.as_deref())?;
        self.apply_flag("slurm.steps", "--local", flags.local.then_some("false"))?;
        self.apply_flag("cpu.unit", "--cpu-unit", flags.cpu_unit.as_deref())?;
        self.apply_flag("confine.devices", "--confine-devices", flags.confine_devices.as_deref())
    }

    /// Sets the key `name` to `value`, if the flag `flag` gave a value. Refuses to change a locked
    /// key.
    pub fn apply_flag(
        &mut self,
        name: &str,
        flag: &'static str,
        value: Option<&str>,
    ) -> Result<(), Refusal> {
        let Some(value) = value else { return Ok(()) };
        let key = keys::named(name)
            .ok_or_else(|| Refusal::bad_config(format!("there is no config key {name}")))?;
        self.set_word(key, value, Origin::Flag(flag))
    }

    /// Sets `key` from the text of a variable or a flag.
    fn set_word(&mut self, key: &Key, word: &str, origin: Origin) -> Result<(), Refusal> {
        let value = Spanned::new(0..0, DeValue::String(word.into()));
        let has_changed = (key.set)(self, value.into())
            .map_err(|error| Refusal::bad_config(format!("{origin}: {}", error.message())))?;
        self.record_origin(key, has_changed, origin)
    }

    /// Records which file, variable or flag has just set `key`, and refuses if that changed a
    /// locked key. Setting a locked key to the value that it already has is allowed.
    pub(super) fn record_origin(
        &mut self,
        key: &Key,
        has_changed: bool,
        origin: Origin,
    ) -> Result<(), Refusal> {
        if has_changed && let Some(file) = self.locked_by(key.name) {
            let cause = format!("{origin} cannot change {}: {} locks it", key.name, file.display());
            return Err(Refusal::locked(cause).remedy("leave it out, or ask that file's owner"));
        }
        self.origins.push((key.name, origin));
        Ok(())
    }
}
