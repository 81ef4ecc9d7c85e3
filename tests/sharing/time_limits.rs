//! Tests of the config's time limits, `time.default` and `time.max`, for nested steps and for a
//! step whose supervisor, `stepkeeper`, is stopped.

use support::{Run, Site, isolated};

use crate::background::{Step, listed};

#[test]
fn the_default_limit_spares_a_step_inside_a_step_that_holds_its_gpus() {
    let site = Site::new().with_gpus(2).set("time.default", "'2h'");
    let without_variables = "env -u STEPRUN_STEP_ID -u STEPRUN_CONTEXT";
    for (outer, is_limited) in [
        ("-G2 --time=20h".to_owned(), false),
        (format!("-G2 --time=20h {without_variables}"), false),
        ("-G2 --time=20h steprun".to_owned(), false),
        ("--time=20h".to_owned(), true),
    ] {
        site.write("inner.started", "");
        let inner = Step::running(&site, "inner", &format!("{outer} steprun -G1"));
        let steps = listed(&site);
        let step = steps.iter().find(|step| step["name"] == "inner").unwrap();
        assert_eq!(step["seconds_left"].is_u64(), is_limited, "{outer}: {step}");
        inner.finish();
    }
}

#[test]
fn the_sites_limit_ends_a_step_whose_keeper_is_stopped() {
    isolated(|| {
        let site = Site::new().with_gpus(1).set("time.max", "'1s'");
        site.script("-G1 --grace=0", "kill -STOP $PPID; exec sleep 600").run().exits(124);
    });
}
