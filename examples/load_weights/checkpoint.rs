//! Finds and maps the safetensors files of a model, as Hugging Face's libraries lay them out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::common::{Result, about};

/// One of a model's files.
pub struct Shard {
    path: PathBuf,
    map: Mmap,
    /// The tensors that the model's index puts in this file.
    listed: Vec<String>,
}

impl Shard {
    pub fn new(path: PathBuf, file: &File, listed: Vec<String>) -> Result<Self> {
        // SAFETY: as with any mapping, no other program may change the file while it is being loaded.
        Ok(Self { path, map: unsafe { Mmap::map(file) }?, listed })
    }

    fn open(path: &Path, listed: Vec<String>) -> Result<Self> {
        about(path, || Self::new(path.to_owned(), &open_regular(path)?, listed))
    }

    /// The tensors in the file's order, in which the system can read ahead.
    fn tensors(&self) -> Result<Vec<(String, TensorView<'_>)>> {
        if self.map.starts_with(b"version https://git-lfs") {
            return Err("only a Git LFS pointer: run `git lfs pull`".into());
        }
        let file = SafeTensors::deserialize(&self.map)
            .map_err(|cause| format!("cut off, or not a safetensors file: {cause}"))?;
        if let Some(name) = self.listed.iter().find(|name| file.tensor(name).is_err()) {
            return Err(format!("it lacks tensor {name:?}, which the index puts there").into());
        }
        let mut tensors = file.tensors();
        tensors.sort_by_key(|(_, tensor)| tensor.data().as_ptr());
        Ok(tensors)
    }
}

/// Maps a safetensors file, the shards that an index lists, or the model in a folder.
pub fn open(path: &Path) -> Result<Vec<Shard>> {
    if path.is_dir() {
        open(&about(path, || find_in(path))?)
    } else if path.extension().is_some_and(|extension| extension == "json") {
        // Links are not resolved: in the hub's cache, they lead to a folder of hashes.
        let shards = about(path, || read_index(path))?.into_iter();
        shards.map(|(file, listed)| Shard::open(&path.with_file_name(file), listed)).collect()
    } else {
        Ok(vec![Shard::open(path, Vec::new())?])
    }
}

/// Every tensor of the model. Each file is checked here, before any is loaded.
pub fn tensors(shards: &[Shard]) -> Result<Vec<(String, TensorView<'_>)>> {
    let (mut all, mut names) = (Vec::new(), BTreeSet::new());
    for shard in shards {
        about(&shard.path, || {
            for (name, tensor) in shard.tensors()? {
                if !names.insert(name.clone()) {
                    return Err(format!("tensor {name:?} is in an earlier shard too").into());
                }
                all.push((name, tensor));
            }
            Ok(())
        })?;
    }
    Ok(all)
}

fn find_in(folder: &Path) -> Result<PathBuf> {
    if folder.join("snapshots").is_dir() && folder.join("refs/main").is_file() {
        let revision = fs::read_to_string(folder.join("refs/main"))?;
        return find_in(&folder.join("snapshots").join(revision.trim()));
    }
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        names.insert(entry?.file_name().to_string_lossy().into_owned());
    }
    let names = || names.iter().map(String::as_str).filter(|name| !name.starts_with('.'));

    // These two come first, in the order that `transformers` looks for them.
    let usual = ["model.safetensors", "model.safetensors.index.json"];
    if let Some(name) = usual.into_iter().find(|usual| names().any(|name| name == *usual)) {
        return Ok(folder.join(name));
    }
    let is_index = |name: &str| name.contains(".safetensors.index.") && name.ends_with(".json");
    let (shards, others): (Vec<_>, Vec<_>) = names()
        .filter(|name| name.ends_with(".safetensors") || is_index(name))
        .partition(|name| name.contains("-of-0"));
    match (&others[..], shards.first()) {
        ([name], _) => Ok(folder.join(name)),
        ([], Some(shard)) => Err(format!("it holds the shard {shard}, but no index").into()),
        ([], None) => Err("it holds no .safetensors file".into()),
        _ => Err(format!("it holds several models: name one of {}", others.join(", ")).into()),
    }
}

/// The names of each shard's tensors, by the shard's file name.
fn read_index(path: &Path) -> Result<BTreeMap<String, Vec<String>>> {
    let index: serde_json::Value = serde_json::from_str(&fs::read_to_string(path)?)
        .map_err(|cause| format!("cut off, or not JSON: {cause}"))?;
    let map = index["weight_map"].as_object().filter(|map| !map.is_empty());
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (tensor, file) in map.ok_or("not an index of shards: it has no weight_map")? {
        let file = file.as_str().ok_or_else(|| format!("it names no file for {tensor:?}"))?;
        shards.entry(file.to_owned()).or_default().push(tensor.clone());
    }
    Ok(shards)
}

fn open_regular(path: &Path) -> Result<File> {
    if !fs::metadata(path)?.is_file() {
        return Err("not a regular file".into());
    }
    Ok(File::open(path)?)
}
