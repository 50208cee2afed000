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

constexpr int kPhiloxRounds = 10;

// The key of a round, from the seed's low (0) or high (1) word.
FASTSDE_INLINE uint64_t philox_key(uint64_t seed, int half, uint32_t round) {
    return static_cast<uint32_t>(seed >> 32 * half) + round * (half ? 0xBB67AE85u : 0x9E3779B9u);
}

// Word is uint64_t or a vector of them. Only the low 32 bits of each mean anything, before and
// after; `multiply` gives the full product of those bits with a constant.
template <class Word, class Key, class Multiply>
FASTSDE_INLINE void philox_round(Word (&words)[4], Key low_key, Key high_key, Multiply multiply) {
    const Word first = multiply(words[0], 0xD2511F53u);
    const Word second = multiply(words[2], 0xCD9E8D57u);
    words[0] = (second >> 32) ^ (words[1] ^ low_key);
    words[1] = second;
    words[2] = (first >> 32) ^ (words[3] ^ high_key);
    words[3] = first;
}

template <class Word, class Multiply = ScalarProduct>
FASTSDE_INLINE void philox(Word (&words)[4], uint64_t seed, Multiply multiply = {}) {
    FASTSDE_UNROLL
    for (int round = 0; round < kPhiloxRounds; ++round)
        philox_round(words, philox_key(seed, 0, round), philox_key(seed, 1, round), multiply);
}

}  // namespace fastsde
