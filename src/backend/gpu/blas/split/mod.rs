//! [`Precision::Split`](crate::kernel::Precision::Split): `f32` products on the tensor cores.
//!
//! The kernels are the CUDA files beside this one, and `docs/split.md` has the method.

mod plan;

use std::sync::{Arc, Once};

use bytemuck::{Pod, Zeroable};

use self::plan::{PASS_THREADS, PRODUCT_THREADS, Plan, SHARED_BYTES};
use crate::backend::gpu::kernels::{Loaded, OwnKernels, Program};
use crate::backend::{
    Address, Arguments, GemmCall, GemmShape, Grid, Pattern, Properties, RawAccess, RawStream,
    Scalars,
};
use crate::error::{Error, Result};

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

/// One device's split products.
pub(super) struct Split {
    kernels: Arc<OwnKernels>,
    device: Properties,
    warning: Once,
}

impl Split {
    pub(super) fn new(kernels: Arc<OwnKernels>, device: Properties) -> Self {
        Self { kernels, device, warning: Once::new() }
    }

    /// The bytes of scratch memory. `None`, and a line in the log, if the product is to be computed in
    /// full instead.
    pub(super) fn prepare(&self, call: &GemmCall) -> Result<Option<usize>> {
        let (major, minor) = self.device.compute_capability;
        if (major, minor) != (9, 0) {
            self.warning.call_once(|| {
                log::warn!("split products are computed in full: they need compute capability 9.0, and this device has {major}.{minor}");
            });
            return Ok(None);
        }
        match Plan::new(&call.shape, &self.device) {
            Ok(plan) => match self.load() {
                Err(error) if error.is_exhausted() => Err(error),
                loaded => Ok(loaded.ok().map(|_| plan.scratch_bytes())),
            },
            Err(reason) => {
                let GemmShape { m, n, k, .. } = call.shape;
                log::debug!("a product of {m}×{n}×{k} is computed in full: {reason}");
                Ok(None)
            }
        }
    }

    fn load(&self) -> Result<Arc<Loaded>> {
        let options = [
            "-arch=sm_90a",
            "-std=c++17",
            "-default-device",
            &format!("-DSHARED_BYTES={SHARED_BYTES}"),
        ];
        self.kernels.get(&Program {
            name: "split products",
            source: SOURCE,
            options: &options,
            functions: &["measure", "split", "product"],
            consequence: "split products are computed in full",
        })
    }

    /// # Safety
    /// As for [`RawStream`], for the operands of `call` and the scratch memory that `prepare` asked for.
    pub(super) unsafe fn run(
        &self,
        raw: &dyn RawStream,
        call: &GemmCall,
        scratch: RawAccess,
    ) -> Result<()> {
        let (shape, kernels) = (&call.shape, self.load()?);
        let plan = Plan::new(shape, &self.device).map_err(Error::unsupported)?;
        let [measure, split, product] = [0, 1, 2].map(|at| &*kernels.functions[at]);
        let pass = Grid::new([plan.patches, 1, 1], [PASS_THREADS, 1, 1]);
        let tiles = Grid::new([plan.thread_blocks, 1, 1], [PRODUCT_THREADS, 1, 1])
            .with_shared_memory(SHARED_BYTES);
        let [a_halves, b_halves, a_info, b_info] =
            plan.offsets().map(|offset| scratch.address + offset);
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
