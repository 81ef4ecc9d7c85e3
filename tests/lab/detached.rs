//! `--async`, and `stepctl wait`, `logs` and `cancel`.

use crate::lines;
use crate::support::{Outcome, Run, Site, isolated};

fn run(site: &Site, script: &str) -> Outcome {
    site.shell(script).env("HOME", site.path("")).run()
}

#[test]
fn a_step_outlives_its_terminal_and_its_status_and_output_outlive_it() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        site.write(
            "task",
            "echo begun; cat; until [ -e go ]; do sleep 0.02; done; echo ended >&2; exit 7",
        );
        let script = "script -qec 'steprun --async --gres=gpu:1 -t 60 sh task >id; kill -HUP 0' /dev/null >/dev/null
            second=$(steprun --async --array=1-2 --gres=gpu:1 echo item {}); cat id; echo $second
            until stepctl logs 0 | grep -q begun; do sleep 0.02; done
            stepctl steps | grep -c 'running .* \\(59m\\|1h00m\\)\\|waiting .* 0 of 2 done'
            stepctl logs -f 0 >followed & touch go
            stepctl wait 0 $second; echo $?; wait; stepctl wait 0; echo $?
            grep -v steprun followed; stepctl logs $second | grep ^item";
        let expected = ["0", "1", "2", "7", "7", "begun", "ended", "item 1", "item 2"];
        assert_eq!(lines(run(&site, script)), expected);
    });
}

#[test]
fn a_bad_request_is_refused_at_once_and_leaves_nothing() {
    let site = Site::new();
    run(&site, "steprun --async --gres=gpu:1 true").is_refused(&["has no GPUs"]);
    run(&site, "steprun --async --array=1-3 -c 8000 true").is_refused(&["8000 CPUs"]);
    run(&site, "steprun --async ./gone").exits(127).says(&["cannot run ./gone"]);
    run(&site, "find .local -mindepth 4").prints(&[]);
    run(&site, "stepctl wait 5").is_refused(&["no step 5 with --async"]);
    run(&site, "stepctl logs ../..").is_refused(&["no step ../.."]);
}

#[test]
fn cancel_ends_a_step_that_waits_or_ignores_it_and_an_old_step_of_that_id_is_kept() {
    isolated(|| {
        let site = Site::new().with_gpus(1);
        let script = "stubborn() { steprun --async --gres=gpu:1 sh -c 'trap \"\" TERM; touch up; sleep 99'; }
            stubborn; stubborn; until [ -e up ]; do sleep 0.02; done
            stepctl cancel 1; stepctl wait 1; echo $?
            stepctl cancel --grace=0 0; stepctl wait 0; echo $?; stepctl steps | wc -l
            rm -r state; steprun --async true; stepctl wait 0; echo $?; ls .local/*/*/* | wc -l";
        assert_eq!(lines(run(&site, script)), ["0", "1", "143", "137", "1", "0", "0", "3"]);
    });
}

mod root {
    mod compiler {
        use crate::support::isolated;
        use crate::{lines, on_gpus};

        #[test]
        #[ignore = "needs root and a C compiler"]
        fn no_one_can_read_or_cancel_another_users_step() {
            isolated(|| {
                let script = "umask 0; mkdir ada bob
                    ada env HOME=$PWD/ada steprun --async --gres=gpu:1 ./task secret; until_exists secret
                    for home in bob ada; do for verb in logs wait cancel; do
                        bob env HOME=$PWD/$home stepctl $verb 0 || echo $?
                    done; done | uniq -c | xargs
                    bob find ada -name output 2>/dev/null || :
                    touch secret.end; ada env HOME=$PWD/ada stepctl wait 0";
                assert_eq!(lines(on_gpus(1, script)), ["0", "6 125"]);
            });
        }
    }
}
