//! GEMM cases with operands in any layout, checked against a dense product in `f64`.

use fastrand::Rng;
use gpu_device_manager::kernel::{Activation, Element, Gemm, bf16, f16};

use crate::common::Rig;

pub trait Number: Element + Into<f64> {
    /// The relative error of a result that is not exact.
    const ERROR: f64;
    fn of(value: f64) -> Self;
    fn scalar(value: f64) -> Self::Scalar;
}

macro_rules! number {
    ($($type:ty: $error:expr, $of:expr);*) => {$(
        impl Number for $type {
            const ERROR: f64 = $error;

            fn of(value: f64) -> Self {
                $of(value)
            }

            fn scalar(value: f64) -> Self::Scalar {
                value as _
            }
        }
    )*};
}
// cuBLASLt's GELU takes an approximate tanh, in single precision even for f64.
number!(f32: 1e-3, |value| value as f32; f64: 1e-3, |value| value; f16: 2e-3, f16::from_f64; bf16: 1e-2, bf16::from_f64);

/// Where a matrix lies in its buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub offset: usize,
    pub padding: usize,
    pub transposed: bool,
    /// For an input, one matrix for the whole batch.
    pub broadcast: bool,
}

impl Place {
    pub fn random(random: &mut Rng) -> Self {
        Self {
            offset: random.usize(..4),
            padding: random.usize(..4),
            transposed: random.bool(),
            broadcast: random.u8(..4) == 0,
        }
    }

    /// The stored rows and columns, the row stride and the batch stride.
    fn stored(self, rows: usize, columns: usize) -> [usize; 4] {
        let (rows, columns) = if self.transposed { (columns, rows) } else { (rows, columns) };
        let stride = columns + self.padding;
        [rows, columns, stride, if self.broadcast { 0 } else { rows * stride + self.padding }]
    }

    fn index(self, shape: (usize, usize), matrix: usize, row: usize, column: usize) -> usize {
        let [_, _, stride, step] = self.stored(shape.0, shape.1);
        let (row, column) = if self.transposed { (column, row) } else { (row, column) };
        self.offset + matrix * step + row * stride + column
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub sizes: [usize; 3],
    pub batch: usize,
    pub places: [Place; 3],
    pub alpha: f64,
    pub beta: f64,
    pub device_scalars: bool,
    pub bias: bool,
    pub activation: Option<Activation>,
}

impl Case {
    pub fn plain(m: usize, n: usize, k: usize) -> Self {
        let (alpha, beta, places) = (1.0, 0.0, [Place::default(); 3]);
        Self {
            sizes: [m, n, k],
            batch: 1,
            places,
            alpha,
            beta,
            device_scalars: false,
            bias: false,
            activation: None,
        }
    }

    pub fn random(random: &mut Rng) -> Self {
        let [m, n, k] = [(); 3].map(|()| [1, 2, 3, 7, 8, 16, 17][random.usize(..7)]);
        let places = [(); 3].map(|()| Place::random(random));
        let (alpha, beta) = ([1.0, -2.0][random.usize(..2)], [0.0, 1.0, -1.0][random.usize(..3)]);
        Self { places, alpha, beta, ..Self::plain(m, n, k) }
    }

