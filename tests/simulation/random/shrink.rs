//! Cuts a failing program down to the operations that matter.

use std::time::{Duration, Instant};

use super::program::{Op, Program};

/// A GPU takes long over each attempt.
const BUDGET: Duration = Duration::from_secs(10);

/// The smallest part of `program` that was seen to fail, and its failure.
pub fn shrink(
    mut program: Program,
    mut failure: String,
    mut check: impl FnMut(&Program) -> Result<(), String>,
) -> (Program, String) {
    let start = Instant::now();
    // After a kernel's fault a GPU fails every program, which says nothing about this one.
    let mut has_shrunk = check(&Program { ops: Vec::new(), ..program }).is_ok();
    while std::mem::take(&mut has_shrunk) {
        // From the back, so that a removal leaves the numbers of the untried operations alone.
        for index in (0..count(&mut program.ops)).rev() {
            if start.elapsed() > BUDGET {
                return (program, failure);
            }
            let mut candidate = program.clone();
            remove(&mut candidate.ops, &mut { index });
            if let Err(cause) = check(&candidate) {
                (program, failure, has_shrunk) = (candidate, cause, true);
            }
        }
    }
    (program, failure)
}

fn count(ops: &mut [Op]) -> usize {
    ops.len() + ops.iter_mut().flat_map(Op::bodies_mut).map(|body| count(body)).sum::<usize>()
}

/// Removes the operation that comes after `skip` others, nested ones included.
fn remove(ops: &mut Vec<Op>, skip: &mut usize) -> bool {
    for index in 0..ops.len() {
        if *skip == 0 {
            ops.remove(index);
            return true;
        }
        *skip -= 1;
        if ops[index].bodies_mut().iter_mut().any(|body| remove(body, skip)) {
            return true;
        }
    }
    false
}

#[test]
fn only_what_a_failure_needs_is_left() {
    use super::program::Target;

    let mut program = super::generate::program(1, Target::Checking);
    let body = vec![Op::Fork { on: 1 }, Op::Stall { on: 2 }, Op::Fork { on: 3 }];
    program.ops.insert(3, Op::Capture { on: 0, pool: None, body });
    let check = |program: &Program| match program.to_string().contains("Stall") {
        true => Err("it stalls".to_owned()),
        false => Ok(()),
    };
    let (shrunk, failure) = shrink(program, String::new(), check);
    assert_eq!(
        format!("{:?}", shrunk.ops),
        "[Capture { on: 0, pool: None, body: [Stall { on: 2 }] }]"
    );
    assert_eq!(failure, "it stalls");
}
