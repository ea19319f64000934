//! Moments on a stream, to wait for, await or time.

use std::fmt;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::Stream;
use crate::backend::RawEvent;
use crate::context::{Point, Watch};
use crate::error::{Error, Result};
use crate::order::{EventTiming, Operation};
use crate::process::entry::{Disposed, api, query};

/// The moment at which a stream has finished the work that was queued before the event was recorded.
/// It can be awaited on any executor. Buffers need no events: they are ordered by themselves.
///
/// ```
/// # use gpu_device_manager::{Config, GpuDeviceManager};
/// # let gpu = GpuDeviceManager::new(Config::default());
/// # let stream = gpu.device(0)?.default_stream()?;
/// let start = stream.record_timed()?;
/// let _zeroes = stream.alloc_zeroed::<u8>(1 << 20)?;
/// let end = stream.record_timed()?;
/// println!("the device took {:?}", end.elapsed_since(&start)?);
/// assert!(start.is_done()?);
/// # Ok::<(), gpu_device_manager::Error>(())
/// ```
#[derive(Clone)]
pub struct Event(Disposed<Recorded>);

#[derive(Clone)]
struct Recorded {
    point: Point,
    timer: Option<Arc<dyn RawEvent>>,
}

impl Stream {
    /// An event behind the work queued so far.
    #[track_caller]
    pub fn record(&self) -> Result<Event> {
        api("record", || {
            Ok(Event(Disposed::new(Recorded { point: self.now(&"event")?, timer: None })))
        })
    }

    /// An event that also takes the device's time, for [`Event::elapsed_since`].
    #[track_caller]
    pub fn record_timed(&self) -> Result<Event> {
        api("record_timed", || {
            let timeline = self.timeline();
            timeline.refuse_capture("it cannot hold a timed event")?;
            self.target().check(&[])?;
            let timer: Arc<dyn RawEvent> = timeline.context.driver.create_event(true)?.into();
            let operation = Operation::named(&"timed event").recorded(EventTiming::Now);
            let (count, ()) = self.target().submit(operation, &[], |raw| raw.record(&*timer))?;
            Ok(Event(Disposed::new(Recorded { point: timeline.point(count), timer: Some(timer) })))
        })
    }

    /// Makes later work on this stream wait for `event`, which may be of another device of the same
    /// manager. The host does not wait.
    #[track_caller]
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        api("wait_event", || self.wait_for(&event.0.point))
    }
}

impl Event {
    /// Waits for the event.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        api("wait", || self.0.point.wait())
    }

    /// Whether the event has passed. This does not block.
    #[track_caller]
    pub fn is_done(&self) -> Result<bool> {
        query(("is_done", Location::caller()), || self.0.point.is_done())
    }

    /// Waits for both events, and gives the device's time from `start` to this one, or zero if `start`
    /// came later. Both are from [`Stream::record_timed`], on one device.
    #[track_caller]
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        api("elapsed_since", || {
            let (Some(end_timer), Some(start_timer)) = (&self.0.timer, &start.0.timer) else {
                return Err(Error::invalid("both events must come from record_timed"));
            };
            self.0.point.timeline.context.check_owner(&start.0.point.timeline.context, false)?;
            start.0.point.wait()?;
            self.0.point.wait()?;
            end_timer.elapsed_since(&**start_timer)
        })
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event at {}", self.0.point)
    }
}

/// The future of an [`Event`] or a [`Stream`]. No thread is parked for it, and dropping it is harmless.
#[must_use = "futures do nothing unless they are awaited"]
pub struct Completion {
    watch: Disposed<Result<Watch>>,
    place: &'static Location<'static>,
}

impl Completion {
    #[track_caller]
    fn new(point: Result<Point>) -> Self {
        Self { watch: Disposed::new(point.map(Watch::new)), place: Location::caller() }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let call = ("await", self.place);
        let polled =
            query(call, || self.watch.as_mut().map_err(|error| error.clone())?.poll(context));
        polled.map_or_else(|error| Poll::Ready(Err(error)), |poll| poll.map(Ok))
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    #[track_caller]
    fn into_future(self) -> Completion {
        Completion::new(Ok(self.0.point.clone()))
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    #[track_caller]
    fn into_future(self) -> Completion {
        (&self).into_future()
    }
}

/// Completes with the work that is queued at the time of the `.await`.
impl IntoFuture for &Stream {
    type Output = Result<()>;
    type IntoFuture = Completion;

    #[track_caller]
    fn into_future(self) -> Completion {
        Completion::new(api("await", || self.now(&"await")))
    }
}
