// Stable sorting of contiguous rows, and choosing their smallest keys. Needs the values' type `T`,
// and `ITEMS`: how many elements a thread holds.
//
// Values become unsigned keys in the same order, which are sorted a byte at a time from the lowest
// (a radix sort). A row that fits one tile stays in its block throughout. A longer one takes three
// launches for each byte: count each tile's digits, sum the counts, and move the elements.

constexpr int THREADS = 256, WARPS = THREADS / WARP, DIGITS = 256, TILE = THREADS * ITEMS;

template <int BYTES> struct Unsigned { typedef u32 Type; };
template <> struct Unsigned<8> { typedef u64 Type; };
typedef Unsigned<sizeof(T)>::Type Key;

// Keys, each with the column that it came from.
struct Pairs {
    Key* keys;
    u32* places;
};

struct Arguments {
    // If not null, it is read in place of `from`.
    const T* values;
    // If not null, the places go here, and nothing to `to`.
    i64* order;
    u64 rows;
    u64 columns;
    // With no places, each key is at its own.
    Pairs from, to;
    // [rows, DIGITS, tiles], and their totals, [rows, DIGITS].
    u32* counts;
    u32* totals;
    // How many blocks share a row.
    u64 tiles;
    // The bits to sort by. A pass over tiles takes the first eight.
    u32 first_bit, end_bit;
    // All ones, to sort downwards.
    u64 flip;
    // How many `select_smallest` takes from each tile.
    u64 selected;
};

// NaN is largest, and the zeros are equal.
DEVICE u32 to_key(f32 value) {
    const u32 bits = value == 0 ? 0 : __float_as_uint(value);
    return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE u64 to_key(f64 value) {
    const u64 bits = value == 0 ? 0 : (u64)__double_as_longlong(value);
    return value != value ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
}
DEVICE u32 to_key(u8 value) { return value; }
DEVICE u32 to_key(i32 value) { return (u32)value ^ 1u << 31; }
DEVICE u64 to_key(i64 value) { return (u64)value ^ 1ull << 63; }

DEVICE Key key_at(const Arguments& arguments, u64 element) {
    return arguments.values ? to_key(arguments.values[element]) ^ (Key)arguments.flip : arguments.from.keys[element];
}

DEVICE void store(const Arguments& arguments, u64 element, Key key, u32 place) {
    if (arguments.order) {
        arguments.order[element] = place;
    } else {
        arguments.to.keys[element] = key;
        arguments.to.places[element] = place;
    }
}

DEVICE u32 digit_of(Key key, u32 bit) { return (u32)(key >> bit) % DIGITS; }

// The sum over this lane and those before it.
DEVICE u32 sum_up_to_lane(u32 value) {
    for (int apart = 1; apart < WARP; apart *= 2) {
        const u32 earlier = __shfl_up_sync(WHOLE_WARP, value, apart);
        if (threadIdx.x % WARP >= apart) value += earlier;
    }
    return value;
}

// The sum over the block's earlier threads. `total` is that over all of them.
DEVICE u32 sum_before(u32 value, u32& total) {
    __shared__ u32 warps[WARPS];
    u32 sum = sum_up_to_lane(value);
    __syncthreads();
    if (threadIdx.x % WARP == WARP - 1) warps[threadIdx.x / WARP] = sum;
    __syncthreads();
    total = 0;
    for (int warp = 0; warp < WARPS; warp++) {
        if (warp == threadIdx.x / WARP) sum += total;
        total += warps[warp];
    }
    return sum - value;
}

// A block's elements, in its threads' registers.
struct Tile {
    Key keys[ITEMS];
    u32 places[ITEMS];
    u64 row;
    u32 number, len;

    // Where in the tile a thread's item lies. Each warp has a stretch of its own.
    static DEVICE u32 slot(int item) { return (threadIdx.x / WARP * ITEMS + item) * WARP + threadIdx.x % WARP; }

    // Slots past the end get the largest key, and so stay there.
    DEVICE explicit Tile(const Arguments& arguments) : row(blockIdx.x / (u32)arguments.tiles), number(blockIdx.x % (u32)arguments.tiles) {
        const u64 first = (u64)number * TILE;
        len = (u32)op::min<u64>(arguments.columns - first, TILE);
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            const u64 element = row * arguments.columns + first + slot(item);
            keys[item] = slot(item) < len ? key_at(arguments, element) : ~(Key)0;
            places[item] = slot(item) < len && arguments.from.places ? arguments.from.places[element] : (u32)first + slot(item);
        }
    }

    // Orders it by one digit, stably. Returns the first slot of the digit `threadIdx.x`.
    DEVICE u32 sort_by_digit(u32 bit) {
        __shared__ u32 counters[WARPS][DIGITS];
        __shared__ Key moving[TILE];
        u32* own = counters[threadIdx.x / WARP];
        for (int warp = 0; warp < WARPS; warp++) counters[warp][threadIdx.x] = 0;
        __syncthreads();

        // First the rank among the warp's elements with the same digit.
        u32 targets[ITEMS];
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            const u32 digit = digit_of(keys[item], bit);
            u32 alike = WHOLE_WARP;
#pragma unroll
            for (int place = 0; place < 8; place++) {
                const bool is_set = digit >> place & 1;
                const u32 votes = __ballot_sync(WHOLE_WARP, is_set);
                alike &= is_set ? votes : ~votes;
            }
            const u32 earlier = __popc(alike & ((1u << threadIdx.x % WARP) - 1)), seen = own[digit];
            __syncwarp();
            if (earlier == 0) own[digit] = seen + __popc(alike);
            __syncwarp();
            targets[item] = seen + earlier;
        }
        __syncthreads();

        u32 count = 0, total;
        for (int warp = 0; warp < WARPS; warp++) count += counters[warp][threadIdx.x];
        const u32 start = sum_before(count, total);
        for (u32 warp = 0, next = start; warp < WARPS; warp++) {
            const u32 in_warp = counters[warp][threadIdx.x];
            counters[warp][threadIdx.x] = next;
            next += in_warp;
        }
        __syncthreads();
#pragma unroll
        for (int item = 0; item < ITEMS; item++) targets[item] += own[digit_of(keys[item], bit)];
        move(keys, targets, moving);
        move(places, targets, (u32*)moving);
        return start;
    }

    template <typename E> static DEVICE void move(E (&items)[ITEMS], const u32 (&targets)[ITEMS], E* through) {
#pragma unroll
        for (int item = 0; item < ITEMS; item++) through[targets[item]] = items[item];
        __syncthreads();
#pragma unroll
        for (int item = 0; item < ITEMS; item++) items[item] = through[slot(item)];
        __syncthreads();
    }
};

