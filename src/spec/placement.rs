//! The flags that ask for tasks, GPUs, CPUs and memory, as the user typed them. The planner's
//! `Request::new` parses their values.

use steprun_plan::InheritedFlag;
use steprun_plan::message::Refusal;
use steprun_plan::request::Request;

// The headings under which `--help` lists the flags.
const TASKS: &str = "Tasks";
const GPUS: &str = "GPUs";
const CPUS: &str = "CPUs";
const MEMORY: &str = "Memory";
const SHARING: &str = "Steps side by side";

// The flags' values are kept as text, so that a typed flag and a resource manager's variable for
// the same flag, such as `SLURM_NTASKS`, go through one parser.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct PlacementFlags {
    /// Run N copies of the command, which are called tasks [default: the job's number of tasks, or
    /// 1]
    #[arg(short = 'n', long, value_name = "N", help_heading = TASKS)]
    ntasks: Option<String>,
    /// Spread the tasks over N of the job's nodes
    #[arg(short = 'N', long, value_name = "N", help_heading = TASKS)]
    nodes: Option<String>,
    /// Run N tasks on each node, or with --ntasks at most N on each node
    #[arg(long, alias = "tasks-per-node", value_name = "N", help_heading = TASKS)]
    ntasks_per_node: Option<String>,
    /// Put at most N tasks on each CPU socket
    #[arg(long, value_name = "N", help_heading = TASKS)]
    ntasks_per_socket: Option<String>,
    /// Put at most N tasks on each CPU core
    #[arg(long, value_name = "N", help_heading = TASKS)]
    ntasks_per_core: Option<String>,
    /// Run N tasks for each of the step's GPUs, and bind each task to one GPU
    #[arg(long, value_name = "N", help_heading = TASKS)]
    ntasks_per_gpu: Option<String>,
    /// Give each task CPUs and GPUs, written as cpu=N and gres/gpu[:TYPE]=N with a comma between
    #[arg(long, value_name = "LIST", help_heading = TASKS)]
    tres_per_task: Option<String>,

    /// Take GPUs on each node, and wait until they are free: gpu[:TYPE][:N] for N GPUs, gpu:all for
    /// every available GPU, gpu:0.25 for a quarter of a GPU's memory, or none
    #[arg(long, value_name = "LIST", help_heading = GPUS)]
    gres: Option<String>,
    /// Take N GPUs in all, and wait until they are free; TYPE is a model such as a100
    #[arg(short = 'G', long, value_name = "[TYPE:]N", help_heading = GPUS)]
    gpus: Option<String>,
    /// Take N GPUs on each of the step's nodes
    #[arg(long, value_name = "[TYPE:]N", help_heading = GPUS)]
    gpus_per_node: Option<String>,
    /// Take N GPUs for each available CPU socket
    #[arg(long, value_name = "[TYPE:]N", help_heading = GPUS)]
    gpus_per_socket: Option<String>,
    /// Give each task N GPUs of its own, and the CPUs that are nearest those GPUs
    #[arg(long, value_name = "[TYPE:]N", help_heading = GPUS)]
    gpus_per_task: Option<String>,
    /// Take only this much of each GPU's memory, such as 12G, so that other steps can share the
    /// GPU; if no flag gives a number of GPUs, the step takes one GPU
    #[arg(long, value_name = "SIZE", help_heading = GPUS)]
    gpu_memory: Option<String>,
    /// Take the GPUs with these numbers, as `stepctl gpus` shows them; if another flag gives a
    /// number of GPUs, choose that many from this list
    #[arg(long, value_name = "LIST", help_heading = GPUS)]
    gpu_list: Option<String>,
    /// Say which of the step's GPUs each task sees: closest (to the task's CPUs), single:N (N tasks
    /// share each GPU), per_task:N (N GPUs for each task), map_gpu:LIST (an index for each task),
    /// mask_gpu:LIST (a hex mask for each task) or none (all of them); put `verbose,` first to
    /// print the result
    #[arg(long, value_name = "BINDING", help_heading = GPUS)]
    gpu_bind: Option<String>,
    /// With closest, tell each task's MPI and NCCL to use the network cards nearest the task's
    /// GPUs; with none, leave the choice to those libraries
    #[arg(long, value_name = "BINDING", help_heading = GPUS)]
    nic_bind: Option<String>,
    /// Bind each task to its nearest GPUs (g), network cards (n) or both (gn), if the node has such
    /// devices
    #[arg(long, value_name = "LETTERS", help_heading = GPUS)]
    accel_bind: Option<String>,
    /// Give --gpu-bind and --nic-bind in srun's newer form: gres/gpu:BINDING+gres/nic:BINDING
    #[arg(long, value_name = "BINDING", help_heading = GPUS)]
    tres_bind: Option<String>,
    /// Change how GPUs are bound: enforce-binding (use only CPUs on the GPUs' sockets),
    /// disable-binding (allow any CPUs) or allow-task-sharing (let tasks open each other's GPUs)
    #[arg(long, value_name = "LIST", help_heading = GPUS)]
    gres_flags: Option<String>,

    /// Give each task N CPUs, counted as hardware threads [default: an even share of the available
    /// CPUs]
    #[arg(short = 'c', long, value_name = "N", help_heading = CPUS)]
    cpus_per_task: Option<String>,
    /// Take N CPUs, counted as hardware threads, for each of the step's GPUs
    #[arg(long, value_name = "N", help_heading = CPUS)]
    cpus_per_gpu: Option<String>,
    /// Use at most N hardware threads of each core
    #[arg(long, value_name = "N", help_heading = CPUS)]
    threads_per_core: Option<String>,
    /// Choose CPUs to suit the program: nomultithread or compute_bound (one thread of each core),
    /// multithread (every thread), or memory_bound (one thread of each socket)
    #[arg(long, value_name = "HINT", help_heading = CPUS)]
    hint: Option<String>,
    /// Say what each task is pinned to: threads, cores, sockets, ldoms (NUMA nodes), rank_ldom (the
    /// NUMA node of its rank), none, or an entry for each task in map_cpu:LIST, mask_cpu:LIST,
    /// map_ldom:LIST or mask_ldom:LIST; put `verbose,` first to print the result
    #[arg(long, alias = "cpu_bind", value_name = "BINDING", help_heading = CPUS)]
    cpu_bind: Option<String>,
    /// Set the order in which tasks are given nodes, sockets and cores, as NODES[:SOCKETS[:CORES]];
    /// each is block (fill one first), cyclic (tasks take turns) or fcyclic (each task's CPUs take
    /// turns)
    #[arg(short = 'm', long, value_name = "ORDER", help_heading = CPUS)]
    distribution: Option<String>,
    /// Let tasks share CPUs if there are too few CPUs for each task to have its own
    #[arg(short = 'O', long, help_heading = CPUS)]
    overcommit: bool,
    /// Set OMP_NUM_THREADS and OMP_PLACES in each task to match the task's CPUs
    #[arg(long, help_heading = CPUS)]
    omp: bool,

    /// Take this much memory on each node, such as 16G, and limit the step to that amount; 0 takes
    /// all the available memory
    #[arg(long, value_name = "SIZE", help_heading = MEMORY)]
    mem: Option<String>,
    /// Take this much memory for each of the step's CPUs, and limit the step to the total
    #[arg(long, value_name = "SIZE", help_heading = MEMORY)]
    mem_per_cpu: Option<String>,
    /// Take this much memory for each of the step's GPUs, and limit the step to the total
    #[arg(long, value_name = "SIZE", help_heading = MEMORY)]
    mem_per_gpu: Option<String>,
    /// Say which NUMA nodes each task's memory comes from: local (those of the task's CPUs), rank
    /// (the node of its rank), map_mem:LIST, mask_mem:LIST or none; put `prefer,` first to allow
    /// other nodes too, and `verbose,` to print the result
    #[arg(long, alias = "mem_bind", value_name = "BINDING", help_heading = MEMORY)]
    mem_bind: Option<String>,

    /// Run beside other steps on the same GPUs, CPUs and memory: do not wait for those steps, and
    /// do not make later steps wait
    #[arg(long, help_heading = SHARING)]
    overlap: bool,
    /// Keep other steps off this step's CPUs and GPUs even if no flag asks for any: hold what the
    /// job has for each task, or else one CPU for each task
    #[arg(long, help_heading = SHARING)]
    exact: bool,
    /// Another name for --exact, which keeps other steps off this step's CPUs and GPUs
    #[arg(long, help_heading = SHARING)]
    exclusive: bool,
}

