//! Values that are held until work on some streams is done, such as memory that was dropped in use.
//!
//! No stream waits for them, so a stalled stream holds back only those that it uses itself.

use std::collections::BTreeMap;

use super::point::{Point, Points};
use crate::error::Result;

/// A stream's id, a count on it, and a serial number. So each stream's points lie together, in order.
type Key = (u64, u64, u64);

const STREAMS_A_CALL: usize = 4;

pub(crate) struct Pending<T> {
    /// Each value is listed under the last of its points.
    values: BTreeMap<Key, (Points, T)>,
    pushed: u64,
    resume: Key,
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self { values: BTreeMap::new(), pushed: 0, resume: (0, 0, 0) }
    }
}

impl<T> Pending<T> {
    /// Holds `value` until all of `points` have passed. It comes straight back if they have.
    #[must_use]
    pub(crate) fn push(&mut self, points: Points, value: T) -> Option<T> {
        points.iter().for_each(Point::request_event);
        self.pushed += 1;
        self.list(self.pushed, points, value)
    }

    fn list(&mut self, serial: u64, mut points: Points, value: T) -> Option<T> {
        points.retain(|point| !point.has_passed());
        let Some(last) = points.last() else { return Some(value) };
        self.values.insert((last.timeline.id, last.count, serial), (points, value));
        None
    }

    /// Gives `sink` the values whose work is done, or was that of a device that is lost.
    pub(crate) fn take_done(&mut self, sink: impl FnMut(T)) -> Result<()> {
        self.resume = (0, 0, 0);
        self.take(usize::MAX, sink)
    }

    /// Like [`take_done`](Self::take_done), at a cost that does not grow with the number of streams
    /// that are behind. Each call goes on where the last one stopped.
    pub(crate) fn take_some(&mut self, sink: impl FnMut(T)) -> Result<()> {
        self.take(STREAMS_A_CALL, sink)
    }

    fn take(&mut self, mut streams: usize, mut sink: impl FnMut(T)) -> Result<()> {
        let mut from = std::mem::take(&mut self.resume);
        while let Some((&key, (points, _))) = self.values.range(from..).next() {
            if streams == 0 {
                self.resume = from;
                break;
            }
            match points.last() {
                Some(point) if point.is_lost() => point.drain(),
                Some(point) if !point.is_done()? => {
                    (from, streams) = ((key.0 + 1, 0, 0), streams - 1);
                    continue;
                }
                _ => {}
            }
            let (mut points, value) = self.values.remove(&key).expect("it was just found");
            points.pop();
            from = points.iter().fold(key, |from, next| from.min((next.timeline.id, 0, 0)));
            self.list(key.2, points, value).into_iter().for_each(&mut sink);
        }
        Ok(())
    }

    /// The oldest of the values that `fit`, if there are at least `least` of those.
    pub(crate) fn take_oldest(
        &mut self,
        least: usize,
        fits: impl Fn(&T) -> bool,
    ) -> Option<(Points, T)> {
        let fitting = || self.values.iter().filter(|(_, (_, value))| fits(value));
        fitting().nth(least - 1)?;
        let key = *fitting().min_by_key(|(key, _)| key.2)?.0;
        self.values.remove(&key)
    }

    /// How many values have been pushed in all.
    pub(crate) fn pushed(&self) -> u64 {
        self.pushed
    }

    /// The points that the values still wait for.
    pub(crate) fn points(&self) -> impl Iterator<Item = &Point> {
        self.values.values().flat_map(|(points, _)| points)
    }

    /// Waits for all the work, whatever fails, and gives the values.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(&mut self.values).into_values().map(|(points, value)| {
            points.iter().for_each(Point::drain);
            value
        })
    }
}
