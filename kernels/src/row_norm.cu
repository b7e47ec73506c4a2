// All the gradients of normalising rows, in one pass over them. Needs the input's type `T`, and
//   NARROW    whether the output's gradient is bf16
//   CENTRED   whether the mean was taken off
//   THREADS, PACKS, PACK   a thread has `PACKS` packs of each row
//
// A block takes a run of rows, so each of its threads keeps to its own columns. It sums their shares of
// the weight's and the bias's gradients in registers.

template <bool IS_NARROW> struct Slope { typedef f32 Type; };
template <> struct Slope<true> { typedef bf16 Type; };

struct Arguments {
    const Pack* input;
    const PackOf<Slope<NARROW>::Type>* gradient;
    const PackOf<f32>* weight;
    const f32 *means, *scales;
    // The input's gradient so far, or null.
    const Pack* earlier;
    Pack* for_input;
    // [blocks, columns], or null.
    PackOf<f32> *for_weight, *for_bias;
    u64 rows, rows_per_block, packs;
};

#define EACH_PACK _Pragma("unroll") for (u32 own = 0, pack = threadIdx.x; own < PACKS; own++, pack += THREADS) if (pack < arguments.packs)
#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < PACK; lane++)

KERNEL(row_norm_back, Arguments, THREADS) {
    // Rows take turns with these, so that each needs one barrier.
    __shared__ float2 warps[2][THREADS / WARP];
    const f32 share = 1.0f / (arguments.packs * PACK);
    const u64 first = blockIdx.x * arguments.rows_per_block, end = op::min(first + arguments.rows_per_block, arguments.rows);
    PackOf<f32> for_weight[PACKS] = {}, for_bias[PACKS] = {};
    for (u64 row = first; row < end; row++) {
        const u64 start = row * arguments.packs;
        const f32 mean = CENTRED ? arguments.means[row] : 0, scale = arguments.scales[row];
        // The normalised input, and its gradient.
        PackOf<f32> unit[PACKS], slope[PACKS];
        Pack earlier[PACKS] = {};
        EACH_PACK {
            unit[own] = Pack(arguments.input[start + pack]).to<f32>();
            slope[own] = PackOf<Slope<NARROW>::Type>(arguments.gradient[start + pack]).to<f32>();
            if (arguments.earlier) earlier[own] = arguments.earlier[start + pack];
        }
        f32 sum = 0, along = 0;
        EACH_PACK {
            const PackOf<f32> weight = arguments.weight[pack];
            EACH_LANE {
                f32 &u = unit[own].at[lane], &g = slope[own].at[lane];
                u = (u - mean) * scale;
                for_weight[own].at[lane] += g * u;
                if (CENTRED) for_bias[own].at[lane] += g;
                g *= weight.at[lane];
                if (CENTRED) sum += g;
                along += g * u;
            }
        }
        for (int apart = WARP / 2; apart > 0; apart /= 2) {
            if (CENTRED) sum += __shfl_xor_sync(WHOLE_WARP, sum, apart);
            along += __shfl_xor_sync(WHOLE_WARP, along, apart);
        }
        if (threadIdx.x % WARP == 0) warps[row % 2][threadIdx.x / WARP] = {sum, along};
        __syncthreads();
        sum = along = 0;
        for (const float2 part : warps[row % 2]) sum += part.x, along += part.y;
        EACH_PACK {
            Pack result;
            EACH_LANE result.at[lane] = earlier[own].at[lane] + (slope[own].at[lane] - sum * share - unit[own].at[lane] * (along * share)) * scale;
            arguments.for_input[start + pack] = result;
        }
    }
    EACH_PACK {
        if (arguments.for_weight) arguments.for_weight[blockIdx.x * arguments.packs + pack] = for_weight[own];
        if (arguments.for_bias) arguments.for_bias[blockIdx.x * arguments.packs + pack] = for_bias[own];
    }
}
