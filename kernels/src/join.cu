// Each row of the grid copies one part, which is runs of 16-byte words at even distances.

constexpr int THREADS = 256;
constexpr int WORDS_PER_THREAD = 4;
constexpr int MAX_RUNS = 16;

struct Stretch {
    const uint4* from;
    uint4* to;
    u32 words, run_words, from_step, to_step;

    DEVICE u64 place(u32 word, u32 step) const { return run_words == words ? word : (u64)(word / run_words) * step + word % run_words; }
};

struct Arguments {
    Stretch runs[MAX_RUNS];
};

KERNEL(join, Arguments, THREADS) {
    const Stretch run = arguments.runs[blockIdx.y];
    const u32 first = blockIdx.x * (THREADS * WORDS_PER_THREAD) + threadIdx.x;
    uint4 words[WORDS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < WORDS_PER_THREAD; i++) {
        if (first + i * THREADS < run.words) words[i] = run.from[run.place(first + i * THREADS, run.from_step)];
    }
#pragma unroll
    for (int i = 0; i < WORDS_PER_THREAD; i++) {
        if (first + i * THREADS < run.words) run.to[run.place(first + i * THREADS, run.to_step)] = words[i];
    }
}
