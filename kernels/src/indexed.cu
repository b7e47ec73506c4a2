// Gathering, and the scatters that need no sort. Needs `Pack`, `Index` and `RANK`.

constexpr int THREADS = 256;
// The elements that a thread gathers, so that their loads overlap.
constexpr int ITEMS = 4;
enum { SPARSE, DENSE, INDEX };

struct Arguments {
    Reporter check;
    Pack* sparse;
    Pack* dense;
    const i64* index;
    // The size of the indexed axis in `sparse`, and in `dense`.
    u64 entries;
    u64 length;
    // Each operand's stride along that axis.
    u64 step[3];
    // How many elements the loops visit. They stay at entry 0 of `sparse`.
    u64 count;
};

struct Parameter : Arguments {
    Loops<RANK, 3> loops;

    DEVICE bool find(Index (&offset)[3]) const {
        const u64 thread = (u64)blockIdx.x * THREADS + threadIdx.x;
        if (thread < count) loops.advance((Index)thread, offset);
        return thread < count;
    }

    DEVICE Pack& entry(Index in_sparse, i64 number) const { return sparse[in_sparse + (Index)check.clamp(number, entries) * (Index)step[SPARSE]]; }
};

// The loops visit every element of `dense`.
KERNEL(gather, Parameter, THREADS) {
    const u64 first = (u64)blockIdx.x * THREADS * ITEMS + threadIdx.x;
    Index offsets[ITEMS][3] = {};
    i64 numbers[ITEMS];
    Pack values[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        arguments.loops.advance((Index)op::min<u64>(first + item * THREADS, arguments.count - 1), offsets[item]);
        numbers[item] = arguments.index[offsets[item][INDEX]];
    }
#pragma unroll
    for (int item = 0; item < ITEMS; item++) values[item] = arguments.entry(offsets[item][SPARSE], numbers[item]);
#pragma unroll
    for (int item = 0; item < ITEMS; item++) {
        if (first + item * THREADS < arguments.count) arguments.dense[offsets[item][DENSE]] = values[item];
    }
}

// The same loops, where `sparse` is all zeros and no line has an index twice.
KERNEL(scatter_distinct, Parameter, THREADS) {
    Index offset[3] = {};
    if (arguments.find(offset)) arguments.entry(offset[SPARSE], arguments.index[offset[INDEX]]) = arguments.dense[offset[DENSE]];
}

// The loops visit every line along the indexed axis, and a thread walks its whole line in order.
KERNEL(scatter_lines, Parameter, THREADS) {
    Index offset[3] = {};
    if (!arguments.find(offset)) return;
    for (u64 place = 0; place < arguments.length; place++) {
        const i64 number = arguments.index[offset[INDEX] + place * arguments.step[INDEX]];
        arguments.entry(offset[SPARSE], number) += arguments.dense[offset[DENSE] + place * arguments.step[DENSE]];
    }
}

// Writes each index to `dense` as a valid u32, to be sorted.
KERNEL(make_keys, Parameter, THREADS) {
    Index offset[3] = {};
    if (arguments.find(offset)) ((u32*)arguments.dense)[offset[DENSE]] = (u32)arguments.check.clamp(arguments.index[offset[INDEX]], arguments.entries);
}
