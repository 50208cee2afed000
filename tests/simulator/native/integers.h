// Integer arithmetic, logic and moves.
#pragma once

#include "block.h"
#include "operands.h"

namespace integers {

inline u32 low_bits(u32 count) { return count >= 32 ? ~0u : (1u << count) - 1; }

inline u32 sign_extended(u32 value, int bits) { return i32(value << (32 - bits)) >> (32 - bits); }

// A term of a sum with carries, in which -x is ~x + 1 and so carries when x is 0.
inline Lanes<u64> addend(const Operand& operand, const Lanes<u32>& values) {
    const u32 one = operand.negated, flip = one || operand.inverted ? ~0u : 0;
    return per_lane([&](int lane) { return u64(values[lane] ^ flip) + one; });
}

inline void add_with_carries(Operands& op, const Lanes<u64>& a, const Lanes<u64>& b,
                             const Lanes<u64>& c) {
    const Mask first = op.predicate(0), second = op.predicate(1);
    const auto sum = per_lane([&](int lane) {
        return a[lane] + b[lane] + c[lane] + (bit(first, lane) + bit(second, lane));
    });
    op.compute([&](int lane) { return u32(sum[lane]); });
    if (!op.writes_predicate()) return;
    const auto carries = per_lane([&](int lane) { return u32(sum[lane] >> 32); });
    op.put_predicate(0, lanes_where([&](int lane) { return carries[lane] > 0; }));
    op.put_predicate(1, lanes_where([&](int lane) { return carries[lane] > 1; }));
}

inline void multiply_add(Operands& op) {
    const auto a = op.integers(1), b = op.integers(2);
    const Mask carry = op.predicate(0);
    if (!op.has(kWIDE) && !op.has(kHI)) {
        const auto c = op.integers(3);
        return op.compute([&](int lane) { return a[lane] * b[lane] + c[lane] + bit(carry, lane); });
    }
    const auto product =
        op.has(kU32) ? per_lane([&](int lane) { return u64(a[lane]) * b[lane]; })
                     : per_lane([&](int lane) { return u64(i64(i32(a[lane])) * i32(b[lane])); });
    auto c = op.bits64(3);
    const u64 one = op[3].negated, flip = one || op[3].inverted ? ~u64(0) : 0;
    for (u64& x : c) x = (x ^ flip) + one;
    const auto sum = per_lane([&](int lane) { return product[lane] + c[lane] + bit(carry, lane); });
    if (op.has(kHI)) {
        op.compute([&](int lane) { return u32(sum[lane] >> 32); });
    } else {
        op.put(sum);
    }
    if (!op.writes_predicate()) return;
    op.put_predicate(0, lanes_where([&](int lane) {
                         return bit(carry, lane) ? sum[lane] <= c[lane] : sum[lane] < c[lane];
                     }));
}

inline void shift_and_add(Operands& op) {
    const auto low = op.bits(1);
    const int shift = op[op.count() - 1].immediate;
    auto shifted = per_lane([&](int lane) { return low[lane] << shift; });
    if (op.has(kHI)) {
        const auto high = op.has(kSX32)
                              ? per_lane([&](int lane) { return u32(i32(low[lane]) >> 31); })
                              : op.bits(3);
        shifted = per_lane(
            [&](int lane) { return u32((low[lane] | u64(high[lane]) << 32) << shift >> 32); });
    }
    add_with_carries(op, addend(op[1], shifted), addend(op[2], op.bits(2)), {});
}

// The function of three bits whose truth table is `table`, on each bit of its arguments.
inline u32 look_up(u32 table, u32 a, u32 b, u32 c) {
    const auto choose = [](u32 by, u32 one, u32 zero) { return (by & one) | (~by & zero); };
    const auto by_c = [&](int row) { return choose(c, -bit(table, row + 1), -bit(table, row)); };
    return choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)));
}

inline void logic(Operands& op) {
    const auto a = op.integers(1), b = op.integers(2), c = op.integers(3);
    const u32 table = op[4].immediate;
    const auto result =
        per_lane([&](int lane) { return look_up(table, a[lane], b[lane], c[lane]); });
    op.put(result);
    if (!op.writes_predicate()) return;
    op.put_predicate(0, lanes_where([&](int lane) { return result[lane]; }) | op.predicate(0));
}

