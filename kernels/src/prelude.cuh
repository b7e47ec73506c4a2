typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

// The architecture whose instructions may be used. Kernels test this and never `__CUDA_ARCH__`, so
// that a card that acts as an older one runs that one's code.
#ifndef KERNEL_ARCH
#define KERNEL_ARCH __CUDA_ARCH__
#endif

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

// From Hopper on, a kernel is started as the one before it ends, without waiting for that one's writes
// to land. That hides the time that starting takes, but it must then wait for them itself.
DEVICE void await_earlier_kernels() {
#if KERNEL_ARCH >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Heads a kernel's body, in which its one parameter is `arguments`, of `Type`. The rest are the
// threads of a block, and then perhaps the blocks that must fit on a multiprocessor.
#define KERNEL(name, Type, ...) \
    DEVICE void name##_body(const Type& arguments); \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const Type arguments) { \
        await_earlier_kernels(); \
        name##_body(arguments); \
    } \
    DEVICE void name##_body(const Type& arguments)

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffffu;

// The upper half of an f32. It is only stored: all arithmetic is on the f32 that it converts to.
struct bf16 {
    u16 bits;

    bf16() = default;

    // To the nearest, and ties to even.
    DEVICE bf16(f32 value) {
        u32 word = __float_as_uint(value);
#if KERNEL_ARCH >= 800
        // The paired form runs at a higher rate than the single one.
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(value), "f"(0.0f));
#else
        word = value != value ? 0x7fff0000u : word + 0x7fffu + (word >> 16 & 1);
#endif
        bits = (u16)(word >> 16);
    }

    DEVICE operator f32() const { return __uint_as_float((u32)bits << 16); }
};

// The type to compute in, for elements that are stored as `T`.
template <typename T> struct Arithmetic { typedef T Type; };
template <> struct Arithmetic<bf16> { typedef f32 Type; };
template <typename T> using Wide = typename Arithmetic<T>::Type;

template <typename T> DEVICE T from_bits(u64 bits) { return (T)bits; }
template <> DEVICE f32 from_bits<f32>(u64 bits) { return __uint_as_float((u32)bits); }
template <> DEVICE f64 from_bits<f64>(u64 bits) { return __longlong_as_double((i64)bits); }

template <typename T> DEVICE T infinity() { return (T)__uint_as_float(0x7f800000u); }

