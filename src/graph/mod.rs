//! Graphs: work that is recorded once and replayed at the cost of one launch.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use crate::error::Result;
use crate::order::{Access, Capture, Captured, History, Operation, Resource};
use crate::process::entry::{Disposed, api};
use crate::process::life;
use crate::stream::Stream;

/// Recorded work, from [`Stream::capture`].
///
/// A graph owns every buffer and kernel that it touches, without borrowing them: refill its inputs,
/// [`replay`](Self::replay) it, and read its outputs, all ordered as usual. It may be dropped while
/// replays are queued.
pub struct Graph(Disposed<Arc<GraphCore>>);

struct GraphCore {
    captured: Captured,
    /// Each replay writes it, as the driver runs one replay of a graph at a time.
    history: History,
}

impl Resource for GraphCore {
    fn history(&self) -> &History {
        &self.history
    }
}

/// Ends a capture that a panic is leaving.
struct Unfinished<'a>(&'a Capture);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if life::is_running() {
            _ = self.0.finish();
        }
    }
}

impl Stream {
    /// Records the work that `record` queues on the stream it is given, and runs none of it.
    ///
    /// The code may allocate, upload, copy, fill, multiply, launch, [`enqueue`](Self::enqueue),
    /// [`fork`](Self::fork) and [`join`](Self::join). Buffers that it returns hold their values after a
    /// replay. Downloads, callbacks, timed events, replays, copies between devices and anything that
    /// waits on the host are errors, which leave the capture intact. This stream and all others stay
    /// usable meanwhile, from any thread.
    ///
    /// ```
    /// # use gpu_device_manager::{Config, GpuDeviceManager, kernel};
    /// # let gpu = GpuDeviceManager::new(Config::default());
    /// # let stream = gpu.device(0)?.default_stream()?;
    /// let mut x = stream.alloc::<f32>(1)?;
    /// let (square, y) = stream.capture(|s| {
    ///     let mut y = s.alloc::<f32>(1)?;
    ///     kernel::sgemm(s, 1.0, x.matrix(1, 1)?, x.matrix(1, 1)?, 0.0, y.matrix_mut(1, 1)?)?;
    ///     Ok(y)
    /// })?;
    /// stream.upload_into(&mut x, &[3.0])?;
    /// square.replay(&stream)?;
    /// assert_eq!(*stream.download(&y)?.wait()?, [9.0]);
    /// # Ok::<(), gpu_device_manager::Error>(())
    /// ```
    #[track_caller]
    pub fn capture<R>(&self, record: impl FnOnce(&Stream) -> Result<R>) -> Result<(Graph, R)> {
        api("capture", || {
            self.timeline().refuse_capture("it cannot hold another capture")?;
            let (capture, origin) = Capture::begin(self.timeline())?;
            let _unfinished = Unfinished(&capture);
            let result = record(&self.capturing(origin))?;
            life::check()?;
            let captured = capture.finish()?;
            let device = self.timeline().context.clone();
            device.health.check()?;
            log::debug!(
                "{}: captured a graph that holds {} buffers",
                self.timeline(),
                captured.resources.len()
            );
            let core = GraphCore { captured, history: History::new(device, None) };
            Ok((Graph(Disposed::new(Arc::new(core))), result))
        })
    }
}

impl Graph {
    /// Queues the graph's work on `stream`, which may be any stream of its device.
    ///
    /// This is an error while the host holds a guard on a [`PinnedBuffer`](crate::PinnedBuffer) that
    /// the graph touches.
    #[track_caller]
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        api("replay", || {
            let (timeline, Captured { graph_exec, resources, copied, .. }) =
                (stream.timeline(), &self.0.captured);
            timeline.refuse_capture("it cannot hold a replay")?;
            let own = Access::new::<GraphCore>(&self.0, true);
            let held = resources.iter().map(|(resource, write)| Access::erased(resource, *write));
            let mut accesses: Vec<_> = [own].into_iter().chain(held).collect();
            timeline.submit(Operation::named(&"replay").replay(), &mut accesses, |raw| {
                // SAFETY: the graph keeps alive all that it touches, and all of that is declared.
                unsafe { graph_exec.replay(raw) }
            })?;
            copied.iter().for_each(|&(route, bytes)| timeline.count_copy(route, bytes));
            Ok(())
        })
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Graph of {} buffers on {}",
            self.0.captured.resources.len(),
            self.0.history.context
        )
    }
}
