// `libnccl.so.2`: collectives between processes, each with a card of its own. The ABI is declared here, so that
// NVIDIA's NCCL need not be installed. Each rank sends every other a letter: a line that describes its call, and then
// its values.
#include <csignal>

#include "driver.h"
#include "mail.h"

namespace {

enum Result { SUCCESS, CUDA_FAILED, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR };
constexpr int FLOAT32 = 7;
constexpr int SUM = 0;
constexpr int NO_ROOT = -1;
// By ncclDataType_t.
constexpr std::array<u64, 12> TYPE_BYTES = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

enum Kind { ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER };
constexpr std::array<const char*, 4> KIND_NAMES = {"AllReduce", "Broadcast", "AllGather", "ReduceScatter"};

struct UniqueId {
    char folder[128];
};

struct Communicator {
    int rank, size;
    Mail mail;
    std::vector<pid_t> processes = {};
    u64 calls = 0;                           // Joining is call 0.
    std::vector<CUstream_st*> streams = {};  // In order of first use, which is how ranks compare them.
    Point last = {};                         // The end of the latest collective.
    Result failure = SUCCESS;
    bool is_aborted = false;
};
using Shared = std::shared_ptr<Communicator>;

auto& communicators = *new std::map<void*, Shared>;
auto& last_error = *new std::string;

Shared live(void* handle) {
    REQUIRE(communicators.contains(handle), INVALID_HANDLE, "no such communicator");
    return communicators.at(handle);
}

struct Call {
    Kind kind;
    u64 source, target, count;
    int type, operation = SUM, root = NO_ROOT;
};

struct Collective {
    Shared communicator;
    Call call;
    u64 number;
    std::string description;
    std::vector<std::optional<std::string>> letters;  // By rank.
    std::optional<Fault> fault = {};

    u64 part_bytes() const { return call.count * TYPE_BYTES[call.type]; }
    u64 whole_bytes() const { return part_bytes() * communicator->size; }
    u64 target_bytes() const { return call.kind == ALL_GATHER ? whole_bytes() : part_bytes(); }
    u64 source_bytes() const {
        if (call.kind == BROADCAST && call.root != communicator->rank) return 0;
        return call.kind == REDUCE_SCATTER ? whole_bytes() : part_bytes();
    }

    // Buffers may overlap only in the one way that NCCL calls "in place".
    void check_buffers() const {
        if (source_bytes()) check_allocated(call.source, source_bytes());
        if (target_bytes()) check_allocated(call.target, target_bytes());
        bool overlap = call.source < call.target + target_bytes() && call.target < call.source + source_bytes();
        u64 own_part = communicator->rank * part_bytes();
        u64 source_in_place = call.target;
        if (call.kind == ALL_GATHER) source_in_place += own_part;
        if (call.kind == REDUCE_SCATTER) source_in_place -= own_part;
        REQUIRE(!source_bytes() || !overlap || call.source == source_in_place, INVALID_VALUE,
                "the buffers of %s overlap, and not in place", KIND_NAMES[call.kind]);
    }

    void send() {
        std::string letter = description + '\n';
        if (!driver.dry && source_bytes())
            letter.append(reinterpret_cast<char*>(global(call.source, source_bytes())), source_bytes());
        for (int rank = 0; rank < communicator->size; rank++)
            if (rank != communicator->rank && !communicator->mail.send(number, rank, letter)) lose(rank);
        letters[communicator->rank] = std::move(letter);
    }

    // As with the real library, the collective then never ends, and only the communicator tells why.
    void lose(int rank) const {
        communicator->failure = REMOTE_ERROR;
        last_error = format("Connection closed by remote peer, rank %d", rank);
    }

    bool has_letter_of(int rank) {
        if (letters[rank]) return true;
        // Asked first, since a process may send and then end.
        bool has_ended = kill(communicator->processes[rank], 0) != 0;
        auto letter = communicator->mail.take(number, rank);
        if (!letter) {
            if (has_ended) lose(rank);
            return false;
        }
        std::string theirs = letter->substr(0, letter->find('\n'));
        REQUIRE(theirs == description, LAUNCH_FAILED, "collective %llu is %s on rank %d, but %s on rank %d", number,
                description.c_str(), communicator->rank, theirs.c_str(), rank);
        letters[rank] = std::move(letter);
        return true;
    }

