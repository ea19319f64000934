//! What a launch is held against before it is queued.

use super::module::KernelCore;
use crate::backend::{Arguments, Attributes, Grid, RawAccess, TensorMap};
use crate::error::{Error, Result};

/// Every GPU that has clusters can run those of this many blocks.
const MAX_CLUSTER: u64 = 8;

impl KernelCore {
    #[cold]
    fn refuse(&self, problem: String) -> Result<()> {
        Err(Error::invalid(format!("{self}: {problem}")))
    }

    #[inline]
    pub(super) fn check_grid(&self, grid: &Grid) -> Result<()> {
        if self.excesses(grid).contains(&true) { self.refuse_grid(grid) } else { Ok(()) }
    }

    /// Whether the grid, the block, the block's threads and its shared memory each exceed a limit.
    #[inline]
    fn excesses(&self, grid: &Grid) -> [bool; 4] {
        let (device, limits) = (&self.context.properties, &self.limits);
        let Grid { blocks, threads: threads @ [x, y, z], shared_memory } = *grid;
        let exceeds =
            |[x, y, z]: [u32; 3], most: [u32; 3]| (x > most[0]) | (y > most[1]) | (z > most[2]);
        [
            exceeds(blocks, device.max_grid),
            exceeds(threads, device.max_block),
            // A block without threads wraps round to the largest count.
            x.wrapping_mul(y).wrapping_mul(z).wrapping_sub(1) >= limits.max_threads,
            shared_memory > limits.max_shared_memory,
        ]
    }

    #[cold]
    fn refuse_grid(&self, grid: &Grid) -> Result<()> {
        let (device, limits) = (&self.context.properties, &self.limits);
        let Grid { blocks, threads, shared_memory } = *grid;
        self.refuse(match self.excesses(grid) {
            [true, ..] => {
                format!("a grid of {blocks:?} blocks exceeds the device's {:?}", device.max_grid)
            }
            [_, true, ..] => format!(
                "a block of {threads:?} threads exceeds the device's {:?}",
                device.max_block
            ),
            [.., true, _] => format!(
                "a block of {threads:?} threads is not within 1 to {} threads",
                limits.max_threads
            ),
            _ => format!(
                "{shared_memory} bytes of shared memory exceed the limit of {}",
                limits.max_shared_memory
            ),
        })
    }

    #[inline]
    pub(super) fn check_sizes(&self, arguments: &Arguments) -> Result<()> {
        match &self.parameter_sizes {
            Some(sizes) if !arguments.sizes().eq(sizes.iter().copied()) => {
                self.refuse_sizes(sizes, arguments)
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn refuse_sizes(&self, sizes: &[usize], arguments: &Arguments) -> Result<()> {
        let given: Vec<_> = arguments.sizes().collect();
        let wrong = given.iter().zip(sizes).position(|(given, size)| given != size);
        self.refuse(match wrong.filter(|_| given.len() == sizes.len()) {
            Some(index) => format!(
                "parameter {index} takes {} bytes, but its argument is a {} of {}",
                sizes[index],
                if arguments.value(index).is_some() { "value" } else { "pointer" },
                given[index]
            ),
            None => format!(
                "it takes {} arguments, of {sizes:?} bytes, but was given {}, of {given:?}",
                sizes.len(),
                given.len()
            ),
        })
    }

    pub(super) fn check_aliases(&self, arguments: &Arguments) -> Result<()> {
        match arguments.aliases().find(|alias| arguments.buffer(alias.1).is_none()) {
            Some((position, index)) => self.refuse(format!(
                "argument {position} is the same as argument {index}, which was not named as read or written"
            )),
            None => Ok(()),
        }
    }

    pub(super) fn check_tensor_map(
        &self,
        index: usize,
        map: &TensorMap,
        view: RawAccess,
    ) -> Result<()> {
        match map.problem(view.address, view.bytes) {
            Some(problem) => self.refuse(format!("the tensor map of argument {index}: {problem}")),
            None => Ok(()),
        }
    }

    /// The grid has passed its own check. `processors` are the stream's.
    pub(super) fn check_attributes(
        &self,
        grid: &Grid,
        attributes: Attributes,
        processors: u32,
    ) -> Result<()> {
        self.function.check_support(attributes)?;
        let count = |axes: [u32; 3]| axes.map(u64::from).into_iter().fold(1, u64::saturating_mul);
        let blocks = grid.blocks;
        if let Some(cluster) = attributes.cluster {
            if !(1..=MAX_CLUSTER).contains(&count(cluster)) {
                return self.refuse(format!(
                    "a cluster of {cluster:?} blocks is not within 1 to {MAX_CLUSTER} blocks"
                ));
            }
            if (0..3).any(|axis| !blocks[axis].is_multiple_of(cluster[axis])) {
                return self.refuse(format!(
                    "a grid of {blocks:?} blocks is not made of whole clusters of {cluster:?}"
                ));
            }
        }
        if attributes.is_cooperative {
            let most = u64::from(self.occupancy(grid)?) * u64::from(processors);
            if count(blocks) > most {
                return self.refuse(format!(
                    "a cooperative grid of {blocks:?} blocks exceeds the {most} that can run at once"
                ));
            }
        }
        Ok(())
    }

    pub(super) fn occupancy(&self, grid: &Grid) -> Result<u32> {
        self.context.health.check()?;
        self.function.occupancy(grid.threads.iter().product(), grid.shared_memory)
    }
}
