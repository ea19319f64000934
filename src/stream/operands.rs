//! What a user's own operation names: its arguments in order, and the accesses among them.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use smallvec::SmallVec;

use crate::backend::{Arguments, RawAccess};
use crate::memory::{Extent, Region};
use crate::order::{Access, Mode, OldValues};

#[derive(Default)]
pub(crate) struct Operands<'a> {
    pub(crate) arguments: Arguments,
    /// They last only for `'a`. If the type said so, the list's destructor would count as a use of
    /// them, and a view that is made within a launch's own expression would not live long enough.
    accesses: SmallVec<[Access<'static>; 6]>,
    borrow: PhantomData<Access<'a>>,
}

/// What a user names as read or as written. Their work may also read what it writes.
#[inline(always)]
fn named(region: Region<'_>, write: bool) -> Access<'_> {
    if write {
        region.access(Mode::ReadWrite).old_values(OldValues::Unspecified)
    } else {
        region.access(Mode::Read)
    }
}

impl<'a> Operands<'a> {
    /// The next argument is `region`.
    #[inline(always)]
    pub(crate) fn push(&mut self, region: Region<'a>, write: bool) {
        if let Some(bytes) = region.growing() {
            self.arguments.expect_growth(bytes);
        }
        self.arguments.push_buffer(region.raw_access(write));
        self.declare(named(region, write));
    }

    /// The next argument is a tensor map whose array spans `region`.
    pub(crate) fn push_tensor_map(&mut self, region: Region<'a>, write: bool) {
        self.arguments.push_tensor_map(region.raw_access(write));
        // The kernel cannot write the gaps, so those must not count as written without a fill.
        let has_gaps = write && region.has_gaps;
        self.declare(if has_gaps { region.access(Mode::ReadWrite) } else { named(region, write) });
    }

    /// The work reaches `extent` in some other way than as an argument.
    #[inline]
    pub(crate) fn push_indirect(&mut self, extent: Extent<'a>, write: bool) {
        let region = extent.region;
        // The race detector cannot tell which of a disjoint view's bytes are touched.
        if region.block.resource.context.settings.checker.is_some() && !region.is_disjoint {
            self.arguments.add_indirect(extent.raw_accesses(write));
        }
        self.declare(named(region, write));
    }

    /// The next argument is memory that is not allocated yet. Gives its index, for [`bind`](Self::bind).
    pub(crate) fn push_unbound(&mut self) -> usize {
        self.arguments.push_buffer(RawAccess::NOTHING);
        self.arguments.len() - 1
    }

    /// The argument of this index is `region`, which the work has for itself.
    pub(crate) fn bind(&mut self, index: usize, region: Region<'a>) {
        self.arguments.set_buffer(index, region.raw_access(true));
        self.declare(region.access(Mode::Write));
    }

    /// Adds an access that is no argument.
    #[inline(always)]
    pub(crate) fn declare(&mut self, access: Access<'a>) {
        const { assert!(!std::mem::needs_drop::<Access<'_>>()) };
        // SAFETY: it is given out only for `'a`, and dropping it does nothing.
        self.accesses.push(unsafe { std::mem::transmute::<Access<'a>, Access<'static>>(access) });
    }

    #[inline]
    pub(crate) fn accesses(&self) -> &[Access<'a>] {
        &self.accesses
    }
}
