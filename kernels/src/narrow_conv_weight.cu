// The gradients of a narrow Conv1d's weight and bias:
//
//   weight[o, i, k] = Σ gradient[n, o, t] · input[n, i, t + origin + k · tap_step]
//   bias[o]         = Σ gradient[n, o, t]
//
// The tiles are dealt out to `parts` blocks for each patch of `OUT_ROWS` by `IN_ROWS` channels. Each
// warp sums the whole patch over its share of every tile, the block adds up its warps in order, and
// a second launch adds up the parts in order.
//
// Needs what `narrow_conv.cuh` lists. It is never `SKEWED`, and `OUT_ROWS` is at most 32.

struct Arguments {
    Signal input;
    Signal gradient;
    i64 origin;
    i64 tap_step;
    u64 tiles_across;
    u64 tiles;
    // [parts, WEIGHTS + OUTPUTS]
    f32* partial_sums;
    u64 parts;
    f32* weight;
    i64 weight_strides[3];
    // Or null.
    f32* bias;
};

constexpr int WEIGHTS = OUTPUTS * INPUTS * TAPS;
// Eight rows of four floats cover the banks once.
constexpr int PITCH = TILE + 4;
// A stage is a panel of the gradient, and then one of the input for each tap. The rows of those are
// the patch's columns; one more column holds the bias.
constexpr int COLUMNS = TAPS * IN_ROWS;
constexpr int STAGE_FLOATS = (OUT_ROWS + COLUMNS) * PITCH;
constexpr int SHARE = TILE / WARPS;

typedef Panel<OUT_ROWS, PITCH, OUTPUTS> Gradients;
typedef Panel<IN_ROWS, PITCH, INPUTS> Inputs;

// In f32 a lane takes every fourth row and every eighth column, four positions at a time. Lanes 1
// apart share their rows and lanes 2 apart their columns, which halves the cost of a 16-byte read.
struct PlainSums {
    static constexpr int DOWN = OUT_ROWS / 4, ACROSS = COLUMNS / 8;

    f32 sums[DOWN][ACROSS] = {};
    f32 bias = 0;
    const int lane = threadIdx.x % WARP;
    const int first_row = (lane >> 1 & 1) | (lane >> 3 & 2), first_column = (lane & 1) | (lane >> 1 & 6);

    template <typename Tap> DEVICE void add(const Gradients& gradients, Tap tap) {
#pragma unroll 2
        for (int step = 0; step < SHARE; step += 4) {
            const int t = threadIdx.x / WARP * SHARE + step;
            f32 dy[DOWN][4], x[4], own[4];
            UNROLL for (int i = 0; i < DOWN; i++) read<4>(dy[i], gradients.row(first_row + 4 * i) + t);
            UNROLL for (int j = 0; j < ACROSS; j++) {
                read<4>(x, tap(8 * j / IN_ROWS).row(8 * j % IN_ROWS + first_column) + t);
                // Even registers and then odd ones, so that a sum changes its bank less often.
                UNROLL for (int turn = 0; turn < 4; turn++) {
                    const int k = turn % 2 * 2 + turn / 2;
                    UNROLL for (int i = 0; i < DOWN; i++) sums[i][j] = fmaf(dy[i][k], x[k], sums[i][j]);
                }
            }
            read<4>(own, gradients.row(lane % OUT_ROWS) + t);
            bias += (own[0] + own[1]) + (own[2] + own[3]);
        }
    }

    // Calls `visit(row, column, sum)` once for each of the warp's sums.
    template <typename Visit> DEVICE void each(Visit visit) {
        UNROLL for (int i = 0; i < DOWN; i++) {
            UNROLL for (int j = 0; j < ACROSS; j++) visit(first_row + 4 * i, first_column + 8 * j, sums[i][j]);
        }
        if (lane < OUT_ROWS) visit(lane, COLUMNS, bias);
    }
};

// In TF32 positions are the inner axis of `mma`. The bias is summed before rounding.
struct TensorSums {
    static constexpr int DOWN = (OUT_ROWS + 15) / 16, ACROSS = COLUMNS / 8;

    f32 sums[DOWN][ACROSS][4] = {};
    f32 biases[2 * DOWN] = {};
    const int g = threadIdx.x % WARP / 4, q = threadIdx.x % 4;

    template <typename Tap> DEVICE void add(const Gradients& gradients, Tap tap) {
        UNROLL for (int step = 0; step < SHARE; step += 8) {
            const int t = threadIdx.x / WARP * SHARE + step + q;
            u32 dy[DOWN][4];
            UNROLL for (int i = 0; i < 2 * DOWN; i++) {
                const f32* row = gradients.row(8 * i + g) + t;
                biases[i] += row[0] + row[4];
                dy[i / 2][i % 2] = to_tf32(row[0]), dy[i / 2][i % 2 + 2] = to_tf32(row[4]);
            }
            UNROLL for (int j = 0; j < ACROSS; j++) {
                const f32* row = tap(8 * j / IN_ROWS).row(8 * j % IN_ROWS + g) + t;
                const u32 x[2] = {to_tf32(row[0]), to_tf32(row[4])};
                UNROLL for (int i = 0; i < DOWN; i++) mma(sums[i][j], dy[i], x);
            }
        }
    }

