//! Serves PMIx, which Open MPI uses, by hosting OpenPMIx's own server library.
//!
//! Most steps never use PMIx, so the library is loaded only when a task first connects, in a child
//! of the step's supervising process. The tasks must be given a port before that. They therefore
//! connect to steprun's port, and the child copies their bytes to and from the library's port.

mod library;

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, recv};
use procfs::process::MMapPath;
use steprun_discover::host_list::without_domain;
use steprun_discover::processes::Process;
use steprun_plan::node::visibility::Variable;

use self::library::{Host, Library, Value};
use crate::port::Port;
use crate::wire::{Message, Version};
use crate::{Client, Ranks};

/// The PMIx namespace of the server itself.
const SERVER_NAME: &str = "steprun";

/// The variables that give a task the PMIx server's address, one for each version of the PMIx
/// protocol. A client uses the newest version that it knows and whose variable is set.
const ADDRESSES: [&str; 4] =
    ["PMIX_SERVER_URI41", "PMIX_SERVER_URI4", "PMIX_SERVER_URI3", "PMIX_SERVER_URI21"];

/// The variables that tell Open MPI 4 and Open MPI 5 where to put their files of shared memory.
const SHARED_MEMORY_DIRECTORIES: [&str; 2] =
    ["OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory"];

const DIRECTORY_PREFIX: &str = "steprun-pmix-";

/// Returns a new path for the directory in which `libpmix` and Open MPI are to keep a step's files.
/// Both leave their files behind after an abort, so steprun removes the directory itself.
pub fn new_directory_name() -> PathBuf {
    let shared_memory = Path::new("/dev/shm");
    let parent = if shared_memory.is_dir() { shared_memory.into() } else { std::env::temp_dir() };
    // Other users must not be able to guess the name of the step's PMIx directory. The hasher's
    // random keys survive `fork`, so the process id and the time are what tell apart steps that
    // were forked from one process.
    let random = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
    let name = format!("{DIRECTORY_PREFIX}{random:016x}");
    parent.join(name)
}

/// Returns the environment variables through which the task `rank` of the step `name` finds the
/// PMIx server.
pub fn variables(name: &str, rank: usize, port: u16, directory: &Path) -> Vec<Variable> {
    let mut variables = Vec::new();
    for variable in ADDRESSES {
        variables.push((variable, format!("{SERVER_NAME}.0;tcp4://127.0.0.1:{port}")));
    }
    variables.extend([
        ("PMIX_NAMESPACE", name.into()),
        ("PMIX_RANK", rank.to_string()),
        ("PMIX_SECURITY_MODE", "native".into()),
        ("PMIX_GDS_MODULE", "hash".into()),
        ("PMIX_MCA_gds", "hash".into()),
        ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC".into()),
        // Without this variable, Open MPI 4 runs each task as a separate MPI world under a launcher
        // that it does not know by name.
        ("OMPI_MCA_schizo", "ompi".into()),
    ]);
    for variable in SHARED_MEMORY_DIRECTORIES {
        // If the user has chosen a directory for Open MPI's shared memory, it is kept. A directory
        // that an enclosing steprun step has chosen is replaced.
        let is_users = std::env::var(variable).is_ok_and(|path| !path.contains(DIRECTORY_PREFIX));
        if !is_users {
            variables.push((variable, directory.display().to_string()));
        }
    }
    variables.into_iter().map(|(name, value)| (name, Some(value))).collect()
}

/// Waits for the first bytes on a new connection, and returns whether they are a PMIx client's
/// greeting. The bytes are left unread. In every version of the protocol the greeting is one write,
/// which has the name of the task's namespace in it.
pub fn is_greeting(caller: &impl AsRawFd, namespace: &str) -> bool {
    let mut bytes = [0; 4096];
    let count = recv(caller.as_raw_fd(), &mut bytes, MsgFlags::MSG_PEEK).unwrap_or(0);
    memchr::memmem::find(&bytes[..count], namespace.as_bytes()).is_some()
}

/// The state that the threads of the PMIx server's process share.
struct ServerState {
    ranks: Ranks,
    /// The socket on which this process reports to the step's supervising process what the tasks
    /// do.
    keeper: Mutex<UnixStream>,
    other_nodes: Mutex<OtherNodes>,
    /// The number of tasks' connections that `libpmix` has accepted.
    accepted: AtomicUsize,
    /// The number of tasks' connections that `libpmix` has closed, whether it accepted them or not.
    ended: AtomicUsize,
}

/// The connection through which the PMIx server swaps data with the step's other nodes.
struct OtherNodes {
    launcher: Option<Client>,
    /// How many times data has been exchanged with the other nodes. The number makes the PMI keys
    /// of each exchange unique.
    rounds: usize,
}

