//! The GPU backend, on the driver's API and cuBLAS.
//!
//! `cust`'s safe layer is not used: it makes blocking streams, copies on the legacy stream, and folds
//! many statuses into one. Its `sys` layer is, through [`vendor::status`].

mod backlog;
mod blas;
mod collective;
mod compiler;
pub(super) mod components;
mod context;
mod copy;
mod driver;
mod event;
mod handle;
mod kernels;
mod memory;
mod module;
mod stream;
mod vendor;
mod wait;

use std::sync::Arc;

use cust::sys::{CUdevice_attribute, CUuuid};

use self::vendor::cuda::{attribute, driver_version, ordinal};
use self::vendor::status::{NO_DEVICE, cu, text_in};
use self::vendor::{cublas, nvml};
use super::{Driver, Health, Platform, Properties};
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::process::life;

pub(super) struct GpuPlatform {
    count: u32,
    settings: Settings,
}

impl GpuPlatform {
    pub(super) fn start(settings: &Settings) -> Result<Self> {
        let no_device = |cause: String| {
            let visible = std::env::var_os("CUDA_VISIBLE_DEVICES");
            let hint = visible.map(|value| format!(" (CUDA_VISIBLE_DEVICES is {value:?})"));
            Error::from(ErrorKind::NoDevice { cause: cause + &hint.unwrap_or_default() })
        };
        let (count, (major, minor)) = start_driver().map_err(|error| {
            let cause = match *error.kind() {
                ErrorKind::Driver { code, .. } => format!("{error}; {}", remedy(code)),
                _ => error.to_string(),
            };
            no_device(cause).caused_by(error)
        })?;
        let [linked, ..] = cublas::version();
        if count == 0 {
            return Err(no_device(format!("the driver shows none; {}", remedy(NO_DEVICE))));
        } else if major < linked {
            return Err(no_device(format!(
                "the driver is for CUDA {major}.{minor}, and this program links cuBLAS {linked}; update the driver, or build with an older toolkit"
            )));
        }
        life::watch_exit("cuInit");
        Ok(Self { count, settings: settings.clone() })
    }
}

/// Gives the number of devices, and the driver's version.
fn start_driver() -> Result<(u32, (i32, i32))> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    unsafe {
        cu!(cuInit(0)).check()?;
        cu!(cuDeviceGetCount(&raw mut count)).check()?;
    }
    Ok((count as u32, driver_version()?))
}

/// What to do when the driver does not start with this status.
fn remedy(code: i32) -> &'static str {
    match code {
        34 => {
            "the toolkit's stub stands in for the driver: take its stubs folder off LD_LIBRARY_PATH"
        }
        NO_DEVICE => "check that nvidia-smi lists a GPU, and start a container with `--gpus all`",
        802 => "start the services that the machine needs, such as nvidia-fabricmanager",
        803 => "the driver's library and its kernel module differ: reboot after an update",
        804 => "take CUDA's compat folder off LD_LIBRARY_PATH, and update the driver",
        _ => "see what nvidia-smi says",
    }
}

fn uuid_text(uuid: CUuuid) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]);
    format!("GPU-{}", groups.join("-"))
}

impl Platform for GpuPlatform {
    fn device_count(&self) -> u32 {
        self.count
    }

    fn properties(&self, id: u32) -> Result<Properties> {
        use CUdevice_attribute::*;
        let device = ordinal(id)?;
        let (mut name, mut pci, mut uuid, mut memory) =
            ([0u8; 256], [0u8; 32], CUuuid { bytes: [0; 16] }, 0);
        // SAFETY: each output is writable, and as long as stated.
        unsafe {
            cu!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device)).check()?;
            cu!(cuDeviceGetPCIBusId(pci.as_mut_ptr().cast(), pci.len() as i32, device)).check()?;
            cu!(cuDeviceGetUuid_v2(&raw mut uuid, device)).check()?;
            cu!(cuDeviceTotalMem_v2(&raw mut memory, device)).check()?;
        }
        let get = |which| attribute(device, which);
        let axes = |[x, y, z]: [CUdevice_attribute; 3]| Ok::<_, Error>([get(x)?, get(y)?, get(z)?]);
        let kilohertz = u64::from(get(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?);
        let bits = u64::from(get(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?);
        Ok(Properties {
            id,
            name: text_in(&name),
            uuid: uuid_text(uuid),
            pci_address: Some(text_in(&pci)),
            compute_capability: (
                get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            total_memory: memory as u64,
            processors: get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            max_threads_per_block: get(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            max_block: axes([
                CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
                CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
                CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
            ])?,
            max_grid: axes([
                CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
                CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
                CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
            ])?,
            max_shared_memory: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            // Two transfers a clock.
            peak_bandwidth: Some(2 * kilohertz * 1000 * bits / 8).filter(|&rate| rate > 0),
        })
    }

    fn free_memory(&self, id: u32) -> Result<u64> {
        nvml::free_memory(&self.properties(id)?.uuid)
    }

    fn open(&self, id: u32, health: Arc<Health>) -> Result<Box<dyn Driver>> {
        Ok(Box::new(driver::GpuDriver::open(self.properties(id)?, &self.settings, health)?))
    }
}
