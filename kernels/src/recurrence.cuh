// The product of a recurrent step, with weights that stay in registers from one step to the next.
//
// Rows of a batch never meet, so a *team* of blocks takes a few. Each block of it holds the weights
// of `UNITS` hidden units, and has to see what all the others made of those rows in the step before.
// So each step they *publish* it to global memory, and wait for one another. Needs
//   T                  f32 or bf16: the type of the factors
//   HIDDEN, GATES      the weight is [GATES * HIDDEN, HIDDEN]
//   BACKWARD           whether to multiply the gates' gradients by it, or else `h` by its transpose
//   TENSOR_CORES       whether to multiply on them
//   CELLS              a team has up to 16 times this many rows, so a thread has this many cells
//   SLICE              the 4-byte words of a published row that one warp multiplies
//   STAGES             the tiles of 8 rows that a warp fetches ahead

constexpr int THREADS = 256, WARPS = THREADS / WARP, UNITS = 16, TILE = 8, MAX_ROWS = 16 * CELLS, TILES = MAX_ROWS / TILE;
constexpr int TEAM = (HIDDEN + UNITS - 1) / UNITS, PADDED = TEAM * UNITS;
// A published row has this many numbers for each unit, and a block's product has that many.
constexpr int PUBLISHED = BACKWARD ? GATES : 1, RESULTS = BACKWARD ? 1 : GATES;
constexpr int TERMS = PUBLISHED * PADDED, COLUMNS = RESULTS * UNITS;
constexpr int TERMS_A_WORD = 4 / sizeof(T), WORDS = TERMS / TERMS_A_WORD;
// A lane reads 16 bytes at a time.
constexpr int PIECE = 4 * TERMS_A_WORD;
// Both keep a warp's accesses in different banks.
constexpr int TILE_PITCH = SLICE | 16, SUMS_PITCH = COLUMNS + 4;
// Shared memory holds each warp's stages, and then each warp's sums.
constexpr int STAGE = TILE * TILE_PITCH, FIRST_SUM = WARPS * STAGES * STAGE;

// Fills `to` from a row of the weight, with zeros past its edges.
template <int COUNT> DEVICE void read_weights(T (&to)[COUNT], const T* weight, int gate, int unit, int column) {
    struct alignas(COUNT * sizeof(T)) Run { T values[COUNT]; };
    const T* from = weight + (gate * HIDDEN + unit) * HIDDEN + column;
    const bool has_row = gate < GATES && unit < HIDDEN;
    Run run = {};
    if constexpr (HIDDEN % COUNT == 0) {
        if (has_row && column < HIDDEN) run = *(const Run*)from;
    } else {
        UNROLL for (int i = 0; i < COUNT; i++) if (has_row && column + i < HIDDEN) run.values[i] = from[i];
    }
    UNROLL for (int i = 0; i < COUNT; i++) to[i] = run.values[i];
}

// The weights by which one piece of a published row, at `word` of the warp's slice, goes to some columns.
template <int COUNT> DEVICE void read_patch(T (&patch)[COUNT][PIECE], const T* weight, int column, int word) {
    const int first_unit = blockIdx.x % TEAM * UNITS, term = (threadIdx.x / WARP * SLICE + word) * TERMS_A_WORD;
    if constexpr (BACKWARD) {
        constexpr int RUN = COUNT < 4 ? COUNT : 4;
        UNROLL for (int j = 0; j < PIECE; j++) {
            UNROLL for (int i = 0; i < COUNT; i += RUN) {
                T run[RUN];
                read_weights(run, weight, term / PADDED, term % PADDED + j, first_unit + column + i);
                UNROLL for (int k = 0; k < RUN; k++) patch[i + k][j] = run[k];
            }
        }
    } else {
        UNROLL for (int i = 0; i < COUNT; i++) read_weights(patch[i], weight, (column + i) / UNITS, first_unit + (column + i) % UNITS, term);
    }
}

DEVICE u32 word_of(const f32* terms) { return to_tf32(terms[0]); }
DEVICE u32 word_of(const bf16* terms) { return terms[0].bits | (u32)terms[1].bits << 16; }

// The weights are the left factor of `mma`, and a tile the right. Any order of the terms gives a
// product, so a lane takes whole pieces. Counted in words, TF32 and bf16 lie alike.
struct TensorWeights {
    static constexpr int PIECES = SLICE / 16;
    // With one tile of results, each `mma` would wait for the last.
    static constexpr int CHAINS = RESULTS == 1 ? 4 : 1;

    u32 words[RESULTS][2 * PIECES][4];
    const int g = threadIdx.x % WARP / 4, q = threadIdx.x % 4;

    DEVICE explicit TensorWeights(const T* weight) {
        UNROLL for (int i = 0; i < RESULTS; i++) {
            UNROLL for (int piece = 0; piece < PIECES; piece++) {
                T patch[2][PIECE];
                read_patch(patch, weight, 16 * i + 2 * g, 16 * piece + 4 * q);
                UNROLL for (int j = 0; j < 8; j++) words[i][2 * piece + j / 4][j % 4] = word_of(&patch[j % 2][j / 2 * TERMS_A_WORD]);
            }
        }
    }

