//! Steps that span nodes or run under another launcher: their layout, and how their tasks meet.

pub mod outer;
pub mod parallel;
