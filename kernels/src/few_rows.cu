// output[m, n] (+)= a[m, k] · b[k, n] (+ bias), for a few rows and a large `b`, as when a small batch
// meets a wide layer. The library would pad the rows to 64, and cut `k` up to fill the card. Here a
// block takes all the rows and all of `k` for 32 columns, so it reads its part of `b` once, as a stream.
// Its warps share out each stretch of `k`, and add up their sums in order at the end. Needs
//   ROWS       `m`, rounded up to a multiple of 4, or of 8 for TF32
//   TF32       whether to multiply on tensor cores
//   ALONG_K    whether `b` lies along `k`, as `a` does, or else along `n`

constexpr int THREADS = 256, WARPS = THREADS / WARP, COLUMNS = 32, STRETCH = 128, STAGES = 4;
// These keep a warp's reads in different banks.
constexpr int PITCH = STRETCH + (TF32 ? 16 : 4), PITCH_ALONG_N = COLUMNS + 8, SUMS_PITCH = COLUMNS + 4;
constexpr int STAGE_FLOATS = ROWS * PITCH + STRETCH * PITCH_ALONG_N;

// A factor's lines start at multiples of 16 bytes, and are whole multiples of it.
struct Matrix {
    f32* at;
    u64 pitch;

    DEVICE f32* address(u32 line, u32 place) const { return at + line * pitch + place; }
};

struct Arguments {
    Matrix a, b, output;
    // May be null.
    const f32* bias;
    u32 m, n, k, accumulate;
};

// A stage holds a stretch of `a`, and then one of `b`. Lines of `b` are shuffled, so that those which a
// warp reads together are neighbours. A *piece* is 4 terms.
DEVICE int place_in_a(int row, int piece) { return row * PITCH + 4 * piece; }

// Of the first line of a square: a piece by the 4 columns from `4 * four` on.
DEVICE int place_in_b(int four, int piece) {
    return ROWS * PITCH + (ALONG_K ? four * PITCH + 4 * piece : (piece / 4 * 16 + piece % 4) * PITCH_ALONG_N + 4 * four);
}

constexpr int NEXT_LINE = ALONG_K ? 8 * PITCH : 4 * PITCH_ALONG_N, NEXT_FOUR = ALONG_K ? PITCH : 4, NEXT_PIECE = ALONG_K ? 4 : PITCH_ALONG_N;

DEVICE void read_square(f32 (&columns)[4][4], const f32* from) {
    UNROLL for (int i = 0; i < 4; i++) {
        f32 line[4];
        read<4>(line, from + i * NEXT_LINE);
        UNROLL for (int j = 0; j < 4; j++) (ALONG_K ? columns[i][j] : columns[j][i]) = line[j];
    }
}

// A thread's share of each stretch: a square of `b`, and a piece of every `WARPS`th row. For a column
// past the edge it takes the last. Its sums are not used, nor those of a row past the edge.
struct Copies {
    static constexpr int OF_A = (ROWS + WARPS - 1) / WARPS;

    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int four = ALONG_K ? warp : lane % 8, piece = ALONG_K ? lane : 4 * warp + lane / 8;
    const f32 *a[OF_A], *b[4];
    u32 term = 0;

    DEVICE explicit Copies(const Arguments& arguments) {
        UNROLL for (int i = 0; i < OF_A; i++) a[i] = opaque(arguments.a.address(i * WARPS + warp, 4 * lane));
        const u32 column = blockIdx.x * COLUMNS + 4 * four, n = arguments.n;
        UNROLL for (int i = 0; i < 4; i++) {
            b[i] = opaque(ALONG_K ? arguments.b.address(min(column + i, n - 1), 4 * piece) : arguments.b.address(4 * piece + i, min(column, n - 4)));
        }
    }

    DEVICE void start_next(const Arguments& arguments, f32* stage) {
        f32 *const to_a = stage + place_in_a(warp, lane), *const to_b = stage + place_in_b(four, piece);
        UNROLL for (int i = 0; i < 4; i++) start_copy<4>(to_b + i * NEXT_LINE, b[i] + term * (ALONG_K ? 1 : arguments.b.pitch), term + 4 * piece < arguments.k);
        UNROLL for (int i = 0; i < OF_A; i++) {
            if (i + 1 < OF_A || i * WARPS + warp < arguments.m) start_copy<4>(to_a + i * WARPS * PITCH, a[i] + term, term + 4 * lane < arguments.k);
        }
        term += STRETCH;
    }
};

// Each half of a warp has sums of its own. A lane takes every fourth row and 8 columns, and shares each
// read with a neighbour, which halves its cost.
struct PlainSums {
    static constexpr int SETS = 2 * WARPS, DOWN = ROWS / 4;

    f32 sums[DOWN][8] = {};
    const int set = threadIdx.x / 16, down = (threadIdx.x >> 1 & 1) | (threadIdx.x >> 2 & 2), across = (threadIdx.x & 1) | (threadIdx.x >> 1 & 2);

