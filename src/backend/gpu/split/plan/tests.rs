use fastrand::Rng;

use super::*;
use crate::backend::{ElementType, Operand};
use crate::config::{Backend, Precision};

fn device(compute_capability: (u32, u32), processors: u32, terabytes: f64) -> Properties {
    Properties {
        id: 0,
        backend: Backend::Cuda,
        name: String::new(),
        uuid: String::new(),
        pci_address: None,
        compute_capability,
        driver_version: (13, 0),
        total_memory: 80 << 30,
        processors,
        warp_size: 32,
        max_threads_per_block: 1024,
        max_block: [1024, 1024, 64],
        max_grid: [i32::MAX as u32, 65_535, 65_535],
        max_shared_memory: 163 << 10,
        peak_bandwidth: Some((terabytes * 1e12) as u64),
    }
}

fn h200(is_portable: bool) -> Machine {
    Machine::new(&device((9, 0), 132, 4.8), is_portable).unwrap()
}

fn a100() -> Machine {
    Machine::new(&device((8, 0), 108, 2.0), false).unwrap()
}

fn shape([m, n, k]: [usize; 3], batch: usize) -> GemmShape {
    let dense = |rows: usize, stride: usize| Operand {
        transposed: false,
        stride,
        batch_stride: rows * stride,
    };
    let (a, b, c) = (dense(m, k), dense(k, n), dense(m, n));
    let (element, precision) = (ElementType::F32, Precision::Split);
    let (inputs, scales, addend, bias, activation) = ([element; 2], None, None, None, None);
    GemmShape {
        element,
        inputs,
        scales,
        precision,
        m,
        n,
        k,
        batch,
        a,
        b,
        c,
        addend,
        bias,
        activation,
        has_scratch: true,
    }
}

#[test]
fn large_products_have_a_plan_without_scratch_memory() {
    for sizes in [[8192; 3], [2048; 3], [8192, 768, 768], [512, 512, 1 << 16]] {
        let shape = GemmShape { has_scratch: false, ..shape(sizes, 1) };
        assert_eq!(
            Plan::choose(&shape, false, &h200(false)).unwrap().scratch_bytes(&shape, usize::MAX),
            0
        );
    }
}

fn fused(sizes: [usize; 3], batch: usize, machine: &Machine) -> Fused {
    match Plan::choose(&shape(sizes, batch), false, machine) {
        Ok(Plan::Fused(fused)) => fused,
        other => panic!("{sizes:?}: {other:?}"),
    }
}

#[test]
fn gpus_that_would_lose_stay_with_cublas() {
    for capability @ (major, minor) in [(7, 5), (8, 6), (8, 7), (8, 9), (10, 0), (12, 0)] {
        let reason = Machine::new(&device(capability, 128, 1.0), true).unwrap_err();
        assert!(
            reason.ends_with(&format!("9.0 or 8.0, and this device has {major}.{minor}")),
            "{reason}"
        );
    }
}

#[test]
fn an_h20_stays_with_cublas_and_an_h200_does_not() {
    let machine = |name: &str| {
        Machine::new(&Properties { name: name.to_owned(), ..device((9, 0), 78, 4.0) }, false)
    };
    for name in ["NVIDIA H20", "NVIDIA H20-3e", "NVIDIA H20 MIG 1g.12gb", "GRID H20-48C"] {
        assert!(machine(name).unwrap_err().contains("too slow"), "{name}");
    }
    for name in ["NVIDIA H200", "NVIDIA GH200 480GB", "NVIDIA H100 80GB HBM3", "NVIDIA H200 NVL"] {
        assert!(machine(name).is_ok(), "{name}");
    }
}

#[test]
fn tiny_products_vectors_and_mostly_empty_tiles_stay_with_cublas() {
    let cases = [
        ([64; 3], 1),
        ([4096, 4096, 0], 1),
        ([1, 4096, 4096], 1),
        ([8192, 8192, 4], 1),
        ([8; 3], 60_000),
        ([4640, 6984, 16], 1),
        ([5584, 3104, 24], 2),
    ];
    for machine in [h200(false), a100()] {
        for (sizes, batch) in cases {
            assert!(Plan::choose(&shape(sizes, batch), false, &machine).is_err(), "{sizes:?}");
        }
    }
}

