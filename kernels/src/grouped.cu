// Convolving in groups of one channel or a few. Needs `Pack`, with `Index` as u32, and
//   SOURCES, RESULTS               the channels of a group that are read, and that are written
//   CHANNELS_LAST
//   TAPS_DOWN, TAPS_ACROSS         the filter's size
//   STRIDE, DILATION, PADDING      downwards
//   STRIDE_ACROSS
//   TRANSPOSED                     whether this is the input's gradient, which goes from y to x
//   ROWS                           the results, one under another, that a thread takes
//   FOR_WEIGHT                     which kernel is wanted, since the other would only take time to compile
//   CHANNEL_LANES                  for the weight's gradient, the packs that a block takes
//
// A thread takes a pack of the result's channels: all of one group, or else one from each of several.
// There is too little arithmetic for tensor cores to matter, so the aim is to read memory once. Threads
// side by side read neighbours, and each reuses what it has loaded for all the rows that need it.

constexpr int THREADS = 256, TAPS = TAPS_DOWN * TAPS_ACROSS;
constexpr bool SPANS_GROUPS = PACK > RESULTS;

struct Images {
    T* data;
    u32 image_step, channel_step, row_step, column_step;
    int height, width;
};

struct Arguments {
    // What the taps slide over, and what has an element for each place that they stop at.
    Images source, result;
    // [SOURCES, TAPS, channels] to convolve with; or `gridDim.y` parts of their gradient.
    f32* weights;
    // Of channels, of the result's columns, and of its tiles of `ROWS`.
    Divisor packs, columns, tiles;
    // How many places there are: over all channels to convolve, or else in one.
    u32 count;
    // Of the result.
    u32 channels;
    int dilation_across, padding_across;
};

// The source's row for a tap of a tile's row, counted from where the tile starts there.
constexpr int NOWHERE = 1 << 20;
DEVICE constexpr int source_row(int row, int tap) {
    if (!TRANSPOSED) return row * STRIDE + tap * DILATION - PADDING;
    const int spread = row + PADDING - tap * DILATION;
    return spread % STRIDE == 0 ? spread / STRIDE : NOWHERE;
}
constexpr int REACH = (TAPS_DOWN - 1) * DILATION;
constexpr int FIRST_ROW = TRANSPOSED ? (PADDING - REACH) / STRIDE : -PADDING;
constexpr int LAST_ROW = TRANSPOSED ? (ROWS - 1 + PADDING) / STRIDE : (ROWS - 1) * STRIDE + REACH - PADDING;

__device__ const uint4 ZEROS[1] = {};

// Takes the innermost index off a number.
DEVICE u32 take(u32& number, const Divisor& size) {
    const u32 outer = size.divide(number), index = number - outer * size.value;
    number = outer;
    return index;
}

struct Place {
    u32 image, channel, tile, column;

    DEVICE T* in(const Images& images, u32 channel, int row, int across) const {
        return images.data + (image * images.image_step + channel * images.channel_step + row * images.row_step + across * images.column_step);
    }

    // Calls `visit(row, tap down, values)` for each element of a source channel under one column of taps.
    template <typename Visit> DEVICE void each(const Arguments& arguments, u32 member, int tap_across, Visit visit) const {
        const u32 source = channel / RESULTS * SOURCES + member;
        const int reach = tap_across * arguments.dilation_across - arguments.padding_across;
        const int spread = (int)column - reach, across = TRANSPOSED ? spread / STRIDE_ACROSS : (int)column * STRIDE_ACROSS + reach;
        const bool is_inside = across >= 0 && across < arguments.source.width && (!TRANSPOSED || spread % STRIDE_ACROSS == 0);
        const int start = TRANSPOSED ? tile * (ROWS / STRIDE) : tile * ROWS * STRIDE;
        // Every load is made, from somewhere valid, so that none waits behind a branch.
        UNROLL for (int down = FIRST_ROW; down <= LAST_ROW; down++) {
            const bool is_there = is_inside && (u32)(start + down) < (u32)arguments.source.height;
            const T* first = is_there ? in(arguments.source, source, start + down, across) : (const T*)ZEROS;
            const Pack values = load_pack<SPANS_GROUPS>(first, 0);
            UNROLL for (int row = 0; row < ROWS; row++) {
                UNROLL for (int tap = 0; tap < TAPS_DOWN; tap++) {
                    if (source_row(row, tap) == down) visit(row, tap, values);
                }
            }
        }
    }
};

