//! Bias and activation as a pass of their own, for the products that cuBLASLt cannot fuse them into.
//!
//! A 16-bit result must be rounded only once. So its sums go to the workspace as `f32`, a tile at a
//! time, and the second pass also applies alpha and beta.

use super::cublas::Cublas;
use crate::backend::gpu::kernels::{OwnKernels, Program};
use crate::backend::gpu::stream::GpuStream;
use crate::backend::{
    Address, Arguments, Bias, ElementType, Function, GemmCall, GemmShape, Grid, Operand, RawAccess,
    RawStream, Scalars,
};
use crate::error::Result;

/// A tile's sides are multiples of this, which keeps its operands as aligned as the whole ones.
const TILE_STEP: usize = 256;

fn program(element: ElementType) -> Program<'static> {
    let (name, options) = match element {
        ElementType::F16 => ("the bias and activation of f16", &["-DF16"]),
        ElementType::Bf16 => ("the bias and activation of bf16", &["-DBF16"]),
        ElementType::F32 => ("the bias and activation of f32", &["-DF32"]),
        _ => ("the bias and activation of f64", &["-DF64"]),
    };
    Program {
        name: name.into(),
        source: include_str!("epilogue.cu"),
        options,
        functions: &["epilogue"],
        consequence: "products fail whose bias or activation cuBLASLt cannot fuse",
    }
}

/// Queues the product, and then its bias and activation.
///
/// # Safety
/// As for [`Handle::gemm`](crate::backend::Handle::gemm), with the context current.
pub(super) unsafe fn run(
    cublas: &mut Cublas,
    kernels: &OwnKernels,
    stream: &GpuStream,
    call: &GemmCall,
    workspace: RawAccess,
) -> Result<()> {
    let element = call.shape.element;
    let program = program(element);
    // Loaded first, so that a failure leaves c as it was.
    let loaded = kernels.get(&program)?;
    loaded
        .first_use
        .call_once(|| log::warn!("cuBLASLt cannot fuse {}: they take a second pass", program.name));
    let kernel = &*loaded.functions[0];
    // SAFETY: the caller vouches for the operands. Each tile lies within them, and its sums fit the
    // half of the workspace that cuBLAS is not given.
    unsafe {
        if element.size() > 2 {
            cublas.product(stream, call, element, workspace)?;
            return finish(stream, kernel, call, 0);
        }
        let half = workspace.bytes / 2;
        let (sums, rest) = (workspace.address, RawAccess::write(workspace.address + half, half));
        tiles(call, half / size_of::<f32>()).try_for_each(|tile| {
            let GemmShape { m, n, .. } = tile.shape;
            let c = Operand { transposed: false, stride: n, batch_stride: m * n };
            let scalars = Scalars::Host { alpha: 1.0, beta: 0.0 };
            let plain = GemmCall { shape: GemmShape { c, ..tile.shape }, scalars, c: sums, ..tile };
            cublas.product(stream, &plain, ElementType::F32, rest)?;
            finish(stream, kernel, &tile, sums)
        })
    }
}

/// Cuts a product into ones whose results have at most `capacity` elements.
fn tiles(call: &GemmCall, capacity: usize) -> impl Iterator<Item = GemmCall> {
    let GemmShape { element, m, n, batch, a, b, c, bias, .. } = call.shape;
    let fit =
        |len: usize, most: usize| if len <= most { len } else { most / TILE_STEP * TILE_STEP };
    let columns = fit(n, (capacity / m).max(capacity.isqrt()));
    let rows = fit(m, capacity / columns);
    let matrices = batch.min(capacity / (rows * columns));
    let corners = (0..batch).step_by(matrices).flat_map(move |matrix| {
        (0..m)
            .step_by(rows)
            .flat_map(move |row| (0..n).step_by(columns).map(move |column| (matrix, row, column)))
    });
    corners.map(move |(matrix, row, column)| {
        let at = |first: Address, operand: Operand, row: usize, column: usize| {
            let (down, across) = operand.steps();
            first + (matrix * operand.batch_stride + row * down + column * across) * element.size()
        };
        let (m, n, batch) =
            (rows.min(m - row), columns.min(n - column), matrices.min(batch - matrix));
        GemmCall {
            shape: GemmShape { m, n, batch, ..call.shape },
            scalars: call.scalars,
            a: at(call.a, a, row, 0),
            b: at(call.b, b, 0, column),
            c: at(call.c, c, row, column),
            bias: call.bias
                + if bias == Some(Bias::PerRow) { row } else { column } * element.size(),
        }
    })
}

/// Launches the second pass. If `sums` is null, c holds the scaled product already.
unsafe fn finish(
    stream: &GpuStream,
    kernel: &dyn Function,
    call: &GemmCall,
    sums: Address,
) -> Result<()> {
    let shape @ GemmShape { m, n, batch, c, .. } = call.shape;
    let ([alpha_at, beta_at], scalars) = match call.scalars {
        Scalars::Host { alpha, beta } => ([0; 2], [alpha as f32, beta as f32]),
        Scalars::Device { alpha, beta } => ([alpha, beta], [0.0; 2]),
    };
    let mut arguments = Arguments::default();
    for value in [call.c, call.bias, sums, alpha_at, beta_at, m, n, batch, c.stride, c.batch_stride]
    {
        arguments.push_value(&value.to_ne_bytes());
    }
    scalars.iter().for_each(|value| arguments.push_value(&value.to_ne_bytes()));
    shape.epilogue_codes().iter().for_each(|value| arguments.push_value(&value.to_ne_bytes()));
    // SAFETY: these are the kernel's arguments, and the caller vouches for the memory.
    unsafe { stream.launch(kernel, &Grid::linear((batch * m * n).min(1 << 22)), &arguments) }
}

#[cfg(test)]
mod tests {
    use super::ElementType::*;

    #[test]
    fn the_kernel_compiles_for_every_type() {
        for program in [F16, Bf16, F32, F64].map(super::program) {
            [(7, 5), (9, 0)].into_iter().for_each(|gpu| program.assert_compiles(gpu));
        }
    }
}
