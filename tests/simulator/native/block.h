// The state of a block.
#pragma once

#include "races.h"

struct Barrier {
    int arrived_warps = 0;
    Clock clock{};
    u32 votes = 0, voters = 0;  // for __syncthreads_count and its like
};

struct Block {
    int index = 0;
    std::vector<Warp*> warps;
    Barrier barriers[16];
    u32 latest_stretch = 1;
    std::vector<char> shared;
    std::vector<BlockHistory<AllReads>> shared_history;
    Histories<BlockHistory<LatestReads>> global_history;
};
