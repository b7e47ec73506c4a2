// A whole span of LSTM or GRU steps in one kernel, forward or backward. Only what the team needs is on
// the path from step to step: a step's results are stored, and its operands loaded, beside a product.
//
// Needs what `recurrence.cuh` lists, and
//   MERGES     whether the gates read only the sum of the input's product and the state's
//   MASKED     whether there is `active`
//   formula    the generated gates. `primitives/recurrence/cell.rs` gives the order of its operands

DEVICE void formula(const f32* in, f32* out);

// Within 2 units in the last place. An exact division branches, so a thread's cells could not overlap.
namespace op {
DEVICE f32 sigmoid(f32 a) { return __fdividef(1.0f, 1.0f + exp(-a)); }
}

// For each unit, the numbers that the forward pass keeps, and the gradients of the products.
constexpr int KEPT = 4, GRADIENTS = MERGES ? GATES : 2 * GATES;

template <typename E> struct Strided {
    const E* data;
    u64 strides[3];

    DEVICE const E* at(u64 time, u64 row, u64 column) const { return data + time * strides[0] + row * strides[1] + column * strides[2]; }
};

// [any, batch, PARTS * HIDDEN], contiguous.
template <typename E, int PARTS = 1> struct Dense {
    E* data;
};

struct Arguments {
    Teams teams;
    const T* weight;
    Strided<u8> active;
    // The forward pass finds the input's product here.
    Dense<T, KEPT> gates;
    // Before the first step, after each but the last in the order of running, and after the last.
    Dense<f32> c0, c_inner, c_last;
    u32 steps, batch, reverse, padding;

    Strided<f32> biases[2];
    Dense<T> h0, hs;

    Strided<T> d_hs;
    Strided<f32> d_c_last;
    Dense<T, GRADIENTS> d_gates;
    Dense<f32> d_h0, d_c0;
};

// A thread's cells in one array at one time.
template <typename E> struct Cells {
    const Member& member;
    E* const first;
    const u64 pitch;

    DEVICE E& at(int cell, int part) const { return first[16 * cell * pitch + part * HIDDEN]; }
    DEVICE f32 load(int cell, int part = 0) const { return member.has(cell) ? (f32)at(cell, part) : 0.0f; }
    DEVICE void store(f32 value, int cell, int part = 0) const { if (member.has(cell)) at(cell, part) = value; }
};

struct Span : Member {
    const Arguments& arguments;

    DEVICE explicit Span(const Arguments& arguments) : Member(arguments.teams), arguments(arguments) {}

    DEVICE u64 time(int step) const { return arguments.reverse ? arguments.steps - 1 - step : step; }

    template <typename E, int PARTS> DEVICE Cells<E> cells(Dense<E, PARTS> all, u64 time = 0) const {
        return {*this, opaque(all.data + (time * arguments.batch + row()) * (PARTS * HIDDEN) + unit), PARTS * HIDDEN};
    }

    template <typename E> DEVICE Cells<const E> cells(const Strided<E>& all, u64 time = 0) const {
        return {*this, opaque(all.at(time, row(), unit)), all.strides[1]};
    }

    // `c` after `step`, which may be -1.
    DEVICE Cells<f32> c_after(int step) const {
        const Dense<f32> c0 = arguments.c0, inner = arguments.c_inner, last = arguments.c_last;
        const bool is_last = step + 1 == arguments.steps;
        return cells(Dense<f32>{step < 0 ? c0.data : is_last ? last.data : inner.data}, step < 0 || is_last ? 0u : (u32)step);
    }
};

#define EACH_CELL UNROLL for (int cell = 0; cell < CELLS; cell++)
#define EACH(index, count) UNROLL for (int index = 0; index < count; index++)

