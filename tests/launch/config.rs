//! Tests of how the config's layers override each other, and of the errors for a config file that
//! is wrong.

use support::{Outcome, Run, Site, project};

/// Plans a step on the example lab's node, with this text as its config file.
fn with(config: impl AsRef<[u8]>, flags: &str) -> Outcome {
    let site = Site::new();
    site.write("mine.toml", config);
    let lab = project("examples/lab.json");
    site.steprun(&format!("--config mine.toml --json {flags}")).arg("--topology").arg(lab).run()
}

fn gpus(outcome: Outcome) -> usize {
    outcome.json()["step"]["gpus"].as_array().unwrap().len()
}

#[test]
fn a_malformed_file_is_refused_with_the_line_and_the_cause() {
    let faults: &[(&str, &[&str])] = &[
        ("[gres]\ninherit = all", &["line 2", "quoted"]),
        ("gres.inherit = none", &["line 1", "quoted"]),
        ("cpu.unit = thread", &["line 1", "quoted"]),
        ("memory.per_cpu = 16G", &["line 1", "quoted"]),
        ("\n[gres]\ninherit = 'some'", &["line 3", "gres.inherit", "`some`", "`require`"]),
        ("[gres]\ninherits = 'all'", &["line 2", "unknown key gres.inherits", "bad_binding"]),
        ("[gres]\nstate_dir = '/tmp'", &["line 2", "above the first table"]),
        ("gres = 'all'", &["line 1", "[gres]"]),
        ("[cpu]\nthreads_per_core = 0", &["line 2", "1 or more"]),
        ("[cpu]\nreserve_per_gpu = -1", &["line 2", "whole number"]),
        ("[memory]\nper_cpu = 7100", &["line 2", "7100M"]),
        ("state_dir = 'state'", &["line 1", "absolute"]),
        ("locked = ['gres.inherits']", &["line 1", "gres.inherits"]),
        ("locked = 'gres.inherit'", &["line 1", "a list"]),
        ("[[gpu]]\nfile = '/dev/null'\n[[gpu]]\nfiel = '/dev/zero'", &["line 4", "fiel"]),
        ("[[gpu]]\nfile = '/dev/null'\ncpus = '3-1'", &["line 3", "backwards"]),
        ("report\u{a0}= true", &["line 1", "'\\u{a0}' is not a plain space"]),
        ("\ngres.inherit = “none”", &["line 2", "'“' is not a plain space or quote"]),
        ("report = true\nreport = false", &["line 2", "duplicate"]),
        ("gres.ids = 'uuid'\n[gres]", &["line 2", "set gres.KEY", "below [gres]"]),
        ("[[gpu]]\nfile = '/dev/null'\nlocked = []", &["line 3", "above the first table"]),
    ];
    for (config, phrases) in faults {
        with(config, "").is_refused(&["mine.toml"]).says(phrases);
    }
    with(format!("x = {}", "[".repeat(100_000)), "").is_refused(&["line 1"]);
}

#[test]
fn a_missing_or_endless_file_is_refused() {
    Site::new().steprun("--config gone.toml true").run().is_refused(&["gone.toml", "No such file"]);
    Site::new().steprun("--config /dev/zero true").run().is_refused(&["1 MiB for a config"]);
}

#[test]
fn a_huge_config_is_refused_within_a_limit_on_memory() {
    let site = Site::new();
    for (bytes, phrase) in [(60_000_000, "1 MiB for a config"), (1_000_000, "a list of keys")] {
        site.write("huge.toml", format!("locked = [{}]", "1,".repeat(bytes / 2)));
        let limited = "ulimit -v 1000000; exec steprun --config huge.toml true";
        site.shell(limited).run().is_refused(&["huge.toml", phrase]);
    }
}

fn hwloc_export(element: &str) -> String {
    format!("<topology>\n{element}<object type='PU' cpuset='0x1'/></topology>")
}

fn run_with_latin_1_file(site: &Site, command: &str, text: &str) -> Outcome {
    site.write("file", text.chars().map(|c| c as u8).collect::<Vec<_>>());
    site.shell(command).run()
}

