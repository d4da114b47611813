//! A card's memory, in two of CubeCL's pools. See `gpu::memory` for how a pool works.
//!
//! What is allocated while launches are recorded comes from a pool of its own, which never gives
//! anything back, so a graph can rely on its addresses. Graphs run one at a time and keep nothing
//! from one replay to the next, so they all share that pool.

use std::collections::HashMap;
use std::sync::Arc;

use cubecl::ir::MemoryDeviceProperties;
use cubecl::server::{Binding, IoError};
use cubecl::stream_id::StreamId;
use cubecl::{MemoryAllocationMode, MemoryConfiguration, MemoryUsage};
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::{
    ManagedMemoryHandle, MemoryManagement, MemoryManagementOptions,
};
use cubecl_runtime::storage::{ComputeStorage, StorageHandle, StorageId, StorageUtilization};
use cudarc::driver::result;

use super::stream::Stream;
use crate::device::device_failed;

/// CubeCL marks each launch and each buffer with its thread's id. A thread takes this one to record.
pub(super) const RECORDING: StreamId = StreamId { value: u64::MAX };

/// Buffers from the driver's own pool, which it hands out and takes back in the stream's order.
pub struct Storage {
    stream: Stream,
    alignment: usize,
    addresses: HashMap<StorageId, u64>,
}

impl ComputeStorage for Storage {
    /// An address on the card.
    type Resource = u64;

    fn alignment(&self) -> usize {
        self.alignment
    }

    fn get(&mut self, handle: &StorageHandle) -> u64 {
        self.addresses[&handle.id] + handle.offset()
    }

    /// CubeCL's clients cannot be told that an allocation has failed.
    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        // SAFETY: the stream is alive, and kernels write a buffer before they read it.
        let address = unsafe { result::malloc_async(self.stream.0, size.max(1) as usize) };
        let id = StorageId::new();
        self.addresses.insert(id, address.unwrap_or_else(|error| device_failed(&error)));
        Ok(StorageHandle::new(id, StorageUtilization { offset: 0, size }))
    }

    fn dealloc(&mut self, id: StorageId) {
        if let Some(address) = self.addresses.remove(&id) {
            // SAFETY: all work that uses it is ahead in the stream. A fault shows at the next wait.
            unsafe { result::free_async(address, self.stream.0) }.ok();
        }
    }

    fn flush(&mut self) {}
}

pub(super) struct Pools {
    usual: MemoryManagement<Storage>,
    for_graphs: MemoryManagement<Storage>,
}

impl Pools {
    pub(super) fn new(
        stream: Stream,
        properties: &MemoryDeviceProperties,
        logger: &Arc<ServerLogger>,
    ) -> Self {
        let pool = |name: &str| {
            let alignment = properties.alignment as usize;
            MemoryManagement::from_configuration(
                Storage { stream, alignment, addresses: HashMap::new() },
                properties,
                MemoryConfiguration::Custom { pool_options: Vec::new() },
                logger.clone(),
                MemoryManagementOptions::new(name).mode(MemoryAllocationMode::Persistent),
            )
        };
        Self { usual: pool("usual"), for_graphs: pool("graphs") }
    }

    fn of(&mut self, owner: StreamId) -> &mut MemoryManagement<Storage> {
        if owner == RECORDING { &mut self.for_graphs } else { &mut self.usual }
    }

    /// Gives `handle` a buffer.
    pub(super) fn allocate(&mut self, handle: ManagedMemoryHandle, size: u64, owner: StreamId) {
        let pool = self.of(owner);
        let bound = pool.reserve(size).and_then(|reserved| pool.bind(reserved, handle, 0));
        bound.unwrap_or_else(|error| device_failed(&error));
    }

    pub(super) fn address(&mut self, buffer: &Binding) -> u64 {
        let pool = self.of(buffer.stream);
        let address = pool.get_resource(buffer.memory.clone(), buffer.offset_start, None);
        address.unwrap_or_else(|error| device_failed(&error))
    }

    pub(super) fn usage(&self) -> MemoryUsage {
        self.usual.memory_usage().combine(self.for_graphs.memory_usage())
    }

    pub(super) fn release_idle(&mut self) {
        self.usual.cleanup(true);
    }
}
