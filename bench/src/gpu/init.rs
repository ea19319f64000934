//! `init`: from a fresh process to a context, a stream and a cuBLAS handle.

use anyhow::{Result, ensure};
use cudarc::cublas::{self, CudaBlas};
use cudarc::driver;

use super::{BARE, bare, child};
use crate::race::{Race, US, time};
use crate::report::{Report, Unit};

pub fn run(report: &Report) -> Result<()> {
    let results = Race::new()
        .enter(US, || child::sample("init", US, None))
        .enter(BARE, || child::sample("init", BARE, None))
        .run_cold(7)?;
    report.case("open a device", Unit::Milliseconds, &results)
}

pub fn sample(contender: &str) -> Result<f64> {
    if contender == US {
        let manager = crate::manager();
        let seconds = time(|| Ok(manager.init_device()?))?;
        let stream = manager.default_stream()?;
        ensure!(
            *stream.download(&stream.upload(&[7u32])?)?.wait()? == [7],
            "the device does not work"
        );
        return Ok(seconds);
    }
    // SAFETY: these are NVIDIA's libraries. Ours are linked, so finding them is not timed for either.
    _ = unsafe { (driver::sys::culib(), cublas::sys::culib()) };
    let mut handle = None;
    time(|| {
        handle = Some(CudaBlas::new(bare::stream()?)?);
        Ok(())
    })
}
