// One multiprocessor, whose four schedulers each issue an instruction a cycle.
#pragma once

#include "collectives.h"
#include "divergence.h"
#include "floats.h"
#include "memory.h"

class Multiprocessor {
  public:
    Multiprocessor(const Code& code, const Launch& launch, Report& report)
        : code_(code),
          launch_(launch),
          report_(report),
          memory_(launch, code),
          timing_(launch, report) {
        for (const Instruction& instruction : code)
            occupations_.push_back(occupation_of(instruction));
    }

    void run() {
        for (i64 first = 0; first < launch_.blocks; first += launch_.together) {
            admit(first, std::min(launch_.together, launch_.blocks - first));
            try {
                run_resident_blocks();
            } catch (Fault& fault) {
                fault.what += " (block " + std::to_string(current_->block->index) + ", warp " +
                              std::to_string(current_->index) + ")";
                throw;
            }
        }
        report_.cycles = timing_.now;
    }

  private:
    static constexpr i64 kNever = INT64_MAX, kMostCycles = 200'000'000;

    // What the schedulers need of a warp, kept apart from its registers to be close together.
    struct Candidate {
        i64 ready_at;
        Occupation occupation;
    };

    void admit(int first_block, int count) {
        const int warps_each = (launch_.threads + kLanes - 1) / kLanes;
        blocks_ = std::vector<Block>(count);
        warps_ = std::vector<Warp>(count * warps_each);
        candidates_.resize(warps_.size());
        for (size_t k = 0; k < warps_.size(); ++k) {
            Warp& warp = warps_[k];
            warp.block = &blocks_[k / warps_each];
            warp.block->index = first_block + k / warps_each;
            warp.block->warps.push_back(&warp);
            warp.index = k % warps_each;
            warp.clock[warp.index] = warp.block->latest_stretch;
            warp.live = warp.active = integers::low_bits(launch_.threads - kLanes * warp.index);
            warp.waiting_since = timing_.now + 1;
            memset(warp.registers, 0xff, kZeroRegister * sizeof warp.registers[0]);
            nominate(warp);
        }
        for (Block& block : blocks_) memory_.allocate(block);
        timing_.empty_l1();
    }

    void nominate(const Warp& warp) {
        candidates_[&warp - warps_.data()] = warp.live && warp.barrier == kNoBarrier
                                                 ? Candidate{warp.ready_at, occupations_[warp.pc]}
                                                 : Candidate{kNever, {}};
    }

    void run_resident_blocks() {
        const int count = warps_.size();
        int latest[kSchedulers] = {0, 1, 2, 3};
        for (const i64 start = timing_.now;;) {
            i64 soonest = kNever;
            for (const Candidate& candidate : candidates_)
                soonest = std::min(soonest, candidate.ready_at);
            if (soonest == kNever) return check_all_exited();
            timing_.now = std::max(timing_.now + 1, soonest);
            if (timing_.now - start > kMostCycles) throw Fault{"endless loop"};
            for (int scheduler = 0; scheduler < std::min(kSchedulers, count); ++scheduler) {
                const auto can_issue = [&](int k) {
                    return candidates_[k].ready_at <= timing_.now &&
                           timing_.occupy(scheduler, candidates_[k].occupation);
                };
                int chosen = latest[scheduler];  // the same warp again, or else the oldest
                if (!can_issue(chosen)) {
                    for (chosen = scheduler; chosen < count && !can_issue(chosen);)
                        chosen += kSchedulers;
                }
                if (chosen < count) issue(warps_[latest[scheduler] = chosen]);
            }
        }
    }

    void check_all_exited() {
        for (Warp& warp : warps_) {
            if (!warp.live) continue;
            current_ = &warp, report_.fault_instruction = warp.pc - 1;
            throw Fault{"deadlock at a barrier"};
        }
    }

    void issue(Warp& warp) {
        const i64 now = timing_.now;
        const u32 pc = warp.pc++;
        const Instruction& instruction = code_[pc];
        current_ = &warp, report_.fault_instruction = pc;
        ++report_.executed[pc], ++report_.issued_by_warp[warp.index];
        report_.waited[pc] += now - warp.waiting_since;
        warp.waiting_since = now + 1;
        warp.ready_at = now + std::max(instruction.stall, 1);

        Operands op{launch_, instruction, warp, 0};
        op.mask = warp.active & op.truth(instruction.guard);
        if (instruction.uniform && op.mask) op.mask = kAllLanes;
        Timing::post(warp, instruction, execute(op));

        if (warp.live && warp.pc >= code_.size()) throw Fault{"jump out of the kernel"};
        if (warp.live) Timing::await(warp, code_[warp.pc].awaited_scoreboards);
        nominate(warp);
    }

