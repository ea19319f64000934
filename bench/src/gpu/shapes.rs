//! `shapes`: split precision on middle sizes, short sums, batches, A·Aᵀ and seeded shapes.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::cublas::sys::{self as blas, cublasComputeType_t, cublasGemmAlgo_t, cudaDataType_t};
use cudarc::driver::CudaStream;
use fastrand::Rng;
use gpu_device_manager::kernel::{Gemm, Precision, f16};
use gpu_device_manager::{Device, DeviceBuffer, Stream};

use super::issue::Issue;
use crate::peers::bare::{self, Blas, Memory};
use crate::product::{Noise, Shape};
use crate::race::{BARE, Race, Results, US, median};
use crate::report::{Report, Unit};

const MIDDLE: [[usize; 3]; 8] = [
    [3072, 1500, 128],
    [4096, 4096, 128],
    [1536, 1536, 1536],
    [2048, 2048, 2048],
    [512, 6000, 2048],
    [1024, 3000, 2560],
    [8192, 768, 768],
    [8192, 50257, 768],
];
/// The batch, then the sizes.
const BATCHES: [(usize, [usize; 3]); 5] = [
    (96, [1024, 1024, 64]),
    (96, [64, 1024, 1024]),
    (20_000, [128, 16, 128]),
    (1, [128, 200_000, 128]),
    (1, [4095, 33, 4095]),
];
const GRAMS: [usize; 5] = [1024, 2048, 4096, 8192, 16_384];
const SEEDED: usize = 500;
/// A seeded shape is listed if our speed over cuBLAS's is below this.
const LISTED_BELOW: f64 = 0.98;
/// What three products of 16 bits would take: cuBLAS's `f16` product with three times k and an `f32`
/// result, reading and writing both operands once at 4 TB/s, and a launch.
const YARDSTICK: &str = "yardstick";

#[derive(Clone, Copy)]
struct Case {
    shape: Shape,
    batch: usize,
    /// Each matrix starts so many elements into its buffer.
    offset: usize,
    /// Whether B is A.
    is_gram: bool,
}

impl Case {
    fn new(batch: usize, [m, n, k]: [usize; 3]) -> Self {
        Self { shape: Shape::new(m, n, k), batch, offset: 0, is_gram: false }
    }

    fn gram(side: usize) -> Self {
        let shape = Shape { transpose_a: true, ..Shape::new(side, side, side) };
        Self { shape, is_gram: true, ..Self::new(1, [side; 3]) }
    }

    /// Sizes from 8 to 8,192, of which half are multiples of 8.
    fn seeded(random: &mut Rng) -> Self {
        let multiple = if random.bool() { 8 } else { 1 };
        let mut size =
            || (2f64.powf(3.0 + 10.0 * random.f64()) as usize).next_multiple_of(multiple);
        let shape = Shape::new(size(), size(), size());
        let shape = Shape { transpose_a: random.bool(), transpose_b: random.bool(), ..shape };
        let most = ((1 << 26) / shape.lens().iter().sum::<usize>()).max(1) as f64;
        let batch = if random.bool() { 1 } else { most.powf(random.f64()) as usize };
        let offset = if random.u8(..4) == 0 { random.usize(1..4) } else { 0 };
        Self { shape, batch, offset, is_gram: false }
    }

    /// The buffers that hold A, B and C.
    fn buffers(self) -> [usize; 3] {
        [0, usize::from(!self.is_gram), 2]
    }

    /// Where the batch's matrix of this index starts, in each of them.
    fn starts(self, index: usize) -> [usize; 3] {
        self.shape.lens().map(|len| self.offset + index * len)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, batch, offset, is_gram } = self;
        if *is_gram {
            write!(f, "AᵀA of ")?;
        } else if *batch > 1 {
            write!(f, "{batch} of ")?;
        }
        write!(f, "{shape}")?;
        if *offset > 0 { write!(f, " +{offset}") } else { Ok(()) }
    }
}

struct Contenders {
    values: [Vec<f32>; 2],
    stream: Stream,
    ours: [DeviceBuffer<f32>; 3],
    blas: Blas,
    theirs: [Memory; 3],
    halves: [Memory; 2],
    bare_stream: Arc<CudaStream>,
}

