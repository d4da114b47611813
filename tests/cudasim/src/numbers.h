// PTX's types, and their rounding.
#pragma once
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = unsigned long long;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = long long;
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

template <class T> using Bits =
    std::conditional_t<sizeof(T) == 1, u8,
                       std::conditional_t<sizeof(T) == 2, u16, std::conditional_t<sizeof(T) == 4, u32, u64>>>;
template <class T, class S> T as(const S& value) { return std::bit_cast<T>(value); }

template <class T, int N> struct VectorOf {
    typedef T Type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N> using Vector = typename VectorOf<T, N>::Type;

// Picks elements by their index in `first`, or in `first` and then `second`. Only GCC has this built in.
template <class V, class I> V shuffled(V first, V second, I from) {
#ifdef __clang__
    constexpr size_t COUNT = sizeof(V) / sizeof(first[0]);
    V picked = {};
    for (size_t i = 0; i < COUNT; i++) picked[i] = (size_t(from[i]) < COUNT ? first : second)[from[i] % COUNT];
    return picked;
#else
    return __builtin_shuffle(first, second, from);
#endif
}
template <class V, class I> V shuffled(V values, I from) { return shuffled(values, values, from); }

template <class T> T widen(T x) { return x; }
inline float widen(f16 x) { return as<_Float16>(x); }
inline float widen(bf16 x) { return as<float>(u32(x.bits) << 16); }

enum Round { NEAREST, TO_ZERO, DOWN, UP };

// Rounding to odd keeps enough for a later, coarser rounding to be the right one.
template <class T> T to_odd(T rounded, auto error) {
    Bits<T> bits = as<Bits<T>>(rounded), negative = bits >> (8 * sizeof(T) - 1), below = error < 0, above = error > 0;
    return as<T>((bits - ((negative & above) | (~negative & below))) | below | above);
}
inline double odd_sum(double a, double b) {
    double sum = a + b, part = sum - a;
    return to_odd(sum, (a - (sum - part)) + (b - part));
}

template <class T, class W> T nearest(W x) {
    Bits<T> result, nan = Bits<T>(-1) >> 1;
    if constexpr (sizeof(T) > 2) result = as<Bits<T>>(T(x));
    else {
        float single = sizeof(W) > 4 ? to_odd(float(x), x - float(x)) : x;
        u32 bits = as<u32>(single);
        if constexpr (std::is_same_v<T, f16>) result = as<u16>(_Float16(single));
        else result = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    return as<T>(x != x ? nan : result);
}
template <class T, class W> T narrow(W x, Round mode) {
    T near = nearest<T>(x);
    bool outwards = mode == (x < 0 ? DOWN : UP), inwards = mode != NEAREST && !outwards;
    auto size = std::abs(widen(near));
    return as<T>(Bits<T>(as<Bits<T>>(near) + (outwards && size < std::abs(x)) - (inwards && size > std::abs(x))));
}

template <class T> bool is_named(std::string_view name) {
    if constexpr (std::is_same_v<T, bool>) return name == "pred";
    else if constexpr (std::is_same_v<T, bf16>) return name == "bf16";
    else {
        std::string_view kinds = !std::is_integral_v<T> ? "f" : std::is_signed_v<T> ? "s" : "ub";
        return kinds.find(name[0]) != kinds.npos && name.substr(1) == std::to_string(8 * sizeof(T));
    }
}
// Gives `make(T{})` for the type among `Ts` that has this name, or else an empty result.
template <class... Ts> auto typed(std::string_view name, auto make) {
    std::common_type_t<decltype(make(Ts{}))...> made = {};
    (void)((is_named<Ts>(name) && (made = make(Ts{}), true)) || ...);
    return made;
}
#define INTEGERS u16, i16, u32, i32, u64, i64
#define REALS f16, bf16, float, double
