// What is remembered of each word of memory to find races. Only barriers order the warps of a
// block, and nothing orders the blocks of a launch. To write the value that the launch has already
// written there is no race.
#pragma once

#include <memory>
#include <unordered_map>

#include "warp.h"

enum class Access { kRead, kNonCoherentRead, kWrite, kAtomic };

inline bool writes(Access access) { return access == Access::kWrite || access == Access::kAtomic; }

// Each warp's last read.
struct AllReads {
    u32 warps = 0;
    Clock stretches{};

    void add(const Warp& warp) {
        warps |= 1u << warp.index, stretches[warp.index] = warp.stretch();
    }
    u32 stretch_of(int warp) const { return stretches[warp]; }
};

// The reads since the latest barrier. This is small enough for global memory, and misses nothing
// unless barriers are for a part of the block.
struct LatestReads {
    u32 warps = 0, stretch = 0;

    void add(const Warp& warp) {
        if (warp.stretch() > stretch) warps = 0, stretch = warp.stretch();
        if (warp.stretch() == stretch) warps |= 1u << warp.index;
    }
    u32 stretch_of(int) const { return stretch; }
};

// The `record` functions return what is wrong with an access, or null.
template <class Reads>
struct BlockHistory {
    u32 written_in = 0;  // a stretch of the writer's; they start at 1
    u8 writer = 0;
    bool atomic = false;
    Reads reads;

    bool written() const { return written_in; }

    const char* record(const Warp& warp, Access access, bool same_value) {
        const bool ordered = warp.comes_after(writer, written_in);
        if (!writes(access)) {
            reads.add(warp);
            return ordered ? nullptr : "race between warps, read after write";
        }
        if (!(same_value && written())) {
            if (!ordered && !(atomic && access == Access::kAtomic)) {
                return "race between warps, write after write";
            }
            for (int reader : SetBits{reads.warps}) {
                if (!warp.comes_after(reader, reads.stretch_of(reader))) {
                    return "race between warps, write after read";
                }
            }
            reads.warps = 0;
        }
        writer = warp.index, written_in = warp.stretch(), atomic = access == Access::kAtomic;
        return nullptr;
    }
};

// No block, one, or several.
class Blocks {
  public:
    void add(int block) { which_ = any_but(block) ? kSeveral : block; }
    bool any() const { return which_ != kNone; }
    bool any_but(int block) const { return any() && which_ != block; }

  private:
    static constexpr int kNone = -1, kSeveral = -2;
    int which_ = kNone;
};

struct LaunchHistory {
    Blocks writers, readers;  // a block that reads back what it wrote is no reader
    bool changed = false;     // whether it has been given more than one value
    bool only_atomic = true, read_non_coherently = false;

    const char* record(int block, Access access, bool same_value, bool block_wrote_it) {
        read_non_coherently |= access == Access::kNonCoherentRead;
        if (read_non_coherently && (writes(access) || writers.any())) {
            return "non-coherent load of what the launch writes";
        }
        if (!writes(access)) {
            if (block_wrote_it && !changed) return nullptr;
            readers.add(block);
            return writers.any_but(block) ? "race between blocks, read after write" : nullptr;
        }
        if (readers.any_but(block)) return "race between blocks, write after read";
        only_atomic &= access == Access::kAtomic;
        changed |= access == Access::kAtomic || (writers.any() && !same_value);
        if (writers.any_but(block) && changed && !only_atomic) {
            return "race between blocks, write after write";
        }
        writers.add(block);
        return nullptr;
    }
};

// A history for each word of the address space, made when its page is first touched.
template <class History>
class Histories {
  public:
    History& operator[](u64 word) {
        if (word / kPageWords != page_number_) {
            auto& page = pages_[page_number_ = word / kPageWords];
            if (!page) page = std::make_unique<History[]>(kPageWords);
            page_ = page.get();
        }
        return page_[word % kPageWords];
    }

  private:
    static constexpr u64 kPageWords = 256;
    std::unordered_map<u64, std::unique_ptr<History[]>> pages_;
    u64 page_number_ = ~u64(0);
    History* page_ = nullptr;
};
