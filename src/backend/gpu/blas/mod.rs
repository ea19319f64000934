//! cuBLAS: the shared handle, and GEMM through it.

pub(crate) mod epilogue;
pub(crate) mod lt;

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;

use cublas_sys::{cublasAtomicsMode_t, cublasHandle_t, cublasOperation_t, cublasPointerMode_t};

use self::epilogue::Epilogues;
use self::lt::Plans;
use super::components;
use crate::backend::gpu::context::{Object, PrimaryContext};
use crate::backend::gpu::stream::GpuStream;
use crate::backend::gpu::vendor::status::{failure, text_at};
use crate::backend::{
    ElementType, GemmCall, GemmShape, Handle, Operand, RawAccess, RawStream, Scalars, own,
};
use crate::config::Precision;
use crate::error::Result;

// Entry points that are newer than `cublas-sys`, from the library that it links.
unsafe extern "C" {
    pub(crate) fn cublasGetStatusName(status: i32) -> *const c_char;
    fn cublasGetStatusString(status: i32) -> *const c_char;
    fn cublasGetProperty(which: i32, value: *mut i32) -> i32;
    fn cublasSetWorkspace_v2(handle: cublasHandle_t, workspace: *mut c_void, bytes: usize) -> i32;
    fn cublasSetMathMode(handle: cublasHandle_t, mode: i32) -> i32;
    fn cublasSetSmCountTarget(handle: cublasHandle_t, count: i32) -> i32;
    #[rustfmt::skip]
    fn cublasGemmStridedBatchedEx(
        handle: cublasHandle_t,
        transa: cublasOperation_t,
        transb: cublasOperation_t,
        m: i32,
        n: i32,
        k: i32,
        alpha: *const c_void,
        a: *const c_void,
        a_type: i32,
        lda: i32,
        a_stride: i64,
        b: *const c_void,
        b_type: i32,
        ldb: i32,
        b_stride: i64,
        beta: *const c_void,
        c: *mut c_void,
        c_type: i32,
        ldc: i32,
        c_stride: i64,
        batch: i32,
        compute: i32,
        algorithm: i32,
    ) -> i32;
}

const NOT_INITIALIZED: i32 = 1;
const ALLOC_FAILED: i32 = 3;
const DEFAULT_MATH: i32 = 0;
/// Keeps partial sums of 16-bit products in `f32`.
const DISALLOW_REDUCED_PRECISION_REDUCTION: i32 = 16;
const GEMM_DEFAULT: i32 = -1;

/// Up to this many multiplications, issuing a product takes about as long as computing it, and a kept
/// plan of cuBLASLt saves the search for a kernel. Larger ones are not worth a plan.
const SMALL_PRODUCT: usize = 1 << 30;

/// The major, minor and patch version of the cuBLAS that is linked.
pub(crate) fn version() -> [i32; 3] {
    components::properties(cublasGetProperty)
}

#[inline]
pub(crate) fn check(context: &PrimaryContext, function: &'static str, code: i32) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    // SAFETY: the texts are static C strings.
    let text = unsafe {
        format!("{}, {}", text_at(cublasGetStatusName(code)), text_at(cublasGetStatusString(code)))
    };
    // `cublasCreate` also says "not initialized" when it finds no memory.
    Err(context.explain(failure(
        function,
        code,
        text,
        [ALLOC_FAILED, NOT_INITIALIZED].contains(&code),
    )))
}

/// Calls a function of cuBLAS, and checks its status.
macro_rules! blas {
    ($context:expr, $($module:ident)::+($($argument:expr),* $(,)?)) => {{
        let code = $($module)::+($($argument),*) as i32;
        check($context, *[$(stringify!($module)),+].last().unwrap_or(&""), code)
    }};
}

/// The `cudaDataType` of the operands, and the `cublasComputeType_t`.
pub(crate) fn types(shape: &GemmShape) -> (i32, i32) {
    match (shape.element, shape.precision) {
        (ElementType::F32, Precision::Tf32) => (0, 77),
        (ElementType::F32, _) => (0, 68),
        (ElementType::F64, _) => (1, 70),
        (ElementType::F16, _) => (2, 68),
        (ElementType::Bf16, _) => (14, 68),
    }
}

/// Gives `issue` pointers to alpha and beta, in the type that the sums have.
pub(crate) fn with_scalars<R>(call: &GemmCall, issue: impl FnOnce([*const c_void; 2]) -> R) -> R {
    fn pointers<T>(values: &[T; 2]) -> [*const c_void; 2] {
        values.each_ref().map(|value| ptr::from_ref(value).cast())
    }
    match call.scalars {
        Scalars::Device { alpha, beta } => issue([alpha as _, beta as _]),
        Scalars::Host { alpha, beta } if call.shape.element == ElementType::F64 => {
            issue(pointers(&[alpha, beta]))
        }
        Scalars::Host { alpha, beta } => issue(pointers(&[alpha as f32, beta as f32])),
    }
}

/// All of a handle's state that a call depends on.
#[derive(Clone, Copy, PartialEq)]
struct Binding {
    stream: u64,
    workspace: Option<RawAccess>,
    device_scalars: bool,
    math: i32,
}

pub(crate) struct Blas {
    context: Arc<PrimaryContext>,
    raw: Object<cublas_sys::Struct_cublasContext>,
    /// `None` if unknown, as after a lease.
    binding: Option<Binding>,
    plans: Plans,
    epilogues: Arc<Epilogues>,
}

impl Blas {
    pub(crate) fn create(
        context: &Arc<PrimaryContext>,
        epilogues: &Arc<Epilogues>,
    ) -> Result<Self> {
        let (_entered, mut raw) = (context.enter()?, ptr::null_mut());
        // SAFETY: `raw` is writable.
        unsafe { blas!(context, cublas_sys::cublasCreate_v2(&mut raw)) }?;
        let (context, epilogues) = (context.clone(), epilogues.clone());
        Ok(Self { context, raw: Object(raw), binding: None, plans: Plans::default(), epilogues })
    }

