//! Tests of steps that start containers: the commands that steprun rewrites, the tasks' variables,
//! and the real container runtimes.

mod commands;
mod daemon;
mod manual;
mod real_runtimes;
mod variables;
