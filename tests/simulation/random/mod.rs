//! Random programs, checked against a sequential model.
//!
//! The long runs are ignored. `SIMULATION_PROGRAMS` and `SIMULATION_SEED` set their count and their
//! first seed, so one failure is repeated with a count of 1:
//!
//! ```text
//! cargo test --release --test simulation long_run_in_checking_mode -- --ignored --nocapture
//! cargo test --release --test simulation --features cuda long_run_on -- --ignored --nocapture
//! ```

mod buffers;
mod capture;
mod generate;
mod model;
mod pages;
mod program;
mod rig;
mod shrink;
mod threads;
mod work;
mod world;

use std::env;
use std::ops::Range;
use std::time::Instant;

use gpu_device_manager::check::Checker;
use gpu_device_manager::{Backend, Config, GpuDeviceManager};

use self::program::{Program, Target};
use self::rig::Rig;
use crate::support::{Watchdog, catch, leaks};

/// A batch ends after this many.
const MOST_FAILURES: usize = 3;

#[test]
fn quick_batch_in_checking_mode() {
    run_batch(0..1500, Target::Checking);
}

#[test]
fn quick_batch_on_the_default_backend() {
    // Seeds that are far apart have different setups.
    on_the_default_backend((0..10).flat_map(|group| group * 1000..group * 1000 + 40));
}

#[test]
#[ignore = "takes minutes"]
fn long_run_in_checking_mode() {
    run_batch(seeds(1_000_000), Target::Checking);
}

#[test]
#[ignore = "takes up to a minute"]
fn long_run_on_the_default_backend() {
    on_the_default_backend(seeds(10_000));
}

fn seeds(count: u64) -> Range<u64> {
    let number = |name, default| env::var(name).map_or(default, |text| text.parse().expect(name));
    let first = number("SIMULATION_SEED", 0);
    first..first + number("SIMULATION_PROGRAMS", count)
}

fn on_the_default_backend(seeds: impl Iterator<Item = u64>) {
    // Keeps a GPU's context alive between managers.
    let keeper = GpuDeviceManager::new(Config::default());
    keeper.init_device().unwrap();
    let is_host = keeper.backend().unwrap() == Backend::Host;
    run_batch(seeds, if is_host { Target::Host } else { Target::Gpu });
}

fn run_batch(seeds: impl Iterator<Item = u64>, target: Target) {
    let (watchdog, start, mut count) = (Watchdog::new("the first program"), Instant::now(), 0);
    let (mut rig, mut failed) = (None, Vec::new());
    for seed in seeds {
        let mut check = |program: &Program| {
            watchdog.begin(format!("the program of seed {seed} ({target:?})"));
            match target {
                Target::Checking => check_in_checking_mode(program),
                _ => check_on(&mut rig, program),
            }
        };
        let program = generate::program(seed, target);
        if let Err(failure) = check(&program) {
            eprintln!("seed {seed} fails: {failure}");
            let (program, failure) = shrink::shrink(program, failure, check);
            eprintln!("shrunk, it fails with: {failure}\n{program}");
            failed.push(seed);
        }
        count += 1;
        if failed.len() == MOST_FAILURES {
            break;
        }
    }
    assert!(failed.is_empty(), "seeds {failed:?} fail, of {count} programs");
    assert!(count > 0, "there was no program to run");
    println!("{count} programs agree with the model ({target:?}, {:.1?})", start.elapsed());
}

fn run(rig: &Rig, program: &Program) -> Result<(), String> {
    catch(|| world::run(rig, &program.ops))?.map_err(|error| error.to_string())
}

fn check_in_checking_mode(program: &Program) -> Result<(), String> {
    let checker = Checker::new(program.seed);
    let outcome = run(&Rig::new(program.setup, Some(checker.clone())), program);
    checker.races().into_iter().next().map_or(outcome, Err)?;
    match &leaks(&checker)[..] {
        [] => Ok(()),
        leaks => Err(format!("leaked {leaks:?}")),
    }
}

/// Uses the last program's manager again, if that has the same setup and went well.
fn check_on(last: &mut Option<Rig>, program: &Program) -> Result<(), String> {
    let rig = last.take().filter(|rig| rig.setup == program.setup);
    let rig = rig.unwrap_or_else(|| Rig::new(program.setup, None));
    run(&rig, program)?;
    *last = Some(rig);
    Ok(())
}
