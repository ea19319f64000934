//! Kernels of the library's own.

use super::{Function, RawModule};
use crate::error::Result;

/// Loaded kernels. They last as long as the device, whose release waits for their launches.
pub(crate) struct Builtin {
    /// In the order of their names.
    pub(crate) functions: Vec<Box<dyn Function>>,
    _module: Box<dyn RawModule>,
}

impl Builtin {
    pub(crate) fn new(module: Box<dyn RawModule>, names: &[&str]) -> Result<Self> {
        let functions = names.iter().map(|name| module.function(name)).collect::<Result<_>>()?;
        Ok(Self { functions, _module: module })
    }
}
