// Copies and memsets. Each checks its memory at the call, and again when it runs, by when that may have been freed.
#include "driver.h"

namespace {

// A larger upload from pageable memory is not staged. It runs at the call, after the stream's earlier work.
constexpr u64 MAX_STAGED = 32 << 20;

struct Rows {
    u64 width, height;
};

// One end of a copy: on the device if `host` is null.
struct End {
    const void* host;
    u64 device, pitch;
    u64 pinned = 0;  // As `pinned_id` gave it at the call.

    bool is_pageable() const { return host && !pinned; }
    u64 extent(Rows rows) const { return (rows.height - 1) * pitch + rows.width; }
    void check(Rows rows) {
        REQUIRE(rows.height == 1 || (rows.width <= pitch && pitch <= INT32_MAX), INVALID_VALUE,
                "rows of %llu bytes with a pitch of %llu", rows.width, pitch);
        if (host) pinned = pinned_id(host, extent(rows));
        else check_allocated(device, extent(rows));
    }
    u8* bytes(Rows rows) const {
        if (!host) return global(device, extent(rows));
        REQUIRE(!pinned || pinned_id(host, 1) == pinned, ILLEGAL_ADDRESS, "a copy's pinned memory has been freed");
        return static_cast<u8*>(const_cast<void*>(host));
    }
};

void move_rows(const End& to, const End& from, Rows rows) {
    u8* target = to.bytes(rows);
    if (driver.dry) {
        for (u64 row = 0; row < rows.height; row++) memset(target + row * to.pitch, 0, rows.width);
        return;
    }
    const u8* source = from.bytes(rows);
    for (u64 row = 0; row < rows.height; row++) memmove(target + row * to.pitch, source + row * from.pitch, rows.width);
}

void copy(End to, End from, Rows rows, CUstream_st& stream) {
    if (!rows.width || !rows.height) return;
    SUPPORTED(!to.host || !from.host);
    to.check(rows);
    from.check(rows);
    REQUIRE(!stream.capture || !(to.is_pageable() || from.is_pageable()), NOT_SUPPORTED,
            "the simulator lacks copies of pageable memory within a graph");
    Work work = {.kind = Work::TRANSFER, .event = "copy", .bytes = rows.width * rows.height};
    if (from.host) work.event = "upload";
    if (to.host) work.event = "download";
    if (driver.dry && !to.host) return submit(stream, std::move(work));

    std::shared_ptr<std::vector<u8>> staged;
    bool runs_now = to.is_pageable() || (from.is_pageable() && work.bytes > MAX_STAGED);
    if (from.is_pageable() && !runs_now) {
        staged = std::make_shared<std::vector<u8>>(work.bytes);
        End staging = {staged->data(), 0, rows.width};
        move_rows(staging, from, rows);
        from = staging;
        work.staged = work.bytes;
    }
    work.run = [to, from, rows, staged](Overlap&) { move_rows(to, from, rows); };
    submit(stream, std::move(work));
    if (to.is_pageable()) wait_for(stream);
    else if (runs_now) run_queued(stream);
}

void copy(const CUDA_MEMCPY2D& c, CUstream_st& stream) {
    SUPPORTED(!c.srcXInBytes && !c.srcY && !c.dstXInBytes && !c.dstY &&
              std::max(c.srcMemoryType, c.dstMemoryType) <= CU_MEMORYTYPE_DEVICE);
    End to = {c.dstMemoryType == CU_MEMORYTYPE_HOST ? c.dstHost : nullptr, c.dstDevice, c.dstPitch};
    End from = {c.srcMemoryType == CU_MEMORYTYPE_HOST ? c.srcHost : nullptr, c.srcDevice, c.srcPitch};
    copy(to, from, {c.WidthInBytes, c.Height}, stream);
}

template <class T> void fill(u64 address, T value, u64 count, CUstream_st& stream) {
    if (!count) return;
    REQUIRE(address % sizeof(T) == 0, INVALID_VALUE, "a memset of %zu-byte values at %#llx", sizeof(T), address);
    REQUIRE(count <= driver.capacity, INVALID_VALUE, "a memset of %llu values", count);
    u64 bytes = count * sizeof(T);
    check_allocated(address, bytes);
    Work work = {.kind = Work::TRANSFER, .event = "memset", .bytes = bytes};
    if (!driver.dry)
        work.run = [=](Overlap&) { std::fill_n(reinterpret_cast<T*>(global(address, bytes)), count, value); };
    submit(stream, std::move(work));
}

}  // namespace

// clang-format off
API(cuMemcpyHtoDAsync, CURRENT, (CUdeviceptr to, const void* from, size_t size, CUstream stream),
    copy({nullptr, to, 0}, {from, 0, 0}, {size, 1}, stream_for_work(stream)))
API(cuMemcpyDtoHAsync, CURRENT, (void* to, CUdeviceptr from, size_t size, CUstream stream),
    copy({to, 0, 0}, {nullptr, from, 0}, {size, 1}, stream_for_work(stream)))
API(cuMemcpyDtoDAsync, CURRENT, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream),
    copy({nullptr, to, 0}, {nullptr, from, 0}, {size, 1}, stream_for_work(stream)))
API(cuMemcpy2DAsync, CURRENT, (const CUDA_MEMCPY2D* rows, CUstream stream), copy(*rows, stream_for_work(stream)))
API(cuMemsetD8Async, CURRENT, (CUdeviceptr to, u8 value, size_t count, CUstream stream),
    fill(to, value, count, stream_for_work(stream)))
API(cuMemsetD32Async, CURRENT, (CUdeviceptr to, u32 value, size_t count, CUstream stream),
    fill(to, value, count, stream_for_work(stream)))
// clang-format on
