//! Ordinary memory that is reached by address, as a device's is.
#![allow(unsafe_code)]

use bytesize::ByteSize;

use crate::error::{Error, Result};

/// Zeroed bytes, or an error if the heap has no room for them.
pub(crate) fn zeroed_bytes(bytes: usize) -> Result<Box<[u8]>> {
    zeroed(bytes, bytes)
}

/// The error names the `asked` bytes, without padding.
fn zeroed(padded: usize, asked: usize) -> Result<Box<[u8]>> {
    bytemuck::try_zeroed_slice_box(padded).map_err(|()| {
        Error::exhausted(format!("the heap has no room for {}", ByteSize(asked as u64)))
    })
}

/// Zeroed, aligned bytes. The system maps their pages when they are first touched.
pub(crate) struct HeapBytes {
    base: usize,
    padded: usize,
    align: usize,
}

impl HeapBytes {
    pub(crate) fn new(bytes: usize, align: usize) -> Result<Self> {
        // Asking the allocator for the alignment would make it write every page.
        let padded = bytes.saturating_add(align);
        let storage = zeroed(padded, bytes)?;
        Ok(Self { base: Box::into_raw(storage).cast::<u8>() as usize, padded, align })
    }

    pub(crate) fn address(&self) -> usize {
        self.base.next_multiple_of(self.align)
    }
}

impl Drop for HeapBytes {
    fn drop(&mut self) {
        let storage = std::ptr::slice_from_raw_parts_mut(self.base as *mut u8, self.padded);
        // SAFETY: these are the parts of the box that `new` took apart.
        drop(unsafe { Box::from_raw(storage) });
    }
}