    DEVICE void multiply(const f32* tile, int, f32* results) const {
        f32 sums[RESULTS][CHAINS][4] = {};
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            const uint4 four = *(const uint4*)(tile + g * TILE_PITCH + 16 * piece + 4 * q);
            const u32 halves[2][2] = {{four.x, four.y}, {four.z, four.w}};
            UNROLL for (int step = 2 * piece; step < 2 * piece + 2; step++) {
                UNROLL for (int i = 0; i < RESULTS; i++) mma<T>(sums[i][step % CHAINS], words[i][step], halves[step % 2]);
            }
        }
        UNROLL for (int i = 0; i < RESULTS; i++) {
            f32(&sum)[4] = sums[i][0];
            UNROLL for (int j = 4; j < 4 * CHAINS; j++) sum[j % 4] += sums[i][j / 4][j % 4];
            UNROLL for (int j = 0; j < 2; j++) *(float2*)(results + (2 * q + j) * SUMS_PITCH + 16 * i + 2 * g) = {sum[j], sum[j + 2]};
        }
    }
};

// In f32 a lane takes `OWN` columns and every `ALONG`th piece. Lanes then add up by trading half of
// their sums at a time. Each holds its columns in the order that puts the half to keep first.
struct PlainWeights {
    static constexpr int ACROSS = BACKWARD ? 2 : 8, ALONG = WARP / ACROSS, OWN = COLUMNS / ACROSS, PIECES = SLICE / (4 * ALONG);
    // The parts that trading can leave the columns in.
    static constexpr int PARTS = (OWN & -OWN) < ALONG ? (OWN & -OWN) : ALONG, KEPT = OWN / PARTS;
    static constexpr int ROWS_AT_ONCE = 2;

    T weights[TENSOR_CORES ? 1 : PIECES][OWN][PIECE];
    const int across = threadIdx.x % ACROSS, along = threadIdx.x % WARP / ACROSS;

    DEVICE explicit PlainWeights(const T* weight) {
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            auto& patch = weights[piece];
            read_patch(patch, weight, across * OWN, 4 * (piece * ALONG + along));
            UNROLL for (int bit = 1; bit < PARTS; bit *= 2) {
                UNROLL for (int i = 0; i < OWN; i++) {
                    UNROLL for (int j = 0; j < PIECE && !(i / KEPT & bit); j++) {
                        const T low = patch[i][j], high = patch[i + bit * KEPT][j];
                        patch[i][j] = along & bit ? high : low, patch[i + bit * KEPT][j] = along & bit ? low : high;
                    }
                }
            }
        }
    }

    // Rows are added up in the loop's next pass. In their own, the compiler would reorder the `fmaf`s to
    // hurry some sums on, and one runs at full rate only if it reuses a register of the last.
    DEVICE void multiply(const f32* tile, int rows, f32* results) const {
        tile += 4 * along, results += across * OWN + along % PARTS * KEPT;
        f32 sums[ROWS_AT_ONCE][OWN] = {};
#pragma unroll 1
        for (int row = 0; row < rows; row += ROWS_AT_ONCE, tile += ROWS_AT_ONCE * TILE_PITCH) {
            f32 terms[4];
            read<4>(terms, tile);
            if (row > 0) add_up(sums, results), results += ROWS_AT_ONCE * SUMS_PITCH;
            UNROLL for (int turn = 0; turn < PIECES * ROWS_AT_ONCE; turn++) {
                const int piece = turn / ROWS_AT_ONCE, r = turn % ROWS_AT_ONCE;
                if (turn > 0) read<4>(terms, tile + r * TILE_PITCH + 4 * ALONG * piece);
                UNROLL for (int j = 0; j < 4; j++) {
                    UNROLL for (int i = 0; i < OWN; i++) sums[r][i] = fmaf(terms[j], weights[piece][i][j], piece + j > 0 ? sums[r][i] : 0.0f);
                }
            }
        }
        add_up(sums, results);
    }

    DEVICE void add_up(f32 (&sums)[ROWS_AT_ONCE][OWN], f32* results) const {
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) {
            f32(&sum)[OWN] = sums[r];
            UNROLL for (int bit = PARTS / 2; bit > 0; bit /= 2) {
                UNROLL for (int i = 0; i < OWN; i++) if (i < bit * KEPT) sum[i] += __shfl_xor_sync(WHOLE_WARP, sum[i + bit * KEPT], bit * ACROSS);
            }
            UNROLL for (int i = 0; i < KEPT; i++) {
                UNROLL for (int bit = PARTS; bit < ALONG; bit *= 2) sum[i] += __shfl_xor_sync(WHOLE_WARP, sum[i], bit * ACROSS);
            }
        }
        UNROLL for (int i = 0; i < ROWS_AT_ONCE * KEPT; i++) {
            if (along < PARTS) results[i / KEPT * SUMS_PITCH + i % KEPT] = sums[i / KEPT][i % KEPT];
        }
    }
};

