// What a decoder reads and what it makes.
//
// Most GGUF blocks are not a multiple of 16 bytes long. On upload each is cut in two: the tensor is stored
// as all the 16-byte-aligned bodies, then all the remaining side bytes (see layout.py). The bytes and
// their count are those of the file; the gain is that loads from a body can be 16 bytes wide.
//
// A thread loads a unit of GROUPS groups, each 32 weights, as `Raw`, and decodes it later, so that loads
// can be issued early. A weight is scale * q - min.
#pragma once

#include "common.cuh"

constexpr int GROUP = 32;

struct Group {
    u32 q[8];
    float scale[2];  // of the first and second 16 weights; they differ only in SPLIT formats
    float min[2];    // likewise; the second is read only in SPLIT formats
};

DEVICE Group scaled(float first, float second) { return {{}, {first, second}, {}}; }
DEVICE Group scaled(float scale) { return scaled(scale, scale); }

struct Row {
    const u8 *body, *side;
};

template <class F> DEVICE Row row_of(const void *data, int rows, int columns, int row) {
    u64 blocks = columns / F::BLOCK;
    const u8 *start = (const u8 *)data;
    return {start + row * blocks * F::BODY, start + rows * blocks * F::BODY + row * blocks * F::SIDE};
}

DEVICE int home_of(const Routing &r, int expert) { return r.homes ? r.homes[expert] : expert; }

// A row of the expert at `home`, in a stack of experts or in a cache's pool. With `is_up`, it is up's row beside the gate `m`.
template <class F> DEVICE Row expert_row(const LinearArgs &a, const Matrix &m, bool is_up, int home, int row) {
    const Routing &r = a.routing;
    const u8 *data = (const u8 *)(is_up ? a.matrices[1].data : m.data) + (u64)home * r.home_bytes;
    int stored = FIRST_ROW(&a, m.rows, r.home_bytes ? 1 : r.experts, 0);
    return row_of<F>(data, stored, a.columns, FIRST_ROW(&a, m.rows, r.home_bytes ? 0 : home, is_up) + row);
}

DEVICE uint4 load16(const u8 *p) { return __ldg((const uint4 *)p); }
DEVICE uint2 load8(const u8 *p) { return __ldg((const uint2 *)p); }
DEVICE u32 load4(const u8 *p) { return __ldg((const u32 *)p); }
DEVICE u32 load2(const u8 *p) { return __ldg((const u16 *)p); }
DEVICE u32 load1(const u8 *p) { return __ldg(p); }
// Four bytes that are only 2-byte aligned, two in each word. Joining them here would wait for them to arrive.
DEVICE uint2 load2x2(const u8 *p) { return {load2(p), load2(p + 2)}; }
DEVICE u32 word(const uint2 &v, int i) { return i ? v.y : v.x; }
DEVICE u32 word(const uint4 (&v)[2], int i) { return word(v[i / 4], i % 4); }

template <int WEIGHTS, int BODY_BYTES, int SIDE_BYTES, int UNIT_GROUPS> struct Blocks {
    static constexpr int BLOCK = WEIGHTS, BODY = BODY_BYTES, SIDE = SIDE_BYTES, GROUPS = UNIT_GROUPS;
    static constexpr bool DENSE = false, SIGNED = false, SPLIT = false;  // signed formats have no min
    static constexpr bool HAS_GRID = false;
    static constexpr bool BULKY = false;  // a matvec's registers have room for only one unit of each row
    static DEVICE int group(int unit, int i) { return unit * GROUPS + i; }
    static DEVICE int unit_of(int group) { return group / GROUPS; }
    static DEVICE int index_of(int group) { return group % GROUPS; }
};

template <Format> struct Codec;
