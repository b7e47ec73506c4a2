// Two products of bf16 tiles, on Ampere's `mma.sync` or, with `WGMMA`, on Hopper's `wgmma`. Needs
// `SIZE`, the length of a tile's rows, and `THREADS`.
//
// Both give each warp 16 rows of a result, and lay them out alike: of each 8 columns, lane 4g + q has
// 2q and 2q + 1 of row g, and then the same of row g + 8. That is also the layout in which both take
// a left factor from registers. So all that lies between the products is the same code.

extern __shared__ __align__(1024) u8 shared[];

// Rows of `SIZE` in shared memory, as panels 128 bytes wide. A row's 16-byte chunks are permuted by its
// number, so that 8 rows of one column lie in 8 different groups of banks.
template <int ROWS> struct Tile {
    static constexpr int BYTES = ROWS * SIZE * 2, PANEL_BYTES = ROWS * 128;
    u32 offset;

    DEVICE u32 place(int row, int chunk) const { return offset + chunk / 8 * PANEL_BYTES + row * 128 + (chunk % 8 ^ row % 8) * 16; }
    DEVICE u32 address(int row, int chunk) const { return (u32)__cvta_generic_to_shared(shared) + place(row, chunk); }

    // Starts to copy a matrix of `rows` by `size`. Zeros fill the rest.
    DEVICE void fetch(const bf16* from, u64 row_step, int rows, int size) const {
        constexpr int CHUNKS = SIZE / 8, ROWS_AT_ONCE = THREADS / CHUNKS;
        const int chunk = threadIdx.x % CHUNKS, first = threadIdx.x / CHUNKS, left = chunk * 8 < size ? rows - first : 0;
        from += first * row_step + chunk * 8;
        UNROLL for (int row = 0; row < ROWS; row += ROWS_AT_ONCE, from += ROWS_AT_ONCE * row_step) {
            const u32 to = ROWS_AT_ONCE % 8 == 0 ? address(first, chunk) + row * 128 : address(first + row, chunk);
            asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(row < left ? 16 : 0));
        }
    }
};

DEVICE void fetch_number(f32* to, const f32* from, bool is_there) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from), "r"(is_there ? 4 : 0));
}

// Waits for all that the block's threads have fetched.
DEVICE void await_fetches() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    if constexpr (WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
}

DEVICE u32 round_pair(f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// A warp's 16 rows of a result.
template <int COLUMNS> struct Sums {
    f32 at[COLUMNS / 8][4];

    // Keeps the compiler from moving their uses across the start or the end of a `wgmma`.
    DEVICE void pin() {
        UNROLL for (int index = 0; WGMMA && index < COLUMNS / 2; index++) asm volatile("" : "+f"(at[index / 4][index % 4])::"memory");
    }
};

// The same, rounded to be a left factor.
template <int COLUMNS> struct Factor {
    u32 at[COLUMNS / 16][4];

    DEVICE explicit Factor(const Sums<COLUMNS>& sums) {
        UNROLL for (int pair = 0; pair < COLUMNS / 4; pair++) {
            at[pair / 4][pair % 4] = round_pair(sums.at[pair / 2][pair % 2 * 2], sums.at[pair / 2][pair % 2 * 2 + 1]);
            if constexpr (WGMMA) asm volatile("" : "+r"(at[pair / 4][pair % 4])::"memory");
        }
    }
};

DEVICE void mma(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four matrices of 8 by 8, of which each lane gives the address of one row.
#define LOAD_MATRICES(how, to, from) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from))

// What `wgmma` knows of a tile: where it starts, that groups of 8 rows are 1,024 bytes apart, and that
// its chunks are permuted.
DEVICE u64 describe(u32 address) { return 1ull << 62 | 64ull << 32 | 64 << 16 | address >> 4; }

#define SUMS_8(at, n) "+f"(at[n][0]), "+f"(at[n][1]), "+f"(at[n][2]), "+f"(at[n][3])
#define SUMS_32(at, n) SUMS_8(at, n), SUMS_8(at, n + 1), SUMS_8(at, n + 2), SUMS_8(at, n + 3)
#define SUMS_64(at, n) SUMS_32(at, n), SUMS_32(at, n + 4)
#define REGISTERS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"

// Starts `sums = left · rightᵀ`, with the warp's own 16 rows of `left`.
template <int ROWS, int COLUMNS> DEVICE void start_scores(Sums<COLUMNS>& sums, Tile<ROWS> left, Tile<COLUMNS> right) {
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if constexpr (WGMMA) {
        static_assert(!WGMMA || COLUMNS == 64, "the instruction's width");
        const u64 left_start = describe(left.address(warp / 4 * 64, 0)), right_start = describe(right.address(0, 0));
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (int step = 0; step < SIZE / 16; step++) {
            const u64 a = left_start + (step / 4 * left.PANEL_BYTES + step % 4 * 32) / 16;
            const u64 b = right_start + (step / 4 * right.PANEL_BYTES + step % 4 * 32) / 16;
            asm volatile("{.reg .pred adds; setp.ne.b32 adds, %34, 0;"
                         "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" REGISTERS_32 "}, %32, %33, adds, 1, 1, 0, 0;}"
                         : SUMS_64(sums.at, 0) : "l"(a), "l"(b), "r"(step));
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    } else {
        sums = {};
        UNROLL for (int step = 0; step < SIZE / 16; step++) {
            u32 a[4], b[4];
            LOAD_MATRICES("", a, left.address(warp * 16 + lane % 16, 2 * step + lane / 16));
            UNROLL for (int n = 0; n < COLUMNS / 16; n++) {
                LOAD_MATRICES("", b, right.address(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2) + n * 16 * 128);
                mma(sums.at[2 * n], a, b[0], b[1]);
                mma(sums.at[2 * n + 1], a, b[2], b[3]);
            }
        }
    }
}

// Starts `sums += left · right`, with the first `WIDTH` columns of `right`.
template <int WIDTH, int COLUMNS> DEVICE void start_sums(Sums<WIDTH>& sums, const Factor<COLUMNS>& left, Tile<COLUMNS> right) {
    const int lane = threadIdx.x % WARP;
    if constexpr (WGMMA) {
        const u64 start = describe(right.address(0, 0));
        sums.pin();
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (int step = 0; step < COLUMNS / 16; step++) {
            UNROLL for (int panel = 0; panel < WIDTH / 64; panel++) {
                const u32(&a)[4] = left.at[step];
                asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" REGISTERS_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                             : SUMS_64(sums.at, 8 * panel)
                             : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(start + (panel * right.PANEL_BYTES + step * 16 * 128) / 16));
            }
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    } else {
        UNROLL for (int step = 0; step < COLUMNS / 16; step++) {
            UNROLL for (int n = 0; n < WIDTH / 16; n++) {
                u32 b[4];
                LOAD_MATRICES(".trans", b, right.address(lane % 16, 2 * n + lane / 16) + step * 16 * 128);
                mma(sums.at[2 * n], left.at[step], b[0], b[1]);
                mma(sums.at[2 * n + 1], left.at[step], b[2], b[3]);
            }
        }
    }
}

// Waits for `sums`, after which `LATER` other products were started.
template <int LATER, int COLUMNS> DEVICE void await(Sums<COLUMNS>& sums) {
    if constexpr (WGMMA) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
    sums.pin();
}
