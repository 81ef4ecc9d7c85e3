//! Reads which GPUs the user's container options ask for, and writes the options that give the
//! container only GPUs of its task.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::makedev;
use steprun_plan::Task;
use steprun_plan::message::{Refusal, counted};
use steprun_plan::node::visibility::{self, SELECTORS, Variable};
use steprun_plan::node::{Node, NodeIndex, Vendor, named_gpus};
use steprun_plan::policy::GpuIds;

use super::command_line::Flag;
use super::variables::NVIDIA_RUNTIME;

/// The prefixes of GPU names in the Container Device Interface (CDI), for each vendor.
const CDI_KINDS: [(&str, Vendor); 3] = [
    ("nvidia.com/gpu=", Vendor::Nvidia),
    ("amd.com/gpu=", Vendor::Amd),
    ("intel.com/gpu=", Vendor::Intel),
];

/// ROCm needs this device file as well as each GPU's own device file.
const AMD_COMPUTE_DEVICE: &str = "/dev/kfd";

/// The variable that tells AMD's runtime for Docker which GPUs to give a container.
const AMD_RUNTIME: &str = "AMD_VISIBLE_DEVICES";

/// What the user's container options say about GPUs, for one task.
pub struct GpuRequest<'a> {
    node: &'a Node,
    task: &'a Task,
    /// The task's GPUs that the user's container options name. `None` means that no option is about
    /// GPUs, and the container then gets all of the task's.
    named: Option<Vec<NodeIndex>>,
    /// Whether NVIDIA GPUs are passed by their CDI names, in place of Docker's `--gpus`.
    uses_cdi: bool,
    /// The fields of `--gpus` that choose no GPU, such as `capabilities=utility`.
    other_fields: Vec<String>,
    /// Whether the container can open GPUs that it was not given, as with `--privileged`.
    sees_host_devices: bool,
    /// The user's `--env` options that set `CUDA_VISIBLE_DEVICES` or another vendor's equivalent.
    selectors: Vec<Flag>,
}

impl<'a> GpuRequest<'a> {
    pub fn new(node: &'a Node, task: &'a Task, uses_cdi: bool) -> Self {
        Self {
            node,
            task,
            named: None,
            uses_cdi,
            other_fields: Vec::new(),
            sees_host_devices: false,
            selectors: Vec::new(),
        }
    }

    /// Records what one of the user's options says about GPUs. Returns true if the option must be
    /// dropped from the command line, because [`Self::flags`] replaces it.
    pub fn take(&mut self, flag: &Flag) -> Result<bool, Refusal> {
        match flag.name.as_str() {
            "--gpus" => {
                self.take_gpus_option(flag)?;
                Ok(true)
            }
            "--device" => self.take_device(flag),
            "-e" | "--env" => self.take_variable(flag),
            // Rootless podman has no device cgroup, so a mount of a directory such as `/dev/dri`
            // would give the container every GPU in that directory.
            _ if self.mounts_gpu_directory(flag) => {
                self.add_named(flag, "all", Vendor::Nvidia)?;
                Ok(true)
            }
            _ => {
                self.sees_host_devices |= opens_host_devices(flag);
                Ok(false)
            }
        }
    }

    /// Whether the option mounts a directory of GPU device files. A mount of all of `/dev` does not
    /// count: that mount is kept, since the container may need the other files there.
    fn mounts_gpu_directory(&self, flag: &Flag) -> bool {
        mount_source(flag)
            .is_some_and(|source| source != Path::new("/dev") && self.has_gpus(&source))
    }

    fn has_gpus(&self, directory: &Path) -> bool {
        let mut devices = self.node.gpus.iter().flat_map(|gpu| &gpu.devices);
        devices.any(|device| device.file.parent() == Some(directory))
    }