impl Contenders {
    fn new(device: &Device, cases: &[Case]) -> Result<Self> {
        let most = |at: usize| cases.iter().map(|it| it.starts(it.batch)[at]).fold(1, usize::max);
        let values = [0, 1].map(|at| Noise(at).take(most(at)));
        let stream = device.create_stream()?;
        let ours = [stream.upload(&values[0])?, stream.upload(&values[1])?, stream.alloc(most(2))?];
        let bare_stream = bare::stream()?;
        let [a, b] = values.each_ref().map(|values| Memory::holding(&bare_stream, values));
        let theirs = [a?, b?, Memory::new(&bare_stream, most(2) * size_of::<f32>())?];
        let [a, b] = [0, 1].map(|at| {
            let len = MIDDLE.iter().map(|sizes| sizes[at] * 3 * sizes[2]).fold(0, usize::max);
            let halves: Vec<_> = Noise(at).take(len).into_iter().map(f16::from_f32).collect();
            Memory::holding(&bare_stream, &halves)
        });
        let blas = Blas::new(&bare_stream)?;
        Ok(Self { values, stream, ours, blas, theirs, halves: [a?, b?], bare_stream })
    }

    /// Races us against cuBLAS in full precision, and checks the last matrix of both results.
    fn race(&mut self, case: Case, issue: Issue, has_yardstick: bool) -> Result<Results> {
        let Self { stream, ours, blas, theirs, halves, bare_stream, .. } = self;
        let in_full = || in_full(blas, theirs, case);
        let in_halves = || in_halves(blas, halves, &theirs[2], case.shape);
        let split = |stream: &Stream| queue(stream, ours, case, true);
        let mut race = Race::new()
            .enter(US, issue.ours(stream, split)?)
            .enter(BARE, issue.bare(bare_stream, &in_full)?);
        if has_yardstick {
            let [a, b, _] = case.shape.lens();
            let rest = 2.0 * ((a + b) * size_of::<f32>()) as f64 / 4e12 + 2e-6;
            let mut sample = issue.bare(bare_stream, &in_halves)?;
            race = race.enter(YARDSTICK, move || Ok(sample()? + rest));
        }
        let results = race.run(6)?;
        // The yardstick has written over cuBLAS's result.
        in_full()?;
        self.check(case)?;
        Ok(results)
    }

    fn check(&self, case: Case) -> Result<()> {
        let starts = case.starts(case.batch - 1);
        let values = [0, 1].map(|at| &self.values[case.buffers()[at]][starts[at]..]);
        let ours = |index: usize| {
            let entry = self.ours[2].slice(starts[2] + index..=starts[2] + index)?;
            Ok(self.stream.download(&entry)?.wait()?[0])
        };
        let theirs = |index: usize| {
            let mut entry = [0.0];
            self.theirs[2].read(&self.bare_stream, starts[2] + index, &mut entry)?;
            Ok(entry[0])
        };
        case.shape.check_on(values, ours).context(US)?;
        case.shape.check_on(values, theirs).context(BARE)
    }
}

pub fn run(device: &Device, report: &Report) -> Result<()> {
    let middle = MIDDLE.map(|sizes| Case::new(1, sizes));
    let batches = BATCHES.map(|(batch, sizes)| Case::new(batch, sizes));
    let named = [&batches[..], &GRAMS.map(Case::gram)].concat();
    let random = &mut Rng::with_seed(4);
    let seeded: Vec<_> = (0..SEEDED).map(|_| Case::seeded(random)).collect();
    let mut contenders = Contenders::new(device, &[&middle[..], &named, &seeded].concat())?;
    let ratio = |results: &Results, at: usize| median(&results.0[at].1) / median(&results.0[0].1);

    let mut ratios = Vec::new();
    for case in middle {
        let results = contenders.race(case, Issue::InGraph, true)?;
        report.case(&case.to_string(), Unit::Microseconds, &results)?;
        ratios.push(ratio(&results, 2));
    }
    summarize("middle sizes", YARDSTICK, &ratios, report)?;
    for case in named {
        let results = contenders.race(case, Issue::InGraph, false)?;
        report.case(&case.to_string(), Unit::Microseconds, &results)?;
    }

    for (issue, name) in [(Issue::InGraph, "in a graph"), (Issue::OneByOne, "one by one")] {
        ratios.clear();
        for &case in &seeded {
            let results = contenders.race(case, issue, false)?;
            if ratio(&results, 1) < LISTED_BELOW {
                report.case(&format!("{case}, {name}"), Unit::Microseconds, &results)?;
            }
            ratios.push(ratio(&results, 1));
        }
        summarize(&format!("seeded shapes {name}"), BARE, &ratios, report)?;
    }
    let Contenders { stream, ours, .. } = &mut contenders;
    let taken = seeded.iter().filter(|&&case| queue(stream, ours, case, false).is_ok()).count();
    report.note(&format!("{taken} of {SEEDED} seeded shapes are split"))
}

