// Reads the sources and writes the results of the instruction that a warp is running.
#pragma once

#include <cmath>

#include "launch.h"
#include "warp.h"

constexpr u32 kSignBit = 1u << 31, kCanonicalNan = 0x7fffffff;

inline u32 flush_subnormal(u32 bits) { return bits & 0x7f800000 ? bits : bits & kSignBit; }

[[noreturn]] inline void not_implemented() { throw Fault{"the simulator lacks this instruction"}; }

struct Operands {
    const Launch& launch;
    const Instruction& instruction;
    Warp& warp;
    Mask mask;  // the lanes that run it

    bool has(Modifier modifier) const { return instruction.has(modifier); }
    const Operand& operator[](int k) const { return instruction.values[k]; }
    int count() const { return instruction.values.size(); }

    Mask truth(const Operand& predicate) const {
        const Mask value =
            predicate.index == kTruePredicate ? kAllLanes : warp.predicates[predicate.index];
        return predicate.inverted ? ~value : value;
    }
    Mask predicate(size_t k, Mask if_absent = 0) const {
        const auto& read = instruction.predicates_read;
        return k < read.size() ? truth(read[k]) : if_absent;
    }

    // The register that follows the operand's own by `offset`.
    const Lanes<u32>& row(int k, int offset = 0) const {
        return warp.registers[(*this)[k].index + offset];
    }

    Lanes<u64> pair(int k, int offset = 0) const {
        const auto &low = row(k, offset), &high = row(k, offset + 1);
        return per_lane([&](int lane) { return low[lane] | u64(high[lane]) << 32; });
    }

    Lanes<u64> address(int k) const {
        const Operand& operand = (*this)[k];
        const u32 uniform = warp.registers[operand.uniform_index][0];
        if (operand.wide) {
            const auto base = pair(k);
            return per_lane([&](int lane) { return base[lane] + uniform + operand.immediate; });
        }
        const auto& base = row(k);
        return per_lane(
            [&](int lane) { return u64(u32(base[lane] + uniform + operand.immediate)); });
    }

    Lanes<u64> constant(int k, int bytes) const {
        const Operand& operand = (*this)[k];
        if (operand.bank >= kConstantBanks) not_implemented();
        const Range& bank = launch.banks[operand.bank];
        const auto load = [&](u64 offset) {
            if (!bank.holds(bank.begin + offset, bytes)) throw Fault{"constant out of bounds"};
            if (offset & (bytes - 1)) throw Fault{"misaligned constant"};
            u64 value = 0;
            memcpy(&value, reinterpret_cast<const void*>(bank.begin + offset), bytes);
            return value;
        };
        const auto offsets = address(k);
        // An offset on its own is printed as a signed number of 16 bits.
        const u64 kept = operand.uniform_index == kZeroRegister ? 0xffff : ~u64(0);
        if (operand.index == kZeroRegister) return broadcast(load(offsets[0] & kept));
        Lanes<u64> values{};
        for (int lane : SetBits{mask}) values[lane] = load(offsets[lane]);
        return values;
    }

    Lanes<u32> bits(int k) const {
        const Operand& operand = (*this)[k];
        if (operand.kind == Operand::kRegister) return row(k);
        if (operand.kind == Operand::kImmediate) return broadcast(u32(operand.immediate));
        if (operand.kind != Operand::kConstant) not_implemented();
        const auto values = constant(k, 4);
        return per_lane([&](int lane) { return u32(values[lane]); });
    }

    Lanes<u64> bits64(int k) const {
        const Operand& operand = (*this)[k];
        if (operand.kind == Operand::kRegister) return pair(k);
        return operand.kind == Operand::kConstant ? constant(k, 8)
                                                  : broadcast(u64(operand.immediate));
    }

    Lanes<u32> integers(int k) const {
        const auto values = bits(k);
        const u32 one = (*this)[k].negated, flip = one || (*this)[k].inverted ? ~0u : 0;
        return per_lane([&](int lane) { return (values[lane] ^ flip) + one; });
    }

    Lanes<float> floats(int k) const {
        const Operand& operand = (*this)[k];
        auto values =
            operand.kind == Operand::kImmediate ? broadcast(instruction.float_immediate) : bits(k);
        const u32 keep = operand.absolute ? ~kSignBit : ~0u, flip = operand.negated ? kSignBit : 0;
        if (has(kFTZ)) values = per_lane([&](int lane) { return flush_subnormal(values[lane]); });
        return per_lane([&](int lane) { return bit_cast<float>((values[lane] & keep) ^ flip); });
    }

    Lanes<double> doubles(int k) const {
        const Operand& operand = (*this)[k];
        const auto values = operand.kind == Operand::kImmediate
                                ? broadcast(u64(instruction.float_immediate) << 32)
                                : bits64(k);
        const u64 keep = ~(u64(operand.absolute) << 63), flip = u64(operand.negated) << 63;
        return per_lane([&](int lane) { return bit_cast<double>((values[lane] & keep) ^ flip); });
    }

    void put(const Lanes<u32>& values, int offset = 0) {
        if ((*this)[0].index == kZeroRegister) return;
        Lanes<u32>& destination = warp.registers[(*this)[0].index + offset];
        destination = mask == kAllLanes ? values : select(mask, values, destination);
    }

    void put(const Lanes<u64>& values, int offset = 0) {
        put(per_lane([&](int lane) { return u32(values[lane]); }), offset);
        put(per_lane([&](int lane) { return u32(values[lane] >> 32); }), offset + 1);
    }

    void put(Lanes<float> values) {
        if (has(kSAT)) {
            for (float& x : values) x = x > 1 ? 1 : x > 0 ? x : 0;
        }
        auto result = per_lane([&](int lane) {
            const u32 x = bit_cast<u32>(values[lane]);
            return (x & ~kSignBit) > 0x7f800000 ? kCanonicalNan : x;
        });
        if (has(kFTZ)) result = per_lane([&](int lane) { return flush_subnormal(result[lane]); });
        put(result);
    }

    void put(const Lanes<double>& values, int offset = 0) {
        put(bit_cast<Lanes<u64>>(values), offset);
    }

    // Writes `function(lane)`, whose type says how.
    template <class Function>
    void compute(Function function) {
        put(per_lane(function));
    }

    bool writes_predicate() const { return !instruction.predicates_written.empty(); }

    void put_predicate(size_t k, Mask value) {
        if (k >= instruction.predicates_written.size()) return;
        Mask& destination = warp.predicates[instruction.predicates_written[k].index];
        destination = (destination & ~mask) | (value & mask);
    }

    // A comparison's result, joined with its predicate operand.
    Mask combined(Mask value) const {
        const Mask other = predicate(0);
        return has(kOR) ? value | other : has(kXOR) ? value ^ other : value & other;
    }

    void put_comparison(Mask first, Mask second) {
        first = combined(first), second = combined(second);
        put_predicate(0, first), put_predicate(1, second);
    }

    template <class T>
    Mask compare(const Lanes<T>& a, const Lanes<T>& b) const {
        const Mask less = lanes_where([&](int lane) { return a[lane] < b[lane]; });
        const Mask equal = lanes_where([&](int lane) { return a[lane] == b[lane]; });
        const Mask greater = lanes_where([&](int lane) { return a[lane] > b[lane]; });
        const auto if_wanted = [&](Outcome outcome, Mask lanes) {
            return instruction.comparison & outcome ? lanes : 0;
        };
        return if_wanted(kLess, less) | if_wanted(kEqual, equal) | if_wanted(kGreater, greater) |
               if_wanted(kUnordered, ~(less | equal | greater));
    }
};
