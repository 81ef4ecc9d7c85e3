//! Decides which CPUs and GPUs each task of a job step gets, or refuses and says why.
//!
//! A plan is a pure function of a [`Node`](node::Node), the job's [`Allocation`] on it, the site's
//! [`Policy`](policy::Policy), a [`Request`](request::Request) in `srun`'s flags, and what other
//! steps have [`Held`]. Nothing here does I/O.
//!
//! ```
//! use steprun_plan::node::{Gpu, Node, NodeIndex};
//! use steprun_plan::{Allocation, Enforceable, Held, Inputs, Planner, request::Request};
//!
//! // Four cores. GPU 0 is beside the last two, and GPU 1 beside the first two.
//! let gpu = |cpus: &str| Gpu { cpus: cpus.parse().unwrap(), ..Gpu::default() };
//! let cores = (0..4).map(|cpu| [cpu].into_iter().collect()).collect();
//! let node = &Node { cores, gpus: vec![gpu("2-3"), gpu("0-1")], ..Node::default() }.checked()?;
//!
//! let flags = [("gres", Some("gpu:1")), ("cpus-per-task", Some("2"))];
//! let (request, policy) = (&Request::new(&flags, &[])?, &Default::default());
//! let (allocation, enforceable) = (&Allocation::whole(node), &Enforceable::nothing("no cgroups"));
//! let planner = Planner::new(Inputs { node, allocation, policy, request, enforceable })?;
//! assert_eq!(planner.idle().gpus, [NodeIndex(0)]);
//! assert_eq!(planner.idle().tasks[0].cpus.to_string(), "2-3");
//!
//! let held = Held { all: planner.idle().hold.clone(), ..Held::default() };
//! assert_eq!(planner.beside(&held).unwrap().gpus, [NodeIndex(1)]);
//! # anyhow::Ok(())
//! ```
#![forbid(unsafe_code)]

mod inputs;
pub mod limits;
pub mod message;
pub mod node;
mod outcome;
mod planner;
pub mod policy;
pub mod request;
pub mod units;

pub use inputs::{Allocation, Enforceable, Held, InheritedFlag, Inputs, Resources, TakeLast};
pub use outcome::{Confinement, MemoryPolicy, NoPlan, Plan, Task};
pub use planner::{Planner, check_gpu_binding, gpu_count, plan};
