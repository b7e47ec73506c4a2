// What the narrow convolutions share: bringing tiles of a signal into shared memory, well ahead of
// their use. Needs
//   T                        f32 or bf16: the type of what is convolved, until it is in shared memory
//   INPUTS, OUTPUTS, TAPS    the channels on each side, and the kernel's size
//   TF32                     whether to multiply on tensor cores
//   THREADS, RESIDENT        a block's threads, and the blocks whose registers must fit in an SM
//   TILE                     the positions that a block takes at once: a power of two
//   IN_ROWS, OUT_ROWS        the channels that it takes at once: multiples of 8 (of 16 for TF32's outputs)
//   STAGES                   the buffers that it fills in turn
//   SKEWED                   see `Panel`

constexpr int WARPS = THREADS / WARP;
constexpr int IN_PANELS = (INPUTS + IN_ROWS - 1) / IN_ROWS;
constexpr int OUT_PANELS = (OUTPUTS + OUT_ROWS - 1) / OUT_ROWS;

// [batch, channels, length], with stride 1 along the length.
struct Signal {
    T* data;
    i64 batch_stride;
    i64 channel_stride;
    i64 length;

    DEVICE T* at(u32 batch, int channel, i64 position) const {
        return data + batch * batch_stride + channel * channel_stride + position;
    }
};

// Visits tiles `first`, `first + step` and so on, of a batch of signals. There are under 2^31.
struct Walk {
    u32 batch, tile;
    u32 tiles_across, batch_step, tile_step;

    DEVICE Walk(u32 first, u32 step, u32 across)
        : batch(first / across), tile(first % across), tiles_across(across), batch_step(step / across), tile_step(step % across) {}

    DEVICE i64 position() const { return (i64)tile * TILE; }

    DEVICE void advance() {
        batch += batch_step;
        tile += tile_step;
        if (tile >= tiles_across) tile -= tiles_across, batch++;
    }
};

// How many of `tiles` such a walk visits.
DEVICE u32 visits(u32 first, u32 step, u32 tiles) { return (tiles - first + step - 1) / step; }

