//! CubeCL generates CUDA C++, and the library compiles that and keeps the result on disk.

use std::sync::Arc;

use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::Cuda;
use cubecl_environment::backtrace::BackTrace;
use cubecl_server::id::KernelId;
use cubecl_server::kernel::{
    BufferIOAttr, CompiledKernel, CubeKernel, DebugInformation, define_kernel,
};
use cubecl_server::server::{
    KernelArguments, LaunchError, ResourceLimitError, ServerError, ServerUtilities,
};
use cubecl_server::validation::{validate_cube_dim, validate_units};
use gpu_device_manager::Device;
use gpu_device_manager::kernel::{Kernel, Module, Source};
use rustc_hash::FxHashMap;

use crate::failure::{catch_panic, translate};
use crate::names;
use crate::tensor_map::MapUses;

pub(crate) struct Program {
    pub(crate) kernel: Kernel,
    pub(crate) threads: [u32; 3],
    pub(crate) shared_memory: u32,
    /// What it does with each resource, unless its source was written by hand.
    pub(crate) io: Option<Vec<BufferIOAttr>>,
    pub(crate) maps: MapUses,
    /// Whether its scalars are a parameter, and not in device memory.
    pub(crate) has_grid_constants: bool,
}

pub(crate) struct Programs {
    device: Device,
    options: CompilationOptions,
    utilities: Arc<ServerUtilities>,
    known: FxHashMap<KernelId, Arc<Program>>,
}

impl Programs {
    pub(crate) fn new(
        device: Device,
        options: CompilationOptions,
        utilities: Arc<ServerUtilities>,
    ) -> Self {
        Self { device, options, utilities, known: FxHashMap::default() }
    }

    /// After an error, `arguments` declare what the kernel would have written.
    pub(crate) fn get(
        &mut self,
        kernel: &dyn CubeKernel,
        arguments: &mut KernelArguments,
    ) -> Result<Arc<Program>, ServerError> {
        let id = kernel.id();
        if let Some(known) = self.known.get(&id) {
            return Ok(known.clone());
        }
        let program = Arc::new(catch_panic(kernel.name(), || self.build(&id, kernel, arguments))?);
        self.known.insert(id, program.clone());
        Ok(program)
    }

    fn build(
        &self,
        id: &KernelId,
        kernel: &dyn CubeKernel,
        arguments: &mut KernelArguments,
    ) -> Result<Program, ServerError> {
        let ServerUtilities { properties, logger, .. } = &*self.utilities;
        let definition = define_kernel(kernel).map_err(LaunchError::from)?;
        let maps = MapUses::of(kernel, &definition, arguments);
        maps.narrow(&mut arguments.declared_io);
        validate_cube_dim(properties, id)?;
        validate_units(properties, id)?;

        let generator = &mut CppCompiler::<Cuda>::default();
        let generated = CompiledKernel::compile(kernel, definition, generator, &self.options);
        let mut generated = generated.map_err(LaunchError::from)?;
        if kernel.source().is_none() {
            generated.source = names::in_fixed_order(&generated.source);
        }
        generated.io.iter_mut().for_each(|io| maps.narrow(io));
        generated.debug_info = Some(DebugInformation::new("cpp", id.clone()));
        logger.log_compilation(&generated);
        let requested = generated.repr.map_or(0, |code| code.shared_memory_size);
        let max = properties.hardware.max_shared_memory_size;
        if requested > max {
            let excess = ResourceLimitError::SharedMemory {
                requested,
                max,
                backtrace: BackTrace::capture(),
            };
            return Err(LaunchError::from(excess).into());
        }

        // Nobody can act on a warning about generated code.
        let source = Source::new(generated.source).architecture_specific().option("-w");
        // SAFETY: the source is CubeCL's, or that of a kernel whose launch is unsafe.
        let module = unsafe { Module::build(&self.device, &source) }.map_err(translate)?;
        Ok(Program {
            kernel: module.kernel(&generated.entrypoint_name).map_err(translate)?,
            threads: <(u32, u32, u32)>::from(generated.cube_dim).into(),
            shared_memory: requested as u32,
            io: generated.io,
            maps,
            has_grid_constants: self.options.supports_features.grid_constants,
        })
    }
}