impl ServerState {
    fn report(&self, report: Message) {
        if let Ok(mut keeper) = self.keeper.lock() {
            let _ = keeper.write_all(&report.encode());
        }
    }

    /// Returns a report to the step's supervising process about the task `rank`. In the report, the
    /// rank counts from 0 on this node.
    fn about(&self, command: &str, rank: usize) -> Message {
        let here = rank.saturating_sub(self.ranks.first());
        Message::new(Version::Two, command).with("rank", here.to_string())
    }

    fn fail(&self, error: &anyhow::Error) {
        self.report(Message::failure_report(error));
    }

    /// Sends the bytes `part` to all the step's nodes, and returns the bytes that each node has
    /// sent.
    fn gather(&self, part: &[u8]) -> Result<Vec<Vec<u8>>> {
        let OtherNodes { launcher, rounds } = &mut *self.other_nodes.lock().unwrap();
        *rounds += 1;
        match launcher {
            Some(launcher) if self.ranks.has_other_nodes() => {
                launcher.gather(&self.ranks, &format!("x{rounds}"), part)
            }
            _ => Ok(vec![part.into()]),
        }
    }
}

// A task's call of `MPI_Init` or `MPI_Finalize` is reported to the step's supervising process
// before `libpmix` lets the task go on. So when a task has ended, the supervising process can
// already read whether that task called `MPI_Finalize`.
impl Host for ServerState {
    fn connected(&self, rank: usize) {
        self.accepted.fetch_add(1, SeqCst);
        self.report(self.about("connected", rank));
    }

    fn finalized(&self, rank: usize) {
        self.report(self.about("finalized", rank));
    }

    fn aborted(&self, rank: usize, code: i32) {
        self.report(self.about("abort", rank).with("exitcode", code.to_string()));
    }

    fn fence(&self, members: Option<usize>, data: &[u8]) -> Option<Vec<u8>> {
        // The PMI barrier of `srun` or `mpiexec` waits for every node, so a PMIx fence of only some
        // ranks cannot use it.
        if self.ranks.has_other_nodes() && members.is_some_and(|count| count != self.ranks.total())
        {
            return None;
        }
        match self.gather(data) {
            Ok(parts) => Some(parts.concat()),
            Err(error) => {
                self.fail(&error);
                None
            }
        }
    }
}

