//! Free ranges of addresses: best fit, splitting and merging. Every allocator here is built on it.
#![forbid(unsafe_code)]

use std::cmp::Ordering;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::sorted::{Place, Sorted};
use crate::backend::Address;

/// The owner of a range that anyone may take.
pub(super) const NOBODY: u64 = 0;

/// What a free range remembers of its use. A part of a range remembers the same as the whole.
pub(super) trait Past: Clone + Default {
    /// Who may take the range. Ranges of two owners do not merge, unless one is [`NOBODY`].
    fn owner(&self) -> u64 {
        NOBODY
    }

    fn merge(&mut self, other: Self);
}

impl Past for () {
    fn merge(&mut self, (): Self) {}
}

/// A range's owner, size and start.
#[derive(Clone, Copy, PartialEq, Eq)]
struct BySize(u64, usize, Address);

impl Ord for BySize {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        other.lt(self).cmp(&self.lt(other))
    }
}

impl PartialOrd for BySize {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }

    /// Without the branches of a tuple's comparison, half of which a search would mispredict.
    #[inline]
    fn lt(&self, other: &Self) -> bool {
        let front = |key: &Self| u128::from(key.0) << 64 | key.1 as u128;
        front(self) < front(other) + u128::from(self.2 < other.2)
    }
}

#[derive(Default)]
pub(super) struct FreeRanges<P> {
    /// Each range's start and past, by its end, which stays when its front is taken.
    by_end: Sorted<Address, (Address, P)>,
    by_size: Sorted<BySize, ()>,
    /// No range reaches across these.
    borders: FxHashSet<Address>,
}

impl<P: Past> FreeRanges<P> {
    /// Keeps a segment that starts at `start` apart from the one before it.
    pub(super) fn add_border(&mut self, start: Address) {
        self.borders.insert(start);
    }

    pub(super) fn is_border(&self, address: Address) -> bool {
        self.borders.contains(&address)
    }

    /// Forgets a segment, all of which is one free range.
    pub(super) fn remove_segment(&mut self, segment: Range<Address>) {
        self.borders.remove(&segment.start);
        self.take(segment);
    }

    /// Frees `range`, and merges it with its neighbours.
    pub(super) fn insert(&mut self, Range { mut start, mut end }: Range<Address>, mut past: P) {
        if start == end {
            return;
        }
        let agree = |a: &P, b: &P| a.owner() == b.owner() || a.owner().min(b.owner()) == NOBODY;
        let mut place = self.by_end.seek(&start);
        while let Some((last, (_, before))) = self.by_end.get(place)
            && *last == start
        {
            if !agree(before, &past) || self.borders.contains(&start) {
                place = self.by_end.seek(&end);
                break;
            }
            let (first, before, next) = self.remove(place);
            past.merge(before);
            start = first;
            // Two neighbours of one range may have been kept apart.
            place = self.by_end.before(next).filter(|&at| self.ends_at(at, start)).unwrap_or(next);
        }
        while let Some(&(last, (first, ref after))) = self.by_end.get(place)
            && first == end
            && agree(after, &past)
            && !self.borders.contains(&end)
        {
            let (_, after, next) = self.remove(place);
            past.merge(after);
            end = last;
            place = next;
        }
        self.by_size.insert(BySize(past.owner(), end - start, start), ());
        self.by_end.insert_at(place, end, (start, past));
    }

    #[inline]
    fn ends_at(&self, place: Place, end: Address) -> bool {
        self.by_end.get(place).is_some_and(|(last, _)| *last == end)
    }

    /// Frees `range` without merging it.
    pub(super) fn insert_apart(&mut self, range: Range<Address>, past: P) {
        if !range.is_empty() {
            self.by_size.insert(BySize(past.owner(), range.len(), range.start), ());
            self.by_end.insert(range.end, (range.start, past));
        }
    }

    /// Gives the range's start and past, and the place of the next.
    #[inline]
    fn remove(&mut self, place: Place) -> (Address, P, Place) {
        let ((end, (start, past)), next) = self.by_end.remove_at(place);
        self.by_size.remove(&BySize(past.owner(), end - start, start));
        (start, past, next)
    }

    /// Takes `part` out of the one free range that has it all.
    pub(super) fn take(&mut self, part: Range<Address>) -> P {
        let place = self.by_end.seek(&part.end);
        let found = self.by_end.get_mut(place).filter(|(_, (first, _))| *first <= part.start);
        let &mut (end, (ref mut first, ref past)) = found.expect("it is free");
        let start = std::mem::replace(first, part.end);
        let owner = past.owner();
        self.by_size.remove(&BySize(owner, end - start, start));
        let past = if part.end == end {
            let ((_, (_, past)), _) = self.by_end.remove_at(place);
            past
        } else {
            self.by_size.insert(BySize(owner, end - part.end, part.end), ());
            past.clone()
        };
        if start < part.start {
            self.insert_apart(start..part.start, past.clone());
        }
        past
    }

    /// The ranges of `owner` that have `bytes`: the smallest first, and of those the lowest.
    #[inline]
    pub(super) fn fits(&self, owner: u64, bytes: usize) -> impl Iterator<Item = Range<Address>> {
        owned(self.by_size.upwards(&BySize(owner, bytes, 0)), owner)
    }

