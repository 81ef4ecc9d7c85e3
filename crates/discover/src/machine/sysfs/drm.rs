//! Render nodes, through which AMD's and Intel's GPUs are used.

use anyhow::Result;
use steprun_plan::node::Device;

use crate::machine::pci::id_pair;
use crate::machine::tree::{Tree, field};

const DRM: &str = "sys/class/drm";

pub struct RenderNode {
    pub minor: u32,
    pub driver: String,
    pub address: String,
    /// The PCI vendor and device.
    pub ids: (u32, u32),
}

impl RenderNode {
    /// The directory of its PCI device.
    pub fn directory(&self) -> String {
        format!("{DRM}/renderD{}/device", self.minor)
    }
}

/// Those that belong to PCI devices.
pub fn render_nodes(tree: &Tree) -> Result<Vec<RenderNode>> {
    let mut nodes = Vec::new();
    for minor in tree.numbered(DRM, "renderD")? {
        let uevent = tree.required(&format!("{DRM}/renderD{minor}/device/uevent"))?;
        let value = |key| field(&uevent, key);
        if let (Some(driver), Some(address), Some(ids)) =
            (value("DRIVER="), value("PCI_SLOT_NAME="), value("PCI_ID=").and_then(id_pair))
        {
            nodes.push(RenderNode { minor, driver: driver.into(), address: address.into(), ids });
        }
    }
    Ok(nodes)
}

pub fn device(minor: u32) -> Device {
    Device { file: format!("/dev/dri/renderD{minor}").into(), major: Device::DRM_MAJOR, minor }
}
