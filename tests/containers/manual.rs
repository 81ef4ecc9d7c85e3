//! Runs the `sh` examples of `docs/containers.md` as written, with a script in place of each
//! runtime.

use support::{Run, Site, project};

/// A stand-in for every container runtime. It prints its name and its arguments.
const RUNTIME: &str = r#"#!/bin/sh
case $1 in
info) echo '{"CPUSet": true, "MemoryLimit": true}' ;;
ps) [ "$*" != 'ps --quiet --filter label=steprun.job=7' ] || echo abc ;;
*) echo "${0##*/} $* copy=$APPTAINERENV_CUDA_VISIBLE_DEVICES" ;;
esac
"#;

#[test]
fn the_examples_give_each_runtime_the_tasks_gpu() {
    let site = Site::new().with_gpus(1);
    site.write("runtime", RUNTIME);
    let install = "for name in docker podman apptainer enroot; do install runtime $name; done";
    site.shell(install).run().succeeds();
    let page = std::fs::read_to_string(project("docs/containers.md")).unwrap();
    let mut script = "set -e; PATH=$PWD:$PATH; SLURM_JOB_ID=7\n".to_owned();
    for block in page.split("```sh\n").skip(1) {
        script += block.split("```").next().unwrap();
    }
    let printed = site.shell(&script).run().succeeds().stdout;
    for (start, words, count) in [
        ("docker run", "--device /dev/zero", 21),
        ("docker run", "--memory 2147483648", 1),
        ("docker run", "train.py --seed 20 ", 1),
        ("podman run", "--device /dev/zero", 1),
        ("apptainer exec", "copy=0", 1),
        ("enroot start", "--env CUDA_VISIBLE_DEVICES=0", 1),
        ("docker kill", "abc", 1),
    ] {
        let lines = printed.lines().filter(|line| line.starts_with(start) && line.contains(words));
        assert_eq!(lines.count(), count, "{start} with {words} in {printed}");
    }
}