fn summarize(name: &str, peer: &str, ratios: &[f64], report: &Report) -> Result<()> {
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    report.ratio(&format!("geometric mean, {name}"), peer, mean)?;
    report.ratio(&format!("minimum, {name}"), peer, ratios.iter().copied().fold(mean, f64::min))
}

/// Queues the product as the row-major `Cᵀ = op(B)ᵀ * op(A)ᵀ`, which is the same memory.
fn queue(
    stream: &Stream,
    [a, b, c]: &mut [DeviceBuffer<f32>; 3],
    case: Case,
    may_fall_back: bool,
) -> gpu_device_manager::Result<()> {
    let Shape { m, n, k, transpose_a, transpose_b } = case.shape;
    let b = if case.is_gram { &*a } else { &*b }.slice(case.offset..)?;
    let a = a.slice(case.offset..)?;
    let mut c = c.slice_mut(case.offset..)?;
    let a = if transpose_a { a.matrix(m, k)?.t() } else { a.matrix(k, m)? };
    let b = if transpose_b { b.matrix(k, n)?.t() } else { b.matrix(n, k)? };
    let c = c.matrix_mut(n, m)?.batched(case.batch, m * n)?;
    let gemm = Gemm::new(b.batched(case.batch, k * n)?, a.batched(case.batch, m * k)?, c);
    let gemm = gemm.precision(Precision::Split);
    if may_fall_back { gemm } else { gemm.without_fallback() }.run(stream)
}

fn in_full(blas: &Blas, buffers: &[Memory; 3], case: Case) -> Result<()> {
    let call = bare::config(case.shape);
    let start = |at: usize| buffers[at].address + (case.offset * size_of::<f32>()) as u64;
    let [a, b, c] = case.buffers().map(|at| start(at) as *mut f32);
    let [step_a, step_b, step_c] = case.shape.lens().map(|len| len as i64);
    let (handle, alpha, beta) = (blas.raw(), &call.alpha, &call.beta);
    let cudarc::cublas::GemmConfig { transa, transb, m, n, k, lda, ldb, ldc, .. } = call;
    // SAFETY: the buffers were sized for this case, and only this handle's stream uses them.
    let status = unsafe {
        match case.batch {
            1 => blas::cublasSgemm_v2(
                handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc,
            ),
            batch => blas::cublasSgemmStridedBatched(
                handle,
                transa,
                transb,
                m,
                n,
                k,
                alpha,
                a,
                lda,
                step_a,
                b,
                ldb,
                step_b,
                beta,
                c,
                ldc,
                step_c,
                batch as i32,
            ),
        }
    };
    Ok(status.result()?)
}

/// With both operands along k, which suits the tensor cores best.
fn in_halves(blas: &Blas, [a, b]: &[Memory; 2], c: &Memory, shape: Shape) -> Result<()> {
    let call =
        bare::config(Shape { transpose_a: true, ..Shape::new(shape.m, shape.n, 3 * shape.k) });
    // SAFETY: the buffers were sized for this shape, and only this handle's stream uses them.
    let status = unsafe {
        blas::cublasGemmEx(
            blas.raw(),
            call.transa,
            call.transb,
            call.m,
            call.n,
            call.k,
            (&raw const call.alpha).cast(),
            a.address as _,
            cudaDataType_t::CUDA_R_16F,
            call.lda,
            b.address as _,
            cudaDataType_t::CUDA_R_16F,
            call.ldb,
            (&raw const call.beta).cast(),
            c.address as _,
            cudaDataType_t::CUDA_R_32F,
            call.ldc,
            cublasComputeType_t::CUBLAS_COMPUTE_32F,
            cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    };
    Ok(status.result()?)
}
