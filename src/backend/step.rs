//! The steps that complex products, `syrk` and `trsm` are made of, as they cross the seam.
//!
//! What a step writes is row-major and not empty, and every count and row stride fits an `i32`. All
//! of its views have the same batch count.

use num_complex::Complex64;

use super::{GemmCall, RawAccess, View};

/// Half of a square matrix, with the diagonal. It names the matrix as it is seen, so the lower
/// triangle of `a.t()` is the upper one of `a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Triangle {
    /// The diagonal and what lies below it.
    Lower,
    /// The diagonal and what lies above it.
    Upper,
}

impl Triangle {
    /// The other triangle, which holds the same entries in the transpose.
    #[must_use]
    pub fn flipped(self) -> Self {
        match self {
            Self::Lower => Self::Upper,
            Self::Upper => Self::Lower,
        }
    }
}

/// The side of the unknown `x` on which the triangular matrix stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// `a * x = alpha * b`.
    Left,
    /// `x * a = alpha * b`.
    Right,
}

/// What the diagonal of a triangular matrix holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Diagonal {
    /// The values that are stored there.
    NonUnit,
    /// Ones. What is stored there is not read.
    Unit,
}

#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) work: Work,
    /// As much as the backend has asked for, apart from all operands.
    pub(crate) scratch: RawAccess,
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Gemm(GemmCall),
    /// Only a transposed input is conjugated. With an alpha of 0, the inner dimension is 0.
    ComplexGemm(ComplexGemm),
    /// `a` and `b` are both transposed, or neither is. With an alpha of 0, they have no columns.
    Syrk(RankUpdate),
    /// Alpha is not 0.
    Trsm(Solve),
    Merge(Merge),
    Unfold(Unfold),
}

/// `c = alpha * a * b + beta * c`.
#[derive(Clone, Copy)]
pub(crate) struct ComplexGemm {
    pub(crate) alpha: Complex64,
    pub(crate) beta: Complex64,
    pub(crate) a: View,
    pub(crate) b: View,
    pub(crate) c: View,
    /// Of `a` and `b`.
    pub(crate) conjugated: [bool; 2],
}

/// In one triangle, `c = alpha * a * aᵀ + beta * c`, or with `b`, `alpha * (a * bᵀ + b * aᵀ) + beta * c`.
#[derive(Clone, Copy)]
pub(crate) struct RankUpdate {
    pub(crate) triangle: Triangle,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) a: View,
    pub(crate) b: Option<View>,
    pub(crate) c: View,
}

/// Replaces `b` with the solution of a triangular system.
#[derive(Clone, Copy)]
pub(crate) struct Solve {
    pub(crate) side: Side,
    pub(crate) triangle: Triangle,
    pub(crate) diagonal: Diagonal,
    pub(crate) alpha: f64,
    pub(crate) a: View,
    pub(crate) b: View,
}

impl Solve {
    /// The same system, with both sides of its equation transposed.
    pub(crate) fn t(self) -> Self {
        let side = if self.side == Side::Left { Side::Right } else { Side::Left };
        Self { side, triangle: self.triangle.flipped(), a: self.a.t(), b: self.b.t(), ..self }
    }

    pub(crate) fn on_left(self) -> Self {
        if self.side == Side::Left { self } else { self.t() }
    }
}

/// In one triangle, `c = sums + beta * c`. With a beta of 0, `c` is not read.
#[derive(Clone, Copy)]
pub(crate) struct Merge {
    pub(crate) triangle: Triangle,
    /// Row-major.
    pub(crate) sums: View,
    /// Whether the transpose of the sums is added as well.
    pub(crate) adds_transpose: bool,
    pub(crate) beta: f64,
    pub(crate) c: View,
}

/// Writes each entry of a complex matrix, conjugated and then multiplied, into a real matrix.
#[derive(Clone, Copy)]
pub(crate) struct Unfold {
    /// Row-major.
    pub(crate) src: View,
    pub(crate) is_conjugated: bool,
    /// A factor of 1 is not applied, which would make a NaN of an infinity.
    pub(crate) factor: Complex64,
    pub(crate) form: Form,
    /// Its address and strides are those of whole pairs of elements.
    pub(crate) dst: View,
}

/// The block of real numbers that stands for a complex one.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    /// `[re, im]`. The destination may be the source.
    Row,
    /// `re` above `im`.
    Column,
    /// `[re, im]` above `[im, re]`, where the last three are multiplied by these signs.
    Square([f64; 3]),
}

impl Work {
    pub(crate) fn accesses(&self) -> Vec<RawAccess> {
        let (written, read) = match *self {
            Self::Gemm(call) => return call.accesses(),
            Self::ComplexGemm(ComplexGemm { a, b, c, .. }) => (c, [Some(a), Some(b)]),
            Self::Syrk(RankUpdate { a, b, c, .. }) => (c, [Some(a), b]),
            Self::Trsm(Solve { a, b, .. }) => (b, [Some(a), None]),
            Self::Merge(Merge { sums, c, .. }) => (c, [Some(sums), None]),
            Self::Unfold(Unfold { src, dst, .. }) => (dst, [Some(src), None]),
        };
        let read = read.into_iter().flatten().map(|view| view.access(false));
        read.chain([written.access(true)]).collect()
    }
}
