// A narrow Conv1d and, with the weight transposed and the taps walking backwards, its input's gradient:
//
//   output[n, o, t] = bias[o] + Σ weight[o, i, k] · input[n, i, t + origin + k · tap_step]
//
// A block keeps the weights of `OUT_ROWS` outputs in shared memory and walks over tiles. Each tap
// fetches its own panels, which the L2 cache serves, so the dilation does not matter.
//
// Needs what `narrow_conv.cuh` lists, and
//   THREAD_ROWS    the outputs that a thread sums in f32
//   RESTAGED       whether results pass through shared memory, to leave in aligned lines

struct Arguments {
    Signal input;
    Signal output;
    const T* weight;
    i64 weight_strides[3];
    // Or null.
    const f32* bias;
    i64 origin;
    i64 tap_step;
    u64 tiles_across;
    u64 tiles;
};

// Four rows of eight floats cover the banks once.
constexpr int PITCH = TILE + 8;
constexpr int STAGE_FLOATS = IN_ROWS * PITCH;
// A tile's sum is made of this many panels: every tap of the first channels, then of the next.
constexpr int TERMS = IN_PANELS * TAPS;
constexpr int TERM_WEIGHTS = IN_ROWS * OUT_ROWS;

typedef Panel<IN_ROWS, PITCH, INPUTS> Inputs;

// In f32 a warp takes every `GROUPS`th output, and a lane every 32nd run of positions. All lanes
// read the same weights.
struct PlainSums {
    static constexpr int GROUPS = OUT_ROWS / THREAD_ROWS, COLUMNS = TILE * GROUPS / THREADS, RUN = SKEWED ? 1 : 4;

    f32 sums[THREAD_ROWS][COLUMNS];
    const int group = threadIdx.x / WARP % GROUPS;
    const int first_column = threadIdx.x / WARP / GROUPS * WARP * COLUMNS + threadIdx.x % WARP * RUN;

    static DEVICE int weight_place(int row, int output) { return row * OUT_ROWS + output % GROUPS * THREAD_ROWS + output / GROUPS; }

    DEVICE void add(const Inputs& inputs, const f32* weights) {
        UNROLL for (int row = 0; row < IN_ROWS; row++) {
            if (Inputs::channel_of(row) >= INPUTS) continue;
            f32 x[COLUMNS], w[THREAD_ROWS];
            read<RUN>(x, inputs.row(row) + first_column, WARP * RUN);
            read<4>(w, weights + row * OUT_ROWS + group * THREAD_ROWS);
            // To and fro, so that each product shares an operand with the last and saves a register read.
            UNROLL for (int j = 0; j < COLUMNS; j++) {
                UNROLL for (int step = 0; step < THREAD_ROWS; step++) {
                    const int i = j % 2 == 0 ? step : THREAD_ROWS - 1 - step;
                    sums[i][j] = fmaf(w[i], x[j], sums[i][j]);
                }
            }
        }
    }

    // Calls `visit(output, column, sum)` for this thread's sums of outputs [from, to).
    template <typename Visit> DEVICE void each(int from, int to, Visit visit) {
        UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
            if (i * GROUPS < from || i * GROUPS >= to) continue;
            UNROLL for (int j = 0; j < COLUMNS; j++) visit(i * GROUPS + group, first_column + j / RUN * WARP * RUN + j % RUN, sums[i][j]);
        }
    }
};

// In TF32 a warp takes all outputs over its share of the tile. The weights lie as `mma` wants them.
struct TensorSums {
    static constexpr int DOWN = (OUT_ROWS + 15) / 16, ACROSS = TILE / WARPS / 8;

    f32 sums[DOWN][ACROSS][4];
    const int g = threadIdx.x % WARP / 4, q = threadIdx.x % 4;
    const int first_column = threadIdx.x / WARP * ACROSS * 8;

    static DEVICE int weight_place(int row, int output) {
        const int fragment = row / 8 * DOWN + output / 16, lane = output % 8 * 4 + row % 4;
        return (fragment * WARP + lane) * 4 + row / 4 % 2 * 2 + output / 8 % 2;
    }

    DEVICE void add(const Inputs& inputs, const f32* weights) {
        UNROLL for (int row = 0; row < IN_ROWS; row += 8) {
            u32 w[DOWN][4];
            UNROLL for (int i = 0; i < DOWN; i++) {
                const float4 four = ((const float4*)weights)[(row / 8 * DOWN + i) * WARP + threadIdx.x % WARP];
                w[i][0] = to_tf32(four.x), w[i][1] = to_tf32(four.y), w[i][2] = to_tf32(four.z), w[i][3] = to_tf32(four.w);
            }
            const f32 *upper = inputs.row(row + q) + first_column + g, *lower = inputs.row(row + q + 4) + first_column + g;
            UNROLL for (int j = 0; j < ACROSS; j++) {
                const u32 x[2] = {to_tf32(upper[8 * j]), to_tf32(lower[8 * j])};
                UNROLL for (int i = 0; i < DOWN; i++) mma(sums[i][j], w[i], x);
            }
        }
    }

