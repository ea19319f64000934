//! The two ways to copy: a call of the driver for each matrix, or one kernel for a whole batch.

use std::borrow::Cow;
use std::ptr;
use std::sync::Arc;

use cust::sys::{self, CUstream};

use super::kernels::{Loaded, OwnKernels, Program};
use super::vendor::status::{Status, cu};
use crate::backend::{Arguments, Copy3d, Grid, Route};

/// Up to this many matrices are not worth compiling the kernel.
const FEW_MATRICES: usize = 4;
/// From this size a matrix takes longer to cross the link than its call takes, and the copy engines
/// leave the multiprocessors free.
const LONG_ON_LINK: usize = 256 << 10;

const PROGRAM: Program<'_> = Program {
    name: Cow::Borrowed("batched copies"),
    source: include_str!("copy.cu"),
    options: &[],
    functions: &["copy"],
    consequence: "batched copies take a call of the driver for each matrix",
};

/// The kernel, if it is the better way and can be had.
#[inline]
pub(super) fn kernel_for(copy: &Copy3d, kernels: &OwnKernels) -> Option<Arc<Loaded>> {
    let is_long = || copy.route != Route::OnDevices && copy.width * copy.rows >= LONG_ON_LINK;
    if copy.batch <= FEW_MATRICES || is_long() {
        return None;
    }
    kernels.get(&PROGRAM).ok()
}

/// The grid and the arguments of that kernel.
pub(super) fn launch_of(
    &Copy3d { dst, src, width, rows, batch, .. }: &Copy3d,
) -> (Grid, Arguments) {
    let sides = [dst, src].map(|side| [side.address, side.row_pitch, side.batch_pitch]);
    let word = 1
        << sides.as_flattened().iter().fold(width | 16, |bits, next| bits | next).trailing_zeros();
    let mut arguments = Arguments::default();
    sides.iter().for_each(|side| arguments.push_value(bytemuck::bytes_of(side)));
    for value in [word, width / word, rows, batch] {
        arguments.push_value(&usize::to_ne_bytes(value));
    }
    (Grid::linear((width / word * rows * batch).min(1 << 22)), arguments)
}

/// Queues one matrix of `copy`.
///
/// # Safety
/// As for [`RawStream::copy`](crate::backend::RawStream::copy), with the context current.
#[inline]
pub(super) unsafe fn by_driver(copy: &Copy3d, matrix: usize, stream: CUstream) -> Status {
    let (dst, src, Copy3d { width, rows, .. }) =
        (copy.dst.at(matrix, 0), copy.src.at(matrix, 0), *copy);
    if rows == 1 {
        // SAFETY: the caller vouches for both ranges. Told no route, the driver looks them up.
        return unsafe {
            match copy.route {
                Route::Up => cu!(cuMemcpyHtoDAsync_v2(dst as u64, src as _, width, stream)),
                Route::Down => cu!(cuMemcpyDtoHAsync_v2(dst as _, src as u64, width, stream)),
                _ => cu!(cuMemcpyAsync(dst as u64, src as u64, width, stream)),
            }
        };
    }
    // In three dimensions, as the call for two may refuse a pitch that the driver did not choose.
    let description = sys::CUDA_MEMCPY3D {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: ptr::null(),
        srcDevice: src as u64,
        srcArray: ptr::null_mut(),
        reserved0: ptr::null_mut(),
        srcPitch: copy.src.row_pitch,
        srcHeight: rows,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: ptr::null_mut(),
        dstDevice: dst as u64,
        dstArray: ptr::null_mut(),
        reserved1: ptr::null_mut(),
        dstPitch: copy.dst.row_pitch,
        dstHeight: rows,
        WidthInBytes: width,
        Height: rows,
        Depth: 1,
    };
    // SAFETY: as above.
    unsafe { cu!(cuMemcpy3DAsync_v2(&raw const description, stream)) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernel_compiles_for_the_oldest_gpu_that_cuda_13_knows() {
        super::PROGRAM.assert_compiles((7, 5));
    }
}
