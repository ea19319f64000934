//! Loads a model from memory-mapped safetensors files onto the device, and reads it back to check it.
//!
//! ```text
//! cargo run --release --example load_weights -- model.safetensors    # or the model's folder
//! ```

mod checkpoint;
#[path = "../common/mod.rs"]
mod common;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anstream::println;
use clap::Parser;
use gpu_device_manager::{DeviceBuffer, GpuDeviceManager, Stream};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use checkpoint::Shard;
use common::Result;

/// The bytes between two moves of the progress bar: enough for a copy to reach its full speed.
const PIECE: usize = 256 << 20;

/// Loads a model's weights onto the device.
#[derive(Parser)]
struct Arguments {
    /// A safetensors file, an index of shards or a model's folder. Without one, a file of 128 MiB is generated
    path: Option<PathBuf>,
}

/// Each tensor's bytes, by name. `into_cast` gives a buffer its element type.
type Weights = BTreeMap<String, DeviceBuffer<u8>>;

fn main() -> ExitCode {
    let Arguments { path } = Arguments::parse();
    common::run(|gpu| match path {
        Some(path) => load(gpu, &checkpoint::open(&path)?),
        None => load(gpu, &[generate()?]),
    })
}

fn load(gpu: &GpuDeviceManager, shards: &[Shard]) -> Result<()> {
    let tensors = checkpoint::tensors(shards)?;
    let bytes = tensors.iter().map(|(_, tensor)| tensor.data().len() as u64).sum();

    gpu.init_device()?;
    let stream = gpu.default_stream()?;
    let style = ProgressStyle::with_template("{bar:40} {bytes}/{total_bytes} {wide_msg}")?;
    let progress = ProgressBar::new(bytes).with_style(style);

    let start = Instant::now();
    let weights = upload(&stream, &tensors, &progress)?;
    // Only the clock needs this wait: work on any stream would follow the uploads by itself.
    stream.synchronize()?;
    let seconds = start.elapsed().as_secs_f64();
    progress.finish_and_clear();
    println!(
        "loaded {} tensors, {}, onto {} in {seconds:.3} s: {:.2} GB/s",
        weights.len(),
        HumanBytes(bytes),
        stream.device().properties().name,
        bytes as f64 / seconds / 1e9,
    );

    tensors
        .iter()
        .try_for_each(|(name, tensor)| check(gpu, name, &weights[name], tensor.data()))?;
    println!("every byte on the device is correct");
    Ok(())
}

fn upload(
    stream: &Stream,
    tensors: &[(String, TensorView<'_>)],
    progress: &ProgressBar,
) -> Result<Weights> {
    let mut weights = Weights::new();
    for (name, tensor) in tensors {
        progress.set_message(name.clone());
        let mut buffer = stream.alloc(tensor.data().len())?;
        // An out-of-memory error names the largest buffers by their labels.
        buffer.set_label(name);
        for (start, piece) in (0..).step_by(PIECE).zip(tensor.data().chunks(PIECE)) {
            // The library stages the mapped pages through pinned memory, on several threads.
            stream.upload_into(&mut *buffer.slice_mut(start..start + piece.len())?, piece)?;
            progress.inc(piece.len() as u64);
        }
        weights.insert(name.clone(), buffer);
    }
    Ok(weights)
}

fn check(gpu: &GpuDeviceManager, name: &str, buffer: &DeviceBuffer<u8>, data: &[u8]) -> Result<()> {
    for (start, piece) in (0..).step_by(PIECE).zip(data.chunks(PIECE)) {
        let mut found = vec![0; piece.len()];
        gpu.copy_device_mem_to_host(&mut found, &*buffer.slice(start..start + piece.len())?)?;
        if found != piece {
            return Err(format!("tensor {name:?} differs on the device").into());
        }
    }
    Ok(())
}

/// Writes four layers of random bits to a file without a name, which cannot be left behind.
fn generate() -> Result<Shard> {
    const SIDE: usize = 4096;
    // A short run of noise is quick to make. Its length is odd, so a misplaced page still shows.
    let noise: Vec<u8> = (0..100_003).map(|_| fastrand::u8(..)).collect();
    let noise = noise.repeat(2 * SIDE * SIDE / noise.len() + 2);

    let mut tensors = Vec::new();
    for layer in 0..4 {
        for (name, shape) in [("weight", vec![SIDE, SIDE]), ("bias", vec![SIDE])] {
            let data = &noise[tensors.len()..][..2 * shape.iter().product::<usize>()];
            let tensor = TensorView::new(Dtype::BF16, shape, data)?;
            tensors.push((format!("layers.{layer}.{name}"), tensor));
        }
    }
    let mut file = tempfile::tempfile()?;
    file.write_all(&safetensors::serialize(tensors, None)?)?;
    Shard::new("the generated file".into(), &file, Vec::new())
}
