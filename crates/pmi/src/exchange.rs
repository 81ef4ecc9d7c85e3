//! What each PMI request means, and when a step can no longer finish. No I/O.

use super::store::{Space, Store};
use super::wire::{Message, Version};
use super::{Abort, Ranks};

const MAX_NAME_BYTES: usize = 256;
const MAX_VALUE_BYTES: usize = 1024;

/// The error for a value that came by PMI-2, and that PMI-1 has no way to spell.
const NEEDS_PMI2: &str = "value_needs_pmi2";

pub struct Exchange {
    ranks: Ranks,
    tasks: Vec<Task>,
    store: Store,
    /// The ranks in the barrier, each with the reply that lets it out.
    barrier: Vec<(usize, Message)>,
    /// The ranks that wait for a node attribute, each with its request.
    watchers: Vec<(usize, Message)>,
    /// The first rank to end, and its exit status. No barrier can complete after that.
    first_ended: Option<(usize, u8)>,
    /// The same for the first rank to end without ever calling. The others may wait for it where
    /// we cannot see: in PMIx's barriers, or as MPICH 5 does in shared memory.
    first_stranger: Option<(usize, u8)>,
    /// What has been put since the last barrier, as messages for the other nodes.
    news: Vec<u8>,
    /// That, once every task here is in the barrier. [`Self::hear`] then takes the others'.
    pub to_share: Option<Vec<u8>>,
    /// Replies to send, and to whom.
    pub outbox: Vec<(usize, Message)>,
}

#[derive(Clone, Copy, Default)]
struct Task {
    initialized: bool,
    finalized: bool,
    waiting: bool,
    ended: bool,
}

impl Exchange {
    pub fn new(ranks: Ranks) -> Self {
        Self {
            tasks: vec![Task::default(); ranks.here()],
            ranks,
            first_stranger: None,
            news: Vec::new(),
            to_share: None,
            store: Store::default(),
            barrier: Vec::new(),
            watchers: Vec::new(),
            first_ended: None,
            outbox: Vec::new(),
        }
    }

    pub fn handle(&mut self, rank: usize, request: Message) -> Result<(), Abort> {
        match request.text("cmd").or(request.text("mcmd")) {
            Some("abort") => Err(requested_abort(rank, &request)),
            Some("spawn") => Err(Abort::failure(
                rank,
                "called MPI_Comm_spawn, which steprun does not serve; \
                 use `mpiexec steprun --per-rank`",
            )),
            _ => {
                let reply =
                    self.answer(rank, request).map_err(|sent| Abort::garbled(rank, &sent))?;
                self.outbox.extend(reply.map(|reply| (rank, reply)));
                self.check_progress()
            }
        }
    }

    /// What a child of the server reports: other nodes' keys, or what a task has said through PMIx.
    pub(super) fn hear(&mut self, news: &Message) -> Result<(), Abort> {
        let failed = |why: &str| Abort::of_ours(anyhow::anyhow!("{why}"));
        let rank = news.text("rank").and_then(|rank| rank.parse().ok());
        match (news.text("cmd"), rank.filter(|&rank: &usize| rank < self.tasks.len())) {
            (Some("put"), _) => {
                let [key, value] = ["key", "value"].map(|name| news.get(name).unwrap_or_default());
                self.store
                    .put(Space::Job, key, value)
                    .map_err(|it| failed(&format!("it has {it}")))?;
            }
            (Some("gathered"), _) => self.open_barrier(),
            (Some("connected"), Some(rank)) => {
                if self.tasks[rank].initialized && !self.tasks[rank].finalized {
                    return Err(Abort::two_programs(rank));
                }
                self.tasks[rank] = Task { initialized: true, finalized: false, ..self.tasks[rank] };
            }
            (Some("finalized"), Some(rank)) => self.tasks[rank].finalized = true,
            (Some("abort"), Some(rank)) => return Err(requested_abort(rank, news)),
            _ => return Err(failed(news.text("why").unwrap_or_default())),
        }
        self.check_progress()
    }

    fn open_barrier(&mut self) {
        self.tasks.iter_mut().for_each(|task| task.waiting = false);
        self.outbox.append(&mut self.barrier);
    }