    /// Reads Docker's `--gpus`, whose value is `all`, a count, or fields such as `device=0,1`.
    fn take_gpus_option(&mut self, flag: &Flag) -> Result<(), Refusal> {
        let mut lists_devices = false;
        for field in csv_fields(&flag.text()) {
            match field.split_once('=').unwrap_or(("", &field)) {
                ("device", list) => {
                    lists_devices = true;
                    self.add_named(flag, list, Vendor::Nvidia)?;
                }
                // Accept `device=0,1` even without the inner quotes that Docker needs around a list
                // in `--gpus`.
                ("", name) if lists_devices => self.add_named(flag, name, Vendor::Nvidia)?,
                ("" | "count", count) => match count.parse::<usize>() {
                    Ok(count) => self.take_count(flag, count)?,
                    Err(_) if count == "-1" => self.add_named(flag, "all", Vendor::Nvidia)?,
                    Err(_) => self.add_named(flag, count, Vendor::Nvidia)?,
                },
                _ => self.other_fields.push(field.clone()),
            }
        }
        Ok(())
    }

    /// Reads `--gpus N`, which means the task's first N GPUs.
    fn take_count(&mut self, flag: &Flag, count: usize) -> Result<(), Refusal> {
        let Some(first) = self.task.visible_gpus.get(..count) else {
            let available = counted(self.task.visible_gpus.len(), "GPU");
            return Err(Refusal::bad_flag(format!("{flag} is more than the task's {available}"))
                .remedy("ask steprun for the GPUs, with -G, and leave --gpus out"));
        };
        self.named.get_or_insert_default().extend(first);
        Ok(())
    }

    /// Reads `--device`. Returns true, to have the option replaced, if it gives GPUs by a CDI name
    /// or a directory. A single device file is kept, unless it belongs to a GPU that is not the
    /// task's.
    fn take_device(&mut self, flag: &Flag) -> Result<bool, Refusal> {
        let text = flag.text();
        for (kind, vendor) in CDI_KINDS {
            if let Some(name) = text.strip_prefix(kind) {
                self.uses_cdi = true;
                self.add_named(flag, name, vendor)?;
                return Ok(true);
            }
        }
        let path = Path::new(text.split(':').next().unwrap_or_default());
        // A directory, such as `/dev/dri`, stands for all the GPUs in it.
        if self.has_gpus(path) {
            self.add_named(flag, "all", Vendor::Nvidia)?;
            return Ok(true);
        }
        let owners = self.gpus_with_device(path);
        if !owners.is_empty() && !owners.iter().any(|gpu| self.task.visible_gpus.contains(gpu)) {
            return Err(self.refuse_foreign_gpu(flag));
        }
        Ok(false)
    }

    /// Returns the GPUs that have the device file at `path`, under that name or another.
    fn gpus_with_device(&self, path: &Path) -> Vec<NodeIndex> {
        let file = path.metadata().ok().filter(|file| file.file_type().is_char_device());
        let numbers = file.map(|file| file.rdev());
        let mut owners = Vec::new();
        for gpu in self.node.gpu_indices() {
            for device in &self.node[gpu].devices {
                if device.file == path
                    || numbers == Some(makedev(device.major.into(), device.minor.into()))
                {
                    owners.push(gpu);
                }
            }
        }
        owners
    }

    /// Reads a container's `--env` option. Returns true, to have steprun replace the option, if its
    /// variable chooses GPUs.
    fn take_variable(&mut self, flag: &Flag) -> Result<bool, Refusal> {
        let text = flag.text();
        let name = text.split('=').next().unwrap_or_default();
        if name == AMD_RUNTIME {
            let list = text.split_once('=').map_or("all", |(_, list)| list);
            self.add_named(flag, list, Vendor::Amd)?;
            return Ok(true);
        }
        if name != NVIDIA_RUNTIME && !SELECTORS.contains(&name) {
            return Ok(false);
        }
        let planned = self.task.env.iter().find(|(planned_name, _)| *planned_name == name);
        let tasks_value = planned.and_then(|(_, value)| value.as_deref());
        match text.split_once('=').map(|(_, value)| value) {
            // A bare `--env NAME` would copy the task's own value of this GPU variable. That value
            // numbers the host's GPUs, so it is replaced by one that numbers the container's.
            None => {}
            value if value == tasks_value => {}
            Some(value) if name == NVIDIA_RUNTIME => self.add_named(flag, value, Vendor::Nvidia)?,
            Some(_) => self.selectors.push(flag.clone()),
        }
        Ok(true)
    }

