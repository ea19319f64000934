//! A stream's queue of work, and the thread that works it off.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::collective::Meeting;
use super::device::Core;
use crate::error::Result;
use crate::process;

/// A producer waits when this many items are queued, as it does with a GPU's launch queue.
pub(super) const QUEUE_LIMIT: u64 = 4096;

/// Work that touches device memory. An error is a fault, which loses the device.
pub(super) type Work = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

pub(super) enum Item {
    Work(Work),
    /// Bookkeeping, done even on a lost device.
    Chore(Box<dyn FnOnce() + Send>),
    /// Users' code, which may block.
    Callback(Box<dyn FnOnce() + Send>),
    Wait(Position),
    Meet(Arc<Meeting>),
}

/// The first `count` items of a lane.
#[derive(Clone)]
pub(super) struct Position {
    pub(super) lane: Arc<Lane>,
    pub(super) count: u64,
}

impl Position {
    pub(super) fn is_done(&self) -> bool {
        self.lane.state.lock().done >= self.count
    }

    pub(super) fn wait(&self) {
        let mut state = self.lane.state.lock();
        self.lane.progress.wait_while(&mut state, |state| state.done < self.count);
    }

    fn check_intact(&self) -> Result<()> {
        let is_intact = self.lane.state.lock().intact >= self.count;
        if is_intact { Ok(()) } else { self.lane.core.health.check_not_lost() }
    }

    pub(super) fn wait_for(&self, time: Duration) {
        let mut state = self.lane.state.lock();
        self.lane.progress.wait_while_for(&mut state, |state| state.done < self.count, time);
    }
}

/// What stands at the front of a lane.
pub(super) enum Head {
    Empty,
    Ready,
    /// An item is running, and ends at this position.
    Running(Position),
    Waiting(Position),
    Meeting(Arc<Meeting>),
}

pub(super) struct Lane {
    core: Arc<Core>,
    state: Mutex<State>,
    arrival: Condvar,
    progress: Condvar,
}

#[derive(Default)]
struct State {
    items: VecDeque<Item>,
    pushed: u64,
    done: u64,
    /// How many of those were done before the device was lost, and so not skipped.
    intact: u64,
    has_thread: bool,
    closed: bool,
}

impl Lane {
    pub(super) fn new(core: Arc<Core>) -> Arc<Self> {
        let (arrival, progress) = (Condvar::new(), Condvar::new());
        Arc::new(Self { core, state: Mutex::default(), arrival, progress })
    }

    pub(super) fn end(self: &Arc<Self>) -> Position {
        Position { lane: self.clone(), count: self.state.lock().pushed }
    }

    pub(super) fn push(self: &Arc<Self>, item: Item) -> Position {
        let mut state = self.state.lock();
        state.items.push_back(item);
        state.pushed += 1;
        self.arrival.notify_one();
        Position { lane: self.clone(), count: state.pushed }
    }

    pub(super) fn ensure_thread(self: &Arc<Self>) -> Result<()> {
        let mut state = self.state.lock();
        if !state.has_thread {
            let lane = self.clone();
            process::spawn("stream", move || lane.serve())?;
            state.has_thread = true;
        }
        Ok(())
    }

    /// The thread ends once the queued work is done.
    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.arrival.notify_one();
    }

    fn serve(&self) {
        loop {
            let mut state = self.state.lock();
            self.arrival.wait_while(&mut state, |state| state.items.is_empty() && !state.closed);
            let Some(item) = state.items.pop_front() else { return };
            drop(state);
            self.execute(item);
        }
    }

    pub(super) fn head(self: &Arc<Self>) -> Head {
        let state = self.state.lock();
        if state.pushed - state.done > state.items.len() as u64 {
            return Head::Running(Position { lane: self.clone(), count: state.done + 1 });
        }
        let awaited = match state.items.front() {
            None => return Head::Empty,
            Some(Item::Wait(position)) => position.clone(),
            Some(Item::Meet(meeting)) if !meeting.is_over() => {
                return Head::Meeting(meeting.clone());
            }
            Some(_) => return Head::Ready,
        };
        drop(state);
        if awaited.is_done() { Head::Ready } else { Head::Waiting(awaited) }
    }

    pub(super) fn pop(&self) -> Option<Item> {
        self.state.lock().items.pop_front()
    }

    /// Runs the item that was last popped.
    pub(super) fn execute(&self, item: Item) {
        match item {
            Item::Work(work) => self.core.run(|| work()),
            Item::Chore(chore) => chore(),
            Item::Callback(callback) => self.core.run(|| {
                callback();
                Ok(())
            }),
            Item::Meet(meeting) => meeting.wait_for(Duration::MAX),
            Item::Wait(position) => {
                position.wait();
                // What follows would pass off the results of skipped work as good.
                if let Err(error) = position.check_intact() {
                    self.core
                        .health
                        .lose(format!("it waited for work that was never done: {error}"));
                }
            }
        }
        let mut state = self.state.lock();
        state.done += 1;
        state.intact += u64::from(!self.core.health.is_lost());
        drop(state);
        self.progress.notify_all();
    }

    /// Gives up on an item that could not be started.
    pub(super) fn fail(&self, cause: String) {
        self.execute(Item::Work(Arc::new(move || Err(cause.clone()))));
    }
}
