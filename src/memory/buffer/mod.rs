//! Blocks of memory, the buffers that own them, and the slices and matrices that view them.

pub(crate) mod block;
pub(crate) mod matrix;
pub(crate) mod owned;
pub(crate) mod slice;
