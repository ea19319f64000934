//! The steps of complex products, `syrk` and `trsm` on the CPU.

use num_complex::Complex64;

use super::Number;
use super::strided::Strided;
use crate::backend::{
    ComplexGemm, Diagonal, ElementType, Form, Merge, RankUpdate, Solve, Triangle, Unfold, View,
    Work, ranges,
};

/// The rows that are computed at once. Products do all the work but that within such a panel.
const PANEL: usize = 64;

/// # Safety
/// Every address of `work` is valid for what it describes, and nothing else uses the result.
pub(in crate::backend::host) unsafe fn run_step(work: &Work) {
    /// Calls `function` for each matrix of `view`, with the type of its real numbers.
    macro_rules! each {
        ($function:ident($call:expr), $view:expr) => {
            (0..$view.batch).for_each(|index| match $view.element.real() {
                ElementType::F64 => $function::<f64>($call, index),
                _ => $function::<f32>($call, index),
            })
        };
    }
    // SAFETY: as above.
    unsafe {
        match work {
            Work::Gemm(call) => super::run(call),
            Work::ComplexGemm(call) => each!(complex_product(call), call.c),
            Work::Syrk(call) => each!(update(call), call.c),
            Work::Trsm(call) => each!(solve(&call.on_left()), call.b),
            Work::Merge(call) => each!(merge(call), call.c),
            Work::Unfold(call) => each!(unfold(call), call.src),
        }
    }
}

fn matrix<T: Copy>(view: View, index: usize) -> Strided<T> {
    Strided::of(view.address, view.operand, index)
}

/// The real parts of a complex matrix, and the imaginary ones.
fn parts<T: Copy>(view: View, index: usize) -> [Strided<T>; 2] {
    let Strided { first, down, across } = matrix::<[T; 2]>(view, index);
    let first = first.cast::<T>();
    [first, first.wrapping_add(1)].map(|first| Strided {
        first,
        down: 2 * down,
        across: 2 * across,
    })
}

unsafe fn load<T: Number>([re, im]: [Strided<T>; 2], row: usize, column: usize) -> Complex64 {
    // SAFETY: the caller vouches for the entry.
    unsafe { Complex64::new((*re.at(row, column)).into(), (*im.at(row, column)).into()) }
}

/// A real factor leaves the two parts apart, so that an infinity in one makes no NaN of the other.
fn scaled(value: Complex64, factor: Complex64) -> Complex64 {
    if factor.im == 0.0 { value * factor.re } else { value * factor }
}

unsafe fn complex_product<T: Number>(call: &ComplexGemm, index: usize) {
    let ComplexGemm { alpha, beta, conjugated, .. } = *call;
    let View { rows: m, columns: n, .. } = call.c;
    let [[a_re, a_im], [b_re, b_im], c] = [call.a, call.b, call.c].map(|it| parts::<T>(it, index));
    let [a_sign, b_sign] = conjugated.map(|is_conjugated| if is_conjugated { -1.0 } else { 1.0 });
    let mut sums = [(); 2].map(|()| vec![T::narrow(0.0); m * n]);
    let [re, im] = sums.each_mut().map(|sums| Strided::dense(sums, n));
    // SAFETY: the caller vouches for the operands, and the sums have the shape of `c`.
    unsafe {
        for (sign, operands) in [
            (1.0, [a_re, b_re, re]),
            (-a_sign * b_sign, [a_im, b_im, re]),
            (b_sign, [a_re, b_im, im]),
            (a_sign, [a_im, b_re, im]),
        ] {
            T::product([m, call.a.columns, n], [sign, 1.0].map(T::narrow), operands);
        }
        for row in 0..m {
            for column in 0..n {
                let mut value = scaled(load([re, im], row, column), alpha);
                if beta != Complex64::ZERO {
                    value += scaled(load(c, row, column), beta);
                }
                *c[0].at(row, column) = T::narrow(value.re);
                *c[1].at(row, column) = T::narrow(value.im);
            }
        }
    }
}

/// Sets one row of a triangle of `c`, whose order is `n`, to its sums plus beta times itself.
unsafe fn add_to_row<T: Number>(
    c: Strided<T>,
    [row, n]: [usize; 2],
    triangle: Triangle,
    beta: f64,
    sum: impl Fn(usize) -> f64,
) {
    for column in if triangle == Triangle::Lower { 0..row + 1 } else { row..n } {
        // SAFETY: the caller vouches for the triangle.
        unsafe {
            let entry = c.at(row, column);
            let old = if beta == 0.0 { 0.0 } else { beta * (*entry).into() };
            *entry = T::narrow(sum(column) + old);
        }
    }
}

