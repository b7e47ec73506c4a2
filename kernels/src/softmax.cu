// Softmax and cross-entropy over contiguous rows. Needs the float type `T`, and `LANES`: the
// threads that share a row, which is a warp or a whole block.

constexpr int THREADS = LANES > 256 ? LANES : 256;

struct Arguments {
    const T* input;
    T* output;
    u64 rows;
    u64 columns;
    // For cross-entropy, whose output is each row's loss.
    Check check;
    const i64* targets;
    T* max;
    T* log_sum;
    i64 ignored;
    u64 ignores;
};

// Folds one value from each of a row's lanes, and gives the result to all of them.
template <typename Fold> DEVICE T across_row(T value, Fold fold) {
    for (int apart = WARP / 2; apart > 0; apart /= 2) value = fold(value, __shfl_xor_sync(WHOLE_WARP, value, apart));
    if (LANES == WARP) return value;
    __shared__ T warps[THREADS / WARP];
    __syncthreads();
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = warps[0];
    for (int warp = 1; warp < THREADS / WARP; warp++) value = fold(value, warps[warp]);
    return value;
}

struct Row {
    u64 number;
    u32 lane;
    const T* values;
    T max;
    // Of exp(value - max).
    T sum;

    // False for the threads of a row past the end.
    DEVICE bool measure(const Arguments& arguments) {
        number = (u64)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
        if (number >= arguments.rows) return false;
        lane = threadIdx.x % LANES;
        values = arguments.input + number * arguments.columns;
        max = -infinity<T>();
        for (u64 column = lane; column < arguments.columns; column += LANES) max = op::max(max, values[column]);
        max = across_row(max, [](T a, T b) { return op::max(a, b); });
        sum = 0;
        for (u64 column = lane; column < arguments.columns; column += LANES) sum += op::exp(values[column] - max);
        sum = across_row(sum, [](T a, T b) { return a + b; });
        return true;
    }
};

KERNEL(THREADS) softmax(const Arguments arguments) {
    Row row;
    if (!row.measure(arguments)) return;
    T* output = arguments.output + row.number * arguments.columns;
    for (u64 column = row.lane; column < arguments.columns; column += LANES) {
        output[column] = op::exp(row.values[column] - row.max) / row.sum;
    }
}

KERNEL(THREADS) log_softmax(const Arguments arguments) {
    Row row;
    if (!row.measure(arguments)) return;
    T* output = arguments.output + row.number * arguments.columns;
    const T log_sum = op::log(row.sum);
    for (u64 column = row.lane; column < arguments.columns; column += LANES) {
        output[column] = (row.values[column] - row.max) - log_sum;
    }
}

KERNEL(THREADS) cross_entropy(const Arguments arguments) {
    Row row;
    if (!row.measure(arguments) || row.lane != 0) return;
    const i64 target = arguments.targets[row.number];
    const T log_sum = op::log(row.sum);
    T loss = 0;
    if (!arguments.ignores || target != arguments.ignored) {
        loss = log_sum - (row.values[arguments.check.clamp(target, arguments.columns)] - row.max);
    }
    arguments.output[row.number] = loss;
    arguments.max[row.number] = row.max;
    arguments.log_sum[row.number] = log_sum;
}
