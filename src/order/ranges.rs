//! A set of addresses.

use std::ops::Range;

use rangemap::RangeSet;
use smallvec::SmallVec;

use crate::backend::Address;

/// Ranges in rising order, of which none is empty.
pub(super) type Parts = SmallVec<[Range<Address>; 2]>;

/// Any range may be given, also an empty one.
pub(super) enum Ranges {
    /// Most sets are this simple, and need no allocation.
    One(Range<Address>),
    Many(RangeSet<Address>),
}

impl Default for Ranges {
    fn default() -> Self {
        Self::One(0..0)
    }
}

impl Ranges {
    pub(super) fn insert(&mut self, range: Range<Address>) {
        match self {
            _ if range.is_empty() => {}
            Self::One(one) if Range::is_empty(one) => *one = range,
            Self::One(one) if range.start <= one.end && one.start <= range.end => {
                *one = one.start.min(range.start)..one.end.max(range.end);
            }
            Self::One(one) => *self = Self::Many(RangeSet::from([one.clone(), range])),
            Self::Many(many) => many.insert(range),
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, range: &Range<Address>) {
        if !self.overlaps(range) {
            return;
        }
        match self {
            Self::One(one) if range.start <= one.start => one.start = range.end.min(one.end),
            Self::One(one) if range.end >= one.end => one.end = range.start,
            Self::One(one) => {
                *self = Self::Many(RangeSet::from([one.start..range.start, range.end..one.end]));
            }
            Self::Many(many) => many.remove(range.clone()),
        }
    }

    pub(super) fn overlaps(&self, range: &Range<Address>) -> bool {
        match self {
            Self::One(one) => !common(one, range).is_empty(),
            Self::Many(many) => !range.is_empty() && many.overlaps(range),
        }
    }

    /// The parts of `range` that are in the set.
    pub(super) fn within(&self, range: &Range<Address>) -> Parts {
        match self {
            _ if !self.overlaps(range) => Parts::new(),
            Self::One(one) => Parts::from_iter([common(one, range)]),
            Self::Many(many) => many.overlapping(range).map(|part| common(part, range)).collect(),
        }
    }

    /// From the first address to the last.
    pub(super) fn hull(&self) -> Range<Address> {
        match self {
            Self::One(one) => one.clone(),
            Self::Many(many) => match (many.first(), many.last()) {
                (Some(first), Some(last)) => first.start..last.end,
                _ => 0..0,
            },
        }
    }

    /// How many ranges there are, of which no two touch.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::One(one) => usize::from(!Range::is_empty(one)),
            Self::Many(many) => many.len(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

fn common(a: &Range<Address>, b: &Range<Address>) -> Range<Address> {
    a.start.max(b.start)..a.end.min(b.end)
}

#[cfg(test)]
mod tests {
    use super::Ranges;

    #[test]
    fn it_agrees_with_a_flag_for_each_address() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let mut ranges = Ranges::default();
            let mut flags = [false; 48];
            for _ in 0..12 {
                let [changed, asked] = [(); 2].map(|()| {
                    let start = random.usize(..32);
                    start..start + random.usize(..16)
                });
                let is_added = random.bool();
                if is_added {
                    ranges.insert(changed.clone());
                } else {
                    ranges.remove(&changed);
                }
                flags[changed].fill(is_added);
                let found: Vec<_> = ranges.within(&asked).into_iter().flatten().collect();
                assert_eq!(ranges.overlaps(&asked), !found.is_empty());
                assert_eq!(found, asked.filter(|&at| flags[at]).collect::<Vec<_>>());
                assert_eq!(
                    ranges.len(),
                    flags.split(|set| !set).filter(|run| !run.is_empty()).count()
                );
            }
        }
    }
}
