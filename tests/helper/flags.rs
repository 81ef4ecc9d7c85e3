//! Tests of the command line of `steprun-helper`.

use support::{Outcome, Run, Site, programs};

fn run_helper(site: &Site, flags: &str) -> Outcome {
    site.command(programs().join("steprun-helper")).args(flags.split(' ')).run()
}

#[test]
fn a_flags_value_may_follow_a_space_or_an_equals_sign() {
    let site = Site::confined();
    for flags in
        ["--device /dev/zero --listen a=b --help", "--device=/dev/zero --listen=a=b --help"]
    {
        assert!(run_helper(&site, flags).succeeds().stdout.starts_with("usage:"));
    }
    for flags in ["--device /a=b", "--device=/a=b"] {
        run_helper(&site, flags).exits(125).says(&[r#""/a=b" is not a character device"#]);
    }
    for flags in ["--device", "--listen=", "--devices=/dev/zero"] {
        run_helper(&site, flags).exits(125).says(&["cannot read", "usage:"]);
    }
}
