// How the lanes of a warp part and meet again. Of those that can run, the ones earliest in the
// code go first. Each function finds `warp.pc` already past its instruction.
#pragma once

#include "operands.h"

namespace divergence {

inline void park(Warp& warp) {
    warp.parked_at = select(warp.active, broadcast(warp.pc), warp.parked_at);
}

inline void release_rejoined(Warp& warp) {
    Mask waiting_at[kConvergenceBarriers] = {};
    for (int lane : SetBits{warp.rejoining}) waiting_at[warp.rejoining_at[lane]] |= 1u << lane;
    for (int lane : SetBits{warp.rejoining}) {
        const int barrier = warp.rejoining_at[lane];
        const Mask missing = warp.to_rejoin[barrier][lane] & warp.live & ~waiting_at[barrier];
        if (!missing) warp.rejoining &= ~(1u << lane);
    }
}

inline void release_synchronised(Warp& warp) {
    for (int lane : SetBits{warp.syncing}) {
        if (!bit(warp.syncing, lane)) continue;
        const Mask partners = warp.sync_partners[lane];
        const Mask arrived = warp.syncing & lanes_where([&](int other) {
                                 return warp.sync_partners[other] == partners;
                             });
        if (partners & warp.live & ~arrived) continue;
        warp.syncing &= ~arrived;
        // Lanes that came from different places run one copy of a collective instruction together.
        if (!bit(warp.collective, lane)) continue;
        warp.parked_at =
            select(arrived & warp.collective, broadcast(warp.parked_at[lane]), warp.parked_at);
    }
}

// Chooses the lanes that run next. All must be parked.
inline void resume(Warp& warp) {
    if (warp.rejoining) release_rejoined(warp);
    if (warp.syncing) release_synchronised(warp);
    const Mask free = warp.live & ~warp.rejoining & ~warp.syncing;
    if (warp.live && !free) throw Fault{"deadlock within a warp"};
    warp.pc = ~0u;
    for (u32 pc : select(free, warp.parked_at, broadcast(~0u))) warp.pc = std::min(warp.pc, pc);
    warp.active = free & lanes_where([&](int lane) { return warp.parked_at[lane] == warp.pc; });
}

inline void regroup(Warp& warp) { park(warp), resume(warp); }

inline void jump(Warp& warp, Mask lanes, const Lanes<u32>& targets) {
    park(warp);
    warp.parked_at = select(lanes, targets, warp.parked_at);
    resume(warp);
}

inline Lanes<u32> targets(const Operands& op) {
    const Opcode opcode = op.instruction.opcode;
    const u32 offset = op[op.count() - 1].immediate;
    const u32 base = opcode == kBRX ? op.warp.pc * kInstructionBytes : 0;
    const auto indirect = opcode != kBRA && op.count() > 1 ? op.bits(0) : Lanes<u32>{};
    return per_lane([&](int lane) { return (base + indirect[lane] + offset) / kInstructionBytes; });
}

// Returns whether any lane took it.
inline bool branch(Operands& op) {
    Warp& warp = op.warp;
    Mask lanes = op.mask & op.predicate(0, kAllLanes);
    if (op.has(kDIV) || op.has(kCONV)) {
        const Mask wanted = op.count() > 1 ? op.integers(0)[0] : kAllLanes;
        const bool diverged = wanted & warp.live & ~warp.active;
        if (diverged != op.has(kDIV)) lanes = 0;
    }
    // Taken only unanimously: it skips code that does nothing for the lanes that want it.
    if (op.has(kU) && lanes != warp.active) lanes = 0;
    if (lanes || warp.active != warp.live) jump(warp, lanes, targets(op));
    return lanes;
}

inline void set_rejoin_point(Operands& op) {
    auto& members = op.warp.to_rejoin[op[0].index];
    members = select(op.mask, broadcast(op.mask), members);
}

inline void wait_to_rejoin(Operands& op) {
    Warp& warp = op.warp;
    if (op.mask == warp.live) return;
    for (int lane : SetBits{op.mask}) warp.rejoining_at[lane] = op[0].index;
    warp.rejoining |= op.mask;
    regroup(warp);
}

inline void decline_to_rejoin(Operands& op) {
    const Mask leaving = op.mask & op.predicate(0, kAllLanes);
    for (Mask& members : op.warp.to_rejoin[op[0].index]) members &= ~leaving;
    regroup(op.warp);
}

// A called function saves and restores the convergence barriers that it uses.
inline void move_rejoin_point(Operands& op) {
    const bool restores = op[0].kind == Operand::kNamed;
    const Operand& barrier = op[restores ? 0 : 1];
    if (barrier.index >= kConvergenceBarriers) not_implemented();
    auto& members = op.warp.to_rejoin[barrier.index];
    if (restores) {
        members = select(op.mask, op.bits(1), members);
        return;
    }
    op.put(members);
    if (op.has(kCLEAR)) members = select(op.mask, {}, members);
}

inline void synchronise(Operands& op) {
    Warp& warp = op.warp;
    const auto partners = op.has(kALL) ? broadcast(kAllLanes) : op.integers(0);
    if (op.mask & ~lanes_where([&](int lane) { return bit(partners[lane], lane); })) {
        throw Fault{"a lane is missing from its own mask"};
    }
    warp.sync_partners = select(op.mask, partners, warp.sync_partners);
    warp.syncing |= op.mask;
    if (op.has(kCOLLECTIVE)) {
        const u32 after = op[op.count() - 1].immediate / kInstructionBytes;
        warp.after_collective = select(op.mask, broadcast(after), warp.after_collective);
        warp.collective |= op.mask;
    }
    regroup(warp);
}

inline void end_collective(Operands& op) {
    const Mask lanes = op.mask & op.warp.collective;
    op.warp.collective &= ~lanes;
    jump(op.warp, lanes, op.warp.after_collective);
}

}  // namespace divergence
