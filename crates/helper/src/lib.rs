//! Root's side of steprun. `docs/trust.md` says what it promises.
//!
//! A `session` makes one step's cgroups for the process at the other end of a `protocol` channel.
//! The [`daemon`] starts one for each connection. In a manager's [`call`], root starts one, and the
//! rest of steprun runs as the user.

mod account;
pub mod call;
mod caller;
pub mod daemon;
mod identity;
mod session;
mod trusted_file;

pub use steprun_protocol as protocol;

pub use self::identity::{Identity, LIMITS};
pub use self::session::start_private_session;
