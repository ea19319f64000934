//! A device as CubeCL's code generator and its libraries see it.

use cubecl_common::profile::TimingMethod;
use cubecl_core::ir::FloatKind::{self, BF16, F16, F32, F64};
use cubecl_core::ir::features::{AtomicUsage, ComplexUsage, Plane, Tma, TypeUsage};
use cubecl_core::ir::{
    ComplexKind, DeviceIdentity, DeviceProperties, ElemType, HardwareProperties,
    MemoryDeviceProperties, OpaqueType, PciVendor, PhysicalDevice, Type, VectorSize,
};
use cubecl_cpp::cuda::arch::CudaArchitecture;
use cubecl_cpp::cuda::mma::CudaCmmaCompiler;
use cubecl_cpp::shared::{self, CompilationOptions, CppSupportedFeatures};
use gpu_device_manager::Properties;

/// That of every buffer.
pub(crate) const ALIGNMENT: usize = 256;

pub(crate) struct Target<'a> {
    device: &'a Properties,
    /// Such as 90.
    capability: u32,
    /// (0, 0) without a compiler, whose lack each launch then reports.
    compiler: (u32, u32),
}

impl<'a> Target<'a> {
    pub(crate) fn new(device: &'a Properties) -> Self {
        let (major, minor) = device.compute_capability;
        let compiler = device.compiler_version().unwrap_or_default();
        Self { device, capability: 10 * major + minor, compiler }
    }

    pub(crate) fn options(&self) -> CompilationOptions {
        let supports_features = CppSupportedFeatures {
            fast_math: true,
            dp4a: self.capability >= 61,
            grid_constants: self.capability >= 70,
            fast_tanh: self.capability >= 75 && self.compiler >= (12, 8),
            clusters: self.capability >= 90,
            elect_sync: self.capability >= 90,
        };
        let warp_size = self.device.warp_size as usize;
        CompilationOptions { warp_size, supports_features, amd_wmma: None }
    }

    pub(crate) fn properties(&self) -> DeviceProperties {
        let Self { device, capability, .. } = *self;
        let tensor_cores = CudaArchitecture::has_tensor_cores(capability, &device.name);
        let memory = MemoryDeviceProperties::new(device.total_memory, ALIGNMENT as u64);
        let mut properties = DeviceProperties::new(
            Default::default(),
            memory.with_max_memory(device.total_memory),
            self.hardware(tensor_cores),
            TimingMethod::Device,
            self.identity(),
        );
        self.add_types(&mut properties);
        self.add_atomics(&mut properties);
        self.add_instructions(&mut properties);
        let architecture = CudaArchitecture { version: capability, tensor_cores };
        let fragments = CudaCmmaCompiler::Cpp.supported_cmma_combinations(&architecture);
        shared::register_wmma_features(fragments, &mut properties);
        let mut plain = cubecl_cpp::cuda::supported_mma_combinations(&architecture);
        // CubeCL lists floats of up to 8 bits from 8.9 on, but writes an instruction that only 12 has.
        if !(120..130).contains(&capability) {
            let is_narrow = |of: ElemType| matches!(of, ElemType::Float(_)) && of.size_bits() <= 8;
            plain.retain(|product| !is_narrow(product.a_type) && !is_narrow(product.b_type));
        }
        shared::register_mma_features(plain, &mut properties);
        let scaled = cubecl_cpp::cuda::supported_scaled_mma_combinations(&architecture);
        shared::register_scaled_mma_features(scaled, &mut properties);
        properties
    }

