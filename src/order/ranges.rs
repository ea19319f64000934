//! A set of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::backend::Address;

/// Ranges that neither overlap nor touch: each one's end, by its start.
#[derive(Default)]
pub(crate) struct Ranges(BTreeMap<Address, Address>);

impl Ranges {
    pub(crate) fn insert(&mut self, Range { mut start, mut end }: Range<Address>) {
        if start == end {
            return;
        }
        while let Some((&first, &last)) =
            self.0.range(..=end).next_back().filter(|near| *near.1 >= start)
        {
            self.0.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        self.0.insert(start, end);
    }

    /// The parts of `range` that are in the set, last first.
    pub(crate) fn within(&self, range: &Range<Address>) -> impl Iterator<Item = Range<Address>> {
        let before_end = self.0.range(..range.end).rev();
        let parts = before_end.map(|(&start, &end)| start.max(range.start)..end.min(range.end));
        parts.take_while(|part| !part.is_empty())
    }

    pub(super) fn overlaps(&self, range: &Range<Address>) -> bool {
        self.within(range).next().is_some()
    }

    /// From the first address to the last, if there is any.
    pub(super) fn hull(&self) -> Option<Range<Address>> {
        Some(*self.0.first_key_value()?.0..*self.0.last_key_value()?.1)
    }
}

#[cfg(test)]
mod tests {
    use super::Ranges;

    #[test]
    fn it_agrees_with_a_flag_for_each_address() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let (mut ranges, mut flags) = (Ranges::default(), [false; 72]);
            for _ in 0..12 {
                let [added, asked] = [(); 2].map(|()| {
                    let start = random.usize(..64);
                    start..start + random.usize(..8)
                });
                ranges.insert(added.clone());
                flags[added].fill(true);
                let mut found: Vec<_> = ranges.within(&asked).flatten().collect();
                found.sort_unstable();
                assert_eq!(found, asked.filter(|&at| flags[at]).collect::<Vec<_>>());
            }
        }
    }
}
