// Attention that never stores its scores, after FlashAttention-2 (Dao, 2023). Needs `Tile`, and
//   PASS            which kernel is wanted, since the others would only take time to compile
//   ROWS, COLUMNS   the tile of scores that a block works on
//   BLOCKS          how many must fit on a multiprocessor
//   MASKED          whether there is a mask, of `T`: u8 to allow keys, or floats to add
//   DROPS           whether there is dropout
//
// A block holds some rows in shared memory, and sweeps the columns that they attend to. Its rows are
// queries, except for the gradients of the keys and values. So each result has one block that writes it,
// and there are no atomics. That costs two products of the seven, since both gradients need the scores.

enum { FORWARD, FOR_QUERIES, FOR_KEYS };
// Two gradients of 256 columns would not fit in registers, so two blocks take half each.
constexpr int WIDTH = PASS == FOR_KEYS && SIZE > 128 ? 128 : SIZE, PARTS = SIZE / WIDTH;
constexpr int HELD = PASS == FORWARD ? 1 : 2, STAGE_BYTES = 2 * Tile<COLUMNS>::BYTES;
static_assert(PASS != FOR_KEYS || 2 * COLUMNS <= THREADS, "a thread fetches one of the columns' numbers");
constexpr f32 LOG2_E = 1.4426950408889634f;

// [batch, heads, length, size]
struct Heads {
    bf16* data;
    u64 batch_step, head_step, row_step;

    DEVICE bf16* row(u32 batch, u32 head, int row) const { return data + batch * batch_step + head * head_step + row * row_step; }
};

struct Arguments {
    // What the rows hold, and what the columns do. For queries: the query and the output's gradient, and
    // then the key and the value. For keys, the other way round.
    Heads held[2], swept[2];
    // The output; the query's gradient; or those of the key and the value.
    Heads results[2];
    // For each query: the logarithm of its sum of exponentials, and its output times that one's gradient.
    f32* log_sums;
    const f32* dots;
    // For each row, its first column and the one past its last. Neither ever decreases.
    const int2* spans;
    u64 spans_step;
    const T* mask;
    u64 mask_steps[4];
    u64 seed, draw, draw_base;
    // Of the queries, and how many of those share a key.
    u32 heads, group;
    int queries, keys, size;
    u32 tiles;
    f32 scale, kept_scale;
    // A score is kept if its 24 random bits reach this.
    u32 threshold, padding;
};

