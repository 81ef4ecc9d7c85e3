//! Tells the user and syslog about refused steps, and about faults in the site's set-up.

use std::ffi::{CString, OsString, c_int};
use std::io::{self, Write};

use nix::unistd::{User, gethostname, getuid};

use crate::settings::OnError;

/// The `kind=` of a syslog line that reports a fault in the site's set-up.
const SITE_FAULT: &str = "site_fault";
/// A syslog line is cut to this length, because a refusal can quote any amount of a user's text.
const MAX_SYSLOG_CHARS: usize = 900;

/// An error which says that the plugin has refused to let the step start. The user and syslog have
/// been told why.
pub struct Refused;

impl Refused {
    /// The exit status of `srun` or of a task when the plugin has refused the step.
    pub const STATUS: c_int = 125;
}

/// Reports faults and refusals, from `srun` or from a task.
pub struct Reporter<'a> {
    pub on_error: OnError,
    /// The id of the step's job. `None` means an `srun` that would make its own job.
    pub job: Option<OsString>,
    /// The function that shows the user one line of text.
    pub say: fn(&str),
    /// Says whether this process is the one to print warnings. All the tasks on a node meet the same
    /// faults, so only one task prints them.
    pub prints_warnings: &'a dyn Fn() -> bool,
    /// Says whether this process is the one to print a refusal, which all the node's tasks share.
    pub prints_refusal: &'a dyn Fn() -> bool,
}

impl Reporter<'_> {
    /// Reports a fault in the site's set-up. The step goes on, unless the site has said otherwise.
    pub fn fault(&self, cause: &str) -> Result<(), Refused> {
        if self.on_error == OnError::Refuse {
            return Err(self.refuse(SITE_FAULT, cause));
        }
        if (self.prints_warnings)() {
            (self.say)(&format!("steprun: warning: on {}, {cause}", host()));
            (self.say)(
                "  the step goes on without some of the site's rules; tell the site's admin",
            );
            self.syslog("allowed", SITE_FAULT, cause);
        }
        Ok(())
    }

    /// Refuses the step for a cause that lies with this host, and not with the user.
    pub fn refuse(&self, kind: &str, cause: &str) -> Refused {
        let message = [
            &format!("steprun: error: on {}, {cause}", host()),
            "  the site refuses steps until that is mended; tell the site's admin",
        ];
        self.refuse_with(&message, kind, cause)
    }

    /// Refuses the step. The user is shown `message`, and syslog is given `kind` and `cause`.
    pub fn refuse_with(&self, message: &[&str], kind: &str, cause: &str) -> Refused {
        if (self.prints_refusal)() {
            for line in message {
                (self.say)(line);
            }
            self.syslog("refused", kind, cause);
        }
        Refused
    }

    fn syslog(&self, verdict: &str, kind: &str, cause: &str) {
        let job = self.job.clone().unwrap_or("none".into());
        let line = format!("{verdict} job={} user={} kind={kind}: {cause}", job.display(), user());
        // The cause of a refusal may quote text from the user, who must not be able to start a
        // forged line in syslog.
        let line: String =
            line.replace(char::is_control, " ").chars().take(MAX_SYSLOG_CHARS).collect();
        let line = CString::new(line).unwrap_or_default();
        // SAFETY: the name given to `openlog` is static, and the format takes one string. Slurm opens
        // the log anew for each of its own messages, so closing it here does Slurm no harm.
        unsafe {
            libc::openlog(c"steprun".as_ptr(), libc::LOG_PID, libc::LOG_USER);
            libc::syslog(libc::LOG_WARNING, c"%s".as_ptr(), line.as_ptr());
            libc::closelog();
        }
    }
}

pub fn to_stderr(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

fn host() -> String {
    gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

fn user() -> String {
    match User::from_uid(getuid()) {
        Ok(Some(user)) => user.name,
        _ => getuid().to_string(),
    }
}
