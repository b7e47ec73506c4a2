// Softmax and cross-entropy over contiguous rows. Needs the input's type `T`, `ITEMS`, `PACK`, and `LANES`:
// the threads that share a row, which are up to a warp, or else a whole block.
//
// A thread takes `ITEMS` elements at a time, in packs, and rescales its sum whenever its maximum grows. So a
// row is read once to measure it, and not at all again if it fits in those registers.

constexpr int THREADS = LANES > WARP ? LANES : 256;

typedef Wide<T> Real;

struct Arguments {
    T* input;
    Real* output;
    u64 rows;
    u64 columns;
    // For cross-entropy, whose output is each row's loss.
    Reporter check;
    const i64* targets;
    Real* max;
    Real* log_sum;
    i64 ignored;
    u64 ignores;
    u64 classes;
};

// The quick exponential errs by far less than the rounding of `bf16` has already.
DEVICE Real power(Real exponent) { return sizeof(T) == 2 ? __expf(exponent) : op::exp(exponent); }

// Folds one value from each of a row's lanes, and gives the result to all of them.
template <typename Fold> DEVICE Real across_row(Real value, Fold fold) {
    for (int apart = (LANES < WARP ? LANES : WARP) / 2; apart > 0; apart /= 2) value = fold(value, __shfl_xor_sync(WHOLE_WARP, value, apart));
    if (LANES <= WARP) return value;
    __shared__ Real warps[THREADS / WARP];
    __syncthreads();
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = warps[0];
    for (int warp = 1; warp < THREADS / WARP; warp++) value = fold(value, warps[warp]);
    return value;
}

struct Row {
    u64 number, columns;
    // Threads past the last row repeat it, since warps shuffle as a whole.
    bool is_inside;
    u32 lane;
    const T* values;
    Real items[ITEMS];
    Real max;
    // Of exp(value - max).
    Real sum;

    DEVICE explicit Row(const Arguments& arguments) : columns(arguments.columns), lane(threadIdx.x % LANES) {
        const u64 wanted = (u64)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
        number = op::min(wanted, arguments.rows - 1);
        is_inside = wanted == number;
        values = arguments.input + number * columns;
        // A NaN is passed over here, and spoils the sum.
        Real own_max = -infinity<Real>(), own_sum = 0;
        for (u64 first = lane * PACK; first < columns; first += LANES * ITEMS) {
            load(first);
            const Real earlier = own_max;
#pragma unroll
            for (int item = 0; item < ITEMS; item++) own_max = fmax(own_max, items[item]);
            own_sum *= power(earlier - shift_for(own_max));
#pragma unroll
            for (int item = 0; item < ITEMS; item++) own_sum += power(items[item] - shift_for(own_max));
        }
        max = across_row(own_max, [](Real a, Real b) { return op::max(a, b); });
        sum = across_row(own_sum * power(own_max - shift_for(max)), [](Real a, Real b) { return a + b; });
    }

    // Elements that are masked must count for nothing, even while there are no others.
    static DEVICE Real shift_for(Real max) { return max == -infinity<Real>() ? 0 : max; }

    DEVICE void load(u64 first) {
#pragma unroll
        for (int item = 0; item < ITEMS; item += PACK) {
            const u64 column = first + item * LANES;
            const Pack pack = *(const Pack*)(values + (column < columns ? column : 0));
#pragma unroll
            for (int at = 0; at < PACK; at++) items[item + at] = column < columns ? (Real)pack.at[at] : -infinity<Real>();
        }
    }

    // `result` takes an element less the maximum, and its column. The output may be the input.
    template <typename Output, typename Result> DEVICE void write(Output* output, Result result) {
        for (u64 first = lane * PACK; is_inside && first < columns; first += LANES * ITEMS) {
            if (columns > LANES * ITEMS) load(first);
#pragma unroll
            for (int item = 0; item < ITEMS; item += PACK) {
                const u64 column = first + item * LANES;
                PackOf<Output> pack;
#pragma unroll
                for (int at = 0; at < PACK; at++) pack.at[at] = result(items[item + at] - max, column + at);
                if (column < columns) *(PackOf<Output>*)(output + number * columns + column) = pack;
            }
        }
    }
};

KERNEL(softmax, Arguments, THREADS) {
    Row row(arguments);
    const Real share = 1 / row.sum;
    row.write(arguments.output, [=](Real below, u64) { return power(below) * share; });
}

KERNEL(log_softmax, Arguments, THREADS) {
    Row row(arguments);
    const Real log_sum = op::log(row.sum);
    row.write(arguments.output, [=](Real below, u64) { return below - log_sum; });
}

KERNEL(cross_entropy, Arguments, THREADS) {
    const Row row(arguments);
    if (!row.is_inside || row.lane != 0) return;
    const i64 target = arguments.targets[row.number];
    const Real log_sum = op::log(row.sum);
    Real loss = 0;
    if (!arguments.ignores || target != arguments.ignored) {
        loss = log_sum - (row.values[arguments.check.clamp(target, arguments.classes)] - row.max);
    }
    arguments.output[row.number] = loss;
    arguments.max[row.number] = row.max;
    arguments.log_sum[row.number] = log_sum;
}

// The same, but it turns each row into the gradient of its loss.
KERNEL(cross_entropy_in_place, Arguments, THREADS) {
    const u64 number = op::min((u64)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, arguments.rows - 1);
    const bool counts = !arguments.ignores || arguments.targets[number] != arguments.ignored;
    const u32 target = counts ? arguments.check.clamp(arguments.targets[number], arguments.classes) : 0;
    const Real chosen = arguments.input[number * arguments.columns + target];
    Row row(arguments);
    const Real log_sum = op::log(row.sum);
    if (row.is_inside && row.lane == 0) arguments.output[number] = counts ? log_sum - (chosen - row.max) : 0;
    __syncthreads();
    row.write(arguments.input, [=](Real below, u32 column) { return counts ? power(below - log_sum) - (column == target) : 0; });
}
