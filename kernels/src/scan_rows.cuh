// The kernels of any scan along contiguous rows. Needs `LANES`, the threads that share a row: a whole
// block, or up to a warp; `BACKWARD`; and `PACKED`, if rows are whole, aligned groups of `ITEMS`. And:
//   State                    what is known of a stretch of a row, in whole words of 8 bytes
//   neutral(), combine()     that of no elements, and that of two stretches, the earlier first
//   load(value, column)      that of one element
//   Output, finish(state)    what is written
//
// Rows too few to fill the card are cut into parts. Then `scan_parts` first finds the state of each.

constexpr int THREADS = 256, ITEMS = 4, TILE = LANES * ITEMS;

struct Arguments {
    const T* input;
    Output* output;
    u64 rows;
    u64 columns;
    // [rows, parts]. There are at most TILE parts.
    State* totals;
    u64 parts;
    u64 part_len;
};

template <typename E> struct alignas((PACKED ? ITEMS : 1) * sizeof(E)) Items {
    E at[ITEMS];
};

DEVICE State from_lane(State state, u32 lane) {
    u64 words[sizeof(State) / 8];
    memcpy(words, &state, sizeof(State));
    for (u64& word : words) word = __shfl_sync(WHOLE_WARP, word, lane);
    memcpy(&state, words, sizeof(State));
    return state;
}

// Turns each thread's neighbouring items into the state up to each, starting from `carried`, which
// then moves past the tile.
DEVICE void scan_tile(State (&items)[ITEMS], State& carried) {
    constexpr u32 WIDTH = LANES < WARP ? LANES : WARP;
    const u32 lane = threadIdx.x % WARP, in_row = lane % WIDTH;
#pragma unroll
    for (int item = 1; item < ITEMS; item++) items[item] = combine(items[item - 1], items[item]);
    State so_far = items[ITEMS - 1];
#pragma unroll
    for (u32 apart = 1; apart < WIDTH; apart *= 2) {
        const State earlier = from_lane(so_far, lane - apart);
        if (in_row >= apart) so_far = combine(earlier, so_far);
    }
    State before = carried;
    if (LANES <= WARP) {
        carried = combine(carried, from_lane(so_far, lane - in_row + WIDTH - 1));
    } else {
        __shared__ State warps[THREADS / WARP];
        __syncthreads();
        if (lane == WARP - 1) warps[threadIdx.x / WARP] = so_far;
        __syncthreads();
        for (u32 warp = 0; warp < THREADS / WARP; warp++) {
            if (warp == threadIdx.x / WARP) before = carried;
            carried = combine(carried, warps[warp]);
        }
    }
    const State earlier = from_lane(so_far, lane - 1);
    if (in_row > 0) before = combine(before, earlier);
#pragma unroll
    for (int item = 0; item < ITEMS; item++) items[item] = combine(before, items[item]);
}

// A thread's part of a row. Threads past the last row repeat it, since warps shuffle as a whole.
struct Part {
    u64 number, start, first, end;
    bool is_inside;

    DEVICE explicit Part(const Arguments& arguments) {
        const u64 wanted = (u64)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, parts = LANES == THREADS ? arguments.parts : 1;
        number = op::min(wanted, arguments.rows * parts - 1);
        is_inside = wanted == number;
        start = number / parts * arguments.columns;
        first = number % parts * arguments.part_len;
        end = op::min(first + arguments.part_len, arguments.columns);
    }

    template <bool WRITES> DEVICE State scan(const Arguments& arguments, State carried) const {
        for (u64 tile = first; tile < end; tile += TILE) {
            const u64 column = tile + threadIdx.x % LANES * ITEMS;
            // Where an item lies in memory, and in its thread's group there.
            const auto place = [&](u64 column) { return start + (BACKWARD ? arguments.columns - 1 - column : column); };
            const auto slot = [](int item) { return BACKWARD ? ITEMS - 1 - item : item; };
            Items<T> values = {};
            if (PACKED && column < end) values = *(const Items<T>*)(arguments.input + place(column + slot(0)));
            State items[ITEMS];
#pragma unroll
            for (int item = 0; item < ITEMS; item++) {
                const T value = PACKED ? values.at[slot(item)] : arguments.input[place(op::min(column + item, end - 1))];
                items[item] = column + item < end ? load(value, column + item) : neutral();
            }
            scan_tile(items, carried);
            if (!WRITES || !is_inside) continue;
            Items<Output> results;
#pragma unroll
            for (int item = 0; item < ITEMS; item++) {
                results.at[slot(item)] = finish(items[item]);
                if (!PACKED && column + item < end) arguments.output[place(column + item)] = results.at[slot(item)];
            }
            if (PACKED && column < end) *(Items<Output>*)(arguments.output + place(column + slot(0))) = results;
        }
        return carried;
    }
};

KERNEL(scan_parts, Arguments, THREADS) {
    const Part part(arguments);
    const State total = part.scan<false>(arguments, neutral());
    if (threadIdx.x == 0) arguments.totals[part.number] = total;
}

KERNEL(scan, Arguments, THREADS) {
    const Part part(arguments);
    State carried = neutral();
    if (LANES == THREADS && part.first > 0) {
        const u64 earlier = part.number % arguments.parts;
        State items[ITEMS];
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            const u64 other = threadIdx.x * ITEMS + item;
            items[item] = other < earlier ? arguments.totals[part.number - earlier + other] : neutral();
        }
        scan_tile(items, carried);
    }
    part.scan<true>(arguments, carried);
}
