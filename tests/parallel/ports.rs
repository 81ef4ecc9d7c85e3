//! The ports that a step of several tasks is offered with no flag, called by scripts.

use crate::support::{Run, Site, isolated};
use crate::{open_mpi, under};

const CALL_PMIX: &str = "exec 3<>/dev/tcp/127.0.0.1/${PMIX_SERVER_URI4##*:}";

#[test]
fn only_a_step_of_several_tasks_is_offered_them_unless_it_or_the_site_says_otherwise() {
    let show = "echo ${PMI_ID-no} ${PMIX_RANK-no}";
    let site = Site::new();
    site.script("-O -n2", show).run().prints(&["0 0", "1 1"]);
    site.script("-n1", show).run().prints(&["no no"]);
    site.script("-n1 --mpi=pmix", show).run().prints(&["0 0"]);
    site.script("-O -n2 steprun -O -n2 --mpi=none", show).run().prints(&["no no"; 4]);
    for inner in ["--mpi=none", "--array=1"] {
        site.script(&format!("-O -n2 steprun {inner}"), show).run().prints(&["no no"; 2]);
    }
    site.set("mpi.default", "'none'").script("-O -n2", show).run().prints(&["no no"; 2]);
}

#[test]
fn a_program_whose_pmi_cannot_be_had_does_not_run_as_copies_of_rank_0() {
    isolated(|| {
        let site = Site::new();
        site.write("task", format!("{CALL_PMIX}; read -r _ <&3; echo alone"));
        site.write("libpmix.so.2", "broken");
        let said = site.steprun("-O -n2 bash task").env("LD_LIBRARY_PATH", site.path("")).run();
        let said = said.exits(125).says(&["libpmix.so.2 cannot be loaded", "install OpenPMIx"]);
        assert_eq!(said.stdout, "");
        let said = under(&open_mpi(0, 2, 0, 1), site.steprun("-O -n2 bash task")).run();
        assert_eq!(said.exits(125).says(&["mpirun -n 4 steprun --per-rank"]).stdout, "");
    });
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn another_user_gets_no_answer() {
        isolated(|| {
            let site = Site::new();
            let call = "exec 3<>/dev/tcp/${PMI_PORT/:/\\/}; trap '' PIPE
                echo cmd=initack pmiid=$PMI_ID >&3; read -r reply <&3; echo ${reply:-dropped}";
            site.write("call", call);
            site.steprun("-O -n2 bash call").run().prints(&["cmd=initack"; 2]);
            site.steprun("-O -n2 setpriv --reuid=7001 bash call").run().prints(&["dropped"; 2]);
        });
    }
}
