// A block takes its rows through all the steps.
extern "C" __global__ void __launch_bounds__(kMostThreads, 1)
    forward(const __grid_constant__ Task task) {
    const int64 base = int64(blockIdx.x) * task.rows_per_block;
    const Team team(base, min(task.rows_per_block, int(task.batch - base)));
    stream_for_forward(task);
    forward_steps(task, team, Tape(team, task.memory_from(base)));
}
