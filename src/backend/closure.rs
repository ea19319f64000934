//! Closures that stand in for kernels where the host runs them, and what such a closure sees.

use std::cell::RefCell;
use std::{fmt, ptr, slice};

use bytemuck::Pod;

use super::ALIGNMENT;
use super::launch::{Arguments, Grid, RawAccess};
use crate::error::{Error, Result};
use crate::process::HeapBytes;
use crate::process::entry::named;

pub(crate) type Closure = Box<dyn Fn(&HostCall<'_>) -> Result<()> + Send + Sync>;

/// One launch, as the closure that stands in for a kernel sees it. The closure runs once for the
/// whole grid. Arguments are numbered from 0 in the order in which the launch named them.
pub struct HostCall<'a> {
    grid: Grid,
    args: &'a Arguments,
    lent: RefCell<Vec<usize>>,
    /// For each alias, its position and a copy of its buffer, which may be lent out as written too.
    aliases: Vec<(usize, HeapBytes, usize)>,
}

impl<'a> HostCall<'a> {
    /// # Safety
    /// While this lives, the buffers among `args` are valid, and written ones overlap nothing in use.
    pub(super) unsafe fn new(grid: Grid, args: &'a Arguments) -> Result<Self> {
        let copy = |(position, index)| {
            let RawAccess { address, bytes, .. } =
                *args.buffer(index).expect("an alias was checked");
            let copy = HeapBytes::new(bytes, ALIGNMENT)?;
            // SAFETY: the caller vouches for the buffer, and the copy is fresh and as long.
            unsafe {
                ptr::copy_nonoverlapping(address as *const u8, copy.address() as *mut u8, bytes)
            };
            Ok((position, copy, bytes))
        };
        let aliases = args.aliases().map(copy).collect::<Result<_>>()?;
        Ok(Self { grid, args, lent: RefCell::default(), aliases })
    }

    /// The launch's blocks and threads.
    pub fn grid(&self) -> Grid {
        self.grid
    }

    /// An argument that was named as read. One that was named with
    /// [`same_as`](crate::kernel::Launch::same_as) has the values from before the launch.
    #[track_caller]
    pub fn read<T: Pod>(&self, index: usize) -> Result<&[T]> {
        named("read", || {
            let (first, len) = self.buffer::<T>(index, false)?;
            // SAFETY: the range is valid and aligned, and nothing writes it during the launch.
            Ok(unsafe { slice::from_raw_parts(first, len) })
        })
    }

    /// An argument that was named as written. Each can be taken once.
    #[track_caller]
    #[allow(clippy::mut_from_ref)]
    pub fn write<T: Pod>(&self, index: usize) -> Result<&mut [T]> {
        named("write", || {
            let (first, len) = self.buffer::<T>(index, true)?;
            if self.lent.borrow().contains(&index) {
                return Err(Error::invalid(format!("argument {index} was taken already")));
            }
            self.lent.borrow_mut().push(index);
            // SAFETY: the range is valid and aligned, and this is the only reference to it.
            Ok(unsafe { slice::from_raw_parts_mut(first, len) })
        })
    }

    /// An argument that was named as a value.
    #[track_caller]
    pub fn value<T: Pod>(&self, index: usize) -> Result<T> {
        named("value", || {
            let bytes = self.args.value(index);
            bytes.and_then(|bytes| bytemuck::try_pod_read_unaligned(bytes).ok()).ok_or_else(|| {
                Error::invalid(format!(
                    "argument {index} is not a value of {} bytes",
                    size_of::<T>()
                ))
            })
        })
    }

    fn buffer<T>(&self, index: usize, write: bool) -> Result<(*mut T, usize)> {
        let alias = self.aliases.iter().find(|alias| alias.0 == index);
        let alias = alias.map(|(_, copy, bytes)| RawAccess::read(copy.address(), *bytes));
        let found =
            self.args.buffer(index).copied().or(alias).filter(|access| access.write == write);
        let Some(RawAccess { address, bytes, .. }) = found else {
            let role = if write { "written" } else { "read" };
            return Err(Error::invalid(format!("argument {index} was not named as {role}")));
        };
        if address % align_of::<T>() != 0 || bytes.checked_rem(size_of::<T>()) != Some(0) {
            let name = std::any::type_name::<T>();
            return Err(Error::invalid(format!(
                "argument {index} does not hold whole, aligned {name}"
            )));
        }
        Ok((address as *mut T, bytes / size_of::<T>()))
    }
}

impl fmt::Debug for HostCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostCall").field("grid", &self.grid).finish_non_exhaustive()
    }
}
