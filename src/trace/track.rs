//! A stream's track in a trace.
//!
//! Each operation is put between two timers, and written once the stream is known to have passed it.
//! So all that the host has waited for is in the file, and no thread has to poll.
//!
//! The clocks of two devices differ by some microseconds, but an arrow must not point back in
//! time. So what an operation has waited for is written first, and the operation starts no earlier than that ends.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::recorder::{Arrow, Recorder, Slice, Timer};
use super::tag::Tag;
use crate::backend::{Driver, RawStream};
use crate::error::Result;

/// In microseconds, the least length of a slice and of the gap to the next. An arrow finds its
/// slices by time, so they must not touch.
const LEAST: f64 = 0.01;

/// What a trace shows of an operation.
pub(crate) struct TracedOperation {
    pub(crate) name: String,
    pub(crate) stream: Arc<dyn RawStream>,
    pub(crate) count: u64,
    /// Each buffer, and whether it is written.
    pub(crate) buffers: Vec<(Arc<Tag>, bool)>,
    pub(crate) waits: Vec<TracedWait>,
}

/// A stream, which displays as the name of its track.
pub(crate) trait Tracked: fmt::Display + Send + Sync {
    /// `None` if its device is lost, and so its timers cannot be read.
    fn track(&self) -> Option<&Track>;
}

/// A wait for the first `count` operations of another stream.
pub(crate) struct TracedWait {
    pub(crate) stream: Arc<dyn Tracked>,
    pub(crate) count: u64,
    pub(crate) point: String,
    pub(crate) reason: String,
}

pub(crate) struct Track {
    /// The id of its stream.
    id: u64,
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
    heads: Vec<Head>,
    tails: Vec<Arrow>,
    end: End,
}

/// When an operation has ended, once it is written.
type End = Arc<OnceLock<f64>>;

/// An arrow to an operation, from the operation `count` of `source`.
struct Head {
    arrow: Arrow,
    source: Weak<dyn Tracked>,
    count: u64,
    end: End,
}

/// An operation that is being queued. Dropping it ends the span, also after a failure or a panic.
pub(super) struct OpenSpan<'a> {
    track: &'a Track,
    stream: Arc<dyn RawStream>,
    span: Option<Span>,
}

impl Track {
    pub(crate) fn new(id: u64) -> Self {
        Self { id, has_spans: AtomicBool::new(false), state: Mutex::default() }
    }

    pub(super) fn open_span(
        &self,
        recorder: Arc<Recorder>,
        driver: &dyn Driver,
        TracedOperation { name, stream, count, buffers, waits }: TracedOperation,
    ) -> Option<OpenSpan<'_>> {
        let start = || {
            let [start, end] = [(); 2].map(|()| recorder.timer(driver));
            let timers = [start?, end?];
            stream.record(&*timers[0]).map(|()| timers)
        };
        let timers = start().inspect_err(|error| recorder.file.fail(error)).ok()?;
        let [reads, writes] = [false, true].map(|write| {
            let named = buffers.iter().filter(|buffer| buffer.1 == write);
            named.map(|(tag, _)| format!("{tag:#}")).collect()
        });
        let texts = waits.iter().map(|wait| format!("{}: {}", wait.point, wait.reason));
        let slice = Slice { name, count, reads, writes, waits: texts.collect() };
        let heads = waits.into_iter().filter_map(TracedWait::start_arrow).collect();
        let span = Span { recorder, slice, timers, heads, tails: Vec::new(), end: End::default() };
        Some(OpenSpan { track: self, stream, span: Some(span) })
    }

    /// Writes the spans of the first `count` operations, which are done, on a track called `name`.
    #[inline]
    pub(crate) fn advance(&self, name: &dyn fmt::Display, count: u64) {
        if self.has_spans.load(Relaxed) {
            self.write_with_sources(name, count);
        }
    }

    #[cold]
    fn write_with_sources(&self, name: &dyn fmt::Display, count: u64) {
        while let Some(first) = self.write(name, count) {
            // A chain of waits may pass through more streams than recursion could.
            let mut sources = vec![first];
            while let Some((source, count)) = sources.last() {
                match source.track().and_then(|track| track.write(source, *count)) {
                    Some(earlier) => sources.push(earlier),
                    None => _ = sources.pop(),
                }
            }
        }
    }

    /// It stops at a span whose source must be written first, and gives that source and its count.
    fn write(&self, name: &dyn fmt::Display, count: u64) -> Option<(Arc<dyn Tracked>, u64)> {
        let (name, mut state) = (format!("{name:#}"), self.state.lock());
        let (mut file, mut source) = (None, None);
        while let Some(span) = state.spans.front().filter(|span| span.slice.count <= count) {
            source = span.heads.iter().find_map(Head::unwritten_source);
            if source.is_some() {
                break;
            }
            let span = state.spans.pop_front().expect("it was just seen");
            let file = file.insert(span.recorder.file.clone());
            if let Err(error) = state.write((self.id, &name), span) {
                file.fail(&error);
            }
        }
        // A failure is kept for the end of the trace.
        _ = file.map(|file| file.flush());
        self.has_spans.store(!state.spans.is_empty(), Relaxed);
        source
    }
}

