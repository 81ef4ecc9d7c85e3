//! The order in which the config's layers are laid, and what `locked` stops.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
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
    /// What a step that asks for no GPUs gets of its job's [env: STEPRUN_GRES_INHERIT]
    #[arg(long, value_name = "MODE", value_parser = ["all", "none", "require"])]
    gres_inherit: Option<String>,
    /// What a --gpu-bind list that does not fit the step leads to
    #[arg(long, value_name = "ACTION", value_parser = ["error", "warn"])]
    bad_binding: Option<String>,
    /// Whether a task sees its own GPUs or all the step's
    #[arg(long, value_name = "SCOPE", value_parser = ["task", "step"])]
    pub gpu_visible: Option<String>,
    /// How CUDA_VISIBLE_DEVICES and its kin name GPUs
    #[arg(long, value_name = "KIND", value_parser = ["index", "uuid"])]
    gpu_ids: Option<String>,
    /// What a task's share of CPUs is rounded up to
    #[arg(long, value_name = "UNIT", value_parser = ["core", "thread"])]
    cpu_unit: Option<String>,
    /// What the device filter surrounds
    #[arg(long, value_name = "SCOPE", value_parser = ["step", "task", "none"])]
    confine_devices: Option<String>,
    /// In a Slurm job, start a step of this node directly, and not through srun
    #[arg(long)]
    local: bool,
}

impl Config {
    /// A file that cannot be looked at may hold locks, so that is an error, not an absence.
    pub fn site_file() -> Option<PathBuf> {
        Path::new(SITE_FILE).try_exists().unwrap_or(true).then(|| SITE_FILE.into())
    }

    /// The site's file, then `file` or `STEPRUN_CONFIG`. A node that is only described has no site.
    pub fn files(file: Option<&Path>, is_described: bool) -> Vec<PathBuf> {
        let named = std::env::var_os("STEPRUN_CONFIG").filter(|path| !path.is_empty());
        let chosen = file.map(PathBuf::from).or(named.map(PathBuf::from));
        Self::site_file().filter(|_| !is_described).into_iter().chain(chosen).collect()
    }

    /// Those files, and then the environment.
    pub fn load(file: Option<&Path>, is_described: bool) -> Result<Self> {
        let mut config = Self::read(Self::files(file, is_described))?;
        config.apply_variables(|name| std::env::var_os(name))?;
        if !is_described && let Ok(node) = std::env::var("SLURMD_NODENAME") {
            config.count_sockets_as_slurm_does(&node);
        }
        Ok(config)
    }

    /// In a Slurm job, a socket is what `slurm.conf` says, unless a config file has a word on it.
    fn count_sockets_as_slurm_does(&mut self, node: &str) {
        if self.origin("cpu.l3_as_socket").is_some() {
            return;
        }
        let parameters = slurm_conf::slurmd_parameters(node);
        self.cpu.l3_as_socket = parameters.iter().any(|it| it == "l3cache_as_socket");
        self.cpu.numa_as_socket = parameters.iter().any(|it| it == "numa_node_as_socket");
    }

    /// Only the site's file, for what a job's environment must not change.
    pub fn load_for_site() -> Result<Self> {
        Self::read(Self::site_file())
    }

    fn read(files: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let mut config = Self::default();
        for path in files {
            config.apply_file(
                &path,
                &read_text(&path, FileKind::CONFIG).or_refuse(RefusalKind::BadConfig)?,
            )?;
        }
        Ok(config)
    }

    /// The same from the files that root has read for a user. Confinement is then required unless
    /// one of them says otherwise.
    pub fn load_from_root(files: &Configs) -> Result<Self> {
        let mut config = Self::default();
        config.confine.required = true;
        for (path, bytes) in files {
            let text = text_of(&bytes[..], FileKind::CONFIG);
            config.apply_file(
                path,
                &text
                    .with_context(|| format!("cannot read {}", path.display()))
                    .or_refuse(RefusalKind::BadConfig)?,
            )?;
        }
        config.apply_variables(|name| std::env::var_os(name))?;
        Ok(config)
    }

    pub fn apply_file(&mut self, path: &Path, text: &str) -> Result<()> {
        let origin = if path == SITE_FILE { Origin::SiteFile } else { Origin::UserFile };
        file::apply(self, path, text, origin(path.into()))
    }

    pub fn apply_variables(&mut self, variable: impl Fn(&str) -> Option<OsString>) -> Result<()> {
        for (key, name) in KEYS.iter().filter_map(|key| Some((key, key.variable?))) {
            // A manager's variables are applied first, and its user's do not replace them.
            let is_set = self.origin(key.name) == Some(&Origin::Variable(name));
            if let Some(value) = variable(name).filter(|value| !value.is_empty() && !is_set) {
                self.set_word(key, &value.to_string_lossy(), Origin::Variable(name))?;
            }
        }
        Ok(())
    }

    pub fn apply_flags(&mut self, flags: &PolicyFlags) -> Result<()> {
        self.apply_flag("gres.inherit", "--gres-inherit", flags.gres_inherit.as_deref())?;
        self.apply_flag("gres.bad_binding", "--bad-binding", flags.bad_binding.as_deref())?;
        self.apply_flag("gres.visible", "--gpu-visible", flags.gpu_visible.as_deref())?;
        self.apply_flag("gres.ids", "--gpu-ids", flags.gpu_ids.as_deref())?;
        self.apply_flag("slurm.steps", "--local", flags.local.then_some("false"))?;
        self.apply_flag("cpu.unit", "--cpu-unit", flags.cpu_unit.as_deref())?;
        self.apply_flag("confine.devices", "--confine-devices", flags.confine_devices.as_deref())
    }

    /// Sets the key `name` as `flag` asks, unless it is locked.
    pub fn apply_flag(
        &mut self,
        name: &str,
        flag: &'static str,
        value: Option<&str>,
    ) -> Result<()> {
        let Some(value) = value else { return Ok(()) };
        let key = keys::named(name).with_context(|| format!("there is no config key {name}"))?;
        self.set_word(key, value, Origin::Flag(flag))
    }

    fn set_word(&mut self, key: &Key, word: &str, origin: Origin) -> Result<()> {
        let value = Spanned::new(0..0, DeValue::String(word.into()));
        let changed = (key.set)(self, value.into()).map_err(|error| {
            anyhow!(Refusal::bad_config(format!("{origin}: {}", error.message())))
        })?;
        self.note(key, changed, origin)
    }

    /// Records who set `key`. Repeating a locked key's value is no attempt to change it.
    pub(super) fn note(&mut self, key: &Key, changed: bool, origin: Origin) -> Result<()> {
        if let Some(file) = self.locked_by(key.name).filter(|_| changed) {
            let cause = format!("{origin} cannot change {}: {} locks it", key.name, file.display());
            bail!(Refusal::locked(cause).remedy("leave it out, or ask that file's owner"));
        }
        self.origins.push((key.name, origin));
        Ok(())
    }
}
