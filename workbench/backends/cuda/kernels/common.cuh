// Helpers for all kernels. No CUDA header is included, so compiling needs nothing but NVRTC.
#pragma once

#include "args.h"
#include "frame.h"

#ifndef ARCH  // tests set it lower to run the code for older GPUs
#define ARCH __CUDA_ARCH__
#endif

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define BYTES(byte) (0x01010101u * (byte))

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFF;

DEVICE int lane_id() { return threadIdx.x % WARP; }
DEVICE int warp_id() { return threadIdx.x / WARP; }
__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE float minus_infinity() { return __uint_as_float(0xFF800000); }
DEVICE float silu(float x) { return x / (1 + expf(-x)); }

// ---- Ordering and timing ----

DEVICE u64 clock_ns() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    return now;
}

DEVICE Control *control_of(const Frame &frame) { return (Control *)frame.control; }
DEVICE u64 *stamps_of(const Frame &frame) { return (u64 *)(control_of(frame) + 1); }

// Every kernel holds one Span while it works. From sm_90 the kernels of a graph start as soon as an SM has room, several
// ahead of the one that runs, and load their weights. The constructor waits for the predecessor to finish, so nothing
// that the graph writes may be touched earlier. An op's time runs from that moment to the end of its last block, or to
// the same moment in a successor that waits so: stamping the end of every block would delay that successor.
struct Span {
    const Frame &frame;
    int first_stamp = 0;

    DEVICE explicit Span(const Frame &frame) : frame(frame) {
        if (takes_start() || (frame.end_stamp >= 0 && threadIdx.x == 0))
            first_stamp = *(volatile int *)&control_of(frame)->first_stamp;
#if ARCH >= 900
        asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
        asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
        if (!takes_start()) return;
        u64 now = clock_ns(), *start = stamps_of(frame) + first_stamp + frame.start_stamp;
        start[0] = now;
        if (frame.ends_previous) start[-1] = now;
    }

    DEVICE bool takes_start() const { return frame.start_stamp >= 0 && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0; }

    DEVICE void restart() const {
        if (takes_start()) stamps_of(frame)[first_stamp + frame.start_stamp] = clock_ns();
    }

    DEVICE ~Span() {
        if (frame.end_stamp < 0) return;
        __syncthreads();
        if (threadIdx.x == 0) atomicMax(stamps_of(frame) + first_stamp + frame.end_stamp, clock_ns());
    }
};

// Asks for the whole 16-byte pieces of a range to be brought into L2. One thread's call covers them all.
DEVICE void prefetch(const void *start, int bytes) {
#if ARCH >= 900
    int skipped = -(u64)start & 15;
    if (bytes >= skipped + 16)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((const u8 *)start + skipped), "r"((bytes - skipped) & ~15));
#endif
}

constexpr int LINE_BYTES = 128;

// Asks for the line around an address to be brought into L2.
DEVICE void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ---- Half precision, as bits ----

DEVICE float from_half(u32 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)bits));
    return x;
}

DEVICE u16 round_to_half(float x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

DEVICE u16 saturate_to_half(float x) { return round_to_half(x > 65504.f ? 65504.f : x < -65504.f ? -65504.f : x); }

DEVICE u32 pack_halves(float low, float high) {
#if ARCH >= 800
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return round_to_half(low) | (u32)round_to_half(high) << 16;
#endif
}

DEVICE uint4 pack_halves(const float *x) {
    return {pack_halves(x[0], x[1]), pack_halves(x[2], x[3]), pack_halves(x[4], x[5]), pack_halves(x[6], x[7])};
}

DEVICE u32 word(const uint4 &v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// As __byte_perm, but it spends no instruction on masking the selector, whose low four nibbles must each be below 8.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
    return picked;
}

// Each byte becomes eight copies of its top bit.
DEVICE u32 spread_top_bits(u32 bytes) {
    u32 spread;
    asm("prmt.b32 %0, %1, 0, 0xBA98;" : "=r"(spread) : "r"(bytes));
    return spread;
}

// (bits & mask) ^ flips in one instruction. Written out with two constants, it is compiled to two.
DEVICE u32 masked_and_flipped(u32 bits, u32 mask, u32 flips) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
    return result;
}

// `p` is 16-byte aligned.
DEVICE void load_floats8(const float *p, float *out) {
    float4 a = ((const float4 *)p)[0], b = ((const float4 *)p)[1];
    out[0] = a.x, out[1] = a.y, out[2] = a.z, out[3] = a.w, out[4] = b.x, out[5] = b.y, out[6] = b.z, out[7] = b.w;
}

// ---- Reductions; every participant gets the result ----

struct Sum {
    template <class T> static DEVICE T of(T a, T b) { return a + b; }
};
struct Max {
    static DEVICE float of(float a, float b) { return fmaxf(a, b); }
};

template <class Op, int LANES = WARP, class T> DEVICE T reduce_lanes(T x) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) x = Op::of(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

template <class Op> DEVICE float reduce_block(float x, float neutral) {
    __shared__ float parts[WARP];
    x = reduce_lanes<Op>(x);
    if (lane_id() == 0) parts[warp_id()] = x;
    __syncthreads();
    // `parts` is one array per Op, so a kernel may reduce once with each.
    return reduce_lanes<Op>(lane_id() < blockDim.x / WARP ? parts[lane_id()] : neutral);
}

DEVICE float inverse_rms(float squares, int size, float epsilon) { return rsqrtf(squares / size + epsilon); }
