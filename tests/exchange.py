"""The kernels of exchange.cuh compiled for the host, with one thread to a block and three blocks to a grid."""

import ctypes
import functools
import hashlib
import subprocess

from workbench.backends.args import INCLUDE_FLAGS, SHARED_HEADERS
from workbench.backends.cuda.exchange_launches import EXCHANGE_KERNELS, plan_exchange_launches
from workbench.backends.cuda.grids import Chip
from workbench.backends.cuda.sources import KERNELS
from workbench.common.storage import cached

from .support import tool

# Takes the place of common.cuh.
COMMON = r"""
#include <chrono>
#include "args.h"
#include "exchange_args.h"

#define DEVICE inline
#define UNROLL
#define __shared__ static thread_local
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct alignas(16) uint4 { u32 x, y, z, w; };
struct Worker { void *pool; int index, count, position; };  // the start of the one in pool.h
struct Frame { const Worker *worker; };
static const Worker *control_of(const Frame &frame) { return frame.worker; }
struct Span { explicit Span(const Frame &) {} void restart() const {} };
static thread_local struct { u32 x; } threadIdx, blockIdx, blockDim = {1}, gridDim;

static int min(int a, int b) { return a < b ? a : b; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
static void __syncthreads() {}
static int __syncthreads_or(int x) { return x; }
static void __threadfence_system() {}
static void atomicOr(int *word, int bits) { *word |= bits; }
static uint4 __ldcg(const uint4 *p) { return *p; }
static u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> shift; }
static u64 clock_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
"""


@functools.cache
def library():
    lines = (KERNELS / "exchange.cuh").read_text().splitlines()
    entries = []
    for name, spec in EXCHANGE_KERNELS.items():
        blocks = min(plan_exchange_launches(name, None, Chip(61, 100, 0))[0].grid[0], 3)
        entries.append(
            f'extern "C" void {spec.name}(Worker *worker, const {spec.args} *a) {{ gridDim.x = {blocks}; '
            f"for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {name}(*a, {{worker}}); }}"
        )
    source = "\n".join([COMMON, *(line for line in lines if not line.startswith("#")), *entries]).encode()
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", *INCLUDE_FLAGS]
    digest = hashlib.sha256(source + b"".join(path.read_bytes() for path in SHARED_HEADERS))

    def build(out):
        subprocess.run([tool("g++"), *flags, "-x", "c++", "-", "-o", out], input=source, check=True)

    return ctypes.CDLL(str(cached(f"kernels/exchange-{digest.hexdigest()[:16]}.so", build)))


def kernel(name):
    """It takes the arguments of a KERNEL_OTHER on the CPU."""
    return getattr(library(), EXCHANGE_KERNELS[name].name)
