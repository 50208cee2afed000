// The model of time: the compiler's own stall counts and scoreboards, and ASSUMED throughputs and
// latencies. It has never been compared with a card.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "launch.h"
#include "warp.h"

// The units of one scheduler. The first takes an instruction in every cycle.
enum Unit {
    kFullRate,
    kIntegerMultiplier,
    kSpecialFunctions,
    kTensorAndDouble,
    kLoadStore,
    kLogic
};
constexpr int kUnits = kLogic + 1, kSchedulers = 4;

struct Occupation {
    Unit unit;
    int cycles;
};

inline Occupation occupation_of(const Instruction& instruction) {
    if (instruction.uniform || instruction.family == Family::kControl) return {kFullRate, 0};
    if (instruction.family == Family::kMemory) return {kLoadStore, 4};
    // clang-format off
    switch (instruction.opcode) {
        case kFADD: case kFMUL: case kFFMA: case kHFMA2: case kS2R: case kLDC:
            return {kFullRate, 0};
        case kIMAD: case kVIADD:
            return {kIntegerMultiplier, instruction.has(kWIDE) || instruction.has(kHI) ? 4 : 2};
        case kMUFU: case kF2F: case kF2I: case kI2F: case kFRND: case kFLO: case kPOPC: case kBREV:
            return {kSpecialFunctions, 8};
        case kHMMA: case kDMMA:
            return {kTensorAndDouble, 4};
        case kDADD: case kDMUL: case kDFMA: case kDSETP:
            return {kTensorAndDouble, 2};
        case kSHFL:
            return {kLoadStore, 4};
        default:
            return {kLogic, 2};
    }
    // clang-format on
}

// The addresses that one instruction touched.
struct Traffic {
    Lanes<u64> addresses;
    Mask shared = 0, global = 0, local = 0;
    int bytes = 0;
};

// The cycles at which an instruction has written its result, and has read its sources.
struct Completion {
    i64 written, read;
};

class Timing {
  public:
    i64 now = 0;

    Timing(const Launch& launch, Report& report)
        : latencies_(launch.latencies), l1_bytes_(launch.l1_bytes), report_(report) {}

    void empty_l1() { l1_.clear(); }

    // Takes the unit, if it is free.
    bool occupy(int scheduler, Occupation occupation) {
        i64& free_at = unit_free_at_[scheduler][occupation.unit];
        if (free_at > now) return false;
        if (occupation.unit == kLoadStore && queue_empty_at_ > now + kQueueCycles) return false;
        free_at = now + occupation.cycles;
        return true;
    }

    Completion of_arithmetic(const Instruction& instruction) {
        const i64 read = now + kOperandCycles;
        if (instruction.opcode == kLDC) return {now + latencies_.constant, read};
        if (instruction.opcode != kSHFL) return {now + latencies_.slow_unit, read};
        ++report_.wavefronts;
        return {enqueue(2) + latencies_.shared - 2, read};
    }

    Completion of_memory(const Instruction& instruction, const Traffic& traffic, bool loads) {
        const bool matrices = instruction.opcode == kLDSM || instruction.opcode == kSTSM;
        if (matrices && !traffic.shared) return of_arithmetic(instruction);
        u64 sectors[kLanes];
        const int sector_count = distinct_sectors(traffic, sectors);
        int cycles = traffic.shared ? bank_passes(traffic, !matrices) : 0;
        for (int k = 0; k < sector_count; ++k) {  // one for each line
            cycles += !k || sectors[k] / kSectorsInLine != sectors[k - 1] / kSectorsInLine;
        }
        const i64 sent = enqueue(cycles);
        i64 written = sent + (traffic.global || traffic.local ? latencies_.l1 : latencies_.shared);
        for (int k = 0; loads && k < sector_count; ++k) {
            written = std::max(written, arrival(sectors[k], sent));
        }
        return {written, sent + kOperandCycles};
    }

