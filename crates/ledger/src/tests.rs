//! Tests of races and of garbled files, which are too rare to provoke through the real programs.

use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use steprun_plan::node::Gpu;
use steprun_plan::request::Request;
use steprun_plan::units::{Bytes, CpuSet};
use steprun_plan::{Enforceable, Inputs, plan};

use crate::*;

const GPUS: usize = 3;
const MEMORY: Bytes = Bytes::mebibytes(100);

/// Admits a step with these flags. `meanwhile` is called after each reading of the ledger, before the step plans.
fn admit(state: &Path, flags: &str, meanwhile: impl Fn()) -> (Ticket, Plan) {
    let flags = flags.split(' ').map(|flag| flag.trim_start_matches('-').split_once('='));
    let flags: Vec<_> = flags.flatten().map(|(name, value)| (name, Some(value))).collect();
    let request = &Request::new(&flags, &[]).unwrap();
    let cores = vec![CpuSet::from_iter([0])];
    let node = &Node { cores, gpus: vec![Gpu::default(); GPUS], ..Node::default() };
    let allocation = &Allocation {
        cpus: node.cpus(),
        gpus: node.gpu_indices().collect(),
        openable_gpus: node.gpu_indices().collect(),
        memory: Some(MEMORY),
        ..Allocation::default()
    };
    let policy = &Default::default();
    let enforceable = &Enforceable::nothing("a test");
    let inputs = Inputs { node, allocation, policy, request, enforceable };
    let request = HoldRequest { name: "test".into(), ..HoldRequest::default() };
    let ledger = Ledger::new(Some(state), node, allocation).unwrap();
    let admitted = ledger.admit(&request, Calls::saying(&|_| ()), |held| {
        meanwhile();
        plan(inputs, held)
    });
    admitted.unwrap()
}

#[test]
fn a_step_that_is_overtaken_while_it_plans_plans_again() {
    let state = tempfile::tempdir().unwrap();
    let rival = RefCell::new(None);
    let (_ticket, plan) = admit(state.path(), "--gres=gpu:1", || {
        rival.borrow_mut().get_or_insert_with(|| admit(state.path(), "--gres=gpu:1", || {}));
    });
    let (_, rivals_plan) = rival.into_inner().unwrap();
    assert_eq!([rivals_plan.gpus[0].0, plan.gpus[0].0], [0, 1]);
}

/// What the racing threads' steps hold at any moment, as the threads themselves count it.
#[derive(Default)]
struct InUse {
    gpus: [AtomicBool; GPUS],
    memory_bytes: AtomicU64,
}

fn dawdle() {
    std::thread::sleep(Duration::from_micros(200));
}

/// Admits 50 random steps one after another, and asserts that no other thread's step was using each
/// step's resources.
fn race(state: &Path, in_use: &InUse, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    for _ in 0..50 {
        let flags = ["--gres=gpu:1", "--gres=gpu:2", "--mem=60M", "--gres=gpu:1 --mem=30M"];
        let (ticket, Plan { hold, .. }) = admit(state, flags[rng.usize(..flags.len())], dawdle);
        for gpu in &hold.gpus {
            assert!(!in_use.gpus[gpu.0].swap(true, SeqCst));
        }
        assert!(in_use.memory_bytes.fetch_add(hold.memory.0, SeqCst) + hold.memory.0 <= MEMORY.0);
        dawdle();
        in_use.memory_bytes.fetch_sub(hold.memory.0, SeqCst);
        for gpu in &hold.gpus {
            in_use.gpus[gpu.0].store(false, SeqCst);
        }
        drop(ticket);
    }
}

#[test]
fn racing_steps_never_hold_more_than_there_is() {
    let state = &tempfile::tempdir().unwrap();
    let in_use = &InUse::default();
    std::thread::scope(|scope| {
        for seed in 0..6 {
            scope.spawn(move || race(state.path(), in_use, seed));
        }
    });
}

/// Returns `text` with a short piece of junk inserted at a random place, or put in place of one
/// character.
fn mangled(rng: &mut fastrand::Rng, text: &str) -> String {
    let scraps = ["", "0", "9", "-", "+", ",", ".", "\"", "1e999", "99999999999999999999", "é"];
    let at = rng.usize(..text.len());
    let mut text = text.to_owned();
    text.replace_range(at..at + rng.usize(..2), scraps[rng.usize(..scraps.len())]);
    text
}

#[test]
fn what_is_read_from_a_mangled_file_or_name_is_written_back_the_same() {
    let state = tempfile::tempdir().unwrap();
    let (ticket, plan) = admit(state.path(), "--gres=gpu:2 -c1 --mem=30M", || {});
    let node = Node { gpus: vec![Gpu::default(); GPUS], ..Node::default() };
    let usage = serde_json::to_string(&ticket.usage(&node, &plan, &Measured::default())).unwrap();
    let names = directory::Directory::open(state.path().into()).unwrap().names().unwrap();
    let name = names.into_iter().find(|name| name.ends_with(".holds")).unwrap();
    let record = std::fs::read_to_string(state.path().join(&name)).unwrap();

    let rng = &mut fastrand::Rng::with_seed(1);
    let mut readable = [0; 3];
    for _ in 0..3000 {
        let text = mangled(rng, &name);
        if let Some(name) = Name::parse(&text) {
            assert_eq!(name.to_string(), text);
            readable[0] += 1;
        }
        if let Some(record) = Record::parse(mangled(rng, &record).as_bytes()) {
            assert_eq!(Record::parse(&serde_json::to_vec(&record).unwrap()), Some(record));
            readable[1] += 1;
        }
        if let Some(usage) = Usage::parse(mangled(rng, &usage).as_bytes()) {
            assert_eq!(Usage::parse(&serde_json::to_vec(&usage).unwrap()), Some(usage));
            readable[2] += 1;
        }
    }
    assert!(readable.iter().all(|count| (100..2900).contains(count)), "{readable:?}");
}

#[test]
fn a_usage_line_with_an_impossible_time_is_unreadable() {
    for (seconds, is_read) in [(0.0, true), (3e7, true), (-1.0, false), (1e308, false)] {
        let line = Usage { version: 1, step: "0".into(), seconds, ..Usage::default() };
        assert_eq!(Usage::parse(&serde_json::to_vec(&line).unwrap()).is_some(), is_read);
    }
}

#[test]
fn a_claim_on_any_amount_of_a_device_keeps_out_a_step_that_needs_it_whole() {
    let claim = r#"{"cpus": "", "gpus": ["c", {"device": "a", "memory": "1G"}], "memory": "0"}"#;
    let claim: record::Claim = serde_json::from_str(claim).unwrap();
    let held = claim.resolve(&["a", "b", "c"].map(String::from));
    assert_eq!(Vec::from_iter(held.gpus.iter().map(|gpu| gpu.0)), [0, 2]);
}
