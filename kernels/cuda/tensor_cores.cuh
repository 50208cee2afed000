// Products at float32's accuracy from three in TF32. A tensor core reads only the high 11 bits of a
// number, so with x = high + low it is given high * high, high * low and low * high.

// Volatile, or the compiler would keep each weight's low part as well, and spill.
INLINE float low_part(float x) {
    unsigned high;
    asm volatile("and.b32 %0, %1, 0xffffe000;" : "=r"(high) : "r"(__float_as_uint(x)));
    return x - __uint_as_float(high);
}

#if __CUDA_ARCH__ < 800
// The product below, slowly. Source that is written for such a card does not come here.
__device__ __noinline__ float4 by_shuffles(float4 a, float2 b) {
    const int lane = threadIdx.x % 32;
    const float left[4] = {a.x, a.y, a.z, a.w}, right[2] = {b.x, b.y};
    const auto high = [](float x, int from) {
        return __uint_as_float(__shfl_sync(kWholeWarp, __float_as_uint(x), from) & 0xffffe000);
    };
    float sums[4] = {};
    UNROLLED(t, 4) UNROLLED(half, 2) UNROLLED(e, 4) {
        sums[e] = fma(high(left[2 * half + e / 2], lane / 4 * 4 + t),
                      high(right[half], (lane % 4 * 2 + e % 2) * 4 + t), sums[e]);
    }
    return {sums[0], sums[1], sums[2], sums[3]};
}
#endif

// (16 x 8) sums += (16 x 8) a times (8 x 8) b. With g = lane / 4 and t = lane % 4, a thread holds
// a at (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4); b at (t, g), (t + 4, g); and the sums at
// (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
INLINE void mma(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#else
    const float4 found = by_shuffles({a[0], a[1], a[2], a[3]}, {b[0], b[1]});
    sums[0] += found.x, sums[1] += found.y, sums[2] += found.z, sums[3] += found.w;
#endif
}

template <int Count>
struct Split {
    float whole[Count], low[Count];

    template <class... Numbers>
    INLINE explicit Split(Numbers... numbers) : whole{numbers...}, low{low_part(numbers)...} {}
};

// An infinite factor has no low part, and makes the small products NaN, which fmaxf drops.
INLINE float join_products(float large, float small) {
    return large + fmaxf(small, -0x1.fffffep127f);
}
