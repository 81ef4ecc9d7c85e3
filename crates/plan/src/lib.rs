//! Decides which CPUs and GPUs each task of a job step gets, or refuses the step and says why.
//!
//! A plan is a pure function of a [`Node`](node::Node), the job's [`Allocation`] on that node, the
//! site's [`Policy`](policy::Policy), a [`Request`](request::Request) made from srun's flags, and
//! the resources that other steps have [`Held`]. This crate does no I/O.
//!
//! ```
//! use steprun_plan::node::{Gpu, Node, NodeIndex};
//! use steprun_plan::policy::Policy;
//! use steprun_plan::request::Request;
//! use steprun_plan::units::CpuSet;
//! use steprun_plan::{Allocation, Enforceable, Held, Inputs, Planner};
//!
//! // The node has four cores. GPU 0 is beside the last two cores, and GPU 1 beside the first two.
//! let cores = (0..4).map(|cpu| CpuSet::from_iter([cpu])).collect();
//! let gpus = vec![
//!     Gpu { cpus: CpuSet::from_iter([2, 3]), ..Gpu::default() },
//!     Gpu { cpus: CpuSet::from_iter([0, 1]), ..Gpu::default() },
//! ];
//! let node = Node { cores, gpus, ..Node::default() }.checked()?;
//!
//! let request = Request::new(&[("gres", Some("gpu:1")), ("cpus-per-task", Some("2"))], &[])?;
//! let inputs = Inputs {
//!     node: &node,
//!     allocation: &Allocation::whole(&node),
//!     policy: &Policy::default(),
//!     request: &request,
//!     enforceable: &Enforceable::nothing("no cgroups"),
//! };
//! let planner = Planner::new(inputs)?;
//! assert_eq!(planner.idle().gpus, [NodeIndex(0)]);
//! assert_eq!(planner.idle().tasks[0].cpus.to_string(), "2-3");
//!
//! // While one such step runs, a second step gets the other GPU.
//! let held = Held { all: planner.idle().hold.clone(), ..Held::default() };
//! assert_eq!(planner.beside(&held).unwrap().gpus, [NodeIndex(1)]);
//! # anyhow::Ok(())
//! ```
#![forbid(unsafe_code)]

mod inputs;
#[doc(hidden)]
pub mod invariants;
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
