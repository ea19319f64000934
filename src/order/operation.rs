//! What an operation is, apart from its operands and its work.

use std::fmt;

use crate::context::Point;

/// When an operation gets its event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EventTiming {
    /// If another stream or the host asks for it.
    Late,
    /// Before the stream's next operation at the latest. A stream that is waited for first needs none.
    Soon,
    Now,
}

#[derive(Clone, Copy)]
pub(crate) struct Operation<'a> {
    pub(super) name: &'a dyn fmt::Display,
    pub(super) after: Option<&'a Point>,
    pub(super) timing: EventTiming,
    pub(super) is_unborrowed: bool,
    pub(super) may_block: bool,
    /// It has no work, and stands for a place in its stream.
    pub(super) is_marker: bool,
}

impl<'a> Operation<'a> {
    #[inline]
    pub(crate) fn named(name: &'a dyn fmt::Display) -> Self {
        Self {
            name,
            after: None,
            timing: EventTiming::Late,
            is_unborrowed: false,
            may_block: false,
            is_marker: false,
        }
    }

    /// Whether its operands alone say how it is ordered.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        self.after.is_none()
            && self.timing == EventTiming::Late
            && !(self.is_unborrowed || self.may_block)
    }

    /// It also waits for `point`.
    pub(crate) fn after(self, point: &'a Point) -> Self {
        Self { after: Some(point), ..self }
    }

    #[inline]
    pub(crate) fn recorded(self, timing: EventTiming) -> Self {
        Self { timing, ..self }
    }

    /// No borrow protects its operands, so the host or a long copy may be using them. A graph's are so.
    pub(crate) fn unborrowed(self) -> Self {
        Self { is_unborrowed: true, ..self }
    }

    /// Its work waits for something outside the device, such as host code or other ranks. It takes two
    /// counts: the first has an event that passes when the work starts.
    #[inline]
    pub(crate) fn may_block(self) -> Self {
        Self { may_block: true, ..self }
    }
}
