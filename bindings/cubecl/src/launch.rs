//! A generated kernel takes its buffers and tensor maps, then a pointer to the shapes and strides of its
//! tensors, and last a structure of scalars and lengths.

use cubecl_server::server::{BufferBinding, KernelArguments, KernelResource, ServerError};
use gpu_device_manager::kernel::Grid;
use gpu_device_manager::{DeviceBuffer, Stream};
use rustc_hash::FxHashMap;

use crate::failure::translate;
use crate::memory::Memory;
use crate::program::Program;
use crate::tensor_map;

/// A program whose shapes never repeat holds no more lists of them than this.
const MOST_METADATA: usize = 4096;
const UNUSED_MAP: [u8; 128] = [0; 128];

#[derive(Default)]
pub(crate) struct Launcher {
    /// Shapes and strides on the device. A model repeats them in each step, and so uploads none.
    metadata: FxHashMap<Vec<u64>, DeviceBuffer<u64>>,
}

impl Launcher {
    /// # Safety
    /// As for CubeCL's `Server::launch`.
    pub(crate) unsafe fn launch(
        &mut self,
        stream: &Stream,
        memory: &Memory,
        program: &Program,
        blocks: [u32; 3],
        arguments: &KernelArguments,
    ) -> Result<(), ServerError> {
        let KernelArguments { resources, info, .. } = arguments;
        let split = if program.has_grid_constants { info.dynamic_metadata_offset } else { 0 };
        let (constants, metadata) = info.data.split_at(split.min(info.data.len()));
        let metadata = self.on_device(stream, metadata).map_err(translate)?;

        let grid = Grid::new(blocks, program.threads).with_shared_memory(program.shared_memory);
        let mut launch = stream.launch(&program.kernel, grid);
        for (index, resource) in resources.iter().enumerate() {
            let io = program.io.as_ref().and_then(|io| io.get(index));
            let io = io.or(arguments.declared_io.get(index));
            let is_only_read = io.is_some_and(|io| !io.is_writable());
            // SAFETY: no buffer is pinned, and a launch may name the same bytes twice.
            let written = |binding| memory.view(binding).map(|view| unsafe { view.assume_mut() });
            match resource {
                KernelResource::Buffer(binding) if is_only_read => {
                    launch.read_view(memory.view(binding)?)
                }
                KernelResource::Buffer(binding) => launch.write_view(written(binding)?),
                KernelResource::TensorMap(_) if program.maps.unused.contains(&index) => {
                    launch.value_bytes(&UNUSED_MAP)
                }
                KernelResource::TensorMap(map) if is_only_read => launch
                    .read_tensor_map(memory.view(&map.binding)?, &tensor_map::describe(&map.map)?),
                KernelResource::TensorMap(map) => launch
                    .write_tensor_map(written(&map.binding)?, &tensor_map::describe(&map.map)?),
            };
        }
        if let Some(metadata) = metadata {
            launch.read(metadata);
        }
        let constants: &[u8] = bytemuck::cast_slice(constants);
        let index = resources.len() + usize::from(metadata.is_some());
        match program.kernel.parameter_sizes().map(|sizes| sizes.get(index)) {
            // C++ may pad the structure at its end.
            Some(Some(&size)) if size > constants.len() => {
                _ = launch.value_bytes(&[constants, &vec![0; size - constants.len()]].concat());
            }
            Some(None) => {}
            None if constants.is_empty() => {}
            _ => _ = launch.value_bytes(constants),
        }
        // SAFETY: these are the arguments as CubeCL lays them out. Its `empty` promises no contents, and
        // the caller vouches for the bounds.
        unsafe { launch.run() }.map_err(translate)
    }

    fn on_device(
        &mut self,
        stream: &Stream,
        words: &[u64],
    ) -> gpu_device_manager::Result<Option<&DeviceBuffer<u64>>> {
        if !words.is_empty() && !self.metadata.contains_key(words) {
            if self.metadata.len() == MOST_METADATA {
                self.metadata.clear();
            }
            // A graph only holds the buffer, and does not upload it again.
            self.metadata.insert(words.to_vec(), stream.run_once(|now| now.upload(words))?);
        }
        Ok(self.metadata.get(words))
    }
}

/// Reads a count of blocks that earlier work has computed. This waits for that work.
pub(crate) fn dynamic_blocks(
    stream: &Stream,
    memory: &Memory,
    count: &BufferBinding,
) -> Result<[u32; 3], ServerError> {
    let view = memory.view(count)?;
    let download = view.slice(..size_of::<[u32; 3]>()).and_then(|count| stream.download(&count));
    let bytes = download.and_then(|download| download.wait()).map_err(translate)?;
    Ok(bytemuck::pod_read_unaligned(&bytes))
}