    DEVICE void add(const f32* stage) {
        const f32 *rows = stage + place_in_a(down, 2 * set), *columns = stage + place_in_b(across, 2 * set);
        f32 a[2][4], b[2][2][4][4];
        read<4>(a[0], rows);
        UNROLL for (int i = 0; i < 4; i++) read_square(b[i / 2][i % 2], columns + i / 2 * NEXT_PIECE + i % 2 * 4 * NEXT_FOUR);
        UNROLL for (int turn = 0; turn < 2 * DOWN; turn++) {
            const int i = turn / 2, piece = turn % 2, next = turn + 1;
            if (next < 2 * DOWN) read<4>(a[next % 2], rows + place_in_a(next / 2 * 4, next % 2));
            UNROLL for (int term = 0; term < 4; term++) {
                UNROLL for (int j = 0; j < 8; j++) sums[i][j] = fmaf(a[piece][term], b[piece][j / 4][j % 4][term], sums[i][j]);
            }
            // Keeps the compiler from mixing turns: an `fmaf` runs at full rate only if it reuses a register of the last.
            __syncwarp();
        }
    }

    // Without `+ 0.0f`, the wide stores would tie each sum to the register bank of its factors.
    DEVICE void store(f32* all) const {
        UNROLL for (int i = 0; i < DOWN; i++) {
            UNROLL for (int j = 0; j < 8; j++) all[(set * ROWS + down + 4 * i) * SUMS_PITCH + 4 * across + j / 4 * 16 + j % 4] = sums[i][j] + 0.0f;
        }
    }
};

// `b` is the left factor of `mma`, so that rows come in eights. Any order of the terms gives a product.
struct TensorSums {
    static constexpr int SETS = WARPS;

    f32 sums[(ROWS + 7) / 8][2][4] = {};
    const int set = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, q = threadIdx.x % 4;

    DEVICE void add(const f32* stage) {
        const f32* rows = stage + place_in_a(g, 4 * set + q);
        f32 b[4][4], a[4];
        u32 left[2][2][4];
        read_square(b, stage + place_in_b(g, 4 * set + q));
        UNROLL for (int i = 0; i < 16; i++) left[i / 8][i / 4 % 2][i % 4] = to_tf32(b[i / 8 * 2 + i % 2][i / 2 % 4]);
        UNROLL for (int i = 0; i < ROWS / 8; i++) {
            read<4>(a, rows + 8 * i * PITCH);
            UNROLL for (int step = 0; step < 2; step++) {
                const u32 right[2] = {to_tf32(a[2 * step]), to_tf32(a[2 * step + 1])};
                UNROLL for (int half = 0; half < 2; half++) mma(sums[i][half], left[half][step], right);
            }
        }
    }

    DEVICE void store(f32* all) const {
        UNROLL for (int i = 0; i < ROWS / 8; i++) {
            UNROLL for (int j = 0; j < 8; j++) all[(set * ROWS + 8 * i + 2 * q + j % 2) * SUMS_PITCH + 4 * g + j / 2] = sums[i][j / 4][j % 4];
        }
    }
};

template <typename Sums> DEVICE void multiply(const Arguments& arguments) {
    Copies copies(arguments);
    const auto fetch = [&](u32 stretch) {
        if (copies.term < arguments.k) copies.start_next(arguments, shared + stretch % STAGES * STAGE_FLOATS);
        close_copies();
    };
    const u32 lane = threadIdx.x % WARP, column = blockIdx.x * COLUMNS + lane;
    const f32 bias = arguments.bias && column < arguments.n ? arguments.bias[column] : 0.0f;
    Sums sums;
#pragma unroll 1
    for (int stretch = 0; stretch < STAGES - 1; stretch++) fetch(stretch);
#pragma unroll 1
    for (u32 stretch = 0; stretch * STRETCH < arguments.k; stretch++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(stretch + STAGES - 1);
        sums.add(shared + stretch % STAGES * STAGE_FLOATS);
    }
    __syncthreads();
    sums.store(shared);
    __syncthreads();

    UNROLL for (int first = 0; first < ROWS; first += WARPS) {
        const u32 row = first + threadIdx.x / WARP;
        if (row >= arguments.m || column >= arguments.n) return;
        f32& output = *arguments.output.address(row, column);
        f32 sum = 0.0f;
        UNROLL for (int set = 0; set < Sums::SETS; set++) sum += shared[(set * ROWS + row) * SUMS_PITCH + lane];
        output = sum + (arguments.accumulate ? output : 0.0f) + bias;
    }
}

KERNEL(few_rows, Arguments, THREADS, 1) {
    if constexpr (TF32) {
        multiply<TensorSums>(arguments);
    } else {
        multiply<PlainSums>(arguments);
    }
}
