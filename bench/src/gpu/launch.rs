//! `launch`: the host's time to issue work, with several streams alive.

use std::ffi::{CString, c_void};

use anyhow::Result;
use cudarc::driver::{LaunchConfig, PushKernelArg, result};
use gpu_device_manager::kernel::{Grid, Kernel};
use gpu_device_manager::memory::{BufferSet, BuffersMut};
use gpu_device_manager::{Device, DeviceSlice, Stream};

use crate::peers::kernels::Kernels;
use crate::peers::multipliers::{Multiplier, Multipliers, Ours};
use crate::product::Shape;
use crate::race::{BARE, CUDARC, Race, US, time_each};
use crate::report::{Report, Unit};

const SHAPE: Shape = Shape::new(64, 64, 64);
/// Far fewer than fill the driver's launch queue.
const BATCH: usize = 64;
const ROUNDS: usize = 600;

pub fn run(device: &Device, report: &Report) -> Result<()> {
    let mut multipliers = Multipliers::new(device, &[SHAPE])?;
    let mut others = Vec::new();
    for _ in 0..3 {
        let ours = device.create_stream()?;
        let theirs = multipliers.cudarc.stream.context().new_stream()?;
        others.push((ours.alloc_zeroed::<f32>(64)?, theirs.alloc_zeros::<f32>(64)?, ours, theirs));
    }
    let results = multipliers.race(SHAPE, ROUNDS, |each| sample(each, |each| each.issue(SHAPE)))?;
    report.case("64x64x64 SGEMM", Unit::Microseconds, &results)?;
    empty_kernel(device, &mut multipliers, report)
}

/// The wait for the batch is not timed.
fn sample<M: Multiplier + ?Sized>(on: &mut M, issue: impl Fn(&mut M) -> Result<()>) -> Result<f64> {
    let seconds = time_each(BATCH, || issue(on))?;
    on.finish()?;
    Ok(seconds)
}

fn empty_kernel(device: &Device, multipliers: &mut Multipliers, report: &Report) -> Result<()> {
    let Multipliers { ours, bare, cudarc, .. } = multipliers;
    let kernels = Kernels::compile()?;
    let our_kernel = kernels.ours(device, "empty")?;
    let their_kernel = kernels.cudarc(&cudarc.stream, "empty")?;
    let image = CString::new(kernels.0)?;
    // SAFETY: the image is PTX that ends in a zero. The module lasts as long as the context.
    let function = unsafe {
        result::module::get_function(
            result::module::load_data(image.as_ptr().cast())?,
            c"empty".into(),
        )
    }?;
    let grid_dim = (1, 1, 1);
    let block_dim = (32, 1, 1);
    let launch_ours =
        |stream: &Stream, [a, b]: [&DeviceSlice<f32>; 2], c: &mut DeviceSlice<f32>| {
            let grid = Grid::new([1; 3], [32, 1, 1]);
            // SAFETY: the kernel takes three pointers and does nothing, and nothing reads `c`.
            anyhow::Ok(unsafe { stream.launch(&our_kernel, grid).read(a).read(b).write(c).run() }?)
        };
    // The driver's time differs from stream to stream, so the bare call takes ours.
    let stream = ours.stream.as_raw()?.cast();
    let sample_bare = || {
        let seconds = time_each(BATCH, || {
            let mut arguments =
                bare.operands.each_ref().map(|each| &raw const each.address as *mut c_void);
            // SAFETY: as above.
            Ok(unsafe {
                result::launch_kernel(function, grid_dim, block_dim, 0, stream, &mut arguments)
            }?)
        })?;
        // SAFETY: the stream is alive.
        unsafe { result::stream::synchronize(stream) }?;
        Ok(seconds)
    };
    let results = Race::new()
        .enter(US, || {
            sample(ours, |ours| {
                let [a, b, c] = &mut ours.operands;
                launch_ours(&ours.stream, [a, b], c)
            })
        })
        .enter(BARE, sample_bare)
        .enter(CUDARC, || {
            sample(cudarc, |cudarc| {
                let [a, b, c] = &mut cudarc.operands;
                let config = LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 };
                // SAFETY: as above.
                unsafe {
                    cudarc
                        .stream
                        .launch_builder(&their_kernel)
                        .arg(&*a)
                        .arg(&*b)
                        .arg(c)
                        .launch(config)
                }?;
                Ok(())
            })
        })
        .run(ROUNDS)?;
    report.case("empty kernel", Unit::Microseconds, &results)?;

    // As a framework does, we allocate and drop each output. The bare call keeps its one.
    let results = Race::new()
        .enter(US, || {
            sample(ours, |ours| {
                let [a, b, c] = &ours.operands;
                launch_ours(&ours.stream, [a, b], &mut ours.stream.alloc(c.len())?)
            })
        })
        .enter(BARE, sample_bare)
        .run(ROUNDS)?;
    report.case("empty kernel with a fresh output", Unit::Microseconds, &results)?;
    with_a_set(ours, &our_kernel, report)
}

/// The same launch, which also names the pages of a cache: as a set, or as the one buffer that they were.
fn with_a_set(ours: &Ours, kernel: &Kernel, report: &Report) -> Result<()> {
    const PAGES: usize = 16_384;
    fn time(ours: &Ours, kernel: &Kernel, pages: &mut impl BuffersMut) -> Result<f64> {
        let [a, b, c] = &ours.operands;
        let grid = Grid::new([1; 3], [32, 1, 1]);
        let seconds = time_each(BATCH, || {
            let mut launch = ours.stream.launch(kernel, grid);
            // SAFETY: the kernel takes three pointers and does nothing.
            Ok(unsafe { launch.read(a).read(b).read(c).also_write(pages).run() }?)
        })?;
        ours.finish().map(|()| seconds)
    }
    let cache = || ours.stream.alloc::<u8>(PAGES * 4096);
    let mut set = BufferSet::new(cache()?.into_chunks(4096)?)?;
    let mut whole = cache()?;
    let results = Race::new()
        .enter(US, || time(ours, kernel, &mut set))
        .enter("one buffer", || time(ours, kernel, &mut whole))
        .run(ROUNDS)?;
    report.case(&format!("empty kernel that names {PAGES} pages"), Unit::Microseconds, &results)
}
