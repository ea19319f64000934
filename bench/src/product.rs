//! Matrix products as BLAS describes them, their operands, and the check of their results.

use std::fmt;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use gpu_device_manager::{DeviceSlice, Stream, kernel};

/// A prime, so that no matrix's rows repeat.
const PERIOD: usize = 1_000_003;
/// How far apart the sequences of neighbouring seeds start.
const SEED_STEP: usize = 77_773;

static NOISE: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    (0..PERIOD).map(|_| random.f32() * 2.0 - 1.0).collect()
});

/// An endless sequence of random values from -1 to 1, named by its seed.
#[derive(Clone, Copy)]
pub struct Noise(pub usize);

impl Noise {
    fn at(self, index: usize) -> f32 {
        NOISE[(self.0 * SEED_STEP + index) % PERIOD]
    }

    pub fn take(self, len: usize) -> Vec<f32> {
        let mut values = Vec::with_capacity(len);
        values.extend((0..len.min(PERIOD)).map(|index| self.at(index)));
        while values.len() < len {
            values.extend_from_within(..PERIOD.min(len - values.len()));
        }
        values
    }

    /// The first `len` values of `count` seeds from this one on. They overlap, so this costs as much as one.
    pub fn take_many(self, count: usize, len: usize) -> Overlapping {
        Overlapping { values: self.take(len + count * SEED_STEP), len }
    }
}

pub struct Overlapping {
    values: Vec<f32>,
    len: usize,
}

impl Overlapping {
    pub fn scale(&mut self, factor: f32) {
        self.values.iter_mut().for_each(|value| *value *= factor);
    }

    pub fn get(&self, index: usize) -> &[f32] {
        &self.values[index * SEED_STEP..][..self.len]
    }
}

/// `C = op(A) * op(B)` in column-major order, where C is m×n.
#[derive(Clone, Copy)]
pub struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub transpose_a: bool,
    pub transpose_b: bool,
}

impl Shape {
    pub const fn new(m: usize, n: usize, k: usize) -> Self {
        Self { m, n, k, transpose_a: false, transpose_b: false }
    }

    /// The elements of A, B and C.
    pub fn lens(self) -> [usize; 3] {
        [self.m * self.k, self.k * self.n, self.m * self.n]
    }

    pub fn flops(self) -> f64 {
        2.0 * self.m as f64 * self.n as f64 * self.k as f64
    }

    /// Queues the product as the row-major `Cᵀ = op(B)ᵀ * op(A)ᵀ`, which is the same memory.
    #[inline]
    pub fn queue(
        self,
        stream: &Stream,
        a: &DeviceSlice<f32>,
        b: &DeviceSlice<f32>,
        c: &mut DeviceSlice<f32>,
    ) -> gpu_device_manager::Result<()> {
        let Self { m, n, k, .. } = self;
        let a = if self.transpose_a { a.matrix(m, k)?.t() } else { a.matrix(k, m)? };
        let b = if self.transpose_b { b.matrix(k, n)?.t() } else { b.matrix(n, k)? };
        kernel::sgemm(stream, 1.0, b, a, 0.0, c.matrix_mut(n, m)?)
    }

    /// The entries of C that are checked: the first, the last and some between.
    pub fn probes(self) -> impl Iterator<Item = usize> {
        let len = self.m * self.n;
        let mut random = fastrand::Rng::with_seed(2);
        [0, len - 1].into_iter().chain((0..6).map(move |_| random.usize(..len)))
    }

    /// The indices into A and B of the terms of an entry of C.
    fn factors(self, index: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
        let Self { m, n, k, .. } = self;
        let row = index % m;
        let column = index / m;
        (0..k).map(move |i| {
            let a = if self.transpose_a { row * k + i } else { i * m + row };
            (a, if self.transpose_b { i * n + column } else { column * k + i })
        })
    }

    /// Like [`check`](Self::check), for values of any size: by the error over that entry of |A|·|B|.
    /// An entry that is not finite is right only where the terms can make it so.
    pub fn check_on(
        self,
        [a, b]: [&[f32]; 2],
        mut c: impl FnMut(usize) -> Result<f32>,
    ) -> Result<()> {
        for index in self.probes() {
            let terms = self.factors(index).map(|(i, j)| f64::from(a[i]) * f64::from(b[j]));
            let expected = terms.clone().sum::<f64>();
            let scale = terms.map(f64::abs).sum::<f64>();
            let found = f64::from(c(index)?);
            let is_right = match found.is_finite() {
                true => {
                    scale.is_finite()
                        && (found - expected).abs() <= 1e-5 * scale + self.k as f64 * 1e-45
                }
                false => !(scale as f32).is_finite(),
            };
            ensure!(is_right, "{self}: entry {index} is {found:e}, not {expected:e}");
        }
        Ok(())
    }

    /// Compares entries of C with sums in double precision, closely enough to notice TF32.
    pub fn check(self, a: Noise, b: Noise, mut c: impl FnMut(usize) -> Result<f32>) -> Result<()> {
        let Self { m, k, .. } = self;
        for index in self.probes() {
            let row = index % m;
            let column = index / m;
            let terms = self.factors(index).map(|(i, j)| f64::from(a.at(i)) * f64::from(b.at(j)));
            let found = f64::from(c(index)?);
            let expected = terms.sum::<f64>();
            let tolerance = 2e-5 * (k as f64).sqrt() + 2e-7 * k as f64 + 1e-5 * expected.abs();
            ensure!(
                (found - expected).abs() <= tolerance,
                "{self}: entry ({row}, {column}) is {found}, not {expected}"
            );
        }
        Ok(())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b] = [self.transpose_a, self.transpose_b].map(|is| if is { 'T' } else { 'N' });
        write!(f, "{}x{}x{} {a}{b}", self.m, self.n, self.k)
    }
}
