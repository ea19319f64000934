//! A race detector with vector clocks. It sees streams, events and addresses, and nothing of the
//! ordering layer. Work is judged as it is queued, so a race is found whatever order it runs in.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::backend::{Address, RawAccess};

/// For each stream, how many of its operations come before some moment.
#[derive(Clone, Default)]
pub(in super::super) struct Clock(FxHashMap<u64, u64>);

impl Clock {
    fn covers(&self, operation: &Operation) -> bool {
        self.0.get(&operation.stream).is_some_and(|&count| count >= operation.count)
    }

    fn join(&mut self, other: &Clock) {
        for (&stream, &count) in &other.0 {
            let known = self.0.entry(stream).or_default();
            *known = count.max(*known);
        }
    }
}

struct Operation {
    name: String,
    stream: u64,
    count: u64,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (operation {} of stream {:#x})", self.name, self.count, self.stream)
    }
}

/// A range of bytes that share their last accesses.
#[derive(Clone, Default)]
struct Segment {
    end: Address,
    write: Option<Arc<Operation>>,
    reads: Vec<Arc<Operation>>,
}

#[derive(Default)]
pub(in super::super) struct Detector {
    clocks: FxHashMap<u64, Clock>,
    /// What the host has seen complete, and so comes before all that it queues from now on.
    observed: Clock,
    segments: BTreeMap<Address, Segment>,
}

impl Detector {
    pub(in super::super) fn clock(&self, stream: u64) -> Clock {
        self.clocks.get(&stream).cloned().unwrap_or_default()
    }

    pub(in super::super) fn wait(&mut self, stream: u64, awaited: &Clock) {
        let clock = self.clocks.entry(stream).or_default();
        clock.join(awaited);
        let observed = &self.observed.0;
        clock.0.retain(|other, count| *other == stream || observed.get(other) < Some(count));
    }

    pub(super) fn observe(&mut self, clock: &Clock) {
        self.observed.join(clock);
    }

    /// The host never sees a lost device's work complete, but none of it touches memory any more.
    pub(in super::super) fn forget_stream(&mut self, stream: u64, is_lost: bool) {
        self.clocks.remove(&stream);
        if is_lost {
            self.observed.0.insert(stream, u64::MAX);
        }
    }

    pub(in super::super) fn forget_memory(&mut self, address: Address, bytes: usize) {
        self.split(address);
        self.split(address + bytes);
        while let Some((&start, _)) = self.segments.range(address..address + bytes).next() {
            self.segments.remove(&start);
        }
    }

    /// Forgets memory that is given back, or reports work on it that the host has not seen end.
    pub(in super::super) fn take_away(
        &mut self,
        address: Address,
        bytes: usize,
    ) -> Result<(), String> {
        self.split(address);
        let mut uses =
            (self.segments.range(address..address + bytes)).flat_map(|(start, segment)| {
                segment.write.iter().chain(&segment.reads).map(move |used| (start, used))
            });
        let report = uses.find(|(_, used)| !self.observed.covers(used)).map(|(start, used)| {
            format!(
                "use after free: the memory at {start:#x} is given back before {used} has ended"
            )
        });
        self.forget_memory(address, bytes);
        report.map_or(Ok(()), Err)
    }

    /// Counts an operation, or gives the report of its race with an earlier one.
    pub(in super::super) fn operation(
        &mut self,
        stream: u64,
        name: &str,
        accesses: &[RawAccess],
    ) -> Result<(), String> {
        let count = self.clocks.entry(stream).or_default().0.entry(stream).or_default();
        *count += 1;
        let operation = Arc::new(Operation { name: name.to_owned(), stream, count: *count });
        accesses.iter().try_for_each(|access| self.access(&operation, access))
    }

