//! `load_weights`: files, folders and shards, whole and damaged.

use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::scratch::{Scratch, assert_says};

fn weights() -> Vec<u8> {
    let tensors = [
        ("matrix", TensorView::new(Dtype::F32, vec![2, 3], &[7; 24]).unwrap()),
        ("odd", TensorView::new(Dtype::U8, vec![3], &[1, 2, 3]).unwrap()),
        ("empty", TensorView::new(Dtype::F16, vec![0, 4], &[]).unwrap()),
    ];
    safetensors::serialize(tensors, None).unwrap()
}

#[test]
fn loads_a_given_file() {
    let output = Scratch::with(&[("model", &weights())]).succeeds("load_weights", &["model"]);
    assert_says(&output, &["loaded 3 tensors, 27 B", "is correct"]);
}

#[test]
fn names_a_missing_file() {
    let scratch = Scratch::with(&[]);
    let cause = fs::File::open(scratch.path().join("model")).unwrap_err();
    scratch.fails("load_weights", &["model"], &[&format!("model: {cause}")]);
}

#[test]
fn names_a_cut_off_file() {
    let whole = weights();
    for len in [0, 20, whole.len() - 1] {
        let scratch = Scratch::with(&[("model", &whole[..len])]);
        scratch.fails("load_weights", &["model"], &["model: cut off"]);
    }
}

const INDEX: &str = "m/model.safetensors.index.json";
const FIRST: &str = "m/model-00001-of-00002.safetensors";
const SECOND: &str = "m/model-00002-of-00002.safetensors";
const WEIGHT_MAP: &[u8] = br#"{"metadata": {"total_size": 32}, "weight_map": {
    "empty": "model-00001-of-00002.safetensors", "head": "model-00002-of-00002.safetensors",
    "matrix": "model-00001-of-00002.safetensors", "odd": "model-00001-of-00002.safetensors"}}"#;

/// A file with tensors of 5 bytes.
fn shard(names: &[&str]) -> Vec<u8> {
    let tensor = |name| (name, TensorView::new(Dtype::U8, vec![5], b"bytes").unwrap());
    safetensors::serialize(names.iter().map(tensor), None).unwrap()
}

/// A model of two shards in the folder `m`.
fn sharded() -> Scratch {
    Scratch::with(&[
        ("m/config.json", b"{}"),
        (INDEX, WEIGHT_MAP),
        (FIRST, &weights()),
        (SECOND, &shard(&["head"])),
    ])
}

#[test]
fn loads_the_one_model_in_a_folder() {
    for (name, beside) in [
        ("m/model.safetensors", "m/adapter_model.safetensors"),
        ("m/diffusion_pytorch_model.safetensors", "m/._diffusion_pytorch_model.safetensors"),
    ] {
        let scratch = Scratch::with(&[(name, &weights()), (beside, b"")]);
        assert_says(&scratch.succeeds("load_weights", &["m"]), &["loaded 3 tensors, 27 B"]);
    }
}

#[test]
fn loads_shards_by_their_folder_or_their_index() {
    let (scratch, loaded) = (sharded(), ["loaded 4 tensors, 32 B", "is correct"]);
    fs::write(scratch.path().join("m/consolidated.safetensors"), weights()).unwrap();
    for path in ["m", "m/", INDEX] {
        assert_says(&scratch.succeeds("load_weights", &[path]), &loaded);
    }
    let scratch = sharded();
    let variant = scratch.path().join("m/model.safetensors.index.fp16.json");
    fs::rename(scratch.path().join(INDEX), variant).unwrap();
    assert_says(&scratch.succeeds("load_weights", &["m"]), &loaded);
}

#[test]
#[cfg(unix)]
fn loads_from_the_cache_of_the_hub() {
    let scratch = Scratch::with(&[
        ("hub/refs/main", b"abc"),
        ("hub/snapshots/abc/config.json", b"{}"),
        ("hub/blobs/0", WEIGHT_MAP),
        ("hub/blobs/1", &weights()),
        ("hub/blobs/2", &shard(&["head"])),
    ]);
    for (blob, name) in [INDEX, FIRST, SECOND].into_iter().enumerate() {
        let link = scratch.path().join(name.replace("m/", "hub/snapshots/abc/"));
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), link).unwrap();
    }
    for path in ["hub", "hub/snapshots/abc", "hub/snapshots/abc/model.safetensors.index.json"] {
        assert_says(&scratch.succeeds("load_weights", &[path]), &["loaded 4 tensors, 32 B"]);
    }
}

#[test]
fn names_a_missing_shard_or_index() {
    let scratch = sharded();
    fs::remove_file(scratch.path().join(SECOND)).unwrap();
    let cause = fs::File::open(scratch.path().join(SECOND)).unwrap_err();
    scratch.fails("load_weights", &["m"], &[&format!("{SECOND}: {cause}")]);
    fs::remove_file(scratch.path().join(INDEX)).unwrap();
    scratch.fails("load_weights", &["m"], &["m: it holds the shard model-00001", "no index"]);
}

#[test]
fn names_a_damaged_shard_or_index() {
    let whole = shard(&["head"]);
    let cases: [(&str, &[u8], &str); 7] = [
        (SECOND, &whole[..whole.len() - 1], "cut off"),
        (SECOND, b"version https://git-lfs.github.com/spec/v1\n", "only a Git LFS pointer"),
        (SECOND, &shard(&["tail"]), r#"it lacks tensor "head""#),
        (SECOND, &shard(&["head", "odd"]), r#"tensor "odd" is in an earlier shard too"#),
        (INDEX, &WEIGHT_MAP[..60], "cut off, or not JSON"),
        (INDEX, b"[]", "not an index of shards"),
        (INDEX, br#"{"weight_map": {"head": 2}}"#, r#"it names no file for "head""#),
    ];
    for (file, bytes, fault) in cases {
        let scratch = sharded();
        fs::write(scratch.path().join(file), bytes).unwrap();
        scratch.fails("load_weights", &["m"], &[&format!("{file}: {fault}")]);
    }
}

#[test]
fn refuses_a_folder_with_no_model_or_several() {
    let scratch = Scratch::with(&[("m/pytorch_model.bin", b"")]);
    scratch.fails("load_weights", &["m"], &["m: it holds no .safetensors file"]);
    let scratch = Scratch::with(&[("m/a.safetensors", b""), ("m/b.safetensors", b"")]);
    scratch.fails("load_weights", &["m"], &["name one of a.safetensors, b.safetensors"]);
}
