//! Launching the user's kernels.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::module::{Kernel, KernelCore};
use crate::backend::{Grid, RawStream};
use crate::error::{Error, Result};
use crate::memory::{DeviceSlice, DeviceView, DeviceViewMut};
use crate::order::Operation;
use crate::process::entry::api;
use crate::stream::{Operands, Stream};

/// A launch, being put together. See [`Stream::launch`].
#[must_use = "nothing is queued until `run`"]
pub struct Launch<'a> {
    stream: &'a Stream,
    kernel: &'a Arc<KernelCore>,
    grid: Grid,
    operands: Operands<'a>,
    has_aliases: bool,
}

impl Stream {
    /// Starts a launch. Name each of the kernel's arguments in order, as read, written or a value,
    /// then [`run`](Launch::run) it.
    ///
    /// ```
    /// # use gpu_device_manager::{Backend, Config, GpuDeviceManager};
    /// use gpu_device_manager::kernel::{Grid, Kernel, Module};
    /// # let gpu = GpuDeviceManager::new(Config::default());
    /// # let device = gpu.device(0)?;
    /// # let stream = device.default_stream()?;
    /// const SOURCE: &str = r#"extern "C" __global__ void halve(float* x, unsigned n) {
    ///     unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    ///     if (i < n) x[i] /= 2;
    /// }"#;
    /// let halve = match gpu.backend()? {
    ///     Backend::Host => Kernel::from_closure(&device, "halve", |call| {
    ///         Ok(call.write::<f32>(0)?.iter_mut().for_each(|x| *x /= 2.0))
    ///     })?,
    ///     // SAFETY: the source is ours.
    ///     _ => unsafe { Module::compile(&device, SOURCE, &[]) }?.kernel("halve")?,
    /// };
    /// let mut x = stream.upload(&[2.0f32, 6.0])?;
    /// // SAFETY: these are the kernel's arguments, and it stays below `n`.
    /// unsafe { stream.launch(&halve, Grid::linear(2)).write(&mut x).value(2u32).run() }?;
    /// assert_eq!(*stream.download(&x)?.wait()?, [1.0, 3.0]);
    /// # Ok::<(), gpu_device_manager::Error>(())
    /// ```
    #[inline]
    pub fn launch<'a>(&'a self, kernel: &'a Kernel, grid: Grid) -> Launch<'a> {
        Launch {
            stream: self,
            kernel: &kernel.0,
            grid,
            operands: Operands::default(),
            has_aliases: false,
        }
    }
}

impl<'a> Launch<'a> {
    /// The next argument is a pointer to `slice`, which the kernel reads.
    #[inline]
    pub fn read<T: Pod>(&mut self, slice: &'a DeviceSlice<T>) -> &mut Self {
        self.operands.push(slice.region(), false);
        self
    }

    /// The next argument is a pointer to `slice`, which the kernel writes and may read.
    #[inline]
    pub fn write<T: Pod>(&mut self, slice: &'a mut DeviceSlice<T>) -> &mut Self {
        self.operands.push(slice.region(), true);
        self
    }

    /// Like [`read`](Self::read), and takes the view itself, so that it needs no variable of its own.
    #[inline]
    pub fn read_view<T: Pod>(&mut self, view: DeviceView<'a, T>) -> &mut Self {
        self.operands.push(view.into_region(), false);
        self
    }

    /// Like [`write`](Self::write), and takes the view itself.
    #[inline]
    pub fn write_view<T: Pod>(&mut self, view: DeviceViewMut<'a, T>) -> &mut Self {
        self.operands.push(view.into_region(), true);
        self
    }

    /// The next argument is the same pointer as the argument of this `index`, counted from 0, and the
    /// kernel only reads through it. That one is a buffer, and may come later. This is how a kernel
    /// with an input and an output runs in place: `.same_as(1).write(&mut x)`.
    pub fn same_as(&mut self, index: usize) -> &mut Self {
        self.operands.arguments.push_alias(index);
        self.has_aliases = true;
        self
    }