inline void funnel_shift(Operands& op) {
    const auto low = op.bits(1), high = op.bits(3);
    auto shift = op.bits(2);
    const u32 limit = op.has(kU64) || op.has(kS64) ? 64 : 32;
    const u32 wrap = op.has(kW) ? limit - 1 : ~0u;
    for (u32& n : shift) n = std::min(n & wrap, limit);
    auto x = per_lane([&](int lane) { return low[lane] | u64(high[lane]) << 32; });
    // In two halves, as C++ leaves a shift by 64 undefined.
    const auto half = per_lane([&](int lane) { return u64(shift[lane] / 2); });
    const auto rest = per_lane([&](int lane) { return shift[lane] - half[lane]; });
    if (op.has(kL)) {
        x = per_lane([&](int lane) { return x[lane] << half[lane] << rest[lane]; });
    } else if (op.has(kS32) || op.has(kS64)) {
        x = per_lane([&](int lane) { return u64(i64(x[lane]) >> half[lane] >> rest[lane]); });
    } else {
        x = per_lane([&](int lane) { return x[lane] >> half[lane] >> rest[lane]; });
    }
    const int first_bit = op.has(kHI) ? 32 : 0;
    op.compute([&](int lane) { return u32(x[lane] >> first_bit); });
}

inline u32 permute_bytes(u64 bytes, u32 selectors) {
    u32 result = 0;
    for (int k = 0; k < 4; ++k, selectors >>= 4) {
        const u32 byte = bytes >> 8 * (selectors & 7) & 255;
        result |= (selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * k;
    }
    return result;
}

inline u32 reverse_bits(u32 x) {
    u32 result = 0;
    for (int position : SetBits{x}) result |= kSignBit >> position;
    return result;
}

inline bool in_halves(const Operands& op) {
    return op.has(k16x2) || op.has(kU16x2) || op.has(kS16x2);
}

inline Lanes<u32> sum(const Operands& op) {
    const auto a = op.integers(1), b = op.integers(2);
    if (!in_halves(op)) return per_lane([&](int lane) { return a[lane] + b[lane]; });
    if (op[1].negated || op[2].negated) not_implemented();
    return per_lane([&](int lane) {
        return ((a[lane] + b[lane]) & 0xffff) + (a[lane] & ~0xffff) + (b[lane] & ~0xffff);
    });
}

// The lesser where the predicate holds, else the greater.
inline Lanes<u32> extreme(const Operands& op, const Lanes<u32>& a, const Lanes<u32>& b) {
    const auto of_bits = [&](u32 field) {
        const u32 sign = op.has(kU32) || op.has(kU16x2) ? 0 : field & ~(field >> 1);
        const Mask less = lanes_where(
            [&](int lane) { return ((a[lane] & field) ^ sign) < ((b[lane] & field) ^ sign); });
        const auto chosen = select(less ^ op.predicate(0), b, a);
        const u32 clears = op.has(kRELU) ? sign : 0;
        return per_lane([&](int lane) { return chosen[lane] & clears ? 0 : chosen[lane] & field; });
    };
    if (!in_halves(op)) return of_bits(~0u);
    const auto high = of_bits(0xffff0000), low = of_bits(0xffff);
    return per_lane([&](int lane) { return high[lane] | low[lane]; });
}

inline void compare(Operands& op) {
    const auto a = op.bits(1), b = op.bits(2);
    Mask holds = op.has(kU32) ? op.compare(a, b)
                              : op.compare(bit_cast<Lanes<i32>>(a), bit_cast<Lanes<i32>>(b));
    if (op.has(kEX)) {  // where the high halves are equal, the low ones have decided
        const Mask equal = lanes_where([&](int lane) { return a[lane] == b[lane]; });
        holds = (holds & ~equal) | (op.predicate(1) & equal);
    }
    op.put_comparison(holds, ~holds);
}

inline Lanes<u32> special_register(const Warp& warp, const std::string& name) {
    if (name == "SR_TID.X")
        return per_lane([&](int lane) { return u32(warp.index * kLanes + lane); });
    if (name == "SR_CTAID.X") return broadcast(u32(warp.block->index));
    if (name == "SR_LANEID") return per_lane([](int lane) { return u32(lane); });
    if (name == "SR_LTMASK") return per_lane([](int lane) { return low_bits(lane); });
    if (name == "SR_SWINHI") return broadcast(kSharedWindow);
    for (const char* zero : {"SR_CgaCtaId", "SR_TID.Y", "SR_TID.Z", "SR_CTAID.Y", "SR_CTAID.Z"}) {
        if (name == zero) return {};
    }
    not_implemented();
}

inline Mask* predicate_file(Operands& op) {
    return op.warp.predicates + (op.instruction.uniform ? kFirstUniformPredicate : 0);
}

inline void pack_predicates(Operands& op) {
    const int first_bit = op.has(kB1) ? 8 : op.has(kB2) ? 16 : op.has(kB3) ? 24 : 0;
    auto result = op.bits(2);
    for (int k : SetBits{u32(op[3].immediate & 0x7f)}) {
        const Mask predicate = predicate_file(op)[k];
        const int position = first_bit + k;
        result = per_lane([&](int lane) {
            return (result[lane] & ~(1u << position)) | bit(predicate, lane) << position;
        });
    }
    op.put(result);
}

inline void unpack_predicates(Operands& op) {
    const auto packed = op.bits(1);
    for (int k : SetBits{u32(op[2].immediate & 0x7f)}) {
        const int position = op[1].first_bit + k;
        const Mask value = lanes_where([&](int lane) { return bit(packed[lane], position); });
        Mask& predicate = predicate_file(op)[k];
        predicate = (predicate & ~op.mask) | (value & op.mask);
    }
}

inline void load_constant(Operands& op) {
    const int bytes = op.instruction.access_bytes();
    if (bytes > 8) not_implemented();
    const auto values = op.constant(1, bytes);
    if (bytes == 8) return op.put(values);
    const int bits = op.instruction.is_signed_narrow() ? 8 * bytes : 32;
    op.compute([&](int lane) { return sign_extended(values[lane], bits); });
}

inline void execute(Operands& op) {
    switch (op.instruction.opcode) {
        case kMOV:
            return op.put(op.bits(1));
        case kSEL:
            return op.put(select(op.predicate(0), op.bits(1), op.bits(2)));
        case kCS2R:
            if (op[1].name != "SRZ") not_implemented();
            return op.has(k32) ? op.put(Lanes<u32>{}) : op.put(Lanes<u64>{});
        case kS2R:
            return op.put(special_register(op.warp, op[1].name));
        case kR2UR: {
            const auto a = op.bits(1);
            const u32 first = a[first_lane(op.warp.active)];
            op.put_predicate(0, lanes_where([&](int lane) { return a[lane] != first; }));
            return op.put(broadcast(first));
        }
        case kHFMA2:  // only as the compiler's other way to load a constant: -0 * 0 + constant
            if (op[1].index != kZeroRegister || op[3].kind != Operand::kImmediate)
                not_implemented();
            return op.put(broadcast(op.instruction.float_immediate));
        case kLDC:
            return load_constant(op);
        case kP2R:
            return pack_predicates(op);
        case kR2P:
            return unpack_predicates(op);
        case kPLOP3: {
            const Mask a = op.predicate(0), b = op.predicate(1), c = op.predicate(2);
            if (op.count() != 2) not_implemented();
            for (int k : {0, 1}) op.put_predicate(k, look_up(op[k].immediate, a, b, c));
            return;
        }
        case kIADD3:
            return add_with_carries(op, addend(op[1], op.bits(1)), addend(op[2], op.bits(2)),
                                    addend(op[3], op.bits(3)));
        case kVIADD:
            return op.put(sum(op));
        case kVIADDMNMX:
            return op.put(extreme(op, sum(op), op.integers(3)));
        case kVIMNMX:
            return op.put(extreme(op, op.integers(1), op.integers(2)));
        case kVIMNMX3:
            return op.put(extreme(op, extreme(op, op.integers(1), op.integers(2)), op.integers(3)));
        case kIABS: {
            const auto a = op.bits(1);
            return op.compute([&](int lane) { return a[lane] & kSignBit ? -a[lane] : a[lane]; });
        }
        case kIMAD:
            return multiply_add(op);
        case kLEA:
            return shift_and_add(op);
        case kISETP:
            return compare(op);
        case kLOP3:
            return logic(op);
        case kSHF:
            return funnel_shift(op);
        case kSGXT: {
            const auto a = op.bits(1), widths = op.bits(2);
            return op.compute([&](int lane) {
                const u32 width = op.has(kW) ? widths[lane] % 32 : std::min(widths[lane], 32u);
                if (op.has(kU32) || !width) return a[lane] & low_bits(width);
                return sign_extended(a[lane], width);
            });
        }
        case kBMSK: {
            const auto first = op.bits(1), width = op.bits(2);
            const u32 wrap = op.has(kW) ? 31 : ~0u;
            return op.compute([&](int lane) {
                const u32 shift = first[lane] & wrap;
                return shift < 32 ? low_bits(width[lane] & wrap) << shift : 0;
            });
        }
        case kFLO: {
            const auto a = op.integers(1);
            return op.compute([&](int lane) -> u32 {
                const u32 x = !op.has(kU32) && a[lane] & kSignBit ? ~a[lane] : a[lane];
                return !x ? -1 : op.has(kSH) ? __builtin_clz(x) : 31 - __builtin_clz(x);
            });
        }
        case kPOPC: {
            const auto a = op.integers(1);
            return op.compute([&](int lane) -> u32 { return __builtin_popcount(a[lane]); });
        }
        case kBREV: {
            const auto a = op.bits(1);
            return op.compute([&](int lane) { return reverse_bits(a[lane]); });
        }
        case kPRMT: {
            const auto low = op.bits(1), selectors = op.bits(2), high = op.bits(3);
            return op.compute([&](int lane) {
                return permute_bytes(low[lane] | u64(high[lane]) << 32, selectors[lane]);
            });
        }
        default:
            not_implemented();
    }
}

}  // namespace integers
