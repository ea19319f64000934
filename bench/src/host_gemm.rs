//! `host-gemm`: the host backend's product beside the crate that it calls.

use anyhow::Result;
use gpu_device_manager::{Backend, Config, GpuDeviceManager};

use crate::product::{Noise, Shape};
use crate::race::{Race, US, time_each};
use crate::report::{Report, Unit};

const SHAPES: [Shape; 4] = [
    Shape::new(256, 256, 256),
    Shape::new(1024, 64, 1024),
    Shape::new(1024, 1024, 1024),
    Shape::new(2048, 2048, 1024),
];

pub fn run(report: &Report) -> Result<()> {
    let manager = GpuDeviceManager::new(Config::default().backend(Backend::Host));
    let stream = manager.device(0)?.default_stream()?;
    report.note(&format!("{} cores", std::thread::available_parallelism()?))?;
    for shape in SHAPES {
        let (Shape { m, n, k, .. }, [a, b, c]) = (shape, shape.lens());
        let (a, b, mut c) = (Noise(0).take(a), Noise(1).take(b), vec![f32::NAN; c]);
        let (our_a, our_b, mut our_c) =
            (stream.upload(&a)?, stream.upload(&b)?, stream.upload(&c)?);
        let count = (1e9 / shape.flops()).ceil() as usize;
        let mut ours = || {
            shape.queue(&stream, &our_a, &our_b, &mut our_c)?;
            Ok(stream.synchronize()?)
        };
        let mut direct = || {
            let (a, b, c) = (a.as_ptr(), b.as_ptr(), c.as_mut_ptr());
            let (wide, deep) = (m as isize, k as isize);
            // SAFETY: b is n×k, a is k×m and c is n×m, each in dense rows.
            unsafe { matrixmultiply::sgemm(n, k, m, 1.0, b, deep, 1, a, wide, 1, 0.0, c, wide, 1) };
            Ok(())
        };
        let results = Race::new()
            .enter(US, || time_each(count, &mut ours))
            .enter("matrixmultiply", || time_each(count, &mut direct))
            .run(11)?;
        for c in [&*stream.download(&our_c)?.wait()?, &c] {
            shape.check(Noise(0), Noise(1), |index| Ok(c[index]))?;
        }
        report.case(&shape.to_string(), Unit::Rate("GFLOP/s", shape.flops()), &results)?;
    }
    Ok(())
}
