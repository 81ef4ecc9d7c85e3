//! Has the linker put the code that a launch runs in one place, by `launch.ld`. A launch then maps
//! fewer pages, which saves about a tenth of it. Nothing else depends on this.

use std::env::var;
use std::process::{Command, Stdio};

fn main() {
    println!("cargo::rerun-if-changed=link/launch.ld");
    let script = format!("-T{}/link/launch.ld", var("CARGO_MANIFEST_DIR").unwrap());
    if var("PROFILE").unwrap() == "release" && linker_takes(&script) {
        println!("cargo::rustc-link-arg-bin=steprun={script}");
    }
}

/// GNU ld and LLD do. gold and mold do not.
fn linker_takes(argument: &str) -> bool {
    let out = var("OUT_DIR").unwrap();
    let source = format!("{out}/empty.rs");
    std::fs::write(&source, "fn main() {}").unwrap();
    Command::new(var("RUSTC").unwrap())
        .args([&source, "--out-dir", &out, "--target", &var("TARGET").unwrap()])
        .args(var("CARGO_ENCODED_RUSTFLAGS").unwrap().split_terminator('\x1f'))
        .args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .arg(format!("-Clink-arg={argument}"))
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|status| status.success())
}
