//! [`Precision::Split`](crate::kernel::Precision::Split): `f32` products on the tensor cores.
//!
//! The kernels are the CUDA files beside this one, and `docs/split.md` has the method.

mod plan;

use std::panic::Location;

use bytemuck::{Pod, Zeroable};

use self::plan::{PASS_THREADS, PRODUCT_THREADS, Plan, SHARED_BYTES};
use crate::backend::{Address, Arguments, Builtin, GemmCall, Grid, Pattern, RawStream, Scalars};
use crate::config::Backend;
use crate::error::{ErrorKind, Result};
use crate::memory::{OwnedBlock, Region};
use crate::stream::{DeviceCore, Stream};

const SOURCE: &str = concat!(
    include_str!("layout.cu"),
    include_str!("split.cu"),
    include_str!("hopper.cu"),
    include_str!("result.cu"),
    include_str!("redo.cu"),
    include_str!("product.cu"),
);

/// `Operand` of `layout.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Operand {
    values: Address,
    line_step: usize,
    k_step: usize,
    halves: Address,
    info: Address,
    lines: usize,
}

/// `Result` of `result.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Output {
    values: Address,
    row_step: usize,
    bias: Address,
    scalars_at: [Address; 2],
    scalars: [f32; 2],
    epilogue: [i32; 2],
}

/// A product that will be split, with all that it needs.
pub(super) struct Split<'a> {
    kernels: &'a Builtin,
    plan: Plan,
    scratch: OwnedBlock,
}

impl<'a> Split<'a> {
    /// `None`, and a line in the log, if the product is to be computed in full instead.
    pub(super) fn prepare(
        stream: &'a Stream,
        call: &GemmCall,
        place: &'static Location<'static>,
    ) -> Result<Option<Self>> {
        let core = stream.core();
        let planned = match (
            core.context.settings.backend,
            core.context.properties.compute_capability,
        ) {
            (Backend::Cuda, (9, 0)) => Plan::new(&call.shape, &core.context.properties),
            (backend, (major, minor)) => {
                core.split_kernels.get_or_init(|| {
                    log::warn!("split products are computed in full: they need compute capability 9.0, and this {backend} device has {major}.{minor}");
                    None
                });
                return Ok(None);
            }
        };
        let plan = match planned {
            Ok(plan) => plan,
            Err(reason) => {
                let shape = &call.shape;
                log::debug!(
                    "a product of {}×{}×{} is computed in full: {reason}",
                    shape.m,
                    shape.n,
                    shape.k
                );
                return Ok(None);
            }
        };
        let Some(kernels) = core.split_kernels.get_or_init(|| compile(core)) else {
            return Ok(None);
        };
        let (cache, timeline) = stream.source();
        match cache.alloc_for(timeline, plan.scratch_bytes(), place) {
            Ok(scratch) => Ok(Some(Self { kernels, plan, scratch })),
            Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory { .. }) => {
                log::warn!(
                    "a split product is computed in full, for lack of scratch memory: {error}"
                );
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    pub(super) fn scratch(&self) -> Region<'_> {
        self.scratch.region(self.plan.scratch_bytes())
    }

    /// # Safety
    /// As for [`RawStream`], for the operands of `call` and the scratch memory.
    pub(super) unsafe fn issue(&self, raw: &dyn RawStream, call: &GemmCall) -> Result<()> {
        let (shape, plan) = (&call.shape, &self.plan);
        let [measure, split, product] = [0, 1, 2].map(|at| &*self.kernels.functions[at]);
        let pass = Grid::new([plan.patches, 1, 1], [PASS_THREADS, 1, 1]);
        let tiles = Grid::new([plan.thread_blocks, 1, 1], [PRODUCT_THREADS, 1, 1])
            .with_shared_memory(SHARED_BYTES);
        let [a_halves, b_halves, a_info, b_info] =
            plan.offsets().map(|offset| self.scratch.address + offset);
        let (scalars_at, scalars) = match call.scalars {
            Scalars::Host { alpha, beta } => ([0; 2], [alpha as f32, beta as f32]),
            Scalars::Device { alpha, beta } => ([alpha, beta], [0.0; 2]),
        };
        for index in 0..shape.batch {
            let [a, b, c] = [(call.a, shape.a), (call.b, shape.b), (call.c, shape.c)]
                .map(|(first, operand)| first + index * operand.batch_stride * size_of::<f32>());
            let ((a_down, a_across), (b_down, b_across)) = (shape.a.steps(), shape.b.steps());
            let a = Operand {
                values: a,
                line_step: a_down,
                k_step: a_across,
                halves: a_halves,
                info: a_info,
                lines: shape.m,
            };
            let b = Operand {
                values: b,
                line_step: b_across,
                k_step: b_down,
                halves: b_halves,
                info: b_info,
                lines: shape.n,
            };
            let c = Output {
                values: c,
                row_step: shape.c.stride,
                bias: call.bias,
                scalars_at,
                scalars,
                epilogue: shape.epilogue_codes(),
            };
            let mut arguments = Arguments::default();
            [a, b].iter().for_each(|operand| arguments.push_value(bytemuck::bytes_of(operand)));
            arguments.push_value(&shape.k.to_ne_bytes());
            // SAFETY: these are the kernels' arguments. They stay within the operands, and within the
            // scratch memory that the plan lays out.
            unsafe {
                raw.fill(a_info, plan.info_bytes() / 4, Pattern::Four(0))?;
                raw.launch(measure, &pass, &arguments)?;
                raw.launch(split, &pass, &arguments)?;
                arguments.push_value(bytemuck::bytes_of(&c));
                raw.launch(product, &tiles, &arguments)?;
            }
        }
        Ok(())
    }
}

fn compile(core: &DeviceCore) -> Option<Builtin> {
    let options = [
        "-arch=sm_90a",
        "-std=c++17",
        "-default-device",
        &format!("-DSHARED_BYTES={SHARED_BYTES}"),
    ];
    log::debug!("device {}: compiling the kernels for split products", core.context.id());
    let (driver, names) = (&core.context.driver, ["measure", "split", "product"]);
    let compiled = driver.compile(SOURCE, &options).and_then(|image| {
        // SAFETY: the image is the compiler's output.
        core.memory.with_recovery(|| Builtin::new(unsafe { driver.load_module(&image) }?, &names))
    });
    compiled.inspect_err(|error| log::warn!("split products are computed in full: {error}")).ok()
}