KERNEL(grouped, Arguments, THREADS, 3) {
    if (FOR_WEIGHT) return;
    u32 number = blockIdx.x * THREADS + threadIdx.x;
    if (number >= arguments.count) return;
    Place place;
    if (CHANNELS_LAST) place.channel = take(number, arguments.packs) * PACK;
    place.column = take(number, arguments.columns);
    place.tile = take(number, arguments.tiles);
    if (!CHANNELS_LAST) place.channel = take(number, arguments.packs) * PACK;
    place.image = number;

    struct alignas(sizeof(f32) * PACK) Weights { f32 at[PACK]; };
    f32 sums[ROWS][PACK] = {};
#pragma unroll(TAPS_DOWN > 3 ? 1 : 3)
    for (int turn = 0; turn < SOURCES * TAPS_ACROSS; turn++) {
        const int member = turn / TAPS_ACROSS, across = turn % TAPS_ACROSS;
        Weights weights[TAPS_DOWN];
        UNROLL for (int tap = 0; tap < TAPS_DOWN; tap++) {
            weights[tap] = *(const Weights*)(arguments.weights + (member * TAPS + tap * TAPS_ACROSS + across) * arguments.channels + place.channel);
        }
        place.each(arguments, member, across, [&](int row, int tap, const Pack& values) {
            UNROLL for (int lane = 0; lane < PACK; lane++) sums[row][lane] += weights[tap].at[lane] * values.at[lane];
        });
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
        Pack results;
        UNROLL for (int lane = 0; lane < PACK; lane++) results.at[lane] = sums[row][lane];
        T* first = place.in(arguments.result, place.channel, place.tile * ROWS + row, place.column);
        if (place.tile * ROWS + row < arguments.result.height) store_pack<CHANNELS_LAST>(first, arguments.result.channel_step, results);
    }
}

// Each row of the grid sums over a share of the places, with the result's gradient as `result`.
KERNEL(grouped_weight, Arguments, THREADS) {
    if (!FOR_WEIGHT) return;
    constexpr int WALKERS = THREADS / CHANNEL_LANES;
    Place place;
    const u32 member = blockIdx.x % SOURCES;
    place.channel = (blockIdx.x / SOURCES * CHANNEL_LANES + threadIdx.x % CHANNEL_LANES) * PACK;
    const bool is_inside = place.channel < arguments.channels;
    f32 sums[TAPS][PACK] = {};
    for (u32 next = blockIdx.y * WALKERS + threadIdx.x / CHANNEL_LANES; is_inside && next < arguments.count; next += gridDim.y * WALKERS) {
        place.image = next;
        place.column = take(place.image, arguments.columns);
        place.tile = take(place.image, arguments.tiles);
        Pack gradients[ROWS] = {};
        UNROLL for (int row = 0; row < ROWS; row++) {
            const T* first = place.in(arguments.result, place.channel, place.tile * ROWS + row, place.column);
            if (place.tile * ROWS + row < arguments.result.height) gradients[row] = load_pack<CHANNELS_LAST>(first, arguments.result.channel_step);
        }
        UNROLL for (int across = 0; across < TAPS_ACROSS; across++) {
            place.each(arguments, member, across, [&](int row, int tap, const Pack& values) {
                if (place.tile * ROWS + row >= arguments.result.height) return;
                UNROLL for (int lane = 0; lane < PACK; lane++) sums[tap * TAPS_ACROSS + across][lane] += (f32)gradients[row].at[lane] * values.at[lane];
            });
        }
    }

    // Each warp adds up its own, and then the block adds up theirs, as many sums at a time as fit.
    constexpr int SUMS = TAPS * PACK, AT_ONCE = SUMS < 32 ? SUMS : 32;
    __shared__ f32 warps[THREADS / WARP][AT_ONCE][CHANNEL_LANES];
    UNROLL for (int first = 0; first < SUMS; first += AT_ONCE) {
        __syncthreads();
        UNROLL for (int index = first; index < first + AT_ONCE && index < SUMS; index++) {
            f32 sum = sums[index / PACK][index % PACK];
            for (int apart = WARP / 2; apart >= CHANNEL_LANES; apart /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, apart);
            if (threadIdx.x % WARP < CHANNEL_LANES) warps[threadIdx.x / WARP][index - first][threadIdx.x % WARP] = sum;
        }
        __syncthreads();
        for (int index = first + threadIdx.x / CHANNEL_LANES; is_inside && index < first + AT_ONCE && index < SUMS; index += WALKERS) {
            f32 sum = 0;
            UNROLL for (int warp = 0; warp < THREADS / WARP; warp++) sum += warps[warp][index - first][threadIdx.x % CHANNEL_LANES];
            const u32 tap = index / PACK, in_filter = CHANNELS_LAST ? tap * SOURCES + member : member * TAPS + tap;
            arguments.weights[(blockIdx.y * arguments.channels + place.channel + index % PACK) * (SOURCES * TAPS) + in_filter] = sum;
        }
    }
}
