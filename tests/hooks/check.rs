//! `stepctl check` on a hook that is missing or wrong.

use crate::support::{Run, Site, programs};

#[test]
fn it_reads_slurms_list_of_plugins() {
    let site = Site::new();
    site.write("slurm.conf", format!("\u{feff}plugindir = {}\r\n", site.path("").display()));
    site.write("plugstack.conf", "# required steprun.so\ninclude *.part\n");
    site.write("steprun.so", "");
    let line = format!("steprun.so stepctl={}", programs().join("stepctl").display());
    for (lines, status, shown) in [
        (String::new(), 0, "missing      slurm: add `required steprun.so`"),
        (format!("required {line}"), 0, "installed    slurm"),
        (format!("optional {line}"), 1, "must say `required steprun.so`"),
        (format!("required /no/{line}"), 1, "Slurm cannot find"),
        (format!("required {line}x"), 1, "add stepctl=PATH"),
        (format!("required spank_pyxis.so\nrequired {line}"), 1, "has pyxis first"),
    ] {
        site.write("a.part", lines);
        let said = site.stepctl("check").env("SLURM_CONF", "slurm.conf").run().exits(status);
        assert!(said.stdout.contains(shown), "{said:?}");
    }
}

#[test]
fn it_asks_a_manager_for_its_starter() {
    let site = Site::new();
    let starter = programs().join("steprun-starter");
    for (second_queue, status, shown) in [
        (starter.to_str().unwrap(), 0, "installed    gridengine"),
        ("NONE", 0, "missing      gridengine"),
        ("/gone/steprun-starter", 1, "WRONG        gridengine: it names /gone/"),
    ] {
        let queues =
            format!("a) echo starter_method {starter:?} ;; b) echo starter_method {second_queue}");
        site.write("qconf", format!("#!/bin/sh\ncase ${{2-}} in '') echo a b ;; {queues} ;; esac"));
        let said = site.shell("chmod +x qconf; PATH=$PWD:$PATH stepctl check").run().exits(status);
        assert!(said.stdout.contains(shown), "{said:?}");
    }
}
