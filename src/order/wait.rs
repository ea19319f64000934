//! The waits between streams that an operation needs.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::history::History;
use super::operation::Operation;
use super::submit::Locked;
use crate::context::point::Point;
use crate::context::timeline::{Issue, RecordedEvent, Timeline};
use crate::error::Result;

pub(crate) struct Wait<'a> {
    pub(crate) point: Point,
    reason: &'static str,
    history: Option<&'a History>,
    mark: Option<RecordedEvent>,
}

/// The reason.
impl fmt::Display for Wait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason)?;
        let tag = self.history.and_then(|history| history.tag.as_ref());
        tag.map_or(Ok(()), |tag| f.write_str(" of ").and_then(|()| tag.fmt(f)))
    }
}

impl Timeline {
    /// What the operation has to wait for: each other stream's latest point, with its event.
    pub(crate) fn find_waits<'a>(
        &self,
        operation: &Operation<'_>,
        locked: &mut Locked<'a>,
    ) -> Result<Vec<Wait<'a>>> {
        let mut waits = Vec::new();
        let mut need = |point: &Point, reason, history| {
            if !point.has_passed() {
                waits.push(Wait { point: point.clone(), reason, history, mark: None });
            }
        };
        if let Some(point) = operation.after.filter(|point| point.timeline.id != self.id) {
            need(point, "an explicit wait", None);
        }
        for (history, write, uses) in locked.iter_mut() {
            uses.conflicts(self, *write, |point, reason| need(point, reason, Some(*history)));
        }
        if !waits.is_empty() {
            find_events(&mut waits)?;
        }
        Ok(waits)
    }

    /// Makes the waits that the stream has not made yet, and leaves those in `waits`. See Note
    /// [Waiting for ranks] for the events around them.
    pub(crate) fn insert_waits(
        &self,
        issue: &mut Issue,
        waits: &mut Vec<Wait<'_>>,
        is_among_ranks: bool,
    ) -> Result<()> {
        waits.retain(|wait| wait.mark.is_some() && !issue.has_awaited(&wait.point));
        let mut awaits_ranks = is_among_ranks;
        for Timeline { commons, context, .. } in waits.iter().map(|wait| &*wait.point.timeline) {
            if commons.meets_ranks.load(Relaxed) {
                awaits_ranks = true;
                if !Arc::ptr_eq(context, &self.context) {
                    context.health.expect_aborts();
                    self.context.health.depend_on(&context.health)?;
                }
            }
        }
        if awaits_ranks {
            self.commons.meets_ranks.store(true, Relaxed);
        }
        self.record_if_due(issue, awaits_ranks)?;
        for (wait, mark) in waits.iter().filter_map(|wait| Some((wait, wait.mark.as_ref()?))) {
            issue.open_stream().wait(&*mark.event)?;
            issue.note_awaited(wait.point.timeline.id, mark.count);
            self.commons.waits.fetch_add(1, Relaxed);
            log::trace!("{self}: waits for {}: {wait}", wait.point);
        }
        if is_among_ranks && !waits.is_empty() {
            issue.issued += 1;
            self.record(issue)?;
        }
        Ok(())
    }
}

/// Keeps each stream's latest point, and gets its event.
fn find_events(waits: &mut Vec<Wait<'_>>) -> Result<()> {
    waits.sort_by_key(|wait| (wait.point.timeline.id, std::cmp::Reverse(wait.point.count)));
    waits.dedup_by_key(|wait| wait.point.timeline.id);
    for wait in waits {
        wait.mark = wait.point.timeline.mark(wait.point.count)?;
    }
    Ok(())
}
