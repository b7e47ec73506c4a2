// Does nothing for a while, so that a test can change the order in which streams get ahead.

struct Arguments {
    i64 cycles;
};

KERNEL(spin, Arguments, 1) {
    for (const i64 start = clock64(); clock64() - start < arguments.cycles;) {}
}
