//! The NVML calls that nvml-wrapper lacks.

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};

/// The ids of a MIG device's GPU instance and compute instance.
pub fn instance_ids(device: &Device<'_>) -> Result<(u32, u32), NvmlError> {
    let library = device.nvml().lib();
    let gpu_instance = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
    let compute_instance = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
    let (mut gi, mut ci) = (0, 0);
    // SAFETY: the handle is valid while `device` borrows the library, and each call writes one
    // unsigned int.
    unsafe {
        nvml_try(gpu_instance(device.handle(), &mut gi))?;
        nvml_try(compute_instance(device.handle(), &mut ci))?;
    }
    Ok((gi, ci))
}
