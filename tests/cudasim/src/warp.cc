// Instructions that the lanes of a warp do together. Layouts are those of the PTX manual's "Matrix Fragments" sections.
#include <numeric>

#include "sim.h"

namespace {

// Lanes offer a register and wait for those that the last operand names, which may be at another instruction
// of the same kind. Then `step` finds the offers in `w.met`.
Instruction meeting(Statement& s, Step (*decode)(Statement&)) {
    std::string opcode = std::accumulate(s.modifiers.begin(), s.modifiers.end(), s.name);
    int members = s.operands.back().reg, offer = s.operands.size() > 2 ? s[1].reg : members;
    return {decode(s), [=, kind = std::hash<std::string>()(opcode)](Warp& w, Mask lanes) -> Mask {
                Mask fresh = lanes;
                for (auto& m : w.meetings) fresh &= ~m.waiting;
                while (fresh) {
                    Mask named = w.get<u32>(members, std::countr_zero(fresh)), alike = 0;
                    EACH_LANE (l) alike |= fresh & Mask(w.get<u32>(members, l) == named) << l;
                    REQUIRE(!(alike & ~named), ILLEGAL_INSTRUCTION, "lanes %08x are not in their own member mask",
                            alike & ~named);
                    auto m = std::ranges::find_if(w.meetings, [&](auto& m) {
                        return m.kind == kind && m.named == named && !(m.arrived & alike);
                    });
                    if (m == w.meetings.end()) m = w.meetings.insert(m, {kind, named, 0, 0, {}});
                    Warp::blend(m->offers, w.regs[offer], alike);
                    m->arrived |= alike, m->waiting |= alike, fresh &= ~alike;
                }
                auto m = std::ranges::find_if(
                    w.meetings, [&](auto& m) { return m.waiting & lanes && !(m.named & w.live & ~m.arrived); });
                if (m == w.meetings.end()) return 0;
                w.met = *m;
                if (!(m->waiting &= ~lanes)) w.meetings.erase(m);
                return w.met.waiting & lanes;
            }};
}

Instruction with_whole_warp(Step step) {
    return {std::move(step), [](Warp& w, Mask lanes) {
                return REQUIRE(w.live == ALL, ILLEGAL_INSTRUCTION,
                               "this needs a whole warp, and only lanes %08x are left", w.live),
                       lanes == ALL ? ALL : 0;
            }};
}

Step shuffle(Statement& s) {
    enum { UP, DOWN, BUTTERFLY, INDEX };
    int mode = s.pick({"up", "down", "bfly", "idx"});
    SUPPORTED(mode >= 0 && s.take("b32"));
    return [=, to = s[0].all(), by = s[2].reg, bounds = s[3].reg](Warp& w, Mask lanes) {
        int source[LANES], valid[LANES];
        EACH_LANE (l) {
            int b = w.get<u32>(by, l) & 31, c = w.get<u32>(bounds, l), segment = c >> 8 & 31,
                limit = (l & segment) | (c & 31 & ~segment);
            int other = mode == UP          ? l - b
                        : mode == DOWN      ? l + b
                        : mode == BUTTERFLY ? l ^ b
                                            : (l & segment) | (b & ~segment);
            valid[l] = mode == UP ? other >= limit : other <= limit;
            source[l] = valid[l] ? other : l;
        }
        w.set(to[0].reg, lanes,
              [&](int l) { return w.met.offers.lanes[source[l]] | (w.met.arrived >> source[l] & 1 ? 0 : POISON); });
        if (to.size() > 1) w.set(to[1].reg, lanes, [&](int l) { return valid[l]; });
    };
}

Step vote(Statement& s) {
    int mode = s.pick({"ballot", "any", "all", "uni"});
    s.type();
    return [=, to = s[0].reg, negated = s[1].negated](Warp& w, Mask lanes) {
        Mask ayes = 0, voters = w.met.arrived;
        EACH_ACTIVE (l, voters) ayes |= Mask((w.met.offers.lanes[l] != 0) != negated) << l;
        w.set(to, lanes,
              [result = std::array<u32, 4>{ayes, ayes != 0, ayes == voters, ayes == 0 || ayes == voters}.at(mode)](
                  int) { return result; });
    };
}

Step reduce(Statement& s) {
    int op = s.pick({"add", "min", "max", "and", "or", "xor"});
    return typed<u32, i32>(s.type(), [&]<class T>(T) -> Step {
        return [=, to = s[0].reg](Warp& w, Mask lanes) {
            T a = w.met.offers.lanes[std::countr_zero(w.met.arrived)];
            EACH_ACTIVE (l, w.met.arrived & (w.met.arrived - 1)) {
                T b = w.met.offers.lanes[l];
                a = std::array<T, 6>{a + b, std::min(a, b), std::max(a, b), a & b, a | b, a ^ b}.at(op);
            }
            w.set(to, lanes, [&](int) { return a; });
        };
    });
}

Step elect(Statement& s) {
    return [to = s[0].items](Warp& w, Mask lanes) {
        w.set(to.at(0).reg, lanes, [&](int) { return std::countr_zero(w.met.arrived); });
        w.set(to.at(1).reg, lanes, [&](int l) { return l == std::countr_zero(w.met.arrived); });
    };
}

// Lane 4r + c holds columns 2c and 2c + 1 of row r. So a register, read across the warp, is an 8×8 matrix by rows.
using Tile = std::array<std::array<u16, 8>, 8>;
Tile transposed(const Tile& tile) {
    auto [upper, lower] = as<std::array<Vector<u16, 32>, 2>>(tile);
    Vector<u16, 32> from;
    for (int i = 0; i < 32; i++) from[i] = i % 8 * 8 + i / 8;
    return as<Tile>(std::array{shuffled(upper, lower, from), shuffled(upper, lower, from + 4)});
}

// Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
Step move_tiles(Statement& s) {
    bool loads = s.name == "ldmatrix", transposes = s.take("trans");
    SUPPORTED(s.take("m8n8") && s.take("b16") && s.pick({"x1", "x2", "x4"}) >= 0);
    return [=, address = Address(s[loads], s.space()), tiles = s[!loads].all()](Warp& w, Mask) {
        REQUIRE(address.generic(w, 0) >> REGION_BITS == SHARED, ILLEGAL_ADDRESS,
                "out of bounds: this needs shared memory");
        auto rows = address.each(w, ALL >> (LANES - 8 * tiles.size()), 16);
        w.watch(rows, 16, !loads);
        for (size_t i = 0; i < tiles.size(); i++) {
            Tile tile = as<Tile>(w.regs[tiles[i].reg]);
            if (loads)
                for (int row = 0; row < 8; row++) memcpy(&tile[row], rows[8 * i + row], 16);
            if (transposes) tile = transposed(tile);
            if (loads) w.regs[tiles[i].reg] = as<Warp::Register>(tile);
            else
                for (int row = 0; row < 8; row++) memcpy(rows[8 * i + row], &tile[row], 16);
        }
    };
}

struct tf32 {
    u32 bits;
};
float widen(tf32 x) { return as<float>(x.bits & ~0x1fffu); }
using ::widen;
template <class T> constexpr int PACKED = 4 / sizeof(T);
template <class T> using Elements = std::array<T, LANES * PACKED<T>>;

Step by_factor(const std::string& type, auto make) {
    return type == "tf32" ? make(tf32()) : typed<f16, bf16>(type, make);
}

// Lane 4g + t has, in each register, piece t along k: of row g of A, or column g of B. A's registers alternate between
// rows g and g + 8. It has C's columns 2t and 2t + 1, of row g and then of row g + 8.
// Products are exact, and are summed in f32 before C is added. A card's rounding of those sums differs.
Step mma(Statement& s) {
    SUPPORTED(s.take("row") && s.take("col") && s.pick({"m16n8k4", "m16n8k8", "m16n8k16"}) >= 0 && s.take("f32") &&
              s.take("f32"));
    std::string type = s.type();
    SUPPORTED(s.type() == type);
    return by_factor(type, [&]<class T>(T) -> Step {
        return [d = s[0].all(), a = s[1].all(), b = s[2].all(), c = s[3].all()](Warp& w, Mask) {
            using Halves = std::array<Vector<float, 16>, 2>;
            constexpr Vector<int, 16> LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
            Halves sums[4] = {};
            for (size_t j = 0; j < b.size(); j++)
                for (int element = 0; element < PACKED<T>; element++) {
                    auto values = [&](const Operand& from) {
                        float wide[LANES];
                        EACH_LANE (l) wide[l] = widen(T{Bits<T>(w.get<u32>(from.reg, l) >> 16 * element)});
                        return as<Halves>(wide);
                    };
                    Halves left[] = {values(a[2 * j]), values(a[2 * j + 1])}, right = values(b[j]);
                    for (int t = 0; t < 4; t++)
                        for (int i = 0; i < 4; i++)
                            for (int half = 0; half < 2; half++)
                                sums[i][half] += shuffled(left[i / 2][half], LANE / 4 * 4 + t) *
                                                 shuffled(right[0], right[1], (LANE % 4 * 2 + i % 2) * 4 + t);
                }
            for (int i = 0; i < 4; i++)
                for (int half = 0; half < 2; half++) sums[i][half] += as<Halves>(w.regs[c[i].reg])[half];
            for (int i = 0; i < 4; i++) w.regs[d[i].reg] = as<Warp::Register>(sums[i]);
        };
    });
}

// c += a · b, with all three by rows.
template <int N> void multiply(int m, int k, const float* a, const float* b, float* c) {
    using Row = Vector<float, N>;
    for (int row = 0; row < m; row += 8) {
        Row sums[8] = {};
        for (int i = 0; i < k; i++)
            for (int r = 0; r < 8; r++) sums[r] += a[(row + r) * k + i] * reinterpret_cast<const Row*>(b)[i];
        for (int r = 0; r < 8; r++) reinterpret_cast<Row*>(c)[row + r] += sums[r];
    }
}

// The layout of a wmma fragment is unspecified. Here its registers hold the matrix by rows, repeated to fill them.
template <class T> void unpack(const Warp& w, const std::vector<Operand>& fragment, float* to) {
    for (auto& item : fragment)
        for (T value : as<Elements<T>>(w.regs[item.reg])) *to++ = widen(value);
}

template <class T> Step wmma_transfer(Statement& s, int rows, int columns, bool loads) {
    bool by_rows = s.pick({"row", "col"}) == 0;
    int lines = by_rows ? rows : columns, length = by_rows ? columns : rows,
        stride = s.operands.size() > 2 ? s[2].reg : -1;
    return [=, address = Address(s[loads], s.space()), fragment = s[!loads].all()](Warp& w, Mask) {
        EACH_LANE (l)
            REQUIRE(address.generic(w, l) == address.generic(w, 0), ILLEGAL_INSTRUCTION,
                    "the lanes give wmma different addresses");
        u64 pitch = sizeof(T) * (stride < 0 ? length : w.get<u32>(stride, 0));
        T values[8 * LANES * PACKED<T>];
        if (!loads)
            for (size_t j = 0; j < fragment.size(); j++)
                memcpy(values + j * LANES * PACKED<T>, &w.regs[fragment[j].reg], 4 * LANES);
        for (int line = 0; line < lines; line++) {
            if (line == 0) address.touch(w, ALL, !loads);
            T* memory = reinterpret_cast<T*>(address.at(w, 0, length * sizeof(T), line ? 16 : 32, line * pitch));
            for (int i = 0; i < length; i += 16 / sizeof(T))
                w.watch(std::array{reinterpret_cast<u8*>(memory + i)}, 16, !loads);
            if (by_rows)
                loads ? std::copy_n(memory, length, values + line * columns)
                      : std::copy_n(values + line * columns, length, memory);
            else
                for (int i = 0; i < length; i++)
                    loads ? values[i * columns + line] = memory[i] : memory[i] = values[i * columns + line];
        }
        if (loads)
            for (size_t j = 0; j < fragment.size(); j++)
                memcpy(&w.regs[fragment[j].reg], values + j * LANES * PACKED<T> % (rows * columns), 4 * LANES);
    };
}

Step wmma(Statement& s) {
    const int shapes[][3] = {{16, 16, 16}, {32, 8, 16}, {8, 32, 16}, {16, 16, 8}};
    int shape = s.pick({"m16n16k16", "m32n8k16", "m8n32k16", "m16n16k8"});
    SUPPORTED(shape >= 0);
    int m = shapes[shape][0], n = shapes[shape][1], k = shapes[shape][2];
    if (!s.take("mma")) {
        bool loads = s.pick({"load", "store"}) == 0;
        int matrix = s.pick({"a", "b", "c", "d"}), rows = matrix == 1 ? k : m, columns = matrix == 0 ? k : n;
        std::string type = s.type();
        SUPPORTED(type.ends_with("f16") || type.ends_with("f32"));
        return type.ends_with("16") ? wmma_transfer<u16>(s, rows, columns, loads)
                                    : wmma_transfer<u32>(s, rows, columns, loads);
    }
    s.ignore({"row", "col"});
    SUPPORTED(s.take("f32") && s.take("f32"));
    std::string type = s.modifiers.empty() ? "f16" : s.type();
    s.take(type.c_str());
    return by_factor(type, [&]<class T>(T) -> Step {
        return [=, d = s[0].all(), a = s[1].all(), b = s[2].all(), c = s[3].all()](Warp& w, Mask) {
            alignas(128) float left[512], right[512], sum[256];
            unpack<T>(w, a, left), unpack<T>(w, b, right), unpack<float>(w, c, sum);
            (n == 8 ? multiply<8> : n == 16 ? multiply<16> : multiply<32>)(m, k, left, right, sum);
            for (size_t j = 0; j < d.size(); j++) memcpy(&w.regs[d[j].reg], sum + j * LANES, 4 * LANES);
        };
    });
}

}  // namespace

