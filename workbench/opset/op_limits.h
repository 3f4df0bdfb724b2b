/* What the kernels can take. limits.py reads this file, so that programs are checked against the same figures. */
#pragma once

typedef enum { F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, IQ4_NL, IQ4_XS, MXFP4,
               IQ3_XXS, IQ3_S, IQ2_XXS, IQ2_XS, IQ2_S, IQ1_S, IQ1_M, NVFP4, F8_E4M3, Q2_0, Q1_0 } Format;

#define MAX_EXPERTS 1024
#define MAX_HEAD_SIZE 576
#define MAX_PROJECTIONS 4 /* matrices in one linear op */
#define MAX_TAPS 8
#define MAX_STATE_SIZE 256
#define MAX_NGRAM 8
#define MAX_NGRAM_HEADS 64
#define MAX_SPLITS 64 /* pieces that one token's attention is cut into along the context */
#define KV_GROUP 32   /* numbers of a quantised cache that share a scale */
