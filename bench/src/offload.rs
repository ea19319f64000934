//! `offload`: a network whose weights are twice the memory limit, with prefetching.
//!
//! Each pass starts and ends with all layers on the host. The bound is the slower of two passes on a device without
//! a limit: one that only computes, and one that only uploads as many bytes from pinned memory.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use gpu_device_manager::{
    Backend, Config, Device, DeviceBuffer, DeviceSlice, GpuDeviceManager, OffloadableBuffer,
    Stream, kernel,
};

use crate::product::Noise;
use crate::race::{Race, US, median, time};
use crate::report::{Report, Unit};

const LAYERS: usize = 32;
/// How many layers are prefetched beyond the one that is computed.
const AHEAD: usize = 3;

pub fn run(device: &Device, report: &Report) -> Result<()> {
    // On a GPU the copies take longer at the first batch size, about as long at the second, and less at the third.
    let (width, batches) = match device.backend() {
        Backend::Host => (1024, &[4][..]),
        _ => (8192, &[256, 2048, 4096][..]),
    };
    let len = width * width;
    let manager = GpuDeviceManager::new(Config::default().memory_limit((LAYERS * len * 2) as u64));
    let limited = manager.device(0)?.default_stream()?;
    let stream = device.default_stream()?;
    let mut resident = Vec::new();
    let mut layers = Vec::new();
    let weights = Noise(0).take_many(LAYERS, len);
    for values in (0..LAYERS).map(|index| weights.get(index)) {
        resident.push(stream.upload(values)?);
        let mut layer = limited.device().alloc_offloadable(len)?;
        limited.upload_into(&mut layer, values)?;
        layer.offload()?;
        layers.push(layer);
    }
    let pinned = device.alloc_pinned::<f32>(len)?;
    let mut sink = stream.alloc(len)?;
    for &batch in batches {
        let outputs = RefCell::new(Vec::new());
        let pass = |stream: &Stream, work: &mut dyn FnMut(&mut Activations) -> Result<()>| {
            let mut activations = Activations::new(stream, batch, width)?;
            let seconds = time(|| work(&mut activations).and_then(|()| Ok(stream.synchronize()?)))?;
            outputs
                .borrow_mut()
                .push(stream.download(&*activations.x.slice(..width)?)?.wait()?.to_vec());
            Ok(seconds)
        };
        let mut upload = || {
            (0..LAYERS).try_for_each(|_| stream.copy(&mut sink, &pinned))?;
            Ok(stream.synchronize()?)
        };
        let results = Race::new()
            .enter(US, || pass(&limited, &mut |x| with_prefetching(x, &mut layers)))
            .enter("computing alone", || {
                pass(&stream, &mut |x| resident.iter().try_for_each(|layer| x.apply(layer)))
            })
            .enter("copying alone", || time(&mut upload))
            .run(3)?;
        let outputs = outputs.into_inner();
        ensure!(outputs[0].iter().any(|value| value.is_normal()), "the output has vanished");
        ensure!(outputs.iter().all(|output| *output == outputs[0]), "the outputs differ");
        let case = format!("{}, batch {batch}", ByteSize((LAYERS * len * 4) as u64));
        report.case(&case, Unit::Milliseconds, &results)?;
        let [ours, computing, copying] = [0, 1, 2].map(|index| median(&results.0[index].1));
        report.ratio(&case, "the slower of those", computing.max(copying) / ours)?;
    }
    remapping(&limited.device(), &mut layers[0], report)
}

fn with_prefetching(x: &mut Activations, layers: &mut [OffloadableBuffer<f32>]) -> Result<()> {
    for index in 0..LAYERS {
        layers[index..].iter_mut().take(1 + AHEAD).try_for_each(OffloadableBuffer::prefetch)?;
        x.apply(&layers[index])?;
        // An offload waits for its layer's work, so the next layer's is queued first.
        if index > 0 {
            layers[index - 1].offload()?;
        }
    }
    Ok(layers[LAYERS - 1].offload()?)
}

/// The host's time in the two calls, when they have nothing to wait for.
fn remapping(device: &Device, layer: &mut OffloadableBuffer<f32>, report: &Report) -> Result<()> {
    let case = format!("remapping {}", ByteSize(layer.len() as u64 * 4));
    let round = || {
        let prefetch = time(|| Ok(layer.prefetch()?))?;
        device.synchronize()?;
        Ok([prefetch, time(|| Ok(layer.offload()?))?])
    };
    let results = Race::new().enter(US, round).run(15)?;
    report.case(
        &format!("{case}: prefetch"),
        Unit::Milliseconds,
        &results.map(|round| round[0]),
    )?;
    report.case(&format!("{case}: offload"), Unit::Milliseconds, &results.map(|round| round[1]))
}

struct Activations {
    stream: Stream,
    x: DeviceBuffer<f32>,
    y: DeviceBuffer<f32>,
    width: usize,
}

impl Activations {
    fn new(stream: &Stream, batch: usize, width: usize) -> Result<Self> {
        let x = stream.upload(&Noise(LAYERS).take(batch * width))?;
        let y = stream.alloc_zeroed(batch * width)?;
        stream.synchronize()?;
        Ok(Self { stream: stream.clone(), x, y, width })
    }

    fn apply(&mut self, weights: &DeviceSlice<f32>) -> Result<()> {
        let Self { stream, x, y, width } = self;
        let batch = x.len() / *width;
        // This keeps the size of the values.
        let scale = (3.0 / *width as f32).sqrt();
        let weights = weights.matrix(*width, *width)?;
        kernel::sgemm(
            stream,
            scale,
            x.matrix(batch, *width)?,
            weights,
            0.0,
            y.matrix_mut(batch, *width)?,
        )?;
        std::mem::swap(x, y);
        Ok(())
    }
}
