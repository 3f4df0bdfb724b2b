"""A stand-in that runs the decoder's CUDA kernels, as written for sm_61, on the host. Needs no GPU.

It does not take matmul or gather. Threads are the coroutines of the emulator of `wb.ops`.
"""

import ctypes
import hashlib
import re
import subprocess
from collections import defaultdict
from dataclasses import replace
from itertools import product

from workbench.backends.args import C
from workbench.backends.base import Call, Compound, Resident
from workbench.backends.cuda import sources
from workbench.backends.cuda.grids import Chip
from workbench.backends.cuda.launches import plan_launches
from workbench.backends.cuda.weights import VramBackend
from workbench.backends.lowering import Addresses, lower
from workbench.common.storage import cached

from ..ops import emulator
from ..stand_in import StandInBackend, StandInQueue
from ..support import tool

CHIP = Chip(61, 4, 48 * 1024)
MOST_TOKENS = 40

_LANGUAGE = r"""
#include <math.h>
#include <string.h>
#include <ucontext.h>
#define ARCH 610
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __builtin_assume(fact)
#define __popc __builtin_popcount
#define __align__(n) __attribute__((aligned(n)))
typedef unsigned int u32;
struct alignas(8) uint2 { u32 x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
static struct { u32 x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
template <class To, class From> To as(From x) { To y; return memcpy(&y, &x, sizeof y), y; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T __ldg(const T *p) { return *p; }
template <class T> T __ldcg(const T *p) { return *p; }
template <class T> void atomicMax(T *p, T x) { *p = max(*p, x); }
static int atomicAdd(int *p, int x) { return (*p += x) - x; }
static u32 atomicInc(u32 *p, u32 most) { u32 old = *p; return *p = old >= most ? 0 : old + 1, old; }
static void __threadfence() {}
static float __uint_as_float(u32 x) { return as<float>(x); }
static u32 __float_as_uint(float x) { return as<u32>(x); }
static int __float2int_rn(float x) { return lrintf(x); }
static float __fdividef(float a, float b) { return a / b; }
template <class Byte = signed char> int __dp4a(u32 w, u32 x, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (Byte)(w >> i) * (signed char)(x >> i);
    return sum;
}
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static void sincospif(float x, float *sine, float *cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }
static u32 __byte_perm(u32 low, u32 high, u32 picks) {
    u32 out = 0;
    auto both = (unsigned long long)high << 32 | low;
    for (int i = 0; i < 4; i++) out |= (both >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
    return out;
}
static float half_at(u32 pair, int i) { return as<_Float16>((unsigned short)(pair >> 16 * i)); }
static u32 half_bits(float x) { return as<unsigned short>((_Float16)x); }
"""
_THREADS = emulator.COMMON[emulator.COMMON.index("static ucontext_t") :].replace("warp_id()", "threadIdx.x / 32")
_WARPS = r"""
static void __syncwarp() { wait_at(threadIdx.x / 32, 32); }
static int __shfl_xor_sync(u32 lanes, int x, int step) { return as<int>(__shfl_xor_sync(lanes, as<float>(x), step)); }
static float __shfl_sync(u32 lanes, float x, int lane) { return __shfl_xor_sync(lanes, x, threadIdx.x % 32 ^ lane); }
static void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    static u32 offered[2][1024][6];
    auto *warp = offered[turns[threadIdx.x / 32] % 2] + threadIdx.x / 32 * 32;
    u32 lane = threadIdx.x % 32, own[6] = {a[0], a[1], a[2], a[3], b0, b1};
    memcpy(warp[lane], own, sizeof own);
    __syncwarp();
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++)
            c[i] += half_at(warp[lane / 4 * 4 + k % 8 / 2][k / 8 * 2 + i / 2], k % 2)
                    * half_at(warp[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2][4 + k / 8], k % 2);
}
extern "C" void place(u32 y, u32 z, u32 ys, u32 zs) { blockIdx.y = y, blockIdx.z = z, gridDim.y = ys, gridDim.z = zs; }
"""
_INSTRUCTIONS = {
    "globaltimer": "now = 0;",
    r"prefetch\.global": "",
    "dp4a": "sum = __dp4a<u8>(w, x, sum);",
    r"prmt\.b32 %0, %1, 0, 0xBA98": "spread = (bytes >> 7 & BYTES(1)) * 0xFF;",
    r"prmt\.b32 %0, %1, %2": "picked = selector & 0x8888 ? 0 : __byte_perm(low, high, selector);",
    "lop3": "result = (bits & mask) ^ flips;",
    r"cvt\.f32\.f16": "x = half_at(bits, 0);",
    r"cvt\.rn\.f16\.f32": "bits = half_bits(x);",
    r"sub\.f16x2": "result = 0; for (int i = 0; i < 2; i++) "
    "result |= half_bits((half_at(x, i) - half_at(zero, i)) * half_at(scale, i)) << 16 * i;",
}


