//! Kernels of the library's own.

use super::{Function, Module};
use crate::error::Result;

/// Loaded kernels. They last as long as the device, whose release waits for their launches.
pub(crate) struct Builtin {
    /// In the order of their names.
    pub(crate) functions: Vec<Box<dyn Function>>,
    _module: Box<dyn Module>,
}

impl Builtin {
    pub(crate) fn new(module: Box<dyn Module>, names: &[&str]) -> Result<Self> {
        let functions = names.iter().map(|name| module.function(name)).collect::<Result<_>>()?;
        Ok(Self { functions, _module: module })
    }
}
