/* The instructions of VNNI, VBMI and GFNI that the kernels use, in plain C after Intel's manual. With this included
 * first, a CPU that has only AVX-512 BW runs the code paths of Ice Lake and Zen 4. Timings mean nothing.
 */
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define __AVX512VNNI__ 1
#define __AVX512VBMI__ 1
#define __GFNI__ 1

typedef uint8_t Bytes64 __attribute__((vector_size(64)));

#define EMULATED static __attribute__((noinline, unused, optimize("O1"))) __m512i
#define BYTE(vector, at) (((Bytes64)(vector))[at])
#define EACH_BYTE(value) ({ Bytes64 bytes; for (int i = 0; i < 64; i++) bytes[i] = (value); (__m512i)bytes; })

EMULATED emulated_vpermb(uint64_t kept, __m512i indices, __m512i table) {
    return EACH_BYTE(kept >> i & 1 ? BYTE(table, BYTE(indices, i) % 64) : 0);
}

EMULATED emulated_vpermi2b(__m512i early, __m512i indices, __m512i late) {
    return EACH_BYTE(BYTE(BYTE(indices, i) & 64 ? late : early, BYTE(indices, i) % 64));
}

EMULATED emulated_vpmultishiftqb(__m512i starts, __m512i lanes) {
    return EACH_BYTE(__rorq(lanes[i / 8], BYTE(starts, i) % 64));
}

EMULATED emulated_vgf2p8affineqb(__m512i x, __m512i matrices, int flipped) {
    Bytes64 mixed = {0};
    for (int i = 0; i < 64; i++)
        for (int bit = 0; bit < 8; bit++) mixed[i] |= __builtin_parity(BYTE(matrices, i / 8 * 8 + 7 - bit) & BYTE(x, i)) << bit;
    return (__m512i)(mixed ^ (uint8_t)flipped);
}

/* The even and the odd bytes apart, so that no sum saturates. */
static inline __m512i emulated_vpdpbusd(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
    __m512i even = _mm512_maddubs_epi16(unsigned_bytes & _mm512_set1_epi16(0x00FF), signed_bytes);
    __m512i odd = _mm512_maddubs_epi16(unsigned_bytes & _mm512_set1_epi16(0xFF00), signed_bytes), ones = _mm512_set1_epi16(1);
    return _mm512_add_epi32(sums, _mm512_add_epi32(_mm512_madd_epi16(even, ones), _mm512_madd_epi16(odd, ones)));
}

#undef _mm512_gf2p8affine_epi64_epi8
#undef _mm256_dpbusd_epi32
#define _mm512_gf2p8affine_epi64_epi8 emulated_vgf2p8affineqb
#define _mm512_permutexvar_epi8(indices, table) emulated_vpermb(-1, indices, table)
#define _mm512_maskz_permutexvar_epi8 emulated_vpermb
#define _mm512_permutex2var_epi8 emulated_vpermi2b
#define _mm512_multishift_epi64_epi8 emulated_vpmultishiftqb
#define _mm512_dpbusd_epi32 emulated_vpdpbusd
#define _mm256_dpbusd_epi32(sums, a, b) \
    _mm512_castsi512_si256(emulated_vpdpbusd(_mm512_castsi256_si512(sums), _mm512_castsi256_si512(a), _mm512_castsi256_si512(b)))
