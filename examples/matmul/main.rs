//! Multiplies two NumPy matrices on the device, and times each step.
//!
//! ```text
//! cargo run --release --example matmul -- a.npy b.npy -o c.npy
//! ```

#[path = "../common/mod.rs"]
mod common;
mod npy;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use gpu_device_manager::kernel::Precision;
use gpu_device_manager::memory::Matrix;
use gpu_device_manager::{Backend, Config, DeviceSlice, GpuDeviceManager, kernel};

use common::Result;
use npy::{HostMatrix, Output};

/// Multiplies two matrices in float32. Without files, it generates two and checks their product.
#[derive(Parser)]
struct Arguments {
    /// The left matrix: a .npy file of float32 or float64, in C or Fortran order
    #[arg(requires_all = ["b", "output"])]
    a: Option<PathBuf>,
    /// The right matrix
    b: Option<PathBuf>,
    /// The .npy file to write the product to
    #[arg(short, long)]
    output: Option<PathBuf>,
    /// How the product is formed [default: GPU_MANAGER_SGEMM, or else full]
    #[arg(long, ignore_case = true)]
    precision: Option<Mode>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Full,
    Split,
    Tf32,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    common::run(|gpu| matmul(gpu, &arguments))
}

fn matmul(gpu: &GpuDeviceManager, arguments: &Arguments) -> Result<()> {
    let output = arguments.output.as_deref().map(Output::create).transpose()?;
    if let Some(mode) = arguments.precision {
        gpu.configure(Config::default().sgemm_precision(match mode {
            Mode::Full => Precision::Full,
            Mode::Split => Precision::Split,
            Mode::Tf32 => Precision::Tf32,
        }))?;
    }
    let (a, b, c);
    if let (Some(a_path), Some(b_path)) = (&arguments.a, &arguments.b) {
        (a, b) = step("read", || Ok((npy::read(a_path)?, npy::read(b_path)?)))?;
        c = multiply(gpu, &a, &b).map_err(|cause| {
            format!("cannot multiply {} by {}: {cause}", a_path.display(), b_path.display())
        })?;
    } else {
        (a, b) = step("generate", || Ok((generate(1536, 1024), generate(1024, 1280))))?;
        c = multiply(gpu, &a, &b)?;
        step("check", || check(&a, &b, &c))?;
        println!("the product is correct");
    }
    output.map_or(Ok(()), |output| step("write", || output.write(a.rows, b.columns, &c)))
}

fn multiply(gpu: &GpuDeviceManager, a: &HostMatrix, b: &HostMatrix) -> Result<Vec<f32>> {
    let (m, k, n) = (a.rows, a.columns, b.columns);
    if k != b.rows {
        return Err(format!("inner dimensions differ: {m}×{k} and {}×{n}", b.rows).into());
    }
    let len = m.checked_mul(n).ok_or_else(|| format!("a product of {m}×{n} is too large"))?;

    step("open", || Ok(gpu.init_device()?))?;
    let (stream, backend) = (gpu.default_stream()?, gpu.backend()?);
    println!("{:<10}{} ({backend} backend)", "device", stream.device().properties().name);

    let (a_device, b_device, mut c_device) = step("upload", || {
        let buffers = (stream.upload(&a.values)?, stream.upload(&b.values)?, stream.alloc(len)?);
        // Only the clock needs this wait: the product would follow the uploads by itself.
        stream.synchronize()?;
        Ok(buffers)
    })?;

    let (a, b) = (view(a, &a_device)?, view(b, &b_device)?);
    let mut product = || -> Result<Duration> {
        let start = stream.record_timed()?;
        kernel::sgemm(&stream, 1.0, a, b, 0.0, c_device.matrix_mut(m, n)?)?;
        Ok(stream.record_timed()?.elapsed_since(&start)?)
    };
    if backend == Backend::Cuda {
        report("warm up", product()?, "  the same product, while its kernels are loaded");
    }
    let time = product()?;
    let gflops = 2.0 * len as f64 * k as f64 / time.as_nanos().max(1) as f64;
    report("multiply", time, &format!("  {m}×{k} by {k}×{n} at {gflops:.1} GFLOP/s"));

    step("download", || {
        let mut c = Vec::new();
        c.try_reserve_exact(len)?;
        c.resize(len, 0.0);
        gpu.copy_device_mem_to_host(&mut c, &c_device)?;
        Ok(c)
    })
}

/// A column-major matrix is the transpose of a row-major one, so no value has to move.
fn view<'a>(matrix: &HostMatrix, values: &'a DeviceSlice<f32>) -> Result<Matrix<'a, f32>> {
    Ok(if matrix.is_column_major {
        values.matrix(matrix.columns, matrix.rows)?.t()
    } else {
        values.matrix(matrix.rows, matrix.columns)?
    })
}

/// Small integers, whose product is exact in any order of summation.
fn generate(rows: usize, columns: usize) -> HostMatrix {
    let mut random = fastrand::Rng::with_seed(rows as u64);
    let values = (0..rows * columns).map(|_| random.i8(-8..=8).into()).collect();
    HostMatrix { rows, columns, is_column_major: false, values }
}

/// Freivalds' check, that `a * (b * x)` is `c * x`, covers every entry without a second product.
fn check(a: &HostMatrix, b: &HostMatrix, c: &[f32]) -> Result<()> {
    let times = |matrix: &[f32], x: &[f64]| -> Vec<f64> {
        let dot = |row: &[f32]| row.iter().zip(x).map(|(&value, x)| f64::from(value) * x).sum();
        matrix.chunks(x.len()).map(dot).collect()
    };
    let x: Vec<f64> = (0..b.columns).map(|_| fastrand::u16(1..).into()).collect();
    let expected = times(&a.values, &times(&b.values, &x));
    match times(c, &x).iter().zip(&expected).position(|(found, expected)| found != expected) {
        Some(row) => Err(format!("row {row} of the product is wrong").into()),
        None => Ok(()),
    }
}

fn step<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    work().inspect(|_| report(name, start.elapsed(), ""))
}

fn report(name: &str, time: Duration, remark: &str) {
    println!("{name:<10}{:>10.3} ms{remark}", time.as_secs_f64() * 1e3);
}
