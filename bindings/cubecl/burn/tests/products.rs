//! Our products against sums on the host. On the host backend Burn can only upload, view and download, so
//! the tests that need one of its kernels say so.

#[path = "../../../../tests/common/needs.rs"]
mod needs;

use burn::module::{Module, Param};
use burn::nn;
use burn::tensor::{DType, Device, DeviceType, Tensor, TensorData};
use gpu_device_manager_burn::{Linear, Precision, matmul, matmul_in};

fn is_met(reason: &str) -> bool {
    reason == "needs an NVIDIA GPU" && !Device::enumerate(DeviceType::Cuda).is_empty()
}

/// A tensor on the host, in row-major order. Its elements are small integers, so all sums are exact.
#[derive(Clone)]
struct Array<const D: usize> {
    shape: [usize; D],
    values: Vec<f32>,
}

fn indices<const D: usize>(shape: [usize; D]) -> impl Iterator<Item = [usize; D]> {
    (0..shape.iter().product()).map(move |flat: usize| {
        std::array::from_fn(|axis| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis])
    })
}

impl<const D: usize> Array<D> {
    fn new(shape: [usize; D], element: impl FnMut([usize; D]) -> f32) -> Self {
        Self { shape, values: indices(shape).map(element).collect() }
    }

    fn random(shape: [usize; D], seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self::new(shape, |_| random.i8(-3..=3).into())
    }

    /// A dimension of 1 broadcasts.
    fn flat(&self, index: [usize; D]) -> usize {
        index.into_iter().zip(self.shape).fold(0, |flat, (at, count)| flat * count + at % count)
    }

    fn at(&self, index: [usize; D]) -> f32 {
        self.values[self.flat(index)]
    }

    fn swap(&self, x: usize, y: usize) -> Self {
        let swapped = |mut list: [usize; D]| {
            list.swap(x, y);
            list
        };
        Self::new(swapped(self.shape), |index| self.at(swapped(index)))
    }

    fn times(&self, other: &Self) -> Self {
        let mut shape = std::array::from_fn(|axis| self.shape[axis].max(other.shape[axis]));
        shape[D - 2..].copy_from_slice(&[self.shape[D - 2], other.shape[D - 1]]);
        Self::new(shape, |index| {
            let term = |inner| {
                let (mut left, mut right) = (index, index);
                (left[D - 1], right[D - 2]) = (inner, inner);
                self.at(left) * other.at(right)
            };
            (0..self.shape[D - 1]).map(term).sum()
        })
    }

    /// Over the dimensions where `shape` has 1.
    fn sum_to(&self, shape: [usize; D]) -> Self {
        let mut sums = Self::new(shape, |_| 0.0);
        for index in indices(self.shape) {
            let flat = sums.flat(index);
            sums.values[flat] += self.at(index);
        }
        sums
    }

    fn upload_as(&self, dtype: DType, device: &Device) -> Tensor<D> {
        Tensor::from_data(TensorData::new(self.values.clone(), self.shape), (device, dtype))
    }

    fn upload(&self) -> Tensor<D> {
        self.upload_as(DType::F32, &Device::cuda(0))
    }

    /// A view of an array that is stored with these dimensions swapped.
    fn upload_swapped(&self, x: usize, y: usize) -> Tensor<D> {
        self.swap(x, y).upload().swap_dims(x, y)
    }

    #[track_caller]
    fn check<const E: usize>(&self, tensor: Tensor<E>) {
        if D == E {
            assert_eq!(tensor.dims()[..], self.shape[..]);
        }
        assert_eq!(tensor.into_data().iter::<f32>().collect::<Vec<_>>(), self.values);
    }
}

fn factors<const D: usize>(a: [usize; D], b: [usize; D]) -> (Array<D>, Array<D>) {
    (Array::random(a, 1), Array::random(b, 2))
}

#[test]
fn each_type_and_precision_multiplies() {
    let (a, b) = factors([5, 7], [7, 3]);
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let [x, y] = [&a, &b].map(|factor| factor.upload_as(dtype, &Device::cuda(0)));
        for precision in [Precision::Full, Precision::Split, Precision::Tf32] {
            a.times(&b).check(matmul_in(precision, x.clone(), y.clone()));
        }
        let product = matmul(x, y);
        assert_eq!(product.dtype(), dtype);
        a.times(&b).check(product);
    }
}

#[test]
fn factors_may_be_transposed_vectors_or_empty() {
    for sizes in indices([4; 3]) {
        let [rows, inner, columns] = sizes.map(|size| [0, 1, 3, 33][size]);
        let (a, b) = factors([2, rows, inner], [2, inner, columns]);
        let c = a.times(&b);
        for x in [a.upload(), a.upload_swapped(1, 2)] {
            for y in [b.upload(), b.upload_swapped(1, 2)] {
                c.check(matmul(x.clone(), y));
            }
        }
    }
}

