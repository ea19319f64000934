//! Runs the example programs as a user would.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::TempDir;

/// A directory of files in which examples run, and their environment variables.
struct Scratch(TempDir, Vec<(&'static str, &'static str)>);

impl Scratch {
    fn with(files: &[(&str, &[u8])]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            fs::write(directory.path().join(name), bytes).unwrap();
        }
        Self(directory, vec![("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_RAS_ENABLE", "0")])
    }

    fn setting(mut self, variables: &[(&'static str, &'static str)]) -> Self {
        self.1.extend(variables);
        self
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn run(&self, example: &str, arguments: &[&str]) -> (Output, String) {
        let test = std::env::current_exe().unwrap();
        let name = format!("{example}{}", std::env::consts::EXE_SUFFIX);
        let program = test.ancestors().nth(2).unwrap().join("examples").join(name);
        assert!(
            program.is_file(),
            "{} is missing: run all of `cargo test`, or `cargo build --examples` first",
            program.display()
        );
        let mut command = Command::new(program);
        command.args(arguments).current_dir(self.path()).env_remove("RUST_LOG");
        if !cfg!(feature = "cuda") {
            // Choosing the backend turns off the warning that no GPU is used.
            command.env("GPU_MANAGER_BACKEND", "host");
        }
        let output = command.envs(self.1.iter().copied()).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        (output, stderr)
    }

    /// Gives the output of a run that succeeds without a warning.
    #[track_caller]
    fn succeeds(&self, example: &str, arguments: &[&str]) -> String {
        let (output, stderr) = self.run(example, arguments);
        assert!(output.status.success() && stderr.is_empty(), "{}: {stderr}", output.status);
        String::from_utf8(output.stdout).unwrap()
    }

    /// Expects one line with all of `phrases`, and every file as it was.
    #[track_caller]
    fn fails(&self, example: &str, arguments: &[&str], phrases: &[&str]) {
        let before = self.files();
        let (output, stderr) = self.run(example, arguments);
        assert_eq!((output.status.code(), stderr.lines().count()), (Some(1), 1), "{stderr}");
        assert_says(&stderr, phrases);
        assert_eq!(self.files(), before);
    }

    fn files(&self) -> std::collections::BTreeMap<std::path::PathBuf, Option<Vec<u8>>> {
        let paths = fs::read_dir(self.path()).unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| (path.clone(), fs::read(path).ok())).collect()
    }

    /// The shape and values of `c.npy`.
    fn product(&self) -> (Vec<u64>, Vec<f32>) {
        let file = npyz::NpyFile::new(fs::File::open(self.path().join("c.npy")).unwrap()).unwrap();
        assert_eq!(file.order(), npyz::Order::C);
        (file.shape().to_vec(), file.into_vec().unwrap())
    }
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in: {text}");
    }
}

macro_rules! without_arguments {
    ($($example:ident says $phrases:expr;)*) => {
        mod without_arguments {$(
            #[test]
            fn $example() {
                let output = super::Scratch::with(&[]).succeeds(stringify!($example), &[]);
                super::assert_says(&output, &$phrases);
            }
        )*}
    };
}

without_arguments! {
    sample says ["[14.0, 32.0, 32.0, 77.0]"];
    async_copies says ["are correct"];
    two_streams says ["all 8 rounds are correct"];
    matmul says ["device", "upload", "multiply", "GFLOP/s", "download", "the product is correct"];
    training says ["of new points are correct"];
    serving says ["answers to 64 clients are correct"];
    load_weights says ["loaded 8 tensors", "GB/s", "is correct"];
    data_parallel says ["rank 0 of", "the weights match one device's"];
    doctor says ["backend: ", "  0: ", "GPU_MANAGER_SYNC", "MiB is correct", "GB/s", "GFLOP/s"];
}

