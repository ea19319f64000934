//! The worker of a stream: its queue of commands, and the thread that runs them.
//!
//! The thread starts with the first command that needs one, so a stream that gets no work costs none.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::executor::Executor;
use crate::error::Result;
use crate::process;

/// A producer waits when this many commands are queued, as it does with a GPU's launch queue.
pub(super) const QUEUE_LIMIT: u64 = 4096;

/// Work that touches device memory. An error is a fault, which loses the device.
pub(super) type Work = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

/// A wait for other ranks.
pub(super) trait Rendezvous: Send + Sync {
    fn is_over(&self) -> bool;
    fn wait_for(&self, time: Duration);
    /// In checking mode, runs the ranks' work until the wait is over or none is ready.
    fn run_ranks(&self);
}

pub(super) enum Command {
    Work(Work),
    /// Bookkeeping, done even on a lost device.
    Bookkeeping(Box<dyn FnOnce() + Send>),
    /// Users' code, which may block.
    Callback(Box<dyn FnOnce() + Send>),
    Wait(Position),
    Rendezvous(Arc<dyn Rendezvous>),
}

/// The first `count` commands of a worker.
#[derive(Clone)]
pub(super) struct Position {
    pub(super) worker: Arc<Worker>,
    pub(super) count: u64,
}

impl Position {
    pub(super) fn is_done(&self) -> bool {
        self.worker.state.lock().done >= self.count
    }

    pub(super) fn wait(&self) {
        let mut state = self.worker.state.lock();
        self.worker.progress.wait_while(&mut state, |state| state.done < self.count);
    }

    fn check_intact(&self) -> Result<()> {
        let is_intact = self.worker.state.lock().intact >= self.count;
        if is_intact { Ok(()) } else { self.worker.executor.health.check_not_lost() }
    }

    pub(super) fn wait_for(&self, time: Duration) {
        let mut state = self.worker.state.lock();
        self.worker.progress.wait_while_for(&mut state, |state| state.done < self.count, time);
    }
}

/// What stands at the front of a worker.
pub(super) enum Head {
    Empty,
    Ready,
    /// A command is running, and ends at this position.
    Running(Position),
    Waiting(Position),
    Rendezvous(Arc<dyn Rendezvous>),
}

pub(super) struct Worker {
    executor: Arc<Executor>,
    state: Mutex<State>,
    arrival: Condvar,
    progress: Condvar,
}

#[derive(Default)]
struct State {
    commands: VecDeque<Command>,
    pushed: u64,
    done: u64,
    /// How many of those were done before the device was lost, and so not skipped.
    intact: u64,
    has_thread: bool,
    closed: bool,
}

impl Worker {
    pub(super) fn new(executor: Arc<Executor>) -> Arc<Self> {
        let (arrival, progress) = (Condvar::new(), Condvar::new());
        Arc::new(Self { executor, state: Mutex::default(), arrival, progress })
    }

    pub(super) fn end(self: &Arc<Self>) -> Position {
        Position { worker: self.clone(), count: self.state.lock().pushed }
    }

    pub(super) fn push(self: &Arc<Self>, command: Command) -> Position {
        let mut state = self.state.lock();
        state.commands.push_back(command);
        state.pushed += 1;
        self.arrival.notify_one();
        Position { worker: self.clone(), count: state.pushed }
    }

    pub(super) fn ensure_thread(self: &Arc<Self>) -> Result<()> {
        let mut state = self.state.lock();
        if !state.has_thread {
            let worker = self.clone();
            process::spawn("stream", move || worker.serve())?;
            state.has_thread = true;
        }
        Ok(())
    }

    pub(super) fn has_thread(&self) -> bool {
        self.state.lock().has_thread
    }

    /// The thread ends once the queued work is done.
    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.arrival.notify_one();
    }

    fn serve(&self) {
        loop {
            let mut state = self.state.lock();
            self.arrival.wait_while(&mut state, |state| state.commands.is_empty() && !state.closed);
            let Some(command) = state.commands.pop_front() else { return };
            drop(state);
            self.execute(command);
        }
    }

    pub(super) fn head(self: &Arc<Self>) -> Head {
        let state = self.state.lock();
        if state.pushed - state.done > state.commands.len() as u64 {
            return Head::Running(Position { worker: self.clone(), count: state.done + 1 });
        }
        let awaited = match state.commands.front() {
            None => return Head::Empty,
            Some(Command::Wait(position)) => position.clone(),
            Some(Command::Rendezvous(rendezvous)) if !rendezvous.is_over() => {
                return Head::Rendezvous(rendezvous.clone());
            }
            Some(_) => return Head::Ready,
        };
        drop(state);
        if awaited.is_done() { Head::Ready } else { Head::Waiting(awaited) }
    }

    pub(super) fn pop(&self) -> Option<Command> {
        self.state.lock().commands.pop_front()
    }

    /// Runs the command that was last popped.
    pub(super) fn execute(&self, command: Command) {
        match command {
            Command::Work(work) => self.executor.run(|| work()),
            Command::Bookkeeping(task) => task(),
            Command::Callback(callback) => self.executor.run(|| {
                callback();
                Ok(())
            }),
            Command::Rendezvous(rendezvous) => rendezvous.wait_for(Duration::MAX),
            Command::Wait(position) => {
                position.wait();
                // What follows would pass off the results of skipped work as good.
                if let Err(error) = position.check_intact() {
                    self.executor.health.lose_by("it waited for work that was never done: ", error);
                }
            }
        }
        let mut state = self.state.lock();
        state.done += 1;
        state.intact += u64::from(!self.executor.health.is_lost());
        drop(state);
        self.progress.notify_all();
    }
}
