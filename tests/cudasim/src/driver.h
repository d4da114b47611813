// The driver's API, with cuBLASLt and NCCL on top. One lock guards it all, and work runs on the thread that waits for
// it.
//   driver.cc   the card, its context, statistics    allocations.cc  device, pool and pinned memory
//   streams.cc  queues, waits and events             copies.cc       copies and memsets
//   graphs.cc   capture and replay                   kernels.cc      modules and launches
//   cublaslt.cc cuBLASLt's API; product.cc its sums  tensor_maps.cc  descriptors for TMA
//   nccl.cc     NCCL's API; mail.cc its transport
#pragma once
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "sim.h"

struct Card {
    const char* name;
    int major, multiprocessors, shared;
};
constexpr int DEFAULT_SHARED = 48 << 10;
constexpr Dim MAX_GRID = {0x7fffffff, 65535, 65535};
constexpr Dim MAX_BLOCK = {1024, 1024, 64};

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

struct Count {
    u64 times = 0, bytes = 0;
};
using Counts = std::map<std::string_view, Count>;  // By the names of events, which are literals.

// Never destroyed, like all the driver's state, since a program's threads may still call while it exits.
struct Driver {
    const Card& card;
    const u64 capacity = std::stoull(setting("CUDASIM_MEMORY_MIB", "81000")) << 20;
    const int minor = std::stoi(setting("CUDASIM_DRIVER", "13.0").substr(3));  // CUDA 13.N goes with PTX 9.N.
    const bool dry = setting("CUDASIM_DRY") == "1";
    FILE* const trace = fopen(setting("CUDASIM_TRACE").c_str(), "ae");
    std::recursive_mutex mutex = {};
    CUresult sticky = CUDA_SUCCESS;  // A fault on the device, which every later call gives.
    u64 peak = 0;
    std::set<void*> handles = {};
    std::vector<CUmod_st*> modules = {};
    Counts counts = {};
};
extern Driver& driver;

double now();
void trace(const char* event, u64 bytes, const std::string& detail);
void note(const char* event, u64 bytes, const std::string& detail = "");  // Counts an event and traces it.
void check_device(CUdevice);

// Work on a stream or in memory needs the context to be the thread's current one; waiting for an event does not.
enum Need { NOTHING, INIT, ALIVE, CURRENT };
void check_need(Need);
CUresult refuse(const char* name, const Fault&);
CUresult call(const char* name, Need need, auto body) {
    std::lock_guard lock(driver.mutex);
    if (need >= ALIVE && driver.sticky) return driver.sticky;
    try {
        check_need(need);
        body();
    } catch (const Fault& fault) {
        return refuse(name, fault);
    }
    // The call may have run work that faulted.
    return need >= ALIVE ? driver.sticky : CUDA_SUCCESS;
}
#define API(name, need, parameters, ...)                \
    CUresult name parameters {                          \
        return call(#name, need, [&] { __VA_ARGS__; }); \
    }

template <class T> T* registered(T* handle) {
    driver.handles.insert(handle);
    return handle;
}
template <class T> T* valid(T* handle) {
    REQUIRE(driver.handles.contains(handle), INVALID_HANDLE, "no such handle");
    return handle;
}
template <class T> void destroy(T* handle) {
    driver.handles.erase(valid(handle));
    delete handle;
}

// A kernel, a product, a copy or a memset, as a stream or a graph holds it.
struct Work {
    enum Kind { KERNEL, PRODUCT, TRANSFER };
    Kind kind;
    std::function<void(Overlap&)> run = {};  // Empty if a dry run skips it.
    const char* event = "launch";
    u64 bytes = 0;            // That a transfer moves.
    u64 staged = 0;           // Bytes of the host's that `run` holds.
    std::string detail = {};  // For the trace, and empty without one.
    CUfunction function = nullptr;
    bool starts_early = false;
    std::function<bool()> can_end = {};  // See `Task`.
};

// The kernels of a stream or a graph that may still be running when the next one starts.
struct InFlight {
    struct Writes {
        u64 ticket;
        std::set<u64> allocations;
    };
    std::vector<Writes> kernels;
    // Work with a ticket up to `observed` had ended before this was launched.
    void run(const Work&, u64 ticket, u64 observed);
};

// Each thing that is put on a stream gets the next ticket. A point is reached when all up to its ticket have run.
struct Point {
    std::shared_ptr<CUstream_st> stream = {};
    u64 ticket = 0;
};
struct Task {
    std::function<void()> run = {};
    std::vector<Point> after = {};
    u64 held = 0;  // Bytes that the host keeps until it has run.
    u64 ticket = 0;
    // For work that needs other processes. It is asked once all earlier work has run, and then until it is true.
    std::function<bool()> can_end = {};
};
struct Capture {
    CUstreamCaptureMode mode;
    std::thread::id thread = std::this_thread::get_id();
    std::vector<Work> nodes = {};
    bool invalidated = false;
};
struct CUstream_st : std::enable_shared_from_this<CUstream_st> {
    bool blocking = true;  // It takes turns with the legacy default stream.
    bool destroyed = false;
    std::deque<Task> queue;
    u64 held = 0;      // By the tasks in the queue.
    u64 issued = 0;    // The latest ticket.
    u64 observed = 0;  // The host knows that the stream has got this far.
    u64 polled = 0;    // A query has been told that the stream has not got this far.
    u64 last_use = 0;  // Orders the streams by their latest work.
    u64 freed = 0;     // Bytes of cuMemFreeAsync that the pool must keep until the host has observed `last_free`.
    u64 last_free = 0;
    InFlight in_flight;
    std::shared_ptr<Capture> capture;
};

// streams.cc
extern std::vector<std::shared_ptr<CUstream_st>>& streams;
CUstream_st& stream_of(CUstream);
CUstream_st& stream_for_work(CUstream);  // Also refuses a use of the legacy stream that would involve a capture.
Point enqueue(CUstream_st&, Task);
void submit(CUstream_st&, Work);  // Captures the work, or else counts it and queues it.
void run_queued(CUstream_st&);    // Runs the stream's work, though the program cannot count on that.
void wait_for(CUstream_st&);
void wait_for_device();
void reset_streams();

// graphs.cc
void check_valid(const Capture&);
[[noreturn]] void invalidate(Capture&, CUresult, const char* why);
void check_safe_in_capture();  // For the calls that cuda.h names "potentially unsafe".

// allocations.cc
void check_allocated(u64 address, u64 size);
u64 pinned_id(const void* host, u64 size);  // Tells one pinned allocation from another. 0 for pageable memory.
void trim_pool_to_threshold();
void free_everything();
