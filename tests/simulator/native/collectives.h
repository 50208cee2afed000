// Instructions in which lanes trade values: shuffles, votes, reductions and tensor cores.
#pragma once

#include <algorithm>

#include "operands.h"

namespace collectives {

inline void shuffle(Operands& op) {
    const auto values = op.bits(1), distances = op.bits(2), limits = op.bits(3);
    Lanes<u32> result{};
    Mask in_range = 0;
    for (int lane : SetBits{op.mask}) {
        const int distance = distances[lane] & 31, segment = limits[lane] >> 8 & 31;
        const int first = lane & segment, limit = first | (limits[lane] & 31 & ~segment);
        int source = op.has(kBFLY)   ? lane ^ distance
                     : op.has(kUP)   ? lane - distance
                     : op.has(kDOWN) ? lane + distance
                                     : first | (distance & ~segment);
        const bool valid = op.has(kUP) ? source >= limit : source <= limit;
        if (!valid) source = lane;
        if (!bit(op.mask, source)) throw Fault{"shuffle from a lane that takes no part"};
        result[lane] = values[source];
        in_range |= Mask(valid) << lane;
    }
    op.put(result);
    op.put_predicate(0, in_range);
}

inline void vote(Operands& op, Mask voters) {
    const Mask ballot = op.predicate(0) & voters;
    const bool any = ballot, all = ballot == voters;
    if (op.count()) op.put(broadcast(ballot));
    op.put_predicate(0, (op.has(kANY) ? any : op.has(kALL) ? all : all || !any) ? kAllLanes : 0);
}

inline void reduce(Operands& op, Mask members) {
    const auto values = op.bits(1);
    const u32 bias = op.has(kS32) ? kSignBit : 0;
    u32 result = values[first_lane(members)];
    for (int lane : SetBits{members & (members - 1)}) {
        const u32 x = values[lane];
        result = op.has(kSUM)   ? result + x
                 : op.has(kMIN) ? std::min(result ^ bias, x ^ bias) ^ bias
                 : op.has(kMAX) ? std::max(result ^ bias, x ^ bias) ^ bias
                 : op.has(kOR)  ? result | x
                 : op.has(kXOR) ? result ^ x
                                : result & x;
    }
    op.put(broadcast(result));
}

inline void match(Operands& op) {
    const auto values = op.has(kU64)
                            ? op.bits64(1)
                            : per_lane([&, low = op.bits(1)](int lane) { return u64(low[lane]); });
    const auto alike = per_lane([&](int lane) {
        return op.mask & lanes_where([&](int other) { return values[other] == values[lane]; });
    });
    if (op.has(kANY)) return op.put(alike);
    const bool all = alike[first_lane(op.mask)] == op.mask;
    op.put(broadcast(all ? op.mask : 0));
    op.put_predicate(0, all ? kAllLanes : 0);
}

// The four lanes that hold a row of a fragment.
using Quad = double __attribute__((vector_size(32)));

inline void add_product(Quad& sum, double x, const Quad& y) {
    sum = Quad{std::fma(x, y[0], sum[0]), std::fma(x, y[1], sum[1]), std::fma(x, y[2], sum[2]),
               std::fma(x, y[3], sum[3])};
}

// D = A B + C, with 8 columns. `fragment(operand, element)` gives one element of every lane, in
// the layout of PTX's mma.sync, and `put(element, values)` takes one.
template <class Fragment, class Put>
void matrix_product(int rows, int depth, Fragment fragment, Put put) {
    const int halves = rows / 8;
    Quad sums[4][8];
    for (int e = 0; e < 2 * halves; ++e) memcpy(sums[e], fragment(3, e).data(), sizeof sums[e]);
    for (int quad = 0; quad < depth / 4; ++quad) {
        const Lanes<double> b = fragment(2, quad);
        Quad right[2][4];  // the even and the odd columns of B's rows
        for (int lane = 0; lane < kLanes; ++lane) right[lane / 4 % 2][lane % 4][lane / 8] = b[lane];
        for (int half = 0; half < halves; ++half) {
            const Lanes<double> a = fragment(1, quad * halves + half);
            for (int odd = 0; odd < 2; ++odd) {
                for (int row = 0; row < 8; ++row) {
                    Quad sum = sums[2 * half + odd][row];
#pragma GCC unroll 4
                    for (int k = 0; k < 4; ++k) add_product(sum, a[4 * row + k], right[odd][k]);
                    sums[2 * half + odd][row] = sum;
                }
            }
        }
    }
    for (int e = 0; e < 2 * halves; ++e) put(e, bit_cast<Lanes<double>>(sums[e]));
}

inline void tf32_product(Operands& op) {
    if (!op.has(kTF32)) not_implemented();
    const auto fragment = [&](int k, int element) {
        const auto& bits = op.row(k, element);
        const u32 kept = k == 3 ? ~0u : ~0x1fffu;
        return per_lane([&](int lane) { return double(bit_cast<float>(bits[lane] & kept)); });
    };
    matrix_product(16, op.has(k1688) ? 8 : 4, fragment, [&](int element, const Lanes<double>& sum) {
        op.put(per_lane([&](int lane) { return bit_cast<u32>(float(sum[lane])); }), element);
    });
}

inline void double_product(Operands& op) {
    matrix_product(
        op.has(k8x8x4) ? 8 : 16,
        op.has(k16x8x16)  ? 16
        : op.has(k16x8x8) ? 8
                          : 4,
        [&](int k, int element) { return bit_cast<Lanes<double>>(op.pair(k, 2 * element)); },
        [&](int element, const Lanes<double>& sum) { op.put(sum, 2 * element); });
}

inline void execute(Operands& op) {
    // The mask of an instruction with a uniform result has all lanes, also those that are away.
    const Mask members = op.mask & op.warp.active;
    switch (op.instruction.opcode) {
        case kSHFL:
            return shuffle(op);
        case kVOTE:
            return vote(op, members & op.truth(op.instruction.guard));
        case kREDUX:
            return reduce(op, members & op.truth(op.instruction.guard));
        case kMATCH:
            return match(op);
        default:
            if (members != kAllLanes) throw Fault{"matrix product without the whole warp"};
            return op.instruction.opcode == kHMMA ? tf32_product(op) : double_product(op);
    }
}

}  // namespace collectives
