//! Tests that a step avoids free GPUs on which some program has a little memory, or on which an
//! earlier attempt at the step's work failed.

use proptest::collection::vec;
use proptest::proptest;
use proptest::sample::select;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;
use steprun_plan::{Held, TakeLast};

use crate::case::Case;
use crate::random;

const BARELY_USED: TakeLast = TakeLast::BarelyUsed;
const FAILED: TakeLast = TakeLast::FailedBefore;

/// Returns the GPUs that a step gets when it has these reasons to avoid some GPUs.
fn gpus(case: &Case, reasons: &[(usize, TakeLast)]) -> Vec<usize> {
    let take_last = reasons.iter().map(|&(gpu, reason)| (NodeIndex(gpu), reason)).collect();
    let plan = case.plan(&Held { take_last, ..Held::default() }).unwrap();
    plan.gpus.iter().map(|gpu| gpu.0).collect()
}

/// Returns a step on a node with four GPUs in two linked pairs, whose memory sizes are given in
/// GiB.
fn lab(flags: &str, sizes: [u64; 4]) -> Case {
    let mut case = Case::example("lab", flags);
    for (index, gpu) in case.node.gpus.iter_mut().enumerate() {
        gpu.memory = Some(Bytes(sizes[index] << 30));
        gpu.links = vec![NodeIndex(index ^ 1)];
    }
    case
}

#[test]
fn idle_comes_after_large_and_before_linked() {
    assert_eq!(gpus(&lab("-G1", [48; 4]), &[(0, BARELY_USED)]), [1]);
    assert_eq!(gpus(&lab("-G1", [48, 24, 24, 24]), &[(0, BARELY_USED)]), [0]);
    assert_eq!(gpus(&lab("-G2", [48; 4]), &[(1, BARELY_USED)]), [2, 3]);
    assert_eq!(gpus(&lab("-G2", [48; 4]), &[(1, BARELY_USED), (2, BARELY_USED)]), [0, 3]);
    assert_eq!(gpus(&lab("--gpu-memory=1G", [48; 4]), &[(0, BARELY_USED)]), [1]);
}

#[test]
fn a_retry_takes_any_other_gpu_first() {
    assert_eq!(gpus(&lab("-G1", [48, 24, 24, 24]), &[(0, FAILED)]), [1]);
    let others_in_use = [(0, FAILED), (1, BARELY_USED), (2, BARELY_USED), (3, BARELY_USED)];
    assert_eq!(gpus(&lab("-G1", [48; 4]), &others_in_use), [1]);
    assert_eq!(gpus(&lab("--gpu-memory=1G", [24, 48, 48, 48]), &[(0, FAILED)]), [1]);
    assert_eq!(gpus(&lab("-G4", [48; 4]), &[(0, FAILED)]), [0, 1, 2, 3]);
}

#[test]
fn no_step_waits_or_is_refused_because_it_would_rather_avoid_a_gpu() {
    let reasons = vec(select(&[None, Some(BARELY_USED), Some(FAILED)][..]), 6);
    proptest!(random::config(2_000), |(case in random::case(), reasons in reasons)| {
        let mut held = Held::default();
        for (gpu, reason) in case.node.gpu_indices().zip(reasons) {
            if let Some(reason) = reason {
                held.take_last.insert(gpu, reason);
            }
        }
        assert_eq!(case.plan(&held).is_ok(), case.plan(&Held::default()).is_ok());
    });
}
