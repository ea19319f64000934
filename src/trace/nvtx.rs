//! Ranges for NVIDIA's profilers. Without the cargo feature `nvtx` there are none.

/// A range on this thread, until it is dropped.
pub(super) struct NvtxRange(());

impl NvtxRange {
    #[cfg_attr(not(feature = "nvtx"), allow(unused_variables))]
    pub(super) fn begin(name: &str) -> Self {
        #[cfg(feature = "nvtx")]
        nvtx::range_push!("{}", name.replace('\0', "\\0"));
        Self(())
    }
}

impl Drop for NvtxRange {
    fn drop(&mut self) {
        #[cfg(feature = "nvtx")]
        nvtx::range_pop!();
    }
}
