//! Pages that the driver handles as one: what they are for, and where they count.

use std::fs::File;
use std::sync::Arc;

use parking_lot::Mutex;

use super::meter::{Charge, Meter};
use super::sizes::{Sizes, Tier};
use crate::backend::{Address, PageKind, Pages};
use crate::context::Context;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::memory) enum Purpose {
    /// It counts as in use as far as blocks cover it.
    Heap(Tier),
    /// It counts in full: it backs a growable or offloadable buffer, or a capture.
    Dedicated(Tier),
    /// It counts in full too, and other processes may have it.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    Shareable,
    /// It counts in the process that has made it.
    Received,
    /// It has the contents of an offloaded buffer.
    Offloaded,
}

impl Purpose {
    pub(super) fn tier(self) -> Tier {
        if self.kind() == PageKind::Host { Tier::Host } else { Tier::Device }
    }

    fn kind(self) -> PageKind {
        match self {
            Self::Heap(Tier::Device) | Self::Dedicated(Tier::Device) => PageKind::Device,
            Self::Heap(Tier::Host) | Self::Dedicated(Tier::Host) | Self::Offloaded => {
                PageKind::Host
            }
            Self::Shareable | Self::Received => PageKind::Exportable,
        }
    }
}

/// The bytes of a device's chunks and segments.
#[derive(Clone)]
pub(super) struct Meters {
    /// Those on the device that this process has made, and the part of them that is outside the heaps.
    pub(super) reserved: Arc<Meter>,
    pub(super) dedicated: Arc<Meter>,
    /// Likewise for those that have spilled.
    pub(super) spilled: Arc<Meter>,
    pub(super) dedicated_on_host: Arc<Meter>,
    pub(super) offloaded: Arc<Meter>,
    pub(super) received: Arc<Meter>,
}

impl Meters {
    pub(super) fn new(sizes: &Sizes) -> Self {
        let unbounded = || Meter::new("nothing", u64::MAX);
        Self {
            reserved: Meter::new("the memory limit", sizes.most_reserved()),
            dedicated: unbounded(),
            spilled: Meter::new("the spill limit", sizes.spill_limit),
            dedicated_on_host: unbounded(),
            offloaded: unbounded(),
            received: unbounded(),
        }
    }

    /// Where a chunk's pages count, and where it counts as in use.
    fn of(&self, purpose: Purpose) -> (&Arc<Meter>, Option<&Arc<Meter>>) {
        match purpose {
            Purpose::Heap(Tier::Device) => (&self.reserved, None),
            Purpose::Heap(Tier::Host) => (&self.spilled, None),
            Purpose::Dedicated(Tier::Device) | Purpose::Shareable => {
                (&self.reserved, Some(&self.dedicated))
            }
            Purpose::Dedicated(Tier::Host) => (&self.spilled, Some(&self.dedicated_on_host)),
            Purpose::Received => (&self.received, None),
            Purpose::Offloaded => (&self.offloaded, None),
        }
    }
}

/// Pages, and their part in a meter.
pub(super) type ChargedPages = (Box<dyn Pages>, Charge);

/// It lasts as long as it is mapped anywhere.
pub(in crate::memory) struct Chunk {
    /// `None` while the device sleeps, unless the chunk stays.
    pages: Mutex<Option<ChargedPages>>,
    pub(super) bytes: usize,
    pub(super) purpose: Purpose,
    _in_use: Option<Charge>,
}

impl Chunk {
    pub(super) fn create(
        context: &Context,
        meters: &Meters,
        bytes: usize,
        purpose: Purpose,
    ) -> Result<Arc<Self>> {
        let create = || context.driver.create_pages(bytes, purpose.kind());
        Self::over(meters.of(purpose).0.charge(bytes, create)?, meters, bytes, purpose)
    }

    pub(super) fn import(
        context: &Context,
        meters: &Meters,
        bytes: usize,
        descriptor: &File,
    ) -> Result<Arc<Self>> {
        let import = || context.driver.import_pages(descriptor, bytes);
        Self::over(meters.received.charge(bytes, import)?, meters, bytes, Purpose::Received)
    }

    pub(super) fn over(
        pages: ChargedPages,
        meters: &Meters,
        bytes: usize,
        purpose: Purpose,
    ) -> Result<Arc<Self>> {
        let (_, in_use) = meters.of(purpose);
        let pages = Mutex::new(Some(pages));
        let in_use = in_use.map(|meter| meter.charge(bytes, || Ok(()))).transpose()?;
        Ok(Arc::new(Self { pages, bytes, purpose, _in_use: in_use.map(|((), charge)| charge) }))
    }

    /// They then count as reserved, and no longer as in use.
    pub(super) fn into_pages(self) -> Option<ChargedPages> {
        self.pages.into_inner()
    }

    pub(super) fn kind(&self) -> PageKind {
        self.purpose.kind()
    }

    /// After a [release](Self::release), this makes new pages first.
    pub(super) fn map(
        &self,
        address: Address,
        context: &Context,
        meters: &Meters,
    ) -> Result<Box<dyn Send + Sync>> {
        let create = || context.driver.create_pages(self.bytes, self.kind());
        let mut pages = self.pages.lock();
        let (pages, _) = match &mut *pages {
            Some(pages) => pages,
            none => none.insert(meters.of(self.purpose).0.charge(self.bytes, create)?),
        };
        pages.map(address)
    }

    /// Gives its pages back. They are mapped nowhere.
    pub(super) fn release(&self) {
        *self.pages.lock() = None;
    }

    /// See [`Pages::freeze`].
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub(in crate::memory) fn freeze(&self, address: Address) -> Result<File> {
        self.pages.lock().as_ref().expect("shareable pages stay in a sleep").0.freeze(address)
    }
}
