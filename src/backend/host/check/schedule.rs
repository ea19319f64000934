//! Runs queued work only when something waits for it, in an order drawn from a seed.
//!
//! A waiter runs its own worker and what that worker waits for, so a consumer that lacks a wait overtakes
//! its producer. By the seed, steps of other workers are mixed in.
//!
//! Callbacks are the exception, as a program may block in one or wait for one by its own means. Each
//! runs on a thread, and is waited for only during [`PATIENCE`]. One that nothing waits for is run
//! once the program has left the backend alone for that long, or after [`MOST_DELAYS`] times as long
//! if it never does. Only then does timing affect the order.
//!
//! A worker that waits for other ranks makes all of their work run, in any order.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};

use super::super::worker::{Command, Head, Position, Rendezvous, Worker};
use crate::error::Result;
use crate::process;

const PATIENCE: Duration = Duration::from_millis(250);
const MOST_DELAYS: u32 = 8;

pub(super) struct Schedule {
    state: Mutex<State>,
}

struct State {
    random: Rng,
    /// The chance, in 8, that a step is followed by one of an unrelated worker.
    mixing: u8,
    active: Vec<Arc<Worker>>,
    callbacks: VecDeque<Position>,
    is_watched: bool,
    was_visited: bool,
}

impl Schedule {
    pub(super) fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mixing = [0, 1, 4, 6][random.u8(..4) as usize];
        let (active, callbacks) = Default::default();
        let state =
            State { random, mixing, active, callbacks, is_watched: false, was_visited: false };
        Self { state: Mutex::new(state) }
    }

    fn visit(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.was_visited = true;
        state
    }

    pub(super) fn activate(&self, worker: &Arc<Worker>) {
        let mut state = self.visit();
        if !state.active.iter().any(|active| Arc::ptr_eq(active, worker)) {
            state.active.retain(|worker| !matches!(worker.head(), Head::Empty));
            state.active.push(worker.clone());
        }
    }

    pub(super) fn finish(&self, target: &Position) {
        let mut state = self.visit();
        while !target.is_done() {
            if let Some(obstacle) = advance(&mut state, target) {
                MutexGuard::unlocked(&mut state, || match obstacle {
                    Obstacle::Callback(running) => running.wait(),
                    // A rank that queues its call in the meantime posts nothing until it is run.
                    Obstacle::Ranks(rendezvous) => rendezvous.wait_for(Duration::from_millis(1)),
                });
            }
        }
    }

    /// Takes some steps, or none, so that a program that polls gets there in the end.
    pub(super) fn poll(&self, target: &Position) -> bool {
        let mut state = self.state.lock();
        for _ in 0..[0, 0, 0, 0, 1, 2, 8, 64][state.random.u8(..8) as usize] {
            if target.is_done() || advance(&mut state, target).is_some() {
                break;
            }
        }
        target.is_done()
    }

    pub(super) fn run_any(&self) -> bool {
        let mut state = self.state.lock();
        let is_ready = |worker: &&Arc<Worker>| matches!(worker.head(), Head::Ready);
        let ready: Vec<_> = state.active.iter().filter(is_ready).cloned().collect();
        state.random.choice(ready).map(|worker| step(&mut state, worker)).is_some()
    }

    pub(super) fn expect_callback(self: &Arc<Self>, position: Position) -> Result<()> {
        let mut state = self.visit();
        if !state.is_watched {
            let schedule = Arc::downgrade(self);
            process::spawn("check", move || watch(&schedule))?;
            state.is_watched = true;
        }
        state.callbacks.retain(|callback| !callback.is_done());
        state.callbacks.push_back(position);
        Ok(())
    }
}

impl Drop for Schedule {
    /// Lanes that wait for each other would keep each other alive.
    fn drop(&mut self) {
        for worker in &self.state.get_mut().active {
            while worker.pop().is_some() {}
        }
    }
}

enum Obstacle {
    Callback(Position),
    Ranks(Arc<dyn Rendezvous>),
}

/// Takes one step towards `target`, or gives what stands in the way.
fn advance(state: &mut MutexGuard<'_, State>, target: &Position) -> Option<Obstacle> {
    if state.random.u8(..8) < state.mixing && !state.active.is_empty() {
        let count = state.active.len() as u64;
        let index = state.random.u64(..count) as usize;
        let worker = state.active[index].clone();
        if matches!(worker.head(), Head::Ready) {
            step(state, worker);
            return None;
        }
    }
    let mut worker = target.worker.clone();
    loop {
        match worker.head() {
            Head::Waiting(awaited) => worker = awaited.worker,
            Head::Running(running) => return Some(Obstacle::Callback(running)),
            Head::Rendezvous(rendezvous) => {
                MutexGuard::unlocked(state, || rendezvous.run_ranks());
                return (!rendezvous.is_over()).then_some(Obstacle::Ranks(rendezvous));
            }
            Head::Ready | Head::Empty => break,
        }
    }
    step(state, worker);
    None
}

fn step(state: &mut MutexGuard<'_, State>, worker: Arc<Worker>) {
    match worker.pop() {
        Some(command @ Command::Callback(_)) => {
            let Head::Running(running) = worker.head() else {
                unreachable!("a command was just popped")
            };
            let callback = Arc::new(Mutex::new(Some(command)));
            let run = move || callback.lock().take().into_iter().for_each(|it| worker.execute(it));
            match process::spawn("callback", run.clone()) {
                Ok(()) => MutexGuard::unlocked(state, || running.wait_for(PATIENCE)),
                Err(_) => MutexGuard::unlocked(state, run),
            }
        }
        Some(command) => worker.execute(command),
        None => {}
    }
}

/// Runs the callbacks that the program may be waiting for.
fn watch(schedule: &Weak<Schedule>) {
    let mut delays = 0;
    loop {
        thread::sleep(PATIENCE);
        let Some(schedule) = schedule.upgrade() else { return };
        let mut state = schedule.state.lock();
        if std::mem::take(&mut state.was_visited) && delays < MOST_DELAYS {
            delays += 1;
            continue;
        }
        delays = 0;
        for callback in state.callbacks.clone() {
            while !callback.is_done() && advance(&mut state, &callback).is_none() {}
        }
        state.callbacks.retain(|callback| !callback.is_done());
        if state.callbacks.is_empty() {
            state.is_watched = false;
            return;
        }
    }
}
