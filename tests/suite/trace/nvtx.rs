//! NVTX ranges, as a profiler receives them.

use std::process::Command;

use gpu_device_manager::Config;

use super::format::Trace;
use super::scratch;
use crate::child::Child;
use crate::common::*;

/// What NVTX loads in a profiler's place. The numbers are those of `nvtxTypes.h`.
const PROFILER: &str = r#"
#include <stdio.h>

static int push(const char* name) { return fprintf(stderr, "\npush %s\n", name); }
static int pop(void) { return fprintf(stderr, "\npop\n"); }

struct Callbacks { size_t size; int (*table_of)(int module, void**** table, unsigned* size); };

int InitializeInjectionNvtx2(const struct Callbacks* (*export_table)(unsigned)) {
    enum { CALLBACKS = 1, CORE = 1, RANGE_PUSH_A = 9, RANGE_POP = 11 };
    void*** table;
    unsigned size;
    export_table(CALLBACKS)->table_of(CORE, &table, &size);
    *table[RANGE_PUSH_A] = push;
    *table[RANGE_POP] = pop;
    return 1;
}
"#;

#[test]
fn ranges_have_the_names_of_the_traces_slices() {
    let child = Child::running(|path| {
        let rig = Rig::with(if path.is_empty() {
            Config::default()
        } else {
            Config::default().trace(path)
        });
        (0..2).for_each(|_| assert_works(&rig.stream));
    });
    let (folder, path) = scratch();
    let [source, profiler] = ["profiler.c", "profiler.so"].map(|name| folder.path().join(name));
    std::fs::write(&source, PROFILER).unwrap();
    let built =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&profiler, &source]).status();
    assert!(built.unwrap().success());

    let ranges = |case: &str| {
        let output = child.run(case, &[("NVTX_INJECTION64_PATH", profiler.to_str().unwrap())]);
        let pushed = output.lines().filter_map(|line| line.strip_prefix("push "));
        let mut names: Vec<_> = pushed.map(str::to_owned).collect();
        assert_eq!(output.lines().filter(|&line| line == "pop").count(), names.len());
        names.sort();
        names
    };
    let (traced, alone) = (ranges(path.to_str().unwrap()), ranges(""));
    let mut slices: Vec<_> =
        Trace::read(&path).slices.into_iter().map(|slice| slice.name).collect();
    slices.sort();
    assert!(slices.contains(&"gemm of 2×2 by 2×2 in F32".to_owned()), "{slices:?}");
    assert_eq!([&traced, &alone], [&slices; 2]);
}