    /// Adds the GPUs in the comma-separated `list` to the request, or refuses if one is not the
    /// task's. The list has UUIDs, or indices among all of the node's GPUs of that vendor.
    fn add_named(&mut self, flag: &Flag, list: &str, vendor: Vendor) -> Result<(), Refusal> {
        let mut named = Vec::new();
        for name in list.split(',') {
            match name {
                "all" => named.extend(&self.task.visible_gpus),
                "" | "none" | "void" => {}
                _ => match self.find(name, vendor) {
                    Some(gpu) => named.push(gpu),
                    None => return Err(self.refuse_foreign_gpu(flag)),
                },
            }
        }
        self.named.get_or_insert_default().extend(named);
        Ok(())
    }

    /// Returns the GPU with this UUID or index, if that GPU is the task's.
    fn find(&self, name: &str, vendor: Vendor) -> Option<NodeIndex> {
        let all: Vec<NodeIndex> = self.node.gpu_indices().collect();
        let gpu = match name.parse::<usize>() {
            Ok(place) => visibility::counted(self.node, &all, vendor).get(place)?.index?,
            Err(_) => *all.iter().find(|&&gpu| self.node[gpu].uuid.as_deref() == Some(name))?,
        };
        self.task.visible_gpus.contains(&gpu).then_some(gpu)
    }

    fn refuse_foreign_gpu(&self, flag: &Flag) -> Refusal {
        let available = named_gpus(&self.task.visible_gpus);
        Refusal::bad_flag(format!(
            "{flag} names a GPU that is not the task's, which has {available}"
        ))
        .remedy("leave it out: the container gets the task's GPUs; choose them with --gpu-list")
    }

    /// Returns the options of Docker or podman that give the container the requested GPUs and no
    /// others.
    pub fn flags(&self) -> Result<Vec<Flag>, Refusal> {
        let mut flags = Vec::new();
        let mut uuids = Vec::new();
        for index in self.chosen() {
            let gpu = &self.node[index];
            if let (Vendor::Nvidia, Some(uuid)) = (gpu.vendor, &gpu.uuid) {
                uuids.push(uuid.as_str());
                continue;
            }
            if gpu.devices.is_empty() || gpu.vendor == Vendor::Nvidia && gpu.pci.is_some() {
                let cause = format!("GPU {index} has no known UUID, to name it to a container");
                return Err(Refusal::bad_node(cause).remedy(
                    "see that `nvidia-smi -L` lists it, or choose another with --gpu-list",
                ));
            }
            let mut files: Vec<&Path> =
                gpu.devices.iter().map(|device| device.file.as_path()).collect();
            if gpu.vendor == Vendor::Amd {
                files.push(AMD_COMPUTE_DEVICE.as_ref());
            }
            for file in files {
                if !flags.iter().any(|flag: &Flag| flag.value.as_deref() == Some(file.as_ref())) {
                    flags.push(Flag::new("--device", file));
                }
            }
        }
        // CUDA's images set `NVIDIA_VISIBLE_DEVICES=all`, which NVIDIA's runtime would follow, so
        // the variable is always overridden.
        let mut for_runtime = "void".to_owned();
        if self.uses_cdi {
            let kind = CDI_KINDS[0].0;
            flags.extend(uuids.iter().map(|uuid| Flag::new("--device", format!("{kind}{uuid}"))));
        } else if !uuids.is_empty() {
            for_runtime = uuids.join(",");
            let mut fields = vec![format!("device={for_runtime}")];
            fields.extend_from_slice(&self.other_fields);
            let quoted: Vec<String> = fields.iter().map(|field| csv_field(field)).collect();
            flags.push(Flag::new("--gpus", quoted.join(",")));
        }
        if !self.node.gpus.is_empty() {
            flags.push(Flag::new("--env", format!("{NVIDIA_RUNTIME}={for_runtime}")));
        }
        flags.extend(self.variable_flags(self.sees_host_devices)?);
        Ok(flags)
    }