    static void post(Warp& warp, const Instruction& instruction, Completion completion) {
        const auto raise = [&](int scoreboard, i64 cycle) {
            if (scoreboard >= kScoreboards) return;
            warp.scoreboards[scoreboard] = std::max(warp.scoreboards[scoreboard], cycle);
        };
        raise(instruction.write_scoreboard, completion.written);
        raise(instruction.read_scoreboard, completion.read);
    }

    static void await(Warp& warp, u32 scoreboards) {
        for (int k : SetBits{scoreboards})
            warp.ready_at = std::max(warp.ready_at, warp.scoreboards[k]);
    }

  private:
    static constexpr int kOperandCycles = 8, kQueueCycles = 32, kBanks = 32;
    static constexpr int kSectorBytes = 32, kSectorsInLine = 4;

    struct CachedSector {
        i64 fetch_number, arrival;
    };

    // All of a multiprocessor's loads, stores and shuffles pass through one queue.
    i64 enqueue(int cycles) {
        return queue_empty_at_ = std::max(queue_empty_at_, now) + std::max(cycles, 1);
    }

    static int distinct_sectors(const Traffic& traffic, u64* sectors) {
        int count = 0;
        for (int lane : SetBits{traffic.global}) {
            const u64 sector = traffic.addresses[lane] / kSectorBytes;
            if (!count || sector != sectors[count - 1]) sectors[count++] = sector;
        }
        std::sort(sectors, sectors + count);
        return std::unique(sectors, sectors + count) - sectors;
    }

    // L1 keeps what was fetched within the last l1_bytes. L2 always hits, and gives a sector a
    // cycle.
    i64 arrival(u64 sector, i64 asked_at) {
        const auto [found, absent] = l1_.try_emplace(sector);
        CachedSector& cached = found->second;
        if (absent || (report_.l2_sectors - cached.fetch_number) * kSectorBytes > l1_bytes_) {
            l2_free_at_ = std::max(l2_free_at_, asked_at) + 1;
            cached = {++report_.l2_sectors, l2_free_at_ + latencies_.l2};
        }
        return cached.arrival;
    }

    static bool shared_in_pairs(const Traffic& traffic, int distance) {
        for (int lane : SetBits{traffic.shared}) {
            const int partner = lane ^ distance;
            if (bit(traffic.shared, partner) &&
                traffic.addresses[lane] != traffic.addresses[partner]) {
                return false;
            }
        }
        return true;
    }

    // Wide accesses go by half or quarter warps, which merge if lanes share addresses in pairs.
    int bank_passes(const Traffic& traffic, bool may_merge) {
        int span = traffic.bytes == 16 ? 8 : traffic.bytes == 8 ? 16 : kLanes, total = 0;
        if (span < kLanes && may_merge &&
            (shared_in_pairs(traffic, 1) || shared_in_pairs(traffic, 2))) {
            span *= 2;
        }
        for (int first = 0; first < kLanes; first += span) {
            u32 words[kBanks][kLanes];
            u8 counts[kBanks] = {}, passes = 0;
            for (int lane : SetBits{traffic.shared & kAllLanes >> (kLanes - span) << first}) {
                const u32 word = traffic.addresses[lane] / 4, bank = word % kBanks;
                int k = 0;
                while (k < counts[bank] && words[bank][k] != word) ++k;
                if (k < counts[bank]) continue;
                words[bank][k] = word;
                passes = std::max(passes, ++counts[bank]);
            }
            total += passes;
            report_.conflicts += std::max(0, passes - 1);
        }
        report_.wavefronts += total;
        return total;
    }

    const Latencies latencies_;
    const i64 l1_bytes_;
    Report& report_;
    i64 unit_free_at_[kSchedulers][kUnits] = {}, queue_empty_at_ = 0, l2_free_at_ = 0;
    std::unordered_map<u64, CachedSector> l1_;
};
