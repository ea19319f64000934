//! Every way to multiply on a GPU, and the choice among them.
//!
//! | Product | Goes to |
//! |---|---|
//! | In split precision, where that is faster | [`split`], our own kernels |
//! | Small, or with a bias or an activation | [`lt`], with a plan that is kept |
//! | With a bias or an activation that cuBLASLt cannot fuse | [`cublas`], then [`epilogue`] |
//! | Any other | [`cublas`] |

mod cublas;
mod epilogue;
mod lt;
mod scalars;
mod split;

use std::ffi::c_void;
use std::sync::Arc;

use self::cublas::Cublas;
use self::lt::Plans;
use self::split::Split;
use super::context::PrimaryContext;
use super::kernels::OwnKernels;
use super::stream::GpuStream;
use crate::backend::{
    GemmCall, GemmNeeds, GemmShape, Handle, Properties, RawAccess, RawStream, own,
};
use crate::config::{Precision, Settings};
use crate::error::Result;

/// Up to this many multiplications, issuing a product takes about as long as computing it, and a kept
/// plan of cuBLASLt saves the search for a kernel. Larger ones are not worth a plan.
const SMALL_PRODUCT: usize = 1 << 30;

/// What all the products of one device share.
pub(super) struct Blas {
    context: Arc<PrimaryContext>,
    kernels: Arc<OwnKernels>,
    split: Split,
    pub(super) workspace_bytes: usize,
}

impl Blas {
    pub(super) fn new(
        context: Arc<PrimaryContext>,
        kernels: Arc<OwnKernels>,
        device: &Properties,
        settings: &Settings,
    ) -> Arc<Self> {
        // The sizes that cuBLAS's manual recommends.
        let workspace_bytes = if device.compute_capability.0 >= 9 { 32 << 20 } else { 4 << 20 };
        let split = Split::new(kernels.clone(), device, settings.split_portable);
        Arc::new(Self { context, kernels, split, workspace_bytes })
    }

    pub(super) fn prepare(&self, call: &GemmCall) -> Result<GemmNeeds> {
        let precision = match call.shape.precision {
            Precision::Split => match self.split.prepare(&call.shape)? {
                Some(scratch_bytes) => {
                    return Ok(GemmNeeds { precision: Precision::Split, scratch_bytes });
                }
                None => Precision::Full,
            },
            other => other,
        };
        Ok(GemmNeeds { precision, scratch_bytes: self.workspace_bytes })
    }

    pub(super) fn create_handle(self: &Arc<Self>) -> Result<Box<dyn Handle>> {
        let cublas = Cublas::create(&self.context)?;
        Ok(Box::new(BlasHandle { blas: self.clone(), cublas, plans: Plans::default() }))
    }
}

struct BlasHandle {
    blas: Arc<Blas>,
    cublas: Cublas,
    plans: Plans,
}

impl Handle for BlasHandle {
    fn lend(
        &mut self,
        stream: &dyn RawStream,
        workspace: Option<RawAccess>,
    ) -> Result<*mut c_void> {
        let _entered = self.blas.context.enter()?;
        self.cublas.lend(own(stream), workspace)
    }

    unsafe fn gemm(
        &mut self,
        stream: &dyn RawStream,
        call: &GemmCall,
        scratch: RawAccess,
    ) -> Result<()> {
        let Self { blas, cublas, plans } = self;
        let (_entered, stream) = (blas.context.enter()?, own::<GpuStream>(stream));
        let GemmShape { m, n, k, batch, bias, activation, .. } = call.shape;
        let has_epilogue = bias.is_some() || activation.is_some();
        let is_small = (m * n * batch).saturating_mul(k) <= SMALL_PRODUCT;
        stream.make_room()?;
        // SAFETY: the caller vouches for the operands and the scratch memory.
        unsafe {
            if call.shape.precision == Precision::Split {
                blas.split.run(stream, call, scratch.address)
            } else if (has_epilogue || is_small)
                && plans.run(&blas.context, cublas.raw(), stream, call, scratch)?
            {
                Ok(())
            } else if has_epilogue {
                epilogue::run(cublas, &blas.kernels, stream, call, scratch)
            } else {
                cublas.product(stream, call, call.shape.element, scratch)
            }
        }
    }
}