unsafe fn update<T: Number>(call: &RankUpdate, index: usize) {
    let RankUpdate { triangle, alpha, beta, .. } = *call;
    let View { rows: n, columns: k, .. } = call.a;
    let [a, b, c] = [call.a, call.b.unwrap_or(call.a), call.c].map(|it| matrix::<T>(it, index));
    let terms = &[[a, b], [b, a]][..1 + usize::from(call.b.is_some())];
    let mut panel = vec![T::narrow(0.0); PANEL.min(n) * n];
    let sums = Strided::dense(&mut panel, n);
    for rows in ranges(n, PANEL) {
        let columns = if triangle == Triangle::Lower { 0..rows.end } else { rows.start..n };
        // SAFETY: the caller vouches for the operands, and the panel has room for these rows.
        unsafe {
            for (at, [left, right]) in terms.iter().enumerate() {
                let left = left.starting_at(rows.start, 0);
                let right = right.starting_at(columns.start, 0).transposed();
                let operands = [left, right, sums.starting_at(0, columns.start)];
                let scalars = [alpha, if at == 0 { 0.0 } else { 1.0 }].map(T::narrow);
                T::product([rows.len(), k, columns.len()], scalars, operands);
            }
            for (at, row) in rows.enumerate() {
                add_to_row(c, [row, n], triangle, beta, |column| (*sums.at(at, column)).into());
            }
        }
    }
}

unsafe fn merge<T: Number>(call: &Merge, index: usize) {
    let [sums, c] = [call.sums, call.c].map(|view| matrix::<T>(view, index));
    let n = call.c.rows;
    for row in 0..n {
        // SAFETY: the caller vouches for both squares.
        unsafe {
            add_to_row(c, [row, n], call.triangle, call.beta, |column| {
                let mirrored =
                    if call.adds_transpose { (*sums.at(column, row)).into() } else { 0.0 };
                (*sums.at(row, column)).into() + mirrored
            });
        }
    }
}

/// By substitution, for a system on the left side.
unsafe fn solve<T: Number>(call: &Solve, index: usize) {
    let View { rows: n, columns: sides, .. } = call.b;
    let [mut a, mut b] = [call.a, call.b].map(|view| matrix::<T>(view, index));
    if call.triangle == Triangle::Upper {
        // Read from its end, an upper triangle is a lower one.
        a = Strided { first: a.at(n - 1, n - 1), down: -a.down, across: -a.across };
        b = Strided { first: b.at(n - 1, 0), down: -b.down, ..b };
    }
    let scalars = [-1.0, call.alpha].map(T::narrow);
    // SAFETY: the caller vouches for the operands. Each product writes other rows than it reads.
    unsafe {
        for rows in ranges(n, PANEL) {
            let [panel, rest] = [a, b].map(|matrix| matrix.starting_at(rows.start, 0));
            T::product([rows.len(), rows.start, sides], scalars, [panel, b, rest]);
            for row in rows.clone() {
                let pivot =
                    if call.diagonal == Diagonal::Unit { 1.0 } else { (*a.at(row, row)).into() };
                for side in 0..sides {
                    let term = |at| (*a.at(row, at)).into() * (*b.at(at, side)).into();
                    let known: f64 = (rows.start..row).map(term).sum();
                    *b.at(row, side) = T::narrow(((*b.at(row, side)).into() - known) / pivot);
                }
            }
        }
    }
}

unsafe fn unfold<T: Number>(call: &Unfold, index: usize) {
    let src = parts::<T>(call.src, index);
    let dst = matrix::<T>(call.dst, index);
    for row in 0..call.src.rows {
        for column in 0..call.src.columns {
            // SAFETY: the caller vouches for both matrices.
            unsafe {
                let value = load(src, row, column);
                let value = if call.is_conjugated { value.conj() } else { value };
                let Complex64 { re, im } = scaled(value, call.factor);
                let store = |row, column, values: &[f64]| {
                    for (at, &value) in values.iter().enumerate() {
                        *dst.at(row, column + at) = T::narrow(value);
                    }
                };
                match call.form {
                    Form::Row => store(row, 2 * column, &[re, im]),
                    Form::Column => {
                        store(2 * row, column, &[re]);
                        store(2 * row + 1, column, &[im]);
                    }
                    Form::Square(signs) => {
                        store(2 * row, 2 * column, &[re, signs[0] * im]);
                        store(2 * row + 1, 2 * column, &[signs[1] * im, signs[2] * re]);
                    }
                }
            }
        }
    }
}