    /// Returns the options that set `CUDA_VISIBLE_DEVICES` and the other vendors' equivalents in
    /// the container. The user's own values come last, and must name only the task's GPUs.
    pub fn variable_flags(&self, sees_host_devices: bool) -> Result<Vec<Flag>, Refusal> {
        let chosen = self.chosen();
        let variables = if sees_host_devices || chosen.is_empty() {
            self.variables_among_all(&chosen)?
        } else {
            self.variables_among_own(&chosen)?
        };
        let mut flags = Vec::new();
        for (name, value) in variables {
            if let Some(value) = value {
                flags.push(Flag::new("--env", format!("{name}={value}")));
            }
        }
        let usable_indices = if sees_host_devices { 0 } else { chosen.len() };
        for flag in &self.selectors {
            let text = flag.text();
            let mut names = text.split(['=', ',']).skip(1);
            if !names.all(|name| self.is_allowed_in_container(name, usable_indices)) {
                let numbering = if sees_host_devices {
                    "in a container that can open every device, this variable takes only UUIDs"
                } else {
                    "inside the container, this variable counts the container's GPUs from 0"
                };
                return Err(self.refuse_foreign_gpu(flag).detail(numbering));
            }
            flags.push(flag.clone());
        }
        Ok(flags)
    }

    /// Whether one item of a user's `CUDA_VISIBLE_DEVICES` names no GPU, or one of the task's.
    fn is_allowed_in_container(&self, name: &str, usable_indices: usize) -> bool {
        match name.parse::<usize>() {
            Ok(index) => index < usable_indices,
            Err(_) => ["", "-1"].contains(&name) || self.find(name, Vendor::Nvidia).is_some(),
        }
    }

    /// Returns the GPUs that the container gets, in the order in which the task sees them.
    fn chosen(&self) -> Vec<NodeIndex> {
        let mut chosen = self.task.visible_gpus.clone();
        if let Some(named) = &self.named {
            chosen.retain(|gpu| named.contains(gpu));
        }
        chosen
    }

    /// Returns the GPU variables for a container that can open every GPU of the node. They have
    /// UUIDs where those are known.
    fn variables_among_all(&self, chosen: &[NodeIndex]) -> Result<Vec<Variable>, Refusal> {
        let all: Vec<NodeIndex> = self.node.gpu_indices().collect();
        visibility::variables(self.node, &all, chosen, GpuIds::Uuid)
            .or_else(|_| visibility::variables(self.node, &all, chosen, GpuIds::Index))
    }

    /// Returns the GPU variables for a container that can open only the `chosen` GPUs. They have
    /// indices from 0, since some programs cannot read a UUID.
    fn variables_among_own(&self, chosen: &[NodeIndex]) -> Result<Vec<Variable>, Refusal> {
        let gpus = chosen.iter().map(|&gpu| self.node[gpu].clone()).collect();
        let inside = Node { gpus, unlisted: Vec::new(), ..self.node.clone() };
        let all: Vec<NodeIndex> = inside.gpu_indices().collect();
        visibility::variables(&inside, &all, &all, GpuIds::Index)
    }
}

/// Whether the option lets the container open any device of the host.
fn opens_host_devices(flag: &Flag) -> bool {
    match flag.name.as_str() {
        "--privileged" => flag.is_on(),
        "--device-cgroup-rule" => true,
        _ => mount_source(flag).is_some_and(|source| source == Path::new("/dev")),
    }
}

/// Returns the path on the host that the option mounts, if the option is a mount.
fn mount_source(flag: &Flag) -> Option<PathBuf> {
    let text = flag.text();
    let source = match flag.name.as_str() {
        "-v" | "--volume" => text.split(':').next(),
        "--mount" => text
            .split(',')
            .find_map(|field| field.strip_prefix("source=").or(field.strip_prefix("src="))),
        _ => None,
    };
    source.map(PathBuf::from)
}

/// Splits the value of `--gpus`, which Docker reads as a line of CSV.
fn csv_fields(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut is_quoted = false;
    for character in line.chars() {
        match character {
            '"' => is_quoted = !is_quoted,
            ',' if !is_quoted => fields.push(std::mem::take(&mut field)),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}

/// Quotes one field of `--gpus` if it has a comma.
fn csv_field(field: &str) -> String {
    if field.contains(',') { format!("\"{field}\"") } else { field.to_owned() }
}