#[test]
fn a_latin_1_byte_passes_in_a_comment_and_is_refused_with_its_line_in_a_value() {
    let site = Site::new();
    let node = "stepctl node --topology file";
    for (command, in_comment, in_value) in [
        (
            "steprun --config file true",
            "# \u{e9}\ngpu = [] # \u{e9}",
            "#\nstate_dir = '/tmp/#\u{e9}'",
        ),
        ("steprun --multi-prog file", "# \u{e9}\n0 true # \u{e9}", "#\n0 echo ' #\u{e9}'"),
        (
            "stepctl node --gres-conf file",
            "# \u{e9}\nName=gpu File=/dev/null #\u{e9}",
            "#\nName=gpu File=/\u{e9}",
        ),
        (
            node,
            &hwloc_export("<!-- \u{e9} -->"),
            &hwloc_export("<info name='HostName' value='\u{e9}'/>"),
        ),
        (node, "{\"cores\": [\"0\"]}", "{\"cores\": [\"0\"],\n\"name\": \"\u{e9}\"}"),
        ("steprun --allocation file true", "{}", "{\n\"job\": \"\u{e9}\"}"),
    ] {
        run_with_latin_1_file(&site, command, in_comment).succeeds();
        run_with_latin_1_file(&site, command, in_value).is_refused(&["line 2", "not UTF-8"]);
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let text = "\u{feff}[gres]\r\ninherit = \"none\"\r\n";
    assert_eq!(gpus(with(text, "")), 0);
    assert_eq!(
        gpus(with(text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>(), "")),
        0
    );
}

fn with_inherit_none_in_the_environment(site: &Site, flags: &str) -> Outcome {
    site.steprun(flags).env("STEPRUN_GRES_INHERIT", "none").run()
}

#[test]
fn a_flag_wins_over_a_variable_and_that_over_the_file() {
    let site = Site::new().with_gpus(2).set("gres.inherit", "'require'");
    assert_eq!(gpus(with_inherit_none_in_the_environment(&site, "--dry-run --json")), 0);
    assert_eq!(
        gpus(with_inherit_none_in_the_environment(&site, "--dry-run --json --gres-inherit=all")),
        2
    );
    site.steprun("true")
        .env("STEPRUN_GRES_INHERIT", "yes")
        .run()
        .is_refused(&["STEPRUN_GRES_INHERIT", "`yes`"]);
}

#[test]
fn a_locked_key_or_table_cannot_be_changed_but_may_be_repeated() {
    for locked in ["gres.inherit", "gres"] {
        let config = format!("locked = ['{locked}']\ngres.inherit = 'none'");
        with(&config, "--gres-inherit=all").is_refused(&["--gres-inherit", "mine.toml locks"]);
        assert_eq!(gpus(with(&config, "--gres-inherit=none")), 0);
    }
}

#[test]
fn the_example_config_states_the_defaults_and_names_every_key() {
    let example = std::fs::read_to_string(project("examples/config.toml")).unwrap();
    assert_eq!(with(&example, "").json(), with("", "").json());
    let uncommented = example
        .lines()
        .map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line));
    let uncommented = uncommented.collect::<Vec<_>>().join("\n");
    with(&uncommented, "").succeeds();
    let manual = std::fs::read_to_string(project("man/steprun.toml.5")).unwrap();
    for key in steprun::config::KEYS {
        let name = key.name;
        let is_shown = uncommented.contains(&format!("\n{name} = "))
            || uncommented.contains(&format!("[[{name}]]"));
        assert!(is_shown, "{name}");
        assert!(manual.contains(name), "{name}");
    }
}

#[test]
fn a_key_as_the_manual_writes_it_works_at_either_end_of_the_example_config() {
    let example = std::fs::read_to_string(project("examples/config.toml")).unwrap();
    let line = "gres.inherit = 'none'\n";
    assert_eq!(gpus(with(format!("{line}{example}"), "")), 0);
    assert_eq!(gpus(with(format!("{example}{line}"), "")), 0);
}

/// Runs a step with `config` as the machine-wide config, in an `/etc` that only this command sees.
fn on_site(site: &Site, config: &str, flags: &str) -> Outcome {
    site.write("site.toml", config);
    let script = format!(
        "mount -t tmpfs none /etc && install -D site.toml /etc/steprun/config.toml && exec steprun {flags}"
    );
    site.command("unshare").args(["--mount", "sh", "-c", &script]).run()
}

#[test]
#[ignore = "needs root"]
fn the_sites_file_comes_first_and_its_locks_bind_the_users_file() {
    let site = Site::new().with_gpus(2);
    assert_eq!(gpus(on_site(&site, "gres.inherit = 'none'", "--dry-run --json")), 0);
    let site = site.set("gres.inherit", "'all'").set("locked", "[]");
    assert_eq!(gpus(on_site(&site, "gres.inherit = 'none'", "--dry-run --json")), 2);
    on_site(&site, "locked = ['gres.inherit']\ngres.inherit = 'none'", "true")
        .is_refused(&["/etc/steprun/config.toml locks"]);
}
