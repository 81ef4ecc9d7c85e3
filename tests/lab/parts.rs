//! Tests of steps that ask for part of a GPU, with `--gpu-memory` or a fraction, or for particular
//! GPUs, with `--gpu-list`.

use support::{Run, Site, isolated};

use crate::{lines, on_gpus};

fn gpu_entry(file: &str, size: &str) -> String {
    format!("file = '/dev/{file}'\nmemory = '{size}'")
}

/// Returns a test fixture with two GPUs of 16G, and one of 80G.
fn site() -> Site {
    let site = Site::new().with_gpu(&gpu_entry("null", "16G")).with_gpu(&gpu_entry("zero", "16G"));
    site.with_gpu(&gpu_entry("full", "80G"))
}

#[test]
fn a_part_is_of_the_smallest_gpu_that_it_fits() {
    for (flags, gpus) in [
        ("--gpu-memory=8G", "0"),
        ("--gpu-memory=20G", "2"),
        ("--gres=gpu:0.25", "0"),
        ("--gres=gpu:1/3 --gpu-list=1", "1"),
        ("--gres=gpu:2 --gpu-memory=1G", "0,1"),
        ("--gpu-list=2,1", "1,2"),
        ("--gpu-list=1-2 -G1", "2"),
    ] {
        site().steprun(&format!("{flags} printenv STEPRUN_GPUS")).run().prints(&[gpus]);
    }
}

#[test]
fn a_part_or_a_list_that_could_never_fit_is_refused() {
    for (flags, cause) in [
        ("--gpu-memory=81G", "the largest GPU, which has 80G"),
        ("--gpu-memory=20G -G2", "only GPU 2 would do"),
        ("--gpu-memory=0", "a part of a GPU cannot be empty"),
        ("--gres=gpu:1.5", "between 0 and 1"),
        ("--gres=gpu:1/0", "between 0 and 1"),
        ("--gpus=0.5", "write --gres=gpu:0.25 alone"),
        ("--gres=gpu:0.5 --gpu-memory=1G", "contradict each other"),
        ("--gres=none --gpu-memory=1G", "contradict each other"),
        ("--gpu-memory=1G --overlap", "contradict each other"),
        ("--gpu-list=3", "names GPU 3, and"),
        ("--gpu-list=a", "node indices"),
    ] {
        site().steprun(&format!("{flags} true")).run().is_refused(&[cause]);
    }
    let sizeless = Site::new().with_gpu("file = '/dev/null'");
    sizeless.steprun("--gres=gpu:0.5 true").run().is_refused(&["give `memory` in [[gpu]]"]);
}

#[test]
fn pytorch_is_limited_only_through_the_variable_that_old_releases_ignore() {
    let site = site();
    let show = "env | grep ^PYTORCH_";
    let limit = "PYTORCH_ALLOC_CONF=per_process_memory_fraction:0.4531";
    site.script("--gres=gpu:0.5", show).run().prints(&[limit]);
    for own in ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"] {
        site.script("--gres=gpu:0.5", show).env(own, "").run().prints(&[&format!("{own}=")]);
    }
    site.script("--gres=gpu:1", show).run().exits(1);
}

#[test]
fn frameworks_are_kept_within_the_part_unless_the_user_has_said_otherwise() {
    let site = site();
    let show = "env | grep -E '^(XLA|TF)_'";
    site.script("--gres=gpu:0.5", show).run().prints(&[
        "TF_FORCE_GPU_ALLOW_GROWTH=true",
        "XLA_CLIENT_MEM_FRACTION=0.4531",
        "XLA_PYTHON_CLIENT_PREALLOCATE=false",
    ]);
    let own = [("XLA_PYTHON_CLIENT_MEM_FRACTION", ".1"), ("TF_FORCE_GPU_ALLOW_GROWTH", "false")];
    let said = site.script("--gres=gpu:0.5", show).envs(own).run();
    said.prints(&["TF_FORCE_GPU_ALLOW_GROWTH=false", "XLA_PYTHON_CLIENT_MEM_FRACTION=.1"]);
    site.script("--gres=gpu:1", show).run().exits(1);
}

#[test]
#[ignore = "needs root and a C compiler"]
fn two_users_parts_fill_one_card_and_never_starve_a_step_that_wants_it_whole() {
    isolated(|| {
        let script = "
            start() { $1 steprun $3 ./task $2 & until_exists $2; cat $2; }
            start ada a --gres=gpu:0.25; start bob b --gpu-memory=8G
            start ada whole --gres=gpu:1; start bob c --gres=gpu:0.25
            ada steprun -I --gpu-memory=1G true || echo $?
            bob stepctl gpus | grep -c '7001: step 0 (task), 4G\\|7002: step 1 (task), 8G'
            ada steprun --gpu-list=0 ./task big & until_waiting 1
            touch b.end; until_true '! stepctl steps | grep -q \"8G on GPU 0\"'
            ada steprun -I --gpu-memory=1G true || echo $?
            touch a.end c.end; until_exists big; cat big; touch big.end whole.end; wait";
        assert_eq!(lines(on_gpus(2, script)), ["0", "0", "1", "0", "125", "2", "125", "0"]);
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn a_part_fits_beside_an_outsider_only_if_there_is_room_and_a_nested_step_keeps_it() {
    isolated(|| {
        let script = "bob env STEPRUN_GPUS=0 ./task bobs 9 & until_exists bobs
            ada steprun -I --gpu-memory=8G true || echo $?
            bob steprun --gpu-memory=2G ./task beside & until_exists beside
            ada steprun -I --gpu-memory=5G steprun printenv STEPRUN_GPUS
            ada steprun -I --gpu-memory=5G steprun -I --gres=gpu:1 printenv STEPRUN_GPUS
            touch bobs.end beside.end; wait";
        assert_eq!(lines(on_gpus(1, script)), ["125", "0", "0"]);
    });
}

#[test]
#[ignore = "needs root and a C compiler"]
fn a_step_past_its_part_is_ended_and_its_neighbour_is_measured_alone() {
    isolated(|| {
        let script = "bob steprun --report --gpu-memory=10G ./task modest 2 & until_exists modest
            ada steprun --report --gpu-memory=4G ./task greedy 6 || echo $?
            sleep 2; touch modest.end; wait
            stepctl usage --json --user=7002 | grep -c 'peak_memory_bytes\": 2147483648'
            stepctl usage --failed | grep -c '7001 .* 137 .* ./task greedy 6$'
            stepctl usage --name=other";
        let said = on_gpus(1, script).says(&[
            "it uses 6G on GPU 0, and its part is 4G",
            "4G was not enough: try --gpu-memory=8G",
            "had 10G of GPU memory, used 2G: try --gpu-memory=3G",
        ]);
        assert_eq!(lines(said), ["137", "2", "1", "this machine: no step has finished"]);
    });
}
