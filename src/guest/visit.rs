//! The framework's memory on one device.

use std::mem;
use std::panic::Location;
use std::sync::Arc;

use parking_lot::Mutex;

use super::ForeignStream;
use super::capture_mode::CaptureMode;
use super::pools::Pools;
use super::streams::{Found, Lent, Streams};
use crate::backend::{Address, ContextId, Foreign, StreamState};
use crate::device::DeviceCore;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::byte_len;

pub(super) struct Visit {
    pub(super) core: Arc<DeviceCore>,
    /// It changes if the program resets the device, which ends all that we have there.
    pub(super) context: Option<ContextId>,
    foreign: &'static dyn Foreign,
    state: Mutex<State>,
}

struct State {
    streams: Streams,
    pools: Pools,
}

/// Give it to [`Visit::free`]. Dropping it would let the memory be reused while work on it is pending.
pub(super) enum Allocation {
    Lent(Lent),
    Captured {
        pool: u64,
        capture: u64,
        stream: usize,
        /// Whether another stream uses it too, so that it cannot be reused in order.
        is_shared: bool,
    },
}

impl Allocation {
    /// Notes that the stream `raw`, which is as `found`, uses it too.
    pub(super) fn record(&mut self, raw: usize, found: Found) {
        match (self, found) {
            (Self::Lent(Lent { users, .. }), Found::Live(known)) => {
                if !users.iter().any(|other| Arc::ptr_eq(other, &known)) {
                    users.push(known);
                }
            }
            // What a graph uses is the framework's to keep alive.
            (Self::Lent(_), _) => {}
            (Self::Captured { stream, is_shared, .. }, _) => *is_shared |= *stream != raw,
        }
    }
}

impl Visit {
    pub(super) fn new(core: &Arc<DeviceCore>, foreign: &'static dyn Foreign) -> Result<Self> {
        let context = core.context.driver.enter().map(|_entered| foreign.current_context())?;
        core.memory.allocator.settle_quickly();
        let streams = Streams::new(core.memory.clone(), foreign);
        let state = Mutex::new(State { streams, pools: Pools::default() });
        Ok(Self { core: core.clone(), context, foreign, state })
    }

    pub(super) fn with_pools(&self, change: impl FnOnce(&mut Pools)) -> Result<()> {
        change(&mut self.state.lock().pools);
        Ok(())
    }

    /// # Safety
    /// As for [`Streams::find`].
    pub(super) unsafe fn find(&self, stream: ForeignStream, mode: &CaptureMode) -> Result<Found> {
        // SAFETY: as above.
        unsafe { self.state.lock().streams.find(stream, mode) }
    }

    /// # Safety
    /// As for [`Guest::alloc`](super::Guest::alloc).
    pub(super) unsafe fn alloc(
        &self,
        stream: ForeignStream,
        bytes: usize,
        place: &'static Location<'static>,
        mode: &CaptureMode,
    ) -> Result<(Address, Allocation)> {
        let (bytes, State { streams, pools }) = (byte_len::<u8>(bytes)?, &mut *self.state.lock());
        // SAFETY: the caller vouches for the stream.
        let found = unsafe { streams.find(stream, mode) }?;
        let attempt = |pools: &mut Pools| match &found {
            Found::Live(known) => {
                let block = known.cache.alloc_with(bytes, place, &|| mode.relax());
                let block = known.publish().and(block)?;
                Ok((block.address, Allocation::Lent(Lent { block, users: [known.clone()].into() })))
            }
            &Found::Capturing(capture) => {
                let pool = pools.of_capture(capture, |token| {
                    let _entered = self.core.context.driver.enter()?;
                    // SAFETY: as above.
                    unsafe { self.foreign.attach(stream.raw, token) }
                })?;
                let (stream, arena) = (stream.raw.addr(), &mut pools.get(pool).arena);
                let address =
                    arena.alloc(&self.core.default_cache, (bytes, stream as u64), place)?;
                Ok((address, Allocation::Captured { pool, capture, stream, is_shared: false }))
            }
            Found::Blocked => Err(Error::capture(
                "the stream's capture has failed, or this is the legacy stream and a blocking one is capturing",
            )),
        };
        match attempt(pools) {
            Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory { .. }) => {
                self.collect(pools, matches!(found, Found::Live(_)));
                attempt(pools)
            }
            result => result,
        }
    }

    pub(super) fn free(
        &self,
        (address, allocation): (Address, Allocation),
        mode: &CaptureMode,
    ) -> Result<()> {
        let State { streams, pools } = &mut *self.state.lock();
        match allocation {
            Allocation::Lent(lent) => streams.free(lent, mode),
            Allocation::Captured { pool, capture, stream, is_shared } => {
                // SAFETY: the stream is alive until this free.
                let state = unsafe { streams.state(stream, mode) }?;
                let pool = pools.get(pool);
                pool.has_escaped |= state != StreamState::Capturing(capture);
                pool.arena.free(address, (!is_shared).then_some(stream as u64));
                Ok(())
            }
        }
    }

    fn collect(&self, pools: &mut Pools, may_wait: bool) {
        let synchronize = || self.core.context.driver.synchronize_device();
        pools.collect((may_wait && !pools.is_capturing()).then_some(&synchronize));
    }

    pub(super) fn trim(&self) -> Result<()> {
        self.core.context.health.check()?;
        self.collect(&mut self.state.lock().pools, true);
        self.core.memory.allocator.trim()
    }
}

impl Drop for Visit {
    /// Nothing tells when the work on memory that a graph holds, or that waits for a stream, will end.
    fn drop(&mut self) {
        let State { streams, pools } = self.state.get_mut();
        pools.collect(None);
        mem::forget((mem::take(pools), streams.take_postponed()));
    }
}