// `ROWS` of a signal's `CHANNELS` by `TILE` positions, in shared memory.
//
// Rows start at any multiple of 4 bytes, but channels four apart always lie alike against 16 bytes.
// So the rows are kept in four such classes, and a quarter of the block copies each, as widely as
// the class allows. A `SKEWED` panel always copies 16 bytes at a time, from the boundary before each
// row; in return its rows start up to three floats late, and must be read a float at a time.
// Rows of bf16 pass through registers, and never start late.
template <int ROWS, int PITCH, int CHANNELS> struct Panel {
    static constexpr int CLASS_ROWS = ROWS / 4, TEAM = THREADS / 4;

    f32* floats;
    u32 first_skew, skew_step;

    // The panel whose first element is `corner`, of `signal`.
    DEVICE Panel(f32* floats, const Signal& signal, const T* corner)
        : floats(floats), first_skew((u32)(u64)corner / 4), skew_step((u32)signal.channel_stride) {}

    static DEVICE int channel_of(int row) { return row % CLASS_ROWS * 4 + row / CLASS_ROWS; }

    DEVICE int skew(int row_class) const { return SKEWED && sizeof(T) == 4 ? (first_skew + row_class * skew_step) % 4 : 0; }

    DEVICE const f32* row(u32 number) const { return floats + number * PITCH + skew(number / CLASS_ROWS); }

    // Starts to fill a panel, with zeros for absent channels and for positions outside [0, end).
    static DEVICE void fetch(f32* floats, const Signal& signal, u32 batch, int channel, i64 position, i64 end) {
        const u32 row_class = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
        const T* from = signal.at(batch, channel + row_class, position);
        f32* to = floats + row_class * CLASS_ROWS * PITCH;
        const i64 stride = 4 * signal.channel_stride;
        const int rows = CHANNELS % ROWS == 0 ? CLASS_ROWS : (CHANNELS - channel - (int)row_class + 3) / 4;
        fetch_class(to, from, signal.data, stride, rows, member, position, end);
    }

    // All the loads come before any store, so that they are in flight together.
    static DEVICE void fetch_class(f32* to, const bf16* from, const bf16*, i64 stride, int rows, u32 member, i64 position, i64 end) {
        constexpr int ACROSS = TILE / TEAM;
        u32 bits[CLASS_ROWS][ACROSS];
        UNROLL for (int j = 0; j < ACROSS; j++) {
            const i64 place = position + member + j * TEAM;
            UNROLL for (int row = 0; row < CLASS_ROWS; row++) {
                const bool present = row < rows && place >= 0 && place < end;
                bits[row][j] = present ? __ldg(&(from + row * stride + member)[j * TEAM].bits) : 0;
            }
        }
        UNROLL for (int row = 0; row < CLASS_ROWS; row++) {
            UNROLL for (int j = 0; j < ACROSS; j++) to[row * PITCH + member + j * TEAM] = __uint_as_float(bits[row][j] << 16);
        }
    }

    // `anywhere` is an address that is valid.
    static DEVICE void fetch_class(f32* to, const f32* from, const f32* anywhere, i64 stride, int rows, u32 member, i64 position, i64 end) {
        const u32 late = (u32)(u64)from / 4 % 4;
        constexpr int MARGIN = SKEWED ? 4 : 0;

        if (position < MARGIN || position + TILE + MARGIN > end) {
#pragma unroll 1
            for (u32 i = member; i < CLASS_ROWS * TILE; i += TEAM) {
                const int row = i / TILE, column = i % TILE;
                const bool present = row < rows && position + column >= 0 && position + column < end;
                start_copy<1>(to + row * PITCH + column + (SKEWED ? late : 0), present ? from + row * stride + column : anywhere, present);
            }
        } else if (SKEWED) {
            copy_rows<4>(to, from - late, stride, rows, member);
            if (late != 0 && member < CLASS_ROWS) {
                start_copy<4>(to + member * PITCH + TILE, from - late + member * stride + TILE, (int)member < rows);
            }
        } else if (late == 0) {
            copy_rows<4>(to, from, stride, rows, member);
        } else if (late == 2) {
            copy_rows<2>(to, from, stride, rows, member);
        } else {
            copy_rows<1>(to, from, stride, rows, member);
        }
    }

    template <int WIDTH> static DEVICE void copy_rows(f32* to, const f32* from, i64 stride, int rows, u32 member) {
        constexpr int ACROSS = TILE / WIDTH < TEAM ? TILE / WIDTH : TEAM, DOWN = TEAM / ACROSS;
        const int first = member / ACROSS;
        to += first * PITCH + member % ACROSS * WIDTH;
        from += first * stride + member % ACROSS * WIDTH;
        UNROLL for (int row = 0; row < CLASS_ROWS; row += DOWN, from += DOWN * stride) {
            if (CLASS_ROWS % DOWN != 0 && first + row >= CLASS_ROWS) break;
            UNROLL for (int column = 0; column < TILE; column += ACROSS * WIDTH) {
                start_copy<WIDTH>(to + row * PITCH + column, from + column, CHANNELS % ROWS == 0 || first + row < rows);
            }
        }
    }
};

// Runs `fetch(stage)` `count` times, as far ahead of the stages' use as their number allows.
template <typename Fetch> struct Pipeline {
    Fetch fetch;
    u32 left;
    int stage = 0;

    DEVICE Pipeline(u32 count, Fetch fetch) : fetch(fetch), left(count) {
#pragma unroll 1
        for (int i = 0; i < STAGES - 1; i++) refill();
    }

    // Gives up the stage in use, and waits for the next.
    DEVICE int next() {
        await_copies<STAGES - 2>();
        __syncthreads();
        refill();
        return stage;
    }

    DEVICE void refill() {
        if (left != 0) fetch(stage), left--;
        close_copies();
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
};
