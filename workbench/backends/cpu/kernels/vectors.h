/* Which instruction set this is, and the vector types that kernels are written over.
 *
 * `vf`, `vi` and `vh` have LANES lanes, the widest native width: 4, 8 or 16. Quantised weights are decoded
 * 32 at a time, in types of 32 bytes. On NEON those are two registers, which GCC keeps on the stack
 * from one turn of a loop to the next, so running sums should be `vf` or `vi`.
 */
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define HAVE_AVX2 1
#include <immintrin.h>
#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512VNNI__)
#define HAVE_AVX512 1
#endif
#elif defined(__aarch64__) && defined(__ARM_NEON)
#define HAVE_NEON 1
#include <arm_neon.h>
#endif

#if defined(HAVE_AVX512)
#define INSTRUCTION_SET "AVX-512 VNNI"
#elif defined(HAVE_AVX2) && defined(__AVXVNNI__)
#define INSTRUCTION_SET "AVX-VNNI"
#elif defined(HAVE_AVX2)
#define INSTRUCTION_SET "AVX2"
#elif defined(HAVE_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define INSTRUCTION_SET "NEON DotProd"
#elif defined(HAVE_NEON)
#define INSTRUCTION_SET "NEON"
#else
#define INSTRUCTION_SET "portable"
#endif

#define INLINE static inline __attribute__((always_inline))
#define VECTOR(name, type, bytes) typedef type name __attribute__((vector_size(bytes)))

/* Given a count, Clang unrolls a loop before inlining has made its length known, and then leaves it a loop. */
#if defined(__clang__) && defined(HAVE_NEON)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(HAVE_AVX512)
#define LANES 16
#define REGISTERS 32
#elif defined(HAVE_NEON)
#define LANES 4
#define REGISTERS 32
#else
#define LANES 8
#define REGISTERS 16
#endif

VECTOR(u8x8, uint8_t, 8);
VECTOR(i8x8, int8_t, 8);
VECTOR(u8x32, uint8_t, 32);
VECTOR(u16x8, uint16_t, 16);
VECTOR(u16x16, uint16_t, 32);
VECTOR(i16x16, int16_t, 32);
VECTOR(u32x8, uint32_t, 32); /* also serves as 32 bytes */
VECTOR(i32x8, int32_t, 32);
VECTOR(u64x4, uint64_t, 32);
VECTOR(f32x8, float, 32);
VECTOR(vh, uint16_t, LANES * 2);
VECTOR(vi, int32_t, LANES * 4);
VECTOR(vf, float, LANES * 4);

#define LOAD(type, pointer) ({ type loaded_; memcpy(&loaded_, pointer, sizeof loaded_); loaded_; })
#define STORE(pointer, value) ({ __typeof__(value) stored_ = (value); memcpy(pointer, &stored_, sizeof stored_); })
#define CONVERT __builtin_convertvector
#define BYTES(byte) (0x01010101u * (byte))

/* The two registers of a 32-byte vector on NEON. */
#if defined(HAVE_NEON) && defined(__clang__)
#define TWO_OF(x, first) __builtin_shufflevector((u64x4)(x), (u64x4)(x), first, first + 1)
#define HALF(type, x, half) ((type)((half) ? TWO_OF(x, 2) : TWO_OF(x, 0)))
#define JOIN(type, low, high) ((type)__builtin_shufflevector((uint64x2_t)(low), (uint64x2_t)(high), 0, 1, 2, 3))
#elif defined(HAVE_NEON) /* only as 128-bit integers does GCC part and join them for free */
VECTOR(u128x2, unsigned __int128, 32);
#define HALF(type, x, half) ((type)((u128x2)(x))[half])
#define JOIN(type, low, high) ((type)(u128x2){(unsigned __int128)(low), (unsigned __int128)(high)})
#endif

#if defined(__clang__)
#define SHUFFLE8(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#elif defined(HAVE_NEON) /* GCC would move one lane at a time */
#define SHUFFLE4(x, lanes) __builtin_shuffle(HALF(vi, x, 0), HALF(vi, x, 1), lanes)
#define SHUFFLE_HALF(a, b, ...) ({                  \
    const vi at_ = {__VA_ARGS__}, first_ = at_ < 8; \
    (first_ & SHUFFLE4(a, at_)) | (~first_ & SHUFFLE4(b, at_)); })
#define SHUFFLE8(a, b, i, j, k, l, ...) JOIN(__typeof__(a), SHUFFLE_HALF(a, b, i, j, k, l), SHUFFLE_HALF(a, b, __VA_ARGS__))
#else
#define SHUFFLE8(a, b, ...) __builtin_shuffle(a, b, (i32x8){__VA_ARGS__})
#endif

/* Each lane of `x` against one number. On NEON, GCC would compare 32 bytes one lane at a time. */
#ifdef HAVE_NEON
#define COMPARE8(x, relation, number) JOIN(i32x8, HALF(vi, x, 0) relation (number), HALF(vi, x, 1) relation (number))
#else
#define COMPARE8(x, relation, number) ((x) relation (number))
#endif

/* Stops the compiler from regrouping a chain of integer sums into one that spills. */
#if defined(HAVE_AVX2)
#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))
#elif defined(HAVE_NEON)
#define KEEP_IN_REGISTER(x) __asm__("" : "+w"(x))
#else
#define KEEP_IN_REGISTER(x)
#endif

/* Lanes are then read with loads, which cost less than the shuffles that take them from a register. */
#define KEEP_IN_MEMORY(x) __asm__("" : "+m"(x))