struct Teams {
    // [teams, 2, MAX_ROWS, TERMS]. Steps take the halves in turn, so one wait a step is enough.
    T* published;
    // One for each team, 128 bytes apart. Their low 31 bits are zero between launches.
    u32* counters;
    // The rows of this launch, and how many each team takes.
    u32 first_row, end_row, rows_each;
    u32 padding;
};

// A thread's part in its team. Its cells are one unit in `CELLS` rows.
struct Member {
    T* const published;
    u32* const counter;
    const u32 first_row;
    const int rows, unit = blockIdx.x % TEAM * UNITS + threadIdx.x % UNITS;
    int half = 0;
    u32 count_before;

    DEVICE explicit Member(const Teams& teams)
        : published(teams.published + blockIdx.x / TEAM * 2 * MAX_ROWS * TERMS), counter(teams.counters + blockIdx.x / TEAM * WARP),
          first_row(teams.first_row + blockIdx.x / TEAM * teams.rows_each), rows(min(teams.rows_each, teams.end_row - first_row)) {}

    // Within the team. The two rows of a warp are four apart, so that their sums lie in different banks.
    static DEVICE int place(int cell) { return 16 * cell + threadIdx.x / 128 * 8 + threadIdx.x / WARP % 4 + threadIdx.x / UNITS % 2 * 4; }
    // The first cell's row in the batch.
    DEVICE u32 row() const { return first_row + place(0); }
    DEVICE bool has(int cell) const { return place(cell) < rows && (HIDDEN == PADDED || unit < HIDDEN); }

    // Publishes each `value(cell, part)`, and says so. The team's additions come to 2^31, so the last flips that bit.
    template <typename Values> DEVICE void publish(Values value) {
        T* const to = opaque(published + (half * MAX_ROWS + place(0)) * TERMS + unit);
        UNROLL for (int i = 0; i < CELLS * PUBLISHED; i++) {
            const int cell = i / PUBLISHED, part = i % PUBLISHED;
            f32 term = HIDDEN == PADDED || unit < HIDDEN ? value(cell, part) : 0.0f;
            if (TENSOR_CORES && sizeof(T) == 4) term = __uint_as_float(to_tf32(term));
            if (place(cell) < rows) to[16 * cell * TERMS + part * PADDED] = term;
        }
        __syncthreads();
        const u32 share = blockIdx.x % TEAM == 0 ? (1u << 31) - (TEAM - 1) : 1;
        if (threadIdx.x == 0) count_before = add_and_release(counter, share);
    }

    // Waits until the whole team has published, and multiplies that. `meanwhile(cell)` runs before tile `cell`,
    // which is there if the cell has a row. Any earlier, its loads and stores would hold up the publishing.
    template <typename Weights, typename Work> DEVICE void multiply(const Weights& weights, Work meanwhile) {
        constexpr int ACROSS = SLICE % 32 == 0 ? 8 : 4, DOWN = WARP / ACROSS;
        const int warp = threadIdx.x / WARP, down = threadIdx.x % WARP / ACROSS, across = threadIdx.x % ACROSS * 4;
        f32* const stages = shared + warp * STAGES * STAGE;
        const f32* const from = opaque((const f32*)published + (half * MAX_ROWS + down) * WORDS + warp * SLICE + across);
        const auto stage = [&](int tile) { return stages + tile % STAGES * STAGE; };
        const auto fetch = [&](int tile) {
            if (tile >= TILES || tile * TILE >= rows) return;
            f32* const to = stage(tile) + down * TILE_PITCH + across;
            UNROLL for (int row = 0; row < TILE; row += DOWN) {
                UNROLL for (int word = 0; word < SLICE; word += 4 * ACROSS) {
                    const bool present = tile * TILE + row < rows - down && (WARPS * SLICE == WORDS || warp * SLICE + across + word < WORDS);
                    start_copy<4>(to + row * TILE_PITCH + word, from + (tile * TILE + row) * WORDS + word, present);
                }
            }
        };

        if (threadIdx.x == 0) while ((acquire(counter) ^ count_before) >> 31 == 0) {}
        __syncthreads();

        UNROLL for (int tile = 0; tile < STAGES; tile++) fetch(tile), close_copies();
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const int first = tile * TILE;
            if (first >= rows) break;
            if (tile < CELLS) meanwhile(tile);
            await_copies<STAGES - 1>();
            __syncwarp();
            weights.multiply(stage(tile), min(TILE, rows - first), shared + FIRST_SUM + (warp * MAX_ROWS + first) * SUMS_PITCH);
            __syncwarp();
            fetch(tile + STAGES), close_copies();
        }
        half ^= 1;
        __syncthreads();
    }

    // A result of the last product: the warps' sums, in order.
    DEVICE f32 result(int cell, int part) const {
        const f32* sums = shared + FIRST_SUM + place(cell) * SUMS_PITCH + part * UNITS + threadIdx.x % UNITS;
        f32 sum = sums[0];
        UNROLL for (int warp = 1; warp < WARPS; warp++) sum += sums[warp * MAX_ROWS * SUMS_PITCH];
        return has(cell) ? sum : 0.0f;
    }
};