#[test]
fn doctor_names_what_stands_in_the_way() {
    let scratch = Scratch::with(&[]).setting(&[("GPU_MANAGER_SYNC", "maybe")]);
    scratch.fails("doctor", &[], &[r#"GPU_MANAGER_SYNC: "maybe" is not 1 or 0"#]);
    let (output, stderr) =
        Scratch::with(&[]).setting(&[("GPU_MANAGER_MEMORY_LIMIT", "1MiB")]).run("doctor", &[]);
    assert_says(
        &String::from_utf8_lossy(&output.stdout),
        &["FAILED", "out of memory", "limit 1.0 MiB"],
    );
    assert!(!output.status.success() && stderr.contains("devices failed"), "{stderr}");

    let variable = if cfg!(feature = "cuda") {
        ("CUDA_VISIBLE_DEVICES", "-1")
    } else {
        ("GPU_MANAGER_BACKEND", "cuda")
    };
    let (output, stderr) = Scratch::with(&[]).setting(&[variable]).run("doctor", &[]);
    let remedy = if cfg!(feature = "cuda") { "check that nvidia-smi" } else { "`--features cuda`" };
    assert_says(&String::from_utf8_lossy(&output.stdout), &[remedy, "settings:"]);
    assert!(!output.status.success(), "{stderr}");
}

#[test]
fn data_parallel_takes_its_rank_from_a_launcher() {
    let launched = |files, rank, size| {
        Scratch::with(files).setting(&[("RANK", rank), ("WORLD_SIZE", size), ("LOCAL_RANK", "0")])
    };
    let scratch = launched(&[], "0", " 1 ");
    assert_says(&scratch.succeeds("data_parallel", &[]), &["rank 0 of 1", "the weights match"]);
    assert!(scratch.files().is_empty());
    launched(&[("id", b"stale")], "0", "1").fails("data_parallel", &["id"], &["id: it exists"]);
    launched(&[], "first", "1").fails("data_parallel", &[], &[r#"RANK is "first""#]);
    launched(&[], "0", "").fails("data_parallel", &[], &["RANK and WORLD_SIZE go together"]);
    let cause = if cfg!(feature = "cuda") { "id: it is not an id" } else { "need GPUs" };
    launched(&[("id", b"short")], "1", "2").fails("data_parallel", &["id"], &[cause]);
}

const MATMUL: [&str; 4] = ["a.npy", "b.npy", "-o", "c.npy"];
const PRODUCT: [f32; 8] = [38.0, 44.0, 50.0, 56.0, 83.0, 98.0, 113.0, 128.0];

fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{header:<117}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

fn npy(dtype: &str, is_fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    with_header(
        &format!("{{'descr': '{dtype}', 'fortran_order': {order}, 'shape': {shape}, }}"),
        data,
    )
}

/// A file of the matrix that counts from 1 along its rows.
fn counting(rows: usize, columns: usize, dtype: &str, is_fortran: bool) -> Vec<u8> {
    let encode = |index: usize| {
        let value = 1 + if is_fortran { index % rows * columns + index / rows } else { index };
        match dtype {
            "<f4" => (value as f32).to_le_bytes().to_vec(),
            ">f4" => (value as f32).to_be_bytes().to_vec(),
            "<f8" => (value as f64).to_le_bytes().to_vec(),
            ">f8" => (value as f64).to_be_bytes().to_vec(),
            _ => panic!("no encoding for {dtype}"),
        }
    };
    let data: Vec<u8> = (0..rows * columns).flat_map(encode).collect();
    npy(dtype, is_fortran, &format!("({rows}, {columns})"), &data)
}

fn plain(rows: usize, columns: usize) -> Vec<u8> {
    counting(rows, columns, "<f4", false)
}

fn operands(a: &[u8], b: &[u8]) -> Scratch {
    Scratch::with(&[("a.npy", a), ("b.npy", b), ("c.npy", b"an earlier result")])
}

#[test]
fn matmul_reads_both_floats_in_both_byte_orders() {
    for dtype in ["<f4", ">f4", "<f8", ">f8"] {
        let scratch = operands(&counting(2, 3, dtype, false), &plain(3, 4));
        let output = scratch.succeeds("matmul", &MATMUL);
        assert_eq!(scratch.product(), (vec![2, 4], PRODUCT.to_vec()), "{dtype}");
        assert_eq!(output.contains("a.npy is float64, and is narrowed"), dtype.ends_with('8'));
    }
}

#[test]
fn matmul_reads_fortran_order() {
    for (a, b) in [(true, false), (false, true), (true, true)] {
        let scratch = operands(&counting(2, 3, "<f4", a), &counting(3, 4, ">f8", b));
        scratch.succeeds("matmul", &MATMUL);
        assert_eq!(scratch.product(), (vec![2, 4], PRODUCT.to_vec()), "{a} {b}");
    }
}

#[test]
fn matmul_takes_each_precision() {
    for precision in ["full", "Split", "tf32"] {
        let (output, stderr) = Scratch::with(&[]).run("matmul", &["--precision", precision]);
        assert!(output.status.success(), "{stderr}");
        assert_says(&String::from_utf8_lossy(&output.stdout), &["the product is correct"]);
    }
}

#[test]
fn matmul_takes_empty_dimensions() {
    for (m, k, n) in [(0, 3, 4), (2, 0, 4), (2, 3, 0)] {
        let scratch = operands(&plain(m, k), &plain(k, n));
        scratch.succeeds("matmul", &MATMUL);
        assert_eq!(scratch.product(), (vec![m as u64, n as u64], vec![0.0; m * n]));
    }
}

#[test]
fn matmul_names_a_missing_file() {
    let cause = fs::File::open(Scratch::with(&[]).path().join("b.npy")).unwrap_err();
    let scratch = Scratch::with(&[("a.npy", &plain(2, 3))]);
    scratch.fails("matmul", &MATMUL, &[&format!("b.npy: {cause}")]);
}

#[test]
fn matmul_names_a_bad_file_and_its_fault() {
    let whole = plain(3, 4);
    let records = "{'descr': [('x', '<f4')], 'fortran_order': False, 'shape': (3, 4), }";
    let cases: [(&[u8], &str); 13] = [
        (b"", "not a valid .npy file"),
        (b"1,2,3\n4,5,6\n", "not a valid .npy file"),
        (&with_header("{'descr': ", &[]), "not a valid .npy file"),
        (&whole[..40], "cut off inside its header"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{", "cut off inside its header"),
        (&whole[..whole.len() - 5], "cut off: it holds 10 of its 12 values"),
        (&npy("<f4", false, "(3, 1000000000000)", &[0; 8]), "2 of its 3000000000000 values"),
        (&npy("<f4", false, "(1099511627776, 1099511627776)", &[]), "more values than any file"),
        (&npy("<f4", false, "(3,)", &[0; 12]), "not a matrix: its shape is [3]"),
        (&npy("<f4", false, "(3, 1, 1)", &[0; 12]), "not a matrix: its shape is [3, 1, 1]"),
        (&npy("<i4", false, "(3, 4)", &[0; 48]), "holds '<i4', not float32 or float64"),
        (&npy("<f2", false, "(3, 4)", &[0; 24]), "holds '<f2', not float32 or float64"),
        (&with_header(records, &[0; 48]), "holds records"),
    ];
    for (bytes, fault) in cases {
        operands(&plain(2, 3), bytes).fails("matmul", &MATMUL, &["b.npy: ", fault]);
    }
}

#[test]
fn matmul_names_shapes_that_do_not_fit() {
    let phrases = ["a.npy by b.npy", "inner dimensions differ: 2×3 and 4×5"];
    operands(&plain(2, 3), &plain(4, 5)).fails("matmul", &MATMUL, &phrases);
}

#[test]
fn matmul_refuses_a_product_that_is_too_large() {
    for (side, cause) in [(1 << 40, "too large"), (1 << 24, "out of memory")] {
        let scratch = operands(&plain(side, 0), &plain(0, side));
        scratch.fails("matmul", &MATMUL, &["a.npy by b.npy", cause]);
    }
}

#[test]
fn matmul_names_an_output_that_cannot_be_written() {
    let scratch = operands(&plain(2, 3), &plain(3, 4));
    fs::create_dir(scratch.path().join("folder")).unwrap();
    let mut permissions = fs::metadata(scratch.path().join("c.npy")).unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(scratch.path().join("c.npy"), permissions).unwrap();
    for output in ["absent/c.npy", "folder", "c.npy"] {
        let phrase = format!("{output}: cannot be written");
        scratch.fails("matmul", &["a.npy", "b.npy", "-o", output], &[&phrase]);
    }
}

#[test]
fn matmul_writes_one_file_with_ordinary_permissions() {
    let scratch = Scratch::with(&[("a.npy", &plain(2, 3)), ("b.npy", &plain(3, 4))]);
    scratch.succeeds("matmul", &MATMUL);
    let permissions = |name| fs::metadata(scratch.path().join(name)).unwrap().permissions();
    assert_eq!(permissions("c.npy"), permissions("a.npy"));
    assert_eq!(scratch.files().len(), 3);
}

fn weights() -> Vec<u8> {
    let tensors = [
        ("matrix", TensorView::new(Dtype::F32, vec![2, 3], &[7; 24]).unwrap()),
        ("odd", TensorView::new(Dtype::U8, vec![3], &[1, 2, 3]).unwrap()),
        ("empty", TensorView::new(Dtype::F16, vec![0, 4], &[]).unwrap()),
    ];
    safetensors::serialize(tensors, None).unwrap()
}

#[test]
fn load_weights_loads_a_given_file() {
    let output = Scratch::with(&[("model", &weights())]).succeeds("load_weights", &["model"]);
    assert_says(&output, &["loaded 3 tensors, 27 B", "is correct"]);
}

#[test]
fn load_weights_names_a_missing_file() {
    let scratch = Scratch::with(&[]);
    let cause = fs::File::open(scratch.path().join("model")).unwrap_err();
    scratch.fails("load_weights", &["model"], &[&format!("model: {cause}")]);
}

#[test]
fn load_weights_names_a_cut_off_file() {
    let whole = weights();
    for len in [0, 20, whole.len() - 1] {
        let scratch = Scratch::with(&[("model", &whole[..len])]);
        scratch.fails("load_weights", &["model"], &["model: cut off"]);
    }
}
