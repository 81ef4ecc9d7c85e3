//! Containers: the commands that steprun rewrites, the tasks' variables, and the real runtimes.

mod commands;
mod daemon;
mod manual;
mod real_runtimes;
mod variables;
