// Streams and events. Work runs as late as it can, so that a missing wait shows.
#include "driver.h"

struct CUevent_st {
    Point point;                      // With no stream until the event is recorded.
    std::shared_ptr<double> seconds;  // When the stream reached the point, and negative until then.
    bool is_timed = true;
    bool is_captured = false;        // It was last recorded in a capture.
    std::weak_ptr<Capture> capture;  // That capture, until it ends.
};

std::vector<std::shared_ptr<CUstream_st>>& streams = *new std::vector<std::shared_ptr<CUstream_st>>;

namespace {

// A queue that passes either limit runs its oldest work, which bounds the host's memory.
constexpr size_t MAX_QUEUED = 1024;
constexpr u64 MAX_HELD = 128 << 20;

CUstream_st& new_stream() { return *streams.emplace_back(std::make_shared<CUstream_st>()); }
CUstream_st& legacy = new_stream();

Point end_of(CUstream_st& stream) { return {stream.shared_from_this(), stream.issued}; }

void reach(const Point& point, bool host_waits, bool is_query = false);

// Runs what comes before the task, and waits for any other process that it needs. A query does not wait for those.
void make_ready(const Task& task, bool host_waits, bool is_query) {
    for (const Point& earlier : task.after) reach(earlier, host_waits, is_query);
    while (task.can_end && !driver.sticky && !task.can_end()) {
        if (is_query) throw Fault{CUDA_ERROR_NOT_READY, {}};
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
}

// Runs what the point depends on, and no more. The host learns of it only if it asked.
void reach(const Point& point, bool host_waits, bool is_query) {
    CUstream_st& stream = *point.stream;
    while (!stream.queue.empty() && stream.queue.front().ticket <= point.ticket) {
        make_ready(stream.queue.front(), host_waits, is_query);
        Task task = std::move(stream.queue.front());
        stream.queue.pop_front();
        stream.held -= task.held;
        if (task.run) task.run();
    }
    if (host_waits) stream.observed = std::max(stream.observed, point.ticket);
}

// The legacy stream waits for all that is on the blocking streams, and they wait for all that is on it.
void take_turns(CUstream_st& stream, Task& task) {
    auto follow = [&](CUstream_st& other) {
        if (other.observed < other.issued) task.after.push_back(end_of(other));
    };
    if (&stream == &legacy) {
        for (auto& other : streams)
            if (other->blocking && other.get() != &legacy) follow(*other);
    } else if (stream.blocking) follow(legacy);
}

// Where a wait for the stream ends, which for the legacy stream comes after the blocking streams' work.
Point all_of(CUstream_st& stream) {
    if (stream.capture)
        invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a wait for a stream that is capturing");
    Task barrier;
    if (&stream == &legacy) take_turns(stream, barrier);
    return barrier.after.empty() ? end_of(stream) : enqueue(stream, {});
}

// The streams that were used last go first, since they are the likeliest to need the others' results.
void drain() {
    auto order = streams;
    std::ranges::sort(order, std::greater(), [](auto& stream) { return stream->last_use; });
    for (auto& stream : order) reach(end_of(*stream), true);
}

// The first query finds work unfinished and the second finds it done, so that a loop which polls comes to an end.
void poll(const Point& point) {
    CUstream_st& stream = *point.stream;
    if (point.ticket > std::max(stream.observed, stream.polled)) {
        stream.polled = point.ticket;
        throw Fault{CUDA_ERROR_NOT_READY, {}};
    }
    reach(point, true, true);
}

CUstream create_stream(unsigned flags) {
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE, "%#x are no flags of a stream", flags);
    std::erase_if(streams, [](auto& old) { return old->destroyed && old->queue.empty(); });
    CUstream_st& stream = new_stream();
    stream.blocking = flags != CU_STREAM_NON_BLOCKING;
    return registered(&stream);
}

// The stream's work stays queued.
void destroy_stream(CUstream stream) {
    driver.handles.erase(valid(stream));
    stream->destroyed = true;
    stream->capture.reset();
}

void query_stream(CUstream_st& stream) {
    // A query of the legacy stream may take a ticket of its own, which must not make the next query a first one.
    bool was_polled = stream.polled == stream.issued && stream.observed < stream.issued;
    Point point = all_of(stream);
    check_safe_in_capture();
    if (was_polled) stream.polled = point.ticket;
    poll(point);
}

void synchronise_stream(CUstream_st& stream) {
    if (!stream.capture) check_safe_in_capture();
    wait_for(stream);
    trim_pool_to_threshold();
}

void synchronise_context() {
    for (auto& stream : streams)
        if (stream->capture)
            invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                       "a wait for the context while a stream is capturing");
    wait_for_device();
    trim_pool_to_threshold();
}

