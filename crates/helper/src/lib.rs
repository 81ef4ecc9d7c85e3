//! Root's side of steprun. `docs/trust.md` says what it promises.
//!
//! A `session` makes one step's cgroups for the process at the other end of a `protocol` channel.
//! The [`daemon`] starts one for each connection. In a manager's [`call`], root starts one, and the
//! rest of steprun runs as the user.

pub mod call;
pub mod daemon;
mod identity;
pub mod protocol;
mod session;

pub use self::identity::{Identity, LIMITS};
pub use self::session::start_private_session;
