// Reaching global and shared memory, and the instructions of Ampere and later cards that C++ has no
// words for. Before sm_80 a copy is made at once, and the other instructions are not to be used.

extern __shared__ __align__(16) f32 shared[];

// Hides how a global address came about. The compiler would otherwise merge each offset from it into
// that sum, and work all of it out afresh at every access.
template <typename E> DEVICE E* opaque(E* address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

// Reads `COUNT` floats from shared memory, `RUN` at a time, with runs `apart` floats apart.
template <int RUN, int COUNT> DEVICE void read(f32 (&to)[COUNT], const f32* from, int apart = RUN) {
    struct alignas(4 * RUN) Run { f32 values[RUN]; };
    UNROLL for (int i = 0; i < COUNT; i += RUN) {
        const Run run = *(const Run*)(from + i / RUN * apart);
        UNROLL for (int j = 0; j < RUN; j++) to[i + j] = run.values[j];
    }
}

// Starts to copy `COUNT` floats, aligned to their size, into shared memory. Unless they are
// `present`, nothing is read and zeros arrive.
template <int COUNT> DEVICE void start_copy(f32* to, const f32* from, bool present) {
#if KERNEL_ARCH >= 800
    const u32 address = (u32)__cvta_generic_to_shared(to), bytes = present ? 4 * COUNT : 0;
    if constexpr (COUNT == 4) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes));
    } else {
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(bytes), "n"(4 * COUNT));
    }
#else
    struct __align__(4 * COUNT) Piece { f32 values[COUNT]; };
    *(Piece*)to = present ? *(const Piece*)from : Piece{};
#endif
}

// A bf16 is widened on the way, so it is copied at once.
template <int COUNT> DEVICE void start_copy(f32* to, const bf16* from, bool present) {
    static_assert(COUNT == 1);
    *to = present ? (f32)*from : 0.0f;
}

// Makes a group of the copies that this thread has started since the last one.
DEVICE void close_copies() {
#if KERNEL_ARCH >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the newest `PENDING`.
template <int PENDING> DEVICE void await_copies() {
#if KERNEL_ARCH >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

DEVICE u32 to_tf32(f32 value) {
    u32 rounded;
#if KERNEL_ARCH >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#endif
    return rounded;
}

// c[16, 8] += a[16, 8] · b[8, 8] across a warp. Lane 4g + q holds
//   a[g, q], a[g + 8, q], a[g, q + 4], a[g + 8, q + 4];   b[q, g], b[q + 4, g];
//   c[g, 2q], c[g, 2q + 1], c[g + 8, 2q], c[g + 8, 2q + 1].
// With `bf16` for `Factor`, each of those words of `a` and `b` is two terms.
template <typename Factor = f32> DEVICE void mma(f32 (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(shape, types) \
    asm("mma.sync.aligned." shape ".row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (sizeof(Factor) == 4) {
        MMA("m16n8k8", "tf32.tf32");
    } else {
        MMA("m16n8k16", "bf16.bf16");
    }
}

// Returns the count before. Whoever acquires a later count sees all that this thread wrote or saw before.
DEVICE u32 add_and_release(u32* counter, u32 amount) {
    u32 before;
    asm volatile("atom.add.release.gpu.global.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(amount) : "memory");
    return before;
}

DEVICE u32 acquire(const u32* counter) {
    u32 count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}
