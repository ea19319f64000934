//! Operands that are not noise: those of a real model, and hostile ones.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::product::Shape;

pub const SIDE: usize = 4096;
pub const SQUARE: Shape = Shape::new(SIDE, SIDE, SIDE);

/// The row-major product of `left` and `right`, each `SIDE` by `SIDE` and transposed if its flag says so.
pub struct Product {
    pub name: String,
    pub shape: Shape,
    /// A and B as BLAS sees them.
    pub values: [Vec<f32>; 2],
}

impl Product {
    fn new(name: String, left: (Vec<f32>, bool), right: (Vec<f32>, bool)) -> Self {
        let shape = Shape { transpose_a: right.1, transpose_b: left.1, ..SQUARE };
        Self { name, shape, values: [right.0, left.0] }
    }
}

/// The three products of each layer whose `<layer>.x.npy`, `.w.npy` and `.dy.npy` are in `folder`.
pub fn recorded(folder: &Path) -> Result<impl Iterator<Item = Result<Product>>> {
    let mut layers = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| folder.display().to_string())? {
        let name = entry?.file_name();
        layers.extend(name.to_string_lossy().strip_suffix(".x.npy").map(str::to_owned));
    }
    ensure!(!layers.is_empty(), "{} has no file named <layer>.x.npy", folder.display());
    layers.sort();
    let steps = [
        ("x·w", ("x", false), ("w", false)),
        ("dy·wᵀ", ("dy", false), ("w", true)),
        ("xᵀ·dy", ("x", true), ("dy", false)),
    ];
    let products =
        layers.into_iter().flat_map(move |layer| steps.map(|step| (layer.clone(), step)));
    Ok(products.map(|(layer, (step, left, right))| {
        let load = |(role, is_transposed)| {
            let path = folder.join(format!("{layer}.{role}.npy"));
            anyhow::Ok((
                repeated(&path).with_context(|| path.display().to_string())?,
                is_transposed,
            ))
        };
        Ok(Product::new(format!("{layer}, {step}"), load(left)?, load(right)?))
    }))
}

/// The file's matrix, repeated in both directions.
fn repeated(path: &Path) -> Result<Vec<f32>> {
    let file = npyz::NpyFile::new(BufReader::new(File::open(path)?))?;
    let shape = file.shape().to_vec();
    let strides = file.strides().to_vec();
    ensure!(shape.len() == 2 && !shape.contains(&0), "the shape {shape:?} is not a matrix's");
    let values: Vec<f32> = file.into_vec().context("the values must be float32")?;
    let offset = |axis: usize, at: usize| (at as u64 % shape[axis] * strides[axis]) as usize;
    Ok(matrix(|row, column| values[offset(0, row) + offset(1, column)]))
}

fn matrix(mut entry: impl FnMut(usize, usize) -> f32) -> Vec<f32> {
    (0..SIDE * SIDE).map(|at| entry(at / SIDE, at % SIDE)).collect()
}

fn normal(random: &mut Rng) -> f32 {
    (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos()
}

fn power(random: &mut Rng, exponents: std::ops::Range<i32>) -> f32 {
    let sign = if random.bool() { 1.0 } else { -1.0 };
    (sign * f64::from(1.0 + random.f32()) * 2f64.powi(random.i32(exponents))) as f32
}

/// Products whose values a scaled or split format finds hard.
pub fn hostile() -> impl Iterator<Item = Result<Product>> {
    /// Gets the row and the column.
    type Entry = fn(&mut Rng, usize, usize) -> f32;
    let plain: Entry = |random, _, _| normal(random);
    // Logits with a deviation of 10, less about their largest.
    let softmax: Entry = |random, _, _| (10.0 * normal(random) - 38.0).exp();
    let zeros: Entry =
        |random, row, column| if row % 7 == 0 || column % 11 == 0 { 0.0 } else { normal(random) };
    let outliers: Entry =
        |random, _, column| normal(random) * if column % 500 == 3 { 1e6 } else { 1.0 };
    let sparse: Entry = |random, _, _| if random.u8(..100) == 0 { normal(random) } else { 0.0 };
    let wide: Entry = |random, _, _| power(random, -60..60);
    let whole: Entry = |random, _, _| power(random, -149..127);
    let subnormal: Entry = |random, _, _| power(random, -149..-127);
    let not_finite: Entry = |random, _, _| match random.u8(..200) {
        0 => f32::NAN,
        1 => f32::INFINITY,
        _ => normal(random),
    };
    let rare: Entry = |random, _, _| if random.u16(..) == 0 { f32::NAN } else { normal(random) };
    let identity: Entry = |_, row, column| f32::from(row == column);
    let cases = [
        ("softmax rows", softmax, plain),
        ("zero rows and columns", zeros, zeros),
        ("outlier columns", outliers, plain),
        ("1% non-zeros", sparse, sparse),
        ("exponents over ±60", wide, wide),
        ("softmax rows by softmax columns", softmax, softmax),
        ("softmax rows by 1% non-zeros", softmax, sparse),
        ("exponents over ±60 by the identity", wide, identity),
        ("the whole range", whole, plain),
        ("subnormals", subnormal, plain),
        ("1% Inf and NaN", not_finite, not_finite),
        ("one NaN in 65,536", rare, rare),
    ];
    cases.into_iter().map(|(name, left, right)| {
        let random = &mut Rng::with_seed(3);
        let [left, right] =
            [left, right].map(|entry| (matrix(|row, column| entry(random, row, column)), false));
        Ok(Product::new(name.to_owned(), left, right))
    })
}