template <typename Weights> DEVICE void forward(const Arguments& arguments) {
    constexpr int BIASES = GRADIENTS, STATE = BIASES + 2 * GATES;
    Span span(arguments);
    // The first two of `out` are `h` and `c`.
    f32 in[CELLS][STATE + 3] = {}, out[CELLS][2 + KEPT], biases[2 * GATES];
    const auto publish = [&] { span.publish([&](int cell, int) { return out[cell][0]; }); };
    const auto store = [&](int step, int cell) {
        span.cells(arguments.hs, span.time(step)).store(out[cell][0], cell);
        span.c_after(step).store(out[cell][1], cell);
        EACH(part, KEPT) span.cells(arguments.gates, span.time(step)).store(out[cell][2 + part], cell, part);
    };

    EACH_CELL out[cell][0] = span.cells(arguments.h0).load(cell), out[cell][1] = span.cells(arguments.c0).load(cell);
    publish();
    EACH(i, 2 * GATES) biases[i] = span.unit < HIDDEN ? *arguments.biases[i / GATES].at(0, 0, i % GATES * HIDDEN + span.unit) : 0.0f;
    const Weights weights(arguments.weight);
#pragma unroll 1
    for (int step = 0; step < arguments.steps; step++) {
        if (step > 0) publish();
        span.multiply(weights, [&](int cell) {
            EACH(gate, GATES) in[cell][gate] = span.cells(arguments.gates, span.time(step)).load(cell, gate);
            if (MASKED) in[cell][STATE + 1] = span.cells(arguments.active, span.time(step)).load(cell);
            if (step > 0) store(step - 1, cell);
        });
        EACH_CELL {
            EACH(gate, GATES) in[cell][BIASES - GATES + gate] = span.result(cell, gate) + (MERGES ? in[cell][gate] : -0.0f);
            EACH(i, 2 * GATES) in[cell][BIASES + i] = biases[i];
            in[cell][STATE] = out[cell][1], in[cell][STATE + 2] = out[cell][0];
            formula(in[cell], out[cell]);
        }
    }
    EACH_CELL store(arguments.steps - 1, cell);
}

template <typename Weights> DEVICE void backward(const Arguments& arguments) {
    Span span(arguments);
    f32 in[CELLS][KEPT + 6], out[CELLS][GRADIENTS + 2], d_h[CELLS] = {}, d_c[CELLS];
    const auto load = [&](int step, int cell) {
        EACH(part, KEPT) in[cell][part] = span.cells(arguments.gates, span.time(step)).load(cell, part);
        EACH(i, 2) in[cell][KEPT + i] = span.c_after(step - i).load(cell);
        in[cell][KEPT + 2] = span.cells(arguments.d_hs, span.time(step)).load(cell);
        if (MASKED) in[cell][KEPT + 5] = span.cells(arguments.active, span.time(step)).load(cell);
    };
    const auto differentiate = [&] {
        EACH_CELL {
            in[cell][KEPT + 3] = d_h[cell], in[cell][KEPT + 4] = d_c[cell];
            formula(in[cell], out[cell]);
            d_c[cell] = out[cell][GRADIENTS], d_h[cell] = MASKED ? out[cell][GRADIENTS + 1] : 0.0f;
        }
        span.publish([&](int cell, int gate) { return out[cell][GRADIENTS - GATES + gate]; });
    };

    EACH_CELL d_c[cell] = span.cells(arguments.d_c_last).load(cell);
    EACH_CELL load(arguments.steps - 1, cell);
    differentiate();
    const Weights weights(arguments.weight);
#pragma unroll 1
    for (int step = arguments.steps - 1;; step--) {
        span.multiply(weights, [&](int cell) {
            EACH(part, GRADIENTS) span.cells(arguments.d_gates, span.time(step)).store(out[cell][part], cell, part);
            if (step > 0) load(step - 1, cell);
        });
        EACH_CELL d_h[cell] += span.result(cell, 0);
        if (step == 0) break;
        differentiate();
    }
    EACH_CELL span.cells(arguments.d_h0).store(d_h[cell], cell), span.cells(arguments.d_c0).store(d_c[cell], cell);
}

template <typename Weights> DEVICE void run(const Arguments& arguments) {
    if constexpr (BACKWARD) {
        backward<Weights>(arguments);
    } else {
        forward<Weights>(arguments);
    }
}

KERNEL(recur, Arguments, THREADS, 1) {
    if constexpr (TENSOR_CORES) {
        run<TensorWeights>(arguments);
    } else {
        run<PlainWeights>(arguments);
    }
}
