//! `stepctl rerun` runs the step that was asked for, in the directory that the step was started from.

use support::{Run, Site};

#[test]
fn a_relative_chdir_is_applied_once() {
    let site = Site::new();
    site.shell("mkdir -p sub/sub").run().succeeds();
    let first = site.steprun("-D sub pwd").run().succeeds().stdout;
    assert_eq!(site.stepctl("rerun 0").run().succeeds().stdout, first);
}

#[test]
fn a_step_that_removed_its_directory_can_be_rerun_once_the_directory_is_back() {
    let site = Site::new();
    site.shell("mkdir scratch; cd scratch; steprun rmdir ../scratch").run().succeeds();
    site.shell("mkdir scratch; stepctl rerun 0 && ! test -e scratch").run().succeeds();
}

#[test]
fn the_name_of_one_item_does_not_rerun_the_whole_sweep() {
    let site = Site::new();
    site.steprun("--array=1-3 -J run-{} true").run().succeeds();
    site.stepctl("rerun run-2").run().is_refused(&["an item of sweep 0"]);
    site.steprun("--array=1-2 -J grid echo {}").run().succeeds();
    assert_eq!(site.stepctl("rerun grid").run().succeeds().sorted_lines(), ["1", "2"]);
}
