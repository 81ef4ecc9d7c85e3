//! Tests a shell loop that starts many one-GPU steps, in a virtual machine with 16 CPUs in two
//! sockets.

use steprun_plan::units::CpuSet;
use support::{Run, Site, eventually};

use crate::background::{listed, step_files};

/// The CPUs near each of four GPUs. Each of the virtual machine's two sockets has two GPUs.
const NEAR: [&str; 4] = ["0-7", "0-7", "8-15", "8-15"];

/// Returns the GPU and the CPUs that each step started so far was given, as its task wrote them to
/// a file in `data/`.
fn given(site: &Site) -> Vec<(usize, CpuSet)> {
    let mut given = Vec::new();
    for file in 1..=10 {
        if let Some((gpu, cpus)) = site.read(&format!("data/{file}")).split_once(' ')
            && let (Ok(gpu), Ok(cpus)) = (gpu.parse(), cpus.parse())
        {
            given.push((gpu, cpus));
        }
    }
    given
}

#[test]
#[ignore = "needs the guest"]
fn each_step_gets_a_free_gpu_and_the_cpus_beside_it() {
    let site = NEAR.iter().enumerate().fold(Site::confined(), |site, (gpu, cpus)| {
        site.with_gpu(&format!("file = '/dev/gpu{gpu}'\ncpus = '{cpus}'"))
    });
    let train = "#!/bin/sh
        mkdir in-use$STEPRUN_GPUS && : < /dev/gpu$STEPRUN_GPUS || exit
        echo $STEPRUN_GPUS $(sed -n 's/^Cpus_allowed_list://p' /proc/$$/status) > $1
        until [ -e go ]; do sleep 0.5; done
        rmdir in-use$STEPRUN_GPUS";
    site.write("train", train);
    site.shell("chmod +x train; mkdir data; cd data; touch $(seq 10)").run().succeeds();
    let the_loop = "for f in data/*; do steprun -n1 --gres=gpu:1 -c4 ./train $f & done; wait";
    let mut sweep = site.shell(the_loop).spawn().unwrap();

    eventually("four run and six wait", || listed(&site).len() == 10 && given(&site).len() >= 4);
    let together: CpuSet = given(&site).iter().map(|(_, cpus)| cpus).collect();
    assert_eq!((given(&site).len(), together.len()), (4, 16));

    site.write("go", "");
    assert!(sweep.wait().unwrap().success());
    assert_eq!(given(&site).len(), 10);
    for (gpu, cpus) in given(&site) {
        assert!(cpus.len() == 4 && cpus.is_subset(&NEAR[gpu].parse().unwrap()), "{gpu} {cpus}");
    }
    assert_eq!(step_files(&site), [""; 0]);
}
