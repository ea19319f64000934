//! The host backend's streams and graphs.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;
use std::{mem, ptr, slice};

use parking_lot::Mutex;

use super::check::{Clock, Detector};
use super::collective::Meeting;
use super::device::HostDevice;
use super::kernel::HostFunction;
use super::lane::{Item, Lane, Position, QUEUE_LIMIT, Work};
use super::signal::{HostSignal, Moment, Recorded};
use crate::backend::{
    Address, Arguments, Copy2d, Executable, Function, Grid, Pattern, Queue, Signal, Touch, own,
};
use crate::config::check::Live;
use crate::error::{Error, Result};

/// What a capture has recorded, from all its streams, in the order of issue.
#[derive(Default)]
pub(super) struct Recording {
    steps: Mutex<(Vec<Work>, Vec<Touch>)>,
    /// Looks for races between the capture's branches, which a GPU runs side by side.
    detector: Mutex<Detector>,
}

pub(super) struct HostQueue {
    /// Also the raw handle.
    id: u64,
    device: Arc<HostDevice>,
    lane: Arc<Lane>,
    recording: Mutex<Option<Arc<Recording>>>,
    _live: Option<Live>,
}

impl HostQueue {
    pub(super) fn new(device: Arc<HostDevice>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self {
            id: NEXT.fetch_add(1, Relaxed),
            lane: Lane::new(device.core.clone()),
            recording: Mutex::new(None),
            _live: device.count("stream"),
            device,
        }
    }

    /// Begins a call that will push an item, so that the push cannot fail.
    fn prepare(&self, function: &'static str) -> Result<Option<Arc<Recording>>> {
        self.device.call(function)?;
        let recording = self.recording.lock().clone();
        if recording.is_none() {
            self.ensure_thread()?;
        }
        Ok(recording)
    }

    fn ensure_thread(&self) -> Result<()> {
        if self.device.checking.is_none() { self.lane.ensure_thread() } else { Ok(()) }
    }

    fn prepare_live(&self, function: &'static str) -> Result<()> {
        match self.prepare(function)? {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!("{function} on a capturing stream"))),
        }
    }

    fn push(&self, item: Item) {
        let Position { lane, count } = self.lane.push(item);
        let backlog = Position { lane, count: count.saturating_sub(QUEUE_LIMIT) };
        match &self.device.checking {
            Some(checking) => checking.pushed(&backlog),
            None => backlog.wait(),
        }
    }

    /// Shows an operation to the race detector, in checking mode.
    fn note(&self, name: &str, touches: &[Touch], recording: Option<&Recording>) -> Result<()> {
        let Some(checking) = &self.device.checking else { return Ok(()) };
        let detector = recording.map_or(&checking.detector, |recording| &recording.detector);
        let found = detector.lock().operation(self.id, name, touches);
        found.map_err(|race| {
            checking.checker.report(race.clone());
            self.device.core.health.lose(race)
        })
    }

    /// Queues or records work that touches exactly `touches`.
    pub(super) fn submit(
        &self,
        function: &'static str,
        name: &str,
        touches: &[Touch],
        work: impl Fn() -> Result<(), String> + Send + Sync + 'static,
    ) -> Result<()> {
        let recording = self.prepare(function)?;
        self.note(name, touches, recording.as_deref())?;
        match recording {
            None => self.push(Item::Work(Arc::new(work))),
            Some(recording) => {
                let mut steps = recording.steps.lock();
                steps.0.push(Arc::new(work));
                steps.1.extend_from_slice(touches);
            }
        }
        Ok(())
    }

    /// Later work waits for other ranks.
    pub(super) fn meet(&self, meeting: Arc<Meeting>) -> Result<()> {
        self.prepare_live("collective").map(|()| self.push(Item::Meet(meeting)))
    }

    fn now(&self) -> Moment {
        // The clock first: all that it holds must be in the lane by the time the end is read.
        let checking = self.device.checking.as_ref();
        let clock = checking.map_or_else(Clock::default, |all| all.detector.lock().clock(self.id));
        Moment { position: self.lane.end(), clock }
    }
}

impl Queue for HostQueue {
    fn raw(&self) -> *mut c_void {
        ptr::without_provenance_mut(self.id as usize)
    }

    fn record(&self, signal: &dyn Signal) -> Result<()> {
        let signal = own::<HostSignal>(signal);
        let recorded = if let Some(recording) = self.prepare("record_event")? {
            let clock = recording.detector.lock().clock(self.id);
            Recorded::Captured(recording, clock)
        } else {
            let time = Arc::new(OnceLock::new());
            if signal.timed {
                let time = time.clone();
                self.push(Item::Chore(Box::new(move || _ = time.set(Instant::now()))));
            }
            Recorded::Live(self.now(), time)
        };
        *signal.recorded.lock() = recorded;
        Ok(())
    }

