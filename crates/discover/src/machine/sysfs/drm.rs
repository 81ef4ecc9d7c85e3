//! Lists DRM's render nodes (`/dev/dri/renderD*`), through which AMD's and Intel's GPUs are used.

use anyhow::Result;
use steprun_plan::node::Device;

use crate::machine::pci::id_pair;
use crate::machine::tree::{Tree, field};

const DRM: &str = "sys/class/drm";

/// A render node, with the kernel driver and the PCI address of the device that it belongs to.
pub struct RenderNode {
    pub minor: u32,
    pub driver: String,
    pub address: String,
    /// The device's PCI vendor id and device id.
    pub ids: (u32, u32),
}

impl RenderNode {
    /// Returns the sysfs directory of the render node's PCI device.
    pub fn directory(&self) -> String {
        format!("{DRM}/renderD{}/device", self.minor)
    }
}

/// Returns the render nodes that belong to PCI devices.
pub fn render_nodes(tree: &Tree) -> Result<Vec<RenderNode>> {
    let mut nodes = Vec::new();
    for minor in tree.numbered(DRM, "renderD")? {
        let uevent = tree.required(&format!("{DRM}/renderD{minor}/device/uevent"))?;
        if let Some(driver) = field(&uevent, "DRIVER=")
            && let Some(address) = field(&uevent, "PCI_SLOT_NAME=")
            && let Some(ids) = field(&uevent, "PCI_ID=").and_then(id_pair)
        {
            nodes.push(RenderNode { minor, driver: driver.into(), address: address.into(), ids });
        }
    }
    Ok(nodes)
}

pub fn device(minor: u32) -> Device {
    Device { file: format!("/dev/dri/renderD{minor}").into(), major: Device::DRM_MAJOR, minor }
}
