//! A model serves 64 concurrent requests on tokio, with a graph for each batch size. The graphs share
//! their temporaries and workspaces through one pool.
//!
//! One task gathers the requests that are waiting into a batch, and replays the smallest graph that
//! holds it. It does not wait for the answers: each batch's download is awaited by a task of its own.

mod common;

use std::process::ExitCode;

use anstream::println;
use gpu_device_manager::kernel::{Activation, Gemm, Grid, Kernel, Module};
use gpu_device_manager::{
    Backend, Device, DeviceBuffer, Download, GpuDeviceManager, Graph, GraphPool, Stream,
};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use common::Result;

const INPUTS: usize = 32;
const HIDDEN: usize = 64;
const CLASSES: usize = 8;
const BATCH_SIZES: [usize; 5] = [1, 2, 4, 8, 16];
const CLIENTS: usize = 64;
const REQUESTS_PER_CLIENT: usize = 4;

const SOURCE: &str = r#"
// One thread for each row.
extern "C" __global__ void softmax(float* rows, unsigned count) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    float* row = rows + i * CLASSES;
    float largest = row[0], sum = 0.0f;
    for (int j = 1; j < CLASSES; j++) largest = fmaxf(largest, row[j]);
    for (int j = 0; j < CLASSES; j++) sum += row[j] = expf(row[j] - largest);
    for (int j = 0; j < CLASSES; j++) row[j] /= sum;
}
"#;

fn softmax(row: &mut [f32]) {
    let largest = row.iter().copied().fold(f32::MIN, f32::max);
    let sum: f32 = row.iter().map(|x| (x - largest).exp()).sum();
    row.iter_mut().for_each(|x| *x = (*x - largest).exp() / sum);
}

fn softmax_kernel(device: &Device) -> Result<Kernel> {
    if device.backend() == Backend::Host {
        return Ok(Kernel::from_closure(device, "softmax", |call| {
            call.write(0)?.chunks_mut(CLASSES).for_each(softmax);
            Ok(())
        })?);
    }
    // SAFETY: the source is ours.
    let module = unsafe { Module::compile(device, SOURCE, &[&format!("-DCLASSES={CLASSES}")]) }?;
    Ok(module.kernel("softmax")?)
}

/// The parameters of `softmax(relu(x * hidden + bias) * output)`, on the host or on the device.
struct Weights<T> {
    hidden: T,
    bias: T,
    output: T,
}

/// The model, recorded for one batch size.
struct Plan {
    size: usize,
    graph: Graph,
    input: DeviceBuffer<f32>,
    output: DeviceBuffer<f32>,
}

impl Plan {
    /// The graph keeps the weights, the kernel and the pool's memory alive.
    fn capture(
        stream: &Stream,
        pool: &GraphPool,
        weights: &Weights<DeviceBuffer<f32>>,
        softmax: &Kernel,
        size: usize,
    ) -> Result<Self> {
        let input = stream.alloc_zeroed(size * INPUTS)?;
        let (graph, output) = stream.capture_in(pool, |stream| {
            let mut hidden = stream.alloc(size * HIDDEN)?;
            let (x, w) = (input.matrix(size, INPUTS)?, weights.hidden.matrix(INPUTS, HIDDEN)?);
            Gemm::new(x, w, hidden.matrix_mut(size, HIDDEN)?)
                .bias(&weights.bias)
                .activation(Activation::Relu)
                .run(stream)?;

            let mut output = stream.alloc(size * CLASSES)?;
            let (x, w) = (hidden.matrix(size, HIDDEN)?, weights.output.matrix(HIDDEN, CLASSES)?);
            Gemm::new(x, w, output.matrix_mut(size, CLASSES)?).run(stream)?;

            let grid = Grid::linear(size);
            // SAFETY: these are the kernel's arguments, and `output` has `size` rows.
            unsafe { stream.launch(softmax, grid).write(&mut output).value(size as u32).run() }?;
            Ok(output)
        })?;
        Ok(Self { size, graph, input, output })
    }

    /// Queues a batch. Rows past its end keep an earlier batch's values, and nobody reads their answers.
    fn start(&mut self, stream: &Stream, batch: &[Request]) -> Result<Download<f32>> {
        let features: Vec<f32> = batch.iter().flat_map(|request| request.features).collect();
        stream.upload_into(&mut *self.input.slice_mut(..features.len())?, &features)?;
        self.graph.replay(stream)?;
        Ok(stream.download(&*self.output.slice(..batch.len() * CLASSES)?)?)
    }
}

