// Our noise: Philox4x32-10 (Salmon et al., 2011) of the counter (column / 4, row, step, stream).

__device__ __forceinline__ T uniform_of(unsigned word) { return T(word >> 8) * T(0x1p-24); }

// Within an ulp or two. Exact rounding takes a branch, which would fence the draws off from the
// work that they could overlap.
__device__ __forceinline__ float root(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
__device__ __forceinline__ double root(double x) { return sqrt(x); }

// The draws of four neighbouring columns: standard normal, or from [0, 1).
template <bool Normal>
__device__ __forceinline__ void draw_quad(T (&draws)[4], uint64 seed, unsigned quad, unsigned row,
                                          unsigned step, unsigned stream) {
    unsigned words[4] = {quad, row, step, stream};
#pragma unroll
    for (unsigned round = 0; round < 10; ++round) {
        const unsigned first = words[0], second = words[2];
        words[0] =
            __umulhi(second, 0xCD9E8D57u) ^ words[1] ^ (unsigned(seed) + round * 0x9E3779B9u);
        words[1] = second * 0xCD9E8D57u;
        words[2] =
            __umulhi(first, 0xD2511F53u) ^ words[3] ^ (unsigned(seed >> 32) + round * 0xBB67AE85u);
        words[3] = first * 0xD2511F53u;
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        draws[i] = uniform_of(words[i]), draws[i + 1] = uniform_of(words[i + 1]);
        if (!Normal) continue;
        // Box-Muller. Rounded to float in either precision, so that a seed gives both one path.
        const T radius = root(-2 * log(T(float(words[i] >> 1 | 1)) * T(0x1p-31)));
        T sine, cosine;
        sincospi(2 * draws[i + 1], &sine, &cosine);
        draws[i] = radius * cosine, draws[i + 1] = radius * sine;
    }
}
