// A memmove towards lower addresses that reads and writes each byte once, however small the gap.
// `move_down.ptx` is made from this file by `generate-ptx.py`.
//
// A block takes one tile of the source into registers, says so, waits until the tiles that its
// destination covers have been read too, and stores. Those tiles all lie below its own.
//
// Tiles are handed out by ticket, not by block index, so every tile below a running block's
// belongs to a block that has started. That block announces its read before it waits for anything.
// So every wait ends, in whatever order and however few at a time the blocks are scheduled.

typedef unsigned long long u64;

// `mover.rs` repeats these.
constexpr unsigned THREADS = 256;
constexpr unsigned WORDS_PER_THREAD = 8;
constexpr unsigned TILE = THREADS * WORDS_PER_THREAD;  // in 16-byte words
constexpr unsigned MOST_TILES = 1 << 15;               // in one launch

constexpr unsigned TILE_BITS = 16;

// Seconds of polling. Only damaged state gets here, and a fault is better than a hung card.
constexpr unsigned MOST_POLLS = 1u << 25;

// Zero at first, and never reset: each launch has a number, counted on the card. So a launch's
// arguments depend on the move alone, and it can be replayed in a graph.
struct State {
    u64 ticket;  // launch << TILE_BITS | tile
    u64 rest_of_cache_line[15];
    // For each tile, (the last launch that read it + 1) << 1 | a bit that means nothing.
    u64 read_in[MOST_TILES];
};

__device__ void wait_until_read(volatile State* state, u64 tile, u64 launch) {
    for (unsigned polls = 0; state->read_in[tile] >> 1 != launch + 1; polls++) {
        if (polls == MOST_POLLS) __trap();
    }
}

// Moves `words` words from `source` to `source - gap`, with one block for each tile.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
move_down(uint4* source, u64 gap, unsigned words, State* state) {
    __shared__ u64 ticket;
    if (threadIdx.x == 0) {
        ticket = atomicAdd(&state->ticket, 1);
        // Whoever draws the last ticket turns the counter to the next launch's first.
        if (ticket % (1 << TILE_BITS) == gridDim.x - 1) {
            atomicAdd(&state->ticket, (1 << TILE_BITS) - gridDim.x);
        }
    }
    __syncthreads();
    const u64 launch = ticket >> TILE_BITS;
    const unsigned tile = ticket % (1 << TILE_BITS);
    const unsigned first = tile * TILE, last = min(first + TILE, words) - 1;

    uint4 held[WORDS_PER_THREAD];
#pragma unroll
    for (unsigned i = 0; i < WORDS_PER_THREAD; i++) {
        held[i] = __ldcg(source + min(first + i * THREADS + threadIdx.x, last));
    }
    // The barrier takes a value that depends on every load, so none is in flight past it.
    unsigned digest = 0;
#pragma unroll
    for (unsigned i = 0; i < WORDS_PER_THREAD; i++) {
        digest |= held[i].x | held[i].y | held[i].z | held[i].w;
    }
    const bool idle_bit = __syncthreads_or(digest);

    if (threadIdx.x == 0) {
        __threadfence();
        ((volatile State*)state)->read_in[tile] = (launch + 1) << 1 | idle_bit;
        // The destination covers at most two tiles. What lies below the source is free already.
        if (first >= gap) wait_until_read(state, (first - gap) / TILE, launch);
        if (last >= gap) wait_until_read(state, (last - gap) / TILE, launch);
        __threadfence();
    }
    __syncthreads();

    uint4* destination = source - gap;
#pragma unroll
    for (unsigned i = 0; i < WORDS_PER_THREAD; i++) {
        const unsigned word = first + i * THREADS + threadIdx.x;
        if (word <= last) destination[word] = held[i];
    }
}
