//! CubeCL lists a tensor map's dimensions from the outermost, with strides in elements. The library, like
//! CUDA, starts at the innermost and counts bytes.

use cubecl_core::ir::dialect::tma::{TmaLoadIm2colOp, TmaLoadOp};
use cubecl_core::ir::prelude::Operation;
use cubecl_core::ir::{ElemType, FloatKind};
use cubecl_server::kernel::{BufferIOAttr, CubeKernel, KernelDefinition};
use cubecl_server::server::{KernelArguments, KernelResource, ServerError, TensorMapMeta};
use cubecl_server::tma::{
    OobFill, TensorMapFormat, TensorMapInterleave, TensorMapPrefetch, TensorMapSwizzle,
};
use gpu_device_manager::kernel::{TensorMap, TensorMapElement};

use crate::failure::generic;

/// What a kernel does with its tensor maps, which go by their indices among the resources.
///
/// CubeCL counts every map as written. A launch that fails would so mark its inputs, and the autotuner
/// tries products that fail on a model's own tensors.
#[derive(Default)]
pub(crate) struct MapUses {
    /// Those that it takes only for their shapes, which need not fit their buffers.
    pub(crate) unused: Vec<usize>,
    /// Those that nothing but loads use.
    only_loaded: Vec<usize>,
}

impl MapUses {
    pub(crate) fn of(
        kernel: &dyn CubeKernel,
        definition: &KernelDefinition,
        arguments: &KernelArguments,
    ) -> Self {
        let mut found = Self::default();
        if kernel.source().is_some() {
            return found;
        }
        let context = definition.body.ctx();
        let is_load = |operation| {
            Operation::is_op::<TmaLoadOp>(operation, context)
                || Operation::is_op::<TmaLoadIm2colOp>(operation, context)
        };
        for (index, resource) in arguments.resources.iter().enumerate() {
            let KernelResource::TensorMap(_) = resource else { continue };
            let uses = definition.body.kernel_arg(index).uses(context);
            if uses.is_empty() {
                found.unused.push(index);
            }
            if uses.iter().all(|each| is_load(each.user_op())) {
                found.only_loaded.push(index);
            }
        }
        found
    }

    pub(crate) fn narrow(&self, io: &mut [BufferIOAttr]) {
        for &index in &self.only_loaded {
            if let Some(io) = io.get_mut(index) {
                *io = BufferIOAttr::ReadOnly;
            }
        }
    }
}

fn unsupported(what: impl std::fmt::Debug) -> ServerError {
    generic(format!("this runtime has no tensor maps with {what:?}"))
}

fn reversed<T: Copy>(list: &[T]) -> Vec<T> {
    list.iter().rev().copied().collect()
}

/// The launch refuses a count that has saturated.
fn counts(list: &[usize]) -> Vec<u32> {
    list.iter().rev().map(|&count| count.try_into().unwrap_or(u32::MAX)).collect()
}

/// With its size.
fn element(element: ElemType) -> Result<(TensorMapElement, usize), ServerError> {
    if matches!(
        element,
        ElemType::Index | ElemType::Complex(_) | ElemType::Float(FloatKind::E2M1x2)
    ) {
        return Err(unsupported(element));
    }
    let size = element.size();
    let element = match (element, size) {
        (ElemType::Float(FloatKind::F16), _) => TensorMapElement::F16,
        (ElemType::Float(FloatKind::BF16), _) => TensorMapElement::Bf16,
        (ElemType::Float(FloatKind::TF32), _) => TensorMapElement::Tf32,
        (ElemType::Float(_), 4) => TensorMapElement::F32,
        (ElemType::Float(_), 8) => TensorMapElement::F64,
        (_, 1) => TensorMapElement::U8,
        (_, 2) => TensorMapElement::U16,
        (_, 4) => TensorMapElement::U32,
        (_, 8) => TensorMapElement::U64,
        _ => return Err(unsupported(element)),
    };
    Ok((element, size))
}

pub(crate) fn describe(meta: &TensorMapMeta) -> Result<TensorMap, ServerError> {
    if meta.interleave != TensorMapInterleave::None {
        return Err(unsupported(meta.interleave));
    }
    let (element, size) = element(meta.elem_ty)?;
    let dimensions = reversed(meta.metadata.shape());
    let strides = meta.metadata.strides().iter().rev().skip(1);
    let strides: Vec<_> = strides.map(|stride| stride.saturating_mul(size)).collect();
    let map = match &meta.format {
        TensorMapFormat::Tiled(tiled) => {
            TensorMap::tiled(element, &dimensions, &strides, &counts(&tiled.tile_size))
        }
        TensorMapFormat::Im2col(image) => TensorMap::im2col(
            element,
            &dimensions,
            &strides,
            [&reversed(&image.pixel_box_lower_corner), &reversed(&image.pixel_box_upper_corner)],
            image.channels_per_pixel,
            image.pixels_per_column,
        ),
        wide @ TensorMapFormat::Im2colWide(_) => return Err(unsupported(wide)),
    };
    let swizzle = match meta.swizzle {
        TensorMapSwizzle::None => 0,
        TensorMapSwizzle::B32 => 32,
        TensorMapSwizzle::B64 => 64,
        TensorMapSwizzle::B128 => 128,
        other => return Err(unsupported(other)),
    };
    let promotion = match meta.prefetch {
        TensorMapPrefetch::None => 0,
        TensorMapPrefetch::B64 => 64,
        TensorMapPrefetch::B128 => 128,
        TensorMapPrefetch::B256 => 256,
    };
    let map =
        map.element_strides(&counts(&meta.elem_stride)).swizzle(swizzle).l2_promotion(promotion);
    Ok(if meta.oob_fill == OobFill::NaN { map.fill_with_nan() } else { map })
}
