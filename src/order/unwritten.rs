//! The bytes of a buffer that nothing has written yet. See Note [Unwritten bytes].

use std::ops::{Deref, DerefMut, Range};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use parking_lot::{Mutex, MutexGuard};

use super::overwritten::Overwritten;
use super::ranges::Ranges;
use crate::backend::Address;

/// There are no unwritten bytes.
const NONE: u8 = 0;
/// They are those from `start` to `end`.
const NEW: u8 = 1;
/// They are those in `ranges`.
const LISTED: u8 = 2;

/// Allocating and freeing take no lock here, and neither does the use of a buffer that is all written.
#[derive(Default)]
pub(super) struct Unwritten {
    state: AtomicU8,
    start: AtomicUsize,
    end: AtomicUsize,
    ranges: Mutex<Ranges>,
    /// While its graph lives the state stays [`LISTED`], so that every use looks here.
    overwritten: OnceLock<Overwritten>,
}

impl Unwritten {
    #[inline(always)]
    pub(super) fn is_any(&self) -> bool {
        self.state.load(Acquire) != NONE
    }

    /// For a resource that has no other user.
    #[inline]
    pub(super) fn set(&self, bytes: Range<Address>) {
        self.start.store(bytes.start, Relaxed);
        self.end.store(bytes.end, Relaxed);
        self.state.store(NEW, Relaxed);
    }

    /// For a resource that has no other user.
    #[inline]
    pub(super) fn clear(&self) {
        self.state.store(NONE, Relaxed);
    }

    /// For a buffer of a capture that is ending.
    pub(super) fn set_overwritten(&self, overwritten: Overwritten) {
        let _guard = self.lock();
        _ = self.overwritten.set(overwritten);
    }

    #[inline]
    pub(super) fn overwritten(&self) -> Option<&Overwritten> {
        self.overwritten.get()
    }

    #[inline]
    pub(super) fn lock(&self) -> UnwrittenGuard<'_> {
        let mut ranges = self.ranges.lock();
        match self.state.load(Relaxed) {
            NONE => *ranges = Ranges::default(),
            NEW => *ranges = Ranges::One(self.start.load(Relaxed)..self.end.load(Relaxed)),
            _ => {}
        }
        UnwrittenGuard { ranges, record: self }
    }
}

pub(super) struct UnwrittenGuard<'a> {
    ranges: MutexGuard<'a, Ranges>,
    record: &'a Unwritten,
}

impl Deref for UnwrittenGuard<'_> {
    type Target = Ranges;

    fn deref(&self) -> &Ranges {
        &self.ranges
    }
}

impl DerefMut for UnwrittenGuard<'_> {
    fn deref_mut(&mut self) -> &mut Ranges {
        &mut self.ranges
    }
}

impl Drop for UnwrittenGuard<'_> {
    fn drop(&mut self) {
        let is_overwritten = self.record.overwritten().is_some_and(Overwritten::has_graph);
        let is_listed = is_overwritten || !self.ranges.is_empty();
        self.record.state.store(if is_listed { LISTED } else { NONE }, Release);
    }
}