struct Request {
    features: [f32; INPUTS],
    reply: oneshot::Sender<Vec<f32>>,
}

/// Serves until the last client has gone, and gives the number of batches. `plans` grow in size.
async fn serve(
    stream: Stream,
    mut plans: Vec<Plan>,
    mut requests: mpsc::Receiver<Request>,
) -> Result<usize> {
    let largest = plans.last().map_or(0, |plan| plan.size);
    let (mut deliveries, mut batches) = (JoinSet::new(), 0);
    let mut waiting = Vec::new();
    while requests.recv_many(&mut waiting, largest).await > 0 {
        let batch = std::mem::take(&mut waiting);
        let smallest = plans.partition_point(|plan| plan.size < batch.len());
        let download = plans[smallest].start(&stream, &batch)?;
        deliveries.spawn(deliver(download, batch));
        batches += 1;
        while let Some(delivered) = deliveries.try_join_next() {
            delivered??;
        }
    }
    deliveries.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(batches)
}

async fn deliver(download: Download<f32>, batch: Vec<Request>) -> Result<()> {
    for (answer, request) in download.await?.chunks(CLASSES).zip(batch) {
        // A client that has given up is no failure of the server.
        _ = request.reply.send(answer.to_vec());
    }
    Ok(())
}

/// Sends each question in turn, and checks the answer against the one that comes with it.
async fn client(
    server: mpsc::Sender<Request>,
    questions: [([f32; INPUTS], Vec<f32>); REQUESTS_PER_CLIENT],
) -> Result<()> {
    for (features, expected) in questions {
        let (reply, answer) = oneshot::channel();
        server.send(Request { features, reply }).await?;
        let answer = answer.await?;
        if !answer.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-4) {
            return Err(format!("an answer is {answer:?}, not {expected:?}").into());
        }
    }
    Ok(())
}

/// The model in plain Rust.
fn reference(weights: &Weights<Vec<f32>>, features: &[f32]) -> Vec<f32> {
    let column = |x: &[f32], matrix: &[f32], j: usize| -> f32 {
        x.iter().zip(matrix.chunks(matrix.len() / x.len())).map(|(x, row)| x * row[j]).sum()
    };
    let unit = |j| (column(features, &weights.hidden, j) + weights.bias[j]).max(0.0);
    let hidden: Vec<f32> = (0..HIDDEN).map(unit).collect();
    let mut answer: Vec<f32> = (0..CLASSES).map(|j| column(&hidden, &weights.output, j)).collect();
    softmax(&mut answer);
    answer
}

async fn simulate(gpu: &GpuDeviceManager) -> Result<()> {
    gpu.init_device()?;
    let stream = gpu.default_stream()?;

    let random = |len| (0..len).map(|_| fastrand::f32() - 0.5).collect::<Vec<_>>();
    let weights = Weights {
        hidden: random(INPUTS * HIDDEN),
        bias: random(HIDDEN),
        output: random(HIDDEN * CLASSES),
    };
    let uploaded = Weights {
        hidden: stream.upload(&weights.hidden)?,
        bias: stream.upload(&weights.bias)?,
        output: stream.upload(&weights.output)?,
    };
    let softmax = softmax_kernel(&stream.device())?;
    let pool = stream.device().graph_pool()?;
    let capture = |&size| Plan::capture(&stream, &pool, &uploaded, &softmax, size);
    let plans: Vec<_> = BATCH_SIZES.iter().map(capture).collect::<Result<_>>()?;
    let in_use = stream.device().stats()?.in_use >> 20;
    println!("{} graphs in one pool; {in_use} MiB of memory in use", plans.len());

    let (sender, requests) = mpsc::channel(CLIENTS);
    let question = |_| {
        let features = std::array::from_fn(|_| fastrand::f32());
        (features, reference(&weights, &features))
    };
    let clients: JoinSet<_> =
        (0..CLIENTS).map(|_| client(sender.clone(), std::array::from_fn(question))).collect();
    drop(sender);

    let batches = serve(stream, plans, requests).await?;
    clients.join_all().await.into_iter().collect::<Result<()>>()?;
    let answers = CLIENTS * REQUESTS_PER_CLIENT;
    println!("all {answers} answers to {CLIENTS} clients are correct, in {batches} batches");
    Ok(())
}

fn main() -> ExitCode {
    common::run(|gpu| tokio::runtime::Runtime::new()?.block_on(simulate(gpu)))
}
