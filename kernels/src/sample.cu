// Draws columns in proportion to their weights.

constexpr int THREADS = 256;

struct Arguments {
    const T* input;
    i64* output;
    u64 rows;
    u64 columns;
    Reporter check;
    u64 first_row;
    u64 samples;
    u64 seed;
    u64 draw;
    u64 draw_base;
    f64 units;

    // The random point of a draw, below the sum of its row's weights.
    DEVICE u64 point(u64 number, u64 whole) const {
        if (whole == 0) check.report(first_row + number / samples, columns);
        return __umul64hi(philox(first_row * samples + number, seed, whole_draw(draw, draw_base), 0), whole);
    }
};

// From running totals. A thread makes one draw, by bisection.
KERNEL(sample, Arguments, THREADS) {
    const u64 number = (u64)blockIdx.x * THREADS + threadIdx.x, row = number / arguments.samples;
    if (row >= arguments.rows) return;
    const u64* totals = (const u64*)arguments.input + row * arguments.columns;
    const u64 whole = totals[arguments.columns - 1], point = arguments.point(number, whole);
    u64 first = 0, last = whole == 0 ? 0 : arguments.columns - 1;
    while (first < last) {
        const u64 middle = (first + last) / 2;
        if (totals[middle] > point) last = middle;
        else first = middle + 1;
    }
    arguments.output[number] = first;
}

// From a short row of floats. A warp makes one draw, and each lane takes a stretch of the row.
KERNEL(sample_weights, Arguments, THREADS) {
    const u64 number = ((u64)blockIdx.x * THREADS + threadIdx.x) / WARP, row = number / arguments.samples;
    if (row >= arguments.rows) return;
    const T* weights = arguments.input + row * arguments.columns;
    const u32 lane = threadIdx.x % WARP, columns = arguments.columns, each = (columns + WARP - 1) / WARP;
    const u32 first = lane * each, end = min(first + each, columns);

    T largest = 0;
    for (u32 i = first; i < end; i++) largest = op::max(largest, weights[i] >= 0 ? weights[i] : infinity<T>());
    for (int distance = 1; distance < WARP; distance *= 2) largest = op::max(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
    const bool is_valid = largest > 0 && largest < infinity<T>();
    const auto units = [&](u32 i) { return is_valid ? (u64)(weights[i] / largest * (T)arguments.units) : 0; };

    u64 own = 0;
    for (u32 i = first; i < end; i++) own += units(i);
    u64 through = own;
    for (int distance = 1; distance < WARP; distance *= 2) {
        const u64 earlier = __shfl_up_sync(WHOLE_WARP, through, distance);
        if (lane >= distance) through += earlier;
    }
    const u64 point = arguments.point(number, __shfl_sync(WHOLE_WARP, through, WARP - 1));
    if (!is_valid && lane == 0) arguments.output[number] = 0;
    if (point >= through || point < through - own) return;
    u32 found = first;
    for (u64 total = through - own + units(first); total <= point;) total += units(++found);
    arguments.output[number] = found;
}