impl PlacementFlags {
    /// Whether `--overlap`, `--exact` or `--exclusive` was given, to say if the step shares its
    /// resources with other steps.
    pub fn says_how_to_share(&self) -> bool {
        self.overlap || self.exact || self.exclusive
    }

    /// Parses the flags' values. `inherited` has the job's defaults for flags that were not typed.
    pub fn request(&self, inherited: &[InheritedFlag]) -> Result<Request, Refusal> {
        let mut defaults = inherited.to_vec();
        defaults.extend(self.accel_bind_defaults()?);
        Request::new(&self.typed_flags(), &defaults)
    }

    /// Turns `--accel-bind` into defaults for `--gpu-bind` and `--nic-bind`. They are defaults and
    /// not flags, because a default is dropped without an error on a node that lacks such devices.
    fn accel_bind_defaults(&self) -> Result<Vec<InheritedFlag>, Refusal> {
        let letters = self.accel_bind.as_deref().unwrap_or_default();
        let mut defaults = Vec::new();
        for letter in letters.chars() {
            let flag = match letter {
                'g' => "gpu-bind",
                'n' => "nic-bind",
                // srun's `v` asks for verbose output, and changes no binding.
                'v' | ',' => continue,
                _ => {
                    let cause = format!("--accel-bind={letters}: write g, n or both");
                    return Err(Refusal::bad_flag(cause));
                }
            };
            let source = "--accel-bind".into();
            defaults.push(InheritedFlag { flag, value: "closest".into(), source });
        }
        Ok(defaults)
    }

