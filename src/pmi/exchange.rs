//! What each PMI request means, and when a step can no longer finish. No I/O.

use super::Abort;
use super::store::{Space, Store};
use super::wire::{Message, Version};

const MAX_NAME_BYTES: usize = 256;
const MAX_VALUE_BYTES: usize = 1024;

/// The error for a value that came by PMI-2, and that PMI-1 has no way to spell.
const NEEDS_PMI2: &str = "value_needs_pmi2";

pub struct Exchange {
    name: String,
    tasks: Vec<Task>,
    store: Store,
    /// The ranks in the barrier, each with the reply that lets it out.
    barrier: Vec<(usize, Message)>,
    /// The ranks that wait for a node attribute, each with its request.
    watchers: Vec<(usize, Message)>,
    /// The first rank to end, and its exit status. No barrier can complete after that.
    first_ended: Option<(usize, u8)>,
    /// Replies to send, and to whom.
    pub outbox: Vec<(usize, Message)>,
}

#[derive(Clone, Default)]
struct Task {
    initialized: bool,
    finalized: bool,
    waiting: bool,
    ended: bool,
}

impl Exchange {
    pub fn new(name: &str, tasks: usize) -> Self {
        Self {
            name: name.into(),
            tasks: vec![Task::default(); tasks],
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

    pub fn task_ended(&mut self, rank: usize, status: u8) -> Result<(), Abort> {
        self.tasks[rank].ended = true;
        self.first_ended.get_or_insert((rank, status));
        // The others may be waiting for it inside the MPI library, where we cannot see them.
        let unfinished = self.tasks[rank].initialized && !self.tasks[rank].finalized;
        if unfinished && self.tasks.iter().any(|task| !task.ended && !task.finalized) {
            let reason = "ended without calling MPI_Finalize".into();
            return Err(Abort { rank, status: status.max(1), reason });
        }
        self.check_progress()
    }

    fn check_progress(&self) -> Result<(), Abort> {
        let Some((rank, status)) = self.first_ended else { return Ok(()) };
        let nobody_can_put = || self.tasks.iter().all(|task| task.ended || task.waiting);
        if self.barrier.is_empty() && (self.watchers.is_empty() || !nobody_can_put()) {
            return Ok(());
        }
        let reason = "ended while other tasks wait for it".into();
        Err(Abort { rank, status: status.max(1), reason })
    }

    /// `None` if the reply must wait for other tasks. An error says what the task sent.
    fn answer(&mut self, rank: usize, request: Message) -> Result<Option<Message>, String> {
        let command = request.text("cmd").ok_or("a message with no command")?;
        let field = |key| request.get(key).ok_or_else(|| format!("{command} with no {key}"));
        let size = self.tasks.len().to_string();
        let ok = reply(&request, Ok(()));
        let failure = |why| reply(&request, Err(why));
        Ok(Some(match command {
            "init" => {
                self.tasks[rank].initialized = true;
                self.tasks[rank].finalized = false;
                match field("pmi_version")? {
                    b"1" => ok.with("pmi_version", "1").with("pmi_subversion", "1"),
                    _ => ok.with("pmi_version", "2").with("pmi_subversion", "0"),
                }
            }
            "fullinit" => (ok.with("pmi-version", "2").with("pmi-subversion", "0"))
                .with("rank", rank.to_string())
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
            "get_my_kvsname" => ok.with("kvsname", &self.name),
            "job-getid" => ok.with("jobid", &self.name),
            "put" | "kvs-put" => {
                self.store.put(Space::Job, field("key")?, field("value")?)?;
                ok
            }
            "get" | "kvs-get" | "info-getjobattr" => {
                let mapping = format!("(vector,(0,1,{size}))");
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
                    self.tasks.iter_mut().for_each(|task| task.waiting = false);
                    self.outbox.append(&mut self.barrier);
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
    Abort { rank, status, reason }
}
