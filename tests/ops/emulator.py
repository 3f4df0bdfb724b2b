"""A stand-in whose array kernels are the CUDA sources, compiled for the host. Needs no GPU.

Each thread of a block is a coroutine that runs until it must wait for the others. A grid has two blocks at most,
so that the kernels' loops turn, and every buffer ends at a page that cannot be touched.
"""

import ctypes
import functools
import hashlib
import mmap
import subprocess
from itertools import product

import numpy as np

from workbench.backends.args import INCLUDE_FLAGS, SHARED_HEADERS, C
from workbench.backends.arrays import A
from workbench.backends.base import Block
from workbench.backends.cuda.array_launches import plan_array_launches
from workbench.backends.cuda.grids import Chip
from workbench.backends.cuda.sources import KERNELS
from workbench.common.storage import cached
from workbench.common.units import round_up

from ..stand_in import StandInBackend
from ..support import tool

CHIP = Chip(61, 1, 0)

# Takes the place of common.cuh.
COMMON = r"""
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <ucontext.h>
#include "array_args.h"

#define ARCH 610
#define DEVICE inline
#define UNROLL
#define __shared__ static
#define __expf expf
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };
struct Frame {};
struct Span { explicit Span(const Frame &) {} };
struct Sum { static float of(float a, float b) { return a + b; } };
struct Max { static float of(float a, float b) { return fmaxf(a, b); } };
constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFF;
static struct { u32 x; } threadIdx, blockIdx, blockDim, gridDim;

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class To, class From> To as(From x) { To y; return memcpy(&y, &x, sizeof y), y; }
template <class T> T __ldg(const T *p) { if ((u64)p % sizeof(T)) abort(); return *p; }
template <class T> T __ldcg(const T *p) { return __ldg(p); }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
static int lane_id() { return threadIdx.x % WARP; }
static int warp_id() { return threadIdx.x / WARP; }
static float minus_infinity() { return -INFINITY; }
static float __uint_as_float(u32 x) { return as<float>(x); }
static u32 __float_as_uint(float x) { return as<u32>(x); }
static float __fdividef(float a, float b) { return a / b; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static u32 word(const uint4 &v, int i) { return (&v.x)[i]; }
static float from_half(u32 bits) { return as<_Float16>((u16)bits); }
static u32 pack_halves(float low, float high) { return as<u16>((_Float16)low) | (u32)as<u16>((_Float16)high) << 16; }

static ucontext_t scheduler, threads[1024];
static char stacks[1024][1 << 15];
static bool ended[1024];
static u32 arrived[WARP + 1], turns[WARP + 1];
static void (*kernel)(const void *);
static const void *arguments;

static void wait_at(int gate, u32 count) {
    u32 turn = turns[gate];
    if (++arrived[gate] == count) arrived[gate] = 0, turns[gate]++;
    while (turns[gate] == turn) swapcontext(&threads[threadIdx.x], &scheduler);
}
static void __syncthreads() { wait_at(WARP, blockDim.x); }
static float __shfl_xor_sync(u32, float x, int step) {
    static float offered[2][1024];
    float *own = offered[turns[warp_id()] % 2];
    own[threadIdx.x] = x;
    wait_at(warp_id(), WARP);
    return own[threadIdx.x ^ step];
}

extern "C" void launch(void (*function)(const void *), const void *args, u32 blocks, u32 size) {
    kernel = function, arguments = args, gridDim.x = blocks, blockDim.x = size;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (u32 t = 0; t < size; t++) {
            getcontext(&threads[t]);
            threads[t].uc_stack = {stacks[t], 0, sizeof stacks[t]}, threads[t].uc_link = &scheduler, ended[t] = false;
            makecontext(&threads[t], [] { kernel(arguments), ended[threadIdx.x] = true; }, 0);
        }
        // A warp goes on for as long as it can, so a missing barrier shows.
        for (u32 left = size; left;)
            for (u32 warp = 0, turn; warp < size / WARP; warp += turn == turns[warp]) {
                turn = turns[warp];
                for (threadIdx.x = warp * WARP; threadIdx.x < (warp + 1) * WARP; threadIdx.x++)
                    if (!ended[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]), left -= ended[threadIdx.x];
            }
    }
}
"""


def every_spec(types=(C.F32, C.F16, C.BF16)):
    """Each specialisation of the kernels that the emulator runs."""
    calls = []
    for own, other, size in product(types, types, (7, 8)):
        same = own == other
        for function in range(A.EACH_ADD + 1) if same else [A.EACH_CAST] + [A.EACH_ADD] * (own == C.F32):
            calls.append(("each", A.EachArgs(function=function, in_type=own, out_type=other)))
        for function in range(A.ROW_SOFTMAX + 1) if same else [A.ROW_SOFTMAX] * (own == C.F32):
            calls.append(("each_row", A.EachRowArgs(function=function, in_type=own, out_type=other, size=size)))
        calls += [
            ("batch_norm", A.ChannelArgs(type=own, plane=size, training=1)),
            ("product", A.ProductArgs(in_type=own)),
        ]
        calls += [(kernel, A.ImageArgs(type=own)) for kernel in ("conv2d", "max_pool2d")]
    return list({launch.kernel: None for call in calls for launch in plan_array_launches(*call, "", CHIP)})


@functools.cache
def library():
    headers = [(KERNELS / f"{name}.cuh").read_text() for name in ("arrays", "array_passes", "array_products")]
    kernels = [line for text in headers for line in text.splitlines() if not line.startswith(("#include", "#pragma"))]
    entries = [
        f'extern "C" void {spec.name}(const void *a) {{ {spec.function}(*(const {spec.args} *)a, {{}}); }}'
        for spec in every_spec()
    ]
    source = "\n".join([COMMON, *kernels, *entries]).encode()
    command = [tool("g++"), "-std=c++17", "-shared", "-fPIC", *INCLUDE_FLAGS, "-x", "c++", "-", "-o"]
    digest = hashlib.sha256(source + b"".join(path.read_bytes() for path in SHARED_HEADERS))
    name = f"kernels/emulated-{digest.hexdigest()[:16]}.so"
    return ctypes.CDLL(str(cached(name, lambda out: subprocess.run([*command, out], input=source, check=True))))


class EmulatedBackend(StandInBackend):
    def allocate(self, nbytes):
        room = round_up(nbytes, mmap.PAGESIZE)
        pages = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
        pages.fill(0xFF)
        end = pages.ctypes.data + room
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
        return Block(end - round_up(nbytes, 16), nbytes, lambda: pages)

    def array_call(self, kernel, args, weight_type=""):
        if kernel == "dequantise":  # its decoders are tested in test_cuda_decoders.py
            return super().array_call(kernel, args, weight_type)

        def run():
            for launch in plan_array_launches(kernel, args, weight_type, CHIP):
                function = getattr(library(), launch.kernel.name)
                library().launch(function, ctypes.byref(args), min(launch.grid[0], 2), launch.threads)

        return run
