//! The placement flags as they are typed. `Request::new` gives them their meaning.

use steprun_plan::InheritedFlag;
use steprun_plan::message::Refusal;
use steprun_plan::request::Request;

const TASKS: &str = "Tasks";
const GPUS: &str = "GPUs";
const CPUS: &str = "CPUs";
const MEMORY: &str = "Memory";
const SHARING: &str = "Steps side by side";

// Values stay text here, so that a flag and the job's variable for it go through one parser.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct PlacementFlags {
    /// Run N tasks [default: the job's, or 1]
    #[arg(short = 'n', long, value_name = "N", help_heading = TASKS)]
    ntasks: Option<String>,
    /// Run on N of the job's nodes
    #[arg(short = 'N', long, value_name = "N", help_heading = TASKS)]
    nodes: Option<String>,
    /// Run N tasks on each node; with -n, at most N
    #[arg(long, alias = "tasks-per-node", value_name = "N", help_heading = TASKS)]
    ntasks_per_node: Option<String>,
    /// Put at most N tasks on each socket
    #[arg(long, value_name = "N", help_heading = TASKS)]
    ntasks_per_socket: Option<String>,
    /// Put at most N tasks on each core
    #[arg(long, value_name = "N", help_heading = TASKS)]
    ntasks_per_core: Option<String>,
    /// Run N tasks on each GPU
    #[arg(long, value_name = "N", help_heading = TASKS)]
    ntasks_per_gpu: Option<String>,
    /// Give each task cpu=N and gres/gpu[:TYPE]=N
    #[arg(long, value_name = "LIST", help_heading = TASKS)]
    tres_per_task: Option<String>,

    /// Take gpu[:TYPE][:N] of the job's GPUs on each node, a part such as gpu:0.25, or none
    #[arg(long, value_name = "LIST", help_heading = GPUS)]
    gres: Option<String>,
    /// Take N of the job's GPUs in all
    #[arg(short = 'G', long, value_name = "[TYPE:]N", help_heading = GPUS)]
    gpus: Option<String>,
    /// Take N GPUs on each node
    #[arg(long, value_name = "[TYPE:]N", help_heading = GPUS)]
    gpus_per_node: Option<String>,
    /// Take N GPUs on each of the job's sockets
    #[arg(long, value_name = "[TYPE:]N", help_heading = GPUS)]
    gpus_per_socket: Option<String>,
    /// Give each task N GPUs of its own, with its CPUs as near as can be
    #[arg(long, value_name = "[TYPE:]N", help_heading = GPUS)]
    gpus_per_task: Option<String>,
    /// Hold only this much of each GPU's memory; alone, of one GPU
    #[arg(long, value_name = "SIZE", help_heading = GPUS)]
    gpu_memory: Option<String>,
    /// Take the GPUs with these node indices, or choose only among them
    #[arg(long, value_name = "LIST", help_heading = GPUS)]
    gpu_list: Option<String>,
    /// [verbose,] closest, single:N, per_task:N, map_gpu:LIST, mask_gpu:LIST or none
    #[arg(long, value_name = "BINDING", help_heading = GPUS)]
    gpu_bind: Option<String>,
    /// closest, to name for each task the network cards nearest its GPUs, or none
    #[arg(long, value_name = "BINDING", help_heading = GPUS)]
    nic_bind: Option<String>,
    /// g for --gpu-bind=closest and n for --nic-bind=closest, where the node has such devices
    #[arg(long, value_name = "LETTERS", help_heading = GPUS)]
    accel_bind: Option<String>,
    /// The same as --gpu-bind and --nic-bind, written gres/gpu:BINDING+gres/nic:BINDING
    #[arg(long, value_name = "BINDING", help_heading = GPUS)]
    tres_bind: Option<String>,
    /// enforce-binding, disable-binding or allow-task-sharing
    #[arg(long, value_name = "LIST", help_heading = GPUS)]
    gres_flags: Option<String>,

    /// Give each task N hardware threads [default: an even share]
    #[arg(short = 'c', long, value_name = "N", help_heading = CPUS)]
    cpus_per_task: Option<String>,
    /// Take N hardware threads for each GPU
    #[arg(long, value_name = "N", help_heading = CPUS)]
    cpus_per_gpu: Option<String>,
    /// Use at most N threads of each core
    #[arg(long, value_name = "N", help_heading = CPUS)]
    threads_per_core: Option<String>,
    /// nomultithread, multithread, compute_bound or memory_bound
    #[arg(long, value_name = "HINT", help_heading = CPUS)]
    hint: Option<String>,
    /// [verbose,] none, threads, cores, sockets, ldoms, rank_ldom, {map,mask}_{cpu,ldom}:LIST
    #[arg(long, alias = "cpu_bind", value_name = "BINDING", help_heading = CPUS)]
    cpu_bind: Option<String>,
    /// Deal CPUs over NODES[:SOCKETS[:CORES]], each block, cyclic or fcyclic
    #[arg(short = 'm', long, value_name = "ORDER", help_heading = CPUS)]
    distribution: Option<String>,
    /// Let tasks share CPUs when there are too few
    #[arg(short = 'O', long, help_heading = CPUS)]
    overcommit: bool,
    /// Set OMP_NUM_THREADS and OMP_PLACES from each task's CPUs
    #[arg(long, help_heading = CPUS)]
    omp: bool,

    /// Hold this much memory and limit the step to it; 0 is all the job's
    #[arg(long, value_name = "SIZE", help_heading = MEMORY)]
    mem: Option<String>,
    /// The same, for each CPU of the step
    #[arg(long, value_name = "SIZE", help_heading = MEMORY)]
    mem_per_cpu: Option<String>,
    /// The same, for each GPU of the step
    #[arg(long, value_name = "SIZE", help_heading = MEMORY)]
    mem_per_gpu: Option<String>,
    /// [verbose,][prefer,] local, rank, map_mem:LIST, mask_mem:LIST or none
    #[arg(long, alias = "mem_bind", value_name = "BINDING", help_heading = MEMORY)]
    mem_bind: Option<String>,

    /// Hold nothing, and wait for nothing
    #[arg(long, help_heading = SHARING)]
    overlap: bool,
    /// Hold the job's CPUs and GPUs per task, or else one CPU for each
    #[arg(long, help_heading = SHARING)]
    exact: bool,
    /// The same as --exact
    #[arg(long, help_heading = SHARING)]
    exclusive: bool,
}

