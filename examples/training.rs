//! A small network learns which points lie inside a circle, while the next batch uploads on another
//! stream.
//!
//! There is no event here. The two streams take turns on two batches, and the library orders each
//! upload after the step that last read that batch, and each step after its upload.

mod common;

use std::process::ExitCode;

use anstream::println;
use gpu_device_manager::kernel::{Activation, Gemm, Grid, Kernel, Module};
use gpu_device_manager::{Backend, Device, DeviceBuffer, DeviceSlice, GpuDeviceManager, Stream};

use common::Result;

const INPUTS: usize = 2;
const HIDDEN: usize = 32;
const BATCH: usize = 128;
const STEPS: usize = 600;
const LEARNING_RATE: f32 = 0.5;

const SOURCE: &str = r#"
// Turns logits into the gradient of their cross-entropy with the labels.
extern "C" __global__ void loss_gradient(float* logits, const float* labels, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) logits[i] = 1.0f / (1.0f + expf(-logits[i])) - labels[i];
}

extern "C" __global__ void relu_gradient(float* gradient, const float* output, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && output[i] <= 0.0f) gradient[i] = 0.0f;
}
"#;

/// A kernel that updates each element of one slice, given the same element of another.
struct Elementwise(Kernel);

impl Elementwise {
    /// The loss's gradient and ReLU's: compiled for a GPU, and closures on the host backend.
    fn load(device: &Device) -> Result<[Self; 2]> {
        if device.backend() == Backend::Host {
            return Ok([
                Self::on_host(device, "loss_gradient", |x, label| {
                    1.0 / (1.0 + (-x).exp()) - label
                })?,
                Self::on_host(device, "relu_gradient", |x, y| if y <= 0.0 { 0.0 } else { x })?,
            ]);
        }
        // SAFETY: the source is ours.
        let module = unsafe { Module::compile(device, SOURCE, &[]) }?;
        Ok([Self(module.kernel("loss_gradient")?), Self(module.kernel("relu_gradient")?)])
    }

    fn on_host(device: &Device, name: &str, update: fn(f32, f32) -> f32) -> Result<Self> {
        Ok(Self(Kernel::from_closure(device, name, move |call| {
            for (x, &y) in call.write::<f32>(0)?.iter_mut().zip(call.read(1)?) {
                *x = update(*x, y);
            }
            Ok(())
        })?))
    }

    fn run(&self, stream: &Stream, x: &mut DeviceSlice<f32>, y: &DeviceSlice<f32>) -> Result<()> {
        let len = x.len().min(y.len());
        let mut launch = stream.launch(&self.0, Grid::linear(len));
        // SAFETY: both kernels take these arguments, and stay below `len`.
        Ok(unsafe { launch.write(x).read(y).value(u32::try_from(len)?).run() }?)
    }
}

/// A fully connected layer. Its temporaries come from the stream's cache, so they cost next to nothing.
struct Layer {
    inputs: usize,
    outputs: usize,
    weights: DeviceBuffer<f32>,
    bias: DeviceBuffer<f32>,
}

impl Layer {
    fn new(stream: &Stream, inputs: usize, outputs: usize) -> Result<Self> {
        let scale = (3.0 / inputs as f32).sqrt();
        let weights: Vec<f32> = (0..inputs * outputs).map(|_| scale * uniform()).collect();
        let (weights, bias) = (stream.upload(&weights)?, stream.alloc_zeroed(outputs)?);
        Ok(Self { inputs, outputs, weights, bias })
    }

    fn forward(
        &self,
        stream: &Stream,
        x: &DeviceSlice<f32>,
        activation: Option<Activation>,
    ) -> Result<DeviceBuffer<f32>> {
        let mut y = stream.alloc(BATCH * self.outputs)?;
        let weights = self.weights.matrix(self.inputs, self.outputs)?;
        let x = x.matrix(BATCH, self.inputs)?;
        let gemm = Gemm::new(x, weights, y.matrix_mut(BATCH, self.outputs)?).bias(&self.bias);
        match activation {
            Some(activation) => gemm.activation(activation).run(stream)?,
            None => gemm.run(stream)?,
        }
        Ok(y)
    }

    /// The gradient of the input, from `dy`, that of the output.
    fn backward(&self, stream: &Stream, dy: &DeviceSlice<f32>) -> Result<DeviceBuffer<f32>> {
        let mut dx = stream.alloc(BATCH * self.inputs)?;
        let weights = self.weights.matrix(self.inputs, self.outputs)?;
        let dy = dy.matrix(BATCH, self.outputs)?;
        Gemm::new(dy, weights.t(), dx.matrix_mut(BATCH, self.inputs)?).run(stream)?;
        Ok(dx)
    }