    fn hardware(&self, has_tensor_cores: bool) -> HardwareProperties {
        let device = self.device;
        HardwareProperties {
            plane_size_min: device.warp_size,
            plane_size_max: device.warp_size,
            max_units_per_cube: device.max_threads_per_block,
            max_cube_dim: device.max_block.into(),
            max_cube_count: device.max_grid.into(),
            max_shared_memory_size: device.max_shared_memory as usize,
            num_streaming_multiprocessors: Some(device.processors),
            num_tensor_cores: has_tensor_cores.then_some(if self.capability < 80 { 8 } else { 4 }),
            min_tensor_cores_dim: has_tensor_cores.then_some(8),
            load_width: 128,
            max_bindings: 1024,
            max_vector_size: VectorSize::MAX,
            cube_mma_reserved_shared_memory: 0,
            vector_register_count: None,
            num_cpu_cores: None,
            last_level_cache_size: None,
        }
    }

    fn identity(&self) -> DeviceIdentity {
        let physical = self.device.pci_address.as_ref().map(|address| {
            let mut physical = PhysicalDevice::default();
            physical.vendor = Some(PciVendor::Nvidia);
            physical.pci_address = address.parse().ok();
            physical
        });
        let fingerprint = format!("gpu-device-manager-sm{}", self.capability);
        DeviceIdentity { name: self.device.name.clone(), fingerprint, physical }
    }

    fn add_types(&self, properties: &mut DeviceProperties) {
        cubecl_cpp::register_supported_types(properties);
        let stored = TypeUsage::Conversion | TypeUsage::Buffer;
        for complex in [ComplexKind::C32, ComplexKind::C64].map(ElemType::Complex) {
            properties.register_type_usage(complex, stored);
            let usage = ComplexUsage::Core | ComplexUsage::Compare | ComplexUsage::Math;
            properties.register_complex_usage(complex, usage);
        }
        if self.capability >= 80 {
            properties.register_type_usage(FloatKind::TF32, TypeUsage::Conversion);
        }
        // Only Blackwell is known to convert these.
        if (100..130).contains(&self.capability) {
            properties.register_type_usage(FloatKind::E2M1, TypeUsage::Conversion);
            for float in [FloatKind::E2M1x2, FloatKind::E2M3, FloatKind::E3M2, FloatKind::UE8M0] {
                properties.register_type_usage(float, stored);
            }
        }
    }

    fn add_atomics(&self, properties: &mut DeviceProperties) {
        let add = AtomicUsage::Add | AtomicUsage::LoadStore | AtomicUsage::Exchange;
        let all = add | AtomicUsage::MinMax;
        let f32_vectors: &[_] = if self.compiler > (12, 8) { &[2, 4] } else { &[] };
        // The first compute capability, the type, its vector sizes, and the operations.
        let table: [(u32, FloatKind, &[VectorSize], _); 7] = [
            (60, F64, &[1], add),
            (70, F16, &[1], AtomicUsage::Add.into()),
            (70, F16, &[2], add),
            (90, F16, &[4, 8], all),
            (90, BF16, &[2], add),
            (90, BF16, &[4, 8], all),
            (90, F32, f32_vectors, add),
        ];
        for (_, float, sizes, usage) in table.into_iter().filter(|row| self.capability >= row.0) {
            for &size in sizes {
                let vector = Type::new(float).with_vector_size(size);
                properties.register_atomic_type_usage(Type::atomic(vector), usage);
            }
        }
    }

    fn add_instructions(&self, properties: &mut DeviceProperties) {
        let features = &mut properties.features;
        let halves = [F16, BF16].map(ElemType::Float);
        features.alignment = true;
        features.memory_reinterpret = true;
        features.device_memory_scope = true;
        features.plane |= Plane::Ops | Plane::NonUniformControlFlow;
        features.copy_async = self.capability >= 80;
        features.cube_cluster = self.capability >= 90;
        if self.capability >= 75 {
            features.matmul.ldmatrix.extend(halves);
        }
        if self.capability >= 70 {
            properties.features.plane |= Plane::Sync;
            properties.register_opaque_type(OpaqueType::Barrier);
        }
        if self.capability >= 90 {
            properties.features.matmul.stmatrix.extend(halves);
            properties.features.tma |= Tma::Base;
            properties.register_opaque_type(OpaqueType::TensorMap);
        }
    }
}