    fn wait(&self, signal: &dyn Signal) -> Result<()> {
        let recorded = own::<HostSignal>(signal).recorded.lock().clone();
        match recorded {
            Recorded::Never => return Err(Error::invalid("the event was never recorded")),
            Recorded::Live(moment, _) => {
                self.prepare_live("wait_event")?;
                self.push(Item::Wait(moment.position));
                if let Some(checking) = &self.device.checking {
                    checking.detector.lock().wait(self.id, &moment.clock);
                }
            }
            Recorded::Captured(recording, clock) => {
                self.device.call("wait_event")?;
                recording.detector.lock().wait(self.id, &clock);
                *self.recording.lock() = Some(recording);
            }
        }
        Ok(())
    }

    fn is_idle(&self) -> Result<bool> {
        self.device.call("query_stream")?;
        self.now().is_done(&self.device)
    }

    fn synchronize(&self) -> Result<()> {
        self.device.call("synchronize_stream")?;
        self.now().wait(&self.device)
    }

    fn alloc(&self, bytes: usize) -> Result<Address> {
        self.prepare_live("alloc")?;
        let address = self.device.memory.alloc(bytes, self.device.count("allocation"))?;
        if let Some(checking) = &self.device.checking {
            // SAFETY: the memory is fresh, so nothing else has its address.
            unsafe { checking.allocated(address, bytes) };
        }
        self.note("alloc", &[Touch::write(address, bytes)], None)?;
        Ok(address)
    }

    unsafe fn free(&self, address: Address) -> Result<()> {
        // A lost device still takes memory back. Its work is skipped, so there is no race to look for.
        let is_lost = self.device.core.health.is_lost();
        if is_lost { self.ensure_thread() } else { self.prepare_live("free") }?;
        let allocation = self.device.memory.take(address)?;
        if !is_lost {
            self.note("free", &[Touch::write(address, allocation.share.bytes)], None)?;
        }
        self.push(Item::Chore(match &self.device.checking {
            Some(checking) => checking.freed(allocation),
            None => Box::new(move || drop(allocation)),
        }));
        Ok(())
    }

    unsafe fn copy(&self, copy: Copy2d) -> Result<()> {
        let Copy2d { dst, dst_pitch, src, src_pitch, width, rows, .. } = copy;
        let extent = |pitch: usize| (rows - 1) * pitch + width;
        let touches = [Touch::read(src, extent(src_pitch)), Touch::write(dst, extent(dst_pitch))];
        self.submit("copy", "copy", &touches, move || {
            // SAFETY: the caller vouches for both ranges while this runs.
            unsafe { copy.run_on_host() };
            Ok(())
        })
    }

    unsafe fn fill(&self, address: Address, count: usize, pattern: Pattern) -> Result<()> {
        fn repeat<T: Copy + Send + Sync + 'static>(
            queue: &HostQueue,
            address: Address,
            count: usize,
            value: T,
        ) -> Result<()> {
            let touch = Touch::write(address, count * size_of::<T>());
            queue.submit("fill", "fill", &[touch], move || {
                // SAFETY: the caller of `fill` vouches for the range and its alignment.
                unsafe { slice::from_raw_parts_mut(address as *mut T, count) }.fill(value);
                Ok(())
            })
        }
        match pattern {
            Pattern::One(value) => repeat(self, address, count, value),
            Pattern::Two(value) => repeat(self, address, count, value),
            Pattern::Four(value) => repeat(self, address, count, value),
        }
    }

    unsafe fn launch(&self, function: &dyn Function, grid: &Grid, args: &Arguments) -> Result<()> {
        let function = own::<HostFunction>(function);
        let touches: Vec<Touch> = args.buffers().flatten().collect();
        let (kernel, grid, args) = (function.clone(), *grid, args.clone());
        // SAFETY: the caller vouches for the arguments while this runs.
        self.submit("launch", function.name(), &touches, move || unsafe { kernel.run(grid, &args) })
    }

    fn callback(&self, callback: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.prepare_live("callback")?;
        if let Some(checking) = &self.device.checking {
            checking.expect_callback(Position {
                count: self.lane.end().count + 1,
                ..self.lane.end()
            })?;
        }
        self.push(Item::Callback(callback));
        Ok(())
    }

    fn begin_capture(&self) -> Result<()> {
        self.device.call("begin_capture")?;
        *self.recording.lock() = Some(Arc::default());
        Ok(())
    }

    fn end_capture(&self) -> Result<Box<dyn Executable>> {
        let recording = self.recording.lock().take();
        let recording = recording.ok_or_else(|| Error::invalid("the stream is not capturing"))?;
        let (steps, touches) = mem::take(&mut *recording.steps.lock());
        self.device.call("end_capture")?;
        Ok(Box::new(HostGraph { steps: steps.into(), touches, _live: self.device.count("graph") }))
    }
}

impl Drop for HostQueue {
    fn drop(&mut self) {
        self.lane.close();
        if let Some(checking) = &self.device.checking {
            let is_lost = self.device.core.health.is_lost();
            checking.detector.lock().forget_stream(self.id, is_lost);
        }
    }
}

struct HostGraph {
    steps: Arc<[Work]>,
    touches: Vec<Touch>,
    _live: Option<Live>,
}

impl Executable for HostGraph {
    unsafe fn replay(&self, queue: &dyn Queue) -> Result<()> {
        let steps = self.steps.clone();
        let work = move || steps.iter().try_for_each(|step| step());
        own::<HostQueue>(queue).submit("replay", "replay", &self.touches, work)
    }
}
