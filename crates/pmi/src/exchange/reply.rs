//! Builds the replies to PMI requests, in the version of the protocol that each request uses.

use crate::wire::{Message, Version};

/// The error for a value that was stored through PMI-2, and has bytes that PMI-1 cannot carry.
pub const NEEDS_PMI2: &str = "value_needs_pmi2";

/// Returns a reply that reports success. The caller adds the fields that `request` asks for.
pub fn success(request: &Message) -> Message {
    start_of_reply(request).with("rc", "0")
}

/// Returns a reply that reports a failure. `why` must have no spaces, for the sake of PMI-1.
pub fn failure(request: &Message, why: &str) -> Message {
    let key = match request.version {
        Version::One => "msg",
        Version::Two => "errmsg",
    };
    start_of_reply(request).with("rc", "-1").with(key, why)
}

/// Returns the reply to a PMI request for a key's value. `None` means that there is no such key.
pub fn lookup(request: &Message, value: Option<&[u8]>) -> Message {
    match (value, request.version) {
        (Some(value), Version::One) if value.contains(&b'\n') => failure(request, NEEDS_PMI2),
        (Some(value), Version::One) => success(request).with("value", value),
        (Some(value), Version::Two) => success(request).with("found", "TRUE").with("value", value),
        (None, Version::One) => failure(request, "key_not_found"),
        (None, Version::Two) => success(request).with("found", "FALSE"),
    }
}

fn start_of_reply(request: &Message) -> Message {
    let reply = Message::new(request.version, &reply_command(request));
    // A PMI-2 client with several threads names the asking thread in `thrid`, and expects that name
    // back in the reply.
    match request.get("thrid") {
        Some(thread) => reply.with("thrid", thread),
        None => reply,
    }
}

/// Returns the `cmd` that a client expects in the reply to `request`.
fn reply_command(request: &Message) -> String {
    let command = request.text("cmd").unwrap_or_default();
    match (request.version, command) {
        (Version::Two, _) => format!("{command}-response"),
        (Version::One, "init") => "response_to_init".into(),
        (Version::One, "finalize") => "finalize_ack".into(),
        (Version::One, "barrier_in") => "barrier_out".into(),
        // `get_maxes` is answered by `maxes`, `put` by `put_result`, and `lookup_name` by
        // `lookup_result`.
        (Version::One, _) => match command.strip_prefix("get_") {
            Some(subject) => subject.into(),
            None => format!("{}_result", command.trim_end_matches("_name")),
        },
    }
}
