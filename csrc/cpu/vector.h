// Vectors of FASTSDE_VECTOR_BYTES. This is the only file that names an instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "shared/portability.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A width that the target lacks still compiles, as several narrower vectors and plain loops.
#if FASTSDE_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define FASTSDE_INTRINSIC(name) _mm512_##name
#elif FASTSDE_VECTOR_BYTES == 32 && defined(__AVX2__)
#define FASTSDE_INTRINSIC(name) _mm256_##name
#elif FASTSDE_VECTOR_BYTES == 16 && defined(__SSE2__)
#define FASTSDE_INTRINSIC(name) _mm_##name
#endif

#define FASTSDE_INLINE_LAMBDA __attribute__((always_inline))
// Each inner loop gets the registers to itself, and its own line in a profile.
#define FASTSDE_OUTLINE __attribute__((noinline))

namespace fastsde::cpu {
namespace {

constexpr int kVectorBytes = FASTSDE_VECTOR_BYTES;
#if FASTSDE_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif
#if defined(__FMA__) || defined(__aarch64__)
constexpr int kSumRegisters = kVectorRegisters * 3 / 4;
#else
// A product needs a register of its own before it is added.
constexpr int kSumRegisters = 10;
#endif

#if (defined(FASTSDE_INTRINSIC) && defined(__FMA__)) || \
    (defined(__aarch64__) && FASTSDE_VECTOR_BYTES == 16)
constexpr bool kHasFusedMultiplyAdd = true;
#else
constexpr bool kHasFusedMultiplyAdd = false;
#endif

template <class T, int Bytes>
struct VectorOf {
    typedef T Type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::Type;

template <class V>
using Lane = std::remove_cv_t<std::remove_reference_t<decltype(std::declval<V>()[0])>>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class V>
constexpr bool kIsSingle = sizeof(Lane<V>) == 4;
template <class V>
using Bits = Vector<std::conditional_t<kIsSingle<V>, uint32_t, uint64_t>>;

template <class V>
FASTSDE_INLINE V splat(Lane<V> value) {
    return value - V{};
}

// The same pointer, of which the optimiser knows nothing.
template <class P>
FASTSDE_INLINE P* opaque(P* pointer) {
    asm("" : "+r"(pointer));
    return pointer;
}

// The same vector, computed here and now. Where every register is taken, a load that the compiler
// moved past this would spill one.
template <class V>
FASTSDE_INLINE V in_register(V x) {
#ifdef FASTSDE_INTRINSIC
    asm volatile("" : "+v"(x));
#endif
    return x;
}

template <class V, class Function>
FASTSDE_INLINE V lane_by_lane(Function function) {
    V result{};
    for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) result[lane] = function(lane);
    return result;
}

template <class Mask>
FASTSDE_INLINE bool any(Mask mask) {
    const auto words = reinterpret_cast<Vector<uint64_t>>(mask);
    uint64_t all = 0;
    for (int word = 0; word < kLanes<uint64_t>; ++word) all |= words[word];
    return all != 0;
}

// Lanes below `count` are set.
template <class V>
FASTSDE_INLINE auto first_lanes(int count) {
    using T = Lane<V>;
    return lane_by_lane<V>([](int lane) { return static_cast<T>(lane); }) < static_cast<T>(count);
}

// Rounded once where the processor can, else twice.
template <class V>
FASTSDE_INLINE V multiply_add(V a, V b, V c) {
#if defined(FASTSDE_INTRINSIC) && defined(__FMA__)
    if constexpr (kIsSingle<V>) {
        return FASTSDE_INTRINSIC(fmadd_ps)(a, b, c);
    } else {
        return FASTSDE_INTRINSIC(fmadd_pd)(a, b, c);
    }
#elif defined(__aarch64__) && FASTSDE_VECTOR_BYTES == 16
    if constexpr (kIsSingle<V>) {
        return vfmaq_f32(c, a, b);
    } else {
        return vfmaq_f64(c, a, b);
    }
#else
    return a * b + c;
#endif
}

// NaN stays NaN.
template <class V>
FASTSDE_INLINE V relu(V x) {
    // Hidden from the compiler, which then finds the one instruction for this.
    V zero{};
#ifdef FASTSDE_INTRINSIC
    asm("" : "+v"(zero));
#endif
    return zero > x ? zero : x;
}

template <class V>
FASTSDE_INLINE V square_root(V x) {
#if defined(FASTSDE_INTRINSIC) && FASTSDE_VECTOR_BYTES < 64
    if constexpr (kIsSingle<V>) {
        return FASTSDE_INTRINSIC(sqrt_ps)(x);
    } else {
        return FASTSDE_INTRINSIC(sqrt_pd)(x);
    }
#elif defined(FASTSDE_INTRINSIC)
    // Masked, here and below: GCC 12 finds an uninitialised value in its own unmasked forms.
    if constexpr (kIsSingle<V>) {
        return _mm512_maskz_sqrt_ps(0xFFFF, x);
    } else {
        return _mm512_maskz_sqrt_pd(0xFF, x);
    }
#elif defined(__aarch64__) && FASTSDE_VECTOR_BYTES == 16
    if constexpr (kIsSingle<V>) {
        return vsqrtq_f32(x);
    } else {
        return vsqrtq_f64(x);
    }
#else
    return lane_by_lane<V>([&](int lane) { return static_cast<Lane<V>>(__builtin_sqrt(x[lane])); });
#endif
}

// The low 32 bits of each word times `factor`, in full.
FASTSDE_INLINE Vector<uint64_t> multiply_low_words(Vector<uint64_t> words, uint32_t factor) {
#ifdef FASTSDE_INTRINSIC
    using Native = Vector<long long>;
    const Native a = reinterpret_cast<Native>(words), b = splat<Native>(factor);
#if FASTSDE_VECTOR_BYTES == 64
    return reinterpret_cast<Vector<uint64_t>>(_mm512_maskz_mul_epu32(0xFF, a, b));
#else
    return reinterpret_cast<Vector<uint64_t>>(FASTSDE_INTRINSIC(mul_epu32)(a, b));
#endif
#elif defined(__aarch64__) && FASTSDE_VECTOR_BYTES == 16
    const uint32x2_t low = vmovn_u64(reinterpret_cast<uint64x2_t>(words));
    return reinterpret_cast<Vector<uint64_t>>(vmull_n_u32(low, factor));
#else
    return (words & 0xFFFFFFFFu) * uint64_t{factor};
#endif
}

// Reads `count` elements, at most a vector's worth, and touches nothing beyond them.
template <class T>
FASTSDE_INLINE Vector<T> load(const T* source, int count = kLanes<T>) {
    using V = Vector<T>;
    if (count == kLanes<T>) {
        V result;
        std::memcpy(&result, source, sizeof result);
        return result;
    }
#if defined(FASTSDE_INTRINSIC) && FASTSDE_VECTOR_BYTES == 64
    if constexpr (kIsSingle<V>) {
        return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), source);
    } else {
        return _mm512_maskz_loadu_pd(static_cast<__mmask8>((1u << count) - 1), source);
    }
#elif defined(FASTSDE_INTRINSIC) && FASTSDE_VECTOR_BYTES == 32
    const auto mask = reinterpret_cast<__m256i>(first_lanes<V>(count));
    if constexpr (kIsSingle<V>) {
        return _mm256_maskload_ps(source, mask);
    } else {
        return _mm256_maskload_pd(source, mask);
    }
#else
    return lane_by_lane<V>([&](int lane) { return lane < count ? source[lane] : T{0}; });
#endif
}

