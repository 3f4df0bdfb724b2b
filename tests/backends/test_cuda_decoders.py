"""The CUDA decoders, compiled for the host, against the reference dequantisation. Needs no GPU."""

import ctypes
import subprocess

import numpy as np
import pytest

from workbench import Tensor
from workbench.backends.args import SHARED_HEADERS
from workbench.backends.cuda.layout import pieces
from workbench.backends.cuda.sources import KERNELS
from workbench.backends.tables import TABLES_HEADER, tables_header
from workbench.model.tensor import block_size
from workbench.opset.limits import WEIGHT_TYPES

from ..support import nmse, random_tensor, tool

QUANTISED = [dtype for dtype in WEIGHT_TYPES if block_size(dtype)[0] > 1]

# Takes the place of common.cuh. A load that a GPU would fault on, or that strays, is counted and skipped.
COMMON = r"""
#pragma once
#include <cmath>
#include <cstring>
#include "args.h"

#define __device__
#define DEVICE inline
#define UNROLL
#define BYTES(byte) (0x01010101u * (byte))
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };

struct Range { const void *start; u64 bytes; };
static Range readable;
static int bad_loads;

template <class T> T __ldg(const T *p) {
    T value = {};
    u64 start = (u64)readable.start;
    if ((u64)p % sizeof(T) == 0 && (u64)p >= start && (u64)(p + 1) <= start + readable.bytes)
        return memcpy(&value, p, sizeof value), value;
    return bad_loads++, value;
}

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
    u32 picked = 0;
    for (int i = 0; i < 4; i++) picked |= (u32)(u8)(((u64)high << 32 | low) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
    return picked;
}

inline u32 pick_bytes(u32 low, u32 high, u32 picks) { return picks & 0x8888 ? 0 : __byte_perm(low, high, picks); }
inline u32 spread_top_bits(u32 bytes) { return (bytes >> 7 & 0x01010101) * 0xFF; }
inline u32 masked_and_flipped(u32 bits, u32 mask, u32 flips) { return (bits & mask) ^ flips; }

inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(u32 bits) { float x; return memcpy(&x, &bits, 4), x; }
inline u32 word(const uint4 &v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

inline float from_half(u32 bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? NAN : exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    return bits & 0x8000 ? -size : size;
}
"""

PROGRAM = r"""
#include "formats.cuh"

// Walks the units as matvec does, and decodes each group as matmul and gather do.
template <class F> int decode(const u8 *data, int bytes, int rows, int columns, float *out) {
    readable = {data, (u64)bytes};
    bad_loads = 0;
    for (int row = 0; row < rows; row++)
        for (int unit = 0; unit < columns / (GROUP * F::GROUPS); unit++) {
            typename F::Raw raw = F::load(row_of<F>(data, rows, columns, row), unit);
            for (int i = 0; i < F::GROUPS; i++) {
                int group = F::group(unit, i);
                if (F::unit_of(group) != unit || F::index_of(group) != i) return -1;
                // Matvec ignores the second scale unless SPLIT, and the mins if SIGNED.
                Group g = F::decode(raw, unit, i);
                if ((!F::SPLIT && g.scale[0] != g.scale[1]) || (F::SIGNED && (g.min[0] || g.min[1]))) return -2;
                dequantise<F>(raw, group, out + row * columns + group * GROUP);
            }
        }
    return bad_loads;
}

// Matmul decodes all-zero bytes beyond the end of a row.
template <class F> void decode_zeros(float *out) {
    for (int group = 0; group < 8; group++) dequantise<F>(typename F::Raw{}, group, out + group * GROUP);
}

// By eights, as matvec and matmul do, and one by one, as gather does.
extern "C" int decode_e4m3(const u8 *data, int count, float *by_eights, float *singly) {
    typedef Codec<F8_E4M3> F;
    readable = {data, (u64)count};
    bad_loads = 0;
    Row row = row_of<F>(data, 1, count, 0);
    for (int i = 0; i < count; i++) by_eights[i] = F::get(F::load(row, i / 8 * 8), i % 8), singly[i] = F::at(row, i);
    return bad_loads;
}

#define EXPORT(format)                                                                           \
    extern "C" int decode_##format(const u8 *data, int bytes, int rows, int columns, float *out) { \
        return decode<Codec<format>>(data, bytes, rows, columns, out);                           \
    }                                                                                            \
    extern "C" void zeros_##format(float *out) { decode_zeros<Codec<format>>(out); }
"""


@pytest.fixture(scope="module")
def decoders(tmp_path_factory):
    compiler, folder = tool("g++"), tmp_path_factory.mktemp("decoders")
    files = {path.name: path.read_text() for path in [*SHARED_HEADERS, *KERNELS.glob("*.cuh")]}
    files |= {"common.cuh": COMMON, TABLES_HEADER: tables_header()}
    files["main.cpp"] = PROGRAM + "".join(f"EXPORT({dtype})\n" for dtype in QUANTISED)
    for name, text in files.items():
        (folder / name).write_text(text)
    command = [compiler, "-std=c++17", "-shared", "-fPIC", "main.cpp", "-o", "decoders.so"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return ctypes.CDLL(str(folder / "decoders.so"))


def uploaded(tensor):
    """The tensor's bytes as in VRAM, where each tensor starts at a multiple of 256."""
    room = np.zeros(tensor.nbytes + 256, np.uint8)
    data = room[-room.ctypes.data % 256 :][: tensor.nbytes]
    at = 0
    for _, piece in pieces(tensor, 0, most_bytes=1000):
        data[at : at + piece.nbytes].view(piece.dtype)[:] = piece
        at += piece.nbytes
    assert at == tensor.nbytes
    return data


@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (3, 5), (41, 19)])
@pytest.mark.parametrize("dtype", QUANTISED)
def test_decoders_give_the_reference_weights_with_sound_loads(decoders, dtype, rows, blocks):
    tensor = random_tensor(dtype, (rows, blocks * block_size(dtype)[0]), np.random.default_rng(3))
    data, out = uploaded(tensor), np.full(tensor.shape, np.nan, np.float32)
    assert decoders[f"decode_{dtype}"](data.ctypes, tensor.nbytes, *tensor.shape, out.ctypes) == 0
    assert nmse(out, tensor.dequantize()) <= 1e-12
    if dtype == "MXFP4":  # its subnormal scales are too small to show in a sum
        assert np.array_equal(out, tensor.dequantize())


def test_every_e4m3_number_is_exact(decoders):
    tensor = Tensor("every", "F8_E4M3", (256,), np.random.default_rng(3).permutation(256).astype(np.uint8))
    data, out = uploaded(tensor), np.zeros((2, 256), np.float32)
    assert decoders.decode_e4m3(data.ctypes, 256, out[0].ctypes, out[1].ctypes) == 0
    assert np.array_equal(out, [tensor.dequantize()] * 2, equal_nan=True)


@pytest.mark.parametrize("dtype", QUANTISED)
def test_zero_bytes_decode_to_zero_weights(decoders, dtype):
    out = np.full(256, np.nan, np.float32)
    decoders[f"zeros_{dtype}"](out.ctypes)
    assert not out.any()
