//! `spill`: a training loop that needs 1.25 times the memory limit, with `spill_limit` and no other change.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use gpu_device_manager::memory::Matrix;
use gpu_device_manager::{Backend, Config, Device, DeviceBuffer, GpuDeviceManager, Stream, kernel};

use crate::product::Noise;
use crate::race::{Race, US, time};
use crate::report::{Report, Unit};

const LAYERS: usize = 24;
const RATE: f32 = 1e-7;

/// Linear layers, whose batch is as large as their width.
struct Training {
    stream: Stream,
    input: DeviceBuffer<f32>,
    weights: Vec<DeviceBuffer<f32>>,
    width: usize,
    _manager: GpuDeviceManager,
}

impl Training {
    fn new(config: Config, width: usize) -> Result<Self> {
        let manager = GpuDeviceManager::new(config);
        let stream = manager.device(0)?.default_stream()?;
        let scale = (3.0 / width as f32).sqrt();
        let mut values = Noise(0).take_many(LAYERS, width * width);
        values.scale(scale);
        let layer = |index| stream.upload(values.get(index));
        let weights = (0..LAYERS).map(layer).collect::<Result<_, _>>()?;
        let input = stream.upload(&Noise(LAYERS).take(width * width))?;
        Ok(Self { stream, input, weights, width, _manager: manager })
    }

    /// Lessens the squares of the outputs.
    fn step(&mut self) -> Result<()> {
        let Self { stream, input, weights, width: n, .. } = self;
        let n = *n;
        let product = |a: Matrix<'_, f32>, b: Matrix<'_, f32>| {
            let mut c = stream.alloc::<f32>(n * n)?;
            kernel::sgemm(stream, 1.0, a, b, 0.0, c.matrix_mut(n, n)?).map(|()| c)
        };
        let mut activations = Vec::new();
        for layer in &*weights {
            let x = activations.last().unwrap_or(&*input);
            activations.push(product(x.matrix(n, n)?, layer.matrix(n, n)?)?);
        }
        let mut gradient = activations.pop().expect("there are layers");
        for layer in weights.iter_mut().rev() {
            let activation = activations.pop();
            let x = activation.as_ref().unwrap_or(input).matrix(n, n)?;
            let next = product(gradient.matrix(n, n)?, layer.matrix(n, n)?.t())?;
            kernel::sgemm(
                stream,
                -RATE,
                x.t(),
                gradient.matrix(n, n)?,
                1.0,
                layer.matrix_mut(n, n)?,
            )?;
            gradient = next;
        }
        Ok(stream.synchronize()?)
    }
}

pub fn run(device: &Device, report: &Report) -> Result<()> {
    let (width, config) = match device.backend() {
        Backend::Host => (128, Config::default().host_memory(16 << 20)),
        _ => (4096, Config::default()),
    };
    let mut free = Training::new(config.clone(), width)?;
    free.step()?;
    let needed = free.stream.device().stats()?.peak_in_use;
    let limit = needed * 4 / 5;
    let mut limited = Training::new(config.memory_limit(limit).spill_limit(limit), width)?;
    let first = time(|| limited.step())?;
    report.note(&format!("the first step took {first:.2} s"))?;
    // Both are warm from their first steps.
    let results = Race::new()
        .enter(US, || time(|| limited.step()))
        .enter("us without a limit", || time(|| free.step()))
        .run_cold(3)?;
    for (ours, expected) in limited.weights.iter().zip(&free.weights) {
        let ours = limited.stream.download(ours)?.wait()?;
        ensure!(*ours == *free.stream.download(expected)?.wait()?, "the weights differ");
    }
    let spilled = limited.stream.device().stats()?.peak_spilled;
    ensure!(spilled > 0, "nothing has spilled");
    report.note(&format!("{} have spilled", ByteSize(spilled)))?;
    report.case(&format!("a step that needs {}", ByteSize(needed)), Unit::Milliseconds, &results)
}