DEVICE f32 exp2_quickly(f32 exponent) {
    f32 power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// Folds over the four lanes that share a row.
template <typename Fold> DEVICE f32 across_row(f32 value, Fold fold) {
    value = fold(value, __shfl_xor_sync(WHOLE_WARP, value, 1));
    return fold(value, __shfl_xor_sync(WHOLE_WARP, value, 2));
}

#define EACH(columns) UNROLL for (int n = 0; n < (columns) / 8; n++) UNROLL for (int e = 0; e < 4; e++)

// One tile of columns.
struct Turn {
    Tile<COLUMNS> swept[2];
    // For keys: the columns' `log_sums`, and then their `dots`.
    f32* numbers;
    u32 query_head;
    int first;

    // That of a thread's score `at[n][e]`, within the tile.
    static DEVICE int column(int n, int e) { return 8 * n + 2 * (threadIdx.x % 4) + e % 2; }
};

struct Block {
    const Arguments& arguments;
    u32 batch, head, part;
    int first_row, row_count, column_count, first_column, end_column;
    // A thread's two rows. Those past the end repeat the last.
    int rows[2];
    int2 spans[2];

    static DEVICE Tile<ROWS> held(int which) { return {(u32)which * Tile<ROWS>::BYTES}; }

    DEVICE explicit Block(const Arguments& arguments) : arguments(arguments), part(blockIdx.x % PARTS) {
        const u32 tile = blockIdx.x / PARTS % arguments.tiles, line = blockIdx.x / PARTS / arguments.tiles;
        const u32 heads = PASS == FOR_KEYS ? arguments.heads / arguments.group : arguments.heads;
        batch = line / heads;
        head = line % heads;
        row_count = PASS == FOR_KEYS ? arguments.keys : arguments.queries;
        column_count = PASS == FOR_KEYS ? arguments.queries : arguments.keys;
        // If it is causal, the longest sweeps go first.
        first_row = (PASS == FOR_KEYS ? tile : arguments.tiles - 1 - tile) * ROWS;
        UNROLL for (int which = 0; which < HELD; which++) {
            const Heads& from = arguments.held[which];
            held(which).fetch(from.row(batch, head, first_row), from.row_step, row_count - first_row, arguments.size);
        }
        const int2* all = arguments.spans + batch * arguments.spans_step;
        first_column = all[first_row].x;
        end_column = all[min(first_row + ROWS, row_count) - 1].y;
        UNROLL for (int half = 0; half < 2; half++) {
            rows[half] = min(first_row + (int)(threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4) + 8 * half, row_count - 1);
            spans[half] = all[rows[half]];
        }
    }

    DEVICE u64 query_number(u32 query_head, int query) const { return ((u64)batch * arguments.heads + query_head) * arguments.queries + query; }

    DEVICE Turn turn_at(u32 stage, u32 query_head, int first) const {
        const u32 start = HELD * Tile<ROWS>::BYTES, own = start + stage * STAGE_BYTES;
        return {{{own}, {own + STAGE_BYTES / 2}}, (f32*)(shared + start + 2 * STAGE_BYTES) + stage * 2 * COLUMNS, query_head, first};
    }

    DEVICE void fetch(const Turn& turn) const {
        const u32 swept_head = PASS == FOR_KEYS ? turn.query_head : head / arguments.group;
        UNROLL for (int which = 0; which < 2; which++) {
            const Heads& from = arguments.swept[which];
            turn.swept[which].fetch(from.row(batch, swept_head, turn.first), from.row_step, column_count - turn.first, arguments.size);
        }
        if (PASS == FOR_KEYS && threadIdx.x < 2 * COLUMNS) {
            const int query = turn.first + threadIdx.x % COLUMNS;
            const f32* from = threadIdx.x < COLUMNS ? arguments.log_sums : arguments.dots;
            fetch_number(turn.numbers + threadIdx.x, from + query_number(turn.query_head, query), query < column_count);
        }
    }

    // Calls `start` and then `finish` on each turn, while the next one's columns arrive.
    template <typename Start, typename Finish> DEVICE void sweep(Start start, Finish finish) const {
        const u32 first_head = PASS == FOR_KEYS ? head * arguments.group : head, end_head = first_head + (PASS == FOR_KEYS ? arguments.group : 1);
        Turn turn = turn_at(0, first_column < end_column ? first_head : end_head, first_column);
        if (turn.query_head < end_head) fetch(turn);
        for (u32 stage = 1; turn.query_head < end_head; stage ^= 1) {
            const bool is_last = turn.first + COLUMNS >= end_column;
            const Turn next = turn_at(stage, turn.query_head + is_last, is_last ? first_column : turn.first + COLUMNS);
            await_fetches();
            // A `wgmma` runs by itself, so starting it first hides the work of fetching.
            if (WGMMA) start(turn);
            if (next.query_head < end_head) fetch(next);
            if (!WGMMA) start(turn);
            finish(turn);
            turn = next;
        }
        await_fetches();
    }

    // Adds the mask, and makes the scores that do not count -infinity.
    DEVICE void mask(Sums<COLUMNS>& scores, const Turn& turn) const {
        if (!MASKED && turn.first >= spans[1].x && turn.first + COLUMNS <= spans[0].y) return;
        const u64(&steps)[4] = arguments.mask_steps;
        const T* masks = arguments.mask + batch * steps[0] + turn.query_head * steps[1];
        EACH(COLUMNS) {
            const int row = rows[e / 2], column = turn.first + Turn::column(n, e);
            bool counts = column >= spans[e / 2].x && column < spans[e / 2].y;
            if (MASKED && counts) {
                const f32 given = masks[row * steps[PASS == FOR_KEYS ? 3 : 2] + column * steps[PASS == FOR_KEYS ? 2 : 3]];
                if (sizeof(T) == 1) counts = given != 0;
                else scores.at[n][e] += given * (1 / arguments.scale);
            }
            if (!counts) scores.at[n][e] = -infinity<f32>();
        }
    }

    // Whether dropout keeps each of a thread's scores, as bit `4 * n + e`.
    DEVICE u64 kept(const Turn& turn) const {
        if (!DROPS) return ~0ull;
        const u64 draw = whole_draw(arguments.draw, arguments.draw_base);
        u64 bits = 0;
#pragma unroll 1
        for (int n = 0; n < COLUMNS / 8; n++) {
            UNROLL for (int e = 0; e < 4; e++) {
                const int row = rows[e / 2], column = turn.first + Turn::column(n, e);
                const u64 position = query_number(turn.query_head, PASS == FOR_KEYS ? column : row) * arguments.keys + (PASS == FOR_KEYS ? row : column);
                bits |= (u64)(philox(position, arguments.seed, draw, 0) >> 40 >= arguments.threshold) << (4 * n + e);
            }
        }
        return bits;
    }

    // A score's share of its query. A vast mask leaves too few digits to be sure that it is at most 1.
    DEVICE f32 share(f32 score, f32 log_sum) const {
        const f32 exponent = score * (arguments.scale * LOG2_E) - log_sum * LOG2_E;
        return exp2_quickly(MASKED && exponent > 0 ? 0 : exponent);
    }

    // The sums go through the warp's own held rows, so that each store is 16 bytes.
    DEVICE void store(int which, const Sums<WIDTH>& sums, f32 upper_factor, f32 lower_factor) const {
        const int first = threadIdx.x / WARP * 16, lane = threadIdx.x % WARP;
        UNROLL for (int n = 0; n < WIDTH / 8; n++) {
            UNROLL for (int half = 0; half < 2; half++) {
                const f32 factor = half == 0 ? upper_factor : lower_factor;
                u8* to = shared + held(which).place(first + lane / 4 + 8 * half, n) + lane % 4 * 4;
                *(u32*)to = round_pair(sums.at[n][2 * half] * factor, sums.at[n][2 * half + 1] * factor);
            }
        }
        __syncwarp();
        UNROLL for (int index = 0; index < 2 * WIDTH; index += WARP) {
            const int row = first + (index + lane) / (WIDTH / 8), chunk = (index + lane) % (WIDTH / 8), column = part * WIDTH + chunk * 8;
            if (first_row + row >= row_count || column >= arguments.size) continue;
            *(uint4*)(arguments.results[which].row(batch, head, first_row + row) + column) = *(const uint4*)(shared + held(which).place(row, chunk));
        }
    }
};

DEVICE f32 if_kept(f32 value, u64 kept, int n, int e) { return kept >> (4 * n + e) & 1 ? value : 0; }

// The softmax is taken on the way: the sums so far are rescaled whenever a row's maximum grows.
KERNEL(attend, Arguments, THREADS, BLOCKS) {
    if (PASS != FORWARD) return;
    const Block block(arguments);
    const f32 scale = arguments.scale * LOG2_E;
    Sums<COLUMNS> scores;
    Sums<WIDTH> output = {};
    f32 largest[2] = {-infinity<f32>(), -infinity<f32>()}, totals[2] = {};
    const auto start = [&](const Turn& turn) { start_scores(scores, Block::held(0), turn.swept[0]); };
    block.sweep(start, [&](const Turn& turn) {
        const u64 kept = block.kept(turn);
        await<0>(scores);
        block.mask(scores, turn);
        f32 shifts[2] = {largest[0], largest[1]}, rescales[2];
        EACH(COLUMNS) shifts[e / 2] = fmaxf(shifts[e / 2], scores.at[n][e]);
        UNROLL for (int half = 0; half < 2; half++) {
            const f32 now = across_row(shifts[half], [](f32 a, f32 b) { return fmaxf(a, b); });
            shifts[half] = now == -infinity<f32>() ? 0 : now;
            rescales[half] = exp2_quickly((largest[half] - shifts[half]) * scale);
            largest[half] = now;
            totals[half] *= rescales[half];
        }
        EACH(COLUMNS) {
            const f32 score = scores.at[n][e], shift = shifts[e / 2];
            const f32 power = exp2_quickly(MASKED ? (score - shift) * scale : fmaf(score, scale, -shift * scale));
            totals[e / 2] += power;
            scores.at[n][e] = if_kept(power, kept, n, e);
        }
        EACH(WIDTH) output.at[n][e] *= rescales[e / 2];
        start_sums(output, Factor<COLUMNS>(scores), turn.swept[1]);
        await<0>(output);
    });

    f32 factors[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const f32 total = across_row(totals[half], [](f32 a, f32 b) { return a + b; });
        const int row = block.first_row + threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + 8 * half;
        factors[half] = total == 0 ? 0 : arguments.kept_scale / total;
        if (threadIdx.x % 4 != 0 || row >= arguments.queries) continue;
        arguments.log_sums[block.query_number(block.head, row)] = total == 0 ? infinity<f32>() : largest[half] * arguments.scale + logf(total);
    }
    block.store(0, output, factors[0], factors[1]);
}

// A score's gradient is its share times (the share's gradient - the query's dot).
KERNEL(attend_back, Arguments, THREADS, BLOCKS) {
    if (PASS == FORWARD) return;
    const Block block(arguments);
    f32 log_sums[2], dots[2];
    UNROLL for (int half = 0; PASS == FOR_QUERIES && half < 2; half++) {
        log_sums[half] = arguments.log_sums[block.query_number(block.head, block.rows[half])];
        dots[half] = arguments.dots[block.query_number(block.head, block.rows[half])];
    }
    Sums<COLUMNS> shares, slopes;
    // Of the rows' queries or keys, and of their values.
    Sums<WIDTH> gradient = {}, value_gradient = {};
    const auto start = [&](const Turn& turn) {
        start_scores(shares, Block::held(0), turn.swept[0]);
        start_scores(slopes, Block::held(1), turn.swept[1]);
    };
    block.sweep(start, [&](const Turn& turn) {
        const auto own_part = [&](int which) { return Tile<COLUMNS>{turn.swept[which].offset + block.part * (WIDTH / 64) * Tile<COLUMNS>::PANEL_BYTES}; };
        const u64 kept = block.kept(turn);
        await<1>(shares);
        block.mask(shares, turn);
        EACH(COLUMNS) shares.at[n][e] = block.share(shares.at[n][e], PASS == FOR_KEYS ? turn.numbers[Turn::column(n, e)] : log_sums[e / 2]);
        if (PASS == FOR_KEYS) {
            Sums<COLUMNS> remaining;
            EACH(COLUMNS) remaining.at[n][e] = if_kept(shares.at[n][e], kept, n, e);
            start_sums(value_gradient, Factor<COLUMNS>(remaining), own_part(1));
        }
        await<PASS == FOR_KEYS>(slopes);
        EACH(COLUMNS) {
            const f32 slope = DROPS ? if_kept(slopes.at[n][e] * arguments.kept_scale, kept, n, e) : slopes.at[n][e];
            shares.at[n][e] *= slope - (PASS == FOR_KEYS ? turn.numbers[COLUMNS + Turn::column(n, e)] : dots[e / 2]);
        }
        start_sums(gradient, Factor<COLUMNS>(shares), own_part(0));
        await<0>(gradient);
        if (PASS == FOR_KEYS) value_gradient.pin();
    });
    block.store(0, gradient, arguments.scale, arguments.scale);
    if (PASS == FOR_KEYS) block.store(1, value_gradient, arguments.kept_scale, arguments.kept_scale);
}
