//! A task's connection to `steprun-helper`.
//!
//! The helper confines only the process that asks, so the task itself must send the requests that
//! `stepctl` has written for it.

use steprun_protocol::{Request, client, parse};

/// Sends each of `requests` to the helper whose socket is at `path`. Succeeds if the last request has
/// moved this process into its new cgroup. An error is one line of text.
pub fn confine(path: &str, requests: &[String]) -> Result<(), String> {
    let requests: Result<Vec<Request>, _> =
        requests.iter().map(|request| parse(request.as_bytes())).collect();
    requests
        .and_then(|requests| client::confine_this_process(path.as_ref(), &requests))
        .map_err(|error| format!("{error:#}").replace('\n', "; "))
}