    fn access(&mut self, operation: &Arc<Operation>, access: &RawAccess) -> Result<(), String> {
        let range = access.address..access.address + access.bytes;
        self.cover(range.start, range.end);
        let (clock, observed) = (&self.clocks[&operation.stream], &self.observed);
        let is_ordered = |earlier: &Operation| clock.covers(earlier) || observed.covers(earlier);
        let verb = if access.write { "writes" } else { "reads" };
        for (start, segment) in self.segments.range_mut(range) {
            let report = |problem: &str, earlier: &Operation, did: &str| {
                let bytes = segment.end - start;
                format!(
                    "{problem}: {operation} {verb} {bytes} bytes at {start:#x} that {earlier} {did}"
                )
            };
            if let Some(write) = segment.write.as_ref().filter(|write| !is_ordered(write)) {
                return Err(report("race", write, "writes, with no wait between them"));
            }
            if access.write {
                if let Some(read) = segment.reads.iter().find(|read| !is_ordered(read)) {
                    return Err(report("race", read, "reads, with no wait between them"));
                }
                segment.reads.clear();
                segment.write = Some(operation.clone());
            } else {
                segment.reads.retain(|read| !is_ordered(read));
                segment.reads.push(operation.clone());
            }
        }
        Ok(())
    }

    /// Makes whole segments cover exactly `start..end`.
    fn cover(&mut self, start: Address, end: Address) {
        if start == end || self.segments.get(&start).is_some_and(|segment| segment.end == end) {
            return;
        }
        self.split(start);
        self.split(end);
        let mut at = start;
        while at < end {
            let next = self.segments.range(at..end).next().map_or(end, |(&next, _)| next);
            at = self.segments.entry(at).or_insert(Segment { end: next, ..Segment::default() }).end;
        }
    }

    fn split(&mut self, at: Address) {
        if let Some((_, before)) = self.segments.range_mut(..at).next_back()
            && before.end > at
        {
            let after = before.clone();
            before.end = at;
            self.segments.insert(at, after);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ: RawAccess = RawAccess { address: 100, bytes: 50, write: false };
    const WRITE: RawAccess = RawAccess { address: 140, bytes: 50, write: true };

    #[test]
    fn unordered_conflicts_name_both_operations() {
        for (first, second) in [(WRITE, READ), (READ, WRITE), (WRITE, WRITE)] {
            let mut detector = Detector::default();
            detector.operation(1, "first", &[first]).unwrap();
            let report = detector.operation(2, "second", &[second]).unwrap_err();
            assert!(report.starts_with("race: second (operation 1 of stream 0x2)"), "{report}");
            assert!(report.contains("at 0x8c that first (operation 1 of stream 0x1)"), "{report}");
        }
    }

    #[test]
    fn reads_and_neighbours_do_not_conflict() {
        let mut detector = Detector::default();
        detector.operation(1, "a", &[READ]).unwrap();
        assert_eq!(detector.operation(2, "b", &[READ]), Ok(()));
        assert_eq!(
            detector.operation(3, "c", &[RawAccess::write(150, 8), RawAccess::write(92, 8)]),
            Ok(())
        );
    }

    #[test]
    fn waits_order_transitively_but_only_what_came_before_the_event() {
        let mut detector = Detector::default();
        detector.operation(1, "early", &[WRITE]).unwrap();
        let event = detector.clock(1);
        detector.operation(1, "late", &[RawAccess::write(500, 4)]).unwrap();
        detector.wait(2, &event);
        detector.wait(3, &detector.clock(2));
        assert_eq!(detector.operation(3, "reader", &[READ]), Ok(()));
        assert!(detector.operation(3, "reader", &[RawAccess::read(500, 4)]).is_err());
    }

    #[test]
    fn the_host_orders_what_it_has_seen_complete() {
        let mut detector = Detector::default();
        detector.operation(1, "writer", &[WRITE]).unwrap();
        detector.observe(&detector.clock(1));
        assert_eq!(detector.operation(2, "reader", &[READ]), Ok(()));
    }

    #[test]
    fn only_a_lost_streams_work_ends_with_it() {
        for is_lost in [false, true] {
            let mut detector = Detector::default();
            detector.operation(1, "writer", &[WRITE]).unwrap();
            detector.forget_stream(1, is_lost);
            assert_eq!(detector.operation(2, "reader", &[READ]).is_ok(), is_lost);
        }
    }

    #[test]
    fn memory_goes_back_only_once_the_host_has_seen_its_work_end() {
        for (access, is_seen) in [(READ, false), (WRITE, false), (WRITE, true)] {
            let mut detector = Detector::default();
            detector.operation(1, "copy", &[access]).unwrap();
            if is_seen {
                detector.observe(&detector.clock(1));
            }
            assert_eq!(detector.take_away(0, 100), Ok(()));
            assert_eq!(detector.take_away(145, 100).is_ok(), is_seen);
        }
    }
}
