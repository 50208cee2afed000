// Philox4x32-10 (Salmon et al., 2011). fastsde/program/philox.py defines how noise is made of it.
#pragma once

#include <cstdint>

#include "shared/portability.h"

namespace fastsde {

struct ScalarProduct {
    FASTSDE_INLINE uint64_t operator()(uint64_t word, uint32_t factor) const {
        return uint64_t{static_cast<uint32_t>(word)} * factor;
    }
};

// Word is uint64_t or a vector of them. Only the low 32 bits of each mean anything, before and
// after; `multiply` gives the full product of those bits with a constant.
template <class Word, class Multiply = ScalarProduct>
FASTSDE_INLINE void philox(Word (&words)[4], uint64_t seed, Multiply multiply = {}) {
    uint32_t low_key = static_cast<uint32_t>(seed);
    uint32_t high_key = static_cast<uint32_t>(seed >> 32);
    FASTSDE_UNROLL
    for (int round = 0; round < 10; ++round) {
        const Word first = multiply(words[0], 0xD2511F53u);
        const Word second = multiply(words[2], 0xCD9E8D57u);
        words[0] = (second >> 32) ^ (words[1] ^ uint64_t{low_key});
        words[1] = second;
        words[2] = (first >> 32) ^ (words[3] ^ uint64_t{high_key});
        words[3] = first;
        low_key += 0x9E3779B9u;
        high_key += 0xBB67AE85u;
    }
}

}  // namespace fastsde