    fn bind(
        &mut self,
        stream: &GpuStream,
        workspace: Option<RawAccess>,
        device_scalars: bool,
        math: i32,
    ) -> Result<()> {
        let binding = Binding { stream: stream.serial, workspace, device_scalars, math };
        if self.binding.take() != Some(binding) {
            let (context, raw) = (&self.context, self.raw.0);
            let pointers = match device_scalars {
                true => cublasPointerMode_t::CUBLAS_POINTER_MODE_DEVICE,
                false => cublasPointerMode_t::CUBLAS_POINTER_MODE_HOST,
            };
            // SAFETY: the handle and the stream are alive. The workspace is used only by work that is
            // queued while it is leased. Setting the stream resets it, so it comes second.
            unsafe {
                blas!(context, cublas_sys::cublasSetStream_v2(raw, stream.raw.0.cast()))?;
                if let Some(RawAccess { address, bytes, .. }) = workspace {
                    blas!(context, cublasSetWorkspace_v2(raw, address as _, bytes))?;
                }
                blas!(context, cublas_sys::cublasSetPointerMode_v2(raw, pointers))?;
                blas!(
                    context,
                    cublas_sys::cublasSetAtomicsMode(
                        raw,
                        cublasAtomicsMode_t::CUBLAS_ATOMICS_NOT_ALLOWED
                    )
                )?;
                blas!(context, cublasSetMathMode(raw, math))?;
                blas!(context, cublasSetSmCountTarget(raw, 0))?;
            }
        }
        self.binding = Some(binding);
        Ok(())
    }

    /// The product without bias and activation. cuBLAS is column-major, so it computes cᵀ = bᵀ * aᵀ.
    unsafe fn product(
        &mut self,
        stream: &GpuStream,
        call: &GemmCall,
        workspace: RawAccess,
    ) -> Result<()> {
        let shape = &call.shape;
        let math = if shape.element.size() == 2 {
            DISALLOW_REDUCED_PRECISION_REDUCTION
        } else {
            DEFAULT_MATH
        };
        self.bind(stream, Some(workspace), matches!(call.scalars, Scalars::Device { .. }), math)?;
        let operation = |operand: Operand| match operand.transposed {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        };
        let (context, raw, (data, compute)) = (&self.context, self.raw.0, types(shape));
        let (transa, transb) = (operation(shape.a), operation(shape.b));
        let [m, n, k, batch] = [shape.m, shape.n, shape.k, shape.batch].map(|count| count as i32);
        let [lda, ldb, ldc] = [shape.a, shape.b, shape.c].map(|operand| operand.stride as i32);
        let [step_a, step_b, step_c] =
            [shape.a, shape.b, shape.c].map(|operand| operand.batch_stride as i64);
        let GemmCall { a, b, c, .. } = *call;
        // SAFETY: the caller vouches for the operands, and the scalars are of the type of the sums.
        with_scalars(call, |[alpha, beta]| unsafe {
            if (shape.element, shape.precision, batch) == (ElementType::F32, Precision::Full, 1) {
                blas!(
                    context,
                    cublas_sys::cublasSgemm_v2(
                        raw,
                        transb,
                        transa,
                        n,
                        m,
                        k,
                        alpha.cast(),
                        b as _,
                        ldb,
                        a as _,
                        lda,
                        beta.cast(),
                        c as _,
                        ldc,
                    )
                )
            } else {
                blas!(
                    context,
                    cublasGemmStridedBatchedEx(
                        raw,
                        transb,
                        transa,
                        n,
                        m,
                        k,
                        alpha,
                        b as _,
                        data,
                        ldb,
                        step_b,
                        a as _,
                        data,
                        lda,
                        step_a,
                        beta,
                        c as _,
                        data,
                        ldc,
                        step_c,
                        batch,
                        compute,
                        GEMM_DEFAULT,
                    )
                )
            }
        })
    }
}

impl Handle for Blas {
    fn lend(
        &mut self,
        stream: &dyn RawStream,
        workspace: Option<RawAccess>,
    ) -> Result<*mut c_void> {
        let _entered = self.context.enter()?;
        self.bind(own(stream), workspace, false, DEFAULT_MATH)?;
        self.binding = None;
        Ok(self.raw.0.cast())
    }

    unsafe fn gemm(
        &mut self,
        stream: &dyn RawStream,
        call: &GemmCall,
        workspace: RawAccess,
    ) -> Result<()> {
        let (_entered, stream) = (self.context.enter()?, own::<GpuStream>(stream));
        let has_epilogue = call.shape.bias.is_some() || call.shape.activation.is_some();
        let GemmShape { m, n, k, batch, .. } = call.shape;
        let is_small = (m * n * batch).saturating_mul(k) <= SMALL_PRODUCT;
        // SAFETY: the caller vouches for the operands.
        unsafe {
            // A cuBLAS handle serves as a cuBLASLt handle too.
            if (has_epilogue || is_small)
                && self.plans.run(&self.context, self.raw.0.cast(), stream, call, workspace)?
            {
                return Ok(());
            }
            // Found first, so that a failure leaves c as it was.
            let epilogue =
                has_epilogue.then(|| self.epilogues.get(call.shape.element)).transpose()?;
            self.product(stream, call, workspace)?;
            epilogue.map_or(Ok(()), |epilogue| epilogue.run(stream, call))
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: the handle is ours, and not leased.
        self.context.destroy_outside_captures(move |context| unsafe {
            blas!(context, cublas_sys::cublasDestroy_v2(raw.get()))
        });
    }
}
