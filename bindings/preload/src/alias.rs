//! Reaches programs that open cuBLAS by name, and look its functions up with `dlsym`.
//!
//! `dlopen` answers a name with the first loaded library that has it as its soname, and `dlsym` searches a
//! library and then its dependencies, in their order. So before cuBLAS is loaded, we load an alias: an empty
//! library with cuBLAS's soname, which depends on us and then on the real one. The program gets our functions
//! where we have them, and NVIDIA's own for all others.
//!
//! The loader's audit interface could do the same, but only from the start of a process. It also slows every
//! lazily bound call before glibc 2.35, and keeps libraries with much thread-local storage from starting.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, mem, slice};

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Sym};
use libloading::os::unix::Library;

use crate::real::{self, CUBLAS, LT, Version};

/// Names the file of cuBLAS that gets aliases.
pub const VARIABLE: &str = "GPU_DEVICE_MANAGER_CUBLAS";

/// The version that has aliases, and its folder.
static ALIASED: OnceLock<(Version, PathBuf)> = OnceLock::new();

/// Whether cuBLAS has aliases.
pub fn is_loaded() -> bool {
    ALIASED.get().is_some()
}

static HAS_USER: AtomicBool = AtomicBool::new(false);

/// Tells that a program will come through the aliases. It may be XLA, which updates its graphs from new
/// captures, so from now on a graph holds no memory of ours.
pub fn expect_user() {
    HAS_USER.store(true, Relaxed);
}

pub(crate) fn has_user() -> bool {
    is_loaded() && HAS_USER.load(Relaxed)
}

pub(crate) fn version() -> Option<Version> {
    ALIASED.get().map(|aliased| aliased.0)
}

/// The real library, if `file` is the name of an alias.
pub(crate) fn real_file(file: &str) -> Option<PathBuf> {
    let (version, folder) = ALIASED.get()?;
    [CUBLAS[version.0], LT[version.0]].contains(&file).then(|| folder.join(file))
}

/// Loads this file of cuBLAS, and the cuBLASLt beside it, behind aliases.
pub fn load(cublas: &Path) -> Result<(), String> {
    load_as(cublas, |name| vec![name])
}

/// `sonames` gives the names of the aliases, from a library's own.
fn load_as(cublas: &Path, sonames: fn(&str) -> Vec<&str>) -> Result<(), String> {
    if real::is_cublas_loaded() {
        return Err("cuBLAS is loaded already".to_owned());
    }
    let file = cublas.canonicalize().map_err(|error| format!("{}: {error}", cublas.display()))?;
    let name = file.file_name().unwrap_or_default().as_bytes();
    let version = Version::all().find(|version| name.starts_with(CUBLAS[version.0].as_bytes()));
    let version = version.ok_or_else(|| format!("{} is none of {CUBLAS:?}", file.display()))?;
    let folder = file.with_file_name("");
    let names = [LT[version.0], CUBLAS[version.0]];
    if let Some(missing) = names.iter().find(|name| !folder.join(name).is_file()) {
        return Err(format!("there is no {missing} in {}", folder.display()));
    }
    for name in names {
        for soname in sonames(name) {
            load_alias(soname, &folder.join(name)).map_err(|error| format!("{name}: {error}"))?;
            ALIASED.get_or_init(|| (version, folder.clone()));
        }
    }
    log::debug!("{} is loaded behind aliases", file.display());
    Ok(())
}

/// Loads the cuBLAS that [`VARIABLE`] names, if it is set.
pub fn load_from_setting() -> Result<(), String> {
    let Some(file) = env::var_os(VARIABLE).filter(|file| !file.is_empty()) else { return Ok(()) };
    expect_user();
    // cudarc asks for the name without a version first.
    load_as(file.as_ref(), |name| vec![name, name.rsplit_once('.').map_or(name, |parts| parts.0)])
        .map_err(|cause| format!("{VARIABLE}: {cause}"))
}

/// A preloaded library has no other moment before the program's own `dlopen`.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn at_start() {
        // Python's extension is not global yet, and reads the setting when it is turned on.
        let is_preloaded = || real::symbol(&Library::this(), c"cublasSgemm_v2").is_some();
        if env::var_os(VARIABLE).is_some()
            && is_preloaded()
            && let Err(error) = load_from_setting()
        {
            manager::init_logging();
            log::warn!("{error}; functions that are found with dlsym stay cuBLAS's");
        }
    }
    at_start
};

