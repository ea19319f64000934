//! A stream's track in a trace.
//!
//! Each operation is put between two timers, and written once the stream is known to have passed it.
//! So all that the host has waited for is in the file, and no thread has to poll.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Arrow, Recorder, Slice, Timer};
use crate::backend::RawStream;
use crate::context::point::Point;
use crate::context::timeline::Timeline;
use crate::error::Result;
use crate::order::submit::Locked;
use crate::order::wait::Wait;

/// A traced stream gets an event this often, so that it is seen to advance if nothing waits for it.
pub(crate) const OPERATIONS_AN_EVENT: u64 = 16;
/// In microseconds, the least length of a slice and of the gap to the next. An arrow finds its
/// slices by time, so they must not touch.
const LEAST: f64 = 0.01;

#[derive(Default)]
pub(crate) struct Track {
    has_spans: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    spans: VecDeque<Span>,
    written: Option<Written>,
}

/// The last operation that was written.
struct Written {
    recorder: Weak<Recorder>,
    track: String,
    count: u64,
    end: f64,
}

/// An operation that is not known to have passed.
struct Span {
    recorder: Arc<Recorder>,
    slice: Slice,
    timers: [Timer; 2],
    heads: Vec<Arrow>,
    tails: Vec<Arrow>,
}

/// An operation that is being queued. Dropping it ends the span, also after a failure or a panic.
pub(crate) struct OpenSpan<'a> {
    timeline: &'a Timeline,
    raw: &'a dyn RawStream,
    span: Option<Span>,
}

impl Timeline {
    /// Begins the span of operation `count`, if a trace is running.
    pub(crate) fn open_span<'a>(
        &'a self,
        (raw, count): (&'a dyn RawStream, u64),
        name: &str,
        locked: &Locked<'_>,
        waits: &[Wait<'_>],
    ) -> Option<OpenSpan<'a>> {
        let recorder = self.context.recorder().filter(|_| self.capture().is_none())?;
        let start = || {
            let [start, end] = [(); 2].map(|()| recorder.timer(&*self.context.driver));
            let timers = [start?, end?];
            raw.record(&*timers[0]).map(|()| timers)
        };
        let timers = start().inspect_err(|error| recorder.file.fail(error)).ok()?;
        let buffers = |write: bool| {
            let histories = locked.iter().filter(|locked| locked.1 == write);
            histories.filter_map(|locked| Some(format!("{:#}", locked.0.tag.as_ref()?))).collect()
        };
        let slice = Slice {
            name: name.to_owned(),
            count,
            reads: buffers(false),
            writes: buffers(true),
            waits: waits.iter().map(|wait| format!("{:#}: {wait:#}", wait.point)).collect(),
        };
        let heads = waits.iter().filter_map(|wait| start_arrow(&wait.point, format!("{wait:#}")));
        let span = Span { recorder, slice, timers, heads: heads.collect(), tails: Vec::new() };
        Some(OpenSpan { timeline: self, raw, span: Some(span) })
    }

    /// Writes the spans of the first `count` operations, which are done.
    #[inline]
    pub(crate) fn write_spans(&self, count: u64) {
        if self.track.has_spans.load(Relaxed) {
            self.track.write(self, count);
        }
    }
}

/// An arrow from the operation before `point`, unless that came before the trace began, or has just
/// ended and later ones are written too.
fn start_arrow(point: &Point, reason: String) -> Option<Arrow> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let arrow = Arrow { id: NEXT.fetch_add(1, Relaxed), reason };
    let State { spans, written } = &mut *point.timeline.track.state.lock();
    match spans.partition_point(|span| span.slice.count <= point.count).checked_sub(1) {
        Some(index) => spans[index].tails.push(arrow.clone()),
        None => {
            let last = written.as_ref().filter(|last| last.count <= point.count)?;
            last.recorder.upgrade()?.arrow(
                point.timeline.id,
                &arrow,
                false,
                last.end - LEAST / 2.0,
            );
        }
    }
    Some(arrow)
}

impl Drop for OpenSpan<'_> {
    fn drop(&mut self) {
        let Some(span) = self.span.take() else { return };
        if let Err(error) = self.raw.record(&*span.timers[1]) {
            return span.recorder.file.fail(&error);
        }
        let mut state = self.timeline.track.state.lock();
        state.spans.push_back(span);
        self.timeline.track.has_spans.store(true, Relaxed);
    }
}

impl Track {
    #[cold]
    fn write(&self, timeline: &Timeline, count: u64) {
        let (mut state, track) = (self.state.lock(), format!("{timeline:#}"));
        let mut file = None;
        while state.spans.front().is_some_and(|span| span.slice.count <= count)
            && let Some(span) = state.spans.pop_front()
        {
            let file = file.insert(span.recorder.file.clone());
            if let Err(error) = state.write((timeline.id, &track), span) {
                file.fail(&error);
            }
        }
        // A failure is kept for the end of the trace.
        _ = file.map(|file| file.flush());
        self.has_spans.store(!state.spans.is_empty(), Relaxed);
    }
}

impl State {
    fn write(&mut self, (stream, track): (u64, &str), span: Span) -> Result<()> {
        let Span { recorder, slice, timers, heads, tails } = span;
        let [start, end] = recorder.read(timers)?;
        let written =
            self.written.take().filter(|last| last.recorder.as_ptr() == Arc::as_ptr(&recorder));
        let start = written.as_ref().map_or(start, |last| start.max(last.end + LEAST));
        let end = end.max(start + LEAST);
        if written.is_none_or(|last| last.track != track) {
            recorder.name_stream(stream, track);
        }
        recorder.slice(stream, &slice, [start, end]);
        heads.iter().for_each(|arrow| recorder.arrow(stream, arrow, true, start + LEAST / 2.0));
        tails.iter().for_each(|arrow| recorder.arrow(stream, arrow, false, end - LEAST / 2.0));
        let (recorder, track) = (Arc::downgrade(&recorder), track.to_owned());
        self.written = Some(Written { recorder, track, count: slice.count, end });
        Ok(())
    }
}
