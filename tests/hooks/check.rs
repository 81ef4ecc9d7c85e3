//! Tests of what `stepctl check` says when steprun's hook into a resource manager is missing or
//! wrong, and when `stepctl check` serves as a node's health check.

use std::os::unix::net::UnixListener;

use steprun::config::KEYS;
use support::{Run, Site, programs, project};

#[test]
fn it_reads_slurms_list_of_plugins() {
    let site = Site::new();
    site.write("slurm.conf", format!("\u{feff}plugindir = {}\r\n", site.path("").display()));
    site.write("plugstack.conf", "# required steprun.so\ninclude *.part\n");
    site.write("steprun.so", "");
    let line = format!("steprun.so stepctl={}", site.install_programs().join("stepctl").display());
    site.shell("install -D bin/stepctl closed/stepctl && chmod 700 closed").run().succeeds();
    let closed = site.path("closed/stepctl");
    for (lines, status, shown) in [
        (String::new(), 0, "missing      slurm: add `optional steprun.so`"),
        (format!("required {line}"), 0, "installed    slurm"),
        (format!("optional {line} on_error=warn"), 0, "installed    slurm"),
        (format!("required {line} on_error=refuse"), 0, "installed    slurm"),
        (format!("optional {line} on_error=refuse"), 1, "must say `required` with on_error"),
        (format!("required {line} on_error=refus"), 1, "unknown word on_error=refus;"),
        (format!("requird {line}"), 1, "must say `optional steprun.so` or"),
        (format!("required {line} stepctl={closed:?}").replace('"', ""), 1, "closed to users"),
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

#[test]
fn it_fails_under_a_release_of_slurm_that_the_plugin_does_not_know() {
    let site = Site::new();
    site.write("slurm.conf", format!("PluginDir={}", site.path("").display()));
    site.write("plugstack.conf", "required steprun.so stepctl=/bin/true");
    site.write("steprun.so", "");
    let plugin = std::fs::read_to_string(project("crates/spank/src/release.rs")).unwrap();
    assert!(plugin.contains(r#""23.11 to 26.11""#), "the plugin and stepctl must know the same");
    for (release, status) in [("23.02.7", 1), ("23.11.1", 0), ("26.11.0-0rc1", 0), ("27.05.0", 1)] {
        site.write("srun", format!("#!/bin/sh\necho slurm {release}"));
        let check = "chmod +x srun; PATH=$PWD:$PATH SLURM_CONF=slurm.conf stepctl check";
        let said = site.shell(check).run().exits(status).stdout;
        let fault = format!("does not know Slurm {}", &release[..5]);
        assert_eq!(said.contains(&fault), status == 1, "{said}");
    }
}

#[test]
fn it_fails_if_the_helper_is_named_and_missing_or_does_not_answer() {
    let site = Site::new().with_helper_socket();
    let said = site.stepctl("check").run().exits(1).stdout;
    assert!(said.contains("BROKEN       confine.helper names"), "{said}");
    drop(UnixListener::bind(site.path("helper.sock")).unwrap());
    let said = site.stepctl("check").run().exits(1).stdout;
    assert!(said.contains("BROKEN       steps are going on without the helper"), "{said}");
}

#[test]
fn it_names_the_configured_keys_that_do_not_bind_plain_srun() {
    let site = Site::new().set("memory.per_cpu", "'1G'").set("gres.inherit", "'none'");
    site.write("slurm.conf", "");
    let said = site.stepctl("check").env("SLURM_CONF", "slurm.conf").run().succeeds().stdout;
    let row = "memory.per_cpu does not bind plain srun; see Slurm's DefMemPerCPU";
    assert!(said.contains(row), "{said}");
    for key in ["gres.inherit", "confine.devices", "memory.per_gpu"] {
        assert!(!said.contains(&format!("{key} does not bind")), "{said}");
    }
}

#[test]
fn the_manual_has_each_key_that_does_not_bind_plain_srun() {
    let every_key = Vec::from_iter(KEYS.iter().map(|key| key.name));
    let site = Site::new().set("locked", &format!("{every_key:?}"));
    site.write("slurm.conf", "");
    let found = site.stepctl("check --json").env("SLURM_CONF", "slurm.conf").run().json();
    let manual = std::fs::read_to_string(project("docs/admin.md")).unwrap().replace('`', "");
    let unbound = found["unbound_in_srun"].as_array().unwrap();
    assert!(unbound.len() > 10, "{found}");
    for entry in unbound {
        let key = entry["key"].as_str().unwrap();
        let setting = entry["slurm_setting"].as_str().unwrap_or("none");
        let has_its_row = manual
            .lines()
            .any(|row| row.starts_with('|') && row.contains(key) && row.contains(setting));
        assert!(has_its_row, "docs/admin.md lacks {entry}");
    }
}