fn load_alias(soname: &str, real: &Path) -> io::Result<()> {
    let (own_file, own_start) = real::library_at(load_alias as *const _)
        .ok_or_else(|| io::Error::other("the loader does not know our own file"))?;
    // SAFETY: a loaded library starts with its header.
    let own_header = unsafe { own_start.cast::<Elf64_Ehdr>().read() };
    // SAFETY: the name is a C string, and nothing else owns the descriptor.
    let mut file = unsafe {
        match libc::memfd_create(c"cublas-alias".as_ptr(), libc::MFD_CLOEXEC) {
            -1 => return Err(io::Error::last_os_error()),
            descriptor => File::from_raw_fd(descriptor),
        }
    };
    file.write_all(&image(own_header, soname, [own_file, real.as_os_str()]))?;
    // A debugger would read its own `/proc/self`.
    let path = fs::canonicalize("/proc/self/fd")?.join(file.as_raw_fd().to_string());
    // SAFETY: the only constructors that run are cuBLAS's.
    let alias = unsafe { Library::open(Some(&path), libc::RTLD_NOW | libc::RTLD_LOCAL) };
    let cause = |error: libloading::Error| {
        io::Error::other(std::error::Error::source(&error).unwrap_or(&error).to_string())
    };
    // The loader also knows the alias by its path, so no other file may get this descriptor.
    mem::forget((alias.map_err(cause)?, file));
    Ok(())
}

/// The headers of a library that has only a dynamic section. Its strings follow.
#[repr(C)]
struct Image {
    header: Elf64_Ehdr,
    segments: [Elf64_Phdr; 3],
    dynamic: [[u64; 2]; 8],
    null_symbol: [u8; size_of::<Elf64_Sym>()],
}

// The dynamic section's tags, as in `elf.h`.
const DT_NULL: u64 = 0;
const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_SYMENT: u64 = 11;
const DT_SONAME: u64 = 14;

/// It has no hash table, so the loader passes over it. With one, glibc before 2.30 would insist on finding
/// in the alias itself the versioned symbols that cuSOLVER imports.
fn image(like: Elf64_Ehdr, soname: &str, [first, second]: [&OsStr; 2]) -> Vec<u8> {
    let mut strings = vec![0];
    let [soname, first, second] = [soname.as_ref(), first, second].map(|text: &OsStr| {
        let start = strings.len() as u64;
        strings.extend(text.as_bytes().iter().chain(&[0]));
        start
    });
    let dynamic = [
        [DT_SONAME, soname],
        [DT_NEEDED, first],
        [DT_NEEDED, second],
        [DT_STRTAB, size_of::<Image>() as u64],
        [DT_STRSZ, strings.len() as u64],
        [DT_SYMTAB, mem::offset_of!(Image, null_symbol) as u64],
        [DT_SYMENT, size_of::<Elf64_Sym>() as u64],
        [DT_NULL, 0],
    ];
    let segment = |p_type, start: usize, bytes: usize, p_align| Elf64_Phdr {
        p_type,
        p_flags: libc::PF_R | libc::PF_W,
        p_offset: start as u64,
        p_vaddr: start as u64,
        p_paddr: start as u64,
        p_filesz: bytes as u64,
        p_memsz: bytes as u64,
        p_align,
    };
    let segments = [
        // The largest page of any machine with CUDA.
        segment(libc::PT_LOAD, 0, size_of::<Image>() + strings.len(), 64 << 10),
        segment(libc::PT_DYNAMIC, mem::offset_of!(Image, dynamic), size_of_val(&dynamic), 8),
        // Without it, the loader would make every stack executable.
        segment(libc::PT_GNU_STACK, 0, 0, 16),
    ];
    let header = Elf64_Ehdr {
        e_type: libc::ET_DYN,
        e_entry: 0,
        e_phoff: mem::offset_of!(Image, segments) as u64,
        e_phnum: segments.len() as u16,
        e_shoff: 0,
        e_shnum: 0,
        e_shstrndx: 0,
        ..like
    };
    let image = Image { header, segments, dynamic, null_symbol: [0; _] };
    // SAFETY: it is all integers, with no padding.
    let headers = unsafe { slice::from_raw_parts((&raw const image).cast(), size_of::<Image>()) };
    [headers, &strings].concat()
}