CUevent create_event(unsigned flags) {
    SUPPORTED(!(flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)));
    CUevent event = registered(new CUevent_st);
    event->is_timed = !(flags & CU_EVENT_DISABLE_TIMING);
    return event;
}

void record(CUevent_st& event, CUstream_st& stream) {
    if (stream.capture) check_valid(*stream.capture);
    event.capture = stream.capture;
    event.is_captured = stream.capture != nullptr;
    if (event.is_captured) return;
    Task task;
    if (event.is_timed) {
        event.seconds = std::make_shared<double>(-1);
        task.run = [seconds = event.seconds] { *seconds = now(); };
    }
    event.point = enqueue(stream, std::move(task));
}

void check_uncaptured(const CUevent_st& event) {
    const char* why = "the event was last recorded in a capture";
    if (auto capture = event.capture.lock()) invalidate(*capture, CUDA_ERROR_CAPTURED_EVENT, why);
    REQUIRE(!event.is_captured, CAPTURED_EVENT, "%s", why);
}

void wait_on_device(CUstream_st& stream, const CUevent_st& event, unsigned flags) {
    SUPPORTED(flags == CU_EVENT_WAIT_DEFAULT);
    if (stream.capture) check_valid(*stream.capture);
    if (auto capture = event.capture.lock()) {
        REQUIRE(stream.capture, NOT_SUPPORTED, "the simulator lacks captures that fork to a second stream");
        if (capture != stream.capture)
            invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, "a wait for an event of another capture");
        return;
    }
    check_uncaptured(event);
    if (!event.point.stream) return;
    if (stream.capture)
        invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a wait for an event outside the capture");
    enqueue(stream, {.after = {event.point}});
}

void query_event(const CUevent_st& event) {
    check_uncaptured(event);
    check_safe_in_capture();
    if (event.point.stream) poll(event.point);
}

void synchronise_event(const CUevent_st& event) {
    check_uncaptured(event);
    check_safe_in_capture();
    note("sync", 0);
    if (event.point.stream) reach(event.point, true);
    trim_pool_to_threshold();
}

double seconds_at(const CUevent_st& event) {
    check_uncaptured(event);
    REQUIRE(event.seconds, INVALID_HANDLE, "the event is not recorded, or keeps no time");
    if (*event.seconds < 0) throw Fault{CUDA_ERROR_NOT_READY, {}};
    return *event.seconds;
}

}  // namespace

void InFlight::run(const Work& work, u64 ticket, u64 observed) {
    if (driver.sticky || !work.run) return;
    std::erase_if(kernels, [&](const Writes& earlier) { return earlier.ticket <= observed; });
    Overlap overlap = {work.starts_early};
    if (work.starts_early)
        for (const Writes& earlier : kernels)
            overlap.unfinished.insert(earlier.allocations.begin(), earlier.allocations.end());
    try {
        work.run(overlap);
    } catch (const Fault& fault) {  // As on a card, the call that queued it has succeeded, and every later call fails.
        fprintf(stderr, "cudasim: %s\n", fault.text.c_str());
        driver.sticky = fault.code;
        note("fault", 0, work.detail);
    }
    if (!overlap.passes_on()) kernels.clear();
    if (!overlap.written.empty()) kernels.push_back({ticket, std::move(overlap.written)});
}

