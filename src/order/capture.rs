//! Ordering inside a capture.
//!
//! A capture leaves the real histories alone. It collects what is read and written, for each replay
//! to declare, and orders its own branches by a shadow of each history.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::history::{Access, History, Resource};
use super::operation::Operation;
use crate::backend::{RawGraph, Route};
use crate::context::copied::CopiedBytes;
use crate::context::point::Point;
use crate::context::timeline::{Role, Timeline};
use crate::error::{Error, ErrorKind, Result};

pub(crate) struct Capture {
    /// `None` once the capture has ended.
    state: Mutex<Option<State>>,
    pub(crate) copied: CopiedBytes,
}

#[derive(Default)]
struct State {
    /// The origin, then its forks, each with the count up to which it was joined.
    branches: Vec<(Arc<Timeline>, u64)>,
    /// By the address of the real history.
    used: FxHashMap<usize, Used>,
    /// What was allocated during the capture, by size.
    temporaries: FxHashMap<usize, Vec<Arc<dyn Any + Send + Sync>>>,
    kept: Vec<Arc<dyn Any + Send + Sync>>,
    first_failure: Option<Error>,
}

struct Used {
    /// Its place in the order of first use, in which a graph frees: unlike addresses, it is repeatable.
    rank: usize,
    resource: Arc<dyn Resource>,
    write: bool,
    shadow: History,
}

/// A finished capture, with all that it touches.
pub(crate) struct Captured {
    pub(crate) graph_exec: Box<dyn RawGraph>,
    /// Each resource, and whether it is written.
    pub(crate) resources: Vec<(Arc<dyn Resource>, bool)>,
    /// The bytes that its copies move.
    pub(crate) copied: Vec<(Route, u64)>,
    _kept: Vec<Arc<dyn Any + Send + Sync>>,
}

fn key(history: &History) -> usize {
    std::ptr::from_ref(history).addr()
}

fn ended() -> Error {
    Error::capture("it has ended, and its streams take no more work")
}

impl State {
    fn add(&mut self, access: &Access<'_>) {
        let rank = self.used.len();
        let used = self.used.entry(key(access.history)).or_insert_with(|| Used {
            rank,
            resource: access.owner.share(),
            write: false,
            shadow: History::new(access.history.context.clone(), access.history.tag.clone()),
        });
        used.write |= access.write;
    }
}

impl Capture {
    /// Starts a capture on a new stream of `parent`'s device, and gives that stream.
    pub(crate) fn begin(parent: &Timeline) -> Result<(Arc<Self>, Arc<Timeline>)> {
        let state = Mutex::new(Some(State::default()));
        let capture = Arc::new(Self { state, copied: CopiedBytes::default() });
        let origin = capture.new_branch(parent)?;
        origin.raw()?.0.begin_capture()?;
        capture.with(|state| state.branches.push((origin.clone(), 0)))?;
        Ok((capture, origin))
    }

    fn new_branch(self: &Arc<Self>, sibling: &Timeline) -> Result<Arc<Timeline>> {
        sibling.context.health.check()?;
        let (raw, role) = (sibling.context.driver.create_stream(0)?, Role::Capturing(self.clone()));
        Ok(Timeline::new(sibling.context.clone(), sibling.commons.clone(), raw, role))
    }

    fn with<R>(&self, change: impl FnOnce(&mut State) -> R) -> Result<R> {
        self.state.lock().as_mut().map(change).ok_or_else(ended)
    }

    /// A branch that starts at `start`.
    pub(crate) fn fork(self: &Arc<Self>, start: &Point) -> Result<Arc<Timeline>> {
        let branch = self.new_branch(&start.timeline)?;
        self.with(|state| {
            branch.order(Operation::named(&"fork").after(start), &mut [], |_| Ok(()))?;
            state.branches.push((branch.clone(), 0));
            Ok(branch)
        })?
    }

    /// Notes that another branch has waited for `point`.
    pub(crate) fn joined(&self, point: &Point) -> Result<()> {
        self.with(|state| {
            let found = state.branches.iter_mut().find(|branch| branch.0.id == point.timeline.id);
            found.into_iter().for_each(|(_, joined)| *joined = point.count.max(*joined));
        })
    }

    /// Makes the graph own `value`.
    pub(crate) fn keep(&self, value: Arc<dyn Any + Send + Sync>) -> Result<()> {
        self.with(|state| {
            if !state.kept.iter().any(|kept| Arc::ptr_eq(kept, &value)) {
                state.kept.push(value.clone());
            }
        })
    }

    /// Makes the graph own and write `block`, which was allocated for it.
    pub(crate) fn adopt<R: Resource + 'static>(&self, block: &Arc<R>, bytes: usize) -> Result<()> {
        self.with(|state| {
            state.add(&Access::new(block, true));
            state.temporaries.entry(bytes).or_default().push(block.clone());
        })
    }

    /// An adopted block of this size that the captured code has dropped.
    pub(crate) fn reuse<R: Resource + 'static>(&self, bytes: usize) -> Result<Option<Arc<R>>> {
        // Ours are the references in `used` and in `temporaries`.
        let is_dropped = |block: &&Arc<dyn Any + Send + Sync>| Arc::strong_count(block) == 2;
        self.with(|state| {
            state.temporaries.get(&bytes)?.iter().find(is_dropped)?.clone().downcast().ok()
        })
    }

    pub(crate) fn collect<R>(
        &self,
        accesses: &[Access<'_>],
        order: impl FnOnce(&mut [Access<'_>]) -> Result<R>,
    ) -> Result<R> {
        self.with(|state| {
            accesses.iter().for_each(|access| state.add(access));
            let shadow = |access: &Access<'_>| &state.used[&key(access.history)].shadow;
            let mut shadows: SmallVec<[_; 6]> = accesses
                .iter()
                .map(|access| Access { history: shadow(access), ..*access })
                .collect();
            let result = order(&mut shadows);
            drop(shadows);
            // After the driver's failure the recording cannot be trusted; after our refusal it can.
            if let Err(error) = &result
                && matches!(error.kind(), ErrorKind::Driver { .. } | ErrorKind::Exhausted { .. })
            {
                state.first_failure.get_or_insert_with(|| error.clone());
            }
            result
        })?
    }

    /// Ends the capture and closes its streams, whatever state it is in.
    pub(crate) fn finish(&self) -> Result<Captured> {
        let State { branches, used, kept, mut first_failure, .. } =
            self.state.lock().take().ok_or_else(ended)?;
        let origin = &branches[0].0;
        for (branch, joined) in &branches[1..] {
            let end = branch.end();
            if *joined < end.count {
                first_failure
                    .get_or_insert(Error::capture("a fork was not joined after its last work"));
            }
            // The driver ends a capture cleanly only with every branch joined to its origin.
            if let Err(error) =
                origin.order(Operation::named(&"join").after(&end), &mut [], |_| Ok(()))
            {
                first_failure.get_or_insert(error);
            }
        }
        let graph_exec = origin.raw().and_then(|(raw, _)| raw.end_capture());
        branches.iter().for_each(|(branch, _)| branch.close());
        let mut used: Vec<_> = used.into_values().collect();
        used.sort_unstable_by_key(|used| used.rank);
        first_failure.map_or(Ok(()), Err)?;
        let resources = used.into_iter().map(|used| (used.resource, used.write)).collect();
        Ok(Captured {
            graph_exec: graph_exec?,
            resources,
            copied: self.copied.totals(),
            _kept: kept,
        })
    }
}
