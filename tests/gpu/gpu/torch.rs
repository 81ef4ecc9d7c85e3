//! Tests PyTorch under steprun on real GPUs. The test is reported as incomplete if the `python3` on
//! the `PATH` lacks PyTorch.

use support::Run;

use super::{has_filter, not_installed, site};
use crate::cards::CARDS;

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn pytorch_sums_over_a_rank_on_each_card_and_sees_none_without_one() {
    let cards = Vec::from_iter(CARDS.iter().map(|card| card.uuid.as_str()));
    let trial = "python3 -c 'import torch; assert torch.cuda.is_available()'";
    if site("none").shell(trial).run().status != Some(0) {
        return not_installed("PyTorch: python3 has none that can use CUDA");
    }
    let site = site(if has_filter() { "step" } else { "none" });
    site.write("task.py", include_str!("../torch_task.py"));
    let ranks = format!("--mpi=torch -O --gres=gpu:{} python3 task.py", cards.len());
    site.steprun(&ranks).run().prints(&cards);
    site.steprun("--gres=none python3 task.py").run().prints(&["none"]);
}
