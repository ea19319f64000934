//! Holds a rank to its time limit.
//!
//! An operation's time starts when its stream reaches it, so a long queue before it does not count.
//! One thread asks the device how far it has got. Another keeps the time, and never calls the driver,
//! in whose locks a thread can be stuck for as long as a kernel is. When the time is up, or the device
//! is lost for any reason, it aborts the link.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backend::{Link, Membership};
use crate::device::OpenDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::order::Point;
use crate::process::{self, life};

/// A number that changes with progress, and the name of the operation that is waited for.
type Awaited = (u64, &'static str);

/// The places where a rank can be held up.
#[derive(Clone, Copy)]
enum Place {
    Call,
    Query,
    Device,
}

/// A rank's link, with what it is waiting for.
pub(super) struct Watched {
    pub(super) device: Arc<OpenDevice>,
    pub(super) member: Membership,
    pub(super) link: Box<dyn Link>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    calls: u64,
    waits: [Option<Awaited>; 3],
    /// The operations that were queued since the last probe, each with its end.
    queued: Vec<(Awaited, Point)>,
}

/// The threads end when this is dropped.
pub(super) struct Watchdog {
    _threads: [Sender<()>; 2],
}

impl Watchdog {
    pub(super) fn start(watched: &Arc<Watched>) -> Result<Self> {
        let (prober, timer) = (watched.clone(), watched.clone());
        let (mut pending, mut round, mut seen) = (VecDeque::new(), 0, [None; 3]);
        let probe = move || {
            round += 1;
            prober.probe(&mut pending, round);
        };
        let tick =
            (watched.member.limit / 16).clamp(Duration::from_millis(1), Duration::from_millis(100));
        Ok(Self {
            _threads: [
                every(tick, "probe", probe)?,
                every(tick, "watchdog", move || timer.time(&mut seen))?,
            ],
        })
    }
}

fn every(
    tick: Duration,
    role: &str,
    mut step: impl FnMut() + Send + 'static,
) -> Result<Sender<()>> {
    let (running, stopped) = mpsc::channel();
    process::spawn(role, move || {
        while stopped.recv_timeout(tick) == Err(RecvTimeoutError::Timeout) && life::is_running() {
            step();
        }
    })?;
    Ok(running)
}

impl Watched {
    pub(super) fn new(device: Arc<OpenDevice>, member: Membership, link: Box<dyn Link>) -> Self {
        Self { device, member, link, state: Mutex::default() }
    }

    /// Times `call`, and then the operation that it has queued. Make one such call at a time.
    #[inline]
    pub(super) fn call(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<Point>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        state.calls += 1;
        let awaited = (state.calls, name);
        state.waits[Place::Call as usize] = Some(awaited);
        drop(state);
        let end = call();
        let mut state = self.state.lock();
        state.waits[Place::Call as usize] = None;
        end.map(|end| state.queued.push((awaited, end)))
    }

    /// Loses the device, as what follows a failed operation would pass off its output as good.
    #[cold]
    pub(super) fn fail(&self, name: &str, cause: &Error) -> Error {
        let Membership { rank, size, .. } = self.member;
        self.device.health.lose(format!("{name} failed on rank {rank} of {size}: {cause}"))
    }

    fn set(&self, place: Place, awaited: Option<Awaited>) {
        self.state.lock().waits[place as usize] = awaited;
    }

    fn probe(&self, pending: &mut VecDeque<(Awaited, Point)>, round: u64) {
        pending.extend(std::mem::take(&mut self.state.lock().queued));
        let Some(&((_, name), _)) = pending.front() else { return };
        self.set(Place::Query, Some((round, name)));
        // They end in their order. A query that fails leaves the time running.
        pending.drain(..pending.partition_point(|(_, end)| end.is_done().unwrap_or(false)));
        let has_started = |end: &Point| end.timeline.point(end.count - 1).is_done().unwrap_or(true);
        let running = pending.front().filter(|(_, end)| has_started(end)).map(|first| first.0);
        if let Some((_, name)) = running
            && let Err(error) = self.link.check()
        {
            self.fail(name, &error);
        }
        self.set(Place::Device, running);
        self.set(Place::Query, None);
    }

    fn time(&self, seen: &mut [Option<(Awaited, Instant)>; 3]) {
        let (waits, limit) = (self.state.lock().waits, self.member.limit);
        for (seen, awaited) in seen.iter_mut().zip(waits) {
            match *seen {
                Some((same, since)) if Some(same) == awaited => {
                    if since.elapsed() > limit {
                        self.fail(same.1, &ErrorKind::Timeout { limit }.into());
                    }
                }
                _ => *seen = awaited.map(|awaited| (awaited, Instant::now())),
            }
        }
        if self.device.health.check_not_lost().is_err() {
            self.link.abort();
        }
    }
}
