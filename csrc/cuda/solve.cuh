// The persistent kernel: a block takes its rows through every step.
//
// Workers run the step. Meanwhile feeders fetch the next step's tables, tape and noise into the
// other inbox, so that the chain from one state to the next does not wait for them.
#pragma once

#include "cuda/arithmetic.cuh"
#include "cuda/sinks.cuh"
#include "cuda/sources.cuh"

namespace fastsde::cuda {

extern __shared__ Pack<char> shared_memory[];

template <int Rows, class T>
__device__ __forceinline__ void execute(const Team<T>& team, const Command& command,
                                        const Task& task, uint64_t seed, int step) {
    const char* const resident = reinterpret_cast<const char*>(shared_memory);
    const Array* const arrays =
        reinterpret_cast<const Array*>(resident + task.arrays_offset) + command.array;
    switch (command.op) {
#define FASTSDE_CASE(name, arity, expression)                                                    \
    case Op::name:                                                                               \
        return pointwise<Rows, arity>(team, command,                                             \
                                      [](T a, [[maybe_unused]] T b, [[maybe_unused]] T c) -> T { \
                                          [[maybe_unused]] constexpr T zero = 0, one = 1;        \
                                          return expression;                                     \
                                      });
        FASTSDE_POINTWISE(FASTSDE_CASE)
#undef FASTSDE_CASE
        case Op::constant:
            return constant(team, command);
        case Op::load:
            return load(team, command, *arrays, step);
        case Op::lookup:
            return lookup(team, command, arrays, step);
        case Op::normal:
        case Op::uniform:
            return draw(team, command, seed, task.first_step + step);
        case Op::collect:
            return collect(team, command, task, *arrays, step);
        case Op::matmul:
            // Two copies, so that the compiler knows which memory each one reads.
            if (command.detail[1] < task.resident_bytes)
                return matmul<Rows>(team, command, resident);
            return matmul<Rows>(team, command, task.image);
        case Op::regroup:
            return regroup<Rows>(team, command, task.tables + command.detail[0]);
        case Op::save:
            return save<Rows>(team, command, task, *arrays, step);
        case Op::emit:
            return emit<Rows>(team, command, task, *arrays, step);
        default:
            // A restore arrives as a load, and gradients are summed outside the kernel.
            __trap();
    }
}

template <class T>
__device__ __forceinline__ void fill_shared_memory(const Task& task, int register_items) {
    const int resident = task.resident_bytes / sizeof(Pack<T>);
    const int end = resident + register_items / Pack<T>::kSize;
    auto* const shared = reinterpret_cast<Pack<T>*>(shared_memory);
    const auto* const image = reinterpret_cast<const Pack<T>*>(task.image);
    _Pragma("unroll 4") for (int i = threadIdx.x; i < resident; i += blockDim.x) shared[i] =
        image[i];
    for (int i = resident + threadIdx.x; i < end; i += blockDim.x) shared[i] = {};
}

template <class T, int Rows>
__global__ void __launch_bounds__(kMaxThreads, 1) solve(const Task task) {
    const int thread = threadIdx.x, workers = task.lanes * task.groups;
    const bool feeds = thread >= workers;
    const int group = feeds ? 0 : thread / task.lanes;
    const int block_rows = task.groups * Rows;

    Team<T> team;
    team.lanes = feeds ? kWarp : task.lanes;
    team.lane = thread % team.lanes;
    team.first_row = int64_t{blockIdx.x} * block_rows + group * Rows;
    team.rows = min(feeds ? block_rows : Rows, static_cast<int>(task.batch - team.first_row));
    team.row_columns = task.register_columns + 2 * task.inbox_columns;
    team.registers = reinterpret_cast<T*>(shared_memory + task.resident_bytes / sizeof(Pack<T>)) +
                     group * Rows * team.row_columns;
    team.inbox = task.register_columns;

    const uint64_t seed = *task.seed;
    fill_shared_memory<T>(task, block_rows * team.row_columns);

    const auto* const commands = reinterpret_cast<const Command*>(shared_memory);
    const int steps = task.stop - task.start;
    const int stride = feeds ? task.feeder_warps : 1;
    for (int round = -1; round <= steps; ++round) {
        // The inboxes change hands.
        __syncthreads();
        const int turn = round + feeds;
        const bool stepping = turn >= 0 && turn < steps;
        const int step = !stepping ? 0 : task.reverse ? task.stop - 1 - turn : task.start + turn;
        team.inbox_shift = turn & 1 ? task.inbox_columns : 0;

        int position = stepping ? task.loop : turn < 0 ? 0 : task.epilogue;
        int end = stepping ? task.epilogue : turn < 0 ? task.loop : task.feed;
        if (feeds) {
            position = task.feed + (thread - workers) / kWarp;
            end = stepping ? task.command_count : 0;
        }
        if (position >= end) continue;

        Command next = commands[position];
        while (position < end) {
            // Fetching one command ahead hides the latency of shared memory.
            const Command command = next;
            position += stride;
            next = commands[min(position, end - 1)];
            if (command.barrier) {
                if (task.lanes == kWarp) {
                    __syncwarp();
                } else {
                    __barrier_sync_count(1 + group, task.lanes);
                }
            }
            execute<Rows>(team, command, task, seed, step);
        }
    }
}

}  // namespace fastsde::cuda