// A thread for each element, which counts those that go before it. A block takes whole rows.
KERNEL(sort_short, Arguments, THREADS) {
    __shared__ Key keys[THREADS];
    const u32 columns = (u32)arguments.columns, rows = THREADS / columns;
    const u32 own_row = threadIdx.x / columns, column = threadIdx.x % columns;
    const u64 row = (u64)blockIdx.x * rows + own_row;
    const bool is_inside = own_row < rows && row < arguments.rows;
    if (is_inside) keys[threadIdx.x] = key_at(arguments, row * columns + column);
    __syncthreads();
    if (!is_inside) return;
    const Key own = keys[threadIdx.x];
    u32 rank = 0;
    const Key* line = keys + own_row * columns;
#pragma unroll 8
    for (u32 other = 0; other < column; other++) rank += line[other] <= own;
#pragma unroll 8
    for (u32 other = columns - 1; other > column; other--) rank += line[other] < own;
    store(arguments, row * columns + rank, own, column);
}

// A block for each row.
KERNEL(sort_rows, Arguments, THREADS) {
    Tile tile(arguments);
    for (u32 bit = arguments.first_bit; bit < arguments.end_bit; bit += 8) tile.sort_by_digit(bit);
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        if (Tile::slot(item) < tile.len) store(arguments, tile.row * arguments.columns + Tile::slot(item), tile.keys[item], tile.places[item]);
    }
}

// A block for each tile. Counts of integers come out the same in any order.
KERNEL(count_digits, Arguments, THREADS) {
    __shared__ u32 counts[DIGITS];
    const Tile tile(arguments);
    counts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        if (Tile::slot(item) < tile.len) atomicAdd(&counts[digit_of(tile.keys[item], arguments.first_bit)], 1u);
    }
    __syncthreads();
    arguments.counts[(tile.row * DIGITS + threadIdx.x) * arguments.tiles + tile.number] = counts[threadIdx.x];
}