    bool can_end() {
        if (communicator->is_aborted) return true;
        try {
            if (!letters[communicator->rank]) send();
            bool has_all = true;
            for (int rank = 0; rank < communicator->size; rank++) has_all &= has_letter_of(rank);
            return has_all && communicator->failure == SUCCESS;
        } catch (const Fault& found) {
            fault = found;
            return true;
        }
    }

    const char* values_of(int rank) const {
        const auto& letter = letters[rank];
        return letter ? letter->data() + description.size() + 1 : nullptr;
    }

    // In order of rank, so that every rank gets the same sum.
    void add_up(u8* target, u64 offset) const {
        for (u64 at = 0; at < part_bytes(); at += sizeof(float)) {
            float sum = 0;
            for (int rank = 0; rank < communicator->size; rank++) {
                float term;
                memcpy(&term, values_of(rank) + offset + at, sizeof term);
                sum += term;
            }
            memcpy(target + at, &sum, sizeof sum);
        }
    }

    void end() const {
        if (fault) throw Fault(*fault);
        if (communicator->is_aborted || driver.dry || !call.count) return;
        u8* target = global(call.target, target_bytes());
        switch (call.kind) {
            case ALL_REDUCE: return add_up(target, 0);
            case REDUCE_SCATTER: return add_up(target, communicator->rank * part_bytes());
            case BROADCAST: memcpy(target, values_of(call.root), part_bytes()); return;
            case ALL_GATHER:
                for (int rank = 0; rank < communicator->size; rank++)
                    memcpy(target + rank * part_bytes(), values_of(rank), part_bytes());
        }
    }
};

size_t ordinal_of(CUstream_st& stream, Communicator& communicator) {
    auto& known = communicator.streams;
    if (std::ranges::find(known, &stream) == known.end()) known.push_back(&stream);
    return std::ranges::find(known, &stream) - known.begin();
}

void submit_collective(const Call& call, void* handle, CUstream stream_handle) {
    Shared communicator = live(handle);
    CUstream_st& stream = stream_for_work(stream_handle);
    REQUIRE(u32(call.type) < TYPE_BYTES.size(), INVALID_VALUE, "%d is no type", call.type);
    REQUIRE(call.count <= driver.capacity, INVALID_VALUE, "a collective of %llu values", call.count);
    REQUIRE(call.kind != BROADCAST || u32(call.root) < u32(communicator->size), INVALID_VALUE, "there is no rank %d",
            call.root);
    bool reduces = call.kind == ALL_REDUCE || call.kind == REDUCE_SCATTER;
    SUPPORTED(!stream.capture && call.operation == SUM && (!reduces || call.type == FLOAT32));

    auto collective = std::make_shared<Collective>(Collective{communicator, call, communicator->calls + 1, {}, {}});
    collective->check_buffers();
    collective->letters.resize(communicator->size);
    collective->description = format("%s of %llu values of type %d with root %d on stream %zu", KIND_NAMES[call.kind],
                                     call.count, call.type, call.root, ordinal_of(stream, *communicator));
    communicator->calls++;
    // A communicator's collectives run in the order of their calls, whatever their streams.
    if (communicator->last.stream) enqueue(stream, {.after = {communicator->last}});
    submit(stream, {.kind = Work::TRANSFER,
                    .run = [collective](Overlap&) { collective->end(); },
                    .event = "collective",
                    .bytes = collective->target_bytes(),
                    .detail = collective->description,
                    .can_end = [collective] { return collective->can_end(); }});
    communicator->last = enqueue(stream, {});
}

Shared greet(int size, const UniqueId& id, int rank) {
    REQUIRE(size > 0 && u32(rank) < u32(size), INVALID_VALUE, "there is no rank %d of %d", rank, size);
    std::string folder(id.folder, strnlen(id.folder, sizeof id.folder));
    REQUIRE(std::filesystem::is_directory(folder), INVALID_VALUE, "the id is not from ncclGetUniqueId");
    auto communicator = std::make_shared<Communicator>(Communicator{rank, size, Mail(folder, rank)});
    for (int to = 0; to < size; to++)
        REQUIRE(communicator->mail.send(0, to, format("%d %d", size, getpid())), OPERATING_SYSTEM,
                "cannot reach rank %d", to);
    return communicator;
}

// Whether every rank has been heard.
bool hear_greetings(Communicator& communicator) {
    for (int from = communicator.processes.size(); from < communicator.size; from++) {
        auto letter = communicator.mail.take(0, from);
        if (!letter) return false;
        int size = std::stoi(*letter);
        REQUIRE(size == communicator.size, NOT_PERMITTED, "rank %d counts %d ranks, and rank %d counts %d", from, size,
                communicator.rank, communicator.size);
        communicator.processes.push_back(std::stoi(letter->substr(letter->find(' '))));
    }
    return true;
}

// An abort ends the collectives that are under way, and a destruction waits for them.
void close_communicator(void* handle, bool aborts) {
    Shared communicator = live(handle);
    communicator->is_aborted = aborts;
    if (communicator->last.stream) run_queued(*communicator->last.stream);
    communicator->mail.leave();
    communicators.erase(handle);
}

int nccl_call(const char* name, Need need, auto body) {
    auto remembering = [&] {
        try {
            body();
        } catch (const Fault& fault) {
            last_error = fault.text;
            throw;
        }
    };
    switch (call(name, need, remembering)) {
        case CUDA_SUCCESS: return SUCCESS;
        case CUDA_ERROR_INVALID_HANDLE:
        case CUDA_ERROR_INVALID_VALUE: return INVALID_ARGUMENT;
        case CUDA_ERROR_NOT_PERMITTED:
        case CUDA_ERROR_NOT_SUPPORTED: return INVALID_USAGE;
        case CUDA_ERROR_OPERATING_SYSTEM: return SYSTEM_ERROR;
        default: return CUDA_FAILED;
    }
}

}  // namespace