    Completion execute(Operands& op) {
        const Instruction& instruction = op.instruction;
        switch (instruction.family) {
            case Family::kMemory: {
                const bool loads =
                    access_of(instruction) != Access::kWrite && instruction.opcode != kREDG;
                return timing_.of_memory(instruction, memory_.execute(op), loads);
            }
            case Family::kControl:
                control(op);
                break;
            case Family::kInteger:
                if (op.mask) integers::execute(op);
                break;
            case Family::kFloat:
                if (op.mask) floats::execute(op);
                break;
            case Family::kCollective:
                if (op.mask) collectives::execute(op);
                break;
            case Family::kUnknown:
                if (op.mask) not_implemented();
        }
        return timing_.of_arithmetic(instruction);
    }

    void control(Operands& op) {
        Warp& warp = op.warp;
        switch (op.instruction.opcode) {
            case kBRA:
            case kBRX:
            case kCALL:
            case kRET:
                if (!divergence::branch(op)) return;
                warp.ready_at += launch_.latencies.taken_branch;
                ++report_.taken_branches;
                return;
            case kBSSY:
                return divergence::set_rejoin_point(op);
            case kBSYNC:
                return divergence::wait_to_rejoin(op);
            case kBREAK:
                return divergence::decline_to_rejoin(op);
            case kBMOV:
                return divergence::move_rejoin_point(op);
            case kWARPSYNC:
                return divergence::synchronise(op);
            case kENDCOLLECTIVE:
                return divergence::end_collective(op);
            case kEXIT:
                warp.live &= ~(op.mask & op.predicate(0, kAllLanes));
                if (!warp.live) open_if_complete(*warp.block, 0, 0);
                return divergence::regroup(warp);
            case kBAR:
                return arrive(op);
            case kB2R:
                op.put(broadcast(warp.barrier_result));
                return op.put_predicate(0, warp.barrier_result ? kAllLanes : 0);
            case kDEPBAR:  // for the whole scoreboard, where a card may leave some results out
                return Timing::await(warp, 1u << op[0].index);
            case kBPT:
                if (op.mask) throw Fault{"trap"};
                return;
            default:  // also fences and prefetches
                return;
        }
    }

    void arrive(Operands& op) {
        Warp& warp = op.warp;
        if (!op.mask) return;
        if (op.mask != warp.live) throw Fault{"barrier in a divergent warp"};
        const int lane = first_lane(op.mask), name = op.bits(0)[lane] & 15;
        const int threads = op.count() < 2                     ? 0
                            : op[1].kind == Operand::kRegister ? op.bits(1)[lane] >> 16
                                                               : op[1].immediate;
        Barrier& barrier = warp.block->barriers[name];
        ++barrier.arrived_warps;
        barrier.votes += __builtin_popcount(op.predicate(0) & op.mask);
        barrier.voters += __builtin_popcount(op.mask);
        for (size_t k = 0; k < warp.clock.size(); ++k) {
            barrier.clock[k] = std::max(barrier.clock[k], warp.clock[k]);
        }
        if (op.has(kARV)) {
            warp.clock[warp.index] = ++warp.block->latest_stretch;
        } else {
            warp.barrier = name;
        }
        open_if_complete(*warp.block, name, threads);
    }

    // With no number of threads, a barrier is for all that have not exited.
    void open_if_complete(Block& block, int name, int threads) {
        Barrier& barrier = block.barriers[name];
        int expected = threads / kLanes;
        for (const Warp* warp : block.warps) expected += !threads && warp->live;
        if (barrier.arrived_warps < expected) return;
        ++block.latest_stretch;
        for (Warp* warp : block.warps) {
            if (warp->barrier != name) continue;
            const Instruction& instruction = code_[warp->pc - 1];
            warp->barrier_result =
                instruction.has(kAND) ? barrier.votes == barrier.voters : barrier.votes;
            warp->barrier = kNoBarrier;
            warp->clock = barrier.clock;
            warp->clock[warp->index] = block.latest_stretch;
            warp->ready_at = std::max(warp->ready_at, timing_.now + launch_.latencies.barrier);
            report_.waited[warp->pc - 1] += timing_.now + 1 - warp->waiting_since;
            warp->waiting_since = timing_.now + 1;
            nominate(*warp);
        }
        barrier = {};
    }

    const Code& code_;
    const Launch& launch_;
    Report& report_;
    Memory memory_;
    Timing timing_;
    std::vector<Occupation> occupations_;
    std::vector<Block> blocks_;
    std::vector<Warp> warps_;
    std::vector<Candidate> candidates_;
    const Warp* current_ = nullptr;
};
