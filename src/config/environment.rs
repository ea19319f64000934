//! The settings that the environment holds. Letter case and surrounding spaces do not matter, and
//! an empty value counts as unset.

use std::env;
use std::str::FromStr;

use bytesize::ByteSize;
use lazy_static::lazy_static;

use super::{Backend, Config, Precision};
use crate::check::Checker;
use crate::error::{Error, Result};

const PREFIX: &str = "GPU_MANAGER_";

type Apply = fn(Config, &str) -> Result<Config, &'static str>;

const VARIABLES: [(&str, Apply); 8] = [
    ("BACKEND", |config, text| Ok(config.backend(backend(text)?))),
    ("CHECK", |config, text| Ok(config.checker(Checker::new(number(text)?)))),
    ("COPY_THREADS", |config, text| Ok(config.copy_threads(number(text)?))),
    ("HOST_DEVICES", |config, text| Ok(config.host_devices(number(text)?))),
    ("HOST_MEMORY", |config, text| Ok(config.host_memory(size(text)?))),
    ("MEMORY_LIMIT", |config, text| Ok(config.memory_limit(size(text)?))),
    ("PINNED_LIMIT", |config, text| Ok(config.pinned_limit(size(text)?))),
    ("SGEMM", |config, text| Ok(config.sgemm_precision(precision(text)?))),
];

/// In the order of precedence: torchrun may run under `mpirun`, and either under `srun`.
const RANK_VARIABLES: [&str; 3] = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"];

lazy_static! {
    static ref CONFIG: Result<Config> = parse(variables());
}

pub(super) fn config() -> Result<&'static Config> {
    CONFIG.as_ref().map_err(Error::clone)
}

/// This process's rank among those that its launcher started on this machine.
pub(crate) fn local_rank() -> Result<u32> {
    let set = RANK_VARIABLES.iter().find_map(|name| variables().find(|(key, _)| key == name));
    let (name, text) = set.ok_or_else(|| {
        Error::setting("local rank", format!("none of {} is set", RANK_VARIABLES.join(", ")))
    })?;
    number(&text).map_err(|expected| bad_value(&name, &text, expected))
}

fn variables() -> impl Iterator<Item = (String, String)> {
    env::vars_os()
        .map(|(name, text)| (name.to_string_lossy().into(), text.to_string_lossy().trim().into()))
        .filter(|(_, text): &(String, String)| !text.is_empty())
}

fn parse(variables: impl Iterator<Item = (String, String)>) -> Result<Config> {
    let mut config = Config::default();
    for (name, text) in variables {
        let upper = name.to_ascii_uppercase();
        let Some(suffix) = upper.strip_prefix(PREFIX) else { continue };
        let Some((_, apply)) = VARIABLES.iter().find(|(known, _)| *known == suffix) else {
            let known = VARIABLES.map(|(known, _)| format!("{PREFIX}{known}")).join(", ");
            return Err(Error::setting(name, format!("no such variable; there are {known}")));
        };
        config = apply(config, &text).map_err(|expected| bad_value(&name, &text, expected))?;
    }
    Ok(config)
}

fn bad_value(name: &str, text: &str, expected: &str) -> Error {
    Error::setting(name, format!("{text:?} is not {expected}"))
}

fn backend(text: &str) -> Result<Backend, &'static str> {
    let names = [Backend::Cuda, Backend::Host];
    names
        .into_iter()
        .find(|name| text.eq_ignore_ascii_case(&name.to_string()))
        .ok_or("cuda or host")
}

fn precision(text: &str) -> Result<Precision, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "full" => Ok(Precision::Full),
        "split" => Ok(Precision::Split),
        "tf32" => Ok(Precision::Tf32),
        _ => Err("full, split or tf32"),
    }
}

fn number<T: FromStr>(text: &str) -> Result<T, &'static str> {
    text.parse().map_err(|_| "a whole number from 0 up")
}

fn size(text: &str) -> Result<u64, &'static str> {
    text.parse().map(|ByteSize(bytes)| bytes).map_err(|_| "a size such as 512 MiB or 8GB")
}