    /// Runs the case on small integers, so that all but GELU is exact until it is rounded to `T`.
    /// What BLAS's rules say is not read holds NaN, and the padding of c must stay as it was.
    pub fn check<T: Number>(mut self, rig: &Rig) {
        self.places[2].broadcast = false;
        let Self { sizes: [m, n, k], batch, places, alpha, beta, .. } = self;
        let (shapes, mut random) = ([(m, k), (k, n), (m, n)], Rng::with_seed(7));
        let mut draw =
            |len: usize| -> Vec<f64> { (0..len).map(|_| f64::from(random.i8(-2..=2))).collect() };
        let [mut a, mut b, mut c] = [0, 1, 2].map(|at| {
            let [rows, _, stride, step] = places[at].stored(shapes[at].0, shapes[at].1);
            draw(places[at].offset + batch * step + rows * stride + 1)
        });
        let (bias, mut expected) = (draw(n + 1), c.clone());
        let index = |operand: usize, matrix, row, column| {
            places[operand].index(shapes[operand], matrix, row, column)
        };
        let dense = |operand: usize, values: &[f64], matrix| -> Vec<f64> {
            let (rows, columns) = shapes[operand];
            (0..rows * columns)
                .map(|at| values[index(operand, matrix, at / columns, at % columns)])
                .collect()
        };
        let sums: Vec<_> = (0..batch)
            .map(|matrix| multiply(self.sizes, &dense(0, &a, matrix), &dense(1, &b, matrix)))
            .collect();
        for (matrix, at) in (0..batch).flat_map(|matrix| (0..m * n).map(move |at| (matrix, at))) {
            let (row, column, sum) = (at / n, at % n, sums[matrix][at]);
            let at = index(2, matrix, row, column);
            expected[at] = activate(
                self.activation,
                alpha * sum + beta * c[at] + if self.bias { bias[column + 1] } else { 0.0 },
            );
            c[at] = if beta == 0.0 { f64::NAN } else { c[at] };
        }
        if alpha == 0.0 && !self.device_scalars {
            a.fill(f64::NAN);
            b.fill(f64::NAN);
        }

        let actual =
            self.run::<T>(rig, [a, b, c, bias]).unwrap_or_else(|error| panic!("{error}: {self:?}"));
        let error = if self.activation == Some(Activation::Gelu) { T::ERROR } else { 0.0 };
        for (at, (actual, expected)) in actual.into_iter().map(Into::into).zip(expected).enumerate()
        {
            let (name, expected): (_, f64) = (std::any::type_name::<T>(), T::of(expected).into());
            assert!(
                (actual - expected).abs() <= error * expected.abs().max(1.0),
                "{actual} for {expected} at {at} in {name}: {self:?}"
            );
        }
    }

    fn run<T: Number>(
        self,
        rig: &Rig,
        values: [Vec<f64>; 4],
    ) -> gpu_device_manager::Result<Vec<T>> {
        let Self { sizes: [m, n, k], batch, places, .. } = self;
        let upload = |values: Vec<f64>| {
            rig.stream.upload(&values.into_iter().map(T::of).collect::<Vec<_>>()).unwrap()
        };
        let [a, b, mut c, bias] = values.map(upload);
        let scalars = rig.stream.upload(&[self.alpha, self.beta].map(T::scalar))?;
        let (alpha, beta, bias) = (scalars.slice(..1)?, scalars.slice(1..)?, bias.slice(1..)?);
        let (a, b, mut result) = (
            a.slice(places[0].offset..)?,
            b.slice(places[1].offset..)?,
            c.slice_mut(places[2].offset..)?,
        );
        macro_rules! view {
            ($slice:ident.$method:ident, $place:expr, $rows:expr, $columns:expr) => {{
                let [rows, columns, stride, step] = $place.stored($rows, $columns);
                let matrix = $slice.$method(rows, columns, stride)?.batched(batch, step)?;
                if $place.transposed { matrix.t() } else { matrix }
            }};
        }
        let (a, b) =
            (view!(a.matrix_strided, places[0], m, k), view!(b.matrix_strided, places[1], k, n));
        let mut gemm = Gemm::new(a, b, view!(result.matrix_strided_mut, places[2], m, n));
        gemm = match self.device_scalars {
            true => gemm.scale_from(&alpha, &beta),
            false => gemm.scale(T::scalar(self.alpha), T::scalar(self.beta)),
        };
        gemm = if self.bias { gemm.bias(&bias) } else { gemm };
        self.activation.into_iter().fold(gemm, Gemm::activation).run(&rig.stream)?;
        Ok(rig.get(&c))
    }
}

fn multiply([m, n, k]: [usize; 3], a: &[f64], b: &[f64]) -> Vec<f64> {
    let (mut c, [a_step, step]) = (vec![0.0; m * n], [k, n].map(|step| step.max(1) as isize));
    // SAFETY: the three are dense row-major matrices of these sizes.
    unsafe {
        matrixmultiply::dgemm(
            m,
            k,
            n,
            1.0,
            a.as_ptr(),
            a_step,
            1,
            b.as_ptr(),
            step,
            1,
            0.0,
            c.as_mut_ptr(),
            step,
            1,
        )
    };
    c
}

fn activate(activation: Option<Activation>, x: f64) -> f64 {
    match activation {
        None => x,
        Some(Activation::Relu) => x.max(0.0),
        Some(_) => {
            x / 2.0
                * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
    }
}

/// Checks `case` in every element type.
pub fn check_all(rig: &Rig, case: Case) {
    case.check::<f32>(rig);
    case.check::<f64>(rig);
    case.check::<f16>(rig);
    case.check::<bf16>(rig);
}
