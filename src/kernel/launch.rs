//! Launching the user's kernels.

use std::sync::Arc;
use std::{fmt, mem};

use bytemuck::Pod;

use super::module::{Kernel, KernelCore};
use crate::backend::{Attributes, Grid, RawAccess, TensorMap};
use crate::error::Result;
use crate::memory::{Buffers, BuffersMut, DeviceSlice, DeviceView, DeviceViewMut, Region};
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
    attributes: Attributes,
    /// Which of the accesses are read early.
    early: Vec<usize>,
    /// The tensor maps that are not yet encoded, each with its index and all of its view.
    maps: Vec<(usize, TensorMap, RawAccess)>,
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
            attributes: Attributes::NONE,
            early: Vec::new(),
            maps: Vec::new(),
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

    /// The next argument is a pointer to `slice`, which the kernel writes and may read. Elements that
    /// nothing has written are not zeroed for it, and count as written afterwards.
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

    /// The kernel reads `buffers` through addresses that it finds elsewhere, as in a table. This adds no
    /// argument.
    #[inline]
    pub fn also_read(&mut self, buffers: &'a (impl Buffers + ?Sized)) -> &mut Self {
        self.operands.push_indirect(buffers.span(), false);
        self
    }

    /// Like [`also_read`](Self::also_read), for what the kernel writes and may read.
    #[inline]
    pub fn also_write(&mut self, buffers: &'a mut (impl BuffersMut + ?Sized)) -> &mut Self {
        self.operands.push_indirect((*buffers).span(), true);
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
        Launch {
            operands: mem::take(&mut self.operands),
            early: mem::take(&mut self.early),
            maps: mem::take(&mut self.maps),
            ..*self
        }
    }

    /// The next argument is `value`.
    #[inline]
    pub fn value<T: Pod>(&mut self, value: T) -> &mut Self {
        self.operands.arguments.push_value(bytemuck::bytes_of(&value));
        self
    }

    /// The next argument is a value of these bytes, such as a structure that is laid out at run time.
    /// They are as many as the parameter's `sizeof`, padding included.
    #[inline]
    pub fn value_bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.operands.arguments.push_value(bytes);
        self
    }

    /// The next argument is a `const __grid_constant__ CUtensorMap`, through which the kernel reads the
    /// array that `map` describes at the start of `view`. The launch is an error if the array does not fit
    /// there, or if the map breaks one of its rules.
    ///
    /// It needs compute capability 9.0. On the host backend the closure gets the array as a slice.
    pub fn read_tensor_map<T: Pod>(
        &mut self,
        view: DeviceView<'a, T>,
        map: &TensorMap,
    ) -> &mut Self {
        self.tensor_map(view.into_region(), map, false)
    }

    /// Like [`read_tensor_map`](Self::read_tensor_map), for an array that the kernel
    /// [writes](Self::write) and may read. What lies between its rows, or after it, is left alone.
    pub fn write_tensor_map<T: Pod>(
        &mut self,
        view: DeviceViewMut<'a, T>,
        map: &TensorMap,
    ) -> &mut Self {
        self.tensor_map(view.into_region(), map, true)
    }

    fn tensor_map(&mut self, view: Region<'a>, map: &TensorMap, write: bool) -> &mut Self {
        self.maps.push((self.operands.arguments.len(), map.clone(), view.raw_access(write)));
        let (extent, is_dense) = map.extent();
        let array = Region { has_gaps: !is_dense, ..view.part(0, extent.min(view.bytes)) };
        self.operands.push_tensor_map(array, write);
        self
    }

    /// Programmatic dependent launch: the kernel may start while earlier kernels of the stream still
    /// run, which hides the gap between them. It then waits for them itself, with `griddepcontrol.wait`.
    /// An earlier kernel says with `griddepcontrol.launch_dependents` how soon that start may be.
    ///
    /// It needs compute capability 9.0. The host backend runs it as an ordinary launch.
    pub fn dependent(&mut self) -> &mut Self {
        self.attributes.is_dependent = true;
        self
    }

    /// Like [`read`](Self::read), for what a [dependent](Self::dependent) kernel may read before its
    /// wait, such as weights. The launch becomes an ordinary one if a write to the buffer is not yet known
    /// to be done or, in a capture, if the capture has written it.
    pub fn read_early<T: Pod>(&mut self, slice: &'a DeviceSlice<T>) -> &mut Self {
        self.early.push(self.operands.accesses().len());
        self.read(slice)
    }

    /// All blocks run at once, so that they can wait for each other. More blocks than
    /// [`Kernel::occupancy`] on each of the device's processors are an error.
    pub fn cooperative(&mut self) -> &mut Self {
        self.attributes.is_cooperative = true;
        self
    }

    /// Groups the grid's blocks into clusters of this many along each axis, and at most 8 in all. The
    /// blocks of a cluster can reach each other's shared memory. It needs compute capability 9.0.
    pub fn cluster(&mut self, blocks: [u32; 3]) -> &mut Self {
        self.attributes.cluster = Some(blocks);
        self
    }

    /// Queues the kernel. A grid beyond the limits of the device or the kernel is an error. So is a wrong
    /// count or size of arguments, where the [parameters' sizes](Kernel::parameter_sizes) are known.
    ///
    /// # Safety
    /// The arguments are the ones that the kernel declares. It stays within the named slices, writes
    /// only those named as written, and has no race between its own threads. In those it writes every
    /// element that is still unwritten, or else that element keeps whatever its memory held.
    ///
    /// A [dependent](Self::dependent) kernel runs its wait in at least one thread. Until a thread has
    /// waited, it touches no global memory but what is [read early](Self::read_early).
    #[inline]
    #[track_caller]
    pub unsafe fn run(&mut self) -> Result<()> {
        // SAFETY: the caller vouches for the kernel.
        api("launch", || unsafe { self.submit() })
    }

    fn encode_maps(&mut self) -> Result<()> {
        let (kernel, operands) = (&**self.kernel, &mut self.operands);
        self.stream.timeline().context.check_owner(&kernel.context, false)?;
        self.stream.target().check(operands.accesses())?;
        for (index, map, view) in &self.maps {
            kernel.check_tensor_map(*index, map, *view)?;
            operands.arguments.set_value(*index, &kernel.function.encode(map, view.address)?);
        }
        self.maps.clear();
        Ok(())
    }

    unsafe fn submit(&mut self) -> Result<()> {
        if !self.maps.is_empty() {
            self.encode_maps()?;
        }
        let (target, kernel, grid) = (self.stream.target(), &**self.kernel, &self.grid);
        let (arguments, accesses) = (&self.operands.arguments, self.operands.accesses());
        target.timeline.context.check_owner(&kernel.context, false)?;
        kernel.check_grid(grid)?;
        kernel.check_sizes(arguments)?;
        if self.has_aliases {
            kernel.check_aliases(arguments)?;
        }
        if self.attributes != Attributes::NONE {
            kernel.check_attributes(grid, self.attributes, target.timeline.processors())?;
        }
        if grid.blocks.contains(&0) {
            return target.check(accesses);
        }
        if let Some(capture) = target.capture {
            capture.keep(self.kernel)?;
        }
        // Dependent kernels can overlap in a chain of any length. So a buffer is safe to read early only
        // if its last write is over, or lies before the whole graph.
        let early = || self.early.iter().map(|&index| &accesses[index]);
        let is_written = early().any(|access| target.has_captured_write(access));
        let submitted = target.submit(
            Operation::named(kernel),
            accesses,
            #[inline(always)]
            |raw| {
                let mut attributes = self.attributes;
                // This is asked under the stream's lock, so that no replay can slip a write in between.
                if attributes.is_dependent
                    && (is_written || early().any(|access| target.has_pending_write(access)))
                {
                    log::debug!(
                        "{kernel} does not start early: what it reads early may still be written"
                    );
                    attributes.is_dependent = false;
                }
                // SAFETY: every buffer among the arguments is declared, and the caller vouches for the rest.
                unsafe { raw.launch(&*kernel.function, grid, arguments, attributes) }
            },
        );
        submitted.map(drop)
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Launch of {} with {} arguments", self.kernel, self.operands.arguments.len())
    }
}
