// `libcublasLt.so.13`: plain matrix products. The ABI is declared here, so that NVIDIA's cuBLAS need not be installed.
#include "driver.h"
#include "product.h"

namespace {

enum Status { SUCCESS = 0, NOT_INITIALIZED = 1, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
constexpr int COMPUTE_32F = 68;
enum DescriptorAttribute { TRANSA = 3, TRANSB = 4 };
enum Operation { PLAIN, TRANSPOSE, CONJUGATE_TRANSPOSE };
enum PreferenceAttribute {
    MAX_WORKSPACE_BYTES = 1,
    REDUCTION_SCHEME_MASK = 3,
    MIN_ALIGNMENT_A = 5,
    MIN_ALIGNMENT_D = 8
};
constexpr u32 ALL_REDUCTION_SCHEMES = 7;
constexpr u32 FULL_ALIGNMENT = 256;

// The algorithm takes this much of the workspace if it may, and leaves NaN there.
constexpr u64 WANTED_WORKSPACE = 64 << 10;

template <class T> using PerMatrix = std::array<T, 4>;  // For A, B, C and D.

struct Library {};
struct Descriptor {
    bool transposes_a = false, transposes_b = false;
    bool operator==(const Descriptor&) const = default;
};
struct Preference {
    u64 max_workspace = 0;
    PerMatrix<u32> alignments = {FULL_ALIGNMENT, FULL_ALIGNMENT, FULL_ALIGNMENT, FULL_ALIGNMENT};
};
// What the heuristic packs into a cublasLtMatmulAlgo_t. It serves other shapes too, if they are as well aligned.
struct Algorithm {
    static constexpr u64 MAGIC = 0xa190c0b1a5;
    u64 magic, workspace;
    PerMatrix<u32> alignments;
    PerMatrix<u32> column_alignments;
    cudaDataType input, output;
    Descriptor descriptor;
};
static_assert(sizeof(Algorithm) == 64);
struct Heuristic {
    Algorithm algorithm;
    u64 workspace;
    int state = SUCCESS;
    float waves = 1;
    int reserved[4] = {};
};
static_assert(sizeof(Heuristic) == 96);

// A refusal that the real library makes too is NOT_PERMITTED here, since NOT_SUPPORTED marks a gap in the simulator.
int status_of(CUresult result) {
    switch (result) {
        case CUDA_SUCCESS: return SUCCESS;
        case CUDA_ERROR_INVALID_HANDLE:
        case CUDA_ERROR_INVALID_VALUE: return INVALID_VALUE;
        case CUDA_ERROR_NOT_PERMITTED:
        case CUDA_ERROR_NOT_SUPPORTED: return NOT_SUPPORTED;
        case CUDA_ERROR_NOT_INITIALIZED:
        case CUDA_ERROR_CONTEXT_IS_DESTROYED: return NOT_INITIALIZED;
        default: return EXECUTION_FAILED;
    }
}

// These objects are the host's alone, so unlike the driver's they outlive the context.
template <class T> std::set<const T*>& living() {
    static auto& all = *new std::set<const T*>;
    return all;
}
template <class T> T* create(T value) {
    T* object = new T(value);
    living<T>().insert(object);
    return object;
}
template <class T> T& live(T* object) {
    REQUIRE(living<T>().contains(object), INVALID_VALUE, "no such handle");
    return *object;
}
template <class T> void discard(T* object) {
    living<T>().erase(&live(object));
    delete object;
}

template <class T> T attribute_value(const void* buffer, size_t size) {
    REQUIRE(buffer && size == sizeof(T), INVALID_VALUE, "this attribute has %zu bytes, not %zu", sizeof(T), size);
    T value;
    memcpy(&value, buffer, size);
    return value;
}

void set_attribute(Descriptor& descriptor, int which, const void* buffer, size_t size) {
    SUPPORTED(which == TRANSA || which == TRANSB);
    u32 operation = attribute_value<u32>(buffer, size);
    REQUIRE(operation <= CONJUGATE_TRANSPOSE, INVALID_VALUE, "there is no operation %u", operation);
    if (which == TRANSA) descriptor.transposes_a = operation != PLAIN;
    else descriptor.transposes_b = operation != PLAIN;
}

void set_attribute(Preference& preference, int which, const void* buffer, size_t size) {
    if (which == MAX_WORKSPACE_BYTES) {
        preference.max_workspace = attribute_value<u64>(buffer, size);
    } else if (which == REDUCTION_SCHEME_MASK) {
        // The one algorithm splits no sum, which every mask allows.
        u32 mask = attribute_value<u32>(buffer, size);
        REQUIRE(mask <= ALL_REDUCTION_SCHEMES, INVALID_VALUE, "%#x is no mask of reduction schemes", mask);
    } else {
        SUPPORTED(which >= MIN_ALIGNMENT_A && which <= MIN_ALIGNMENT_D);
        u32 alignment = attribute_value<u32>(buffer, size);
        REQUIRE(std::has_single_bit(alignment), INVALID_VALUE, "an alignment of %u bytes", alignment);
        preference.alignments[which - MIN_ALIGNMENT_A] = std::min(alignment, FULL_ALIGNMENT);
    }
}

Layout* create_layout(const Layout& layout) {
    SUPPORTED(layout.type == CUDA_R_32F || layout.type == CUDA_R_16F || layout.type == CUDA_R_16BF);
    SUPPORTED(layout.rows > 0 && layout.columns > 0);
    SUPPORTED(layout.rows <= INT32_MAX && layout.columns <= INT32_MAX && layout.leading <= INT32_MAX);
    return create(layout);
}

PerMatrix<const Matrix*> matrices(const Product& product) { return {&product.a, &product.b, &product.c, &product.d}; }

// The largest load, of up to 16 bytes, that can start at every column.
u32 column_alignment(const Layout& layout) { return 1 << std::countr_zero(layout.leading * layout.element() | 16); }

// Gives a product, as yet without addresses, whose shapes and types agree.
Product checked_product(const Descriptor& descriptor, const PerMatrix<Layout*>& layouts) {
    Product product = {{0, live(layouts[0]), descriptor.transposes_a},
                       {0, live(layouts[1]), descriptor.transposes_b},
                       {0, live(layouts[2])},
                       {0, live(layouts[3])}};
    for (const Layout* layout : layouts)
        REQUIRE(layout->leading >= i64(layout->rows), INVALID_VALUE, "%llu rows with a leading dimension of %lld",
                layout->rows, layout->leading);
    const Matrix& a = product.a;
    const Matrix& b = product.b;
    REQUIRE(a.columns() == b.rows(), INVALID_VALUE, "op(A) has %llu columns, and op(B) has %llu rows", a.columns(),
            b.rows());
    for (const Layout* result : {layouts[2], layouts[3]})
        REQUIRE(result->rows == a.rows() && result->columns == b.columns(), INVALID_VALUE,
                "C or D is %llu x %llu, and the product is %llu x %llu", result->rows, result->columns, a.rows(),
                b.columns());
    cudaDataType output = product.d.layout.type;
    REQUIRE(a.layout.type == b.layout.type && product.c.layout.type == output, NOT_PERMITTED,
            "A and B must be of one type, and so must C and D");
    REQUIRE(output == a.layout.type || output == CUDA_R_32F, NOT_PERMITTED, "D must be of A's type, or f32");
    return product;
}

Heuristic choose(const Descriptor& descriptor, const PerMatrix<Layout*>& layouts, const Preference& preference) {
    Product product = checked_product(descriptor, layouts);
    Algorithm algorithm = {.magic = Algorithm::MAGIC,
                           .workspace = std::min(preference.max_workspace, WANTED_WORKSPACE),
                           .alignments = preference.alignments,
                           .column_alignments = {},
                           .input = product.a.layout.type,
                           .output = product.d.layout.type,
                           .descriptor = descriptor};
    for (int index = 0; index < 4; index++) {
        REQUIRE(preference.alignments[index] >= layouts[index]->element(), NOT_PERMITTED,
                "no algorithm takes a matrix that is less aligned than its elements");
        algorithm.column_alignments[index] = column_alignment(*layouts[index]);
    }
    return {algorithm, algorithm.workspace};
}

void check_algorithm(const Algorithm& algorithm, const Descriptor& descriptor, const Product& product) {
    REQUIRE(algorithm.magic == Algorithm::MAGIC, INVALID_VALUE, "the algorithm does not come from the heuristic");
    REQUIRE(algorithm.descriptor == descriptor && algorithm.input == product.a.layout.type &&
                algorithm.output == product.d.layout.type,
            NOT_PERMITTED, "the algorithm was chosen for other types or transpositions");
    for (int index = 0; index < 4; index++) {
        const Matrix& matrix = *matrices(product)[index];
        REQUIRE(matrix.address % algorithm.alignments[index] == 0, NOT_PERMITTED,
                "%c is not aligned to the %u bytes that the preference promised", "ABCD"[index],
                algorithm.alignments[index]);
        REQUIRE(column_alignment(matrix.layout) >= algorithm.column_alignments[index], NOT_PERMITTED,
                "the algorithm was chosen for a better aligned leading dimension of %c", "ABCD"[index]);
    }
}

// Matrices with gaps between their columns may interleave, so those count only if they start together.
bool overlap(const Matrix& first, const Matrix& second) {
    auto is_dense = [](const Layout& layout) { return layout.leading == i64(layout.rows); };
    if (!is_dense(first.layout) || !is_dense(second.layout)) return first.address == second.address;
    return first.address < second.address + second.layout.bytes() &&
           second.address < first.address + first.layout.bytes();
}

void check_memory(const Product& product) {
    for (const Matrix* matrix : matrices(product)) {
        bool is_left_out = matrix == &product.c && !matrix->address && product.beta == 0;
        if (!is_left_out) check_allocated(matrix->address, matrix->layout.bytes());
    }
    REQUIRE(!overlap(product.a, product.d) && !overlap(product.b, product.d), INVALID_VALUE, "D overlaps A or B");
    bool is_in_place = product.c.address == product.d.address && product.c.layout == product.d.layout;
    REQUIRE(is_in_place || !overlap(product.c, product.d), INVALID_VALUE,
            "C and D overlap, and are not the same matrix with the same layout");
}

void check_workspace(u64 address, u64 size, const Algorithm& algorithm) {
    REQUIRE(size >= algorithm.workspace, INVALID_VALUE, "the algorithm needs %llu bytes of workspace, and has %llu",
            algorithm.workspace, size);
    if (!size) return;
    REQUIRE(address % FULL_ALIGNMENT == 0, INVALID_VALUE, "the workspace is not aligned to 256 bytes");
    check_allocated(address, size);
}

void submit_product(const Product& product, u64 workspace, u64 workspace_used, CUstream_st& stream) {
    static const bool drops_last_term = setting("CUDASIM_CUBLASLT") == "wrong";
    Work work = {Work::PRODUCT};
    if (driver.trace)
        work.detail = format("cublasLtMatmul %c%c (%llu, %llu, %llu)", "NT"[product.a.transposed],
                             "NT"[product.b.transposed], product.d.rows(), product.d.columns(), product.a.columns());
    if (!driver.dry)
        work.run = [=](Overlap& overlap) {
            try {
                if (workspace_used) memset(global(workspace, workspace_used), u8(POISON), workspace_used);
                multiply(product, product.a.columns() - drops_last_term);
            } catch (Fault& fault) {
                fault.text += "\n  in cublasLtMatmul";
                throw;
            }
            overlap.written.insert(product.d.address >> REGION_BITS);
            if (workspace_used) overlap.written.insert(workspace >> REGION_BITS);
        };
    submit(stream, std::move(work));
}

}  // namespace

#define LT_API(name, need, parameters, ...)                        \
    extern "C" int name parameters {                               \
        return status_of(call(#name, need, [&] { __VA_ARGS__; })); \
    }
// The handles are opaque to callers, and a function that names a type of this file's own would not be exported.
#define AS(Type, handle) static_cast<Type*>(handle)

extern "C" size_t cublasLtGetVersion() { return 130000; }

// clang-format off
LT_API(cublasLtCreate, ALIVE, (void** library), *library = create(Library{}))
LT_API(cublasLtDestroy, NOTHING, (void* library), discard(AS(Library, library)))
LT_API(cublasLtMatmulDescCreate, NOTHING, (void** descriptor, int compute, cudaDataType scale),
    SUPPORTED(compute == COMPUTE_32F && scale == CUDA_R_32F), *descriptor = create(Descriptor{}))
LT_API(cublasLtMatmulDescDestroy, NOTHING, (void* descriptor), discard(AS(Descriptor, descriptor)))
LT_API(cublasLtMatmulDescSetAttribute, NOTHING, (void* descriptor, int which, const void* buffer, size_t size),
    set_attribute(live(AS(Descriptor, descriptor)), which, buffer, size))
LT_API(cublasLtMatrixLayoutCreate, NOTHING, (Layout** layout, cudaDataType type, u64 rows, u64 columns, i64 leading),
    *layout = create_layout({type, rows, columns, leading}))
LT_API(cublasLtMatrixLayoutDestroy, NOTHING, (Layout* layout), discard(layout))
LT_API(cublasLtMatmulPreferenceCreate, NOTHING, (void** preference), *preference = create(Preference{}))
LT_API(cublasLtMatmulPreferenceDestroy, NOTHING, (void* preference), discard(AS(Preference, preference)))
LT_API(cublasLtMatmulPreferenceSetAttribute, NOTHING, (void* preference, int which, const void* buffer, size_t size),
    set_attribute(live(AS(Preference, preference)), which, buffer, size))
// clang-format on

extern "C" int cublasLtMatmulAlgoGetHeuristic(void* library, void* descriptor, Layout* a, Layout* b, Layout* c,
                                              Layout* d, void* preference, int wanted, void* results, int* found) {
    return status_of(call(__func__, ALIVE, [&] {
        live(AS(Library, library));
        REQUIRE(wanted > 0 && results && found, INVALID_VALUE, "there is no room for a result");
        *found = 0;
        *AS(Heuristic, results) =
            choose(live(AS(Descriptor, descriptor)), {a, b, c, d}, live(AS(Preference, preference)));
        *found = 1;
    }));
}

extern "C" int cublasLtMatmul(void* library, void* descriptor_handle, const float* alpha, u64 a, Layout* a_layout,
                              u64 b, Layout* b_layout, const float* beta, u64 c, Layout* c_layout, u64 d,
                              Layout* d_layout, const void* chosen, u64 workspace, size_t workspace_size,
                              CUstream stream) {
    return status_of(call(__func__, ALIVE, [&] {
        live(AS(Library, library));
        const Descriptor& descriptor = live(AS(Descriptor, descriptor_handle));
        REQUIRE(alpha && beta, INVALID_VALUE, "alpha or beta is null");
        REQUIRE(chosen, NOT_SUPPORTED, "the simulator lacks products without an algorithm from the heuristic");
        const Algorithm& algorithm = *AS(const Algorithm, chosen);
        Product product = checked_product(descriptor, {a_layout, b_layout, c_layout, d_layout});
        product.a.address = a;
        product.b.address = b;
        product.c.address = c;
        product.d.address = d;
        product.alpha = *alpha;
        product.beta = *beta;
        check_algorithm(algorithm, descriptor, product);
        check_memory(product);
        check_workspace(workspace, workspace_size, algorithm);
        submit_product(product, workspace, algorithm.workspace, stream_for_work(stream));
    }));
}
