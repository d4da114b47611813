// Graphs, made by capturing one stream, and so each a plain list of work.
#include "driver.h"

struct CUgraph_st {
    std::vector<Work> nodes;
};
// It has totals of its nodes, so that a launch need not visit each.
struct CUgraphExec_st {
    std::shared_ptr<std::vector<Work>> runnable = std::make_shared<std::vector<Work>>();  // Queued launches share it.
    std::vector<Work> traced;
    Counts counts;
    std::map<CUfunction, u64> launches;
    Point last_launch;
};

void check_valid(const Capture& capture) {
    REQUIRE(!capture.invalidated, STREAM_CAPTURE_INVALIDATED, "an earlier error has invalidated the capture");
}

void invalidate(Capture& capture, CUresult code, const char* why) {
    capture.invalidated = true;
    throw Fault{code, why};
}

void check_safe_in_capture() {
    for (auto& stream : streams) {
        Capture* capture = stream->capture.get();
        if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
        if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL || capture->thread == std::this_thread::get_id())
            invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "this call is unsafe during a capture");
    }
}

namespace {

void begin_capture(CUstream_st& stream, CUstreamCaptureMode mode) {
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE, "there is no capture mode %d", mode);
    REQUIRE(&stream != &stream_of(CU_STREAM_LEGACY), STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot capture");
    REQUIRE(!stream.capture, ILLEGAL_STATE, "the stream is capturing already");
    stream.capture = std::make_shared<Capture>(Capture{mode});
}

void end_capture(CUstream_st& stream, CUgraph& graph) {
    graph = nullptr;
    REQUIRE(stream.capture, ILLEGAL_STATE, "the stream is not capturing");
    std::shared_ptr<Capture> capture = std::move(stream.capture);
    REQUIRE(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == std::this_thread::get_id(),
            STREAM_CAPTURE_WRONG_THREAD, "another thread began this capture");
    check_valid(*capture);
    note("capture", 0);
    graph = registered(new CUgraph_st{std::move(capture->nodes)});
}

CUstreamCaptureStatus capture_status(const CUstream_st& stream) {
    if (!stream.capture) return CU_STREAM_CAPTURE_STATUS_NONE;
    return stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

const char* replay_event(const Work& node) { return node.kind == Work::TRANSFER ? node.event : "graph-kernel"; }

CUgraphExec instantiate(const CUgraph_st& graph, u64 flags) {
    // These two change nothing where there are neither allocation nodes nor priorities.
    constexpr u64 IDLE =
        CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH | CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
    SUPPORTED(!(flags & ~IDLE));
    CUgraphExec exec = registered(new CUgraphExec_st);
    for (const Work& node : graph.nodes) {
        Count& count = exec->counts[replay_event(node)];
        count.times++;
        count.bytes += node.bytes;
        if (node.kind == Work::KERNEL) exec->launches[node.function]++;
        if (node.kind == Work::PRODUCT) exec->counts["cublaslt"].times++;
        if (node.run) exec->runnable->push_back(node);
        if (driver.trace) exec->traced.push_back(node);
    }
    return exec;
}

void count_launch(const CUgraphExec_st& exec) {
    note("launch", 0, "graph");
    note("graph-launch", 0);
    for (auto& [event, count] : exec.counts) {
        Count& total = driver.counts[event];
        total.times += count.times;
        total.bytes += count.bytes;
    }
    for (auto [function, times] : exec.launches) function->launches += times;
    for (const Work& node : exec.traced) trace(replay_event(node), node.bytes, node.detail);
}

// Kernels may overlap within a graph, but not with the work before or after it.
void replay(const std::vector<Work>& nodes, CUstream_st& stream) {
    stream.in_flight = {};
    InFlight in_flight;
    u64 ticket = 0;
    for (const Work& node : nodes) in_flight.run(node, ++ticket, 0);
}

void launch(CUgraphExec_st& exec, CUstream_st& stream) {
    REQUIRE(!stream.capture, NOT_SUPPORTED, "the simulator lacks graphs within graphs");
    count_launch(exec);
    Task task;
    if (!exec.runnable->empty()) task.run = [nodes = exec.runnable, &stream] { replay(*nodes, stream); };
    // Launches of one graph run in order, whatever their streams.
    if (exec.last_launch.stream && exec.last_launch.stream.get() != &stream) task.after = {exec.last_launch};
    exec.last_launch = enqueue(stream, std::move(task));
}

}  // namespace

// clang-format off
API(cuStreamBeginCapture, ALIVE, (CUstream stream, CUstreamCaptureMode mode), begin_capture(stream_of(stream), mode))
API(cuStreamEndCapture, ALIVE, (CUstream stream, CUgraph* graph), end_capture(stream_of(stream), *graph))
API(cuStreamIsCapturing, ALIVE, (CUstream stream, CUstreamCaptureStatus* status),
    *status = capture_status(stream_of(stream)))
API(cuGraphInstantiateWithFlags, CURRENT, (CUgraphExec* exec, CUgraph graph, u64 flags),
    *exec = instantiate(*valid(graph), flags))
API(cuGraphLaunch, CURRENT, (CUgraphExec exec, CUstream stream), launch(*valid(exec), stream_for_work(stream)))
API(cuGraphDestroy, ALIVE, (CUgraph graph), destroy(graph))
API(cuGraphExecDestroy, ALIVE, (CUgraphExec exec), destroy(exec))
// clang-format on
