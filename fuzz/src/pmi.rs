//! Fuzzes steprun's PMI server with messages from three tasks.

use steprun_pmi::{Exchange, Message, Ranks};

const TASKS: usize = 3;

/// Sends the fuzzer's input to the PMI server as messages from several tasks. In the input, a `|`
/// switches to the next task, and a lone `!` means that the task has exited.
pub fn conversation(input: &[u8]) {
    let mut exchange = Exchange::new(Ranks { name: "kvs".into(), by_node: vec![TASKS], node: 0 });
    let mut unread: [Vec<u8>; TASKS] = Default::default();
    let mut unanswered = [0usize; TASKS];
    let mut ended = [false; TASKS];
    for (rank, sent) in (0..TASKS).cycle().zip(input.split(|&byte| byte == b'|')) {
        if ended[rank] {
            continue;
        }
        if sent == b"!" {
            ended[rank] = true;
            match exchange.task_ended(rank, 0) {
                Ok(()) => continue,
                Err(abort) => return assert_ne!(abort.status, 0),
            }
        }
        // The real PMI server reads at most 4096 bytes at a time, so messages arrive in pieces.
        for piece in sent.chunks(4096) {
            unread[rank].extend(piece);
            loop {
                let request = match Message::take(&mut unread[rank]) {
                    Ok(Some(request)) => request,
                    Ok(None) => break,
                    Err(_) => return,
                };
                unanswered[rank] += 1;
                if let Err(abort) = exchange.handle(rank, request) {
                    return assert!(abort.reason.len() < 4096);
                }
                for (to, reply) in exchange.outbox.drain(..) {
                    unanswered[to] =
                        unanswered[to].checked_sub(1).expect("a request for each reply");
                    assert_is_one_message(&reply);
                }
                assert!(unanswered.iter().all(|&requests| requests <= 1));
            }
        }
    }
}

/// Checks that a PMI reply encodes as exactly one message. Otherwise a value that one task stored
/// could inject a second reply into another task's stream.
fn assert_is_one_message(reply: &Message) {
    let mut wire = reply.encode();
    if let Ok(read) = Message::take(&mut wire) {
        let read = read.expect("a whole reply");
        assert!(wire.is_empty(), "{reply:?}");
        assert_eq!(read.get("cmd"), reply.get("cmd"));
    }
}