def lowered(op, tokens):
    """The op's call, on addresses that are never read."""
    addresses = defaultdict(lambda: 256)
    return lower(
        op, tokens, Addresses(lambda value: 256, defaultdict(lambda: Resident(256, None)), addresses, 256, 256)
    )


def specs_of(ops):
    """The kernels that these ops take for one token and for several."""
    calls = [lowered(op, tokens) for op in ops for tokens in (1, 2)]
    return list({launch.kernel: None for call in calls for launch in plan_launches(call, CHIP)})


def compile_for_host(specs):
    kernels = sources.source(*specs).partition('extern "C" __global__')[0]
    kernels = re.sub(
        r"#if ARCH < 750\n__device__ __noinline__ float4 .*?\n(?=constexpr int POSITIONS)", "", kernels, flags=re.DOTALL
    )
    kernels = kernels.replace("extern __shared__ uint4 shared[]", f"static uint4 shared[{CHIP.shared_bytes // 16}]")
    for instruction, statement in _INSTRUCTIONS.items():
        kernels = re.sub(rf"asm[^\n]*{instruction}[^\n]*", statement, kernels)
    entries = [
        f'extern "C" void {spec.name}(void **p) {{ {spec.function}(*({spec.args} *)p[0], *(Frame *)p[1]); }}'
        for spec in specs
    ]
    source = "\n".join([_LANGUAGE, _THREADS.replace("WARP", "32"), _WARPS, kernels, *entries]).encode()
    command = [tool("g++"), "-std=c++17", "-fno-strict-aliasing", "-shared", "-fPIC", "-w", "-x", "c++", "-", "-o"]
    name = f"kernels/cuda-on-host-{hashlib.sha256(source).hexdigest()[:16]}.so"
    return ctypes.CDLL(str(cached(name, lambda out: subprocess.run([*command, out], input=source, check=True))))


class CudaOnHost(StandInBackend):
    """Calls whose kernels are not among `specs` go to the CPU's, as do those over more than MOST_TOKENS."""

    def __init__(self, specs):
        super().__init__()
        self.specs, self.kernels = specs, compile_for_host(specs)

    def open_queue(self, threads):
        return _Queue(self)


class CudaProductsOnHost(CudaOnHost):
    """Weights stay in the order of VRAM, so every call must be among `specs`."""

    place = VramBackend.place


class _Queue(StandInQueue):
    def prepare(self, work, first_stamp, repeated):
        return super().prepare([self._emulated(item) for item in work], first_stamp, repeated)

    def _emulated(self, item):
        launches = plan_launches(item, CHIP) if isinstance(item, Call) else []
        if not launches or launches[0].kernel not in self._backend.specs:
            return item
        if getattr(item.args, "tokens", 0) > MOST_TOKENS:
            return item
        return Compound(tuple(self._step(launch, item) for launch in launches))

    def _step(self, launch, call):
        if launch.kernel.name.startswith("wb_gather"):
            return replace(call, kernel=C.KERNEL_GATHER, args=launch.args)
        kernels, (blocks, ys, zs) = self._backend.kernels, (*launch.grid, 1, 1)[:3]

        def run():
            control = sources.FRAME.Control(position=self.position)
            frame = sources.FRAME.Frame(ctypes.addressof(control), -1, -1)
            both = (ctypes.c_void_p * 2)(ctypes.addressof(launch.args), ctypes.addressof(frame))
            for y, z in product(range(ys), range(zs)):
                kernels.place(y, z, ys, zs)
                kernels.launch(getattr(kernels, launch.kernel.name), both, blocks, launch.threads)

        return run
