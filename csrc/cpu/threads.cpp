#include "cpu/threads.h"

#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "cpu/float_mode.h"

namespace fastsde::cpu {
namespace {

// Shares are claimed, not assigned, so all get done however few threads turn up.
struct Team {
    const int shares;
    const std::function<void(int)>& work;
    const std::thread::id caller = std::this_thread::get_id();
    std::atomic<int> next{1};

    static void join(void* data) {
        Team& team = *static_cast<Team*>(data);
        // Whatever mode this thread was left in, so that values do not depend on who runs a share.
        const FlushToZero mode(false);
        if (std::this_thread::get_id() == team.caller) team.work(0);
        for (int share; (share = team.next++) < team.shares;) team.work(share);
    }
};

}  // namespace

void Threads::run(int shares, const std::function<void(int)>& work) const {
    Team team{shares, work};
    // Always the whole pool: for a smaller team, GNU's runtime would end the other threads.
    if (shares > 1 && openmp) return openmp(Team::join, &team, count, 0);
    std::vector<std::thread> others;
    others.reserve(shares - 1);
    try {
        for (int share = 1; share < shares; ++share) others.emplace_back(Team::join, &team);
    } catch (const std::system_error&) {
        // The system has no more threads to give.
    }
    Team::join(&team);
    for (std::thread& other : others) other.join();
}

}  // namespace fastsde::cpu
