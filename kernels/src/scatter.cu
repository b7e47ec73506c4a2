// Adding lines at indices that have been sorted. Needs `Pack`, `RANK` and `NEIGHBOURS`.
//
// Equal indices now lie in a run, in their original order, and one thread sums each run: so nothing
// needs an atomic, and the sums always come out the same. Lest that thread walk a whole line, the
// line is cut into chunks, and those that lie inside a run are summed beforehand. Lines that share
// their indices are taken a pack at a time.

constexpr int THREADS = 256;
// The loops find the start of a thread's line in each of these, and its place along the line.
enum { SPARSE, DENSE, SORTED, CHUNKS, ALONG };

typedef PackOf<Wide<T>> Sum;

struct Arguments {
    T* sparse;
    const T* dense;
    const u32* keys;
    const u32* places;
    Sum* chunks;
    // Strides along the indexed axis.
    IndexField sparse_step;
    IndexField dense_step;
    IndexField chunk_step;
    // Between the lines of a pack.
    IndexField sparse_apart;
    IndexField dense_apart;
    u32 length, chunk_len;
    u64 count;
};

struct Parameter : Arguments {
    Loops<RANK, 5> loops;

    DEVICE bool find(Index (&at)[5]) const {
        const u64 thread = (u64)blockIdx.x * THREADS + threadIdx.x;
        if (thread < count) loops.advance((Index)thread, at);
        return thread < count;
    }

    DEVICE void add(Sum& total, const Index (&at)[5], u32 first, u32 end) const {
        const u32* __restrict__ own = places + at[SORTED];
        const T* __restrict__ line = dense + at[DENSE];
#pragma unroll 8
        for (u32 sorted = first; sorted < end; sorted++) total += load_pack<NEIGHBOURS>(line + own[sorted] * dense_step, dense_apart);
    }
};

// A thread for each whole chunk.
KERNEL(sum_chunks, Parameter, THREADS) {
    Index at[5] = {};
    if (!arguments.find(at) || at[ALONG] == 0) return;
    const u32* keys = arguments.keys + at[SORTED];
    const u32 first = (u32)at[ALONG] * arguments.chunk_len, end = first + arguments.chunk_len;
    if (keys[first - 1] != keys[end - 1]) return;
    Sum total = {};
    arguments.add(total, at, first, end);
    arguments.chunks[at[CHUNKS] + at[ALONG] * arguments.chunk_step] = total;
}

// A thread for each element. Only those at the start of a run have work.
KERNEL(sum_runs, Parameter, THREADS) {
    Index at[5] = {};
    if (!arguments.find(at)) return;
    const u32* keys = arguments.keys + at[SORTED];
    const u32 first = (u32)at[ALONG], key = keys[first];
    if (first > 0 && keys[first - 1] == key) return;
    T* target = arguments.sparse + at[SPARSE] + key * arguments.sparse_step;
    Sum total = load_pack<NEIGHBOURS>(target, arguments.sparse_apart).to<Wide<T>>();

    // Most runs are short, so the search for the end starts small.
    u32 last = first, step = 1;
    const auto reaches = [&] { return step < arguments.length - last && keys[last + step] == key; };
    for (; reaches(); step *= 2) last += step;
    while (step /= 2) last += reaches() ? step : 0;

    const u32 end = last + 1, first_chunk = first / arguments.chunk_len + 1, end_chunk = end / arguments.chunk_len;
    if (first_chunk < end_chunk) {
        arguments.add(total, at, first, first_chunk * arguments.chunk_len);
#pragma unroll 8
        for (u32 chunk = first_chunk; chunk < end_chunk; chunk++) total += arguments.chunks[at[CHUNKS] + chunk * arguments.chunk_step];
    }
    arguments.add(total, at, first_chunk < end_chunk ? end_chunk * arguments.chunk_len : first, end);
    store_pack<NEIGHBOURS>(target, arguments.sparse_apart, total.to<T>());
}
