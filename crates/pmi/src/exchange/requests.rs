//! Answers each command of PMI-1 and PMI-2. Where one `match` arm has two command names, the first
//! is PMI-1's.

use super::{Exchange, reply};
use crate::store::Space;
use crate::wire::{Message, Version};

/// The longest key, and the longest name of a key-value space, that clients are told to expect.
const MAX_NAME_BYTES: usize = 256;
/// The longest value that clients are told they may store.
const MAX_VALUE_BYTES: usize = 1024;

/// A description of what a task has sent that breaks the PMI protocol, worded to follow "it sent"
/// in an error message.
type Garbled = String;

impl Exchange {
    /// Returns the reply to a task's request, or `None` if the reply must wait for other tasks.
    pub(super) fn answer(
        &mut self,
        rank: usize,
        request: Message,
    ) -> Result<Option<Message>, Garbled> {
        let command = request.text("cmd").ok_or("a message with no command")?;
        let size = self.ranks.total().to_string();
        let success = reply::success(&request);
        let reply = match command {
            "init" => {
                self.tasks[rank].initialize();
                match required(&request, "pmi_version")? {
                    b"1" => success.with("pmi_version", "1").with("pmi_subversion", "1"),
                    _ => success.with("pmi_version", "2").with("pmi_subversion", "0"),
                }
            }
            "fullinit" => {
                self.tasks[rank].initialize();
                success
                    .with("pmi-version", "2")
                    .with("pmi-subversion", "0")
                    .with("rank", (self.ranks.first() + rank).to_string())
                    .with("size", size)
                    .with("appnum", "0")
                    .with("pmiverbose", "FALSE")
            }
            "finalize" => {
                self.tasks[rank].finalized = true;
                success
            }
            "get_maxes" => success
                .with("kvsname_max", MAX_NAME_BYTES.to_string())
                .with("keylen_max", MAX_NAME_BYTES.to_string())
                .with("vallen_max", MAX_VALUE_BYTES.to_string()),
            "get_appnum" => success.with("appnum", "0"),
            "get_universe_size" => success.with("size", size),
            "get_my_kvsname" => success.with("kvsname", &self.ranks.name),
            "job-getid" => success.with("jobid", &self.ranks.name),
            "put" | "kvs-put" => {
                self.put(required(&request, "key")?, required(&request, "value")?)?;
                success
            }
            "get" | "kvs-get" | "info-getjobattr" => match required(&request, "key")? {
                b"PMI_process_mapping" => {
                    reply::lookup(&request, Some(self.ranks.mapping().as_bytes()))
                }
                b"universeSize" => reply::lookup(&request, Some(size.as_bytes())),
                key => reply::lookup(&request, self.store.get(Space::Job, key)),
            },
            "barrier_in" | "kvs-fence" => {
                self.enter_barrier(rank, success)?;
                return Ok(None);
            }
            "info-putnodeattr" => {
                let key = required(&request, "key")?;
                self.store.put(Space::Node, key, required(&request, "value")?)?;
                self.wake_attribute_waiters();
                success
            }
            "info-getnodeattr" => return self.get_node_attribute(rank, request),
            "publish_name" | "name-publish" => self.publish_name(&request)?,
            "unpublish_name" | "name-unpublish" => {
                let was_published = self.store.remove(Space::Names, service_name(&request)?);
                if was_published { success } else { reply::failure(&request, "not_published") }
            }
            "lookup_name" | "name-lookup" => self.look_up_name(&request)?,
            _ => return Err(format!("the unknown command {command:.64}")),
        };
        Ok(Some(reply))
    }

    /// Stores a PMI key and its value. This node's tasks can read the value at once, and other
    /// nodes' tasks after the next barrier.
    fn put(&mut self, key: &[u8], value: &[u8]) -> Result<(), Garbled> {
        self.store.put(Space::Job, key, value)?;
        if self.ranks.has_other_nodes() {
            let put = Message::new(Version::Two, "put").with("key", key).with("value", value);
            self.unshared_keys.extend(put.encode());
        }
        Ok(())
    }

