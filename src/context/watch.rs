//! Wakes futures. One thread for the process polls the points that tasks wait for, while there are any.
//!
//! Host callbacks could do this too, but each stalls its stream, and one that blocks holds up the rest.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::point::Point;
use crate::error::Result;
use crate::process::{self, Backoff, life};

/// A stream's id, a count on it, and a ticket. So each stream's points lie together, in order.
type Key = (u64, u64, u64);

struct Watched {
    points: BTreeMap<Key, (Point, Waker)>,
    has_thread: bool,
    has_news: bool,
}

static WATCHED: Mutex<Watched> =
    Mutex::new(Watched { points: BTreeMap::new(), has_thread: false, has_news: false });
static ARRIVAL: Condvar = Condvar::new();

/// The thread ends after this long without a future.
const LINGER: Duration = Duration::from_secs(1);

/// A future's interest in a point. Dropping it withdraws the waker.
pub(crate) struct Watch {
    pub(crate) point: Point,
    key: Option<Key>,
}

impl Watch {
    pub(crate) fn new(point: Point) -> Self {
        Self { point, key: None }
    }

    pub(crate) fn poll(&mut self, context: &Context<'_>) -> Result<Poll<()>> {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        if self.point.is_done()? {
            return Ok(Poll::Ready(()));
        }
        let Point { timeline, count } = &self.point;
        let key =
            *self.key.get_or_insert_with(|| (timeline.id, *count, TICKETS.fetch_add(1, Relaxed)));
        let entry = (self.point.clone(), context.waker().clone());
        let mut watched = WATCHED.lock();
        if !watched.has_thread {
            process::spawn("watch", serve)?;
            watched.has_thread = true;
        }
        let replaced = watched.points.insert(key, entry);
        watched.has_news = true;
        drop(watched);
        ARRIVAL.notify_one();
        drop(replaced);
        Ok(Poll::Pending)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A waker may own a task, so it is dropped outside the lock.
        drop(self.key.and_then(|key| WATCHED.lock().points.remove(&key)));
    }
}

fn serve() {
    let mut backoff = Backoff::default();
    while life::is_running() {
        let mut watched = WATCHED.lock();
        ARRIVAL.wait_while_for(&mut watched, |watched| watched.points.is_empty(), LINGER);
        if watched.points.is_empty() {
            watched.has_thread = false;
            return;
        }
        let has_news = std::mem::take(&mut watched.has_news);
        drop(watched);
        if sweep() | has_news {
            backoff = Backoff::default();
        }
        backoff.pause();
    }
}

/// Wakes the tasks whose points have passed or failed, and tells whether there was one.
fn sweep() -> bool {
    let mut has_woken = false;
    let mut from = (0, 0, 0);
    loop {
        let next =
            WATCHED.lock().points.range(from..).next().map(|(&key, entry)| (key, entry.0.clone()));
        let Some((key, point)) = next else { return has_woken };
        if matches!(point.is_done(), Ok(false)) {
            from = (key.0 + 1, 0, 0);
            continue;
        }
        from = key;
        let removed = WATCHED.lock().points.remove(&key);
        if let Some((_, waker)) = removed {
            // One executor's panic must not leave the other futures asleep.
            _ = process::catch(|| waker.wake());
            has_woken = true;
        }
    }
}
