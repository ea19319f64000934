//! [`Precision::Split`](crate::kernel::Precision::Split): `f32` products on the tensor cores.
//!
//! `docs/split.md` has the method. [`plan`] chooses between the [`fused`] and the [`packed`] product,
//! whose kernels are in `kernels/split/`.

mod arguments;
mod fused;
mod packed;
mod panels;
mod part;
mod plan;
mod programs;
mod schedule;
mod variant;

use std::ops::RangeInclusive;
use std::sync::{Arc, Once};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::part::Part;
use self::plan::{Machine, Plan};
pub(super) use self::programs::each_program;
use self::variant::{Instructions, Variant};
use crate::backend::gpu::kernels::{Loaded, OwnKernels};
use crate::backend::gpu::stream::GpuStream;
use crate::backend::gpu::vendor::cuda::driver_version;
use crate::backend::gpu::vendor::driver::LaunchAttribute;
use crate::backend::{Function, GemmCall, GemmShape, Grid, Properties, RawAccess};
use crate::error::{Error, Result};

/// With more shapes than this, all plans are forgotten.
const KEPT_PLANS: usize = 4096;

/// One device's split products.
pub(super) struct Split {
    kernels: Arc<OwnKernels>,
    /// Or why this device computes them in full.
    machine: Result<Machine, String>,
    starts_early: bool,
    plans: Mutex<FxHashMap<Key, Choice<Arc<Ready>>>>,
    warning: Once,
}

/// A shape, and whether its plan is that of a symmetric product.
type Key = (GemmShape, bool);

/// Or why a product is computed in full.
type Choice<T> = Result<T, &'static str>;

/// A plan with its programs, in the order of [`Plan::variants`].
struct Ready {
    plan: Plan,
    programs: Vec<Arc<Loaded>>,
    scratch_bytes: RangeInclusive<usize>,
}

impl Split {
    pub(super) fn new(kernels: Arc<OwnKernels>, device: &Properties, is_portable: bool) -> Self {
        let machine = if kernels.context.features.inline_ptx {
            Machine::new(device, is_portable)
        } else {
            Err("it needs one of NVIDIA's GPUs".to_owned())
        };
        let is_hopper = machine.as_ref().is_ok_and(|it| it.instructions == Instructions::Hopper);
        // Older drivers cannot capture an early start.
        let starts_early = is_hopper
            && driver_version(kernels.context.api).is_ok_and(|version| version >= (12, 3));
        Self { kernels, machine, starts_early, plans: Mutex::default(), warning: Once::new() }
    }

    /// The bytes of scratch memory, from the least that will do to the most that is of use.
    pub(super) fn prepare(&self, call: &GemmCall) -> Result<Choice<RangeInclusive<usize>>> {
        Ok(self.ready(call)?.map(|ready| ready.scratch_bytes.clone()))
    }

    fn ready(&self, call: &GemmCall) -> Result<Choice<Arc<Ready>>> {
        // A product that is handed on to a second pass must find the same plan.
        let mut shape = GemmShape { addend: None, bias: None, activation: None, ..call.shape };
        // A graph that is updated in place keeps its launches, whatever the addresses. Its plan is
        // a fused one, which serves either way.
        if shape.has_scratch {
            // A plan tells by an odd stride that an operand is read more slowly.
            for (operand, address) in [(&mut shape.a, call.a), (&mut shape.b, call.b)] {
                operand.stride |= usize::from(!address.is_multiple_of(16));
            }
        }
        let key = (shape, shape.has_scratch && part::is_symmetric(call));
        if let Some(known) = self.plans.lock().get(&key) {
            return Ok(known.clone());
        }
        let ready = match self.make_ready(&key) {
            Err(error) if error.is_exhausted() => return Err(error),
            // The holder of the kernels has warned of any other failure.
            Err(_) => Err("its kernels could not be compiled or loaded"),
            Ok(ready) => ready.map(Arc::new),
        };
        let mut plans = self.plans.lock();
        if plans.len() >= KEPT_PLANS {
            plans.clear();
        }
        plans.insert(key, ready.clone());
        Ok(ready)
    }

    fn make_ready(&self, &(ref shape, is_symmetric): &Key) -> Result<Choice<Ready>> {
        let GemmShape { m, n, k, .. } = shape;
        match self.machine.as_ref().map(|machine| Plan::choose(shape, is_symmetric, machine)) {
            Ok(Ok(plan)) => {
                log::debug!("a product of {m}×{n}×{k} is split: {plan:?}");
                let load = |variant: Variant| variant.with_program(|it| self.kernels.get(it));
                let programs = plan.variants().into_iter().map(load).collect::<Result<_>>()?;
                let scratch_bytes =
                    plan.scratch_bytes(shape, 0)..=plan.scratch_bytes(shape, usize::MAX);
                Ok(Ok(Ready { plan, programs, scratch_bytes }))
            }
            Ok(Err(reason)) => {
                log::debug!("a product of {m}×{n}×{k} is computed in full: {reason}");
                Ok(Err(reason))
            }
            Err(reason) => {
                self.warning
                    .call_once(|| log::warn!("split products are computed in full: {reason}"));
                Ok(Err("this GPU does not gain from splitting"))
            }
        }
    }

    /// # Safety
    /// As for [`RawStream`](crate::backend::RawStream), for the operands of `call` and the scratch
    /// memory that `prepare` asked for. The context is current.
    pub(super) unsafe fn run(
        &self,
        stream: &GpuStream,
        call: &GemmCall,
        scratch: RawAccess,
    ) -> Result<()> {
        let ready = self.ready(call)?;
        let Ready { plan, programs, scratch_bytes } =
            ready.as_deref().map_err(|&reason| Error::unsupported(reason))?;
        debug_assert!(scratch.bytes >= *scratch_bytes.start());
        let launcher = Launcher { stream, starts_early: self.starts_early };
        let whole = Part::whole(call);
        // SAFETY: the caller vouches for the memory, and these are the plan's programs.
        unsafe {
            match plan {
                Plan::Fused(fused) => fused.run(&launcher, &programs[0], &whole, scratch.address),
                Plan::Packed(packed) => packed.run(&launcher, programs, &whole, scratch),
            }
        }
    }
}

struct Launcher<'a> {
    stream: &'a GpuStream,
    starts_early: bool,
}

impl Launcher<'_> {
    /// Launches clusters of `ranks` blocks.
    ///
    /// # Safety
    /// `arguments` are the kernel's, and the memory that they name is the caller's to use.
    unsafe fn launch<const N: usize>(
        &self,
        kernel: &dyn Function,
        grid: Grid,
        ranks: usize,
        arguments: [&[u8]; N],
    ) -> Result<()> {
        let attributes = [LaunchAttribute::cluster(ranks as u32), LaunchAttribute::EARLY_START];
        let wanted = usize::from(ranks == 1)..1 + usize::from(self.starts_early);
        // SAFETY: as above. Each of our kernels waits for the one before it.
        unsafe {
            self.stream.launch_with(
                kernel,
                &grid,
                &arguments.map(<[u8]>::as_ptr),
                &attributes[wanted],
            )
        }
    }
}
