//! Tests of a step that has no GPU flag, and so would be shown every GPU, while other users' steps
//! have reserved some GPUs.

use support::isolated;

use crate::{lines, on_gpus};

/// The start of a script in which bob's step holds GPU 0 of two. The script turns on the device
/// filter, which root's steps get without `steprun-helper`, and writes a task `show` that prints
/// the GPUs it can use.
const BESIDE_BOB: &str = "bob steprun --gres=gpu:1 ./task bobs & until_exists bobs
    sed -i \"/confine.devices/s/none/step/\" config.toml
    echo 'echo $CUDA_VISIBLE_DEVICES $(for gpu in /dev/nvidia?; do test -r $gpu && echo open; done)' >show";

#[test]
#[ignore = "needs root and a C compiler"]
fn a_step_is_narrowed_by_variables_only_unless_a_flag_asks_for_more() {
    isolated(|| {
        let script = format!(
            "{BESIDE_BOB}
             steprun sh show; steprun steprun sh show
             steprun --confine-devices=step sh show; steprun --gres=none sh show
             touch bobs.end; wait"
        );
        assert_eq!(lines(on_gpus(2, &script)), ["1 open open", "1 open open", "0 open", ""]);
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn the_steps_inside_it_queue_for_the_whole_machine() {
    isolated(|| {
        let script = format!(
            "{BESIDE_BOB}
             steprun env CUDA_VISIBLE_DEVICES= steprun --gres=gpu:1 true || echo $?
             steprun steprun --gres=gpu:2 printenv STEPRUN_GPUS & until_waiting 1
             touch bobs.end; wait"
        );
        assert_eq!(lines(on_gpus(2, &script)), ["125", "0,1"]);
    });
}