    template <typename Visit> DEVICE void each(int from, int to, Visit visit) {
        UNROLL for (int i = 0; i < 2 * DOWN; i++) {
            if (8 * i < from || 8 * i >= to) continue;
            UNROLL for (int j = 0; j < 2 * ACROSS; j++) {
                visit(8 * i + g, first_column + j / 2 * 8 + 2 * q + j % 2, sums[i / 2][j / 2][i % 2 * 2 + j % 2]);
            }
        }
    }
};

// Writes the first `rows` by `columns` of a tile's sums. `spare` is a stage that has been used.
template <typename Sums> DEVICE void store(Sums& sums, T* corner, i64 stride, int rows, int columns, f32* spare) {
    if constexpr (RESTAGED) {
        UNROLL for (int first = 0; first < OUT_ROWS; first += IN_ROWS) {
            __syncthreads();
            sums.each(first, first + IN_ROWS, [&](int row, int column, f32 sum) { spare[(row - first) * PITCH + column] = sum; });
            __syncthreads();
            for (int row = threadIdx.x / WARP; row < IN_ROWS && first + row < rows; row += WARPS) {
                T* to = corner + (first + row) * stride;
                const f32* from = spare + row * PITCH;
                if (columns < TILE) {
#pragma unroll 1
                    for (int column = threadIdx.x % WARP; column < columns; column += WARP) to[column] = from[column];
                    continue;
                }
                // Start at the row's first whole line of 32 elements; the last store wraps round.
                const u32 start = (0 - (u32)(u64)to / (u32)sizeof(T)) % WARP + threadIdx.x % WARP, last = (start + TILE - WARP) % TILE;
                UNROLL for (int j = 0; j < TILE - WARP; j += WARP) (to + start)[j] = (from + start)[j];
                to[last] = from[last];
            }
        }
    } else if (rows == OUT_ROWS && columns == TILE) {
        sums.each(0, OUT_ROWS, [&](int row, int column, f32 sum) { corner[row * stride + column] = sum; });
    } else {
        sums.each(0, OUT_ROWS, [&](int row, int column, f32 sum) {
            if (row < rows && column < columns) corner[row * stride + column] = sum;
        });
    }
}

template <typename Sums> DEVICE void convolve(const Arguments& arguments) {
    const Signal &input = arguments.input, &output = arguments.output;
    f32* const weights = shared + STAGES * STAGE_FLOATS;
    f32* const biases = weights + TERMS * TERM_WEIGHTS;
    // Blocks that read the same tiles are neighbours, so that they run together.
    const int first_output = blockIdx.x % OUT_PANELS * OUT_ROWS;
    const int rows = OUTPUTS % OUT_ROWS == 0 ? OUT_ROWS : min(OUT_ROWS, OUTPUTS - first_output);
    const u32 first_tile = blockIdx.x / OUT_PANELS, walkers = gridDim.x / OUT_PANELS;

    // These arrive with the first panel.
    for (u32 i = threadIdx.x; i < TERMS * TERM_WEIGHTS; i += THREADS) {
        const int row = i % IN_ROWS, term = i / IN_ROWS % TERMS, o = i / IN_ROWS / TERMS;
        const int channel = term / TAPS * IN_ROWS + Inputs::channel_of(row);
        const bool present = o < rows && channel < INPUTS;
        const i64* strides = arguments.weight_strides;
        const i64 offset = (first_output + o) * strides[0] + channel * strides[1] + term % TAPS * strides[2];
        start_copy<1>(weights + term * TERM_WEIGHTS + Sums::weight_place(row, o), arguments.weight + (present ? offset : 0), present);
    }
    if (threadIdx.x < OUT_ROWS) {
        biases[threadIdx.x] = arguments.bias && (int)threadIdx.x < rows ? arguments.bias[first_output + threadIdx.x] : 0;
    }
    __syncthreads();

    const u32 tiles = visits(first_tile, walkers, arguments.tiles);
    Walk walk(first_tile, walkers, arguments.tiles_across);
    const auto shift = [&](u32 term) { return arguments.origin + term % TAPS * arguments.tap_step; };
    Pipeline pipeline(tiles * TERMS, [&, ahead = walk, term = 0u](int stage) mutable {
        const i64 position = ahead.position() + shift(term);
        Inputs::fetch(shared + stage * STAGE_FLOATS, input, ahead.batch, term / TAPS * IN_ROWS, position, input.length);
        if (++term == TERMS) term = 0, ahead.advance();
    });

    for (u32 tile = 0; tile < tiles; tile++, walk.advance()) {
        Sums sums;
        sums.each(0, OUT_ROWS, [&](int row, int, f32& sum) { sum = biases[row]; });
        f32* floats;
#pragma unroll 1
        for (u32 term = 0; term < TERMS; term++) {
            floats = shared + pipeline.next() * STAGE_FLOATS;
            sums.add(Inputs(floats, input, input.at(walk.batch, 0, shift(term))), weights + term * TERM_WEIGHTS);
        }
        const int columns = min((i64)TILE, output.length - walk.position());
        store(sums, output.at(walk.batch, first_output, walk.position()), output.channel_stride, rows, columns, floats);
    }
}

KERNEL(narrow_conv, Arguments, THREADS, RESIDENT) {
    if constexpr (TF32) {
        convolve<TensorSums>(arguments);
    } else {
        convolve<PlainSums>(arguments);
    }
}