Instruction decode_warp(Statement& s) {
    // Lanes are given every chance to converge first, which a card does not promise.
    if (s.name == "activemask" && s.take("b32"))
        return {[to = s[0].reg](Warp& w, Mask lanes) { w.set(to, lanes, [=](int) { return lanes; }); },
                [](Warp& w, Mask lanes) { return lanes == w.live || w.settled ? lanes : 0; }};
    if (!s.take("sync")) return {};
    if (s.name == "bar" && s.take("warp")) return meeting(s, [](Statement&) -> Step { return [](Warp&, Mask) {}; });
    if (s.name == "shfl") return meeting(s, shuffle);
    if (s.name == "vote") return meeting(s, vote);
    if (s.name == "redux") return meeting(s, reduce);
    if (s.name == "elect") return meeting(s, elect);
    SUPPORTED(s.take("aligned"));
    if (s.name == "ldmatrix" || s.name == "stmatrix") return with_whole_warp(move_tiles(s));
    if (s.name == "movmatrix" && s.take("m8n8") && s.take("trans") && s.take("b16"))
        return with_whole_warp([to = s[0].reg, from = s[1].reg](Warp& w, Mask) {
            w.regs[to] = as<Warp::Register>(transposed(as<Tile>(w.regs[from])));
        });
    if (s.name == "mma") return with_whole_warp(mma(s));
    if (s.name == "wmma") return with_whole_warp(wmma(s));
    return {};
}