    /// The ranges of `owner`, the largest first.
    pub(super) fn largest(&self, owner: u64) -> impl Iterator<Item = Range<Address>> {
        owned(self.by_size.downwards(&BySize(owner, usize::MAX, Address::MAX)), owner)
    }

    /// Takes the front of the best fit among the ranges that have no owner.
    pub(super) fn cut(&mut self, bytes: usize) -> Option<(Range<Address>, P)> {
        let start = self.fits(NOBODY, bytes).next()?.start;
        Some((start..start + bytes, self.take(start..start + bytes)))
    }

    /// Those who own a range.
    pub(super) fn owners(&self) -> impl Iterator<Item = u64> {
        let next = |&owner: &u64| Some(self.by_size.upwards(&BySize(owner + 1, 0, 0)).next()?.0.0);
        std::iter::successors(Some(NOBODY), next).skip(1)
    }

    pub(super) fn ending_at(&self, end: Address) -> Option<(Range<Address>, &P)> {
        let (last, (start, past)) = self.by_end.get(self.by_end.seek(&end))?;
        (*last == end).then_some((*start..end, past))
    }

    /// The free ranges that touch `range`, which is not free itself.
    pub(super) fn neighbours(
        &self,
        range: &Range<Address>,
    ) -> impl Iterator<Item = (Range<Address>, &P)> {
        let after =
            self.by_end.upwards(&(range.end + 1)).next().filter(|after| after.1.0 == range.end);
        [Some(range.start), after.map(|after| after.0)]
            .into_iter()
            .filter_map(|end| self.ending_at(end?))
    }

    /// All ranges, by address.
    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (Range<Address>, &P)> {
        self.by_end.iter().map(|(end, (start, past))| (*start..*end, past))
    }
}

/// The ranges at the start of `entries` that are `owner`'s.
#[inline]
fn owned<'a>(
    entries: impl Iterator<Item = &'a (BySize, ())>,
    owner: u64,
) -> impl Iterator<Item = Range<Address>> {
    entries.map_while(move |&(BySize(by, bytes, start), ())| {
        (by == owner).then(|| start..start + bytes)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 96;
    const BORDERS: [Address; 2] = [40, 41];

    /// A bit for each free that has gone into a range.
    impl Past for u128 {
        fn merge(&mut self, other: Self) {
            *self |= other;
        }
    }

    /// The owner alone.
    impl Past for u64 {
        fn owner(&self) -> u64 {
            *self
        }

        fn merge(&mut self, other: Self) {
            *self = other.max(*self);
        }
    }

    /// The longest runs of free addresses between borders.
    fn runs(cells: &[Option<u128>]) -> Vec<Range<Address>> {
        let mut runs: Vec<Range<Address>> = Vec::new();
        for at in (0..SIZE).filter(|&at| cells[at].is_some()) {
            match runs.last_mut().filter(|run| run.end == at && !BORDERS.contains(&at)) {
                Some(run) => run.end += 1,
                None => runs.push(at..at + 1),
            }
        }
        runs
    }

    #[test]
    fn it_agrees_with_a_cell_for_each_address() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut free = FreeRanges::default();
            BORDERS.into_iter().for_each(|border| free.add_border(border));
            let (mut cells, mut live) = ([None; SIZE], vec![0..40, 40..41, 41..SIZE]);
            for step in 0..128 {
                if !live.is_empty() && random.bool() {
                    let range: Range<Address> = live.swap_remove(random.usize(..live.len()));
                    cells[range.clone()].fill(Some(1u128 << step));
                    free.insert(range, 1u128 << step);
                } else {
                    let bytes = random.usize(1..24);
                    let fits = runs(&cells).into_iter().filter(|run| run.len() >= bytes);
                    let best = fits.min_by_key(Range::len).map(|run| run.start..run.start + bytes);
                    let taken = free.cut(bytes);
                    assert_eq!(taken.clone().map(|taken| taken.0), best, "seed {seed}");
                    if let Some((range, past)) = taken {
                        let is_known = |cell: &mut Option<u128>| cell.take().unwrap() & past != 0;
                        assert!(cells[range.clone()].iter_mut().all(is_known), "seed {seed}");
                        live.push(range);
                    }
                }
                let ranges: Vec<_> = free.iter().map(|(range, _)| range).collect();
                assert_eq!(ranges, runs(&cells), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_range_takes_in_all_neighbours_that_were_kept_apart() {
        let mut free = FreeRanges::<u128>::default();
        for at in (0..120).filter(|&at| at != 70) {
            free.insert_apart(at..at + 1, 1 << at);
        }
        free.insert(70..71, 1 << 70);
        assert_eq!(free.iter().collect::<Vec<_>>(), [(0..120, &((1 << 120) - 1))]);
        assert_eq!(free.largest(NOBODY).map(|range| range.len()).collect::<Vec<_>>(), [120]);
    }

    #[test]
    fn ranges_of_two_owners_stay_apart() {
        let mut free = FreeRanges::<u64>::default();
        [(0..4, 7), (8..12, 9), (4..8, NOBODY)]
            .into_iter()
            .for_each(|(at, by)| free.insert(at, by));
        let ranges =
            |owner| free.fits(owner, 1).map(|fit| (fit.start, fit.end)).collect::<Vec<_>>();
        assert_eq!([NOBODY, 7, 9].map(ranges), [vec![], vec![(0, 8)], vec![(8, 12)]]);
        assert_eq!(free.owners().collect::<Vec<_>>(), [7, 9]);
    }
}
