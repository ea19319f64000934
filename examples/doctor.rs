//! Tells what the library runs on, checks that each device works, and says what to do about anything
//! that is missing.

mod common;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anstream::println;
use gpu_device_manager::{Backend, Device, GpuDeviceManager, kernel};

use common::Result;

/// The median of a few timings of `work`, after one that pays for first uses.
fn seconds(mut work: impl FnMut() -> gpu_device_manager::Result<()>) -> Result<f64> {
    let mut times = [0.0; 4];
    for time in &mut times {
        let start = Instant::now();
        work()?;
        *time = start.elapsed().as_secs_f64();
    }
    times[1..].sort_by(f64::total_cmp);
    Ok(times[2])
}

fn check_copies(gpu: &GpuDeviceManager, device: &Device) -> Result<()> {
    let mebibytes = if device.backend() == Backend::Host { 8 } else { 64 };
    let values: Vec<u32> = (0..mebibytes << 18).collect();
    let (mut buffer, mut back) =
        (device.default_stream()?.alloc(values.len())?, vec![0; values.len()]);
    let up = seconds(|| gpu.copy_host_mem_to_device(&mut buffer, &values))?;
    let down = seconds(|| gpu.copy_device_mem_to_host(&mut back, &buffer))?;
    if back != values {
        return Err("a copy came back changed: look for ECC errors with `nvidia-smi -q`".into());
    }
    let [up, down] = [up, down].map(|time| size_of_val(&*values) as f64 / time / 1e9);
    println!("  a copy of {mebibytes} MiB is correct: {up:.1} GB/s up, {down:.1} GB/s down");
    Ok(())
}

/// Small integers, so that every precision gives the exact product: row `i` of `a` is all `i % 7`, and
/// `b` has `j % 5` in column `j`, on every other row.
fn check_gemm(device: &Device) -> Result<()> {
    let n = if device.backend() == Backend::Host { 256 } else { 2048 };
    let matrix = |entry: fn(usize, usize) -> usize| -> Vec<f32> {
        (0..n * n).map(|at| entry(at / n, at % n) as f32).collect()
    };
    let stream = device.default_stream()?;
    let a = stream.upload(&matrix(|i, _| i % 7))?;
    let b = stream.upload(&matrix(|k, j| k % 2 * (j % 5)))?;
    let mut c = stream.alloc(n * n)?;
    let time = seconds(|| {
        kernel::sgemm(&stream, 1.0, a.matrix(n, n)?, b.matrix(n, n)?, 0.0, c.matrix_mut(n, n)?)?;
        stream.synchronize()
    })?;
    let expected = matrix(|i, j| i % 7 * (j % 5)).into_iter().map(|term| term * (n / 2) as f32);
    if !stream.download(&c)?.wait()?.iter().copied().eq(expected) {
        return Err("a product is wrong: look for ECC errors with `nvidia-smi -q`".into());
    }
    let rate = 2.0 * (n as f64).powi(3) / time / 1e9;
    println!("  an SGEMM of {n}×{n}×{n} is correct: {rate:.0} GFLOP/s");
    Ok(())
}

/// A build for a GPU cannot even start without these, so this one looks for them.
fn check_prerequisites() {
    let loads = |file: &&str| {
        // SAFETY: these are NVIDIA's libraries, whose initialisers are safe to run.
        unsafe { libloading::Library::new(*file) }.map(std::mem::forget).is_ok()
    };
    let library = |files: &[&str]| files.iter().copied().find(loads).map(str::to_owned);
    let named = env::var_os("CUDA_LIBRARY_PATH").unwrap_or_default();
    let mut toolkits =
        env::split_paths(&named).chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let toolkit =
        toolkits.find(|folder| folder.is_dir()).map(|folder| folder.display().to_string());
    println!("for a GPU, run this again with `--features cuda`, which needs:");
    for (name, found, remedy) in [
        (
            "driver",
            library(&["libcuda.so.1"]),
            "install NVIDIA's driver; start a container with `--gpus all`",
        ),
        ("toolkit", toolkit, "install CUDA 12 or 13, and set CUDA_LIBRARY_PATH to its folder"),
        (
            "cuBLAS",
            library(&["libcublas.so.13", "libcublas.so.12"]),
            "put the toolkit's libraries on LD_LIBRARY_PATH",
        ),
    ] {
        println!("  {name:9} {}", found.unwrap_or_else(|| format!("MISSING: {remedy}")));
    }
    println!();
}

fn examine(gpu: &GpuDeviceManager) -> Result<()> {
    println!("{}", gpu.describe()?);
    if !cfg!(feature = "cuda") {
        check_prerequisites();
    }
    if cfg!(debug_assertions) {
        println!("the rates are those of a debug build: add `--release` for the real ones\n");
    }
    let (count, mut failures) = (gpu.device_count()?, 0);
    for id in 0..count {
        println!("device {id}:");
        let checks = || -> Result<()> {
            let device = gpu.device(id)?;
            check_copies(gpu, &device).and_then(|()| check_gemm(&device))
        };
        if let Err(error) = checks() {
            println!("  FAILED: {error}");
            failures += 1;
        }
    }
    match failures {
        0 => Ok(()),
        _ => Err(format!("{failures} of {count} devices failed").into()),
    }
}

fn main() -> ExitCode {
    common::run(examine)
}
