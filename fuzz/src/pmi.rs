//! What three tasks send to the PMI server.

use steprun_pmi::{Exchange, Message, Ranks};

const TASKS: usize = 3;

/// A `|` passes the word to the next task, and a `!` from a task is its end.
pub fn conversation(input: &[u8]) {
    let mut exchange = Exchange::new(Ranks { name: "kvs".into(), by_node: vec![TASKS], node: 0 });
    let mut unread: [Vec<u8>; TASKS] = Default::default();
    let (mut unanswered, mut ended) = ([0usize; TASKS], [false; TASKS]);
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
        // The server reads a little at a time.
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
                    is_one_message(&reply);
                }
                assert!(unanswered.iter().all(|&requests| requests <= 1));
            }
        }
    }
}

/// One task's value must not turn into a second reply to another.
fn is_one_message(reply: &Message) {
    let mut wire = reply.encode();
    if let Ok(read) = Message::take(&mut wire) {
        let read = read.expect("a whole reply");
        assert!(wire.is_empty(), "{reply:?}");
        assert_eq!(read.get("cmd"), reply.get("cmd"));
    }
}
