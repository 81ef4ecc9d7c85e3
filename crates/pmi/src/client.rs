//! A small PMI-1 client. When an outer launcher such as `srun` starts steprun once on each node,
//! those steprun processes use that launcher's PMI service to wait for each other and to swap data.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::Ranks;
use crate::wire::{Message, Version};

/// Binary data is sent in pieces of this size. A piece in hex, together with its key, must fit in a
/// PMI-1 line of 1,024 bytes.
const PIECE_BYTES: usize = 384;

/// How long the `srun` or `mpiexec` that started steprun may take to answer a request to its PMI
/// name service. Unlike a barrier, such a request waits for no other node.
const NAME_SERVICE_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection to the PMI service of the `srun` or `mpiexec` that has started this process.
pub struct Client {
    socket: UnixStream,
    /// The bytes that have been read and do not yet make up a whole reply.
    input: Vec<u8>,
    /// The name of the PMI key-value space of `srun` or `mpiexec`, which each `put` and `get` must
    /// give.
    space: String,
}

impl Client {
    /// Starts a PMI-1 session on `socket`, the descriptor that `srun` or `mpiexec` has named in
    /// `PMI_FD`.
    pub fn new(socket: UnixStream) -> Result<Self> {
        let mut client = Self { socket, input: Vec::new(), space: String::new() };
        client.ask_for_success(
            request("init").with("pmi_version", "1").with("pmi_subversion", "1"),
        )?;
        let reply = client.ask_for_success(request("get_my_kvsname"))?;
        client.space =
            reply.text("kvsname").context("the launcher named no key-value space")?.into();
        Ok(client)
    }

    /// Stores a value with the PMI service of `srun` or `mpiexec`, where other processes can read
    /// it after the next barrier. Neither `key` nor `value` may have a space.
    pub fn put(&mut self, key: &str, value: &str) -> Result<()> {
        let put = request("put").with("kvsname", &self.space).with("key", key).with("value", value);
        self.ask_for_success(put).map(drop)
    }

    /// Waits until every process that `srun` or `mpiexec` has started has entered this PMI barrier.
    pub fn barrier(&mut self) -> Result<()> {
        self.ask_for_success(request("barrier_in")).map(drop)
    }

    /// Returns the value that some process stored under `key` before the last PMI barrier, if any
    /// did.
    pub fn get(&mut self, key: &str) -> Result<Option<String>> {
        let reply = self.ask(&request("get").with("kvsname", &self.space).with("key", key))?;
        if !succeeded(&reply) {
            return Ok(None);
        }
        // Some PMI servers send further fields after `value`, and those are parsed as part of the
        // value. So only its first word is kept.
        let word = reply.text("value").and_then(|value| value.split_whitespace().next());
        Ok(word.map(Into::into))
    }

    /// Sends the bytes `part` to all the step's nodes, and returns the bytes that each node has
    /// sent, once all have called this. `round` is a word that is the same on all the nodes, and
    /// that no earlier call has used.
    pub(crate) fn gather(
        &mut self,
        ranks: &Ranks,
        round: &str,
        part: &[u8],
    ) -> Result<Vec<Vec<u8>>> {
        const UNREACHABLE: &str = "cannot reach the step's other nodes";
        for (number, piece) in pieces(part).iter().enumerate() {
            self.put(&piece_key(round, ranks.node, number), piece).context(UNREACHABLE)?;
        }
        self.barrier().context(UNREACHABLE)?;
        let mut all = Vec::new();
        for node in 0..ranks.by_node.len() {
            let part = from_pieces(|number| self.get(&piece_key(round, node, number)))?;
            all.push(part.context(UNREACHABLE)?);
        }
        Ok(all)
    }

    /// Gives `value` to Slurm's name service, where every node can find it at once, with no barrier.
    pub fn publish_name(&mut self, name: &str, value: &[u8]) -> Result<()> {
        for (number, piece) in pieces(value).iter().enumerate() {
            let publish = request("publish_name").with("service", format!("{name}-{number}"));
            let reply = self.ask_name_service(&publish.with("port", piece), "publish_result")?;
            ensure!(reply.text("info") == Some("ok"), "the launcher refused publish_name");
        }
        Ok(())
    }

