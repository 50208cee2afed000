// Vector functions. Each states its largest error, which tests/backends/test_cpu_math.py checks.
// All hold for every argument, treat NaN and infinity as the C library does, and may flush a
// denormal result.
#pragma once

#include <limits>

#include "cpu/vector.h"

namespace fastsde::cpu {
namespace {
namespace math {

template <class V>
constexpr int kMantissaBits = kIsSingle<V> ? 23 : 52;
template <class V>
constexpr int kExponentBias = kIsSingle<V> ? 127 : 1023;
template <class V>
constexpr Lane<V> kInfinity = std::numeric_limits<Lane<V>>::infinity();
// Adding this rounds to an integer, and leaves that integer in the low bits.
template <class V>
constexpr Lane<V> kRounder = kIsSingle<V> ? 0x1.8p23 : 0x1.8p52;
// log 2 in two parts, the first short enough that its multiples are exact.
template <class V>
constexpr Lane<V> kLog2High = kIsSingle<V> ? 0x1.63p-1 : 0x1.62e42feep-1;
template <class V>
constexpr Lane<V> kLog2Low = kIsSingle<V> ? -2.12194440054690583e-4 : 1.90821492927058770e-10;
// exp overflows a little before this.
template <class V>
constexpr double kExpLimit = kIsSingle<V> ? 89 : 710;

template <class V>
FASTSDE_INLINE V number(double value) {
    return splat<V>(static_cast<Lane<V>>(value));
}

template <class V>
FASTSDE_INLINE Bits<V> bits(V x) {
    return reinterpret_cast<Bits<V>>(x);
}

template <class V>
FASTSDE_INLINE V fma(V a, V b, V c) {
    return multiply_add(a, b, c);
}

template <class V>
FASTSDE_INLINE V sqrt(V x) {
    return square_root(x);
}

template <class V>
FASTSDE_INLINE V abs(V x) {
    return reinterpret_cast<V>(bits(x) & ~bits(number<V>(-0.0)));
}

template <class V>
FASTSDE_INLINE V with_sign_of(V magnitude, V x) {
    return reinterpret_cast<V>(bits(magnitude) | (bits(x) & bits(number<V>(-0.0))));
}

template <class V>
FASTSDE_INLINE V at_most(V x, double limit) {
    return x > number<V>(limit) ? number<V>(limit) : x;
}

template <class V>
FASTSDE_INLINE V at_least(V x, double limit) {
    return x < number<V>(limit) ? number<V>(limit) : x;
}

constexpr double inverse_factorial(int n) { return n == 0 ? 1 : inverse_factorial(n - 1) / n; }
constexpr double alternate(int k) { return k % 2 ? -1 : 1; }
constexpr double exp_term(int k) { return inverse_factorial(k + 2); }
constexpr double atanh_term(int k) { return 2.0 / (2 * k + 3); }
constexpr double sin_term(int k) { return -alternate(k) * inverse_factorial(2 * k + 3); }
constexpr double cos_term(int k) { return alternate(k) * inverse_factorial(2 * k); }
constexpr double erf_term(int k) {
    return 1.12837916709551257 * alternate(k) * inverse_factorial(k) / (2 * k + 1);
}

// Abramowitz and Stegun, 7.1.26.
constexpr double erfc_term(int k) {
    constexpr double terms[] = {0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429};
    return terms[k];
}

// The sum of Term(k) x^k over First <= k < Terms, divided by x^First.
template <double (*Term)(int), int Terms, int First = 0, class V>
FASTSDE_INLINE V series(V x) {
    constexpr double term = Term(First);
    if constexpr (First + 1 == Terms) {
        return number<V>(term);
    } else {
        return fma(series<Term, Terms, First + 1>(x), x, number<V>(term));
    }
}

// 2^n, for the integer n in the low bits of `rounded`.
template <class V>
FASTSDE_INLINE V power_of_two(V rounded, int shift = 0) {
    const auto bias = static_cast<Lane<Bits<V>>>(kExponentBias<V> + shift);
    return reinterpret_cast<V>((bits(rounded) + bias) << kMantissaBits<V>);
}

// Splits e^x into 2^n (1 + result). `rounded` becomes n + kRounder.
template <class V>
FASTSDE_INLINE V reduced_expm1(V x, V& rounded) {
    rounded = fma(x, number<V>(1.44269504088896341), splat<V>(kRounder<V>));
    const V n = rounded - kRounder<V>;
    const V r = fma(n, splat<V>(-kLog2Low<V>), fma(n, splat<V>(-kLog2High<V>), x));
    return fma(r * r, series<exp_term, (kIsSingle<V> ? 6 : 12)>(r), r);
}

// 2 ULP.
template <class V>
FASTSDE_INLINE V exp(V x) {
    V rounded;
    const V mantissa =
        reduced_expm1(at_least(at_most(x, kExpLimit<V>), -1.2 * kExpLimit<V>), rounded) + 1;
    // In two factors, since 2^n itself may lie just outside the range.
    const V half = fma(rounded - kRounder<V>, number<V>(0.5), splat<V>(kRounder<V>));
    return mantissa * power_of_two(half) * power_of_two(rounded - half + kRounder<V>);
}

// 3 ULP.
template <class V>
FASTSDE_INLINE V expm1(V x) {
    V rounded;
    const V reduced = reduced_expm1(at_least(at_most(x, kExpLimit<V>), -40), rounded);
    const V half_power = power_of_two(rounded, -1);
    return rounded == kRounder<V> ? reduced
                                  : fma(half_power, reduced, half_power - number<V>(0.5)) * 2;
}

// 4 ULP.
template <class V>
FASTSDE_INLINE V tanh(V x) {
    V rounded;
    const V reduced = reduced_expm1(at_most(abs(x + x), 40), rounded);
    const V power = power_of_two(rounded);
    const V grown = fma(power, reduced, power - 1);
    return with_sign_of(grown / (grown + 2), x);
}

// log(x / 2^shift), for a normal, positive, finite x.
template <class V>
FASTSDE_INLINE V log_of_normal(V x, V shift) {
    const Bits<V> root_half = bits(number<V>(0.707106781186547524));
    const Bits<V> moved = bits(x) + (bits(number<V>(1)) - root_half);
    const Bits<V> exponent = moved >> kMantissaBits<V>;
    const V n = reinterpret_cast<V>(exponent | bits(splat<V>(kRounder<V>))) -
                (kRounder<V> + kExponentBias<V>)-shift;
    // x = 2^n (1 + f), and log(1 + f) = 2 atanh(s).
    const V f = reinterpret_cast<V>(moved - (exponent << kMantissaBits<V>)+root_half) - 1;
    const V s = f / (f + 2), square = s * s;
    const V tail = fma(s, fma(square, series<atanh_term, (kIsSingle<V> ? 4 : 10)>(square), -f),
                       n * kLog2Low<V>);
    return fma(n, splat<V>(kLog2High<V>), f + tail);
}

// 2 ULP.
template <class V>
FASTSDE_INLINE V log(V x) {
    constexpr Lane<V> smallest = std::numeric_limits<Lane<V>>::min();
    constexpr Lane<V> nan = std::numeric_limits<Lane<V>>::quiet_NaN();
    const auto denormal = x < smallest;
    const V finite =
        log_of_normal(denormal ? x * number<V>(0x1p60) : x, denormal ? number<V>(60) : V{});
    const V positive = x < kInfinity<V> ? finite : x;
    return x > 0 ? positive : (x == 0 ? splat<V>(-kInfinity<V>) : splat<V>(nan));
}

// 3 ULP.
template <class V>
FASTSDE_INLINE V log1p(V x) {
    const V sum = x + 1, lost = (x - (sum - 1)) / sum;
    return log(sum) + (abs(lost) < 1 ? lost : V{});
}

// log(1 + e^x). 5 ULP.
template <class V>
FASTSDE_INLINE V log1p_exp(V x) {
    V rounded;
    // Beyond the limit the power of two is zero, as the result would nearly be.
    const V limit = -kExponentBias<V> * number<V>(0.693147180559945309), below = -abs(x);
    const V reduced = reduced_expm1(limit > below ? limit : below, rounded);
    const V power = power_of_two(rounded), small = fma(power, reduced, power);
    // log(1 + small) = 2 atanh(s), and 2 s = small - s small.
    const V s = small / (small + 2), square = s * s;
    const V tail = fma(square, series<atanh_term, (kIsSingle<V> ? 6 : 15)>(square), -small);
    return relu(x) + fma(s, tail, small);
}

// The sine and cosine of r + n pi / 2, for |r| <= pi / 4 and n in the low bits of `rounded`.
template <class V>
FASTSDE_INLINE void sin_and_cos(V r, V rounded, V& sine, V& cosine) {
    const V square = r * r;
    const V s = fma(r * square, series<sin_term, (kIsSingle<V> ? 4 : 8)>(square), r);
    const V c = series<cos_term, (kIsSingle<V> ? 6 : 9)>(square);
    const Bits<V> n = bits(rounded);
    constexpr int to_sign = 8 * sizeof(Lane<V>) - 2;
    const auto even = (n & 1) == 0;
    sine = reinterpret_cast<V>(bits(even ? s : c) ^ ((n & 2) << to_sign));
    cosine = reinterpret_cast<V>(bits(even ? c : s) ^ (((n + 1) & 2) << to_sign));
}

// Within 2 ULP of 1, as an absolute error.
template <bool Cosine, class V>
FASTSDE_INLINE V sin_or_cos(V x) {
    const V rounded = fma(x, number<V>(0.636619772367581343), splat<V>(kRounder<V>));
    const V n = rounded - kRounder<V>;
    // pi / 2 in three parts, the first two with exact multiples up to the limit below.
    V r = fma(n, number<V>(kIsSingle<V> ? -0x1.92p0 : -0x1.921fb544p0), x);
    r = fma(n, number<V>(kIsSingle<V> ? -0x1.fb4p-12 : -0x1.0b4611a6p-34), r);
    r = fma(n, number<V>(kIsSingle<V> ? -7.54978995489188e-8 : -2.02226624879595063e-21), r);
    V sine, cosine;
    sin_and_cos(r, rounded, sine, cosine);
    const V near = Cosine ? cosine : sine;
    const auto far = abs(x) > number<V>(kIsSingle<V> ? 0x1p13 : 0x1p19);
    if (!any(far)) return near;
    const V exact = lane_by_lane<V>([&](int i) {
        return static_cast<Lane<V>>(Cosine ? __builtin_cos(x[i]) : __builtin_sin(x[i]));
    });
    return far ? exact : near;
}

template <class V>
FASTSDE_INLINE V sin(V x) {
    return sin_or_cos<false>(x);
}

template <class V>
FASTSDE_INLINE V cos(V x) {
    return sin_or_cos<true>(x);
}

// 4 ULP. The C library's in float64.
template <class V>
FASTSDE_INLINE V erf(V x) {
    if constexpr (kIsSingle<V>) {
        const V square = x * x, t = 1 / fma(abs(x), number<V>(0.3275911), number<V>(1));
        const V far = 1 - t * series<erfc_term, 5>(t) * exp(-square);
        return square < 1 ? x * series<erf_term, 11>(square) : with_sign_of(far, x);
    } else {
        return lane_by_lane<V>([&](int lane) { return __builtin_erf(x[lane]); });
    }
}

// The C library's, lane by lane. Small whole powers and square roots never get here.
template <class V>
FASTSDE_INLINE V pow(V base, V exponent) {
    if constexpr (kIsSingle<V>) {
        return lane_by_lane<V>(
            [&](int lane) { return __builtin_powf(base[lane], exponent[lane]); });
    } else {
        return lane_by_lane<V>([&](int lane) { return __builtin_pow(base[lane], exponent[lane]); });
    }
}

template <class V>
FASTSDE_INLINE V floor(V x) {
    // From here on every number is whole, and below it adding this rounds.
    const V whole = number<V>(kIsSingle<V> ? 0x1p23 : 0x1p52);
    const V nearest = with_sign_of(abs(x) + whole - whole, x);
    return abs(x) < whole ? (nearest > x ? nearest - 1 : nearest) : x;
}

// Exact.
template <class V>
FASTSDE_INLINE V fmod(V a, V b) {
    if constexpr (kHasFusedMultiplyAdd) {
        const V x = abs(a), y = abs(b), times = floor(x / y);
        // The quotient may have been rounded up to a whole number.
        const V rest = fma(-times, y, x), fixed = rest < 0 ? fma(1 - times, y, x) : rest;
        if (!any(!((times < number<V>(0x1p22)) & (y < kInfinity<V>))))
            return with_sign_of(fixed, a);
    }
    return lane_by_lane<V>([&](int i) { return static_cast<Lane<V>>(__builtin_fmod(a[i], b[i])); });
}

// As in fastsde/program/operations.py.
template <class V>
FASTSDE_INLINE V poisson_count(V rate, V chance) {
    V tail = -expm1(-rate), count{};
    auto goes_on = chance < tail;
    if (!any(goes_on)) return count;
    V mass = exp(-rate);
    for (Lane<V> k = 1; k <= 160 && any(goes_on); ++k) {
        count = goes_on ? count + 1 : count;
        mass *= rate / k;
        tail -= mass;
        goes_on &= (chance < tail) & ((rate > k) | (mass > number<V>(1e-9)));
    }
    return count;
}

}  // namespace math
}  // namespace
}  // namespace fastsde::cpu