impl TracedWait {
    /// An arrow from the last of the operations, unless that came before the trace began, or has just
    /// ended and later ones are written too.
    fn start_arrow(self) -> Option<Head> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let Self { stream, count, reason, .. } = self;
        let (track, arrow) = (stream.track()?, Arrow { id: NEXT.fetch_add(1, Relaxed), reason });
        let State { spans, written } = &mut *track.state.lock();
        let end = match spans.partition_point(|span| span.slice.count <= count).checked_sub(1) {
            Some(index) => {
                spans[index].tails.push(arrow.clone());
                spans[index].end.clone()
            }
            None => {
                let last = written.as_ref().filter(|last| last.count <= count)?;
                last.recorder.upgrade()?.arrow(track.id, &arrow, false, last.end - LEAST / 2.0);
                End::new(last.end.into())
            }
        };
        Some(Head { arrow, source: Arc::downgrade(&stream), count, end })
    }
}

impl Head {
    fn unwritten_source(&self) -> Option<(Arc<dyn Tracked>, u64)> {
        let source = self.end.get().is_none().then(|| self.source.upgrade())??;
        source.track().is_some().then_some((source, self.count))
    }
}

impl Drop for OpenSpan<'_> {
    fn drop(&mut self) {
        let Some(span) = self.span.take() else { return };
        if let Err(error) = self.stream.record(&*span.timers[1]) {
            return span.recorder.file.fail(&error);
        }
        let mut state = self.track.state.lock();
        state.spans.push_back(span);
        self.track.has_spans.store(true, Relaxed);
    }
}

impl State {
    fn write(&mut self, (stream, track): (u64, &str), span: Span) -> Result<()> {
        let Span { recorder, slice, timers, heads, tails, end: shared_end } = span;
        // Those that wait for it must not wait for ever.
        let [start, end] = recorder.read(timers).inspect_err(|_| _ = shared_end.set(0.0))?;
        let written =
            self.written.take().filter(|last| last.recorder.as_ptr() == Arc::as_ptr(&recorder));
        let earlier = heads.iter().filter_map(|head| head.end.get());
        let earlier = earlier.chain(written.as_ref().map(|last| &last.end));
        let start = earlier.fold(start, |start, end| start.max(end + LEAST));
        let end = *shared_end.get_or_init(|| end.max(start + LEAST));
        if written.is_none_or(|last| last.track != track) {
            recorder.name_stream(stream, track);
        }
        recorder.slice(stream, &slice, [start, end]);
        heads
            .iter()
            .for_each(|head| recorder.arrow(stream, &head.arrow, true, start + LEAST / 2.0));
        tails.iter().for_each(|arrow| recorder.arrow(stream, arrow, false, end - LEAST / 2.0));
        let (recorder, track) = (Arc::downgrade(&recorder), track.to_owned());
        self.written = Some(Written { recorder, track, count: slice.count, end });
        Ok(())
    }
}
