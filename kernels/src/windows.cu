// Moving between images and the matrix whose columns are their windows. Needs `T`, `Index`, and
//   TAPS_DOWN, TAPS_ACROSS    the taps that `fold` reads at once

constexpr int THREADS = 256;
enum { IMAGES, COLUMNS, DOWN, ACROSS };

// Along the height or the width, tap `t` of window `w` lies at `origin + w * stride + t * dilation`.
struct Axis {
    i64 origin;
    IndexField len;
    IndexField windows;
    IndexField taps;
    IndexField dilation;
    // How far apart neighbours lie in memory.
    IndexField image_step;
    IndexField window_step;
    IndexField tap_step;
    Divisor stride;
};

struct Arguments {
    T* images;
    T* columns;
    Axis down, across;
    u64 count;
};

struct Parameter : Arguments {
    // Besides two offsets, they count a thread's place along each axis.
    Loops<5, 4> loops;

    DEVICE bool find(Index (&at)[4]) const {
        const u64 thread = (u64)blockIdx.x * THREADS + threadIdx.x;
        if (thread < count) loops.advance((Index)thread, at);
        return thread < count;
    }
};

// A thread for each channel of each window.
KERNEL(unfold, Parameter, THREADS) {
    Index at[4] = {};
    if (!arguments.find(at)) return;
    const Axis &down = arguments.down, &across = arguments.across;
    const T* __restrict__ image = arguments.images + at[IMAGES];
    T* __restrict__ window = arguments.columns + at[COLUMNS];
    // A place in the padding before an image wraps around, and so fails the same test as one after.
    Index y = (Index)down.origin + at[DOWN] * down.stride.value;
    for (Index i = 0; i < down.taps; i++, y += down.dilation) {
        Index x = (Index)across.origin + at[ACROSS] * across.stride.value;
#pragma unroll 4
        for (Index j = 0; j < across.taps; j++, x += across.dilation) {
            const bool inside = y < down.len && x < across.len;
            window[i * down.tap_step + j * across.tap_step] = inside ? image[y * down.image_step + x * across.image_step] : T{};
        }
    }
}

// For each of `COUNT` taps, whether some window has it at `place`, and if so its offset among the columns.
template <int COUNT> struct Cover {
    bool has[COUNT];
    Index offsets[COUNT];

    DEVICE Cover(const Axis& axis, Index place, Index first_tap) {
        const Index past_first = place - (Index)axis.origin;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const Index tap = first_tap + i, reach = tap * axis.dilation, window = axis.stride.divide(past_first - reach);
            offsets[i] = window * axis.window_step + tap * axis.tap_step;
            has[i] = tap < axis.taps && past_first >= reach && window < axis.windows && window * axis.stride.value == past_first - reach;
        }
    }
};

// A thread for each element of the images, which adds what every window holds for it.
KERNEL(fold, Parameter, THREADS) {
    Index at[4] = {};
    if (!arguments.find(at)) return;
    const T* __restrict__ columns = arguments.columns + at[COLUMNS];
    T sum = arguments.images[at[IMAGES]];
    for (Index top = 0; top < arguments.down.taps; top += TAPS_DOWN) {
        for (Index left = 0; left < arguments.across.taps; left += TAPS_ACROSS) {
            const Cover<TAPS_DOWN> down(arguments.down, at[DOWN], top);
            const Cover<TAPS_ACROSS> across(arguments.across, at[ACROSS], left);
#pragma unroll
            for (int tap = 0; tap < TAPS_DOWN * TAPS_ACROSS; tap++) {
                const int i = tap / TAPS_ACROSS, j = tap % TAPS_ACROSS;
                sum += down.has[i] && across.has[j] ? columns[down.offsets[i] + across.offsets[j]] : T{};
            }
        }
    }
    arguments.images[at[IMAGES]] = sum;
}
