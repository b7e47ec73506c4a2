// Needs the loops, the group, `KEPT_RANK`, `FOLDED_RANK`, `SCALARS`, `OUTPUTS`, the type `T`, `fold`
// and its `neutral`, and the generated `evaluate`, which loads a group and gives its results.
//
// With `ALONG_MEMORY` a group is several terms of one result; otherwise, one term of several results.
// Which thread takes which terms does not depend on how they are loaded, so neither does the sum.

constexpr int THREADS = 256;
constexpr int RESULTS = ALONG_MEMORY ? 1 : GROUP;

struct Arguments {
    IndexField kept_count;
    IndexField folded_count;
    // How many terms each blockIdx.y takes: a multiple of GROUP.
    IndexField share;
    // How many threads share a result: a power of two.
    IndexField lanes;
};

struct Parameter : Arguments {
    u64 address[OPERANDS];
    u64 scalars[SCALARS];
    // Each is [gridDim.y][kept_count].
    T* output[OUTPUTS];
    Loops<KEPT_RANK, OPERANDS> kept;
    Loops<FOLDED_RANK, OPERANDS> folded;
};

template <int COUNT> DEVICE T fold_all(const T* values) {
    if constexpr (COUNT == 1) return values[0];
    else return fold(fold_all<COUNT / 2>(values), fold_all<COUNT / 2>(values + COUNT / 2));
}

KERNEL(reduce, Parameter, THREADS) {
    const u32 lanes = (u32)arguments.lanes, slots = THREADS / lanes;
    const u32 lane = ALONG_MEMORY ? threadIdx.x % lanes : threadIdx.x / slots;
    const u32 slot = ALONG_MEMORY ? threadIdx.x / lanes : threadIdx.x % slots;
    const Index result = ((Index)blockIdx.x * slots + slot) * RESULTS;
    const Index begin = (Index)blockIdx.y * arguments.share;
    const Index end = op::min<Index>(begin + arguments.share, arguments.folded_count);

    T totals[OUTPUTS][GROUP];
#pragma unroll
    for (int index = 0; index < OUTPUTS * GROUP; index++) totals[index / GROUP][index % GROUP] = neutral();

    if (result < arguments.kept_count) {
        constexpr int STEP = ALONG_MEMORY ? GROUP : 1;
        Index start[OPERANDS] = {};
        Group first = {arguments.address};
        if (ALONG_MEMORY) arguments.kept.advance(result, start);
        else first.place(arguments.kept, start, result, 1, arguments.kept_count);
#pragma unroll 4
        for (Index term = begin + lane * STEP; term < end; term += lanes * STEP) {
            Group group = first;
            if (ALONG_MEMORY) group.place(arguments.folded, start, term, 1, end);
#pragma unroll
            for (int e = 0; e < GROUP; e++) {
                if (!ALONG_MEMORY) arguments.folded.advance(term, group.offset[e]);
            }
            T terms[OUTPUTS][GROUP];
            evaluate(group, arguments.scalars, terms);
#pragma unroll
            for (int index = 0; index < OUTPUTS * GROUP; index++) {
                T& total = totals[index / GROUP][index % GROUP];
                if (group.inside[index % GROUP]) total = fold(total, terms[index / GROUP][index % GROUP]);
            }
        }
    }

    __shared__ T shared[RESULTS][THREADS];
    const u32 apart = ALONG_MEMORY ? 1 : slots;
#pragma unroll
    for (int output = 0; output < OUTPUTS; output++) {
        T(&own)[GROUP] = totals[output];
        if (ALONG_MEMORY) own[0] = fold_all<GROUP>(own);
        for (u32 half = lanes / 2; half > 0; half /= 2) {
            if (ALONG_MEMORY && half < WARP) {
                own[0] = fold(own[0], (T)__shfl_down_sync(WHOLE_WARP, own[0], half));
                continue;
            }
            __syncthreads();
#pragma unroll
            for (int e = 0; e < RESULTS; e++) shared[e][threadIdx.x] = own[e];
            __syncthreads();
#pragma unroll
            for (int e = 0; e < RESULTS; e++) {
                if (lane < half) own[e] = fold(own[e], shared[e][threadIdx.x + half * apart]);
            }
        }
#pragma unroll
        for (int e = 0; e < RESULTS; e++) {
            if (lane == 0 && result + e < arguments.kept_count) {
                arguments.output[output][(u64)blockIdx.y * arguments.kept_count + result + e] = own[e];
            }
        }
    }
}
