//! Asks a vendor's runtime library (CUDA or HIP) which GPUs it shows to this process.
#![expect(unsafe_code, reason = "it calls a C library")]

use std::ffi::{CStr, c_char, c_int, c_uint};

use libloading::{Library, Symbol};
use serde::{Deserialize, Serialize};

/// A GPU runtime library, with its own names for the functions that CUDA and HIP have in common.
pub struct RuntimeLibrary {
    pub name: &'static str,
    /// The file names under which the CUDA or HIP library is looked for, in order.
    libraries: &'static [&'static str],
    init: &'static str,
    /// The statuses that CUDA's or HIP's initialisation function returns to a process that has no
    /// GPU.
    no_gpu: &'static [c_int],
    count: &'static str,
    device: &'static str,
    /// The names of the CUDA or HIP functions that return a GPU's UUID. The first function that the
    /// library has is used.
    uuid: &'static [&'static str],
    pci: &'static str,
}

pub const CUDA: RuntimeLibrary = RuntimeLibrary {
    name: "CUDA",
    libraries: &["libcuda.so.1"],
    init: "cuInit",
    no_gpu: &[NO_DEVICE],
    count: "cuDeviceGetCount",
    device: "cuDeviceGet",
    // Only `cuDeviceGetUuid_v2` gives each MIG instance a UUID of its own.
    uuid: &["cuDeviceGetUuid_v2", "cuDeviceGetUuid"],
    pci: "cuDeviceGetPCIBusId",
};

pub const HIP: RuntimeLibrary = RuntimeLibrary {
    name: "HIP",
    // The name `libamdhip64.so`, with no version, may be installed only with the development
    // package.
    libraries: &[
        "libamdhip64.so",
        "/opt/rocm/lib/libamdhip64.so",
        "libamdhip64.so.7",
        "libamdhip64.so.6",
        "libamdhip64.so.5",
    ],
    init: "hipInit",
    // ROCm 5 returns `INVALID_DEVICE` when it can open no GPU.
    no_gpu: &[NO_DEVICE, INVALID_DEVICE],
    count: "hipGetDeviceCount",
    device: "hipDeviceGet",
    uuid: &[],
    pci: "hipDeviceGetPCIBusId",
};

const SUCCESS: c_int = 0;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;

/// A GPU that a runtime library shows to this process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShownGpu {
    pub uuid: Option<[u8; 16]>,
    pub pci: String,
}

/// Why a runtime library did not list its GPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Unanswered {
    NotInstalled,
    Failed(String),
}

impl RuntimeLibrary {
    /// Lists the GPUs in the runtime's own order. This initialises the GPUs, which can take
    /// seconds.
    pub fn shown_gpus(&self) -> Result<Vec<ShownGpu>, Unanswered> {
        // SAFETY: these are the vendor's libraries, found as any GPU program would find them.
        let library = self.libraries.iter().find_map(|name| unsafe { Library::new(name) }.ok());
        // The GPU runtime library starts threads, so it must never be unloaded.
        let library = Box::leak(Box::new(library.ok_or(Unanswered::NotInstalled)?));

        let init: Symbol<unsafe extern "C" fn(c_uint) -> c_int>;
        let count: Symbol<unsafe extern "C" fn(*mut c_int) -> c_int>;
        // SAFETY: the types are those of the vendors' headers, and `gpus` outlives the call.
        let gpus = unsafe {
            init = symbol(library, self.init)?;
            count = symbol(library, self.count)?;
            let mut gpus = 0;
            match init(0) {
                status if self.no_gpu.contains(&status) => return Ok(Vec::new()),
                status => check(self.init, status)?,
            }
            match count(&raw mut gpus) {
                NO_DEVICE => 0,
                status => check(self.count, status).map(|()| gpus)?,
            }
        };
        (0..gpus).map(|ordinal| self.describe(library, ordinal)).collect()
    }

    fn describe(&self, library: &Library, ordinal: c_int) -> Result<ShownGpu, Unanswered> {
        type GetDevice = unsafe extern "C" fn(*mut c_int, c_int) -> c_int;
        type GetPci = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int;
        type GetUuid = unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int;

        let mut device = 0;
        let mut pci = [0u8; 32];
        let mut uuid = None;
        // SAFETY: the types are those of the vendors' headers, and each buffer has the size that
        // its call is told or assumes.
        unsafe {
            let get_device: Symbol<GetDevice> = symbol(library, self.device)?;
            check(self.device, get_device(&raw mut device, ordinal))?;
            let get_pci: Symbol<GetPci> = symbol(library, self.pci)?;
            check(self.pci, get_pci(pci.as_mut_ptr().cast(), pci.len() as c_int, device))?;
            for name in self.uuid {
                if let Ok(get_uuid) = symbol::<GetUuid>(library, name) {
                    check(name, get_uuid(uuid.insert([0; 16]), device))?;
                    break;
                }
            }
        }
        let pci = CStr::from_bytes_until_nul(&pci).unwrap_or_default();
        Ok(ShownGpu { uuid, pci: pci.to_string_lossy().to_lowercase() })
    }
}

/// # Safety
/// `T` must be the type of the function called `name`.
unsafe fn symbol<'a, T>(library: &'a Library, name: &str) -> Result<Symbol<'a, T>, Unanswered> {
    // SAFETY: this function's caller guarantees that `T` is the type of the symbol `name`.
    unsafe { library.get(name.as_bytes()) }.map_err(|error| Unanswered::Failed(error.to_string()))
}

fn check(call: &str, status: c_int) -> Result<(), Unanswered> {
    if status == SUCCESS {
        Ok(())
    } else {
        Err(Unanswered::Failed(format!("{call} returns {status}")))
    }
}