#[test]
fn large_products_are_packed_only_with_hoppers_instructions() {
    for sizes in [[2048; 3], [4096; 3], [16_384; 3], [48_000, 1024, 2816], [9124, 5124, 1760]] {
        let plan = Plan::choose(&shape(sizes, 1), false, &h200(false));
        assert!(matches!(plan, Ok(Plan::Packed(_))), "{sizes:?}: {plan:?}");
        let Fused { instructions, width, ranks, clusters, .. } = fused(sizes, 1, &a100());
        assert_eq!((instructions, width, ranks, clusters), (Instructions::Ampere, 64, 1, 1));
    }
}

#[test]
fn the_tiles_of_a_mostly_empty_last_wave_are_sliced() {
    let corner = |sizes| match Plan::choose(&shape(sizes, 1), false, &h200(false)) {
        Ok(Plan::Packed(packed)) => packed.panels.tail.map(|tail| tail.corner),
        other => panic!("{sizes:?}: {other:?}"),
    };
    assert_eq!(corner([3070, 765, 8190]), Some([22, 0]));
    assert_eq!(corner([2830, 765, 1100]), Some([22, 0]));
    assert_eq!(corner([765, 2830, 1100]), Some([0, 22]));
    assert_eq!([[2048; 3], [4096; 3], [2816, 768, 8192], [768, 8192, 768]].map(corner), [None; 4]);
}

#[test]
fn many_tiles_with_a_short_k_take_the_persistent_product() {
    for (sizes, batch) in [
        ([1024, 1024, 64], 96),
        ([200_000, 128, 128], 1),
        ([16, 128, 128], 20_000),
        ([20_011, 125, 108], 1),
    ] {
        assert!(fused(sizes, batch, &h200(false)).persistence.is_some(), "{sizes:?}");
    }
}

#[test]
fn tiles_with_the_same_narrow_lines_are_taken_in_runs() {
    for (sizes, batch) in [([1024, 1024, 64], 96), ([200_000, 128, 128], 1), ([100_003, 64, 64], 1)]
    {
        let persistence = fused(sizes, batch, &h200(false)).persistence;
        assert!(persistence.is_some_and(|it| it.run >= 5), "{sizes:?}: {persistence:?}");
    }
}

/// The suite tests symmetry on these, and only a GPU would show it that one is left to cuBLAS.
#[test]
fn small_symmetric_products_are_split() {
    for [n, k, batch] in [[1027, 515, 1], [381, 515, 9], [125, 30_003, 1], [270, 9000, 1]] {
        assert!(Plan::choose(&shape([n, n, k], batch), true, &h200(false)).is_ok(), "{n}, {k}");
    }
}

#[test]
fn rows_against_a_large_matrix_take_one_launch() {
    for rows in [16, 32] {
        assert_eq!(fused([rows, 4096, 4096], 1, &h200(false)).clusters, 1);
    }
}

#[test]
fn narrow_and_middle_products_keep_most_of_the_gpu_busy() {
    let squares = [512, 640, 768, 896, 1024].map(|side| [side; 3]);
    let rows =
        [8, 16, 32, 64, 128].into_iter().flat_map(|rows| [[rows, 4096, 4096], [4096, rows, 4096]]);
    for sizes @ [m, n, _] in rows.chain(squares).chain([[8, 512, 500_000]]) {
        let plan = fused(sizes, 1, &h200(false));
        let blocks =
            plan.tiles(&shape(sizes, 1)).iter().product::<usize>() * plan.ranks * plan.clusters;
        assert!(blocks >= 90 && plan.width <= m.min(n).max(16), "{sizes:?}: {plan:?}");
        assert!(m.min(n) > 64 || plan.wide_is_b == (n > m), "{sizes:?}: {plan:?}");
    }
    let heads = fused([512, 512, 512], 96, &h200(false));
    assert_eq!((heads.ranks, heads.clusters), (1, 1));
}