// The scalar operations of generated code, which agree with the CPU's.
namespace op {

template <typename T> DEVICE T add(T a, T b) { return a + b; }
template <typename T> DEVICE T sub(T a, T b) { return a - b; }
template <typename T> DEVICE T mul(T a, T b) { return a * b; }
template <typename T> DEVICE T neg(T a) { return -a; }

// Signed overflow is undefined, so integers wrap through their unsigned type.
#define WRAPPING(T, U) \
    DEVICE T add(T a, T b) { return (T)((U)a + (U)b); } \
    DEVICE T sub(T a, T b) { return (T)((U)a - (U)b); } \
    DEVICE T mul(T a, T b) { return (T)((U)a * (U)b); } \
    DEVICE T neg(T a) { return (T)((U)0 - (U)a); }
WRAPPING(i32, u32)
WRAPPING(i64, u64)

template <typename T> DEVICE bool is_negative(T a) { return a < 0; }
DEVICE bool is_negative(u8) { return false; }

template <typename T> DEVICE T abs(T a) { return is_negative(a) ? neg(a) : a; }
template <typename T> DEVICE T sign(T a) { return (T)((a > 0) - is_negative(a)); }
template <typename T> DEVICE T relu(T a) { return is_negative(a) ? (T)0 : a; }
template <typename T> DEVICE T min(T a, T b) { return a != a || a < b ? a : b; }
template <typename T> DEVICE T max(T a, T b) { return a != a || a > b ? a : b; }
template <typename T> DEVICE T eq(T a, T b) { return (T)(a == b); }
template <typename T> DEVICE T ne(T a, T b) { return (T)(a != b); }
template <typename T> DEVICE T lt(T a, T b) { return (T)(a < b); }
template <typename T> DEVICE T le(T a, T b) { return (T)(a <= b); }

template <typename T> DEVICE bool is_minus_one(T a) { return is_negative(a) && a == (T)-1; }

// Moves a truncating division's remainder to the divisor's side of zero.
template <typename T> DEVICE T toward_divisor(T left, T divisor) {
    return left != 0 && is_negative(left) != is_negative(divisor) ? (T)(left + divisor) : left;
}

template <typename T> DEVICE T rem(T a, T b) {
    return b == 0 || is_minus_one(b) ? (T)0 : toward_divisor((T)(a % b), b);
}

template <typename T> DEVICE T div(T a, T b) {
    if (b == 0) return 0;
    if (is_minus_one(b)) return neg(a);
    return (T)(a / b - (a % b != 0 && is_negative(a) != is_negative(b)));
}

#define FLOAT_FUNCTION(name, c_name) \
    DEVICE f32 name(f32 a) { return ::c_name##f(a); } \
    DEVICE f64 name(f64 a) { return ::c_name(a); }
FLOAT_FUNCTION(abs, fabs)
FLOAT_FUNCTION(floor, floor)
FLOAT_FUNCTION(round, rint)
FLOAT_FUNCTION(sqrt, sqrt)
FLOAT_FUNCTION(exp, exp)
FLOAT_FUNCTION(expm1, expm1)
FLOAT_FUNCTION(log, log)
FLOAT_FUNCTION(log1p, log1p)
FLOAT_FUNCTION(sin, sin)
FLOAT_FUNCTION(cos, cos)
FLOAT_FUNCTION(tanh, tanh)
FLOAT_FUNCTION(erf, erf)

template <typename T> DEVICE T sigmoid(T a) { return (T)1 / ((T)1 + exp(-a)); }
DEVICE f32 div(f32 a, f32 b) { return a / b; }
DEVICE f64 div(f64 a, f64 b) { return a / b; }
DEVICE f32 rem(f32 a, f32 b) { return toward_divisor(::fmodf(a, b), b); }
DEVICE f64 rem(f64 a, f64 b) { return toward_divisor(::fmod(a, b), b); }
DEVICE i32 rank(f32 a) { return a != a ? 0x7fffffff : a < 0 ? -__float_as_int(-a) : __float_as_int(::fabsf(a)); }
DEVICE f32 pow(f32 a, f32 b) { return ::powf(a, b); }
DEVICE f64 pow(f64 a, f64 b) { return ::pow(a, b); }
DEVICE f32 atan2(f32 a, f32 b) { return ::atan2f(a, b); }
DEVICE f64 atan2(f64 a, f64 b) { return ::atan2(a, b); }

// A float to an integer, as Rust's `as` does it: toward zero, saturating, and 0 for NaN.
template <typename T> DEVICE T saturate(f64 a);
template <> DEVICE i64 saturate<i64>(f64 a) { return a != a ? 0 : __double2ll_rz(a); }
template <> DEVICE i32 saturate<i32>(f64 a) { return a != a ? 0 : __double2int_rz(a); }
template <> DEVICE u8 saturate<u8>(f64 a) { return a > 0 ? (u8)__double2int_rz(::fmin(a, 255.0)) : 0; }

}  // namespace op

// Philox4x32-10: one lane of 64 random bits, the same as the CPU's.
DEVICE u64 philox(u64 position, u64 seed, u64 draw, int lane) {
    u32 a = (u32)position, b = (u32)(position >> 32), c = (u32)draw, d = (u32)(draw >> 32);
    u32 key0 = (u32)seed, key1 = (u32)(seed >> 32);
#pragma unroll
    for (int round = 0; round < 10; round++) {
        const u64 first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
        a = (u32)(second >> 32) ^ b ^ key0;
        b = (u32)second;
        c = (u32)(first >> 32) ^ d ^ key1;
        d = (u32)first;
        key0 += 0x9E3779B9u;
        key1 += 0xBB67AE85u;
    }
    return lane == 0 ? (u64)a << 32 | b : (u64)c << 32 | d;
}

// A draw is passed relative to a number in memory, so that a step's arguments repeat exactly.
DEVICE u64 whole_draw(u64 relative, u64 base_address) { return relative + __ldg((const u64*)base_address); }

// The top bits of a lane as a number in [0, 1).
template <typename T> DEVICE T uniform(u64 bits);
template <> DEVICE f32 uniform<f32>(u64 bits) { return (f32)(u32)(bits >> 40) * (1.0f / (1 << 24)); }
template <> DEVICE f64 uniform<f64>(u64 bits) { return (f64)(bits >> 11) * (1.0 / (1ull << 53)); }

// The first bad value that a kernel has met. The host reads it at its next wait.
struct Fault {
    u64 check;
    i64 value;
    i64 bound;
};

struct Reporter {
    Fault* fault;
    // Names the call being run. Zero asks for no report.
    u64 id;

    DEVICE void report(i64 value, i64 bound) const {
        if (id != 0 && atomicCAS(&fault->check, 0ull, id) == 0) {
            fault->value = value;
            fault->bound = bound;
        }
    }

    // An index that is safe to use.
    DEVICE i64 clamp(i64 index, i64 size) const {
        if ((u64)index < (u64)size) return index;
        report(index, size);
        return index < 0 ? 0 : size - 1;
    }
};