    /// Ends a chain of calls with a launch that a variable can keep, to add to it or to run it later
    /// or often. It takes the arguments with it.
    ///
    /// ```
    /// # use gpu_device_manager::{Backend, Config, GpuDeviceManager};
    /// # use gpu_device_manager::kernel::{Grid, Kernel};
    /// # let gpu = GpuDeviceManager::new(Config::default().backend(Backend::Host));
    /// # let stream = gpu.device(0)?.default_stream()?;
    /// # let add = Kernel::from_closure(&stream.device(), "add", |call| {
    /// #     Ok(call.write::<u32>(1)?[0] += call.read::<u32>(0)?[0])
    /// # })?;
    /// let (x, mut sum) = (stream.upload(&[1u32, 2])?, stream.alloc_zeroed::<u32>(1)?);
    /// let mut launch = stream.launch(&add, Grid::linear(1)).read_view(x.slice(1..)?).build();
    /// launch.write(&mut sum);
    /// for _ in 0..3 {
    ///     // SAFETY: these are the kernel's arguments.
    ///     unsafe { launch.run() }?;
    /// }
    /// assert_eq!(*stream.download(&sum)?.wait()?, [6]);
    /// # Ok::<(), gpu_device_manager::Error>(())
    /// ```
    pub fn build(&mut self) -> Launch<'a> {
        Launch { operands: std::mem::take(&mut self.operands), ..*self }
    }

    /// The next argument is `value`.
    #[inline]
    pub fn value<T: Pod>(&mut self, value: T) -> &mut Self {
        self.operands.arguments.push_value(bytemuck::bytes_of(&value));
        self
    }

    /// Queues the kernel. A grid beyond the limits of the device or the kernel is an error.
    ///
    /// # Safety
    /// The arguments are the ones that the kernel declares. It stays within the named slices, writes
    /// only those named as written, and has no race between its own threads.
    #[inline]
    #[track_caller]
    pub unsafe fn run(&mut self) -> Result<()> {
        // SAFETY: the caller vouches for the kernel.
        api("launch", || unsafe { self.submit() })
    }

    unsafe fn submit(&mut self) -> Result<()> {
        let (target, kernel) = (self.stream.target(), &**self.kernel);
        target.timeline.context.check_owner(&kernel.context, false)?;
        if self.excesses().contains(&true) {
            return Err(self.refusal());
        }
        let (arguments, accesses) = (&self.operands.arguments, self.operands.accesses());
        if self.has_aliases
            && let Some((position, index)) =
                arguments.aliases().find(|alias| arguments.buffer(alias.1).is_none())
        {
            return Err(Error::invalid(format!(
                "{kernel}: argument {position} is the same as argument {index}, which was not named as read or written"
            )));
        }
        if self.grid.blocks.contains(&0) {
            return target.check(accesses);
        }
        if let Some(capture) = target.capture {
            capture.keep(self.kernel)?;
        }
        // SAFETY: every buffer among the arguments is declared, and the caller vouches for the rest.
        let launch =
            |raw: &dyn RawStream| unsafe { raw.launch(&*kernel.function, &self.grid, arguments) };
        target.submit(Operation::named(kernel), accesses, launch).map(drop)
    }

    /// Whether the grid, the block, the block's threads and its shared memory each exceed a limit.
    #[inline]
    fn excesses(&self) -> [bool; 4] {
        let (device, limits) = (&self.kernel.context.properties, &self.kernel.limits);
        let Grid { blocks, threads: threads @ [x, y, z], shared_memory } = self.grid;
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
    fn refusal(&self) -> Error {
        let (device, limits) = (&self.kernel.context.properties, &self.kernel.limits);
        let Grid { blocks, threads, shared_memory } = self.grid;
        let problem = match self.excesses() {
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
        };
        Error::invalid(format!("{}: {problem}", self.kernel))
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Launch of {} with {} arguments", self.kernel, self.operands.arguments.len())
    }
}
