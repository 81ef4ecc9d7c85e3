//! Tests of steprun's PMI server against clients that wait, leave early, send nonsense or send too
//! much.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use steprun_pmi::{Abort, Ranks, Server};
use support::Rng;

const INIT: &str = "cmd=init pmi_version=1 pmi_subversion=1\n";

struct Step {
    server: Server,
    tasks: Vec<UnixStream>,
}

impl Step {
    fn new(tasks: usize) -> Self {
        let mut server =
            Server::new(Ranks { name: "test".into(), by_node: vec![tasks], node: 0 }, true)
                .unwrap();
        let tasks: Vec<UnixStream> =
            (0..tasks).map(|rank| server.connect(rank).unwrap().into()).collect();
        tasks.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        Self { server, tasks }
    }

    fn send(&mut self, rank: usize, bytes: impl AsRef<[u8]>) -> Result<(), Abort> {
        for part in bytes.as_ref().chunks(4096) {
            self.tasks[rank].write_all(part).unwrap();
            self.server.serve()?;
        }
        Ok(())
    }

    fn received(&mut self, rank: usize) -> String {
        let mut bytes = Vec::new();
        let _would_block = self.tasks[rank].read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into()
    }

    fn ask(&mut self, rank: usize, request: &str) -> String {
        self.send(rank, request).unwrap();
        self.received(rank)
    }
}

fn pmi2(body: &str) -> String {
    format!("{:<6}{body}", body.len())
}

#[test]
fn fullinit_has_every_field_that_mpichs_client_demands() {
    let reply = Step::new(2).ask(1, &pmi2("cmd=fullinit;pmirank=1;"));
    for field in [";rank=1;", ";size=2;", ";appnum=0;", ";pmiverbose=FALSE;"] {
        assert!(reply.contains(field), "{reply}");
    }
}

#[test]
fn a_barrier_opens_only_when_all_are_in_it_whichever_version_they_speak() {
    let mut step = Step::new(2);
    step.ask(0, "cmd=put kvsname=test key=k value=a b;c\n");
    assert_eq!(step.ask(0, "cmd=barrier_in\n"), "");
    assert_eq!(
        step.ask(1, &pmi2("cmd=kvs-fence;thrid=7;")),
        pmi2("cmd=kvs-fence-response;thrid=7;rc=0;")
    );
    assert_eq!(step.received(0), "cmd=barrier_out rc=0\n");
    assert_eq!(
        step.ask(1, &pmi2("cmd=kvs-get;key=k;")),
        pmi2("cmd=kvs-get-response;rc=0;found=TRUE;value=a b;;c;")
    );
    assert_eq!(step.ask(0, "cmd=get key=none\n"), "cmd=get_result rc=-1 msg=key_not_found\n");
}

#[test]
fn a_value_with_a_line_break_is_not_sent_as_two_replies() {
    let mut step = Step::new(2);
    step.ask(0, &pmi2("cmd=kvs-put;key=k;value=a\nb;"));
    step.ask(0, &pmi2("cmd=name-publish;name=s;port=a\nb;"));
    assert!(step.ask(0, &pmi2("cmd=kvs-get;key=k;")).ends_with("value=a\nb;"));
    assert_eq!(step.ask(1, "cmd=get key=k\n"), "cmd=get_result rc=-1 msg=value_needs_pmi2\n");
    let reply = step.ask(1, "cmd=lookup_name service=s\n");
    assert_eq!(reply, "cmd=lookup_result rc=-1 msg=value_needs_pmi2\n");
}

#[test]
fn a_wait_for_a_node_attribute_ends_when_that_one_is_put() {
    let mut step = Step::new(2);
    assert_eq!(step.ask(1, &pmi2("cmd=info-getnodeattr;key=k;wait=TRUE;")), "");
    step.ask(0, &pmi2("cmd=info-putnodeattr;key=other;value=a;"));
    assert_eq!(step.received(1), "");
    step.ask(0, &pmi2("cmd=info-putnodeattr;key=k;value=b;"));
    assert!(step.received(1).ends_with("found=TRUE;value=b;"));
}

