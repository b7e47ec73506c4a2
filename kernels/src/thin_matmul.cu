// output[m, n] (+)= a[m, k] · b[k, n] (+ bias), where the work is too little for tiles to pay: the
// time is that of a thread's longest chain of loads, so each kernel asks for all of them at once.

constexpr int THREADS = 128;
constexpr int MAX_SHORT = 16;
constexpr int ROWS_PER_THREAD = 4;

struct Matrix {
    f32* at;
    u32 row_stride, column_stride;

    DEVICE f32& operator()(u32 row, u32 column) const { return at[row * row_stride + column * column_stride]; }
};

struct Arguments {
    Matrix a, b, output;
    // May be null.
    const f32* bias;
    u32 m, n, k, accumulate;
};

// A warp for each result. Both operands lie along `k`, in aligned groups of four.
KERNEL(few_results, Arguments, THREADS) {
    const u32 result = (blockIdx.x * THREADS + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    if (result >= arguments.m * arguments.n) return;
    const u32 row = result / arguments.n, column = result % arguments.n;
    const float4 *a = (const float4*)&arguments.a(row, 0), *b = (const float4*)&arguments.b(0, column);

    const f32 before = arguments.accumulate ? arguments.output(row, column) : 0.0f;
    const f32 bias = arguments.bias ? arguments.bias[column] : 0.0f;
    f32 sum = 0.0f;
    for (u32 first = lane; first < arguments.k / 4; first += 4 * WARP) {
        float4 x[4], y[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const bool inside = first + i * WARP < arguments.k / 4;
            x[i] = inside ? a[first + i * WARP] : float4{};
            y[i] = inside ? b[first + i * WARP] : float4{};
        }
#pragma unroll
        for (int i = 0; i < 4; i++) sum += x[i].x * y[i].x + x[i].y * y[i].y + x[i].z * y[i].z + x[i].w * y[i].w;
    }
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    if (lane == 0) arguments.output(row, column) = sum + before + bias;
}

// A thread for a few rows of one column, with `k` up to `MAX_SHORT`.
KERNEL(short_sums, Arguments, THREADS) {
    __shared__ __align__(16) f32 a[ROWS_PER_THREAD][MAX_SHORT];
    const u32 column = blockIdx.y * THREADS + threadIdx.x, first_row = blockIdx.x * ROWS_PER_THREAD;

    // Places past an edge read the edge, so that no branch holds up a load.
    const u32 last_row = arguments.m - 1, last_k = arguments.k - 1, read_column = min(column, arguments.n - 1);
    const u32 own_row = threadIdx.x / MAX_SHORT, own_k = threadIdx.x % MAX_SHORT;
    const f32 own = arguments.a(min(first_row + own_row, last_row), min(own_k, last_k));
    const f32 bias = arguments.bias ? arguments.bias[read_column] : 0.0f;
    f32 b[MAX_SHORT], sums[ROWS_PER_THREAD] = {};
#pragma unroll
    for (u32 k = 0; k < MAX_SHORT; k++) b[k] = k <= last_k ? arguments.b(k, read_column) : 0.0f;
    if (arguments.accumulate) {
#pragma unroll
        for (int i = 0; i < ROWS_PER_THREAD; i++) sums[i] = arguments.output(min(first_row + i, last_row), read_column);
    }
    if (own_row < ROWS_PER_THREAD) a[own_row][own_k] = own_k <= last_k ? own : 0.0f;
    __syncthreads();

#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; i++) {
#pragma unroll
        for (int k = 0; k < MAX_SHORT; k++) sums[i] += a[i][k] * b[k];
        if (column < arguments.n && first_row + i <= last_row) arguments.output(first_row + i, column) = sums[i] + bias;
    }
}
