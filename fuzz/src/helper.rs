//! Fuzzes the requests to `steprun-helper`, which runs as root and which any user can write to.

use steprun_cgroup::filter;
use steprun_helper::protocol::{Request, parse};

/// Checks that a request to `steprun-helper`, root's service that makes cgroups, survives a round
/// trip through JSON, and that a cgroup specification which that service accepts means to the
/// kernel what it means to the service.
pub fn request(input: &[u8]) {
    let Ok(request) = parse::<Request>(input) else { return };
    let again = serde_json::json!({"version": 1, "body": request}).to_string();
    let again: Request = parse(again.as_bytes()).unwrap();
    assert_eq!(format!("{again:?}"), format!("{request:?}"));

    let Request::Create(spec) = request else { return };
    if spec.check().is_err() {
        return;
    }
    // On cgroup v2, the kernel reads an empty cpuset as all of the parent's CPUs or memory nodes.
    assert!(spec.cpus.iter().chain(&spec.memory_nodes).all(|ids| !ids.is_empty()));
    let fixed = filter::program(&Default::default()).len();
    let program = filter::program(&spec.denied);
    let compared = program[fixed - 2..program.len() - 2].iter().step_by(2);
    // The device filter compares device numbers packed as the kernel packs them, with 20 bits for
    // the minor.
    let packed = compared.map(|instruction| instruction.immediate as u32);
    let denied = packed.map(|device| (device >> 20, device & 0xf_ffff));
    assert!(denied.eq(spec.denied));
}