impl PlacementFlags {
    /// Asks for one task with this many CPUs and GPUs. `None` takes all that the job has.
    pub fn for_one_task(cpus: Option<usize>, gpus: Option<usize>) -> Self {
        Self {
            cpus_per_task: cpus.map(|count| count.to_string()),
            gres: gpus.map(|count| format!("gpu:{count}")),
            ..Self::default()
        }
    }

    pub fn says_how_to_share(&self) -> bool {
        self.overlap || self.exact || self.exclusive
    }

    pub fn request(&self, inherited: &[InheritedFlag]) -> Result<Request, Refusal> {
        let mut inherited = inherited.to_vec();
        let letters = self.accel_bind.as_deref().unwrap_or_default();
        for letter in letters.chars().filter(|letter| !"v,".contains(*letter)) {
            let flag = match letter {
                'g' => "gpu-bind",
                'n' => "nic-bind",
                _ => {
                    return Err(Refusal::bad_flag(format!(
                        "--accel-bind={letters}: write g, n or both"
                    )));
                }
            };
            inherited.push(InheritedFlag {
                flag,
                value: "closest".into(),
                source: "--accel-bind".into(),
            });
        }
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
        let flags = flags.into_iter().filter_map(|(name, it)| Some((name, Some(it.as_deref()?))));
        let switches = switches.into_iter().filter_map(|(name, it)| it.then_some((name, None)));
        Request::new(&flags.chain(switches).collect::<Vec<_>>(), &inherited)
    }
}
