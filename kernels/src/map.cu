// Needs the loops, the group, `RANK`, `SCALARS`, and the generated `evaluate`, which loads a group's
// inputs and stores its outputs.

constexpr int THREADS = 256;

struct Arguments {
    // Null, unless this is an update, which must not happen after a fault.
    const Fault* fault;
    IndexField count;
};

struct Parameter : Arguments {
    u64 address[OPERANDS];
    u64 scalars[SCALARS];
    Loops<RANK, OPERANDS> loops;
};

KERNEL(map, Parameter, THREADS) {
    if (arguments.fault && arguments.fault->check) return;
    // Either way, each access of a warp is to consecutive elements.
    const Index block = (Index)blockIdx.x * (THREADS * GROUP);
    const Index first = block + (NEIGHBOURS ? threadIdx.x * GROUP : threadIdx.x);
    if (first >= arguments.count) return;

    const Index start[OPERANDS] = {};
    Group group = {arguments.address};
    group.place(arguments.loops, start, first, NEIGHBOURS ? 1 : THREADS, arguments.count);
    evaluate(group, arguments.scalars);
}
