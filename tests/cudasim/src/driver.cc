// The part of the driver's API that CubeCL and cudarc call. Every stream runs its work at once.
#include <sys/mman.h>

#include <chrono>
#include <cstdarg>
#include <mutex>
#include <regex>
#include <set>

#include "sim.h"

std::string format(const char* pattern, ...) {
    char text[8192];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    return text;
}

struct CUctx_st {};
// The card's default pool, from which cuMemAllocAsync takes. It gives idle bytes up at a wait, down to its threshold.
struct CUmemPoolHandle_st {
    u64 used = 0, reserved = 0, threshold = 0;
    std::set<u64> addresses;
};
struct CUstream_st {};
struct CUevent_st {
    double seconds = 0;
};
struct CUfunc_st {
    Kernel kernel;
    std::string label;
    u32 max_dynamic_shared;
    int registers = 0, spilled = 0;
    u64 launches = 0, instructions = 0;
    double seconds = 0;
};
struct CUmod_st {
    std::map<std::string, CUfunc_st> functions;
};

namespace {

struct Card {
    const char* name;
    int major, multiprocessors, shared;
};
const std::map<std::string, Card> CARDS = {
    {"sm_80", {"NVIDIA A100-SXM4-80GB (simulated)", 8, 108, 163 << 10}},
    {"sm_90", {"NVIDIA H100 80GB HBM3 (simulated)", 9, 132, 227 << 10}},
};
constexpr int DEFAULT_SHARED = 48 << 10;
constexpr Dim MAX_GRID = {0x7fffffff, 65535, 65535}, MAX_BLOCK = {1024, 1024, 64};

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
FILE* appended(const char* variable) { return fopen(setting(variable).c_str(), "ae"); }

// Never destroyed, since a program's threads may still call while it exits.
struct Driver {
    const Card& card = CARDS.at(setting("CUDASIM_CARD", "sm_80"));
    const u64 capacity = std::stoull(setting("CUDASIM_MEMORY_MIB", "81000")) << 20;
    const int minor = std::stoi(setting("CUDASIM_DRIVER", "13.0").substr(3));  // CUDA 13.N goes with PTX 9.N.
    const bool dry = setting("CUDASIM_DRY") == "1";
    const std::string ptxas = setting("CUDASIM_PTXAS");
    FILE* const trace = appended("CUDASIM_TRACE");
    std::recursive_mutex mutex;
    CUctx_st context;
    CUmemPoolHandle_st pool;
    bool initialised = false;
    int references = 0;
    CUresult sticky = CUDA_SUCCESS;
    u64 used = 0, peak = 0;
    std::set<void*> handles;
    std::set<std::string> said;
    std::map<u64, u64> allocations;
    std::vector<CUmod_st*> modules;
    std::map<std::string, std::array<u64, 2>> counts;
}& driver = *new Driver;
thread_local CUcontext current;

void note(const char* event, u64 bytes, const std::string& detail = "") {
    driver.counts[event][0]++, driver.counts[event][1] += bytes;
    if (driver.trace) fprintf(driver.trace, "%s %llu %s\n", event, bytes, detail.c_str()), fflush(driver.trace);
}

void write_stats() {
    std::lock_guard lock(driver.mutex);
    FILE* file = appended("CUDASIM_STATS");
    if (!file) return;
    fprintf(file, "process %d, peak %llu bytes\n%10s %16s  event\n", getpid(), driver.peak, "count", "bytes");
    for (auto& [event, count] : driver.counts) fprintf(file, "%10llu %16llu  %s\n", count[0], count[1], event.c_str());
    fprintf(file, "%10s %16s %8s %9s %7s  kernel\n", "launches", "warp-instrs", "seconds", "registers", "spilled");
    for (auto* module : driver.modules)
        for (auto& [_, f] : module->functions)
            fprintf(file, "%10llu %16llu %8.2f %9d %7d  %s\n", f.launches, f.instructions, f.seconds, f.registers,
                    f.spilled, f.label.c_str());
    fclose(file);
}

// Work on a stream or in memory needs the context to be the thread's current one; waiting for an event does not.
enum Need { NOTHING, INIT, ALIVE, CURRENT };
CUresult call(const char* name, Need need, auto work) {
    std::lock_guard lock(driver.mutex);
    if (need >= ALIVE && driver.sticky) return driver.sticky;
    try {
        REQUIRE(need < INIT || driver.initialised, NOT_INITIALIZED, "cuInit has not been called");
        REQUIRE(need < CURRENT || current, INVALID_CONTEXT, "this thread has no current context");
        REQUIRE(need < ALIVE || driver.references, CONTEXT_IS_DESTROYED, "the context has been released");
        return work(), CUDA_SUCCESS;
    } catch (const Fault& fault) {
        if (driver.said.insert(fault.text).second) fprintf(stderr, "cudasim: %s: %s\n", name, fault.text.c_str());
        note("refusal", 0, name);
        // A caller may take a refusal as a reason to try something else, which must not hide a gap in the simulator.
        return fault.code == CUDA_ERROR_NOT_SUPPORTED ? driver.sticky = fault.code : fault.code;
    }
}
#define API(name, need, parameters, ...)                \
    CUresult name parameters {                          \
        return call(#name, need, [&] { __VA_ARGS__; }); \
    }

template <class T> T* created() { return static_cast<T*>(*driver.handles.insert(new T).first); }
template <class T> T* valid(T* handle) {
    return REQUIRE(driver.handles.count(handle), INVALID_HANDLE, "no such handle"), handle;
}
template <class T> void destroy(T* handle) { driver.handles.erase(valid(handle)), delete handle; }
void check_stream(CUstream stream) {
    if (stream > CU_STREAM_PER_THREAD) valid(stream);
}
void check_device(CUdevice device) { REQUIRE(device == 0, INVALID_DEVICE, "there is no device %d", device); }

int attribute(CUdevice_attribute which) {
#define IS(name) case CU_DEVICE_ATTRIBUTE_##name
    switch (which) {
        IS(COMPUTE_CAPABILITY_MAJOR) : return driver.card.major;
        IS(COMPUTE_CAPABILITY_MINOR) : return 0;
        IS(MULTIPROCESSOR_COUNT) : return driver.card.multiprocessors;
        IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) : return driver.card.shared;
        IS(MAX_SHARED_MEMORY_PER_BLOCK) : return DEFAULT_SHARED;
        IS(MAX_THREADS_PER_BLOCK) : return 1024;
        IS(WARP_SIZE) : return LANES;
        IS(MEMORY_POOLS_SUPPORTED) : return 1;
        IS(MAX_BLOCK_DIM_X)
            : IS(MAX_BLOCK_DIM_Y) : IS(MAX_BLOCK_DIM_Z) : return MAX_BLOCK[which - CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X];
        IS(MAX_GRID_DIM_X)
            : IS(MAX_GRID_DIM_Y) : IS(MAX_GRID_DIM_Z) : return MAX_GRID[which - CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X];
        default: return SUPPORTED(false), 0;
    }
}

u64 take(u64 size) {
    REQUIRE(size > 0, INVALID_VALUE, "an allocation of no bytes");
    REQUIRE(size <= driver.capacity - driver.used, OUT_OF_MEMORY,
            "out of memory: %llu bytes are wanted, and %llu are free", size, driver.capacity - driver.used);
    u64 address = allocate(size, !driver.dry);
    driver.allocations[address] = size, driver.peak = std::max(driver.peak, driver.used += size);
    // The pool's idle bytes make way for any allocation.
    driver.pool.reserved = std::min(driver.pool.reserved, driver.pool.used + driver.capacity - driver.used);
    return note("alloc", size), address;
}

u64 take_from_pool(u64 size) {
    CUmemPoolHandle_st& pool = driver.pool;
    u64 reserved = pool.reserved;
    u64 address = take(size);
    pool.addresses.insert(address);
    pool.used += size;
    if (pool.used > reserved) note("pool-growth", pool.used - reserved);
    pool.reserved = std::max(reserved, pool.used);
    return address;
}

void synchronise() {
    CUmemPoolHandle_st& pool = driver.pool;
    pool.reserved = std::max(pool.used, std::min(pool.reserved, pool.threshold));
    note("sync", 0);
}

void set_attribute(CUmemoryPool pool, CUmemPool_attribute which, const void* value) {
    REQUIRE(pool == &driver.pool, INVALID_VALUE, "no such pool");
    REQUIRE(which != CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT && which != CU_MEMPOOL_ATTR_USED_MEM_CURRENT, INVALID_VALUE,
            "this attribute of a pool can only be read");
    SUPPORTED(which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
    memcpy(&pool->threshold, value, sizeof pool->threshold);
}

void give_back(u64 address) {
    REQUIRE(driver.allocations.erase(address), INVALID_VALUE, "%#llx is not allocated", address);
    Region region = std::exchange(regions[address >> REGION_BITS], {});
    if (region.host) munmap(region.host, region.size);
    if (driver.pool.addresses.erase(address)) driver.pool.used -= region.size;
    driver.used -= region.size, note("free", region.size);
}

void release() {
    REQUIRE(driver.references, INVALID_CONTEXT, "the context is not retained");
    if (--driver.references) return;
    while (!driver.allocations.empty()) give_back(driver.allocations.begin()->first);
    driver.pool = {}, driver.handles.clear(), driver.sticky = CUDA_SUCCESS;
}

// One end of a copy: on the device if `host` is null.
struct End {
    const void* host;
    u64 device, pitch;
    u8* checked(u64 width, u64 height) const try {
        REQUIRE(height == 1 || (width <= pitch && pitch <= INT32_MAX), INVALID_VALUE,
                "rows of %llu bytes with a pitch of %llu", width, pitch);
        return host ? static_cast<u8*>(const_cast<void*>(host)) : global(device, (height - 1) * pitch + width);
    } catch (Fault& fault) {
        throw Fault{CUDA_ERROR_INVALID_VALUE, fault.text};
    }
};
void copy(End to, End from, u64 width, u64 height, CUstream stream) {
    check_stream(stream), note(to.host ? "download" : from.host ? "upload" : "copy", width * height);
    if (!width || !height) return;
    u8 *target = to.checked(width, height), *source = from.checked(width, height);
    for (u64 row = 0; row < height; row++)
        if (!driver.dry) memmove(target + row * to.pitch, source + row * from.pitch, width);
        else if (to.host) memset(target + row * to.pitch, 0, width);
}
void copy(const CUDA_MEMCPY2D& c, CUstream stream) {
    SUPPORTED(!c.srcXInBytes && !c.srcY && !c.dstXInBytes && !c.dstY &&
              std::max(c.srcMemoryType, c.dstMemoryType) <= CU_MEMORYTYPE_DEVICE);
    copy({c.dstMemoryType == CU_MEMORYTYPE_HOST ? c.dstHost : nullptr, c.dstDevice, c.dstPitch},
         {c.srcMemoryType == CU_MEMORYTYPE_HOST ? c.srcHost : nullptr, c.srcDevice, c.srcPitch}, c.WidthInBytes,
         c.Height, stream);
}

// What NVIDIA's assembler says of a module.
std::string assemble(const std::string& id, const std::string& target) {
    std::string name = id + "." + target, report = recall(name);
    if (driver.ptxas.empty() || !report.empty()) return report;
    FILE* output = popen(
        format("'%s' -v -arch=%s -o /dev/null '%s.ptx' 2>&1", driver.ptxas.c_str(), target.c_str(), cached(id).c_str())
            .c_str(),
        "re");
    for (int letter; (letter = fgetc(output)) != EOF;) report += char(letter);
    REQUIRE(pclose(output) == 0, INVALID_PTX, "%s", report.c_str());
    return keep(name, report), report;
}

CUmodule load(const std::string& ptx) {
    std::string id = digest(ptx);
    keep(id + ".ptx", ptx);
    Module parsed;
    try {
        parsed = parse(ptx);
    } catch (Fault& fault) {
        throw Fault{fault.code, fault.text + "\n  " + cached(id + ".ptx")};
    }
    int wanted = atoi(&parsed.target.at(3)), own = 10 * driver.card.major;
    REQUIRE(parsed.version <= 90 + driver.minor, UNSUPPORTED_PTX_VERSION, "PTX %.1f is newer than the driver",
            parsed.version / 10.0);
    REQUIRE(parsed.target.ends_with('a') ? wanted == own : wanted <= own, INVALID_PTX,
            "a module for %s cannot run on sm_%d", parsed.target.c_str(), own);
    std::string report = assemble(id, wanted == own ? parsed.target : format("sm_%d", own));
    CUmodule module = driver.modules.emplace_back(created<CUmod_st>());
    for (auto& [name, kernel] : parsed.kernels) {
        REQUIRE(kernel.static_shared <= DEFAULT_SHARED, INVALID_PTX, "%s has too much static shared memory",
                name.c_str());
        auto figure =
            [&, own = report.substr(std::min(report.size(), report.find("'" + name + "'")))](const char* pattern) {
                std::smatch match;
                return std::regex_search(own, match, std::regex(pattern)) ? std::stoi(match[1]) : 0;
            };
        u32 room = DEFAULT_SHARED - kernel.static_shared;
        CUfunction function =
            &(module->functions[name] = {std::move(kernel), format("%s %s", name.c_str(), id.c_str()), room,
                                         figure("(\\d+) registers"), figure("(\\d+) bytes spill stores")});
        driver.handles.insert(function), note("load", ptx.size(), function->label);
    }
    return module;
}

void allow_shared(CUfunc_st& f, CUfunction_attribute which, u32 bytes) {
    SUPPORTED(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    REQUIRE(u64(bytes) + f.kernel.static_shared <= u64(driver.card.shared), INVALID_VALUE,
            "%s asks for %u bytes of shared memory", f.label.c_str(), bytes);
    f.max_dynamic_shared = bytes;
}

void launch(CUfunc_st& f, Dim grid, Dim block, u32 shared, void** arguments) {
    std::string what = format("%s (%u, %u, %u) x (%u, %u, %u)", f.label.c_str(), grid[0], grid[1], grid[2], block[0],
                              block[1], block[2]);
    u32 threads = block[0] * block[1] * block[2];
    for (int axis = 0; axis < 3; axis++)
        REQUIRE(grid[axis] - 1 < MAX_GRID[axis] && block[axis] - 1 < MAX_BLOCK[axis] && threads <= f.kernel.max_threads,
                INVALID_VALUE, "%s is outside the limits of a launch", what.c_str());
    REQUIRE(shared <= f.max_dynamic_shared, INVALID_VALUE, "%s takes %u bytes of shared memory, and may take %u",
            what.c_str(), shared, f.max_dynamic_shared);
    // Each quarter of a multiprocessor has 16,384 registers, which it gives to warps in 256s.
    REQUIRE((f.registers + 7) / 8 * 256 * ((threads + 127) / 128) <= 16384, LAUNCH_OUT_OF_RESOURCES,
            "%s needs %d registers for each thread", what.c_str(), f.registers);
    f.launches++, note("launch", 0, what);
    if (driver.dry) return;
    double start = now();
    try {
        f.instructions += run(f.kernel, grid, block, shared, arguments);
    } catch (const Fault& fault) {  // As on a card, the launch succeeds and every later call fails.
        fprintf(stderr, "cudasim: %s\n  %s.ptx\n", fault.text.c_str(),
                cached(f.label.substr(f.label.find(' ') + 1)).c_str());
        driver.sticky = fault.code, note("fault", 0, what);
    }
    f.seconds += now() - start;
}

}  // namespace

// NVRTC asks for the driver's private cache of compilations, and does without.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_FOUND; }

// clang-format off
API(cuDriverGetVersion, NOTHING, (int* version), *version = 13000 + 10 * driver.minor)
API(cuGetErrorString, NOTHING, (CUresult, const char** text), *text = "see cudasim's message")
API(cuInit, NOTHING, (unsigned), if (!std::exchange(driver.initialised, true)) atexit(write_stats))
API(cuDeviceGetCount, INIT, (int* count), *count = 1)
API(cuDeviceGet, INIT, (CUdevice* device, int index), check_device(*device = index))
API(cuDeviceGetName, INIT, (char* name, int size, CUdevice device),
    check_device(device), snprintf(name, size, "%s", driver.card.name))
API(cuDeviceGetAttribute, INIT, (int* value, CUdevice_attribute which, CUdevice device),
    check_device(device), *value = attribute(which))
API(cuDeviceTotalMem, INIT, (size_t* bytes, CUdevice device), check_device(device), *bytes = driver.capacity)
API(cuDevicePrimaryCtxRetain, INIT, (CUcontext* context, CUdevice device),
    check_device(device), driver.references++, *context = &driver.context)
API(cuDevicePrimaryCtxRelease, INIT, (CUdevice device), check_device(device), release())
API(cuCtxGetCurrent, INIT, (CUcontext* context), *context = current)
API(cuCtxSetCurrent, INIT, (CUcontext context), current = context)
API(cuCtxSynchronize, CURRENT, (), synchronise())

API(cuMemGetInfo, CURRENT, (size_t* free, size_t* total),
    *total = driver.capacity, *free = driver.capacity - driver.used - (driver.pool.reserved - driver.pool.used))
API(cuDeviceGetDefaultMemPool, INIT, (CUmemoryPool* pool, CUdevice device), check_device(device), *pool = &driver.pool)
API(cuMemPoolSetAttribute, INIT, (CUmemoryPool pool, CUmemPool_attribute which, void* value),
    set_attribute(pool, which, value))
API(cuMemAlloc, CURRENT, (CUdeviceptr* address, size_t size), *address = take(size))
API(cuMemAllocAsync, CURRENT, (CUdeviceptr* address, size_t size, CUstream stream),
    check_stream(stream), *address = size ? take_from_pool(size) : 0)
API(cuMemFree, CURRENT, (CUdeviceptr address), give_back(address))
API(cuMemFreeAsync, CURRENT, (CUdeviceptr address, CUstream stream),
    check_stream(stream); if (address) give_back(address))
API(cuMemAllocHost, CURRENT, (void** host, size_t size),
    note("pin", size); REQUIRE(!posix_memalign(host, 4096, size), OUT_OF_MEMORY, "cannot pin %zu bytes", size))
API(cuMemFreeHost, ALIVE, (void* host), free(host))
API(cuMemcpyHtoDAsync, CURRENT, (CUdeviceptr to, const void* from, size_t size, CUstream stream),
    copy({nullptr, to, 0}, {from, 0, 0}, size, 1, stream))
API(cuMemcpyDtoHAsync, CURRENT, (void* to, CUdeviceptr from, size_t size, CUstream stream),
    copy({to, 0, 0}, {nullptr, from, 0}, size, 1, stream))
API(cuMemcpyDtoDAsync, CURRENT, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream),
    copy({nullptr, to, 0}, {nullptr, from, 0}, size, 1, stream))
API(cuMemcpy2DAsync, CURRENT, (const CUDA_MEMCPY2D* rows, CUstream stream), copy(*rows, stream))

API(cuStreamCreate, CURRENT, (CUstream* stream, unsigned), *stream = created<CUstream_st>())
API(cuStreamDestroy, ALIVE, (CUstream stream), destroy(stream))
API(cuStreamSynchronize, ALIVE, (CUstream stream), check_stream(stream), synchronise())
API(cuStreamWaitEvent, ALIVE, (CUstream stream, CUevent event, unsigned), check_stream(stream), valid(event))
API(cuEventCreate, CURRENT, (CUevent* event, unsigned), *event = created<CUevent_st>())
API(cuEventDestroy, ALIVE, (CUevent event), destroy(event))
API(cuEventRecord, ALIVE, (CUevent event, CUstream stream), check_stream(stream), valid(event)->seconds = now())
API(cuEventQuery, ALIVE, (CUevent event), valid(event))
API(cuEventSynchronize, ALIVE, (CUevent event), valid(event), synchronise())
API(cuEventElapsedTime, ALIVE, (float* milliseconds, CUevent start, CUevent end),
    *milliseconds = 1e3 * (valid(end)->seconds - valid(start)->seconds))

API(cuModuleLoadData, CURRENT, (CUmodule* module, const void* image), *module = load(static_cast<const char*>(image)))
API(cuModuleGetFunction, ALIVE, (CUfunction* function, CUmodule module, const char* name),
    REQUIRE(valid(module)->functions.count(name), NOT_FOUND, "there is no kernel %s", name),
    *function = &module->functions.at(name))
API(cuFuncSetAttribute, ALIVE, (CUfunction function, CUfunction_attribute which, int value),
    allow_shared(*valid(function), which, value))
API(cuLaunchKernel, CURRENT, (CUfunction function, u32 x, u32 y, u32 z, u32 width, u32 height, u32 depth,
                              u32 shared, CUstream stream, void** arguments, void** extra),
    SUPPORTED(!extra), check_stream(stream),
    launch(*valid(function), {x, y, z}, {width, height, depth}, shared, arguments))
// clang-format on

// The rules are those in cuda.h.
CUresult cuTensorMapEncodeTiled(CUtensorMap* to, CUtensorMapDataType type, u32 rank, void* base, const cuuint64_t* dims,
                                const cuuint64_t* strides, const u32* box, const u32* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill fill) {
#define RULE(condition) REQUIRE(condition, INVALID_VALUE, "a tensor map needs %s", #condition)
    return call(__func__, CURRENT, [&] {
        const u8 sizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
        SUPPORTED(type < sizeof sizes && !interleave && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B);
        REQUIRE(driver.card.major >= 9, INVALID_VALUE, "this card has no TMA");
        RULE(rank >= 1 && rank <= 5);
        RULE(as<u64>(to) % 64 == 0 && as<u64>(base) % 16 == 0);
        RULE(!fill || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
        TensorMap map = {as<u64>(base), {sizes[type]}, {},          TensorMap::MAGIC, {},
                         u8(rank),      sizes[type],   u8(swizzle), bool(fill)};
        for (u32 axis = 0; axis < rank; axis++) {
            RULE(dims[axis] >= 1 && dims[axis] <= 1ull << 32 && box[axis] >= 1 && box[axis] <= 256);
            RULE(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40));
            SUPPORTED(steps[axis] == 1);
            map.dims[axis] = dims[axis], map.box[axis] = box[axis];
            if (axis) map.strides[axis] = strides[axis - 1];
        }
        u32 row = box[0] * map.element;
        RULE(row % 16 == 0 && (!swizzle || row <= 16u << swizzle));
        SUPPORTED(!swizzle || row == 16u << swizzle);
        static_assert(sizeof map <= sizeof *to);
        memcpy(to, &map, sizeof map), note("tensor-map", 0);
    });
}