    pub fn task_ended(&mut self, rank: usize, status: u8) -> Result<(), Abort> {
        self.tasks[rank].ended = true;
        self.first_ended.get_or_insert((rank, status));
        if !self.tasks[rank].initialized {
            self.first_stranger.get_or_insert((rank, status));
        }
        // The others may be waiting for it inside the MPI library, where we cannot see them.
        let unfinished = self.tasks[rank].initialized && !self.tasks[rank].finalized;
        let others_go_on = self.tasks.iter().any(|task| !task.ended && !task.finalized);
        if unfinished && (others_go_on || self.ranks.has_other_nodes()) {
            let how = "ended without calling MPI_Finalize";
            return Err(Abort::left_the_world(rank, status.max(1), how));
        }
        self.check_progress()
    }

    fn check_progress(&self) -> Result<(), Abort> {
        let nobody_can_put = || self.tasks.iter().all(|task| task.ended || task.waiting);
        let some_wait = !self.barrier.is_empty() || !self.watchers.is_empty() && nobody_can_put();
        let some_use_mpi =
            || self.tasks.iter().any(|task| task.initialized && !task.finalized && !task.ended);
        let stranger = self.first_stranger.filter(|_| some_use_mpi());
        let Some((rank, status)) = self.first_ended.filter(|_| some_wait).or(stranger) else {
            return Ok(());
        };
        Err(Abort::left_the_world(rank, status.max(1), "ended while other tasks wait for it"))
    }

    /// `None` if the reply must wait for other tasks. An error says what the task sent.
    fn answer(&mut self, rank: usize, request: Message) -> Result<Option<Message>, String> {
        let command = request.text("cmd").ok_or("a message with no command")?;
        let field = |key| request.get(key).ok_or_else(|| format!("{command} with no {key}"));
        let size = self.ranks.total().to_string();
        let ok = reply(&request, Ok(()));
        let failure = |why| reply(&request, Err(why));
        if matches!(command, "init" | "fullinit") {
            self.tasks[rank] = Task { initialized: true, finalized: false, ..self.tasks[rank] };
        }
        Ok(Some(match command {
            "init" => match field("pmi_version")? {
                b"1" => ok.with("pmi_version", "1").with("pmi_subversion", "1"),
                _ => ok.with("pmi_version", "2").with("pmi_subversion", "0"),
            },
            "fullinit" => (ok.with("pmi-version", "2").with("pmi-subversion", "0"))
                .with("rank", (self.ranks.first() + rank).to_string())
                .with("size", size)
                .with("appnum", "0")
                .with("pmiverbose", "FALSE"),
            "finalize" => {
                self.tasks[rank].finalized = true;
                ok
            }
            "get_maxes" => ok
                .with("kvsname_max", MAX_NAME_BYTES.to_string())
                .with("keylen_max", MAX_NAME_BYTES.to_string())
                .with("vallen_max", MAX_VALUE_BYTES.to_string()),
            "get_appnum" => ok.with("appnum", "0"),
            "get_universe_size" => ok.with("size", size),
            "get_my_kvsname" => ok.with("kvsname", &self.ranks.name),
            "job-getid" => ok.with("jobid", &self.ranks.name),
            "put" | "kvs-put" => {
                let (key, value) = (field("key")?, field("value")?);
                self.store.put(Space::Job, key, value)?;
                if self.ranks.has_other_nodes() {
                    let put = Message::new(Version::Two, "put").with("key", key);
                    self.news.extend(put.with("value", value).encode());
                }
                ok
            }
            "get" | "kvs-get" | "info-getjobattr" => {
                let mapping = self.ranks.mapping();
                found(
                    &request,
                    match field("key")? {
                        b"PMI_process_mapping" => Some(mapping.as_bytes()),
                        b"universeSize" => Some(size.as_bytes()),
                        key => self.store.get(Space::Job, key),
                    },
                )
            }
            "barrier_in" | "kvs-fence" => {
                self.begin_waiting(rank)?;
                self.barrier.push((rank, ok));
                if self.barrier.len() == self.tasks.len() {
                    match self.ranks.has_other_nodes() {
                        true => self.to_share = Some(std::mem::take(&mut self.news)),
                        false => self.open_barrier(),
                    }
                }
                return Ok(None);
            }
            "info-putnodeattr" => {
                self.store.put(Space::Node, field("key")?, field("value")?)?;
                self.wake_watchers();
                ok
            }
            "info-getnodeattr" => {
                let waits = request.get("wait").is_some_and(|it| it.eq_ignore_ascii_case(b"true"));
                match self.store.get(Space::Node, field("key")?) {
                    None if waits => {
                        self.begin_waiting(rank)?;
                        self.watchers.push((rank, request));
                        return Ok(None);
                    }
                    value => found(&request, value),
                }
            }
            "publish_name" | "name-publish" => {
                let name = field("service").or(field("name"))?;
                if self.store.get(Space::Names, name).is_some() {
                    return Ok(Some(failure("already_published")));
                }
                self.store.put(Space::Names, name, field("port")?)?;
                ok
            }
            "unpublish_name" | "name-unpublish" => {
                let removed = self.store.remove(Space::Names, field("service").or(field("name"))?);
                if removed { ok } else { failure("not_published") }
            }
            "lookup_name" | "name-lookup" => {
                match self.store.get(Space::Names, field("service").or(field("name"))?) {
                    None => failure("not_published"),
                    Some(port) if request.version == Version::One => {
                        let is_a_word = !port.iter().any(|byte| b" \n".contains(byte));
                        if is_a_word { ok.with("port", port) } else { failure(NEEDS_PMI2) }
                    }
                    // MPICH's client reads the first, and Slurm's the second.
                    Some(port) => ok.with("port", port).with("value", port),
                }
            }
            _ => return Err(format!("the unknown command {command:.64}")),
        }))
    }