CUstream_st& stream_of(CUstream handle) {
    if (!handle || handle == CU_STREAM_LEGACY) return legacy;
    if (handle != CU_STREAM_PER_THREAD) return *valid(handle);
    thread_local CUstream_st& own = new_stream();
    return own;
}

CUstream_st& stream_for_work(CUstream handle) {
    CUstream_st& stream = stream_of(handle);
    if (&stream != &legacy) return stream;
    for (auto& other : streams)
        if (other->blocking && other->capture)
            invalidate(*other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                       "the legacy stream would wait for a blocking stream that is capturing");
    return stream;
}

Point enqueue(CUstream_st& stream, Task task) {
    static u64 uses = 0;
    take_turns(stream, task);
    stream.last_use = ++uses;
    task.ticket = ++stream.issued;
    stream.held += task.held;
    if (task.run || !task.after.empty()) stream.queue.push_back(std::move(task));
    while (stream.queue.size() > MAX_QUEUED || stream.held > MAX_HELD)
        reach({stream.shared_from_this(), stream.queue.front().ticket}, false);
    return end_of(stream);
}

void submit(CUstream_st& stream, Work work) {
    if (stream.capture) {
        check_valid(*stream.capture);
        stream.capture->nodes.push_back(std::move(work));
        return;
    }
    note(work.event, work.bytes, work.detail);
    if (work.kind == Work::KERNEL) work.function->launches++;
    if (work.kind == Work::PRODUCT) note("cublaslt", 0, work.detail);
    Task task = {.held = work.staged, .can_end = work.can_end};
    if (work.run)
        task.run = [&stream, work = std::move(work), ticket = stream.issued + 1, observed = stream.observed] {
            stream.in_flight.run(work, ticket, observed);
        };
    enqueue(stream, std::move(task));
}

void run_queued(CUstream_st& stream) { reach(end_of(stream), false); }

void wait_for(CUstream_st& stream) {
    Point point = all_of(stream);
    note("sync", 0);
    reach(point, true);
}

void wait_for_device() {
    note("sync", 0);
    drain();
}

void reset_streams() {
    drain();
    for (auto& stream : streams) {
        stream->capture.reset();
        if (driver.handles.contains(stream.get())) stream->destroyed = true;
    }
}

// clang-format off
API(cuCtxSynchronize, CURRENT, (), synchronise_context())
API(cuStreamCreate, CURRENT, (CUstream* stream, unsigned flags), *stream = create_stream(flags))
API(cuStreamDestroy, ALIVE, (CUstream stream), destroy_stream(stream))
API(cuStreamQuery, ALIVE, (CUstream stream), query_stream(stream_for_work(stream)))
API(cuStreamSynchronize, ALIVE, (CUstream stream), synchronise_stream(stream_for_work(stream)))
API(cuStreamWaitEvent, ALIVE, (CUstream stream, CUevent event, unsigned flags),
    wait_on_device(stream_for_work(stream), *valid(event), flags))
API(cuEventCreate, CURRENT, (CUevent* event, unsigned flags), *event = create_event(flags))
API(cuEventDestroy, ALIVE, (CUevent event), destroy(event))
API(cuEventRecord, ALIVE, (CUevent event, CUstream stream), record(*valid(event), stream_for_work(stream)))
API(cuEventQuery, ALIVE, (CUevent event), query_event(*valid(event)))
API(cuEventSynchronize, ALIVE, (CUevent event), synchronise_event(*valid(event)))
API(cuEventElapsedTime, ALIVE, (float* milliseconds, CUevent start, CUevent end),
    *milliseconds = 1e3 * (seconds_at(*valid(end)) - seconds_at(*valid(start))))
// clang-format on
