//! What is needed of PyTorch's C++, without a C++ compiler: by exported names and the Itanium ABI.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::{mem, ptr};

type Raw = *mut c_void;
/// Room for libstdc++'s `std::string`.
type CxxString = [usize; 4];

/// `c10::SourceLocation`.
#[repr(C)]
struct Location(*const c_char, *const c_char, u32);

/// `c10::Device`: its type and its index.
#[repr(C)]
struct Device(i8, i8);

/// `c10::cuda::CUDAStream`.
#[repr(C)]
struct Stream(Device, i64);

/// `c10::DataPtr`. The two in the middle are libstdc++'s `std::unique_ptr`.
#[repr(C)]
pub(super) struct DataPtr {
    pub(super) data: Raw,
    deleter: extern "C" fn(Raw),
    context: Raw,
    device: Device,
}

impl DataPtr {
    pub(super) fn new(data: Raw, deleter: extern "C" fn(Raw), device: i8) -> Self {
        Self { data, deleter, context: data, device: Device(CUDA, device) }
    }
}

/// Well above the size of a `c10::Error`, which is 128 bytes in PyTorch 2.11.
const ERROR_BYTES: usize = 1024;
/// `c10::DeviceType::CUDA`.
const CUDA: i8 = 1;
/// `RTLD_DL_SYMENT`.
const SYMBOL_ENTRY: c_int = 1;

pub(super) struct Torch {
    current_device: extern "C-unwind" fn() -> i8,
    current_stream: extern "C-unwind" fn(i8) -> Stream,
    raw_stream: extern "C-unwind" fn(&Stream) -> Raw,
    new_string: unsafe extern "C" fn(*mut CxxString, *const c_char, *const u8),
    drop_string: unsafe extern "C" fn(*mut CxxString),
    new_error: unsafe extern "C" fn(Raw, Location, *mut CxxString),
    allocate_exception: unsafe extern "C" fn(usize) -> Raw,
    throw_exception: unsafe extern "C-unwind" fn(Raw, usize, Raw) -> !,
    /// The `type_info` of `c10::Error` and of `c10::OutOfMemoryError`, which adds nothing to it.
    types: [usize; 2],
}

static INSTALLED: OnceLock<Torch> = OnceLock::new();

/// # Safety
/// `T` is a pointer to what `name` is, or its address.
unsafe fn symbol<T>(library: Raw, name: &CStr) -> Result<T, String> {
    // SAFETY: as above.
    unsafe {
        let found = libc::dlsym(library, name.as_ptr());
        if found.is_null() {
            Err(format!("it lacks {name:?}"))
        } else {
            Ok(mem::transmute_copy(&found))
        }
    }
}

/// The name and the bytes of the exported symbol that `address` lies in.
fn symbol_at(address: *const ()) -> Option<(String, *const *const (), usize)> {
    let mut entry: *const libc::Elf64_Sym = ptr::null();
    // SAFETY: the outputs are writable, and what they then point to belongs to a loaded library.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr1(address.cast(), &mut found, (&raw mut entry).cast(), SYMBOL_ENTRY);
        let bytes = entry.as_ref().filter(|_| !found.dli_sname.is_null())?.st_size as usize;
        Some((
            CStr::from_ptr(found.dli_sname).to_string_lossy().into(),
            found.dli_saddr.cast(),
            bytes,
        ))
    }
}

impl Torch {
    pub(super) fn installed() -> &'static Self {
        INSTALLED.get().expect("no hook runs before the installation")
    }

    /// Replaces virtual methods of the current CUDA allocator. They are found by name, since their order
    /// changes between releases. One that this release lacks is left out.
    ///
    /// # Safety
    /// `library` links PyTorch's libraries, and each function can stand in for its method.
    pub(super) unsafe fn install(
        library: &Path,
        methods: &[(&str, *const ())],
    ) -> Result<(), String> {
        let file =
            CString::new(library.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the names spell out the types. An object's first word points into its class's table.
        unsafe {
            let library = libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if library.is_null() {
                return Err(format!("{file:?} is not loaded"));
            }
            let torch = Self {
                current_device: symbol(library, c"_ZN3c104cuda14current_deviceEv")?,
                current_stream: symbol(library, c"_ZN3c104cuda20getCurrentCUDAStreamEa")?,
                raw_stream: symbol(library, c"_ZNK3c104cuda10CUDAStream6streamEv")?,
                new_string: symbol(library, c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEC1EPKcRKS3_")?,
                drop_string: symbol(library, c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev")?,
                new_error: symbol(library, c"_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE")?,
                allocate_exception: symbol(library, c"__cxa_allocate_exception")?,
                throw_exception: symbol(library, c"__cxa_throw")?,
                types: [symbol(library, c"_ZTIN3c105ErrorE")?, symbol(library, c"_ZTIN3c1016OutOfMemoryErrorE")?],
            };
            INSTALLED.get_or_init(|| torch);

            let current: *const *mut *const *const () =
                symbol(library, c"_ZN3c104cuda20CUDACachingAllocator9allocatorE")?;
            let allocator = *current;
            let (_, start, bytes) = symbol_at((*allocator).cast())
                .filter(|(name, ..)| name.contains("CUDAPluggableAllocator"))
                .ok_or("it does not export the pluggable allocator's methods")?;
            let table =
                std::slice::from_raw_parts(start, bytes / size_of::<usize>()).to_vec().leak();
            for slot in &mut *table {
                let name = symbol_at(*slot).map(|(name, ..)| name).unwrap_or_default();
                let is_it =
                    |method: &str| name.contains(&format!("Allocator{}{method}E", method.len()));
                *slot =
                    methods.iter().find(|method| is_it(method.0)).map_or(*slot, |method| method.1);
            }
            *allocator = table.as_ptr().offset((*allocator).offset_from(start));

            // `torch.accelerator` asks this other register, which PyTorch leaves at its own allocator.
            let register: unsafe extern "C" fn(i8, Raw, u8) =
                symbol(library, c"_ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh")?;
            register(CUDA, allocator.cast(), 0);
        }
        Ok(())
    }

    /// This may throw, and so must not be called under `catch_unwind`.
    pub(super) fn current_device(&self) -> i8 {
        (self.current_device)()
    }

    /// Likewise.
    pub(super) fn current_stream(&self, device: i8) -> Raw {
        (self.raw_stream)(&(self.current_stream)(device))
    }

    /// Python sees a `RuntimeError`.
    pub(super) fn throw(&self, message: &str) -> ! {
        self.throw_as(self.types[0], message)
    }

    /// Python sees a `torch.OutOfMemoryError`, and PyTorch's own code that can do with less catches it.
    pub(super) fn throw_out_of_memory(&self, message: &str) -> ! {
        self.throw_as(self.types[1], message)
    }

    fn throw_as(&self, type_info: usize, message: &str) -> ! {
        let message = CString::new(message.replace('\0', "")).unwrap_or_default();
        let location = Location(c"allocator".as_ptr(), c"gpu_device_manager".as_ptr(), 0);
        let mut string = CxxString::default();
        // SAFETY: each object is constructed in place and stays there. An exception's first virtual
        // function is its destructor.
        unsafe {
            let error = (self.allocate_exception)(ERROR_BYTES);
            (self.new_string)(&raw mut string, message.as_ptr(), &0);
            (self.new_error)(error, location, &raw mut string);
            (self.drop_string)(&raw mut string);
            (self.throw_exception)(error, type_info, **error.cast::<*const Raw>())
        }
    }
}
