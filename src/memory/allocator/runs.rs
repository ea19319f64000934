//! The memory that a device has from the driver, by address.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::addresses::Addresses;
use super::chunk::{Chunk, Meters, Purpose};
use super::meter::Charge;
use crate::backend::{Address, Allocation, PageKind};
use crate::context::Context;
use crate::error::Result;

/// Addresses that are backed as one. The fields are in the order in which they must go.
pub(super) struct Run {
    pub(super) bytes: usize,
    mapping: Option<Box<dyn Send + Sync>>,
    pub(super) chunk: Option<Arc<Chunk>>,
}

/// The fields are in the order in which they must go.
pub(super) struct Runs {
    runs: BTreeMap<Address, Run>,
    pub(super) addresses: Addresses,
    pub(super) meters: Meters,
    context: Arc<Context>,
}

impl Runs {
    /// `span` is the memory limit in whole pages.
    pub(super) fn new(context: Arc<Context>, span: usize, meters: Meters) -> Self {
        let addresses = Addresses::new(context.clone(), span);
        Self { runs: BTreeMap::new(), addresses, meters, context }
    }

    /// Takes back addresses with what is mapped there, which no work uses any more.
    pub(super) fn unreserve(&mut self, range: Range<Address>) {
        self.unmap(range.clone());
        self.addresses.free(range);
    }

    pub(super) fn unmap(&mut self, range: Range<Address>) {
        while let Some((&start, _)) = self.runs.range(range.clone()).next() {
            self.runs.remove(&start);
        }
    }

    /// Backs `range` with one new chunk.
    pub(super) fn back(&mut self, range: Range<Address>, purpose: Purpose) -> Result<()> {
        let chunk = Chunk::create(&self.context, &self.meters, range.len(), purpose)?;
        self.map(range.start, chunk)
    }

    /// Backs the addresses from `start` with `chunk`.
    pub(super) fn map(&mut self, start: Address, chunk: Arc<Chunk>) -> Result<()> {
        let mut run = Run { bytes: chunk.bytes, mapping: None, chunk: Some(chunk) };
        run.map(start, &self.context, &self.meters)?;
        self.runs.insert(start, run);
        Ok(())
    }

    /// Puts `chunk` in the place of the one at `start`, which is as long, and gives that. A failure changes
    /// nothing, or else loses the device.
    pub(super) fn replace(&mut self, start: Address, chunk: Arc<Chunk>) -> Result<Arc<Chunk>> {
        let old = self.remove(start).chunk.clone().expect("the run has pages");
        let Err(error) = self.map(start, chunk) else { return Ok(old) };
        match self.map(start, old) {
            Ok(()) => Err(error),
            Err(error) => Err(self.context.health.lose_by("could not put pages back: ", error)),
        }
    }

    /// What the chunk that starts at `start` is for.
    pub(super) fn purpose_at(&self, start: Address) -> Option<Purpose> {
        Some(self.runs.get(&start)?.chunk.as_ref()?.purpose)
    }

    pub(super) fn add_segment(
        &mut self,
        bytes: usize,
        segment: (Box<dyn Allocation>, Charge),
    ) -> Range<Address> {
        let address = segment.0.address();
        self.runs.insert(address, Run { bytes, mapping: Some(Box::new(segment)), chunk: None });
        address..address + bytes
    }

    /// The runs that start in `range`.
    pub(super) fn starting_in(
        &self,
        range: Range<Address>,
    ) -> impl DoubleEndedIterator<Item = (Range<Address>, &Run)> {
        self.runs.range(range).map(|(&start, run)| (start..start + run.bytes, run))
    }

    /// Dropping the result gives its memory back.
    pub(super) fn remove(&mut self, start: Address) -> Run {
        self.runs.remove(&start).expect("the run was found")
    }

    /// Gives back the pages that lie on the device and that no other process may have. Their runs are remembered.
    pub(super) fn release_all(&mut self) {
        let is_released = |run: &Run| run.kind() == PageKind::Device;
        self.runs.values_mut().filter(|run| is_released(run)).for_each(|run| run.mapping = None);
        let released = self.runs.values().filter(|run| is_released(run));
        released.flat_map(|run| &run.chunk).for_each(|chunk| chunk.release());
    }

    /// Backs all runs again, or none.
    pub(super) fn restore_all(&mut self) -> Result<()> {
        let mut runs = self.runs.iter_mut();
        let restored =
            runs.try_for_each(|(&start, run)| run.map(start, &self.context, &self.meters));
        restored.inspect_err(|_| self.release_all())
    }
}

impl Run {
    pub(super) fn kind(&self) -> PageKind {
        self.chunk.as_ref().map_or(PageKind::Device, |chunk| chunk.kind())
    }

    fn map(&mut self, start: Address, context: &Context, meters: &Meters) -> Result<()> {
        if let (Some(chunk), None) = (&self.chunk, &self.mapping) {
            self.mapping = Some(chunk.map(start, context, meters)?);
        }
        Ok(())
    }
}
