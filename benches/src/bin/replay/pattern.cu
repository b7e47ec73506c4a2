// The pattern of `pattern.rs`, written and checked on the card.

typedef unsigned long long u64;

#define FOR_EACH_WORD(i, count) \
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (u64)gridDim.x * blockDim.x)

__device__ u64 word(u64 line, u64 index) { return ((line << 40) + index) * 0x9E3779B97F4A7C15ull; }

extern "C" __global__ void fill(u64* words, u64 count, u64 line) {
    FOR_EACH_WORD(i, count) words[i] = word(line, i);
}

// Lowers `first_damaged` to `line` if any word differs.
extern "C" __global__ void check(const u64* words, u64 count, u64 line, u64* first_damaged) {
    u64 difference = 0;
#pragma unroll 4
    FOR_EACH_WORD(i, count) difference |= words[i] ^ word(line, i);
    if (difference) atomicMin(first_damaged, line);
}
