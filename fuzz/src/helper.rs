//! What any user can send to root.

use steprun_cgroup::filter;
use steprun_helper::protocol::{Request, parse};

/// A spec that passes the check means to the kernel what it says.
pub fn request(input: &[u8]) {
    let Ok(request) = parse::<Request>(input) else { return };
    let again = serde_json::json!({"version": 1, "body": request}).to_string();
    let again: Request = parse(again.as_bytes()).unwrap();
    assert_eq!(format!("{again:?}"), format!("{request:?}"));

    let Request::Create(spec) = request else { return };
    if spec.check().is_err() {
        return;
    }
    // The kernel reads an empty set on v2 as all of the parent's.
    assert!(spec.cpus.iter().chain(&spec.memory_nodes).all(|ids| !ids.is_empty()));
    let fixed = filter::program(&Default::default()).len();
    let program = filter::program(&spec.denied);
    let compared = program[fixed - 2..program.len() - 2].iter().step_by(2);
    let denied = compared.map(|it| it.immediate as u32).map(|it| (it >> 20, it & 0xf_ffff));
    assert!(denied.eq(spec.denied));
}
