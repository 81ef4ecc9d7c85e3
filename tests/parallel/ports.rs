//! Tests of the PMI and PMIx ports that steprun opens for any step of several tasks. Shell scripts
//! stand in for the clients.

use support::{Run, Site, isolated};

use crate::{open_mpi, under};

/// Shell code that connects to the PMIx port and sends the step's name, as a real task's first
/// message does.
const CALL_PMIX: &str =
    "exec 3<>/dev/tcp/127.0.0.1/${PMIX_SERVER_URI4##*:}; echo $PMIX_NAMESPACE >&3";

/// Shell code that connects to the PMI and PMIx ports as a port scanner does, and then as a web
/// browser does. Its last connection sends nothing.
pub const STRAY_CALLS: &str = r#"trap '' PIPE
    for port in ${PMIX_SERVER_URI4##*:} ${PMI_PORT##*:}; do
        : <>/dev/tcp/127.0.0.1/$port
        exec 3<>/dev/tcp/127.0.0.1/$port
        printf 'GET / HTTP/1.1\r\nHost: localhost\r\n\r\n' >&3
        read -r _ <&3 || echo dropped
    done 2>/dev/null
    exec 3<>/dev/tcp/127.0.0.1/${PMIX_SERVER_URI4##*:}"#;

#[test]
fn a_stray_request_is_dropped_and_the_step_goes_on() {
    isolated(|| {
        let site = Site::new();
        site.write("task", STRAY_CALLS);
        site.steprun("-O -n2 bash task").run().prints(&["dropped"; 4]);
        // This steprun is told that it runs on one of two nodes, but cannot reach the other node,
        // so a real PMI request would end the step. Stray connections to the PMI port must not end
        // it.
        let one_of_two_nodes = open_mpi(0, 2, 0, 1);
        under(&one_of_two_nodes, site.steprun("-O -n2 bash task")).run().prints(&["dropped"; 4]);
    });
}

#[test]
fn mpich_is_told_which_protocol_to_use_unless_the_user_has_said() {
    let site = Site::new();
    site.steprun("-O -n2 printenv MPIR_CVAR_PMI_VERSION").run().prints(&["1"; 2]);
    site.steprun("-O -n2 printenv MPIR_CVAR_PMI_VERSION")
        .env("MPIR_CVAR_PMI_VERSION", "2")
        .run()
        .prints(&["2"; 2]);
}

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
