// What Python hands over and gets back. interface.py declares the same structures.
#pragma once

#include "lanes.h"

struct Range {
    u64 begin, end;
    bool holds(u64 address, int bytes) const {
        return begin <= address && address < end && end - address >= u64(bytes);
    }
};

// In cycles. All are assumed.
struct Latencies {
    i64 shared, l1, l2, constant, slow_unit, taken_branch, barrier;
};

constexpr int kConstantBanks = 5;

struct Launch {
    i64 blocks, threads, together, shared_bytes, stack_bytes, l1_bytes;
    Latencies latencies;
    Range banks[kConstantBanks];
    const Range* ranges;  // of global memory, the writable ones first
    i64 range_count, writable_count;
};

struct Report {
    i64 cycles, wavefronts, conflicts, l2_sectors, taken_branches;
    i64 issued_by_warp[32];
    i64 *executed, *waited;  // for each instruction
    i64 fault_instruction;
    char fault[256];
};

// The first kilobyte of shared memory is the system's.
constexpr u32 kReservedShared = 1024;
// The high halves of generic pointers to shared and local memory, where the host has no memory.
constexpr u32 kSharedWindow = 0xfff00000, kLocalWindow = 0xffe00000;
