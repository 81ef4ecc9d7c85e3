//! Just enough of a PMI-1 client for steprun's copies to agree, and swap keys, through their launcher.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::Ranks;
use super::wire::{Message, Version};

/// In hex, with its key, a piece of a value must fit a line of 1,024 bytes.
const PIECE_BYTES: usize = 384;

/// How long the launcher has to answer a request of its name service, which waits for no other node.
const NAME_SERVICE_PATIENCE: Duration = Duration::from_secs(30);

pub struct Client {
    socket: UnixStream,
    input: Vec<u8>,
    space: String,
}

impl Client {
    pub fn new(socket: UnixStream) -> Result<Self> {
        let mut client = Self { socket, input: Vec::new(), space: String::new() };
        client.demand(request("init").with("pmi_version", "1").with("pmi_subversion", "1"))?;
        let reply = client.demand(request("get_my_kvsname"))?;
        client.space = reply.text("kvsname").context("it named no key-value space")?.into();
        Ok(client)
    }

    /// `key` and `value` are single words.
    pub fn put(&mut self, key: &str, value: &str) -> Result<()> {
        let put = request("put").with("kvsname", &self.space).with("key", key).with("value", value);
        self.demand(put).map(drop)
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.demand(request("barrier_in")).map(drop)
    }

    pub fn get(&mut self, key: &str) -> Result<Option<String>> {
        let reply = self.ask(&request("get").with("kvsname", &self.space).with("key", key))?;
        let word = reply.text("value").and_then(|value| value.split_whitespace().next());
        Ok(word.filter(|_| succeeded(&reply)).map(Into::into))
    }

    /// Each node's `part`, once all have called. `round` is a word that no earlier call has used.
    pub(super) fn gather(
        &mut self,
        ranks: &Ranks,
        round: &str,
        part: &[u8],
    ) -> Result<Vec<Vec<u8>>> {
        const UNREACHABLE: &str = "cannot reach the step's other nodes";
        let key = |node, piece| format!("{round}-{node}-{piece}");
        for (number, piece) in pieces(part).iter().enumerate() {
            self.put(&key(ranks.node, number), piece).context(UNREACHABLE)?;
        }
        self.barrier().context(UNREACHABLE)?;
        let mut all = Vec::new();
        for node in 0..ranks.by_node.len() {
            all.push(from_pieces(|number| self.get(&key(node, number)))?.context(UNREACHABLE)?);
        }
        Ok(all)
    }

    /// Gives `value` to Slurm's name service, where every node can find it at once, with no barrier.
    pub fn publish_name(&mut self, name: &str, value: &[u8]) -> Result<()> {
        for (number, piece) in pieces(value).iter().enumerate() {
            let publish = request("publish_name").with("service", format!("{name}-{number}"));
            let reply = self.ask_name_service(&publish.with("port", piece), "publish_result")?;
            ensure!(reply.text("info") == Some("ok"), "it refused publish_name");
        }
        Ok(())
    }

    /// `None` until all of the value has been published.
    pub fn look_up_name(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        from_pieces(|number| {
            let look_up = request("lookup_name").with("service", format!("{name}-{number}"));
            let reply = self.ask_name_service(&look_up, "lookup_result")?;
            Ok(reply.text("port").map(Into::into))
        })
    }

    /// A child that served the tasks' MPI through this socket may have been killed while it waited
    /// for an answer, so any reply other than the `expected` one is passed over.
    fn ask_name_service(&mut self, request: &Message, expected: &str) -> Result<Message> {
        self.socket.set_read_timeout(Some(NAME_SERVICE_PATIENCE))?;
        let mut reply = self.ask(request)?;
        while reply.text("cmd") != Some(expected) {
            reply = self.receive()?;
        }
        Ok(reply)
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub(super) fn into_socket(self) -> UnixStream {
        self.socket
    }

    /// Has the launcher kill the whole step, this process included.
    pub fn abort(mut self) {
        let _ = self.socket.write_all(&request("abort").with("exitcode", "1").encode());
    }

    pub fn finalize(mut self) -> Result<()> {
        self.demand(request("finalize")).map(drop)
    }

    fn demand(&mut self, request: Message) -> Result<Message> {
        let reply = self.ask(&request)?;
        ensure!(succeeded(&reply), "it refused {}", request.text("cmd").unwrap_or_default());
        Ok(reply)
    }

    fn ask(&mut self, request: &Message) -> Result<Message> {
        self.socket.write_all(&request.encode())?;
        self.receive()
    }

    fn receive(&mut self) -> Result<Message> {
        loop {
            if let Some(reply) =
                Message::take(&mut self.input).map_err(|it| anyhow!("it sent {it}"))?
            {
                return Ok(reply);
            }
            let mut bytes = [0; 1024];
            let count = self.socket.read(&mut bytes)?;
            ensure!(count > 0, "it closed the connection");
            self.input.extend(&bytes[..count]);
        }
    }
}

/// `value` as words of hex digits. Only the last is short, and it may have no digit.
fn pieces(value: &[u8]) -> Vec<String> {
    let mut pieces = Vec::new();
    for number in 0..=value.len() / PIECE_BYTES {
        let bytes = value[number * PIECE_BYTES..].iter().take(PIECE_BYTES);
        pieces.push(format!("x{}", String::from_iter(bytes.map(|byte| format!("{byte:02x}")))));
    }
    pieces
}

/// The value whose [`pieces`] `fetch` gives by their numbers. `None` if one is missing.
fn from_pieces(mut fetch: impl FnMut(usize) -> Result<Option<String>>) -> Result<Option<Vec<u8>>> {
    let mut value = Vec::new();
    for number in 0.. {
        let Some(piece) = fetch(number)? else { return Ok(None) };
        let digits = piece.strip_prefix('x').context("it garbled a value")?;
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

fn succeeded(reply: &Message) -> bool {
    reply.get("rc").is_none_or(|code| code == b"0")
}
