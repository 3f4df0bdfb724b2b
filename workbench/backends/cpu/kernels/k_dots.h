/* Q4_K and Q6_K rows times one token with AVX-512, in about a third of the instructions that their decoders lead to.
 * Most files are mostly these two, and weights that were prefetched are multiplied no faster than this.
 * k_formats.h describes the bytes. */
#pragma once

#include "linear.h"

#define MOST_ARRANGED_SPANS 128

/* A Quantised in the order in which Q4_K's nibbles meet it. Each vector has 16 numbers of four groups. */
typedef struct {
    vi even[2], odd[2]; /* the groups' first halves, then their second */
    vf factors;         /* for each group its scale, then its sum */
} Arranged;

#define EVEN_QUARTERS(a, b) ((vi)_mm512_shuffle_i32x4((__m512i)(a), (__m512i)(b), 0x88))
#define ODD_QUARTERS(a, b) ((vi)_mm512_shuffle_i32x4((__m512i)(a), (__m512i)(b), 0xDD))

INLINE void arrange(const Quantised *x, Arranged *out) {
    vi pairs[4];
    UNROLL for (int i = 0; i < 4; i++) pairs[i] = LOAD(vi, x->q + 2 * i);
    vi firsts[2] = {EVEN_QUARTERS(pairs[0], pairs[1]), EVEN_QUARTERS(pairs[2], pairs[3])};
    vi seconds[2] = {ODD_QUARTERS(pairs[0], pairs[1]), ODD_QUARTERS(pairs[2], pairs[3])};
    out->even[0] = EVEN_QUARTERS(firsts[0], firsts[1]), out->even[1] = EVEN_QUARTERS(seconds[0], seconds[1]);
    out->odd[0] = ODD_QUARTERS(firsts[0], firsts[1]), out->odd[1] = ODD_QUARTERS(seconds[0], seconds[1]);
    const vi alternating = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    out->factors = _mm512_permutex2var_ps(_mm512_castps256_ps512(x->scale), (__m512i)alternating, _mm512_castps256_ps512(x->sum));
}

/* In each quarter: the sums of a's two pairs of lanes, then of b's. The lanes must fit 16 bits. */
INLINE vf add_neighbours(vi a, vi b) {
    return CONVERT((vi)_mm512_madd_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b), _mm512_set1_epi16(1)), vf);
}

/* For each group its scale, then its min. A lane first gets the byte with the low bits under the one with the top two. */
INLINE vf q4_k_factors(const uint8_t *p) {
#define BYTES_AT(low, top) (int)(0x80800000 | (top) << 8 | (low))
    const vi places = {BYTES_AT(4, 128), BYTES_AT(8, 128),  BYTES_AT(5, 128), BYTES_AT(9, 128),  BYTES_AT(6, 128), BYTES_AT(10, 128),
                       BYTES_AT(7, 128), BYTES_AT(11, 128), BYTES_AT(12, 4),  BYTES_AT(12, 8),   BYTES_AT(13, 5),  BYTES_AT(13, 9),
                       BYTES_AT(14, 6),  BYTES_AT(14, 10),  BYTES_AT(15, 7),  BYTES_AT(15, 11)};
#undef BYTES_AT
    const vi shifts = {0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 0, 4, 0, 4, 0, 4}, low_bits = {63, 63, 63, 63, 63, 63, 63, 63, 15, 15, 15, 15, 15, 15, 15, 15};
    vi bytes = (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(LOAD(__m128i, p)), (__m512i)places);
    vi factors = (bytes >> shifts & low_bits) | (bytes >> 10 & ~low_bits);
    return CONVERT(factors, vf) * _mm512_cvtph_ps(_mm256_set1_epi32(LOAD(int32_t, p)));
}

INLINE float dot_q4_k(const uint8_t *p, int spans, const Arranged *x) {
    const int low = BYTES(0x0F), high = BYTES(0xF0);
    vf products = {0}, offsets = {0};
    for (const Arranged *end = x + spans; x < end; x++, p += 144) {
        prefetch_ahead(p, 144);
        vi early = LOAD(vi, p + 16), late = LOAD(vi, p + 80), firsts = EVEN_QUARTERS(early, late), seconds = ODD_QUARTERS(early, late);
        vi even = dot_as(0, dot_as(0, (vi){0}, firsts & low, x->even[0]), seconds & low, x->even[1]);
        vi odd = dot_as(0, dot_as(0, (vi){0}, firsts & high, x->odd[0]), seconds & high, x->odd[1]) >> 4;
        vf factors = q4_k_factors(p) * x->factors;
        products += add_neighbours(even, odd) * _mm512_moveldup_ps(factors);
        offsets += factors; /* only the odd lanes count */
    }
    return vsum(_mm512_mask_sub_ps(products, 0xAAAA, products, offsets));
}

INLINE float dot_q6_k(const uint8_t *p, int spans, const Quantised *x) {
    const vi runs = {0, 0, 4, 4, 1, 1, 5, 5, 2, 2, 6, 6, 3, 3, 7, 7}, is_late = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    const int nibble = BYTES(0x0F), six_bits = BYTES(0x3F);
    vf products[2] = {0}, offsets = {0};
    for (const Quantised *end = x + spans; x < end; x++, p += 210) {
        prefetch_ahead(p, 210);
        vf scales = signed_bytes(p + 192) * _mm512_cvtph_ps(_mm256_set1_epi16(LOAD(int16_t, p + 208)));
        vf factors = scales * LOAD(vf, x->scale16);
        offsets += scales * LOAD(vf, x->sum16);
        UNROLL for (int half = 0; half < 2; half++) {
            vi low = LOAD(vi, p + 64 * half), pairs = (vi)_mm512_broadcast_i64x4(LOAD(__m256i, p + 128 + 32 * half));
            vi first = ((low & nibble) | (pairs << (4 - 2 * is_late) & ~nibble)) & six_bits;
            vi second = ((low >> 4 & nibble) | (pairs >> 2 * is_late & ~nibble)) & six_bits;
            vf dots = add_neighbours(dot_as(0, (vi){0}, first, LOAD(vi, x->q + 4 * half)), dot_as(0, (vi){0}, second, LOAD(vi, x->q + 4 * half + 2)));
            products[half] += dots * _mm512_permutexvar_ps((__m512i)(runs + 8 * half), factors);
        }
    }
    return vsum(products[0] + products[1] - 32 * offsets);
}

/* Returns whether the tile was one of these. */
static int k_matvec(const Tile *t) {
    int spans = t->columns / SPAN, is_q4_k = t->matrix->format == Q4_K;
    if ((!is_q4_k && t->matrix->format != Q6_K) || spans > MOST_ARRANGED_SPANS) return 0;
    size_t stride = (size_t)spans * (is_q4_k ? 144 : 210);
    Arranged arranged[MOST_ARRANGED_SPANS];
    for (int token = 0; token < t->tokens; token++) {
        const Quantised *x = t->x[token];
        const uint8_t *rows = (const uint8_t *)t->matrix->data + t->first_row * stride;
        float *out = t->out + token * TILE_ROWS;
        for (int s = 0; is_q4_k && s < spans; s++) arrange(x + s, arranged + s);
        for (int row = 0; is_q4_k && row < t->rows; row++) out[row] = dot_q4_k(rows + row * stride, spans, arranged);
        for (int row = 0; !is_q4_k && row < t->rows; row++) out[row] = dot_q6_k(rows + row * stride, spans, x);
    }
    return 1;
}
