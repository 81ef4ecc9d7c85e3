//! The helper's own command line.

use crate::support::{Run, Site, programs};

#[test]
fn a_flags_value_may_follow_a_space_or_an_equals_sign() {
    let site = Site::confined();
    let run =
        |flags: &str| site.command(programs().join("steprun-helper")).args(flags.split(' ')).run();
    for flags in
        ["--device /dev/zero --listen a=b --help", "--device=/dev/zero --listen=a=b --help"]
    {
        assert!(run(flags).succeeds().stdout.starts_with("usage:"));
    }
    for flags in ["--device /a=b", "--device=/a=b"] {
        run(flags).exits(125).says(&[r#""/a=b" is not a character device"#]);
    }
    for flags in ["--device", "--listen=", "--devices=/dev/zero"] {
        run(flags).exits(125).says(&["cannot read", "usage:"]);
    }
}
