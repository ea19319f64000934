//! A small transformer and its training. This needs only Burn, so it builds without the manager too.

use std::error::Error;
use std::time::Instant;

use burn::module::{Module, ModuleDisplay};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{self, Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::activation::{gelu, softmax};
use burn::tensor::{Bool, Device, FloatDType, Int, Tensor, TensorData};
use clap::builder::RangedU64ValueParser;

const VOCABULARY: usize = 256;

fn positive() -> RangedU64ValueParser<usize> {
    (1..).into()
}

/// Trains a transformer to continue sequences, and prints losses, time and memory.
#[derive(clap::Parser)]
#[command(args_override_self = true)]
pub struct Options {
    #[arg(long, default_value_t = 256, value_parser = positive())]
    width: usize,
    #[arg(long, default_value_t = 4, value_parser = positive())]
    heads: usize,
    #[arg(long, default_value_t = 2, value_parser = positive())]
    layers: usize,
    /// The sequences of a step
    #[arg(long, default_value_t = 8, value_parser = positive())]
    batch: usize,
    /// The tokens of a sequence
    #[arg(long, default_value_t = 128, value_parser = positive())]
    tokens: usize,
    /// Steps that are not timed
    #[arg(long, default_value_t = 10, value_parser = positive())]
    warm_up: usize,
    /// Steps that are timed
    #[arg(long, default_value_t = 30, value_parser = positive())]
    steps: usize,
    /// Keep all tensors in bf16, not f32
    #[arg(long)]
    bf16: bool,
}

pub trait Projection: Module + ModuleDisplay {
    fn project(&self, x: Tensor<3>) -> Tensor<3>;
}

impl Projection for nn::Linear {
    fn project(&self, x: Tensor<3>) -> Tensor<3> {
        self.forward(x)
    }
}

#[derive(Module, Debug)]
struct Layer<P> {
    attention_norm: LayerNorm,
    query: P,
    key: P,
    value: P,
    mix: P,
    mlp_norm: LayerNorm,
    up: P,
    down: P,
}

impl<P: Projection> Layer<P> {
    /// Attention's own two products are Burn's, whatever `P` is.
    fn forward(&self, x: Tensor<3>, heads: usize, future: Tensor<4, Bool>) -> Tensor<3> {
        let [batch, tokens, width] = x.dims();
        let normal = self.attention_norm.forward(x.clone());
        let [query, key, value] = [&self.query, &self.key, &self.value].map(|linear| {
            let all = linear.project(normal.clone());
            all.reshape([batch, tokens, heads, width / heads]).swap_dims(1, 2)
        });
        let scores = query.matmul(key.transpose()) / ((width / heads) as f64).sqrt();
        let mixed = softmax(scores.mask_fill(future, -1e4), 3).matmul(value);
        let x = x + self.mix.project(mixed.swap_dims(1, 2).reshape([batch, tokens, width]));
        x.clone() + self.down.project(gelu(self.up.project(self.mlp_norm.forward(x))))
    }
}

#[derive(Module, Debug)]
struct Transformer<P> {
    embedding: Embedding,
    layers: Vec<Layer<P>>,
    norm: LayerNorm,
    logits: P,
}

impl<P: Projection> Transformer<P> {
    fn new(options: &Options, device: &Device, convert: impl Fn(nn::Linear) -> P) -> Self {
        let width = options.width;
        let linear = |inputs, outputs| convert(LinearConfig::new(inputs, outputs).init(device));
        let norm = || LayerNormConfig::new(width).init(device);
        let layer = |_| Layer {
            attention_norm: norm(),
            query: linear(width, width),
            key: linear(width, width),
            value: linear(width, width),
            mix: linear(width, width),
            mlp_norm: norm(),
            up: linear(width, 4 * width),
            down: linear(4 * width, width),
        };
        Self {
            embedding: EmbeddingConfig::new(VOCABULARY, width).init(device),
            layers: (0..options.layers).map(layer).collect(),
            norm: norm(),
            logits: linear(width, VOCABULARY),
        }
    }

    fn loss(&self, options: &Options, step: usize, device: &Device) -> Tensor<1> {
        let &Options { batch, tokens, heads, .. } = options;
        let [inputs, targets] = [0, 1].map(|shift| sequences(options, step, shift, device));
        let future = Tensor::<2, Bool>::tril_mask([tokens, tokens], 0, device).unsqueeze();
        let mut x = self.embedding.forward(inputs.reshape([batch, tokens]));
        for layer in &self.layers {
            x = layer.forward(x, heads, future.clone());
        }
        let logits = self.logits.project(self.norm.forward(x));
        let logits = logits.reshape([batch * tokens, VOCABULARY]);
        CrossEntropyLossConfig::new().init(device).forward(logits, targets)
    }
}

/// Each sequence counts upwards with a stride of its own, from its token `shift` on.
fn sequences(options: &Options, step: usize, shift: usize, device: &Device) -> Tensor<1, Int> {
    let &Options { batch, tokens, .. } = options;
    let sequence = |number: usize| {
        let token = move |place| ((37 * number + (1 + number % 3) * place) % VOCABULARY) as i32;
        (shift..shift + tokens).map(token)
    };
    let all: Vec<_> = (step * batch..(step + 1) * batch).flat_map(sequence).collect();
    Tensor::from_data(TensorData::new(all, [batch * tokens]), device)
}

struct Training {
    /// The first and the last.
    losses: [f32; 2],
    milliseconds: f64,
    mebibytes: u64,
}

impl Options {
    pub fn device(&self) -> Result<Device, Box<dyn Error>> {
        if !self.width.is_multiple_of(self.heads) {
            return Err("--width must be a multiple of --heads".into());
        }
        if Device::enumerate(burn::tensor::DeviceType::Cuda).is_empty() {
            return Err("this needs an NVIDIA GPU".into());
        }
        let mut device = Device::cuda(0);
        if self.bf16 {
            device.configure(FloatDType::BF16)?;
        }
        Ok(device.autodiff())
    }

    /// Prints one line. A rehearsal compiles and tunes the kernels, so that the tuner's memory does not count.
    pub fn train<P: Projection>(
        &self,
        name: &str,
        device: &Device,
        convert: impl Fn(nn::Linear) -> P,
    ) -> Result<(), Box<dyn Error>> {
        self.run(1, device, &convert)?;
        let Training { losses: [first, last], milliseconds, mebibytes } =
            self.run(self.steps, device, &convert)?;
        println!(
            "{name}: loss from {first:.4} to {last:.4}, {milliseconds:.2} ms a step, {mebibytes} MiB reserved"
        );
        Ok(())
    }

    /// Each call starts from the same weights, and with no cached memory.
    fn run<P: Projection>(
        &self,
        steps: usize,
        device: &Device,
        convert: impl Fn(nn::Linear) -> P,
    ) -> Result<Training, Box<dyn Error>> {
        device.sync()?;
        device.memory_cleanup();
        device.seed(1);
        let mut model = Transformer::new(self, device, convert);
        let mut optimizer = AdamConfig::new().init();
        let mut losses = Vec::new();
        let mut start = Instant::now();
        for step in 0..self.warm_up + steps {
            if step == self.warm_up {
                device.sync()?;
                start = Instant::now();
            }
            let loss = model.loss(self, step, device);
            let gradients = GradientsParams::from_grads(loss.backward(), &model);
            model = optimizer.step(0.25 / self.width as f64, model, gradients);
            losses.push(loss.without_autodiff());
        }
        device.sync()?;
        let milliseconds = start.elapsed().as_secs_f64() * 1e3 / steps as f64;
        let usage = device.memory_pool_usage().ok_or("the device reports no memory")?;
        let loss = |step: usize| losses[step].clone().try_into_scalar::<f32>();
        let losses = [loss(0)?, loss(losses.len() - 1)?];
        Ok(Training { losses, milliseconds, mebibytes: usage.bytes_reserved >> 20 })
    }
}
