// Device memory, its pool, and the host's pinned memory. The accounts change at the call, since a card's pool reuses
// memory whose free is still queued. The bytes themselves go when the stream gets there.
#include <sys/mman.h>

#include "driver.h"

// The card's default pool, from which cuMemAllocAsync takes. It gives idle bytes up at a wait, down to its threshold.
struct CUmemPoolHandle_st {
    u64 used = 0, reserved = 0, threshold = 0;
};

namespace {

struct Allocation {
    u64 size;
    bool is_pooled;
};
struct Pinned {
    u64 size, id;
};

CUmemPoolHandle_st pool;
u64 used = 0;
auto& allocations = *new std::map<u64, Allocation>;
auto& pinned = *new std::map<u64, Pinned>;

u64 take(u64 size, bool is_pooled) {
    REQUIRE(size > 0, INVALID_VALUE, "an allocation of no bytes");
    REQUIRE(size <= driver.capacity - used, OUT_OF_MEMORY, "out of memory: %llu bytes are wanted, and %llu are free",
            size, driver.capacity - used);
    u64 address = allocate(size, !driver.dry);
    allocations[address] = {size, is_pooled};
    used += size;
    driver.peak = std::max(driver.peak, used);
    note("alloc", size);
    return address;
}

u64 take_directly(u64 size) {
    check_safe_in_capture();
    u64 address = take(size, false);
    // The pool's idle bytes make way.
    pool.reserved = std::min(pool.reserved, pool.used + driver.capacity - used);
    return address;
}

u64 take_from_pool(u64 size, const CUstream_st& stream) {
    REQUIRE(!stream.capture, NOT_SUPPORTED, "the simulator lacks allocations within a graph");
    if (!size) return 0;
    u64 address = take(size, true);
    pool.used += size;
    if (pool.used > pool.reserved) note("pool-growth", pool.used - pool.reserved);
    pool.reserved = std::max(pool.reserved, pool.used);
    return address;
}

Allocation allocation_at(u64 address) {
    auto found = allocations.find(address);
    REQUIRE(found != allocations.end(), INVALID_VALUE, "%#llx is not allocated", address);
    return found->second;
}

void write_off(u64 address) {
    Allocation allocation = allocation_at(address);
    allocations.erase(address);
    if (allocation.is_pooled) pool.used -= allocation.size;
    used -= allocation.size;
    note("free", allocation.size);
}

void unmap(u64 address) {
    Region region = std::exchange(regions[address >> REGION_BITS], {});
    if (region.host) munmap(region.host, region.size);
}

// cuda.h says that this does not wait for the users of a pool's memory.
void free_now(u64 address) {
    check_safe_in_capture();
    if (!allocation_at(address).is_pooled) wait_for_device();
    write_off(address);
    unmap(address);
}

void free_in_order(u64 address, CUstream_st& stream) {
    if (!address) return;
    if (stream.capture)
        invalidate(*stream.capture, CUDA_ERROR_INVALID_VALUE, "a capture can free only what its graph allocates");
    Allocation allocation = allocation_at(address);
    write_off(address);
    if (stream.last_free <= stream.observed) stream.freed = 0;
    if (allocation.is_pooled) stream.freed += allocation.size;
    Task task;
    if (driver.dry) unmap(address);
    else task = {.run = [=] { unmap(address); }, .held = allocation.size};
    stream.last_free = enqueue(stream, std::move(task)).ticket;
}

// Memory whose free the host has not waited for stays reserved.
void trim(u64 kept) {
    u64 outstanding = pool.used;
    for (auto& stream : streams)
        if (stream->last_free > stream->observed) outstanding += stream->freed;
    pool.reserved = std::min(pool.reserved, std::max(outstanding, kept));
}

void check_pool(CUmemoryPool handle) { REQUIRE(handle == &pool, INVALID_VALUE, "no such pool"); }

void set_attribute(CUmemPool_attribute which, const void* value) {
    REQUIRE(which != CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT && which != CU_MEMPOOL_ATTR_USED_MEM_CURRENT, INVALID_VALUE,
            "this attribute of a pool can only be read");
    SUPPORTED(which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
    memcpy(&pool.threshold, value, sizeof pool.threshold);
}

void* pin(u64 size, unsigned flags) {
    static u64 last_id = 0;
    constexpr unsigned FLAGS = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    REQUIRE(!(flags & ~FLAGS), INVALID_VALUE, "%#x are no flags of pinned memory", flags);
    check_safe_in_capture();
    void* host;
    REQUIRE(!posix_memalign(&host, 4096, size), OUT_OF_MEMORY, "cannot pin %llu bytes", size);
    pinned[as<u64>(host)] = {size, ++last_id};
    note("pin", size);
    return host;
}

void unpin(void* host) {
    if (!host) return;
    REQUIRE(pinned.contains(as<u64>(host)), INVALID_VALUE, "%p is not pinned", host);
    check_safe_in_capture();
    wait_for_device();
    pinned.erase(as<u64>(host));
    free(host);
}

}  // namespace

void check_allocated(u64 address, u64 size) {
    u64 start = address >> REGION_BITS << REGION_BITS;
    u64 limit = allocation_at(start).size;
    REQUIRE(size <= limit && address - start <= limit - size, INVALID_VALUE,
            "out of bounds: %llu bytes at offset %llu of an allocation of %llu bytes", size, address - start, limit);
}

u64 pinned_id(const void* host, u64 size) {
    auto next = pinned.upper_bound(as<u64>(host));
    if (next == pinned.begin()) return 0;
    auto [start, allocation] = *std::prev(next);
    u64 offset = as<u64>(host) - start;
    if (offset >= allocation.size) return 0;
    REQUIRE(size <= allocation.size - offset, INVALID_VALUE,
            "out of bounds: %llu bytes at offset %llu of pinned memory of %llu bytes", size, offset, allocation.size);
    return allocation.id;
}

void trim_pool_to_threshold() { trim(pool.threshold); }

void free_everything() {
    while (!allocations.empty()) write_off(allocations.begin()->first);
    // The modules' variables have regions too.
    for (u64 index = GLOBAL; index < regions.size(); index++) unmap(index << REGION_BITS);
    pool = {};
}

// clang-format off
API(cuMemGetInfo, CURRENT, (size_t* free, size_t* total),
    *total = driver.capacity, *free = driver.capacity - used - (pool.reserved - pool.used))
API(cuDeviceGetDefaultMemPool, INIT, (CUmemoryPool* handle, CUdevice device), check_device(device), *handle = &pool)
API(cuMemPoolSetAttribute, INIT, (CUmemoryPool handle, CUmemPool_attribute which, void* value),
    check_pool(handle), set_attribute(which, value))
API(cuMemPoolTrimTo, INIT, (CUmemoryPool handle, size_t kept), check_pool(handle), trim(kept))
API(cuMemAlloc, CURRENT, (CUdeviceptr* address, size_t size), *address = take_directly(size))
API(cuMemAllocAsync, CURRENT, (CUdeviceptr* address, size_t size, CUstream stream),
    *address = take_from_pool(size, stream_for_work(stream)))
API(cuMemFree, CURRENT, (CUdeviceptr address), free_now(address))
API(cuMemFreeAsync, CURRENT, (CUdeviceptr address, CUstream stream), free_in_order(address, stream_for_work(stream)))
API(cuMemAllocHost, CURRENT, (void** host, size_t size), *host = pin(size, 0))
API(cuMemHostAlloc, CURRENT, (void** host, size_t size, unsigned flags), *host = pin(size, flags))
API(cuMemFreeHost, ALIVE, (void* host), unpin(host))
// clang-format on
