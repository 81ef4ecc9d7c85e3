//! Starting the tasks: all are forked and set up, and only then is any released.

pub mod child;
pub mod export;
pub mod files;
pub mod gate;
pub mod multi_prog;
pub mod program;
pub mod streams;