/// Serves PMIx on `port` until this process is killed. Returns only with an error.
///
/// `callers` are the connections that the parent process has already accepted on the port.
pub fn serve(
    ranks: &Ranks,
    directory: &Path,
    port: &Port,
    mut callers: Vec<TcpStream>,
    launcher: Option<Client>,
    keeper: &UnixStream,
) -> Result<()> {
    let library = Library::load(tasks_own_library().as_deref().unwrap_or("libpmix.so.2"));
    let remedy = "install OpenPMIx, or use `mpirun steprun --per-rank ...`";
    let library =
        library.map_err(|cause| anyhow!("its program speaks PMIx, and {cause}; {remedy}"))?;

    // Start `libpmix`'s server. Its threads use `step` for as long as this process lives.
    let step: &'static ServerState = Box::leak(Box::new(ServerState {
        ranks: ranks.clone(),
        keeper: keeper.try_clone()?.into(),
        other_nodes: OtherNodes { launcher, rounds: 0 }.into(),
        accepted: 0.into(),
        ended: 0.into(),
    }));
    let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    let host = without_domain(&host);
    let directory = &*directory.to_string_lossy();
    let settings = [
        ("pmix.srv.nspace", Value::Text(SERVER_NAME.into())),
        ("pmix.srv.rank", Value::Rank(0)),
        ("pmix.hname", Value::Text(host.into())),
        ("pmix.srvr.tmpdir", Value::Text(directory.into())),
        ("pmix.sys.tmpdir", Value::Text(directory.into())),
    ];
    library.start(step, &settings)?;

    // Describe the step to `libpmix`. That needs the names of all the step's nodes.
    let hosts = step.gather(host.as_bytes())?;
    let hosts = Vec::from_iter(hosts.iter().map(|name| String::from_utf8_lossy(name).into_owned()));
    let here = ranks.first()..ranks.first() + ranks.here();
    let address = library.register(&ranks.name, here, &description(ranks, &hosts, directory))?;

    // Give each task's connection a thread that copies its bytes to and from `libpmix`'s own port.
    loop {
        for caller in callers {
            let address = address.clone();
            thread::Builder::new().spawn(move || {
                if let Err(error) = relay(step, caller, &address) {
                    step.fail(&error.into());
                }
            })?;
        }
        poll(&mut [PollFd::new(port.listener.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
        callers = port.accept_own_users()?;
    }
}

/// Returns the path of the `libpmix` that one of the tasks has loaded. That library is sure to know the
/// task's version of the protocol, and may be the only `libpmix` on the node.
fn tasks_own_library() -> Option<String> {
    let keeper = std::os::unix::process::parent_id();
    for process in Process::all() {
        let id = process.id;
        let descends_from_keeper = process.with_ancestors().any(|ancestor| ancestor.id == keeper);
        if descends_from_keeper && let Some(library) = library_mapped_by(id) {
            return Some(library);
        }
    }
    None
}

/// Returns the path of the `libpmix` that the process `id` has mapped, if this process can open it.
fn library_mapped_by(id: u32) -> Option<String> {
    for mapping in procfs::process::Process::new(id as i32).ok()?.maps().ok()? {
        let MMapPath::Path(path) = mapping.pathname else { continue };
        // A task in a container may have its `libpmix` at a path that does not exist outside the
        // container.
        let text = path.to_string_lossy();
        if text.contains("/libpmix.so") && path.exists() {
            return Some(text.into_owned());
        }
    }
    None
}

/// Returns the facts about a step that Open MPI asks its launcher for, under the PMIx standard's keys.
fn description(ranks: &Ranks, hosts: &[String], directory: &str) -> Vec<(&'static str, Value)> {
    // For each node, its ranks as a list such as `4,5,6`.
    let mut lists = Vec::new();
    let mut facts_of_tasks = Vec::new();
    for (node, &count) in ranks.by_node.iter().enumerate() {
        let mut list = Vec::new();
        for local_rank in 0..count {
            let rank = facts_of_tasks.len();
            list.push(rank.to_string());
            let task = vec![
                ("pmix.rank", Value::Rank(rank)),
                ("pmix.appnum", Value::Number(0)),
                ("pmix.lrank", Value::Short(local_rank)),
                ("pmix.nrank", Value::Short(local_rank)),
                ("pmix.nodeid", Value::Number(node)),
                ("pmix.hname", Value::Text(hosts[node].clone())),
            ];
            facts_of_tasks.push(("pmix.pdata", Value::List(task)));
        }
        lists.push(list.join(","));
    }
    let mut facts = vec![
        ("pmix.jobid", Value::Text(ranks.name.clone())),
        ("pmix.univ.size", Value::Number(ranks.total())),
        ("pmix.job.size", Value::Number(ranks.total())),
        ("pmix.max.size", Value::Number(ranks.total())),
        ("pmix.job.napps", Value::Number(1)),
        ("pmix.local.size", Value::Number(ranks.here())),
        ("pmix.node.size", Value::Number(ranks.here())),
        ("pmix.lldr", Value::Rank(ranks.first())),
        ("pmix.lpeers", Value::Text(lists[ranks.node].clone())),
        ("pmix.nmap", Value::Text(hosts.join(","))),
        ("pmix.pmap", Value::Text(lists.join(";"))),
        ("pmix.tmpdir", Value::Text(directory.into())),
        ("pmix.nsdir", Value::Text(directory.into())),
        ("pmix.tdir.rmclean", Value::True),
    ];
    facts.extend(facts_of_tasks);
    facts
}

/// Copies bytes between one task and `libpmix`'s server at `address`, until either closes its
/// connection.
fn relay(step: &ServerState, task: TcpStream, address: &str) -> io::Result<()> {
    if !is_greeting(&task, &step.ranks.name) {
        let _ = task.shutdown(Shutdown::Both);
        return Ok(());
    }
    // The task's connection stays open if this function fails. A task of Open MPI whose connection is
    // closed goes on alone, as rank 0 of a world of its own.
    let task = ManuallyDrop::new(task);
    let server = TcpStream::connect(address)?;
    server.set_nodelay(true)?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            let _ = io::copy(&mut &*task, &mut &server);
            server.shutdown(Shutdown::Write)
        })?;
        let _ = io::copy(&mut &server, &mut &*task);

        // If `libpmix` has closed more connections than it has accepted, it has rejected this task.
        if step.ended.fetch_add(1, SeqCst) >= step.accepted.load(SeqCst) {
            let cause = "libpmix has turned a task away; use `mpirun steprun --per-rank ...`";
            step.fail(&anyhow!(cause));
        } else {
            let _ = task.shutdown(Shutdown::Both);
        }
        io::Result::Ok(())
    })?;
    drop(ManuallyDrop::into_inner(task));
    Ok(())
}
