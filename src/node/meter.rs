//! How much a step's GPUs are used.

use super::{Node, NodeIndex};
use crate::units::Bytes;

/// What was seen of one GPU. `None` is a figure that could not be measured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuReading {
    pub gpu: NodeIndex,
    /// The mean share of the time that it was busy, from 0 to 1.
    pub busy: Option<f64>,
    pub peak_memory: Option<Bytes>,
}

pub struct GpuMeter {
    readings: Vec<GpuReading>,
}

impl GpuMeter {
    pub fn start(_node: &Node, gpus: &[NodeIndex]) -> Self {
        let unknown = |&gpu| GpuReading { gpu, busy: None, peak_memory: None };
        Self { readings: gpus.iter().map(unknown).collect() }
    }

    /// Call it about once a second, once the tasks are forked. It never blocks.
    pub fn sample(&mut self) {} // not built yet

    /// In the order of the GPUs given to `start`.
    pub fn readings(&self) -> Vec<GpuReading> {
        self.readings.clone()
    }
}
