//! Kernels of the library's own, compiled for a device on first use.
#![allow(unsafe_code)]

use crate::backend::{Function, Module};
use crate::error::Result;
use crate::memory::Memory;

/// Loaded kernels. They last as long as the device, whose release waits for their launches.
pub(crate) struct Builtin {
    pub(crate) functions: Vec<Box<dyn Function>>,
    _module: Box<dyn Module>,
}

impl Builtin {
    pub(crate) fn compile(
        memory: &Memory,
        source: &str,
        options: &[&str],
        names: &[&str],
    ) -> Result<Self> {
        let driver = &memory.device.driver;
        let image = driver.compile(source, options)?;
        // SAFETY: the image is the compiler's output.
        let module = memory.with_recovery(|| unsafe { driver.load_module(&image) })?;
        let functions = names.iter().map(|name| memory.with_recovery(|| module.function(name)));
        Ok(Self { functions: functions.collect::<Result<_>>()?, _module: module })
    }
}