// A warp for each digit of each row, which turns each tile's count into that of the tiles before it.
KERNEL(sum_counts, Arguments, THREADS) {
    const u64 line = (u64)blockIdx.x * WARPS + threadIdx.x / WARP;
    u32* counts = arguments.counts + line * arguments.tiles;
    const u32 tiles = (u32)arguments.tiles, share = (tiles + WARP - 1) / WARP;
    const u32 first = op::min(threadIdx.x % WARP * share, tiles), end = op::min(first + share, tiles);
    u32 own = 0;
#pragma unroll 8
    for (u32 tile = first; tile < end; tile++) own += counts[tile];
    u32 sum = sum_up_to_lane(own) - own;
#pragma unroll 8
    for (u32 tile = first; tile < end; tile++) {
        const u32 count = counts[tile];
        counts[tile] = sum;
        sum += count;
    }
    if (threadIdx.x % WARP == WARP - 1) arguments.totals[line] = sum;
}

// A block for each tile. Sorting the tile first makes its writes neighbours.
KERNEL(move_tiles, Arguments, THREADS) {
    __shared__ u32 shifts[DIGITS];
    Tile tile(arguments);
    const u64 line = tile.row * DIGITS + threadIdx.x;
    u32 total;
    const u32 in_row = sum_before(arguments.totals[line], total) + arguments.counts[line * arguments.tiles + tile.number];
    shifts[threadIdx.x] = in_row - tile.sort_by_digit(arguments.first_bit);
    __syncthreads();
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        const u32 column = shifts[digit_of(tile.keys[item], arguments.first_bit)] + Tile::slot(item);
        if (Tile::slot(item) < tile.len) store(arguments, tile.row * arguments.columns + column, tile.keys[item], tile.places[item]);
    }
}

// A block for each of a row's equal parts. It writes the columns of the part's smallest keys, in
// order of column. The last key to take is found a byte at a time, from the highest.
KERNEL(select_smallest, Arguments, THREADS) {
    __shared__ u32 counts[DIGITS], found_digit, found_before;
    const u64 part = blockIdx.x % arguments.tiles, start = blockIdx.x / arguments.tiles * arguments.columns;
    const u64 first = part * arguments.columns / arguments.tiles, end = (part + 1) * arguments.columns / arguments.tiles;
    Key last = 0, known = 0;
    u32 wanted = (u32)arguments.selected, total;
    for (int bit = (int)arguments.end_bit - 8; bit >= (int)arguments.first_bit; bit -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        for (u64 column = first + threadIdx.x; column < end; column += TILE) {
            Key keys[ITEMS];
#pragma unroll
            for (int item = 0; item < ITEMS; item++) keys[item] = key_at(arguments, start + op::min<u64>(column + item * THREADS, end - 1));
#pragma unroll
            for (int item = 0; item < ITEMS; item++) {
                if (column + item * THREADS < end && (keys[item] & known) == last) atomicAdd(&counts[digit_of(keys[item], bit)], 1u);
            }
        }
        __syncthreads();
        const u32 count = counts[threadIdx.x], before = sum_before(count, total);
        if (before < wanted && wanted <= before + count) {
            found_digit = threadIdx.x;
            found_before = before;
        }
        __syncthreads();
        last |= (Key)found_digit << bit;
        known |= (Key)(DIGITS - 1) << bit;
        wanted -= found_before;
    }

    // Every smaller key is taken, and the first `wanted` equal ones. A count holds both, in halves.
    i64* order = arguments.order + blockIdx.x * arguments.selected;
    u32 smaller = 0, equal = 0;
    for (u64 tile = first; tile < end; tile += TILE) {
        const u64 column = tile + threadIdx.x * ITEMS;
        u32 kinds[ITEMS], own = 0;
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            const Key key = key_at(arguments, start + op::min<u64>(column + item, end - 1)) & known;
            kinds[item] = column + item >= end ? 0 : key < last ? 1 : key == last ? 1 << 16 : 0;
            own += kinds[item];
        }
        u32 before = sum_before(own, total);
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            const u32 equal_before = equal + (before >> 16);
            if (kinds[item] == 1 || (kinds[item] > 1 && equal_before < wanted)) order[smaller + (before & 0xffff) + op::min(equal_before, wanted)] = column + item;
            before += kinds[item];
        }
        smaller += total & 0xffff;
        equal += total >> 16;
    }
}
