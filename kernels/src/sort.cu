// The indices that sort contiguous rows, by a bitonic network that needs no scratch. Needs `T`.
//
// Every exchange puts the earlier value first, so the missing elements of a row whose length is no
// power of two act as if they came last, and are never touched.

constexpr int THREADS = 256;

struct Arguments {
    const T* input;
    i64* order;
    u64 rows;
    u64 columns;
    u64 descending;
    // Half of `columns`, once that is rounded up to a power of two.
    u64 pairs;
    // For `sort_pass`.
    u64 run;
    u64 gap;
};

DEVICE bool is_less(T a, T b) { return a < b || (a == a && b != b); }

// One exchange of the pass that merges sorted runs of `run` elements, comparing at `gap`.
DEVICE void exchange(const Arguments& arguments, u64 row, u64 pair, u64 run, u64 gap) {
    const u64 low = (pair & ~(gap - 1)) * 2 + (pair & (gap - 1));
    const u64 high = gap == run ? low ^ (2 * run - 1) : low + gap;
    if (high >= arguments.columns) return;
    i64* order = arguments.order + row * arguments.columns;
    const T* values = arguments.input + row * arguments.columns;
    const i64 first = order[low], second = order[high];
    const T a = values[arguments.descending ? second : first], b = values[arguments.descending ? first : second];
    if (is_less(b, a) || (!is_less(a, b) && second < first)) {
        order[low] = second;
        order[high] = first;
    }
}

// The whole network, with a block for each row. `order` starts as 0, 1, 2, ...
KERNEL(THREADS) sort_rows(const Arguments arguments) {
    for (u64 run = 1; run <= arguments.pairs; run *= 2) {
        for (u64 gap = run; gap > 0; gap /= 2) {
            for (u64 pair = threadIdx.x; pair < arguments.pairs; pair += THREADS) exchange(arguments, blockIdx.x, pair, run, gap);
            __syncthreads();
        }
    }
}

// One pass of the network, with a thread for each exchange.
KERNEL(THREADS) sort_pass(const Arguments arguments) {
    const u64 thread = (u64)blockIdx.x * THREADS + threadIdx.x, row = thread / arguments.pairs;
    if (row < arguments.rows) exchange(arguments, row, thread % arguments.pairs, arguments.run, arguments.gap);
}
