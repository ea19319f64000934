//! How routines are cut at sizes that no test could compute.

use num_complex::Complex64;

use super::submit::steps_of;
use super::*;
use crate::backend::{ComplexGemm, Diagonal, RankUpdate, Side, Solve, Triangle};

const SIZES: [usize; 5] = [1, 300, 5000, 40_001, 3_000_000];

fn dense(element: ElementType, [batch, rows, columns]: [usize; 3], transposed: bool) -> View {
    if transposed {
        return dense(element, [batch, columns, rows], false).t();
    }
    let operand = Operand { transposed, stride: columns, batch_stride: 0 };
    View { address: 1 << 50, element, operand, batch, rows, columns }
        .repeated(batch, rows * columns)
}

/// The batch count, m, n and k of each problem whose operands a GPU could hold.
fn problems() -> impl Iterator<Item = [usize; 4]> {
    let all = (0..375)
        .map(|at| [[1, 7, 900][at / 125], SIZES[at / 25 % 5], SIZES[at / 5 % 5], SIZES[at % 5]]);
    all.filter(|&[batch, m, n, k]| batch * (m * k + k * n + m * n) < 1 << 34)
}

/// The multiplications of its real products. Those that run beside a temporary leave it room.
fn multiplications(routine: &impl Routine) -> usize {
    let steps = steps_of(routine, Precision::Split, None, 0);
    let product = |&(work, held): &(Work, usize)| {
        let Work::Gemm(GemmCall { shape, .. }) = work else { return 0 };
        let GemmShape { element, m, n, k, batch, .. } = shape;
        let scratch = (m + n) * k * element.size() + PRODUCT_SPARE;
        assert!(held == 0 || held + scratch <= MOST_SCRATCH, "{held} beside {shape:?}");
        m * n * k * batch
    };
    steps.list.iter().map(product).sum()
}

#[test]
fn a_complex_product_of_any_size_keeps_to_its_scratch_memory() {
    for ([batch, m, n, k], transposed) in problems().flat_map(|it| [(it, false), (it, true)]) {
        let view = |rows, columns, transposed| {
            dense(ElementType::Complex32, [batch, rows, columns], transposed)
        };
        let product = ComplexGemm {
            alpha: Complex64::I,
            beta: Complex64::I,
            a: view(m, k, transposed),
            b: view(k, n, transposed),
            c: view(m, n, false),
            conjugated: [false; 2],
        };
        assert_eq!(multiplications(&product), 4 * m * n * k * batch);
    }
}

#[test]
fn an_update_of_any_size_keeps_to_its_scratch_memory_and_repeats_little() {
    for [batch, n, _, k] in problems().filter(|&[_, m, n, _]| m == n) {
        let a = dense(ElementType::F32, [batch, n, k], false);
        let c = dense(ElementType::F32, [batch, n, n], false);
        let update = RankUpdate { triangle: Triangle::Lower, alpha: 1.0, beta: 1.0, a, b: None, c };
        let entries = multiplications(&update) / (k * batch);
        assert!((n * n / 2..=n * (n + n.min(1024)) / 2).contains(&entries), "{entries} of {n}");
    }
}

/// Each n and k was timed on an H200.
#[test]
fn an_update_is_split_only_where_that_gains() {
    let is_large = |(n, k)| {
        let a = dense(ElementType::F32, [1, n, k], false);
        let c = dense(ElementType::F32, [1, n, n], false);
        RankUpdate { triangle: Triangle::Lower, alpha: 1.0, beta: 1.0, a, b: None, c }.is_large()
    };
    for slower in [(2048, 512), (3072, 256), (4096, 256), (6144, 128), (8192, 128)] {
        assert!(!is_large(slower), "{slower:?}");
    }
    for faster in [(512, 8192), (1024, 2048), (2048, 1024), (4096, 384), (6144, 256), (12288, 128)]
    {
        assert!(is_large(faster), "{faster:?}");
    }
}

#[test]
fn products_do_most_of_a_large_solve() {
    for (order, least_share) in [(4096, 0.87), (16_000, 0.96)] {
        let square = dense(ElementType::F32, [1, order, order], false);
        let solve = Solve {
            side: Side::Right,
            triangle: Triangle::Upper,
            diagonal: Diagonal::NonUnit,
            alpha: 1.0,
            a: square,
            b: square,
        };
        let share = multiplications(&solve) as f64 / (order.pow(3) / 2) as f64;
        assert!(solve.is_large() && (least_share..1.0).contains(&share), "{share}");
    }
}
