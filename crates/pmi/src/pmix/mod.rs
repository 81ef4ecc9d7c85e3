//! PMIx, for Open MPI. OpenPMIx's library serves it, in a process that starts when a task first calls.
//!
//! Tasks know our port before that library has one, so we carry their bytes to it unread.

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
use steprun_discover::brackets::without_domain;
use steprun_discover::processes::Process;
use steprun_plan::node::visibility::Variable;

use self::library::{Host, Library, Value};
use super::port::Port;
use super::wire::{Message, Version};
use super::{Client, Ranks};

const SERVER_NAME: &str = "steprun";

/// A client takes the newest version of the protocol that has one of these.
const ADDRESSES: [&str; 4] =
    ["PMIX_SERVER_URI41", "PMIX_SERVER_URI4", "PMIX_SERVER_URI3", "PMIX_SERVER_URI21"];

const DIRECTORY: &str = "steprun-pmix-";

/// Where the library and Open MPI keep their files, which they leave there after an abort.
pub fn new_directory_name() -> PathBuf {
    let above = Some(PathBuf::from("/dev/shm")).filter(|it| it.is_dir());
    // The hasher's secret keys survive `fork`, so a sweep's items all have the same ones.
    let random = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
    let name = format!("{DIRECTORY}{random:016x}");
    above.unwrap_or_else(std::env::temp_dir).join(name)
}

pub fn variables(
    name: &str,
    rank: usize,
    port: u16,
    directory: &Path,
) -> impl Iterator<Item = Variable> {
    let address = format!("{SERVER_NAME}.0;tcp4://127.0.0.1:{port}");
    let others = [
        ("PMIX_NAMESPACE", name.into()),
        ("PMIX_RANK", rank.to_string()),
        ("PMIX_SECURITY_MODE", "native".into()),
        ("PMIX_GDS_MODULE", "hash".into()),
        ("PMIX_MCA_gds", "hash".into()),
        ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC".into()),
        // Open MPI 4 would run alone under any launcher that it does not know by name.
        ("OMPI_MCA_schizo", "ompi".into()),
    ];
    let all = ADDRESSES.map(|name| (name, address.clone())).into_iter().chain(others);
    let is_users = |name| std::env::var(name).is_ok_and(|it| !it.contains(DIRECTORY));
    let of_memory = ["OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory"];
    let of_memory = of_memory.into_iter().filter(move |&name| !is_users(name));
    let all = all.chain(of_memory.map(|name| (name, directory.display().to_string())));
    all.map(|(name, value)| (name, Some(value)))
}

/// Whether the caller's first bytes, which this waits for and leaves unread, are a task's greeting.
/// In every version of the protocol that is one write, which has the name of the task's namespace.
pub fn is_greeting(caller: &impl AsRawFd, namespace: &str) -> bool {
    let mut bytes = [0; 4096];
    let count = recv(caller.as_raw_fd(), &mut bytes, MsgFlags::MSG_PEEK).unwrap_or(0);
    memchr::memmem::find(&bytes[..count], namespace.as_bytes()).is_some()
}

struct Step {
    ranks: Ranks,
    keeper: Mutex<UnixStream>,
    /// With how often it has been used.
    launcher: Mutex<(Option<Client>, usize)>,
    /// How many calls the library has accepted, and how many have ended.
    accepted: AtomicUsize,
    ended: AtomicUsize,
}

impl Step {
    fn tell(&self, news: Message) {
        let _ = self.keeper.lock().map(|mut keeper| keeper.write_all(&news.encode()));
    }

    fn about(&self, command: &str, rank: usize) -> Message {
        let here = rank.saturating_sub(self.ranks.first());
        Message::new(Version::Two, command).with("rank", here.to_string())
    }

    fn fail(&self, error: &anyhow::Error) {
        self.tell(Message::new(Version::Two, "failed").with("why", format!("{error:#}")));
    }

    /// Each node's `part`.
    fn gather(&self, part: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (launcher, rounds) = &mut *self.launcher.lock().unwrap();
        *rounds += 1;
        match launcher.as_mut().filter(|_| self.ranks.has_other_nodes()) {
            Some(launcher) => launcher.gather(&self.ranks, &format!("x{rounds}"), part),
            None => Ok(vec![part.into()]),
        }
    }
}

// The keeper is told before the task goes on, so it has the news by the time that the task ends.
impl Host for Step {
    fn connected(&self, rank: usize) {
        self.accepted.fetch_add(1, SeqCst);
        self.tell(self.about("connected", rank));
    }

