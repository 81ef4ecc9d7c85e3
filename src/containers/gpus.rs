//! Which GPUs a container's options ask for, and the options that give it the task's.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::makedev;
use steprun_plan::Task;
use steprun_plan::message::{Refusal, counted};
use steprun_plan::node::visibility::{self, SELECTORS, Variable};
use steprun_plan::node::{Device, Node, NodeIndex, Vendor, named_gpus};
use steprun_plan::policy::GpuIds;

use super::command_line::Flag;
use super::variables::NVIDIA_RUNTIME;

/// The kinds of device in the Container Device Interface that are GPUs.
const CDI_KINDS: [(&str, Vendor); 3] = [
    ("nvidia.com/gpu=", Vendor::Nvidia),
    ("amd.com/gpu=", Vendor::Amd),
    ("intel.com/gpu=", Vendor::Intel),
];

/// ROCm needs this file beside each GPU's own.
const AMD_COMPUTE_DEVICE: &str = "/dev/kfd";

/// AMD's runtime for Docker gives a container these GPUs.
const AMD_RUNTIME: &str = "AMD_VISIBLE_DEVICES";

/// What the user's options say about GPUs.
pub struct GpuRequest<'a> {
    node: &'a Node,
    task: &'a Task,
    /// The task's GPUs that the options name. `None` if they name none, which means all.
    named: Option<Vec<NodeIndex>>,
    /// NVIDIA's GPUs are to be given by their CDI names, and not by Docker's `--gpus`.
    uses_cdi: bool,
    /// The fields of `--gpus` that choose no GPU, such as `capabilities=utility`.
    other_fields: Vec<String>,
    /// The container can open GPUs that it was not given.
    sees_host_devices: bool,
    /// The user's own values for `CUDA_VISIBLE_DEVICES` and its like.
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

    /// Returns true if the option is about GPUs, and so is replaced by [`Self::flags`].
    pub fn take(&mut self, flag: &Flag) -> Result<bool, Refusal> {
        match flag.name.as_str() {
            "--gpus" => self.take_gpus_option(flag).map(|()| true),
            "--device" => self.take_device(flag),
            "-e" | "--env" => self.take_variable(flag),
            // Without root, no device cgroup keeps podman's container from the other GPUs in it.
            _ if self.mounts_gpu_directory(flag) => {
                self.name_all(flag, "all", Vendor::Nvidia).map(|()| true)
            }
            _ => {
                self.sees_host_devices |= match flag.name.as_str() {
                    "--privileged" => flag.is_on(),
                    "--device-cgroup-rule" => true,
                    _ => mount_source(flag).is_some_and(|source| source == Path::new("/dev")),
                };
                Ok(false)
            }
        }
    }

    /// A mount of all of `/dev` is kept, since the container may need its other files.
    fn mounts_gpu_directory(&self, flag: &Flag) -> bool {
        mount_source(flag)
            .is_some_and(|source| source != Path::new("/dev") && self.has_gpus(&source))
    }

    fn has_gpus(&self, directory: &Path) -> bool {
        let mut devices = self.node.gpus.iter().flat_map(|gpu| &gpu.devices);
        devices.any(|device| device.file.parent() == Some(directory))
    }

    fn take_gpus_option(&mut self, flag: &Flag) -> Result<(), Refusal> {
        let mut lists_devices = false;
        for field in csv_fields(&flag.text()) {
            match field.split_once('=').unwrap_or(("", &field)) {
                ("device", list) => {
                    lists_devices = true;
                    self.name_all(flag, list, Vendor::Nvidia)?;
                }
                // `device=0,1` without the inner quotes that Docker wants.
                ("", name) if lists_devices => self.name_all(flag, name, Vendor::Nvidia)?,
                ("" | "count", count) => match count.parse::<usize>() {
                    Ok(count) => self.take_count(flag, count)?,
                    Err(_) if count == "-1" => self.name_all(flag, "all", Vendor::Nvidia)?,
                    Err(_) => self.name_all(flag, count, Vendor::Nvidia)?,
                },
                _ => self.other_fields.push(field.clone()),
            }
        }
        Ok(())
    }

    fn take_count(&mut self, flag: &Flag, count: usize) -> Result<(), Refusal> {
        let Some(first) = self.task.visible_gpus.get(..count) else {
            let ours = counted(self.task.visible_gpus.len(), "GPU");
            return Err(Refusal::bad_flag(format!("{flag} is more than the task's {ours}"))
                .remedy("ask steprun for the GPUs, with -G, and leave --gpus out"));
        };
        self.named.get_or_insert_default().extend(first);
        Ok(())
    }

    fn take_device(&mut self, flag: &Flag) -> Result<bool, Refusal> {
        let text = flag.text();
        for (kind, vendor) in CDI_KINDS {
            if let Some(name) = text.strip_prefix(kind) {
                self.uses_cdi = true;
                return self.name_all(flag, name, vendor).map(|()| true);
            }
        }
        let path = Path::new(text.split(':').next().unwrap_or_default());
        // A directory, such as `/dev/dri`, stands for all the GPUs in it.
        if self.has_gpus(path) {
            self.name_all(flag, "all", Vendor::Nvidia)?;
            return Ok(true);
        }
        let file = path.metadata().ok().filter(|file| file.file_type().is_char_device());
        let is_this_file = |device: &Device| {
            let numbers = makedev(device.major.into(), device.minor.into());
            device.file == path || file.as_ref().is_some_and(|file| file.rdev() == numbers)
        };
        let mut owners: Vec<NodeIndex> = self.node.gpu_indices().collect();
        owners.retain(|&gpu| self.node[gpu].devices.iter().any(is_this_file));
        if !owners.is_empty() && !owners.iter().any(|gpu| self.task.visible_gpus.contains(gpu)) {
            return Err(self.not_ours(flag));
        }
        Ok(false)
    }

    fn take_variable(&mut self, flag: &Flag) -> Result<bool, Refusal> {
        let text = flag.text();
        let name = text.split('=').next().unwrap_or_default();
        if name == AMD_RUNTIME {
            let list = text.split_once('=').map_or("all", |(_, list)| list);
            return self.name_all(flag, list, Vendor::Amd).map(|()| true);
        }
        if name != NVIDIA_RUNTIME && !SELECTORS.contains(&name) {
            return Ok(false);
        }
        let tasks_value = self.task.env.iter().find(|(ours, _)| *ours == name);
        match text.split_once('=').map(|(_, value)| value) {
            // The task's own value counts the host's GPUs, so it is translated.
            None => {}
            Some(value) if tasks_value.is_some_and(|it| it.1.as_deref() == Some(value)) => {}
            Some(value) if name == NVIDIA_RUNTIME => self.name_all(flag, value, Vendor::Nvidia)?,
            Some(_) => self.selectors.push(flag.clone()),
        }
        Ok(true)
    }

    /// `list` has UUIDs, or indices among all of the node's GPUs of that vendor.
    fn name_all(&mut self, flag: &Flag, list: &str, vendor: Vendor) -> Result<(), Refusal> {
        let mut named = Vec::new();
        for name in list.split(',') {
            match name {
                "all" => named.extend(&self.task.visible_gpus),
                "" | "none" | "void" => {}
                _ => named.push(self.find(name, vendor).ok_or_else(|| self.not_ours(flag))?),
            }
        }
        self.named.get_or_insert_default().extend(named);
        Ok(())
    }

    /// Returns the GPU with that name if it is the task's.
    fn find(&self, name: &str, vendor: Vendor) -> Option<NodeIndex> {
        let all: Vec<NodeIndex> = self.node.gpu_indices().collect();
        let gpu = match name.parse::<usize>() {
            Ok(place) => visibility::counted(self.node, &all, vendor).get(place)?.index?,
            Err(_) => *all.iter().find(|&&gpu| self.node[gpu].uuid.as_deref() == Some(name))?,
        };
        self.task.visible_gpus.contains(&gpu).then_some(gpu)
    }

    fn not_ours(&self, flag: &Flag) -> Refusal {
        let ours = named_gpus(&self.task.visible_gpus);
        Refusal::bad_flag(format!("{flag} names a GPU that is not the task's, which has {ours}"))
            .remedy("leave it out: the container gets the task's GPUs; choose them with --gpu-list")
    }

    /// The options that give an engine's container the GPUs that were asked for, and no others.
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
            let mut files: Vec<&Path> = gpu.devices.iter().map(|it| it.file.as_path()).collect();
            if gpu.vendor == Vendor::Amd {
                files.push(AMD_COMPUTE_DEVICE.as_ref());
            }
            for file in files {
                if !flags.iter().any(|flag: &Flag| flag.value.as_deref() == Some(file.as_ref())) {
                    flags.push(Flag::new("--device", file));
                }
            }
        }
        // CUDA's images set this variable to `all`, which NVIDIA's runtime would obey.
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

    /// The options that set `CUDA_VISIBLE_DEVICES` and its like in the container.
    pub fn variable_flags(&self, sees_host_devices: bool) -> Result<Vec<Flag>, Refusal> {
        let chosen = self.chosen();
        let variables = match sees_host_devices || chosen.is_empty() {
            true => self.variables_among_all(&chosen)?,
            false => self.variables_among_own(&chosen)?,
        };
        let mut flags = Vec::new();
        for (name, value) in variables {
            flags.extend(value.map(|value| Flag::new("--env", format!("{name}={value}"))));
        }
        for flag in &self.selectors {
            let text = flag.text();
            let is_ours = |name: &str| match name.parse::<usize>() {
                Ok(place) => !sees_host_devices && place < chosen.len(),
                Err(_) => ["", "-1"].contains(&name) || self.find(name, Vendor::Nvidia).is_some(),
            };
            if !text.split(['=', ',']).skip(1).all(is_ours) {
                let numbering = if sees_host_devices {
                    "in a container that can open every device, this variable takes only UUIDs"
                } else {
                    "inside the container, this variable counts the container's GPUs from 0"
                };
                return Err(self.not_ours(flag).detail(numbering));
            }
            flags.push(flag.clone());
        }
        Ok(flags)
    }

    /// In the order in which the task sees them.
    fn chosen(&self) -> Vec<NodeIndex> {
        let mut chosen = self.task.visible_gpus.clone();
        if let Some(named) = &self.named {
            chosen.retain(|gpu| named.contains(gpu));
        }
        chosen
    }

    fn variables_among_all(&self, chosen: &[NodeIndex]) -> Result<Vec<Variable>, Refusal> {
        let all: Vec<NodeIndex> = self.node.gpu_indices().collect();
        visibility::variables(self.node, &all, chosen, GpuIds::Uuid)
            .or_else(|_| visibility::variables(self.node, &all, chosen, GpuIds::Index))
    }

    /// Indices that count only the container's GPUs, since some programs cannot read a UUID.
    fn variables_among_own(&self, chosen: &[NodeIndex]) -> Result<Vec<Variable>, Refusal> {
        let gpus = chosen.iter().map(|&gpu| self.node[gpu].clone()).collect();
        let inside = Node { gpus, unlisted: Vec::new(), ..self.node.clone() };
        let all: Vec<NodeIndex> = inside.gpu_indices().collect();
        visibility::variables(&inside, &all, &all, GpuIds::Index)
    }
}

/// The host's path, if the option mounts one.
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

/// Docker reads the value of `--gpus` as a line of CSV.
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

fn csv_field(field: &str) -> String {
    if field.contains(',') { format!("\"{field}\"") } else { field.to_owned() }
}
