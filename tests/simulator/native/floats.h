// Floating-point arithmetic and conversions.
#pragma once

#include <algorithm>
#include <cfenv>

#include "operands.h"

namespace floats {

// Makes the host round as an instruction asks.
class Rounding {
  public:
    explicit Rounding(const Operands& op)
        : mode_(op.has(kRM)   ? FE_DOWNWARD
                : op.has(kRP) ? FE_UPWARD
                : op.has(kRZ) ? FE_TOWARDZERO
                              : FE_TONEAREST) {
        if (mode_ != FE_TONEAREST) fesetround(mode_);
    }
    ~Rounding() {
        if (mode_ != FE_TONEAREST) fesetround(FE_TONEAREST);
    }

  private:
    int mode_;
};

inline Lanes<double> widened(const Lanes<float>& x) {
    return per_lane([&](int lane) { return double(x[lane]); });
}

inline Lanes<float> narrowed(const Lanes<double>& x) {
    return per_lane([&](int lane) { return float(x[lane]); });
}

// Whether a minimum or maximum is its first argument. It avoids NaN, and -0 is less than +0.
template <class T>
bool is_extreme(T a, T b, bool minimum) {
    if (std::isnan(a) || std::isnan(b)) return !std::isnan(a);
    return (a == b ? std::signbit(a) : a < b) == minimum;
}

inline void multiply(Operands& op) {
    const auto a = op.floats(1), b = op.floats(2);
    const double up = op.has(kM2) ? 2 : op.has(kM4) ? 4 : op.has(kM8) ? 8 : 1;
    const double down = op.has(kD2) ? 0.5 : op.has(kD4) ? 0.25 : op.has(kD8) ? 0.125 : 1;
    if (up == down) return op.compute([&](int lane) { return a[lane] * b[lane]; });
    op.compute([&](int lane) { return float(up * down * a[lane] * b[lane]); });
}

inline void compare_doubles(Operands& op) {
    const auto a = op.doubles(1), b = op.doubles(2);
    if (!op.has(kMIN) && !op.has(kMAX)) {
        const Mask holds = op.compare(a, b);
        return op.put_comparison(holds, ~holds);
    }
    op.put_comparison(
        lanes_where([&](int lane) { return is_extreme(a[lane], b[lane], op.has(kMIN)); }),
        lanes_where([&](int lane) { return std::isnan(a[lane]) && std::isnan(b[lane]); }));
}

// A card approximates these functions to an ULP or two. Here they are rounded correctly.
inline void special_function(Operands& op) {
    const auto bits = bit_cast<Lanes<u32>>(op.floats(1));
    if (op.has(kRCP64H) || op.has(kRSQ64H)) {  // on the high halves of doubles
        const auto flush = [](u32 high) { return high & 0x7ff00000 ? high : high & kSignBit; };
        return op.compute([&](int lane) {
            const double x = bit_cast<double>(u64(flush(bits[lane])) << 32);
            return flush(bit_cast<u64>(1 / (op.has(kRSQ64H) ? std::sqrt(x) : x)) >> 32);
        });
    }
    const auto apply = [&](auto function) {
        op.compute([&](int lane) {
            const float y = function(double(bit_cast<float>(flush_subnormal(bits[lane]))));
            return bit_cast<float>(flush_subnormal(bit_cast<u32>(y)));
        });
    };
    if (op.has(kRCP)) return apply([](double x) { return 1 / x; });
    if (op.has(kRSQ)) return apply([](double x) { return 1 / std::sqrt(x); });
    if (op.has(kSQRT)) return apply([](double x) { return std::sqrt(x); });
    if (op.has(kEX2)) return apply([](double x) { return std::exp2(x); });
    if (op.has(kLG2)) return apply([](double x) { return std::log2(x); });
    if (op.has(kSIN)) return apply([](double turns) { return std::sin(2 * M_PI * turns); });
    if (op.has(kCOS)) return apply([](double turns) { return std::cos(2 * M_PI * turns); });
    if (op.has(kTANH)) return apply([](double x) { return std::tanh(x); });
    not_implemented();
}

inline Lanes<double> whole_numbers(const Operands& op) {
    auto values = op.has(kF64) ? op.doubles(1) : widened(op.floats(1));
    for (double& x : values) {
        x = op.has(kTRUNC)   ? std::trunc(x)
            : op.has(kFLOOR) ? std::floor(x)
            : op.has(kCEIL)  ? std::ceil(x)
                             : std::nearbyint(x);
    }
    return values;
}

struct IntegerType {
    int bits;
    bool is_signed;
    explicit IntegerType(const Operands& op)
        : bits(op.has(kU64) || op.has(kS64)   ? 64
               : op.has(kU16) || op.has(kS16) ? 16
               : op.has(kU8) || op.has(kS8)   ? 8
                                              : 32),
          is_signed(!op.has(kU64) && !op.has(kU32) && !op.has(kU16) && !op.has(kU8)) {}
};

// Saturates. NaN gives 0, or only the top bit where either side has 64 bits.
inline void to_integer(Operands& op) {
    const IntegerType type(op);
    const u64 top_bit = u64(1) << (type.bits - 1);
    const u64 greatest = type.is_signed ? top_bit - 1 : 2 * top_bit - 1;
    const double above = (type.is_signed ? 1. : 2.) * top_bit, least = type.is_signed ? -above : 0;
    const auto values = whole_numbers(op);
    const auto result = per_lane([&](int lane) -> u64 {
        const double x = std::max(values[lane], least);
        if (std::isnan(x)) return type.bits == 64 || op.has(kF64) ? top_bit : 0;
        return x >= above ? greatest : x < 0 ? u64(i64(x)) : u64(x);
    });
    if (type.bits == 64) return op.put(result);
    op.compute([&](int lane) { return u32(result[lane]); });
}

template <class Float>
void from_integer(Operands& op) {
    const IntegerType type(op);
    if (type.bits == 64) {
        const auto x = op.bits64(1);
        return op.compute(
            [&](int lane) { return type.is_signed ? Float(i64(x[lane])) : Float(x[lane]); });
    }
    const auto x = op.bits(1);
    const int first_bit = op[1].first_bit, unused = 32 - type.bits;
    const auto top = per_lane([&](int lane) { return x[lane] >> first_bit << unused; });
    if (type.is_signed)
        return op.compute([&](int lane) { return Float(i32(top[lane]) >> unused); });
    op.compute([&](int lane) { return Float(i64(top[lane] >> unused)); });
}

inline void execute(Operands& op) {
    const Rounding rounding(op);
    switch (op.instruction.opcode) {
        case kFADD: {
            const auto a = op.floats(1), b = op.floats(2);
            return op.compute([&](int lane) { return a[lane] + b[lane]; });
        }
        case kFMUL:
            return multiply(op);
        case kFFMA: {
            const auto a = op.floats(1), b = op.floats(2), c = op.floats(3);
            return op.compute([&](int lane) { return std::fma(a[lane], b[lane], c[lane]); });
        }
        case kFMNMX: {
            const auto a = op.floats(1), b = op.floats(2);
            const Mask minimum = op.predicate(0);
            return op.compute([&](int lane) {
                if (op.has(kNAN) && std::isunordered(a[lane], b[lane])) return NAN;
                return is_extreme(a[lane], b[lane], bit(minimum, lane)) ? a[lane] : b[lane];
            });
        }
        case kFSEL:  // also moves halves of doubles, so it leaves NaNs as they are
            return op.put(select(op.predicate(0), bit_cast<Lanes<u32>>(op.floats(1)),
                                 bit_cast<Lanes<u32>>(op.floats(2))));
        case kFSET:
        case kFSETP: {
            const Mask holds = op.compare(op.floats(1), op.floats(2));
            if (op.instruction.opcode == kFSETP) return op.put_comparison(holds, ~holds);
            return op.put(select(op.combined(holds), broadcast(bit_cast<u32>(1.f)), {}));
        }
        case kFCHK: {
            // The card's test is not public. This one sends a division down its slow path, which
            // is always right, unless both operands are far from the ends of the range.
            const auto a = op.floats(1), b = op.floats(2);
            const auto safe = [](float x) {
                return std::abs(x) > 0x1p-60f && std::abs(x) < 0x1p60f;
            };
            return op.put_predicate(
                0, ~lanes_where([&](int lane) { return safe(a[lane]) && safe(b[lane]); }));
        }
        case kMUFU:
            return special_function(op);
        case kDADD: {
            const auto a = op.doubles(1), b = op.doubles(2);
            return op.compute([&](int lane) { return a[lane] + b[lane]; });
        }
        case kDMUL: {
            const auto a = op.doubles(1), b = op.doubles(2);
            return op.compute([&](int lane) { return a[lane] * b[lane]; });
        }
        case kDFMA: {
            const auto a = op.doubles(1), b = op.doubles(2), c = op.doubles(3);
            return op.compute([&](int lane) { return std::fma(a[lane], b[lane], c[lane]); });
        }
        case kDSETP:
            return compare_doubles(op);
        case kF2F:
            return op.has(kWIDE) ? op.put(widened(op.floats(1))) : op.put(narrowed(op.doubles(1)));
        case kF2FP: {  // to the nearest TF32, ties to even
            if (!op.has(kTF32)) not_implemented();
            const auto a = op.floats(1);
            return op.compute([&](int lane) {
                const u32 x = bit_cast<u32>(a[lane]);
                return (std::isnan(a[lane]) ? kCanonicalNan : x + 0xfff + bit(x, 13)) & ~0x1fffu;
            });
        }
        case kFRND:
            return op.has(kF64) ? op.put(whole_numbers(op)) : op.put(narrowed(whole_numbers(op)));
        case kF2I:
            return to_integer(op);
        case kI2F:
        case kI2FP:
            return op.has(kF64) ? from_integer<double>(op) : from_integer<float>(op);
        default:
            not_implemented();
    }
}

}  // namespace floats
