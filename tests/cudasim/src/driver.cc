// The card, its one context, refusals and statistics.
#include "driver.h"

#include <chrono>
#include <cstdarg>

std::string format(const char* pattern, ...) {
    char text[8192];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    return text;
}

struct CUctx_st {
    int references = 0;
};

namespace {

const std::map<std::string, Card> CARDS = {
    {"sm_80", {"NVIDIA A100-SXM4-80GB (simulated)", 8, 108, 163 << 10}},
    {"sm_90", {"NVIDIA H100 80GB HBM3 (simulated)", 9, 132, 227 << 10}},
};

bool initialised = false;
CUctx_st primary;
thread_local CUcontext current;

void write_stats() {
    std::lock_guard lock(driver.mutex);
    FILE* file = fopen(setting("CUDASIM_STATS").c_str(), "ae");
    if (!file) return;
    fprintf(file, "process %d, peak %llu bytes\n%10s %16s  event\n", getpid(), driver.peak, "count", "bytes");
    for (auto& [event, count] : driver.counts)
        fprintf(file, "%10llu %16llu  %s\n", count.times, count.bytes, std::string(event).c_str());
    fprintf(file, "%10s %16s %8s %9s %7s  kernel\n", "launches", "warp-instrs", "seconds", "registers", "spilled");
    for (auto* module : driver.modules)
        for (auto& [_, f] : module->functions)
            fprintf(file, "%10llu %16llu %8.2f %9d %7d  %s\n", f.launches, f.instructions, f.seconds, f.registers,
                    f.spilled, f.label.c_str());
    fclose(file);
}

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

void release() {
    REQUIRE(primary.references, INVALID_CONTEXT, "the context is not retained");
    if (--primary.references) return;
    reset_streams();
    free_everything();
    driver.handles.clear();
    driver.sticky = CUDA_SUCCESS;
}

}  // namespace

Driver& driver = *new Driver{*new Card(CARDS.at(setting("CUDASIM_CARD", "sm_80")))};

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void trace(const char* event, u64 bytes, const std::string& detail) {
    if (!driver.trace) return;
    fprintf(driver.trace, "%s %llu %s\n", event, bytes, detail.c_str());
    fflush(driver.trace);
}

void note(const char* event, u64 bytes, const std::string& detail) {
    Count& count = driver.counts[event];
    count.times++;
    count.bytes += bytes;
    trace(event, bytes, detail);
}

void check_device(CUdevice device) { REQUIRE(device == 0, INVALID_DEVICE, "there is no device %d", device); }

void check_need(Need need) {
    REQUIRE(need < INIT || initialised, NOT_INITIALIZED, "cuInit has not been called");
    REQUIRE(need < CURRENT || current, INVALID_CONTEXT, "this thread has no current context");
    REQUIRE(need < ALIVE || primary.references, CONTEXT_IS_DESTROYED, "the context has been released");
}

CUresult refuse(const char* name, const Fault& fault) {
    static auto& said = *new std::set<std::string>;
    if (fault.code == CUDA_ERROR_NOT_READY) return fault.code;  // The answer to a query, and no misuse.
    if (said.insert(fault.text).second) fprintf(stderr, "cudasim: %s: %s\n", name, fault.text.c_str());
    note("refusal", 0, name);
    // A caller may take a refusal as a reason to try something else, which must not hide a gap in the simulator.
    if (fault.code == CUDA_ERROR_NOT_SUPPORTED) driver.sticky = fault.code;
    return fault.code;
}

// NVRTC asks for the driver's private cache of compilations, and does without.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_FOUND; }

// clang-format off
API(cuDriverGetVersion, NOTHING, (int* version), *version = 13000 + 10 * driver.minor)
API(cuGetErrorString, NOTHING, (CUresult, const char** text), *text = "see cudasim's message")
API(cuInit, NOTHING, (unsigned), if (!std::exchange(initialised, true)) atexit(write_stats))
API(cuDeviceGetCount, INIT, (int* count), *count = 1)
API(cuDeviceGet, INIT, (CUdevice* device, int index), check_device(*device = index))
API(cuDeviceGetName, INIT, (char* name, int size, CUdevice device),
    check_device(device), snprintf(name, size, "%s", driver.card.name))
API(cuDeviceGetAttribute, INIT, (int* value, CUdevice_attribute which, CUdevice device),
    check_device(device), *value = attribute(which))
API(cuDeviceTotalMem, INIT, (size_t* bytes, CUdevice device), check_device(device), *bytes = driver.capacity)
API(cuDevicePrimaryCtxRetain, INIT, (CUcontext* context, CUdevice device),
    check_device(device), primary.references++, *context = &primary)
API(cuDevicePrimaryCtxRelease, INIT, (CUdevice device), check_device(device), release())
API(cuCtxGetCurrent, INIT, (CUcontext* context), *context = current)
API(cuCtxSetCurrent, INIT, (CUcontext context), current = context)
// clang-format on
