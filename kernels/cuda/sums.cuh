// Gradients of arrays. The backward steps write what they are made of to the block's sheet, a line
// for each step and row, and the whole block then adds up a segment's lines. What rows share goes
// to the block's own sums, and `finish` adds those in a fixed order: there are no atomics.

struct Sheet {
    const T* data;
    int steps, rows;

    INLINE const T* line(int index) const { return data + int64(index) * kSheetWidth; }
    INLINE const T* line(int step, int row) const { return line(step * rows + row); }
};

INLINE const Quad& quad_at(const T* place) { return *reinterpret_cast<const Quad*>(place); }
INLINE void add_to(Quad& sum, const Quad term) { UNROLLED(e, 4) sum.at[e] += term.at[e]; }

// The sum over all lines of left^T right, for a weight.
struct OuterProduct {
    int left, left_width, right, right_width;
    // Where it goes in the block's sums, and which warp takes its first tile.
    int target, turn;
};

// A warp's 32 x 32 tile, of which a thread has the rows 4g + i and the columns 8t + j.
INLINE void multiply_lines(const Sheet& sheet, const OuterProduct& product, int top, int side,
                           Quad (&sums)[4][2]) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, lines = sheet.steps * sheet.rows;
    const auto left_at = [&](int column) {
        return product.left + min(top + column, (product.left_width - 1) & ~3);
    };
    const auto right_at = [&](int column) {
        return product.right + min(side + column, (product.right_width - 1) & ~3);
    };
    if constexpr (kSumsOnTensorCores) {
        const int left = left_at(4 * g), right = right_at(4 * g);
        float large[2][4][4] = {}, small[2][4][4] = {};
        // Eight lines are a product. Each is read two products before its turn.
        Quad a[3][2], b[3][2];
        const auto fetch = [&](int into, int first) {
            UNROLLED(half, 2) {
                const T* const line = sheet.line(min(first + t + 4 * half, lines - 1));
                a[into][half] = quad_at(line + left), b[into][half] = quad_at(line + right);
            }
        };
        fetch(0, 0), fetch(1, 8);
#pragma unroll 1
        for (int first = 0; first < lines; first += 24) {
            UNROLLED(k, 3) {
                fetch((k + 2) % 3, first + 8 * k + 16);
                UNROLLED(half, 2) {
                    if (first + 8 * k + t + 4 * half >= lines) a[k][half] = b[k][half] = Quad{};
                }
                const T *const a0 = a[k][0].at, *const a1 = a[k][1].at;
                const Split<4> x[2] = {
                    Split<4>(float(a0[0]), float(a0[1]), float(a1[0]), float(a1[1])),
                    Split<4>(float(a0[2]), float(a0[3]), float(a1[2]), float(a1[3]))};
                UNROLLED(n, 4) {
                    const Split<2> y(float(b[k][0].at[n]), float(b[k][1].at[n]));
                    UNROLLED(m, 2) mma(small[m][n], x[m].whole, y.low);
                    UNROLLED(m, 2) mma(large[m][n], x[m].whole, y.whole);
                    UNROLLED(m, 2) mma(small[m][n], x[m].low, y.whole);
                }
            }
        }
        UNROLLED(m, 2) UNROLLED(n, 4) UNROLLED(e, 4) {
            sums[2 * m + e / 2][e % 2].at[n] = join_products(large[m][n][e], small[m][n][e]);
        }
    } else {
        const int left = left_at(4 * g), right[2] = {right_at(8 * t), right_at(8 * t + 4)};
#pragma unroll 4
        for (int index = 0; index < lines; ++index) {
            const Quad a = quad_at(sheet.line(index) + left);
            UNROLLED(half, 2) {
                const Quad b = quad_at(sheet.line(index) + right[half]);
                UNROLLED(i, 4) UNROLLED(j, 4) {
                    sums[i][half].at[j] = fma(a.at[i], b.at[j], sums[i][half].at[j]);
                }
            }
        }
    }
}

// Products for the same weight have the same turn, so the same thread adds them, in order.
template <int Count>
INLINE void add_products(const Sheet& sheet, const OuterProduct (&products)[Count], T* sums) {
    const int warps = blockDim.x / 32, warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll 1
    for (int index = 0; index < Count; ++index) {
        const OuterProduct product = products[index];
        const int across = divide_up(product.right_width, 32);
        const int tiles = divide_up(product.left_width, 32) * across;
        const int pitch = round_up(product.right_width, 4);
#pragma unroll 1
        for (int tile = (warp + warps - product.turn % warps) % warps; tile < tiles;
             tile += warps) {
            const int top = tile / across * 32, side = tile % across * 32;
            Quad found[4][2] = {};
            multiply_lines(sheet, product, top, side, found);
            Quad* places[4][2];
            UNROLLED(i, 4) UNROLLED(half, 2) {
                const int row = top + 4 * g + i, column = side + 8 * t + 4 * half;
                places[i][half] =
                    row < product.left_width && column < pitch
                        ? reinterpret_cast<Quad*>(sums + product.target + row * pitch + column)
                        : nullptr;
                if (places[i][half]) add_to(found[i][half], *places[i][half]);
            }
            UNROLLED(i, 4) UNROLLED(half, 2) {
                if (places[i][half]) *places[i][half] = found[i][half];
            }
        }
    }
}

