//! Just enough of a PMI-1 client for steprun's copies to agree, and swap keys, through their launcher.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, ensure};

use super::Ranks;
use super::wire::{Message, Version};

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
        // In hex, with its key, a piece must fit a line of 1,024 bytes. A short one is the last.
        const PIECE_BYTES: usize = 384;
        let key = |node, piece| format!("{round}-{node}-{piece}");
        for piece in 0..=part.len() / PIECE_BYTES {
            let bytes = part[piece * PIECE_BYTES..].iter().take(PIECE_BYTES);
            let hex = String::from_iter(bytes.map(|byte| format!("{byte:02x}")));
            self.put(&key(ranks.node, piece), &format!("x{hex}")).context(UNREACHABLE)?;
        }
        self.barrier().context(UNREACHABLE)?;
        let mut all = vec![Vec::new(); ranks.by_node.len()];
        for (node, bytes) in all.iter_mut().enumerate() {
            for piece in 0.. {
                let hex = self.get(&key(node, piece))?.context(UNREACHABLE)?;
                for pair in hex.as_bytes()[1..].chunks(2) {
                    bytes.push(u8::from_str_radix(str::from_utf8(pair)?, 16)?);
                }
                if hex.len() < 1 + 2 * PIECE_BYTES {
                    break;
                }
            }
        }
        Ok(all)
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

fn request(command: &str) -> Message {
    Message::new(Version::One, command)
}

fn succeeded(reply: &Message) -> bool {
    reply.get("rc").is_none_or(|code| code == b"0")
}
