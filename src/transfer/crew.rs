//! The process's helper threads for copies. They are started on first need and sleep when idle.
//!
//! The caller always does the work too and never waits for a helper to arrive, so busy, late or
//! missing helpers cost it nothing.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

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

/// Runs `work` here and on up to `helpers` other threads at once, and returns when all have left it.
pub(super) fn run(helpers: usize, work: &(dyn Fn() + Sync)) {
    if helpers == 0 {
        return work();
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
    work();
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
    let mut crew = CREW.lock();
    loop {
        // The job with the fewest helpers, so that copies at the same time share the crew.
        let open = crew.jobs.iter_mut().filter(|job| job.seats > 0);
        let Some(job) = open.min_by_key(|job| job.working.load(Relaxed)) else {
            ARRIVAL.wait(&mut crew);
            continue;
        };
        job.seats -= 1;
        job.working.fetch_add(1, Relaxed);
        let (work, working) = (job.work, Working(job.working.clone()));
        let seats_left = SEATS.fetch_sub(1, Relaxed) - 1;
        MutexGuard::unlocked(&mut crew, || {
            // Each helper wakes two more, which keeps that cost off the caller.
            (0..seats_left.min(2)).for_each(|_| _ = ARRIVAL.notify_one());
            work();
            drop(working);
            let since = Instant::now();
            while SEATS.load(Relaxed) == 0 && since.elapsed() < LINGER {
                thread::yield_now();
            }
        });
    }
}
