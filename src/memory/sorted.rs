//! A sorted map for the allocator's path. One search gives a place, from which its neighbours can be read,
//! changed or removed. `BTreeMap` searches again for each, and that was half of an allocation's time.
#![forbid(unsafe_code)]

/// A leaf that outgrows this is halved, so no change moves more entries.
const LEAF_ENTRIES: usize = 32;

pub(super) struct Sorted<K, V> {
    /// There is at least one, and only a sole leaf may be empty.
    leaves: Vec<Vec<(K, V)>>,
}

/// Where an entry is, or the end of the last leaf. It holds until an entry is inserted or removed.
#[derive(Clone, Copy)]
pub(super) struct Place {
    leaf: usize,
    index: usize,
}

impl<K, V> Default for Sorted<K, V> {
    fn default() -> Self {
        Self { leaves: vec![Vec::new()] }
    }
}

impl<K: Ord, V> Sorted<K, V> {
    /// The place of the first key that is not below `key`.
    #[inline]
    pub(super) fn seek(&self, key: &K) -> Place {
        let others = &self.leaves[..self.leaves.len() - 1];
        let leaf = others.partition_point(|leaf| leaf[leaf.len() - 1].0 < *key);
        Place { leaf, index: self.leaves[leaf].partition_point(|entry| entry.0 < *key) }
    }

    #[inline]
    pub(super) fn get(&self, place: Place) -> Option<&(K, V)> {
        self.leaves[place.leaf].get(place.index)
    }

    /// A new key must keep the order.
    #[inline]
    pub(super) fn get_mut(&mut self, place: Place) -> Option<&mut (K, V)> {
        self.leaves[place.leaf].get_mut(place.index)
    }

    #[inline]
    pub(super) fn before(&self, Place { leaf, index }: Place) -> Option<Place> {
        if index > 0 {
            return Some(Place { leaf, index: index - 1 });
        }
        let leaf = leaf.checked_sub(1)?;
        Some(Place { leaf, index: self.leaves[leaf].len() - 1 })
    }

    /// `place` is the one that [`seek`](Self::seek) gives for `key`.
    #[inline]
    pub(super) fn insert_at(&mut self, place: Place, key: K, value: V) {
        let leaf = &mut self.leaves[place.leaf];
        leaf.insert(place.index, (key, value));
        if leaf.len() > LEAF_ENTRIES {
            let upper = leaf.split_off(LEAF_ENTRIES / 2);
            self.leaves.insert(place.leaf + 1, upper);
        }
    }

    /// For a key that is not there yet.
    #[inline]
    pub(super) fn insert(&mut self, key: K, value: V) {
        self.insert_at(self.seek(&key), key, value);
    }

    /// Gives the entry, and the place of the one that came after it.
    #[inline]
    pub(super) fn remove_at(&mut self, Place { leaf, index }: Place) -> ((K, V), Place) {
        let entry = self.leaves[leaf].remove(index);
        let left = self.leaves[leaf].len();
        let is_last = leaf + 1 == self.leaves.len();
        if left == 0 && self.leaves.len() > 1 {
            self.leaves.remove(leaf);
        }
        let next = if left == 0 && is_last {
            let leaf = self.leaves.len() - 1;
            Place { leaf, index: self.leaves[leaf].len() }
        } else if left > 0 && index == left && !is_last {
            Place { leaf: leaf + 1, index: 0 }
        } else {
            Place { leaf, index }
        };
        (entry, next)
    }

    /// For a key that is there.
    #[inline]
    pub(super) fn remove(&mut self, key: &K) {
        let (entry, _) = self.remove_at(self.seek(key));
        assert!(entry.0 == *key, "the key is not in the map");
    }

    /// The entries whose keys are not below `key`, upwards.
    #[inline]
    pub(super) fn upwards(&self, key: &K) -> impl Iterator<Item = &(K, V)> + use<'_, K, V> {
        let Place { leaf, index } = self.seek(key);
        self.leaves[leaf][index..].iter().chain(self.leaves[leaf + 1..].iter().flatten())
    }

    /// The entries whose keys are below `key`, downwards.
    pub(super) fn downwards(&self, key: &K) -> impl Iterator<Item = &(K, V)> + use<'_, K, V> {
        let Place { leaf, index } = self.seek(key);
        self.leaves[..leaf].iter().flatten().chain(&self.leaves[leaf][..index]).rev()
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = &(K, V)> {
        self.leaves.iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_btree_while_it_grows_to_many_leaves_and_empties() {
        for seed in 0..10 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut sorted = Sorted::default();
            let mut expected = BTreeMap::new();
            for step in 0..2400 {
                let key = random.u32(..1000);
                let is_growing = step % 1200 < 500;
                let next = expected.range(key..).next().map(|(&key, _)| key);
                if is_growing && next != Some(key) {
                    sorted.insert(key, step);
                    expected.insert(key, step);
                } else if let Some(next) = next.or(expected.keys().next_back().copied()) {
                    let (entry, after) = sorted.remove_at(sorted.seek(&next));
                    assert_eq!(Some(entry), expected.remove_entry(&next), "seed {seed}");
                    let after = sorted.get(after).map(|(key, value)| (key, value));
                    assert_eq!(after, expected.range(next..).next(), "seed {seed}");
                }
                let pair = |(&key, &value): (&u32, &i32)| (key, value);
                assert!(sorted.iter().copied().eq(expected.iter().map(pair)), "seed {seed}");
                assert!(sorted.upwards(&key).copied().eq(expected.range(key..).map(pair)));
                assert!(sorted.downwards(&key).copied().eq(expected.range(..key).rev().map(pair)));
            }
            assert_eq!(sorted.leaves, [[]], "seed {seed}");
        }
    }
}