#[test]
fn batches_broadcast_and_may_be_permuted() {
    for has in indices([2; 6]) {
        let count = |bit: usize| if has[bit] == 1 { [2, 3, 4][bit % 3] } else { 1 };
        let (a, b) =
            factors([count(0), count(1), count(2), 3, 5], [count(3), count(4), count(5), 5, 2]);
        let c = a.times(&b);
        c.check(matmul(a.upload(), b.upload()));
        // The first is how attention sees its heads.
        c.check(matmul(a.upload_swapped(2, 3), b.upload_swapped(0, 2)));
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn factors_may_be_slices_or_have_no_dense_dimension() {
    let (a, b) = factors([2, 3, 5], [2, 5, 4]);
    a.times(&b).check(matmul(a.upload_swapped(0, 2), b.upload()));
    let row = Array::random([2, 1, 4], 3);
    let rows = Array::new(b.shape, |index| row.at(index));
    a.times(&rows).check(matmul(a.upload(), row.upload().expand(b.shape)));
    let large = Array::random([3, 9, 70], 4);
    for start in [1, 64] {
        let part = Array::new(b.shape, |[x, y, z]| large.at([x + 1, y + 2, z + start]));
        let slice = large.upload().slice([1..3, 2..7, start..start + 4]);
        a.times(&part).check(matmul(a.upload(), slice));
    }
}

#[test]
#[should_panic(expected = "matmul: the shapes [2, 3, 4] and [3, 4, 5] have no product")]
fn batches_that_differ_are_refused() {
    let (a, b) = factors([2, 3, 4], [3, 4, 5]);
    matmul(a.upload(), b.upload());
}

#[test]
#[should_panic(expected = "matmul: the shapes [3, 4] and [5, 2] have no product")]
fn inner_dimensions_that_differ_are_refused() {
    let (a, b) = factors([3, 4], [5, 2]);
    matmul(a.upload(), b.upload());
}

#[test]
#[should_panic(expected = "matmul: the types differ")]
fn types_that_differ_are_refused() {
    let (a, b) = factors([2, 2], [2, 2]);
    matmul(a.upload(), b.upload_as(DType::F16, &Device::cuda(0)));
}

fn burns_layer(weight: &Array<2>, bias: Option<&Array<1>>, device: &Device) -> nn::Linear {
    nn::Linear {
        weight: Param::from_tensor(weight.upload_as(DType::F32, device)),
        bias: bias.map(|bias| Param::from_tensor(bias.upload_as(DType::F32, device))),
    }
}

#[test]
fn a_layer_adds_its_bias_and_loads_burns_records() {
    let device = Device::cuda(0);
    let (x, weight) = factors([6, 8], [8, 4]);
    let (bias, product) = (Array::random([4], 3), x.times(&weight));
    let input = Array { shape: [2, 3, 8], values: x.values }.upload();
    product.check(Linear::from(burns_layer(&weight, None, &device)).forward(input.clone()));

    let record = burns_layer(&weight, Some(&bias), &device).into_record();
    let other = burns_layer(&Array::random([8, 4], 4), Some(&Array::random([4], 5)), &device);
    let output = Linear::from(other).load_record(record).forward(input);
    assert_eq!(output.dims(), [2, 3, 4]);
    Array::new([6, 4], |index| product.at(index) + bias.at([index[1]])).check(output);
}

#[test]
fn a_layer_takes_a_vector_or_no_tokens() {
    let (x, weight) = factors([1, 8], [8, 4]);
    let zeros = Array::new([4], |_| 0.0);
    let layer = Linear::from(burns_layer(&weight, Some(&zeros), &Device::cuda(0)));
    x.times(&weight).check(layer.forward(Array { shape: [8], values: x.values.clone() }.upload()));
    Array::random([2, 0, 4], 0).check(layer.forward(Array::random([2, 0, 8], 0).upload()));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gradients_reach_the_factors_that_ask_and_sum_over_broadcasts() {
    let (a, b) = factors([2, 1, 3, 5], [1, 4, 5, 6]);
    let of_c = Array::random([2, 4, 3, 6], 3);
    let of_a = of_c.times(&b.swap(2, 3)).sum_to(a.shape);
    let of_b = a.swap(2, 3).times(&of_c).sum_to(b.shape);
    let plain = Device::cuda(0).autodiff();
    for device in [plain.clone(), plain.gradient_checkpointing()] {
        for asks in [[true, true], [true, false], [false, true]] {
            let [x, y, weights] = [&a, &b, &of_c].map(|array| array.upload_as(DType::F32, &device));
            let (x, y) = (x.set_require_grad(asks[0]), y.set_require_grad(asks[1]));
            // With checkpointing, the backward pass computes the negated factors again.
            let gradients = (matmul(-x.clone(), -y.clone()) * weights).backward();
            for ((factor, expected), asks) in [(x, &of_a), (y, &of_b)].into_iter().zip(asks) {
                match factor.grad(&gradients) {
                    Some(gradient) => expected.check(gradient),
                    None => assert!(!asks),
                }
            }
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_layer_has_gradients_for_its_input_weight_and_bias() {
    let device = Device::cuda(0).autodiff();
    let (x, weight) = factors([6, 5], [5, 3]);
    let of_y = Array::random([6, 3], 4);
    let layer = Linear::from(burns_layer(&weight, Some(&Array::random([3], 3)), &device));
    let input = x.upload_as(DType::F32, &device).require_grad();
    let output = layer.forward(input.clone().reshape([2, 3, 5])).reshape([6, 3]);
    let gradients = (output * of_y.upload_as(DType::F32, &device)).backward();
    of_y.times(&weight.swap(0, 1)).check(input.grad(&gradients).unwrap());
    x.swap(0, 1).times(&of_y).check(layer.weight.grad(&gradients).unwrap());
    of_y.sum_to([1, 3]).check(layer.bias.unwrap().grad(&gradients).unwrap());
}
