//! No capture forbids anything on the host backend, so these count its calls in each mode.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::backend::{ContextId, Foreign, StreamState};
use crate::check::Checker;
use crate::guest::{ForeignStream, Guest};
use crate::{Backend, Config, GpuDeviceManager, Result, Stream};

struct Watch {
    host: &'static dyn Foreign,
    checker: Checker,
    relaxations: AtomicU64,
    relaxed_calls: AtomicU64,
}

impl Foreign for Watch {
    fn relax(&self) -> i32 {
        self.relaxations.fetch_add(1, Relaxed);
        self.checker.calls() as i32
    }

    fn restore(&self, calls_before: i32) {
        self.relaxed_calls.fetch_add(self.checker.calls() - calls_before as u64, Relaxed);
    }

    fn current_context(&self) -> Option<ContextId> {
        self.host.current_context()
    }

    unsafe fn state(&self, stream: *mut c_void) -> Result<StreamState> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.host.state(stream) }
    }

    unsafe fn attach(&self, stream: *mut c_void, token: Arc<()>) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.host.attach(stream, token) }
    }
}

/// Runs `test` with a guest, and with two permanent streams and two others.
fn watched(seed: u64, test: impl FnOnce(&Guest<'_>, &Watch, [ForeignStream; 4])) {
    let checker = Checker::new(seed);
    let config = Config::default().backend(Backend::Host).host_memory(8 << 20);
    let gpu = GpuDeviceManager::new(config.checker(checker.clone()));
    let streams: [Stream; 4] =
        std::array::from_fn(|_| gpu.device(0).unwrap().create_stream().unwrap());
    let mut guest = Guest::new(&gpu).unwrap();
    let (relaxations, relaxed_calls) = Default::default();
    let watch =
        Box::leak(Box::new(Watch { host: guest.foreign, checker, relaxations, relaxed_calls }));
    guest.foreign = watch;
    let foreign = |at: usize| ForeignStream {
        device: 0,
        raw: streams[at].as_raw().unwrap(),
        is_permanent: at < 2,
    };
    test(&guest, watch, std::array::from_fn(foreign));
}

#[test]
fn the_driver_is_called_only_in_the_relaxed_mode() {
    for seed in 0..8 {
        watched(seed, |guest, watch, streams| {
            let (mut random, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
            let before = watch.checker.calls();
            for _ in 0..600 {
                let stream = streams[random.usize(..2 + seed as usize % 3)];
                let bytes = random.usize(..1 << 16) >> random.u32(..10);
                // SAFETY: the streams outlive the guest, and do no work on its memory.
                unsafe {
                    match (random.u8(..5), random.choice(0..live.len())) {
                        (0, Some(at)) => guest.record_stream(live[at], stream).unwrap(),
                        (1 | 2, Some(at)) => guest.free(live.swap_remove(at)).unwrap(),
                        _ => live.push(guest.alloc(stream, bytes).unwrap()),
                    }
                }
            }
            live.into_iter().for_each(|pointer| guest.free(pointer).unwrap());
            let calls = watch.checker.calls() - before;
            assert_eq!(watch.relaxed_calls.load(Relaxed), calls, "seed {seed}");
        });
    }
}

#[test]
fn a_free_on_a_permanent_stream_leaves_the_mode_alone() {
    watched(0, |guest, watch, [permanent, ..]| {
        // SAFETY: the stream outlives the guest, and does no work on its memory.
        let alloc = |shift| unsafe { guest.alloc(permanent, 1usize << shift) }.unwrap();
        let live: Vec<_> = (0..20).map(alloc).collect();
        let before = watch.relaxations.load(Relaxed);
        live.into_iter().for_each(|pointer| guest.free(pointer).unwrap());
        assert_eq!(watch.relaxations.load(Relaxed), before);
    });
}
