// Loads and stores, with their checks of bounds, alignment and races.
#pragma once

#include "block.h"
#include "integers.h"
#include "timing.h"

inline Access access_of(const Instruction& instruction) {
    // clang-format off
    switch (instruction.opcode) {
        case kST: case kSTG: case kSTL: case kSTS: case kSTSM:
            return Access::kWrite;
        case kATOMG: case kREDG:
            return Access::kAtomic;
        default:
            return instruction.has(kCONSTANT) ? Access::kNonCoherentRead : Access::kRead;
    }
    // clang-format on
}

class Memory {
  public:
    Memory(const Launch& launch, const Code& code)
        : launch_(launch),
          shared_shift_(word_shift(code, kSTS)),
          global_shift_(word_shift(code, kSTG)) {}

    // What nothing has written reads as NaN.
    void allocate(Block& block) const {
        block.shared.assign(kReservedShared + launch_.shared_bytes, char(0xff));
        block.shared_history.resize((block.shared.size() >> shared_shift_) + 1);
        for (Warp* warp : block.warps) warp->stack.assign(kLanes * launch_.stack_bytes, char(0xff));
    }

    Traffic execute(Operands& op) {
        const Opcode opcode = op.instruction.opcode;
        const Access access = access_of(op.instruction);
        const int address_operand = writes(access) && opcode != kATOMG ? 0 : 1;
        Traffic traffic{op.address(address_operand)};
        traffic.bytes = op.instruction.access_bytes();
        if (opcode == kLDSM || opcode == kSTSM) {
            move_matrices(op, access, traffic);
            return traffic;
        }
        sort_into_spaces(op, traffic);
        if (access == Access::kAtomic) {
            add_atomically(op, traffic, address_operand + 1);
        } else if (access == Access::kWrite) {
            store(op, traffic);
        } else {
            load(op, access, traffic);
        }
        return traffic;
    }

  private:
    // Races are tracked by words of four bytes, or of one if the kernel stores less than four.
    static int word_shift(const Code& code, Opcode store) {
        for (const Instruction& instruction : code) {
            const bool stores = instruction.opcode == store || instruction.opcode == kST;
            if (stores && instruction.access_bytes() < 4) return 0;
        }
        return 2;
    }

    static void sort_into_spaces(const Operands& op, Traffic& traffic) {
        const Opcode opcode = op.instruction.opcode;
        if (opcode == kLDS || opcode == kSTS) traffic.shared = op.mask;
        if (opcode == kLDL || opcode == kSTL) traffic.local = op.mask;
        if (opcode == kLD || opcode == kST) {
            for (int lane : SetBits{op.mask}) {
                const u32 window = traffic.addresses[lane] >> 32;
                if (window != kSharedWindow && window != kLocalWindow) continue;
                (window == kSharedWindow ? traffic.shared : traffic.local) |= 1u << lane;
                traffic.addresses[lane] = u32(traffic.addresses[lane]);
            }
        }
        traffic.global = op.mask & ~traffic.shared & ~traffic.local;
    }

    // One lane's access. `stored` is null unless it is a plain write.
    struct Request {
        Warp& warp;
        int lane;
        Access access;
        u64 address;
        int bytes;
        const void* stored;

        [[noreturn]] void fail(const char* what, const char* space) const {
            throw Fault{std::string(what) + ": " + space + " address " + hexadecimal(address) +
                        ", lane " + std::to_string(lane)};
        }
        void check_alignment(const char* space) const {
            if (address & (bytes - 1)) fail("misaligned access", space);
        }
        bool stores_same(const char* place, int offset, int shift) const {
            if (!stored) return false;
            const char* value = static_cast<const char*>(stored) + offset;
            return shift ? !memcmp(value, place + offset, 4) : *value == place[offset];
        }
    };

    char* in_shared(const Request& request) const {
        Block& block = *request.warp.block;
        if (!Range{kReservedShared, block.shared.size()}.holds(request.address, request.bytes)) {
            request.fail("out of bounds", "shared");
        }
        request.check_alignment("shared");
        char* const place = &block.shared[request.address];
        for (int offset = 0; offset < request.bytes; offset += 1 << shared_shift_) {
            auto& history = block.shared_history[(request.address + offset) >> shared_shift_];
            if (!request.stored && !history.written())
                request.fail("read of unwritten memory", "shared");
            const bool same = request.stores_same(place, offset, shared_shift_);
            if (const char* race = history.record(request.warp, request.access, same)) {
                request.fail(race, "shared");
            }
        }
        return place;
    }

    char* in_local(const Request& request) const {
        if (!Range{0, u64(launch_.stack_bytes)}.holds(request.address, request.bytes)) {
            request.fail("out of bounds", "local");
        }
        request.check_alignment("local");
        return &request.warp.stack[request.lane * launch_.stack_bytes + request.address];
    }