    /// Returns the value that some node has published under `name`. Returns `None` until all of the
    /// value has been published.
    pub fn look_up_name(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        from_pieces(|number| {
            let look_up = request("lookup_name").with("service", format!("{name}-{number}"));
            let reply = self.ask_name_service(&look_up, "lookup_result")?;
            Ok(reply.text("port").map(Into::into))
        })
    }

    /// Sends a request to the PMI name service of `srun` or `mpiexec`, and returns the reply whose
    /// `cmd` is `expected`.
    ///
    /// A child process that used this socket for the tasks' MPI may have been killed while it waited
    /// for a reply. That reply is still in the socket, and is skipped.
    fn ask_name_service(&mut self, request: &Message, expected: &str) -> Result<Message> {
        self.socket.set_read_timeout(Some(NAME_SERVICE_TIMEOUT))?;
        let mut reply = self.ask(request)?;
        while reply.text("cmd") != Some(expected) {
            reply = self.receive()?;
        }
        Ok(reply)
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub(crate) fn into_socket(self) -> UnixStream {
        self.socket
    }

    /// Has the `srun` or `mpiexec` that started steprun kill the whole step, this process included.
    pub fn abort(mut self) {
        let _ = self.socket.write_all(&request("abort").with("exitcode", "1").encode());
    }

    /// Ends the PMI session. Some MPI launchers fail the step if a process exits without doing
    /// that.
    pub fn finalize(mut self) -> Result<()> {
        self.ask_for_success(request("finalize")).map(drop)
    }

    fn ask_for_success(&mut self, request: Message) -> Result<Message> {
        let reply = self.ask(&request)?;
        ensure!(
            succeeded(&reply),
            "the launcher refused {}",
            request.text("cmd").unwrap_or_default()
        );
        Ok(reply)
    }

    fn ask(&mut self, request: &Message) -> Result<Message> {
        self.socket.write_all(&request.encode())?;
        self.receive()
    }

    fn receive(&mut self) -> Result<Message> {
        loop {
            match Message::take(&mut self.input) {
                Ok(Some(reply)) => return Ok(reply),
                Ok(None) => {}
                Err(sent) => bail!("the launcher sent {sent}"),
            }
            let mut bytes = [0; 1024];
            let count = self.socket.read(&mut bytes)?;
            ensure!(count > 0, "the launcher closed the connection");
            self.input.extend(&bytes[..count]);
        }
    }
}

fn piece_key(round: &str, node: usize, piece: usize) -> String {
    format!("{round}-{node}-{piece}")
}

/// Encodes `value` as words that PMI-1 can carry, each an `x` and then hex digits. The last word is
/// always shorter than the others, which marks the end, and so may have no digit.
fn pieces(value: &[u8]) -> Vec<String> {
    let mut pieces = Vec::new();
    for number in 0..=value.len() / PIECE_BYTES {
        let bytes = value[number * PIECE_BYTES..].iter().take(PIECE_BYTES);
        pieces.push(format!("x{}", String::from_iter(bytes.map(|byte| format!("{byte:02x}")))));
    }
    pieces
}

/// Decodes a value that [`pieces`] has encoded. `fetch` returns the word with a given number. Returns
/// `None` if a word is missing.
fn from_pieces(mut fetch: impl FnMut(usize) -> Result<Option<String>>) -> Result<Option<Vec<u8>>> {
    let mut value = Vec::new();
    for number in 0.. {
        let Some(piece) = fetch(number)? else { return Ok(None) };
        let digits = piece.strip_prefix('x').context("the launcher garbled a value")?;
        for pair in digits.as_bytes().chunks(2) {
            value.push(u8::from_str_radix(str::from_utf8(pair)?, 16)?);
        }
        if digits.len() < 2 * PIECE_BYTES {
            break;
        }
    }
    Ok(Some(value))
}

fn request(command: &str) -> Message {
    Message::new(Version::One, command)
}

/// Whether a PMI reply reports success. Some PMI servers leave `rc` out of a successful reply.
fn succeeded(reply: &Message) -> bool {
    reply.get("rc").is_none_or(|code| code == b"0")
}
