//! The programs that the files in `kernels/split/` make. Each is compiled when a product first needs it.

use super::arguments::{Operand, Output};
use super::variant::{Instructions, LINE_BYTES, PERSISTENT_WIDTHS, TILE, Variant};
use super::{fused, packed};
use crate::backend::gpu::kernels::Program;
use crate::error::Result;

const MIRRORED: &[(&str, usize)] = &[
    ("sizeof(Operand)", size_of::<Operand>()),
    ("sizeof(Result)", size_of::<Output>()),
    ("TILE", TILE),
    ("LINE_BYTES", LINE_BYTES),
];

/// Calls `use_it` with each program, and the compute capability that runs it.
pub(in crate::backend::gpu) fn each_program(
    mut use_it: impl FnMut((u32, u32), &Program<'_>) -> Result<()>,
) -> Result<()> {
    Variant::all().try_for_each(|variant| {
        let is_hopper = variant.instructions_and_width().0 == Instructions::Hopper;
        variant.with_program(|program| use_it((if is_hopper { 9 } else { 8 }, 0), program))
    })
}

impl Variant {
    fn all() -> impl Iterator<Item = Self> {
        let fused = |instructions: Instructions| {
            instructions.widths().iter().map(move |&width| Self::Fused { instructions, width })
        };
        let both = [Instructions::Hopper, Instructions::Ampere];
        let persistent = PERSISTENT_WIDTHS.map(|width| Self::Persistent { width });
        both.into_iter().flat_map(fused).chain(persistent).chain([Self::Packed, Self::Redo])
    }

    pub(super) fn with_program<R>(self, use_it: impl FnOnce(&Program<'_>) -> R) -> R {
        let (instructions, width) = self.instructions_and_width();
        let is_hopper = instructions == Instructions::Hopper;
        let defines = [
            ("HOPPER", usize::from(is_hopper)),
            ("REDO", usize::from(self == Self::Redo)),
            ("WIDTH", width),
            ("STAGES", self.stages()),
            ("SHARED_BYTES", self.shared_bytes()),
        ];
        let defines = defines.map(|(name, value)| format!("-D{name}={value}"));
        let mut options = vec!["-std=c++17", "-default-device"];
        options.extend(is_hopper.then_some("-arch=sm_90a"));
        options.extend(defines.iter().map(String::as_str));
        let (file, functions, mirrored): (_, &[&str], &[_]) = match self {
            Self::Packed => ("packed.cu", &["pack", "packed"], &[packed::MIRRORED]),
            Self::Persistent { .. } => (
                "persistent.cu",
                &["persistent"],
                &[fused::MIRRORED, fused::MIRRORED_IF_PERSISTENT],
            ),
            Self::Fused { .. } | Self::Redo => {
                ("fused.cu", &["fused", "total"], &[fused::MIRRORED])
            }
        };
        use_it(&Program {
            name: format!("split products, {self:?}").into(),
            file,
            options: &options,
            functions,
            mirrored: &[MIRRORED, &mirrored.concat()].concat(),
            consequence: "split products are computed in full",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn every_program_compiles_and_fits_its_gpu() {
        for variant in Variant::all() {
            let is_hopper = variant.instructions_and_width().0 == Instructions::Hopper;
            assert!(variant.shared_bytes() <= if is_hopper { 227 << 10 } else { 163 << 10 });
            variant.with_program(|program| program.assert_compiles((8, 0)));
        }
    }
}