#[test]
fn every_plan_can_be_launched_and_keeps_to_its_scratch_memory() {
    let one_slice = Machine::new(&device((9, 0), 1, 0.4), false).unwrap();
    let (mut random, mut checked) = (Rng::with_seed(1), 0);
    for _ in 0..2000 {
        let [m, n, k] = [(); 3].map(|()| 2f64.powf(random.f64().powi(2) * 31.0) as usize);
        let batch = if random.bool() { 1 } else { 2f64.powf(random.f64() * 18.0) as usize };
        let is_symmetric = random.u8(..4) == 0;
        let n = if is_symmetric { m } else { n };
        let shape = shape([m, n, k], batch);
        for machine in [h200(false), h200(true), a100(), one_slice] {
            for plan in candidates(&shape, is_symmetric, &machine) {
                checked += 1;
                assert!(cost::of(&plan, &shape, is_symmetric, &machine).is_normal());
                let bytes = plan.scratch_bytes(&shape, usize::MAX);
                assert!(bytes.saturating_sub(SPARE_BYTES) / 4 <= (m + n) * k && bytes <= 480 << 20);
                assert!(
                    matches!(plan, Plan::Fused(_)) || machine.instructions == Instructions::Hopper
                );
                let Plan::Fused(fused @ Fused { ranks, clusters, .. }) = plan else { continue };
                assert!(ranks <= if machine.instructions == Instructions::Hopper { 8 } else { 1 });
                let [across, down, deep] = fused.blocks(&shape);
                assert!(across < 1 << 31 && down.max(deep) < 1 << 16);
                let runs = fused.runs(&shape).iter().product::<usize>() * batch;
                let run = fused.persistence.map_or(1, |it| it.run);
                assert!(runs.div_ceil(across * deep) * run <= fused::MOST_TILES);
                assert!(fused.slice_blocks(&shape) * fused::BLOCK * ranks * clusters >= k);
                // The kernels count the subtotals in 32 bits.
                assert!(fused.scratch_bytes(&shape) / 8 < 1 << 32);
            }
        }
    }
    assert!(checked > 100_000);
}

/// How many there are along m, n and k.
fn panels(sizes: [usize; 3], is_symmetric: bool) -> [usize; 3] {
    match Plan::choose(&shape(sizes, 1), is_symmetric, &h200(false)) {
        Ok(Plan::Packed(Packed { panels, .. })) => {
            let [m, n, k] = sizes;
            [m.div_ceil(panels.rows), n.div_ceil(panels.columns), k.div_ceil(panels.depth)]
        }
        other => panic!("{sizes:?}: {other:?}"),
    }
}

/// The suite multiplies these sizes, and so takes panels along each dimension.
#[test]
fn large_operands_are_packed_a_panel_at_a_time() {
    for sizes in [[1283, 1411, 777], [1408, 1400, 9000], [2100, 2090, 4200], [4096; 3]] {
        assert_eq!(panels(sizes, false), [1, 1, 1]);
    }
    assert_eq!(panels([1925, 1925, 9000], true), [1, 1, 1]);
    assert_eq!(panels([2050, 2040, 40_001], false), [1, 1, 2]);
    assert_eq!(panels([200_001, 770, 765], false), [2, 1, 1]);
    assert_eq!(panels([770, 200_001, 765], false), [1, 2, 1]);
    assert_eq!(panels([9001, 9003, 16_001], false), [2, 1, 2]);
    assert_eq!(panels([4099, 4099, 40_001], true), [1, 1, 2]);
}

#[test]
fn a_symmetric_product_packs_one_operand() {
    let shape = shape([8192; 3], 1);
    let plan = Plan::choose(&shape, true, &h200(false)).unwrap();
    assert_eq!(plan.scratch_bytes(&shape, usize::MAX) >> 20, 256);
}