    fn finalized(&self, rank: usize) {
        self.tell(self.about("finalized", rank));
    }

    fn aborted(&self, rank: usize, code: i32) {
        self.tell(self.about("abort", rank).with("exitcode", code.to_string()));
    }

    fn fence(&self, members: Option<usize>, data: &[u8]) -> Option<Vec<u8>> {
        // The launcher's barrier takes every node.
        if self.ranks.has_other_nodes() && members.is_some_and(|it| it != self.ranks.total()) {
            return None;
        }
        self.gather(data).inspect_err(|error| self.fail(error)).ok().map(|all| all.concat())
    }
}

/// Returns only if it fails.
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
    let library = library.map_err(|it| anyhow!("its program speaks PMIx, and {it}; {remedy}"))?;
    let step: &'static Step = Box::leak(Box::new(Step {
        ranks: ranks.clone(),
        keeper: keeper.try_clone()?.into(),
        launcher: (launcher, 0).into(),
        accepted: 0.into(),
        ended: 0.into(),
    }));
    let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    let (host, directory) = (without_domain(&host), &*directory.to_string_lossy());
    let settings = [
        ("pmix.srv.nspace", Value::Text(SERVER_NAME.into())),
        ("pmix.srv.rank", Value::Rank(0)),
        ("pmix.hname", Value::Text(host.into())),
        ("pmix.srvr.tmpdir", Value::Text(directory.into())),
        ("pmix.sys.tmpdir", Value::Text(directory.into())),
    ];
    library.start(step, &settings)?;
    let hosts = step.gather(host.as_bytes())?;
    let hosts = Vec::from_iter(hosts.iter().map(|it| String::from_utf8_lossy(it).into_owned()));
    let here = ranks.first()..ranks.first() + ranks.here();
    let address = library.register(&ranks.name, here, &description(ranks, &hosts, directory))?;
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
        callers = port.own_callers()?;
    }
}

/// The one that a task has loaded speaks its version for certain, and may be the only one here.
fn tasks_own_library() -> Option<String> {
    let keeper = std::os::unix::process::parent_id();
    let ids = std::fs::read_dir("/proc").ok()?.flatten();
    let ids = ids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_task =
        |&id: &u32| Process::with_id(id).is_some_and(|it| it.line().any(|it| it.id == keeper));
    ids.filter(is_task).find_map(|id| {
        let maps = std::fs::read_to_string(format!("/proc/{id}/maps")).ok()?;
        let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        // A task in a container may have one that is not ours to see.
        let mut ours =
            paths.filter(|path| path.contains("/libpmix.so") && Path::new(path).exists());
        ours.next().map(str::to_owned)
    })
}

/// What Open MPI asks of its launcher, under the keys of the PMIx standard.
fn description(ranks: &Ranks, hosts: &[String], directory: &str) -> Vec<(&'static str, Value)> {
    let (mut lists, mut places) = (Vec::new(), Vec::new());
    for (node, &count) in ranks.by_node.iter().enumerate() {
        let own = (places.len()..).take(count);
        lists.push(Vec::from_iter(own.map(|rank| rank.to_string())).join(","));
        places.extend((0..count).map(|local| (node, local)));
    }
    let of_rank = |(rank, &(node, local)): (usize, &(usize, usize))| {
        let facts = vec![
            ("pmix.rank", Value::Rank(rank)),
            ("pmix.appnum", Value::Number(0)),
            ("pmix.lrank", Value::Short(local)),
            ("pmix.nrank", Value::Short(local)),
            ("pmix.nodeid", Value::Number(node)),
            ("pmix.hname", Value::Text(hosts[node].clone())),
        ];
        ("pmix.pdata", Value::List(facts))
    };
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
    facts.extend(places.iter().enumerate().map(of_rank));
    facts
}

/// Carries one task's bytes to the library at `address` and back, until either closes its end.
fn relay(step: &Step, task: TcpStream, address: &str) -> io::Result<()> {
    if !is_greeting(&task, &step.ranks.name) {
        let _ = task.shutdown(Shutdown::Both);
        return Ok(());
    }
    // Never closed on a failure of ours, since a task that is turned away would run alone as rank 0.
    let task = ManuallyDrop::new(task);
    let server = TcpStream::connect(address)?;
    server.set_nodelay(true)?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            let _ = io::copy(&mut &*task, &mut &server);
            server.shutdown(Shutdown::Write)
        })?;
        let _ = io::copy(&mut &server, &mut &*task);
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
