"""The seeds of a split in torchsde's tree, which NumPy's SeedSequence defines.

Most of SeedSequence's work is to mix the entropy into its pool, the same for every split. Here that
is done once, and a split mixes its own key into only the four words that it reads.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_WORD = 0xFFFFFFFF
_MIXING_START, _MIXING_FACTOR = 0x43B0D7E5, 0x931E8875
_OUTPUT_START, _OUTPUT_FACTOR = 0x8B51F9DD, 0x58F38DED
_POOL_WEIGHT, _WORD_WEIGHT = 0xCA01F9DD, 0x4973F715
_SEEDS = 4
# Past this many words of key, NumPy is quicker.
_MOST_WORDS = 5


def spawner(entropy: Any, pool_size: int) -> Callable[[int, int], Sequence[int]]:
    """(key, depth) -> SeedSequence(entropy, spawn_key=(key, depth)).generate_state(4)."""

    def by_numpy(key: int, depth: int) -> Sequence[int]:
        sequence = np.random.SeedSequence(entropy, spawn_key=(key, depth), pool_size=pool_size)
        return sequence.generate_state(_SEEDS).tolist()

    if not isinstance(entropy, int | np.integer) or int(entropy) >> 32 * pool_size:
        return by_numpy
    pool = np.random.SeedSequence(entropy, pool_size=pool_size).pool.tolist()
    lanes = list(zip(pool, _constants(pool_size), strict=False))

    def spawn(key: int, depth: int) -> Sequence[int]:
        if key >> 32 * (_MOST_WORDS - 1):
            return by_numpy(key, depth)
        words = [key & _WORD]
        while key := key >> 32:
            words.append(key & _WORD)
        words.append(depth)
        seeds = []
        for state, (mixing, (mask, factor)) in lanes:
            for word, (word_mask, word_factor) in zip(words, mixing, strict=False):
                word = (word ^ word_mask) * word_factor & _WORD
                state = (_POOL_WEIGHT * state - _WORD_WEIGHT * (word ^ word >> 16)) & _WORD
                state ^= state >> 16
            state = (state ^ mask) * factor & _WORD
            seeds.append(state ^ state >> 16)
        return seeds

    return spawn


@functools.cache
def _constants(pool_size: int) -> list[tuple[list[tuple[int, int]], tuple[int, int]]]:
    """For each seed, the (mask, factor) that hashes each word of the key, and then the output."""

    def pair(start: int, factor: int, hashes_before: int) -> tuple[int, int]:
        mask = start * pow(factor, hashes_before, 1 << 32) & _WORD
        return mask, mask * factor & _WORD

    return [
        (
            [
                pair(_MIXING_START, _MIXING_FACTOR, pool_size * (pool_size + word) + lane)
                for word in range(_MOST_WORDS)
            ],
            pair(_OUTPUT_START, _OUTPUT_FACTOR, lane),
        )
        for lane in range(_SEEDS)
    ]