    fn begin_waiting(&mut self, rank: usize) -> Result<(), String> {
        if std::mem::replace(&mut self.tasks[rank].waiting, true) {
            return Err("a request to wait while it was already waiting".into());
        }
        Ok(())
    }

    fn wake_watchers(&mut self) {
        self.watchers.retain(|(rank, request)| {
            let task = &mut self.tasks[*rank];
            let key = request.get("key").unwrap_or_default();
            if let Some(value) = self.store.get(Space::Node, key) {
                self.outbox.push((*rank, found(request, Some(value))));
                task.waiting = false;
            }
            task.waiting
        });
    }
}

/// The start of the reply to `request`.
fn reply(request: &Message, outcome: Result<(), &str>) -> Message {
    let command = request.text("cmd").unwrap_or_default();
    let name = match (request.version, command) {
        (Version::Two, _) => format!("{command}-response"),
        (_, "init") => "response_to_init".into(),
        (_, "finalize") => "finalize_ack".into(),
        (_, "barrier_in") => "barrier_out".into(),
        _ => match command.strip_prefix("get_") {
            Some(subject) => subject.into(),
            None => format!("{}_result", command.trim_end_matches("_name")),
        },
    };
    let mut reply = Message::new(request.version, &name);
    if let Some(thread) = request.get("thrid") {
        reply = reply.with("thrid", thread);
    }
    match (outcome, request.version) {
        (Ok(()), _) => reply.with("rc", "0"),
        (Err(why), Version::One) => reply.with("rc", "-1").with("msg", why),
        (Err(why), Version::Two) => reply.with("rc", "-1").with("errmsg", why),
    }
}

fn found(request: &Message, value: Option<&[u8]>) -> Message {
    let ok = reply(request, Ok(()));
    match (value, request.version) {
        (Some(value), Version::One) if value.contains(&b'\n') => reply(request, Err(NEEDS_PMI2)),
        (Some(value), Version::One) => ok.with("value", value),
        (Some(value), Version::Two) => ok.with("found", "TRUE").with("value", value),
        (None, Version::One) => reply(request, Err("key_not_found")),
        (None, Version::Two) => ok.with("found", "FALSE"),
    }
}

fn requested_abort(rank: usize, request: &Message) -> Abort {
    let code: i64 = request.text("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1);
    // A code of 256 must not read as success.
    let status = (code as u8).max((code != 0).into());
    let mut reason = format!("aborted with code {code}");
    if let Some(text) = ["message", "msg", "error_msg"].iter().find_map(|key| request.get(key)) {
        reason = format!("{reason}: {:.500}", String::from_utf8_lossy(text).replace("\\ ", " "));
    }
    Abort::left_the_world(rank, status, &reason)
}
