//! `gemm`: single-precision products, to completion.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use gpu_device_manager::kernel::Precision;
use gpu_device_manager::{Backend, Config, GpuDeviceManager};

use super::multipliers::{Multiplier, Multipliers};
use super::{BARE, CUDARC};
use crate::product::Shape;
use crate::race::{median, time};
use crate::report::{Report, Unit};
use crate::table;

const BUILT_IN: [Shape; 8] = [
    Shape::new(256, 256, 256),
    Shape::new(1024, 1024, 1024),
    Shape::new(4096, 4096, 4096),
    Shape::new(4096, 16, 4096),
    Shape::new(35, 8457, 2048),
    Shape { transpose_a: true, ..Shape::new(3072, 128, 768) },
    Shape { transpose_b: true, ..Shape::new(768, 3072, 2048) },
    Shape { transpose_a: true, transpose_b: true, ..Shape::new(1000, 500, 300) },
];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Mode {
    Full,
    Split,
}

/// Large squares, with all four transposes.
fn squares() -> Vec<Shape> {
    let variants = |n| {
        (0..4).map(move |bits| Shape {
            transpose_a: bits & 1 > 0,
            transpose_b: bits & 2 > 0,
            ..Shape::new(n, n, n)
        })
    };
    [4096, 8192, 16384].into_iter().flat_map(variants).collect()
}

pub fn run(file: Option<&Path>, mode: Mode, report: &Report) -> Result<()> {
    let (precision, built_in) = match mode {
        Mode::Full => (Precision::Full, BUILT_IN.to_vec()),
        Mode::Split => (Precision::Split, squares()),
    };
    let shapes = file.map_or(Ok(built_in), read)?;
    let manager =
        GpuDeviceManager::new(Config::default().backend(Backend::Cuda).sgemm_precision(precision));
    report.note(&format!("our precision is {precision:?}"))?;
    let mut multipliers = Multipliers::new(&manager.device(0)?, &shapes)?;
    let mut ratios = [(BARE, Vec::new()), (CUDARC, Vec::new())];
    for &shape in &shapes {
        // The first call loads the kernel, and the second sizes samples to about a millisecond.
        sample(&mut multipliers.bare, shape, 1)?;
        let estimate = sample(&mut multipliers.bare, shape, 1)?;
        let count = (1e-3 / estimate).ceil() as usize;
        let rounds = if estimate > 3e-3 {
            3
        } else if estimate > 1e-4 {
            12
        } else {
            36
        };
        let results = multipliers.race(shape, rounds, |each| sample(each, shape, count))?;
        report.case(&shape.to_string(), Unit::Rate("GFLOP/s", shape.flops()), &results)?;
        for ((_, ratios), (_, peer)) in ratios.iter_mut().zip(&results.0[1..]) {
            ratios.push(median(peer) / median(&results.0[0].1));
        }
    }
    let workload = file.and_then(Path::file_stem).unwrap_or("built-in".as_ref());
    let name = format!("{} in {precision:?}", workload.display());
    for (peer, ratios) in ratios {
        let mean = ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64;
        report.ratio(&format!("geometric mean, {name}"), peer, mean.exp())?;
        report.ratio(
            &format!("minimum, {name}"),
            peer,
            ratios.into_iter().fold(f64::INFINITY, f64::min),
        )?;
    }
    Ok(())
}

fn sample(multiplier: &mut dyn Multiplier, shape: Shape, count: usize) -> Result<f64> {
    let seconds = time(|| {
        (0..count).try_for_each(|_| multiplier.issue(shape))?;
        multiplier.finish()
    });
    Ok(seconds? / count as f64)
}

fn read(path: &Path) -> Result<Vec<Shape>> {
    let size = |column, field: &str| {
        let size = table::number(column, field)?;
        ensure!(
            (1..=i32::MAX as usize).contains(&size),
            "{column} must be from 1 to 2³¹ − 1, not {size}"
        );
        Ok(size)
    };
    let transpose = |column, field: &str| match field {
        "n" | "false" | "0" => Ok(false),
        "t" | "true" | "1" => Ok(true),
        _ => bail!("{column} must be N or T, not {field:?}"),
    };
    table::read(path, ["m", "n", "k", "transa", "transb"], |[m, n, k, a, b]| {
        let shape = Shape::new(size("m", m)?, size("n", n)?, size("k", k)?);
        Ok(Shape {
            transpose_a: transpose("transA", a)?,
            transpose_b: transpose("transB", b)?,
            ..shape
        })
    })
}
