// A whole span of LSTM or GRU steps in one launch, forward or backward. Only what the team needs is on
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

    DEVICE f32 operator()(u64 time, u64 row, u64 column) const { return data[time * strides[0] + row * strides[1] + column * strides[2]]; }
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

struct Span : Member {
    const Arguments& arguments;

    DEVICE explicit Span(const Arguments& arguments) : Member(arguments.teams), arguments(arguments) {}

    DEVICE u64 time(int step) const { return arguments.reverse ? arguments.steps - 1 - step : step; }

    // `c` after `step`, which may be -1.
    DEVICE Dense<f32> c_after(int step) const {
        if (step < 0) return arguments.c0;
        if (step + 1 == arguments.steps) return arguments.c_last;
        return {arguments.c_inner.data + (u64)step * arguments.batch * HIDDEN};
    }

    template <typename E, int PARTS> DEVICE E& at(Dense<E, PARTS> all, u64 time, int cell, int part) const {
        return (all.data + (time * arguments.batch + row(0)) * (PARTS * HIDDEN) + unit)[(16 * cell * PARTS + part) * HIDDEN];
    }

    template <typename E, int PARTS> DEVICE f32 load(Dense<E, PARTS> all, u64 time, int cell, int part = 0) const {
        return has(cell) ? (f32)at(all, time, cell, part) : 0.0f;
    }

    template <typename E, int PARTS> DEVICE void store(f32 value, Dense<E, PARTS> all, u64 time, int cell, int part = 0) const {
        if (has(cell)) at(all, time, cell, part) = value;
    }

    template <typename E> DEVICE f32 load(const Strided<E>& all, u64 time, int cell) const { return has(cell) ? all(time, row(cell), unit) : 0.0f; }
};

#define EACH_CELL UNROLL for (int cell = 0; cell < CELLS; cell++)
#define EACH(index, count) UNROLL for (int index = 0; index < count; index++)

template <typename Weights> DEVICE void forward(const Arguments& arguments) {
    constexpr int BIASES = GRADIENTS, STATE = BIASES + 2 * GATES;
    Span span(arguments);
    // The first two of `out` are `h` and `c`.
    f32 in[CELLS][STATE + 3], out[CELLS][2 + KEPT], biases[2 * GATES];
    const auto publish = [&] {
        EACH_CELL span.publish(cell, 0, out[cell][0]);
        span.arrive();
    };
    const auto store = [&](int step) {
        EACH_CELL {
            span.store(out[cell][0], arguments.hs, span.time(step), cell);
            span.store(out[cell][1], span.c_after(step), 0, cell);
            EACH(part, KEPT) span.store(out[cell][2 + part], arguments.gates, span.time(step), cell, part);
        }
    };

    EACH_CELL out[cell][0] = span.load(arguments.h0, 0, cell), out[cell][1] = span.load(arguments.c0, 0, cell);
    publish();
    EACH(i, 2 * GATES) biases[i] = span.unit < HIDDEN ? arguments.biases[i / GATES](0, 0, i % GATES * HIDDEN + span.unit) : 0.0f;
    const Weights weights(arguments.weight);
#pragma unroll 1
    for (int step = 0; step < arguments.steps; step++) {
        if (step > 0) publish();
        span.multiply(weights, [&] {
            EACH_CELL {
                EACH(gate, GATES) in[cell][gate] = span.load(arguments.gates, span.time(step), cell, gate);
                if (MASKED) in[cell][STATE + 1] = span.load(arguments.active, span.time(step), cell);
            }
            if (step > 0) store(step - 1);
        });
        EACH_CELL {
            EACH(gate, GATES) in[cell][BIASES - GATES + gate] = span.result(cell, gate) + (MERGES ? in[cell][gate] : -0.0f);
            EACH(i, 2 * GATES) in[cell][BIASES + i] = biases[i];
            in[cell][STATE] = out[cell][1], in[cell][STATE + 2] = out[cell][0];
            formula(in[cell], out[cell]);
        }
    }
    store(arguments.steps - 1);
}

template <typename Weights> DEVICE void backward(const Arguments& arguments) {
    Span span(arguments);
    f32 in[CELLS][KEPT + 6], out[CELLS][GRADIENTS + 2], d_h[CELLS] = {}, d_c[CELLS];
    const auto load = [&](int step) {
        EACH_CELL {
            EACH(part, KEPT) in[cell][part] = span.load(arguments.gates, span.time(step), cell, part);
            EACH(i, 2) in[cell][KEPT + i] = span.load(span.c_after(step - i), 0, cell);
            in[cell][KEPT + 2] = span.load(arguments.d_hs, span.time(step), cell);
            if (MASKED) in[cell][KEPT + 5] = span.load(arguments.active, span.time(step), cell);
        }
    };
    const auto differentiate = [&] {
        EACH_CELL {
            in[cell][KEPT + 3] = d_h[cell], in[cell][KEPT + 4] = d_c[cell];
            formula(in[cell], out[cell]);
            d_c[cell] = out[cell][GRADIENTS], d_h[cell] = MASKED ? out[cell][GRADIENTS + 1] : 0.0f;
        }
        EACH_CELL EACH(gate, GATES) span.publish(cell, gate, out[cell][GRADIENTS - GATES + gate]);
        span.arrive();
    };

    EACH_CELL d_c[cell] = span.load(arguments.d_c_last, 0, cell);
    load(arguments.steps - 1);
    differentiate();
    const Weights weights(arguments.weight);
#pragma unroll 1
    for (int step = arguments.steps - 1;; step--) {
        span.multiply(weights, [&] {
            EACH_CELL EACH(part, GRADIENTS) span.store(out[cell][part], arguments.d_gates, span.time(step), cell, part);
            if (step > 0) load(step - 1);
        });
        EACH_CELL d_h[cell] += span.result(cell, 0);
        if (step == 0) break;
        differentiate();
    }
    EACH_CELL span.store(d_h[cell], arguments.d_h0, 0, cell), span.store(d_c[cell], arguments.d_c0, 0, cell);
}

template <typename Weights> DEVICE void run(const Arguments& arguments) {
    if constexpr (BACKWARD) {
        backward<Weights>(arguments);
    } else {
        forward<Weights>(arguments);
    }
}

KERNEL(THREADS, 1) recur(const Arguments arguments) {
    if constexpr (TENSOR_CORES) {
        run<TensorWeights>(arguments);
    } else {
        run<PlainWeights>(arguments);
    }
}
