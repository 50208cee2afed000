// A value for each of a warp's 32 lanes, in loops that the host's compiler vectorises.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

constexpr int kLanes = 32;
template <class T>
using Lanes = std::array<T, kLanes>;

// One bit for each lane.
using Mask = u32;
constexpr Mask kAllLanes = ~0u;

// What a kernel did wrong. The scheduler adds where.
struct Fault {
    std::string what;
};

inline std::string hexadecimal(u64 value) {
    char text[20];
    snprintf(text, sizeof text, "0x%llx", static_cast<unsigned long long>(value));
    return text;
}

template <class To, class From>
To bit_cast(const From& from) {
    return __builtin_bit_cast(To, from);
}

inline u32 bit(u32 bits, int position) { return bits >> position & 1; }
inline int first_lane(Mask mask) { return __builtin_ctz(mask); }

// For `for (int lane : SetBits{mask})`.
struct SetBits {
    u32 rest;
    SetBits begin() const { return *this; }
    SetBits end() const { return {0}; }
    bool operator!=(SetBits other) const { return rest != other.rest; }
    int operator*() const { return __builtin_ctz(rest); }
    void operator++() { rest &= rest - 1; }
};

template <class Function>
auto per_lane(Function function) {
    Lanes<decltype(function(0))> values;
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = function(lane);
    return values;
}

template <class Function>
Mask lanes_where(Function holds) {
    Mask mask = 0;
    for (int lane = 0; lane < kLanes; ++lane) mask |= Mask(bool(holds(lane))) << lane;
    return mask;
}

template <class T>
Lanes<T> broadcast(T value) {
    return per_lane([&](int) { return value; });
}

inline Lanes<u32> select(Mask mask, const Lanes<u32>& chosen, const Lanes<u32>& otherwise) {
    return per_lane([&](int lane) {
        const u32 ones = -bit(mask, lane);
        return (chosen[lane] & ones) | (otherwise[lane] & ~ones);
    });
}
