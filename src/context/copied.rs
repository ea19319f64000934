//! Counts of the bytes that copies move.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::backend::Route;

#[derive(Default)]
pub(crate) struct CopiedBytes([AtomicU64; Route::ALL.len()]);

impl CopiedBytes {
    #[inline]
    pub(crate) fn add(&self, route: Route, bytes: u64) {
        self.0[route as usize].fetch_add(bytes, Relaxed);
    }

    pub(crate) fn get(&self, route: Route) -> u64 {
        self.0[route as usize].load(Relaxed)
    }

    /// The routes that anything has taken, with their bytes.
    pub(crate) fn totals(&self) -> Vec<(Route, u64)> {
        let totals = Route::ALL.into_iter().map(|route| (route, self.get(route)));
        totals.filter(|&(_, bytes)| bytes > 0).collect()
    }
}
