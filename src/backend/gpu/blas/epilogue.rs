//! Bias and activation as a pass of their own, for the products that cuBLASLt cannot fuse them into.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::backend::gpu::context::PrimaryContext;
use crate::backend::gpu::module::GpuModule;
use crate::backend::gpu::vendor::nvrtc;
use crate::backend::{Arguments, Builtin, ElementType, GemmCall, Grid, RawStream};
use crate::error::Result;

/// A device's kernels, each compiled on first need.
pub(crate) struct Epilogues {
    context: Arc<PrimaryContext>,
    compiled: Mutex<FxHashMap<ElementType, Arc<Epilogue>>>,
}

pub(crate) struct Epilogue(Builtin);

impl Epilogues {
    pub(crate) fn new(context: Arc<PrimaryContext>) -> Self {
        Self { context, compiled: Mutex::default() }
    }

    pub(crate) fn get(&self, element: ElementType) -> Result<Arc<Epilogue>> {
        let mut compiled = self.compiled.lock();
        if let Some(epilogue) = compiled.get(&element) {
            return Ok(epilogue.clone());
        }
        log::warn!(
            "cuBLASLt cannot fuse the bias or activation of a product in {element:?}: they take a second pass"
        );
        let define = format!("-D{element:?}").to_ascii_uppercase();
        let image = nvrtc::compile(self.context.device, include_str!("epilogue.cu"), &[&define])?;
        // SAFETY: the image is the compiler's output.
        let module = unsafe { GpuModule::load(&self.context, &image) }?;
        let epilogue = Arc::new(Epilogue(Builtin::new(Box::new(module), &["epilogue"])?));
        Ok(compiled.entry(element).or_insert(epilogue).clone())
    }
}

impl Epilogue {
    /// # Safety
    /// As for [`RawStream`], for the result and the bias of `call`.
    pub(crate) unsafe fn run(&self, stream: &dyn RawStream, call: &GemmCall) -> Result<()> {
        let shape = &call.shape;
        let mut arguments = Arguments::default();
        for value in
            [call.c, call.bias, shape.m, shape.n, shape.batch, shape.c.stride, shape.c.batch_stride]
        {
            arguments.push_value(&value.to_ne_bytes());
        }
        shape.epilogue_codes().iter().for_each(|value| arguments.push_value(&value.to_ne_bytes()));
        let grid = Grid::linear((shape.batch * shape.m * shape.n).min(1 << 22));
        // SAFETY: these are the kernel's arguments, and it touches only the result and the bias.
        unsafe { stream.launch(&*self.0.functions[0], &grid, &arguments) }
    }
}
