//! What an operation is, apart from its operands and its work.

use std::cell::Cell;
use std::fmt;

use crate::context::point::Point;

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
    pub(crate) name: &'a dyn fmt::Display,
    pub(crate) after: Option<&'a Point>,
    pub(crate) timing: EventTiming,
    pub(crate) is_replay: bool,
    /// For an operation that waits for other ranks: where its count is put before its work is queued.
    pub(crate) among_ranks: Option<&'a Cell<u64>>,
}

impl<'a> Operation<'a> {
    #[inline]
    pub(crate) fn named(name: &'a dyn fmt::Display) -> Self {
        Self { name, after: None, timing: EventTiming::Late, is_replay: false, among_ranks: None }
    }

    /// It also waits for `point`.
    pub(crate) fn after(self, point: &'a Point) -> Self {
        Self { after: Some(point), ..self }
    }

    #[inline]
    pub(crate) fn recorded(self, timing: EventTiming) -> Self {
        Self { timing, ..self }
    }

    /// Its operands are not borrowed, so the host may be using them.
    pub(crate) fn replay(self) -> Self {
        Self { is_replay: true, ..self }
    }

    /// It waits for other ranks. It gets an event behind it, and one at the count before its own that
    /// passes when it starts. See Note [Waiting for ranks].
    pub(crate) fn among_ranks(self, count: &'a Cell<u64>) -> Self {
        Self { among_ranks: Some(count), timing: EventTiming::Soon, ..self }
    }
}
