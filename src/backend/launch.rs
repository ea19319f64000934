//! A kernel launch, as it crosses the seam.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire};

use smallvec::SmallVec;

use super::{ALIGNMENT, Address, TENSOR_MAP_BYTES, TensorMap};
use crate::error::Result;

/// The blocks and threads of a launch. A grid without blocks launches nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grid {
    /// The blocks along each axis.
    pub blocks: [u32; 3],
    /// The threads along each axis of a block.
    pub threads: [u32; 3],
    /// The bytes of dynamic shared memory of a block.
    pub shared_memory: u32,
}

impl Grid {
    /// A grid without dynamic shared memory.
    pub fn new(blocks: [u32; 3], threads: [u32; 3]) -> Self {
        Self { blocks, threads, shared_memory: 0 }
    }

    /// Enough blocks of 256 threads along x for a thread an element.
    pub fn linear(elements: usize) -> Self {
        // Too many saturate at a count that every device refuses.
        Self::new([u32::try_from(elements.div_ceil(256)).unwrap_or(u32::MAX), 1, 1], [256, 1, 1])
    }

    /// The same grid with `bytes` of dynamic shared memory a block.
    #[must_use]
    pub fn with_shared_memory(self, bytes: u32) -> Self {
        Self { shared_memory: bytes, ..self }
    }
}

/// How a launch differs from an ordinary one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Attributes {
    /// It may start while earlier kernels run, and waits for them itself.
    pub(crate) is_dependent: bool,
    pub(crate) is_cooperative: bool,
    /// The blocks along each axis of a cluster.
    pub(crate) cluster: Option<[u32; 3]>,
}

impl Attributes {
    /// An ordinary launch.
    pub(crate) const NONE: Self =
        Self { is_dependent: false, is_cooperative: false, cluster: None };
}

/// Bytes that a piece of work reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawAccess {
    pub(crate) address: Address,
    pub(crate) bytes: usize,
    pub(crate) write: bool,
}

impl RawAccess {
    /// No bytes, at an address that an empty slice may have.
    pub(crate) const NOTHING: Self = Self { address: ALIGNMENT, bytes: 0, write: false };

    pub(crate) fn read(address: Address, bytes: usize) -> Self {
        Self { address, bytes, write: false }
    }

    pub(crate) fn write(address: Address, bytes: usize) -> Self {
        Self { address, bytes, write: true }
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address)
            < (self.address + self.bytes).min(other.address + other.bytes)
    }
}

/// A kernel's arguments, in order.
#[derive(Clone, Default)]
pub(crate) struct Arguments {
    list: SmallVec<[Argument; 8]>,
    values: SmallVec<[u8; 64]>,
    extras: Option<Box<Extras>>,
}

/// What few launches have. The others neither make nor drop it.
#[derive(Clone, Default)]
struct Extras {
    /// The index of each argument that is a whole growable buffer, and that buffer's bytes.
    growable: Vec<(usize, Arc<AtomicUsize>)>,
    /// The index of each value that is a tensor map, and what the kernel touches through it.
    mapped: Vec<(usize, RawAccess)>,
    /// In checking mode, what the kernel touches beside its arguments.
    indirect: Vec<RawAccess>,
}

#[derive(Clone)]
enum Argument {
    Buffer(RawAccess),
    Value(Range<usize>),
    /// Another pointer to the buffer that is the argument of this index.
    Alias(usize),
}

impl Arguments {
    #[inline(always)]
    pub(crate) fn push_buffer(&mut self, access: RawAccess) {
        self.list.push(Argument::Buffer(access));
    }

    /// Replaces the argument of this index.
    pub(crate) fn set_buffer(&mut self, index: usize, access: RawAccess) {
        self.list[index] = Argument::Buffer(access);
    }

    /// The next argument is a buffer that may grow to more `bytes` before a replay.
    #[cold]
    pub(crate) fn expect_growth(&mut self, bytes: &Arc<AtomicUsize>) {
        self.extras.get_or_insert_default().growable.push((self.list.len(), bytes.clone()));
    }