    /// Has a task wait in the PMI barrier. `reply` is sent to the task when the barrier opens.
    fn enter_barrier(&mut self, rank: usize, reply: Message) -> Result<(), Garbled> {
        self.begin_waiting(rank)?;
        self.barrier.push((rank, reply));
        if self.barrier.len() < self.tasks.len() {
            return Ok(());
        }
        if self.ranks.has_other_nodes() {
            self.keys_to_share = Some(std::mem::take(&mut self.unshared_keys));
        } else {
            self.open_barrier();
        }
        Ok(())
    }

    /// Answers a request for a PMI-2 node attribute. A task may ask to wait until another task sets
    /// the attribute.
    fn get_node_attribute(
        &mut self,
        rank: usize,
        request: Message,
    ) -> Result<Option<Message>, Garbled> {
        let value = self.store.get(Space::Node, required(&request, "key")?);
        let asks_to_wait =
            request.get("wait").is_some_and(|wait| wait.eq_ignore_ascii_case(b"true"));
        if value.is_some() || !asks_to_wait {
            return Ok(Some(reply::lookup(&request, value)));
        }
        self.begin_waiting(rank)?;
        self.attribute_waiters.push((rank, request));
        Ok(None)
    }

    /// Answers the tasks that have waited for a PMI-2 node attribute which has now been set.
    fn wake_attribute_waiters(&mut self) {
        for (rank, request) in std::mem::take(&mut self.attribute_waiters) {
            let key = request.get("key").unwrap_or_default();
            if let Some(value) = self.store.get(Space::Node, key) {
                self.outbox.push((rank, reply::lookup(&request, Some(value))));
                self.tasks[rank].waiting = false;
            }
            if self.tasks[rank].waiting {
                self.attribute_waiters.push((rank, request));
            }
        }
    }

    /// Records that a task waits in a PMI barrier or for a node attribute. A task may wait for one
    /// thing at a time, which bounds the lists of waiting tasks.
    fn begin_waiting(&mut self, rank: usize) -> Result<(), Garbled> {
        if self.tasks[rank].waiting {
            return Err("a request to wait while it was already waiting".into());
        }
        self.tasks[rank].waiting = true;
        Ok(())
    }

    fn publish_name(&mut self, request: &Message) -> Result<Message, Garbled> {
        let name = service_name(request)?;
        if self.store.get(Space::Names, name).is_some() {
            return Ok(reply::failure(request, "already_published"));
        }
        self.store.put(Space::Names, name, required(request, "port")?)?;
        Ok(reply::success(request))
    }

    fn look_up_name(&self, request: &Message) -> Result<Message, Garbled> {
        let Some(port) = self.store.get(Space::Names, service_name(request)?) else {
            return Ok(reply::failure(request, "not_published"));
        };
        let is_one_word = !port.contains(&b' ') && !port.contains(&b'\n');
        Ok(match request.version {
            Version::One if is_one_word => reply::success(request).with("port", port),
            Version::One => reply::failure(request, reply::NEEDS_PMI2),
            // MPICH's client reads the field `port`, and Slurm's client reads `value`.
            Version::Two => reply::success(request).with("port", port).with("value", port),
        })
    }
}

/// Returns the field `key` of a request whose command must have that field.
fn required<'a>(request: &'a Message, key: &str) -> Result<&'a [u8], Garbled> {
    let command = request.text("cmd").unwrap_or_default();
    request.get(key).ok_or_else(|| format!("{command} with no {key}"))
}

/// Returns the name in a request to the name service. PMI-1 calls it `service`, and PMI-2 `name`.
fn service_name(request: &Message) -> Result<&[u8], Garbled> {
    required(request, "service").or_else(|_| required(request, "name"))
}
