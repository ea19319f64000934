//! The text of each CUDA file in this folder, which the compiler is given in place of a search path.

macro_rules! files {
    ($($folder:literal: $($name:literal),*;)*) => {
        &[$($(($name, include_str!(concat!($folder, "/", $name))),)*)*]
    };
}

/// Each file under its bare name, by which its neighbours include it.
pub(super) const FILES: &[(&str, &str)] = files! {
    ".": "activation.cuh", "conversion.cu", "copy.cu", "elements.cuh", "epilogue.cu", "group.cu",
        "passes.cu";
    "split": "arithmetic.cuh", "attempt.cuh", "barrier.cuh", "common.cuh", "drain.cuh", "fused.cu",
        "halves.cuh", "pack.cuh", "packed.cu", "persistent.cu", "piece_info.cuh", "result.cuh",
        "schedule.cuh", "slices.cuh", "span.cuh", "stage.cuh", "survey.cuh", "sweep.cuh",
        "trust.cuh", "wgmma.cuh";
};
