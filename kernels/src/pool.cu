// Pooling over the middle axes of [outer, height, width, inner]. Every element of a result is one
// thread's, so nothing needs an atomic.
//
// A thread finds its windows once for `LANES` channels, which are neighbours in memory if `PACKED`,
// and else neighbours along `outer`. Needs the float `T`, `Index`, `LANES`, `PACKED`, `ADAPTIVE`
// and `WIDE_TAPS`.

constexpr int THREADS = 256;

template <int WIDE> struct TapType { typedef u8 Type; };
template <> struct TapType<1> { typedef i32 Type; };
typedef TapType<WIDE_TAPS>::Type Tap;
typedef Wide<T> Real;

// The windows along one axis. Places count from the start of the padding.
struct Axis {
    Divisor len;
    Divisor count;
    Divisor stride;
    Divisor dilation;
    IndexField size;
    IndexField reach;
    IndexField padding;
    IndexField counts_padding;

    // A window's first place, and the one past its last.
    DEVICE Index start(Index window) const {
        return ADAPTIVE ? count.divide(window * len.value) : window * stride.value;
    }
    DEVICE Index end(Index window) const {
        return ADAPTIVE ? count.divide((window + 1) * len.value - 1) + 1 : start(window) + reach;
    }

    // The first window whose extent holds an index of x, and the one past the last.
    DEVICE Index first_around(Index index) const {
        if (ADAPTIVE) return len.divide(index * count.value);
        return index + padding < reach ? 0 : stride.divide(index + padding - reach) + 1;
    }
    DEVICE Index past_around(Index index) const {
        if (ADAPTIVE) return len.divide((index + 1) * count.value - 1) + 1;
        return op::min<Index>(count.value, stride.divide(index + padding) + 1);
    }

    // Places in the padding before wrap around to large indices.
    DEVICE Index index_at(Index place) const { return place - padding; }
    DEVICE bool holds(Index index) const { return index < len.value; }

    // Whether a window around `index` has a tap there, and which.
    DEVICE bool tap_at(Index window, Index index, Index& tap) const {
        const Index distance = index + padding - start(window);
        tap = dilation.divide(distance);
        return tap * dilation.value == distance;
    }

    DEVICE Index divisor(Index window) const {
        if (counts_padding) return op::min<Index>(end(window), len.value + 2 * padding) - start(window);
        return op::min<Index>(end(window), len.value + padding) - op::max<Index>(start(window), padding);
    }
};

struct Arguments {
    T* x;
    T* y;
    Tap* taps;
    u64 threads;
    Axis down;
    Axis across;
    // How many threads share `inner`.
    Divisor groups;
};

template <typename E> struct alignas(PACKED ? LANES * sizeof(E) : sizeof(E)) Lanes {
    E at[LANES];

    template <typename Other> DEVICE Lanes<Other> as() const {
        Lanes<Other> others;
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) others.at[lane] = at[lane];
        return others;
    }
};

// A thread's channels in one operand.
template <typename E> struct Planes {
    E* first;
    Index width;
    Index inner;
    Index area;

    DEVICE Lanes<E> load(Index row, Index column) const {
        const E* element = first + (row * width + column) * inner;
        if (PACKED) return *(const Lanes<E>*)element;
        Lanes<E> lanes;
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) lanes.at[lane] = element[lane * area];
        return lanes;
    }

    DEVICE void store(Index row, Index column, const Lanes<E>& lanes) const {
        E* element = first + (row * width + column) * inner;
        if (PACKED) {
            *(Lanes<E>*)element = lanes;
            return;
        }
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) element[lane * area] = lanes.at[lane];
    }
};

// The element of the result that a thread writes, and its channels in each operand.
struct Work {
    Index row;
    Index column;
    Planes<T> x;
    Planes<T> y;
    Planes<Tap> taps;

    // Returns false for a thread past the end of a result of this height and width.
    DEVICE bool find(const Arguments& arguments, const Divisor& height, const Divisor& width) {
        const u64 number = (u64)blockIdx.x * blockDim.x + threadIdx.x;
        if (number >= arguments.threads) return false;
        const Index columns = arguments.groups.divide((Index)number);
        const Index rows = width.divide(columns), planes = height.divide(rows);
        column = columns - rows * width.value;
        row = rows - planes * height.value;

        const Index packed = PACKED ? LANES : 1;
        const Index inner = arguments.groups.value * packed, outer = planes * (LANES / packed);
        const Index channel = ((Index)number - columns * arguments.groups.value) * packed;
        const Axis &down = arguments.down, &across = arguments.across;
        const Index x_area = down.len.value * across.len.value * inner;
        const Index y_area = down.count.value * across.count.value * inner;
        x = {arguments.x + (outer * x_area + channel), across.len.value, inner, x_area};
        y = {arguments.y + (outer * y_area + channel), across.count.value, inner, y_area};
        taps = {arguments.taps + (outer * y_area + channel), across.count.value, inner, y_area};
        return true;
    }
};