#[test]
fn waiting_for_a_task_that_ended_aborts_in_either_order() {
    for wait in ["cmd=barrier_in\n".into(), pmi2("cmd=info-getnodeattr;key=k;wait=TRUE;")] {
        let mut step = Step::new(2);
        step.send(0, &wait).unwrap();
        let abort = step.server.task_ended(1, 0).unwrap_err();
        assert_eq!((abort.rank, abort.status), (Some(1), 1));

        let mut step = Step::new(2);
        step.server.task_ended(1, 139).unwrap();
        let abort = step.send(0, &wait).unwrap_err();
        assert_eq!((abort.rank, abort.status), (Some(1), 139));
    }
}

#[test]
fn ending_without_finalizing_aborts_only_while_others_still_run() {
    let mut step = Step::new(2);
    step.ask(0, INIT);
    assert!(step.server.task_ended(0, 0).unwrap_err().reason.contains("MPI_Finalize"));

    let mut step = Step::new(2);
    step.ask(0, INIT);
    step.ask(1, &format!("{INIT}cmd=finalize\n"));
    assert_eq!(step.server.task_ended(0, 0), Ok(()));
}

#[test]
fn an_abort_is_heard_even_if_the_task_is_reaped_first() {
    for (code, status) in [(0, 0), (42, 42), (256, 1), (-1, 255)] {
        let mut step = Step::new(2);
        writeln!(step.tasks[1], "cmd=abort exitcode={code} message=no\\ luck").unwrap();
        let abort = step.server.task_ended(1, 9).unwrap_err();
        assert!(
            abort.to_string().starts_with(&format!("task 1 aborted with code {code}: no luck ("))
        );
        assert_eq!(abort.status, status);
        assert_eq!(step.server.task_ended(0, 0), Ok(()));
    }
}

#[test]
fn a_broken_client_ends_the_step_with_the_cause() {
    for (sent, cause) in [
        ("hello\n".into(), "no command"),
        ("cmd=dance\n".into(), "unknown command dance"),
        ("cmd=put key=k\n".into(), "put with no value"),
        ("12ab  cmd=finalize;".into(), "no length"),
        ("mcmd=spawn\nnprocs=1\n".into(), "MPI_Comm_spawn"),
        ("x".repeat(20_000), "more than 16384 bytes"),
        ("cmd=barrier_in\n".repeat(2), "already waiting"),
        ("cmd=get_appnum\n".repeat(1_000_000), "without reading the replies"),
    ] {
        let abort = Step::new(2).send(1, sent).unwrap_err();
        assert!(abort.rank == Some(1) && abort.reason.contains(cause), "{abort:?}");
    }
}

#[test]
fn the_store_has_a_limit_that_overwriting_does_not_use_up() {
    let mut step = Step::new(1);
    let value = "v".repeat(16_000);
    let mut put = |key: usize| {
        step.received(0);
        step.send(0, format!("cmd=put key={key} value={value}\n"))
    };
    (0..4_300).try_for_each(|_| put(0)).unwrap();
    (0..4_000).try_for_each(&mut put).unwrap();
    assert!((4_000..4_300).try_for_each(put).unwrap_err().reason.contains("64 MiB"));
}

#[test]
fn damaged_messages_never_panic_and_an_abort_is_the_last_word() {
    let sound = [
        INIT.into(),
        "cmd=put kvsname=test key=k value=v\n".into(),
        "cmd=barrier_in\n".into(),
        pmi2("cmd=info-getnodeattr;key=k;wait=TRUE;"),
        pmi2("cmd=name-publish;name=n;port=p;;;"),
    ];
    let mut rng = Rng::with_seed(1);
    for _ in 0..2_000 {
        let mut step = Step::new(2);
        let mut aborts = 0;
        for _ in 0..6 {
            let mut bytes = sound[rng.usize(..sound.len())].clone().into_bytes();
            let at = rng.usize(..bytes.len());
            match rng.u8(..6) {
                0 => bytes[at] = rng.u8(..),
                1 => bytes[at] = b" ;=\n0"[rng.usize(..5)],
                2 => bytes.truncate(at),
                _ => {}
            }
            aborts += usize::from(step.send(rng.usize(..2), bytes).is_err());
        }
        assert!(aborts <= 1);
    }
}
