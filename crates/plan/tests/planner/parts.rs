//! Tests which GPU a step gets when it reserves only some of a GPU's memory.

use steprun_plan::Held;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;

use crate::case::Case;

/// Returns the GPU that a step asking for 10 GiB of GPU memory gets among four GPUs with these
/// sizes in GiB. Each of `parts` is a GPU's index and the GiB that other steps have reserved on it.
fn gpu_for_part(sizes: [u64; 4], parts: &[(usize, u64)]) -> usize {
    let mut case = Case::example("lab", "--gpu-memory=10G");
    for (gpu, size) in case.node.gpus.iter_mut().zip(sizes) {
        gpu.memory = Some(Bytes(size << 30));
    }
    let mut held = Held::default();
    for &(gpu, size) in parts {
        held.all.gpus.push(NodeIndex(gpu));
        held.all.parts.insert(NodeIndex(gpu), Bytes(size << 30));
    }
    case.plan(&held).unwrap().gpus[0].0
}

#[test]
fn a_part_goes_to_the_fullest_gpu_that_has_room_for_it() {
    assert_eq!(gpu_for_part([48; 4], &[(1, 10), (2, 30), (3, 40)]), 2);
    assert_eq!(gpu_for_part([12, 48, 48, 48], &[(3, 1)]), 3);
}

#[test]
fn among_idle_gpus_a_part_goes_to_the_smallest_that_it_fits() {
    assert_eq!(gpu_for_part([24, 8, 12, 24], &[]), 2);
}
