// Defined only if the plan replays.
__device__ void replay_steps(const Task&, const Team&, int, int, Tape, Tape);

// A block takes tiles of rows in turn, and each tile's segments from the last to the first.
extern "C" __global__ void __launch_bounds__(kMostThreads, 1)
    backward(const __grid_constant__ Task task) {
    T* const sums = task.scratch + blockIdx.x * task.scratch_stride;
    // Sums that have no axis of steps carry on from an earlier launch.
    const bool is_first = task.stop == task.steps;
    const int64 size = kFixedSums + int64(task.stop - task.start) * kSumsPerStep;
    for (int64 at = (is_first ? 0 : kFixedSums) + 4 * threadIdx.x; at < size; at += 4 * blockDim.x)
        *reinterpret_cast<Quad*>(sums + at) = Quad{};
    stream_for_backward(task);

#pragma unroll 1
    for (int64 base = int64(blockIdx.x) * task.rows_per_block; base < task.batch;
         base += int64(task.blocks) * task.rows_per_block) {
        const Team team(base, min(task.rows_per_block, int(task.batch - base)));
        const Array memory = task.memory_from(base);
        if (is_first) clear_gradients(task, team);
#pragma unroll 1
        for (int stop = task.stop, start; stop > task.start; stop = start) {
            start = (stop - 1) / task.segment * task.segment;
            const auto in_scratch = [&](int64 offset, int width) {
                const int64 step = int64(team.count) * width;
                return Array{sums + offset - start * step, step, width};
            };
            const Array tape = kReplays ? in_scratch(task.tape_offset, kTapeWidth) : memory;
            if constexpr (kReplays) {
                replay_steps(task, team, start, stop, Tape(team, memory), Tape(team, tape));
                __syncthreads();
            }
            backward_steps(task, team, start, stop, Tape(team, tape),
                           Tape(team, in_scratch(task.sheet_offset, kSheetWidth)));
            __syncthreads();
            add_gradients(task, team, start,
                          Sheet{sums + task.sheet_offset, stop - start, team.count}, sums);
            __syncthreads();
        }
    }
    if (task.blocks == 1) add_blocks(task, totals, threadIdx.x, blockDim.x);
}

// Follows a backward launch of several blocks.
extern "C" __global__ void finish(const __grid_constant__ Task task) {
    add_blocks(task, totals, int64(blockIdx.x) * blockDim.x + threadIdx.x,
               int64(gridDim.x) * blockDim.x);
}
