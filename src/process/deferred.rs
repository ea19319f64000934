//! Drops that cannot be done where they happen, such as in a callback.
//!
//! The next call of the library, on any thread, does them. That caller has nothing to do with them,
//! so it hands those that may wait for the device to another thread, and waits for it only briefly.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use parking_lot::Mutex;

use super::life;

/// Most such drops find nothing to wait for, and are over well within this time.
const PATIENCE: Duration = Duration::from_millis(100);
/// With this many drops waiting for the device, further ones stay in the list until one ends.
const MOST_THREADS: usize = 8;

/// Whether dropping a value can wait for the device.
#[derive(Clone, Copy)]
pub(crate) enum Blocking {
    Never,
    Maybe,
}

type Value = Box<dyn Send>;

struct Lists {
    quick: Vec<Value>,
    blocking: VecDeque<Value>,
    threads: usize,
}

static LISTS: Mutex<Lists> =
    Mutex::new(Lists { quick: Vec::new(), blocking: VecDeque::new(), threads: 0 });
static HAS_ANY: AtomicBool = AtomicBool::new(false);

fn change<R>(change: impl FnOnce(&mut Lists) -> R) -> R {
    let mut lists = LISTS.lock();
    let result = change(&mut lists);
    HAS_ANY.store(!lists.quick.is_empty() || !lists.blocking.is_empty(), Relaxed);
    result
}

#[cold]
pub(crate) fn push(blocking: Blocking, value: Value) {
    change(|lists| match blocking {
        Blocking::Never => lists.quick.push(value),
        Blocking::Maybe => lists.blocking.push_back(value),
    });
}

/// Does the deferred drops. Call with no lock held.
#[inline]
pub(crate) fn run() {
    #[cold]
    fn run_all() {
        let (quick, needs_thread) = change(|lists| {
            let needs_thread = !lists.blocking.is_empty() && lists.threads < MOST_THREADS;
            lists.threads += usize::from(needs_thread);
            (mem::take(&mut lists.quick), needs_thread)
        });
        drop(quick);
        if needs_thread {
            let (running, ended) = mpsc::channel::<()>();
            match super::spawn("drop", move || drop((run_blocking(), running))) {
                Ok(()) => _ = ended.recv_timeout(PATIENCE),
                Err(_) => run_blocking(),
            }
        }
    }
    if HAS_ANY.load(Relaxed) {
        run_all();
    }
}

fn run_blocking() {
    let next = |lists: &mut Lists| {
        let value = life::is_running().then(|| lists.blocking.pop_front()).flatten();
        lists.threads -= usize::from(value.is_none());
        value
    };
    while let Some(value) = change(next) {
        if let Err(message) = super::catch(|| drop(value)) {
            log::error!("a deferred drop panicked: {message}");
        }
    }
}

/// Drops a value that may own a long chain of others that come here too, without recursing. The
/// outermost call drops them all.
pub(crate) fn drop_flat(value: Value) {
    thread_local! {
        // Without a destructor, so that it works in those of other thread-locals.
        static WAITING: RefCell<ManuallyDrop<Option<Vec<Value>>>> =
            const { RefCell::new(ManuallyDrop::new(None)) };
    }
    /// Ends the outermost call, also after a panic.
    struct Outermost;
    impl Drop for Outermost {
        fn drop(&mut self) {
            drop(WAITING.with_borrow_mut(|waiting| waiting.take()));
        }
    }
    let is_nested = WAITING.with_borrow(|waiting| waiting.is_some());
    WAITING.with_borrow_mut(|waiting| waiting.get_or_insert_default().push(value));
    if !is_nested {
        let _outermost = Outermost;
        while let Some(value) = WAITING.with_borrow_mut(|waiting| waiting.as_mut()?.pop()) {
            drop(value);
        }
    }
}
