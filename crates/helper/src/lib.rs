//! The code that steprun runs as root on behalf of users. `docs/trust.md` says what it promises.
//!
//! A *session* is a root process that makes one step's cgroups for the client at the other end of a
//! socket. There are two ways to get a session:
//!
//! - The helper, `steprun-helper` (module [`daemon`]), forks a session for each connection from any
//!   user.
//! - When a resource manager runs steprun as root (module [`call`]), root forks a private session,
//!   and the rest of steprun runs as the user.

mod account;
pub mod call;
mod caller;
pub mod daemon;
mod devices;
mod identity;
mod session;
mod trusted_file;

pub use steprun_protocol as protocol;

pub use self::identity::{Identity, LIMITS};
pub use self::session::start_private_session;

/// The exit status of steprun's programs when the failure is their own, and not a task's.
const REFUSED: u8 = 125;