    pub(crate) fn has_growable(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| !extras.growable.is_empty())
    }

    /// The arguments, with such buffers as long as they are now.
    pub(crate) fn grown(&self) -> Self {
        let mut grown = self.clone();
        for (index, bytes) in self.extras.iter().flat_map(|extras| &extras.growable) {
            if let Argument::Buffer(access) = &mut grown.list[*index] {
                access.bytes = bytes.load(Acquire);
            }
        }
        grown
    }

    #[inline]
    pub(crate) fn push_value(&mut self, bytes: &[u8]) {
        self.list.push(Argument::Value(self.values.len()..self.values.len() + bytes.len()));
        self.values.extend_from_slice(bytes);
    }

    /// The next argument is a tensor map of `access`, for [`set_value`](Self::set_value) to fill in.
    pub(crate) fn push_tensor_map(&mut self, access: RawAccess) {
        self.extras.get_or_insert_default().mapped.push((self.list.len(), access));
        self.push_value(&[0; TENSOR_MAP_BYTES]);
    }

    /// Replaces the bytes of the value of this index with as many others.
    pub(crate) fn set_value(&mut self, index: usize, bytes: &[u8]) {
        if let Argument::Value(range) = &self.list[index] {
            self.values[range.clone()].copy_from_slice(bytes);
        }
    }

    #[cold]
    pub(crate) fn add_indirect(&mut self, accesses: Vec<RawAccess>) {
        self.extras.get_or_insert_default().indirect.extend(accesses);
    }

    pub(super) fn indirect(&self) -> impl Iterator<Item = RawAccess> {
        self.extras.iter().flat_map(|extras| &extras.indirect).copied()
    }

    /// Check it with [`buffer`](Self::buffer) once all arguments are there.
    pub(crate) fn push_alias(&mut self, index: usize) {
        self.list.push(Argument::Alias(index));
    }

    /// The position of each alias, and the index that it names.
    pub(crate) fn aliases(&self) -> impl Iterator<Item = (usize, usize)> {
        self.list.iter().enumerate().filter_map(|(position, argument)| match argument {
            Argument::Alias(index) => Some((position, *index)),
            _ => None,
        })
    }

    /// What the argument of this index touches, if it is a buffer.
    pub(crate) fn buffer(&self, index: usize) -> Option<&RawAccess> {
        match self.list.get(index)? {
            Argument::Buffer(access) => Some(access),
            _ => None,
        }
    }

    /// What the argument of this index touches, if it is a buffer, an alias or a tensor map.
    pub(super) fn memory(&self, index: usize) -> Option<RawAccess> {
        match *self.list.get(index)? {
            Argument::Buffer(access) => Some(access),
            Argument::Alias(of) => Some(RawAccess { write: false, ..*self.buffer(of)? }),
            Argument::Value(_) => {
                Some(self.extras.as_ref()?.mapped.iter().find(|mapped| mapped.0 == index)?.1)
            }
        }
    }

    /// The bytes of the argument of this index, if it is a value.
    pub(crate) fn value(&self, index: usize) -> Option<&[u8]> {
        match self.list.get(index)? {
            Argument::Value(range) => Some(&self.values[range.clone()]),
            _ => None,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.list.len()
    }

    /// The bytes that each argument takes among the kernel's parameters.
    #[inline]
    pub(crate) fn sizes(&self) -> impl Iterator<Item = usize> {
        self.list.iter().map(|argument| match argument {
            Argument::Value(range) => range.end - range.start,
            _ => size_of::<Address>(),
        })
    }

    /// Each argument as the kernel receives it: a buffer's address, or a value's bytes.
    #[inline]
    #[cfg(feature = "_gpu")]
    pub(crate) fn bytes(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.list.iter().map(|argument| match argument {
            Argument::Buffer(access) => bytemuck::bytes_of(&access.address),
            Argument::Value(range) => &self.values[range.clone()],
            Argument::Alias(index) => {
                bytemuck::bytes_of(&self.buffer(*index).expect("an alias was checked").address)
            }
        })
    }

    /// What the arguments touch.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = RawAccess> {
        (0..self.len()).filter_map(|index| self.memory(index))
    }
}

/// A kernel.
pub(crate) trait Function: Any + Send + Sync {
    fn limits(&self) -> FunctionLimits;
    fn raw(&self) -> *mut c_void;
    /// The bytes of each parameter, where the backend can tell.
    fn parameter_sizes(&self) -> Result<Option<Vec<usize>>>;
    /// The blocks that one multiprocessor can run at once. The block is within the limits.
    fn occupancy(&self, threads: u32, shared_memory: u32) -> Result<u32>;
    /// Fails with `Unsupported` if the device lacks one of the attributes.
    fn check_support(&self, attributes: Attributes) -> Result<()>;
    /// The argument that stands for `map` at `address`, where it has no problem.
    fn encode(&self, map: &TensorMap, address: Address) -> Result<[u8; TENSOR_MAP_BYTES]>;
}

/// A kernel's own limits, which may be below the device's.
#[derive(Clone, Copy)]
pub(crate) struct FunctionLimits {
    pub(crate) max_threads: u32,
    pub(crate) max_shared_memory: u32,
}