// For a table that rows share: sums[step] += that step's lines, from the column `start` on.
template <int Width>
INLINE void add_rows(const Sheet& sheet, int steps, int start, const Array& sums) {
    constexpr int kQuads = divide_up(Width, 4);
    for (int item = threadIdx.x; item < steps * kQuads; item += blockDim.x) {
        const int step = item / kQuads, column = item % kQuads * 4;
        Quad& target = *reinterpret_cast<Quad*>(sums.data + step * sums.step + column);
        Quad total = target;
#pragma unroll 1
        for (int first = 0; first < sheet.rows; first += 8) {
            Quad terms[8] = {};
            UNROLLED(k, 8) {
                if (first + k < sheet.rows)
                    terms[k] = quad_at(sheet.line(step, first + k) + start + column);
            }
            UNROLLED(k, 8) add_to(total, terms[k]);
        }
        target = total;
    }
}

// Where an array has an entry for each row, the block has that part of the gradient to itself.
template <int Width>
INLINE Array own_rows(const Task& task, const Team& team, int gradient, int first_step) {
    const int64 step = int64(task.batch) * Width;
    return {task.gradients[gradient].data + first_step * step + team.base * Width, step, Width};
}

// visit(row, column)
template <int Width, class Visit>
INLINE void for_each_entry(int rows, Visit visit) {
    for (int item = threadIdx.x; item < rows * Width; item += blockDim.x)
        visit(item / Width, item % Width);
}

template <int Width>
INLINE void clear_rows(const Task& task, const Team& team, int gradient) {
    const Array rows = own_rows<Width>(task, team, gradient, 0);
    for_each_entry<Width>(team.count, [&](int row, int column) {
        for (int step = 0; step < task.gradients[gradient].steps; ++step)
            rows.data[step * rows.step + row * Width + column] = 0;
    });
}

template <int Width>
INLINE void add_lines(const Sheet& sheet, int steps, int start, const Array& gradient) {
    for_each_entry<Width>(sheet.rows, [&](int row, int column) {
        for (int step = 0; step < steps; ++step) {
            gradient.data[step * gradient.step + row * Width + column] +=
                sheet.line(step, row)[start + column];
        }
    });
}

template <int Width>
INLINE void add_to_knots(const Sheet& sheet, int start, int first_step, const Array& knots,
                         const Array& basis, int term, const Array& gradient) {
    for_each_entry<Width>(sheet.rows, [&](int row, int column) {
        for (int step = 0; step < sheet.steps; ++step) {
            const int knot = load_index(knots.data, first_step + step);
            gradient.data[knot * gradient.step + row * Width + column] +=
                __ldg(basis.data + (first_step + step) * basis.step + term) *
                sheet.line(step, row)[start + column];
        }
    });
}

template <int LeftWidth, int RightWidth>
INLINE void add_row_products(const Sheet& sheet, int left, int right, const Array& gradient) {
    for_each_entry<LeftWidth * RightWidth>(sheet.rows, [&](int row, int entry) {
        T total = 0;
#pragma unroll 8
        for (int step = 0; step < sheet.steps; ++step) {
            const T* const line = sheet.line(step, row);
            total = fma(line[left + entry / RightWidth], line[right + entry % RightWidth], total);
        }
        gradient.data[row * gradient.row + entry] += total;
    });
}

// Every thread reads every index, and adds those that fall to it. `gradient` may be shared by rows.
template <int Width, int Length, bool PerStep>
INLINE void add_taken(const Sheet& sheet, int cotangent, int index, const Array& gradient) {
    for (int step = 0; step < sheet.steps; ++step) {
        for (int item = 0; item < sheet.rows * Width; ++item) {
            const int row = item / Width;
            const T* const entry = sheet.line(step, row) + item % Width;
            const T at = entry[index];
            if (at >= 0 && at < Length && unsigned(at) % blockDim.x == threadIdx.x)
                gradient.data[PerStep * step * gradient.step + row * gradient.row + int(at)] +=
                    entry[cotangent];
        }
    }
}

// A gradient among the blocks' sums. Its rows are padded to whole Quads there.
struct Total {
    int gradient, offset, width;
};

// The total that holds this offset: the last to start at or before it.
template <int Count>
INLINE Total total_at(const Total (&totals)[Count], int first, int end, int offset) {
    while (end - first > 1) {
        const int middle = (first + end) / 2;
        (totals[middle].offset <= offset ? first : end) = middle;
    }
    return totals[first];
}

// `totals` lists the kFixedTotals that have no axis of steps, and then the others.
template <int Count>
INLINE void add_blocks(const Task& task, const Total (&totals)[Count], int64 first, int64 stride) {
    const int64 size = kFixedSums + int64(task.stop - task.start) * kSumsPerStep;
    for (int64 at = 4 * first; at < size; at += 4 * stride) {
        const bool is_fixed = at < kFixedSums;
        constexpr int kPitch = kSumsPerStep ? kSumsPerStep : 1;
        const int offset = is_fixed ? at : (at - kFixedSums) % kPitch;
        const Total total = is_fixed ? total_at(totals, 0, kFixedTotals, offset)
                                     : total_at(totals, kFixedTotals, Count, offset);
        const int pitch = round_up(total.width, 4), column = (offset - total.offset) % pitch;
        Quad sum = {};
#pragma unroll 8
        for (int block = 0; block < task.blocks; ++block)
            add_to(sum, quad_at(task.scratch + block * task.scratch_stride + at));
        const int64 row =
            is_fixed ? (offset - total.offset) / pitch : task.start + (at - kFixedSums) / kPitch;
        const Gradient& gradient = task.gradients[total.gradient];
        UNROLLED(e, 4) {
            if (column + e < total.width)
                gradient.data[row * gradient.row + column + e] = sum.at[e];
        }
    }
}