    /// One step of gradient descent, which beta = 1 adds straight to the parameters.
    fn update(
        &mut self,
        stream: &Stream,
        x: &DeviceSlice<f32>,
        dy: &DeviceSlice<f32>,
    ) -> Result<()> {
        let rate = -LEARNING_RATE / BATCH as f32;
        let (x, dy) = (x.matrix(BATCH, self.inputs)?, dy.matrix(BATCH, self.outputs)?);
        let weights = self.weights.matrix_mut(self.inputs, self.outputs)?;
        Gemm::new(x.t(), dy, weights).scale(rate, 1.0).run(stream)?;

        let mut ones = stream.alloc(BATCH)?;
        stream.fill(&mut ones, 1.0)?;
        let bias = self.bias.matrix_mut(1, self.outputs)?;
        Ok(Gemm::new(ones.matrix(1, BATCH)?, dy, bias).scale(rate, 1.0).run(stream)?)
    }
}

struct Network {
    hidden: Layer,
    output: Layer,
    loss_gradient: Elementwise,
    relu_gradient: Elementwise,
}

impl Network {
    fn new(stream: &Stream) -> Result<Self> {
        let [loss_gradient, relu_gradient] = Elementwise::load(&stream.device())?;
        let (hidden, output) =
            (Layer::new(stream, INPUTS, HIDDEN)?, Layer::new(stream, HIDDEN, 1)?);
        Ok(Self { hidden, output, loss_gradient, relu_gradient })
    }

    /// The hidden layer's output, and the logits.
    fn forward(
        &self,
        stream: &Stream,
        points: &DeviceSlice<f32>,
    ) -> Result<[DeviceBuffer<f32>; 2]> {
        let hidden = self.hidden.forward(stream, points, Some(Activation::Relu))?;
        let logits = self.output.forward(stream, &hidden, None)?;
        Ok([hidden, logits])
    }

    fn train(&mut self, stream: &Stream, batch: &Batch) -> Result<()> {
        let [hidden, mut d_logits] = self.forward(stream, &batch.points)?;
        self.loss_gradient.run(stream, &mut d_logits, &batch.labels)?;
        let mut d_hidden = self.output.backward(stream, &d_logits)?;
        self.relu_gradient.run(stream, &mut d_hidden, &hidden)?;
        self.output.update(stream, &hidden, &d_logits)?;
        self.hidden.update(stream, &batch.points, &d_hidden)
    }

    /// The share of new points that are classified correctly. Only here does the host need results.
    fn accuracy(&self, stream: &Stream) -> Result<f32> {
        const BATCHES: usize = 8;
        let mut correct = 0;
        for _ in 0..BATCHES {
            let (points, labels) = sample();
            let [_, logits] = self.forward(stream, &stream.upload(&points)?)?;
            let logits = stream.download(&logits)?.wait()?;
            correct += logits.iter().zip(labels).filter(|&(&x, y)| (x > 0.0) == (y > 0.5)).count();
        }
        Ok(correct as f32 / (BATCHES * BATCH) as f32)
    }
}

struct Batch {
    points: DeviceBuffer<f32>,
    labels: DeviceBuffer<f32>,
}

impl Batch {
    fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { points: stream.alloc(BATCH * INPUTS)?, labels: stream.alloc(BATCH)? })
    }

    fn refill(&mut self, stream: &Stream) -> Result<()> {
        let (points, labels) = sample();
        stream.upload_into(&mut self.points, &points)?;
        Ok(stream.upload_into(&mut self.labels, &labels)?)
    }
}

/// A batch of points in a square, and their labels: 1 inside a circle that covers half of it.
fn sample() -> (Vec<f32>, Vec<f32>) {
    let points: Vec<f32> = (0..BATCH * INPUTS).map(|_| uniform()).collect();
    let is_inside = |point: &[f32]| point[0].hypot(point[1]) < 0.8;
    let labels = points.chunks(INPUTS).map(|point| is_inside(point).into()).collect();
    (points, labels)
}

fn uniform() -> f32 {
    2.0 * fastrand::f32() - 1.0
}

fn train(gpu: &GpuDeviceManager) -> Result<()> {
    fastrand::seed(1);
    gpu.init_device()?;
    let (compute, loader) = (gpu.default_stream()?, gpu.create_stream()?);
    loader.set_label("loader");

    let mut network = Network::new(&compute)?;
    let (mut current, mut next) = (Batch::new(&loader)?, Batch::new(&loader)?);
    current.refill(&loader)?;
    for step in 0..STEPS {
        if step % 100 == 0 {
            println!("step {step:>3}: accuracy {:.1}%", 100.0 * network.accuracy(&compute)?);
        }
        network.train(&compute, &current)?;
        next.refill(&loader)?;
        std::mem::swap(&mut current, &mut next);
    }

    let percent = 100.0 * network.accuracy(&compute)?;
    if percent < 95.0 {
        return Err(format!("the network did not learn: its accuracy is {percent:.1}%").into());
    }
    println!("after {STEPS} steps, {percent:.1}% of new points are correct");
    Ok(())
}

fn main() -> ExitCode {
    common::run(train)
}