    /// Returns the long name of each flag that was typed, with the flag's value if it takes one.
    fn typed_flags(&self) -> Vec<(&'static str, Option<&str>)> {
        let flags = [
            ("ntasks", &self.ntasks),
            ("nodes", &self.nodes),
            ("ntasks-per-node", &self.ntasks_per_node),
            ("ntasks-per-socket", &self.ntasks_per_socket),
            ("ntasks-per-core", &self.ntasks_per_core),
            ("ntasks-per-gpu", &self.ntasks_per_gpu),
            ("gres", &self.gres),
            ("gpus", &self.gpus),
            ("gpus-per-node", &self.gpus_per_node),
            ("gpus-per-socket", &self.gpus_per_socket),
            ("gpus-per-task", &self.gpus_per_task),
            ("gpu-memory", &self.gpu_memory),
            ("gpu-list", &self.gpu_list),
            ("gpu-bind", &self.gpu_bind),
            ("tres-bind", &self.tres_bind),
            ("nic-bind", &self.nic_bind),
            ("gres-flags", &self.gres_flags),
            ("cpus-per-task", &self.cpus_per_task),
            ("cpus-per-gpu", &self.cpus_per_gpu),
            ("tres-per-task", &self.tres_per_task),
            ("threads-per-core", &self.threads_per_core),
            ("hint", &self.hint),
            ("cpu-bind", &self.cpu_bind),
            ("distribution", &self.distribution),
            ("mem", &self.mem),
            ("mem-per-cpu", &self.mem_per_cpu),
            ("mem-per-gpu", &self.mem_per_gpu),
            ("mem-bind", &self.mem_bind),
        ];
        let switches = [
            ("overcommit", self.overcommit),
            ("omp", self.omp),
            ("overlap", self.overlap),
            ("exact", self.exact),
            ("exclusive", self.exclusive),
        ];
        let mut typed = Vec::new();
        for (name, value) in flags {
            if let Some(value) = value {
                typed.push((name, Some(value.as_str())));
            }
        }
        for (name, is_set) in switches {
            if is_set {
                typed.push((name, None));
            }
        }
        typed
    }
}
