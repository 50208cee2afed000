// The state of a warp.
#pragma once

#include "instruction.h"

struct Block;

// For each warp of the block, the latest of its stretches between barriers that is known to be
// over. A warp's own entry numbers the stretch that it is in.
using Clock = std::array<u32, 32>;

constexpr int kConvergenceBarriers = 16, kNoBarrier = -1;

struct Warp {
    alignas(64) Lanes<u32> registers[kRegisterRows];
    Mask predicates[kPredicates] = {};
    std::vector<char> stack;
    Block* block = nullptr;
    int index = 0;  // within the block
    Clock clock{};

    // The `active` lanes run together at `pc`. The other `live` ones are at their `parked_at`.
    Mask live = 0, active = 0;
    u32 pc = 0;
    Lanes<u32> parked_at{};
    // BSSY names the lanes that are to meet again, and they wait for each other at BSYNC.
    Lanes<Mask> to_rejoin[kConvergenceBarriers] = {};
    Lanes<u8> rejoining_at{};
    Mask rejoining = 0;
    // The lanes that wait at a WARPSYNC, for whom, and where they go after a collective one.
    Mask syncing = 0, collective = 0;
    Lanes<Mask> sync_partners{};
    Lanes<u32> after_collective{};

    int barrier = kNoBarrier;
    u32 barrier_result = 0;

    i64 ready_at = 0, waiting_since = 0, scoreboards[kScoreboards] = {};

    u32 stretch() const { return clock[index]; }
    bool comes_after(int other_warp, u32 its_stretch) const {
        return its_stretch <= clock[other_warp];
    }
};
