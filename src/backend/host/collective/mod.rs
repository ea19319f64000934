//! Collectives among the host devices of one process.
//!
//! Ranks share no memory. A rank's stream posts copies of its input, waits for the others' posts, and
//! writes its output from them. Every call waits for all that take part, a send too, which is the
//! most that NCCL may do: a program that could deadlock there does so here.

mod hub;
mod reduce;

use std::slice;
use std::sync::Arc;

pub(super) use hub::{Meeting, new_id};

use self::hub::{Hub, Letter, Topic};
use super::device::HostDevice;
use super::queue::HostQueue;
use crate::backend::{Collective, CollectiveCall, Link, Membership, Queue, Touch, own};
use crate::config::check::Live;
use crate::error::Result;

pub(super) struct HostLink {
    hub: Arc<Hub>,
    rank: u32,
    size: u32,
    _live: Option<Live>,
}

impl HostLink {
    pub(super) fn join(device: &HostDevice, member: &Membership) -> Result<Option<Self>> {
        let Membership { rank, size, .. } = *member;
        let link = |hub| Self { hub, rank, size, _live: device.count("communicator") };
        Ok(Hub::join(member, device.checking.as_ref())?.map(link))
    }

    /// The ranks that a call posts to and those that it waits for, with the topics.
    fn partners(&self, kind: Collective) -> [Vec<(u32, Topic)>; 2] {
        let Collective::Transfer { to, from } = kind else {
            return [(); 2].map(|()| (0..self.size).map(|rank| (rank, Topic::Share)).collect());
        };
        [(from, to), (to, from)].map(|(asking, carrying)| {
            let values = carrying.map(|rank| (rank, Topic::Values));
            values.into_iter().chain(asking.map(|rank| (rank, Topic::Request))).collect()
        })
    }
}

impl Link for HostLink {
    unsafe fn issue(&self, queue: &dyn Queue, call: &CollectiveCall) -> Result<()> {
        let (queue, rank, CollectiveCall { kind, input, output }) =
            (own::<HostQueue>(queue), self.rank, *call);
        let [addressees, senders] = self.partners(kind);
        let hub = self.hub.clone();
        queue.submit("collective", "collective", &[input], move || {
            // SAFETY: the caller vouches for the input while this runs.
            hub.post(rank, &addressees, unsafe { copy_of(input) }?);
            Ok(())
        })?;
        let meeting = Arc::new(Meeting { hub: self.hub.clone(), rank, senders });
        queue.meet(meeting.clone())?;
        queue.submit("collective", "collective", &[output], move || {
            let letters = meeting.collect()?;
            // SAFETY: the caller vouches for the output while this runs.
            let output =
                unsafe { slice::from_raw_parts_mut(output.address as *mut u8, output.bytes) };
            deliver(kind, rank, &letters, output);
            Ok(())
        })
    }

    fn check(&self) -> Result<()> {
        // Work that misses a rank loses its device by itself.
        Ok(())
    }

    fn abort(&self) {
        self.hub.leave(self.rank);
    }

    fn close(&self) {
        self.hub.leave(self.rank);
    }
}

unsafe fn copy_of(input: Touch) -> Result<Letter, String> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(input.bytes).map_err(|cause| format!("a collective: {cause}"))?;
    // SAFETY: the caller vouches for the range.
    bytes.extend(unsafe { slice::from_raw_parts(input.address as *const u8, input.bytes) });
    Ok(Arc::new(bytes))
}

/// Writes a rank's output from the letters that it has waited for.
fn deliver(kind: Collective, rank: u32, letters: &[Letter], output: &mut [u8]) {
    match kind {
        Collective::AllReduce(number, reduction) => {
            reduce::run((number, reduction), letters, 0, output)
        }
        Collective::ReduceScatter(number, reduction) => {
            reduce::run((number, reduction), letters, rank as usize * output.len(), output);
        }
        Collective::Broadcast { root } => output.copy_from_slice(&letters[root as usize]),
        Collective::AllGather => {
            let parts = output.chunks_mut(letters[0].len().max(1));
            parts.zip(letters).for_each(|(part, letter)| part.copy_from_slice(letter));
        }
        Collective::Transfer { from: Some(_), .. } => output.copy_from_slice(&letters[0]),
        Collective::Transfer { from: None, .. } => {}
    }
}