template <class T>
FASTSDE_INLINE void store(T* target, Vector<T> values, int count = kLanes<T>) {
    if (count == kLanes<T>) {
        std::memcpy(target, &values, sizeof values);
        return;
    }
#if defined(FASTSDE_INTRINSIC) && FASTSDE_VECTOR_BYTES == 64
    if constexpr (kIsSingle<Vector<T>>) {
        _mm512_mask_storeu_ps(target, static_cast<__mmask16>((1u << count) - 1), values);
    } else {
        _mm512_mask_storeu_pd(target, static_cast<__mmask8>((1u << count) - 1), values);
    }
#else
    FASTSDE_UNROLL
    for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
        if (lane < count) target[lane] = values[lane];
    }
#endif
}

// Stores an aligned vector past the caches, which spares reading what it overwrites.
// `finish_streaming` must follow before another thread reads it.
template <class T>
FASTSDE_INLINE void stream(T* target, Vector<T> values) {
#ifdef FASTSDE_INTRINSIC
    FASTSDE_INTRINSIC(stream_ps)(reinterpret_cast<float*>(target),
                                 reinterpret_cast<Vector<float>>(values));
#else
    store(target, values);
#endif
}

FASTSDE_INLINE void finish_streaming() {
#ifdef FASTSDE_INTRINSIC
    _mm_sfence();
#endif
}

// Lane i of the result is lane Pick::of(i) of a followed by b.
template <class Pick, class V, int... Lanes>
FASTSDE_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lanes...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick::of(Lanes)...);
#else
    return __builtin_shuffle(a, b, Bits<V>{Pick::of(Lanes)...});
#endif
}

// One stage of a transposition, between vectors `Span` apart. Within 16 bytes it interleaves, and
// beyond that it swaps blocks: each is a single instruction on every target.
template <class T, int Span, int Upper>
struct TransposeStage {
    static constexpr int kGroup = 16 / sizeof(T);
    static constexpr unsigned of(int lane) {
        if (Span < kGroup) {
            const int within = lane % kGroup;
            return lane - within + within / 2 + Upper * kGroup / 2 + within % 2 * kLanes<T>;
        }
        return (lane & ~Span) + Upper * Span + (lane & Span ? kLanes<T> : 0);
    }
};

template <class T, int Span = kLanes<T> / 2>
FASTSDE_INLINE void transpose(Vector<T> (&block)[kLanes<T>]) {
    constexpr std::make_integer_sequence<int, kLanes<T>> lanes;
    FASTSDE_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
        if (i & Span) continue;
        const Vector<T> a = block[i], b = block[i | Span];
        block[i] = shuffle<TransposeStage<T, Span, 0>>(a, b, lanes);
        block[i | Span] = shuffle<TransposeStage<T, Span, 1>>(a, b, lanes);
    }
    if constexpr (Span > 1) transpose<T, Span / 2>(block);
}

}  // namespace
}  // namespace fastsde::cpu