#define NCCL_API(name, need, parameters, ...)                \
    extern "C" int name parameters {                         \
        return nccl_call(#name, need, [&] { __VA_ARGS__; }); \
    }

// clang-format off
NCCL_API(ncclGetUniqueId, NOTHING, (UniqueId* id), *id = {}, Mail::new_folder().copy(id->folder, sizeof id->folder))
NCCL_API(ncclCommAbort, NOTHING, (void* handle), close_communicator(handle, true))
NCCL_API(ncclCommDestroy, NOTHING, (void* handle), close_communicator(handle, false))
NCCL_API(ncclCommGetAsyncError, NOTHING, (void* handle, int* failure), *failure = live(handle)->failure)
NCCL_API(ncclAllReduce, CURRENT, (u64 from, u64 to, size_t count, int type, int operation, void* handle, CUstream stream),
    submit_collective({ALL_REDUCE, from, to, count, type, operation}, handle, stream))
NCCL_API(ncclBroadcast, CURRENT, (u64 from, u64 to, size_t count, int type, int root, void* handle, CUstream stream),
    submit_collective({BROADCAST, from, to, count, type, SUM, root}, handle, stream))
NCCL_API(ncclAllGather, CURRENT, (u64 from, u64 to, size_t count, int type, void* handle, CUstream stream),
    submit_collective({ALL_GATHER, from, to, count, type}, handle, stream))
NCCL_API(ncclReduceScatter, CURRENT,
    (u64 from, u64 to, size_t count, int type, int operation, void* handle, CUstream stream),
    submit_collective({REDUCE_SCATTER, from, to, count, type, operation}, handle, stream))
// clang-format on

extern "C" const char* ncclGetLastError(void*) { return last_error.c_str(); }

// It waits for the other ranks without the driver's lock, so that other threads go on.
extern "C" int ncclCommInitRank(void** handle, int size, UniqueId id, int rank) {
    Shared communicator;
    int result = nccl_call(__func__, CURRENT, [&] { communicator = greet(size, id, rank); });
    bool has_all = false;
    while (result == SUCCESS && !has_all) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        result = nccl_call(__func__, CURRENT, [&] {
            has_all = hear_greetings(*communicator);
            if (has_all) communicators[*handle = communicator.get()] = communicator;
        });
    }
    return result;
}
