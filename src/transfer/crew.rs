//! The process's helper threads for copies. They are started on first need and sleep when idle.
//!
//! The caller can do all the work itself and never waits for a helper to arrive, so busy, late or
//! missing helpers cost it nothing.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::process::{self, Backoff};

/// How long a helper stays awake for the next copy. Waking it takes about as long.
const LINGER: Duration = Duration::from_micros(200);

struct Job {
    /// Valid while the job is listed or `working` is above zero.
    work: &'static (dyn Fn() + Sync),
    seats: usize,
    working: Arc<AtomicUsize>,
}

struct Crew {
    jobs: Vec<Job>,
    threads: usize,
}

static CREW: Mutex<Crew> = Mutex::new(Crew { jobs: Vec::new(), threads: 0 });
static ARRIVAL: Condvar = Condvar::new();
/// The free seats of all jobs, for lingering helpers to watch without the lock.
static SEATS: AtomicUsize = AtomicUsize::new(0);

/// Runs `lead` here and `work` on up to `helpers` other threads, and returns when all have left it.
pub(super) fn assist<R>(helpers: usize, work: &(dyn Fn() + Sync), lead: impl FnOnce() -> R) -> R {
    if helpers == 0 {
        return lead();
    }
    let posted = Posted(Arc::default());
    // SAFETY: dropping `posted`, also in a panic, unlists the job and waits for its helpers.
    let lasting =
        unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
    let mut crew = CREW.lock();
    crew.jobs.push(Job { work: lasting, seats: helpers, working: posted.0.clone() });
    SEATS.fetch_add(helpers, Relaxed);
    let missing = helpers.saturating_sub(crew.threads);
    crew.threads += missing;
    drop(crew);
    ARRIVAL.notify_one();
    for _ in 0..missing {
        if let Err(error) = process::spawn("copy", serve) {
            CREW.lock().threads -= 1;
            log::warn!("copying with fewer threads: {error}");
        }
    }
    lead()
}

struct Posted(Arc<AtomicUsize>);

impl Drop for Posted {
    fn drop(&mut self) {
        let mut crew = CREW.lock();
        if let Some(index) = crew.jobs.iter().position(|job| Arc::ptr_eq(&job.working, &self.0)) {
            SEATS.fetch_sub(crew.jobs.remove(index).seats, Relaxed);
        }
        drop(crew);
        let mut backoff = Backoff::default();
        while self.0.load(Acquire) > 0 {
            backoff.pause();
        }
    }
}

struct Working(Arc<AtomicUsize>);

impl Drop for Working {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Release);
    }
}

fn serve() {
    loop {
        let (work, _working) = take_seat();
        // Each helper wakes two more, which keeps that cost off the caller.
        (0..SEATS.load(Relaxed).min(2)).for_each(|_| _ = ARRIVAL.notify_one());
        work();
    }
}

fn take_seat() -> (&'static (dyn Fn() + Sync), Working) {
    let since = Instant::now();
    loop {
        // A helper that is awake does not queue for the lock, where it might fall asleep.
        let mut crew = if SEATS.load(Relaxed) > 0 { CREW.try_lock() } else { None };
        if crew.is_none() && since.elapsed() > LINGER {
            ARRIVAL.wait_while(crew.insert(CREW.lock()), |_| SEATS.load(Relaxed) == 0);
        }
        // The job with the fewest helpers, so that copies at the same time share the crew.
        let open = crew.iter_mut().flat_map(|crew| &mut crew.jobs).filter(|job| job.seats > 0);
        if let Some(job) = open.min_by_key(|job| job.working.load(Relaxed)) {
            job.seats -= 1;
            SEATS.fetch_sub(1, Relaxed);
            job.working.fetch_add(1, Relaxed);
            return (job.work, Working(job.working.clone()));
        }
        drop(crew);
        thread::yield_now();
    }
}
