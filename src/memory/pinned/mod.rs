//! Pinned host memory.

pub(crate) mod arena;
pub(crate) mod buffer;
pub(crate) mod pinner;