    template <typename Visit> DEVICE void each(Visit visit) {
        UNROLL for (int i = 0; i < 2 * DOWN; i++) {
            UNROLL for (int j = 0; j < 2 * ACROSS; j++) visit(8 * i + g, j / 2 * 8 + 2 * q + j % 2, sums[i / 2][j / 2][i % 2 * 2 + j % 2]);
            f32 bias = biases[i];
            bias += __shfl_xor_sync(WHOLE_WARP, bias, 1);
            bias += __shfl_xor_sync(WHOLE_WARP, bias, 2);
            if (q == 0) visit(8 * i + g, COLUMNS, bias);
        }
    }
};

template <typename Sums> DEVICE void correlate(const Arguments& arguments) {
    const Signal &input = arguments.input, &gradient = arguments.gradient;
    // Blocks that read the same tiles are neighbours, so that they run together.
    const int first_input = blockIdx.x % IN_PANELS * IN_ROWS, first_output = blockIdx.x / IN_PANELS % OUT_PANELS * OUT_ROWS;
    const u32 part = blockIdx.x / (IN_PANELS * OUT_PANELS), parts = arguments.parts;

    const u32 tiles = visits(part, parts, arguments.tiles);
    Walk walk(part, parts, arguments.tiles_across);
    const auto shift = [&](int tap) { return arguments.origin + tap * arguments.tap_step; };
    const auto tap_floats = [](int stage, int tap) { return shared + stage * STAGE_FLOATS + (OUT_ROWS + tap * IN_ROWS) * PITCH; };
    Pipeline pipeline(tiles, [&, ahead = walk](int stage) mutable {
        Gradients::fetch(shared + stage * STAGE_FLOATS, gradient, ahead.batch, first_output, ahead.position(), gradient.length);
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            // An infinity that this tap never reaches must not meet the zeros after the gradient.
            const i64 end = min(input.length, gradient.length + shift(tap));
            Inputs::fetch(tap_floats(stage, tap), input, ahead.batch, first_input, ahead.position() + shift(tap), end);
        }
        ahead.advance();
    });

    Sums sums;
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; tile++, walk.advance()) {
        const int stage = pipeline.next();
        sums.add(Gradients(shared + stage * STAGE_FLOATS, gradient, gradient.at(walk.batch, 0, 0)),
                 [&](int tap) { return Inputs(tap_floats(stage, tap), input, input.at(walk.batch, 0, shift(tap))); });
    }

#pragma unroll 1
    for (u32 warp = 0; warp < WARPS; warp++) {
        __syncthreads();
        if (threadIdx.x / WARP != warp) continue;
        sums.each([&](int row, int column, f32 sum) {
            f32& total = shared[row * (COLUMNS + 1) + column];
            total = warp == 0 ? sum : total + sum;
        });
    }
    __syncthreads();

    f32* const partial = arguments.partial_sums + (u64)part * (WEIGHTS + OUTPUTS);
    for (int i = threadIdx.x; i < OUT_ROWS * (COLUMNS + 1); i += THREADS) {
        const int output = first_output + Gradients::channel_of(i / (COLUMNS + 1)), column = i % (COLUMNS + 1);
        const int channel = first_input + Inputs::channel_of(column % IN_ROWS);
        if (output >= OUTPUTS) continue;
        if (column < COLUMNS && channel < INPUTS) partial[(output * INPUTS + channel) * TAPS + column / IN_ROWS] = shared[i];
        if (column == COLUMNS && first_input == 0) partial[WEIGHTS + output] = shared[i];
    }
}

KERNEL(narrow_conv_weight, Arguments, THREADS, RESIDENT) {
    if constexpr (TF32) {
        correlate<TensorSums>(arguments);
    } else {
        correlate<PlainSums>(arguments);
    }
}

// A block takes 32 sums, and each of its 32 warps every 32nd part.
KERNEL(narrow_conv_fold, Arguments, WARP * WARP) {
    __shared__ f32 totals[WARP][WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, i = blockIdx.x * WARP + lane;
    f32 total = 0;
    if (i < WEIGHTS + OUTPUTS) {
#pragma unroll 8
        for (u32 part = warp; part < (u32)arguments.parts; part += WARP) total += arguments.partial_sums[part * (WEIGHTS + OUTPUTS) + i];
    }
    totals[warp][lane] = total;
    __syncthreads();
    if (warp != 0) return;
    for (int other = 1; other < WARP; other++) total += totals[other][lane];
    const i64* strides = arguments.weight_strides;
    if (i < WEIGHTS) {
        arguments.weight[i / (INPUTS * TAPS) * strides[0] + i / TAPS % INPUTS * strides[1] + i % TAPS * strides[2]] = total;
    } else if (i < WEIGHTS + OUTPUTS && arguments.bias) {
        arguments.bias[i - WEIGHTS] = total;
    }
}