    // Whether the launch may write there.
    bool check_global_bounds(const Request& request) {
        const auto holds = [&](int k) {
            return launch_.ranges[k].holds(request.address, request.bytes);
        };
        // A read-only range may overlap a writable one, which then counts.
        if (latest_range_ >= launch_.writable_count || !holds(latest_range_)) {
            latest_range_ = 0;
            while (latest_range_ < launch_.range_count && !holds(latest_range_)) ++latest_range_;
            if (latest_range_ == launch_.range_count) request.fail("out of bounds", "global");
        }
        return latest_range_ < launch_.writable_count;
    }

    char* in_global(const Request& request) {
        const bool writable = check_global_bounds(request);
        request.check_alignment("global");
        if (!writable && writes(request.access))
            request.fail("write to read-only memory", "global");
        char* const place = reinterpret_cast<char*>(request.address);
        Block& block = *request.warp.block;
        for (int offset = 0; writable && offset < request.bytes; offset += 1 << global_shift_) {
            const u64 word = (request.address + offset) >> global_shift_;
            const bool same = request.stores_same(place, offset, global_shift_);
            auto& in_block = block.global_history[word];
            const char* race =
                global_history_[word].record(block.index, request.access, same, in_block.written());
            if (!race) race = in_block.record(request.warp, request.access, same);
            if (race) request.fail(race, "global");
        }
        return place;
    }

    char* locate(Warp& warp, const Traffic& traffic, int lane, Access access, const void* stored) {
        const Request request{warp, lane, access, traffic.addresses[lane], traffic.bytes, stored};
        if (bit(traffic.shared, lane)) return in_shared(request);
        return bit(traffic.local, lane) ? in_local(request) : in_global(request);
    }

    void load(Operands& op, Access access, const Traffic& traffic) {
        const int bytes = traffic.bytes, words = (bytes + 3) / 4;
        Lanes<u32> values[4] = {};
        const char* place = nullptr;
        const bool one_space = op.mask == traffic.shared || op.mask == traffic.global;
        u64 previous = 0;
        for (int lane : SetBits{op.mask}) {
            if (!place || !one_space || traffic.addresses[lane] != previous) {
                place = locate(op.warp, traffic, lane, access, nullptr);
                previous = traffic.addresses[lane];
            }
            if (bytes < 4) {
                u32& value = values[0][lane];
                memcpy(&value, place, bytes);
                if (op.instruction.is_signed_narrow())
                    value = integers::sign_extended(value, 8 * bytes);
            } else {
                for (int k = 0; k < words; ++k) memcpy(&values[k][lane], place + 4 * k, 4);
            }
        }
        for (int k = 0; k < words; ++k) op.put(values[k], k);
    }

    void store(Operands& op, const Traffic& traffic) {
        for (int lane : SetBits{op.mask}) {
            u32 value[4];
            for (int k = 0; 4 * k < traffic.bytes; ++k) value[k] = op.row(1, k)[lane];
            char* const place = locate(op.warp, traffic, lane, Access::kWrite, value);
            if (traffic.bytes == 4) {
                memcpy(place, value, 4);
            } else {
                memcpy(place, value, traffic.bytes);
            }
        }
    }

    template <class T>
    void add_to_each(Operands& op, const Traffic& traffic, const Lanes<T>& terms) {
        Lanes<T> before{};
        for (int lane : SetBits{op.mask}) {
            char* const place = locate(op.warp, traffic, lane, Access::kAtomic, nullptr);
            memcpy(&before[lane], place, sizeof(T));
            const T sum = before[lane] + terms[lane];
            memcpy(place, &sum, sizeof(T));
        }
        if (op.instruction.opcode == kATOMG) op.put(before);
    }

    void add_atomically(Operands& op, const Traffic& traffic, int term) {
        if (!op.has(kADD)) not_implemented();
        if (op.has(kF64)) return add_to_each(op, traffic, op.doubles(term));
        if (op.has(kF32)) return add_to_each(op, traffic, op.floats(term));
        if (op.has(k64)) return add_to_each(op, traffic, op.bits64(term));
        add_to_each(op, traffic, op.bits(term));
    }

    // Eight lanes give the addresses of a matrix's rows of 16 bytes, and each lane has 4 of them.
    void move_matrices(Operands& op, Access access, Traffic& traffic) {
        if (!op.mask) return;
        if (op.mask != kAllLanes) throw Fault{"matrix moved without the whole warp"};
        const int matrices = op.has(k4) ? 4 : op.has(k2) ? 2 : 1;
        traffic.bytes = 16;
        traffic.shared = integers::low_bits(8 * matrices);
        for (int k = 0; k < matrices; ++k) {
            Lanes<u32> values = writes(access) ? op.row(1, k) : Lanes<u32>{};
            for (int row = 0; row < 8; ++row) {
                u32* const part = &values[4 * row];
                if (writes(access)) {
                    memcpy(locate(op.warp, traffic, 8 * k + row, access, part), part, 16);
                } else {
                    memcpy(part, locate(op.warp, traffic, 8 * k + row, access, nullptr), 16);
                }
            }
            if (!writes(access)) op.put(values, k);
        }
    }

    const Launch& launch_;
    const int shared_shift_, global_shift_;
    Histories<LaunchHistory> global_history_;
    int latest_range_ = 0;
};