// Calls `visit(tap, values)` for each tap of the thread's window that is not padding.
template <typename Visit> DEVICE void each_tap(const Arguments& arguments, const Work& work, Visit visit) {
    const Axis &down = arguments.down, &across = arguments.across;
    const Index bottom = down.end(work.row), left = across.start(work.column), right = across.end(work.column);
    for (Index i = 0, top = down.start(work.row); top < bottom; i++, top += down.dilation.value) {
        const Index h = down.index_at(top);
        if (!down.holds(h)) continue;
        for (Index j = 0, place = left; place < right; j++, place += across.dilation.value) {
            const Index w = across.index_at(place);
            if (across.holds(w)) visit((Tap)(i * across.size + j), work.x.load(h, w).as<Real>());
        }
    }
}

// Calls `visit(row, column, tap)` for each window that has a tap on the thread's element of x.
template <typename Visit> DEVICE void each_window(const Arguments& arguments, const Work& work, Visit visit) {
    const Axis &down = arguments.down, &across = arguments.across;
    const Index bottom = down.past_around(work.row);
    const Index left = across.first_around(work.column), right = across.past_around(work.column);
    for (Index i, row = down.first_around(work.row); row < bottom; row++) {
        if (!down.tap_at(row, work.row, i)) continue;
        for (Index j, column = left; column < right; column++) {
            if (across.tap_at(column, work.column, j)) visit(row, column, (Tap)(i * across.size + j));
        }
    }
}

KERNEL(pool_max, Arguments, THREADS) {
    Work work;
    if (!work.find(arguments, arguments.down.count, arguments.across.count)) return;
    Lanes<Real> best;
    Lanes<Tap> chosen = {};
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) best.at[lane] = -infinity<Real>();
    bool first = true;
    each_tap(arguments, work, [&](Tap tap, const Lanes<Real>& values) {
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            const Real value = values.at[lane];
            if (first || value > best.at[lane] || value != value) {
                best.at[lane] = value;
                chosen.at[lane] = tap;
            }
        }
        first = false;
    });
    work.y.store(work.row, work.column, best.as<T>());
    work.taps.store(work.row, work.column, chosen);
}

KERNEL(pool_pick, Arguments, THREADS) {
    Work work;
    if (!work.find(arguments, arguments.down.count, arguments.across.count)) return;
    const Lanes<Tap> chosen = work.taps.load(work.row, work.column);
    Lanes<Real> picked = {};
    each_tap(arguments, work, [&](Tap tap, const Lanes<Real>& values) {
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            if (chosen.at[lane] == tap) picked.at[lane] = values.at[lane];
        }
    });
    work.y.store(work.row, work.column, picked.as<T>());
}

KERNEL(pool_place, Arguments, THREADS) {
    Work work;
    if (!work.find(arguments, arguments.down.len, arguments.across.len)) return;
    Lanes<Real> sum = {};
    each_window(arguments, work, [&](Index row, Index column, Tap tap) {
        const Lanes<Tap> chosen = work.taps.load(row, column);
        const Lanes<Real> values = work.y.load(row, column).as<Real>();
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            if (chosen.at[lane] == tap) sum.at[lane] += values.at[lane];
        }
    });
    work.x.store(work.row, work.column, sum.as<T>());
}

KERNEL(pool_average, Arguments, THREADS) {
    Work work;
    if (!work.find(arguments, arguments.down.count, arguments.across.count)) return;
    Lanes<Real> sum = {};
    each_tap(arguments, work, [&](Tap, const Lanes<Real>& values) {
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) sum.at[lane] += values.at[lane];
    });
    const Real divisor = (Real)(arguments.down.divisor(work.row) * arguments.across.divisor(work.column));
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) sum.at[lane] /= divisor;
    work.y.store(work.row, work.column, sum.as<T>());
}

KERNEL(pool_spread, Arguments, THREADS) {
    Work work;
    if (!work.find(arguments, arguments.down.len, arguments.across.len)) return;
    Lanes<Real> sum = {};
    each_window(arguments, work, [&](Index row, Index column, Tap) {
        const Lanes<Real> values = work.y.load(row, column).as<Real>();
        const Real divisor = (Real)(arguments.down.divisor(row) * arguments.across.divisor(column));
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) sum.at[lane] += values.at[lane] / divisor;
    });
    work.x.store(work.row, work.column, sum.as<T>());
}
