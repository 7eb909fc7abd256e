/* The few vector operations that the kernels need, on AVX2, AVX-512 and NEON. Arithmetic uses the
 * compiler's vector extensions, so only what those cannot express is written per instruction set.
 */
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#include "library.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define NUM_REGISTERS 32
#define X86(name) _mm512_##name
typedef __m512i Native;
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define NUM_REGISTERS 16
#define X86(name) _mm256_##name
typedef __m256i Native;
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define NUM_REGISTERS 32
#else
#error "the kernels need AVX2, AVX-512 or NEON"
#endif

#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLL /* A build that only checks the code is much quicker without. */
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define FOR_UNROLLED(i, count) UNROLL for (int i = 0; i < count; i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

/* Calls `function(height, ...)` with the height as a constant, so that its loops unroll. */
#define HEIGHT_CASE(n, limit, function, ...)                  \
    case n:                                                   \
        if (n <= limit) function(MIN(n, limit), __VA_ARGS__); \
        break;
// clang-format off
#define WITH_HEIGHT(height, ...) \
    switch (height) { \
        HEIGHT_CASE(1, __VA_ARGS__) HEIGHT_CASE(2, __VA_ARGS__) HEIGHT_CASE(3, __VA_ARGS__) \
        HEIGHT_CASE(4, __VA_ARGS__) HEIGHT_CASE(5, __VA_ARGS__) HEIGHT_CASE(6, __VA_ARGS__) \
        HEIGHT_CASE(7, __VA_ARGS__) HEIGHT_CASE(8, __VA_ARGS__) \
    }
// clang-format on

enum { LINE = 64 };

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef int8_t Int8s __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16)));

INLINE size_t item_bytes(Format format) { return format == F32 ? 4 : 2; }

INLINE Floats load(const void *from) {
    Floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, Floats v) { memcpy(to, &v, sizeof v); }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

INLINE Floats load_bf16(const void *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return (Floats)(__builtin_convertvector(halves, Bits) << 16);
}

INLINE Ints splat_bytes(const void *four_bytes) {
    int32_t x;
    memcpy(&x, four_bytes, sizeof x);
    return x + (Ints){0};
}

INLINE Floats choose(Ints mask, Floats if_set, Floats if_clear) {
    return (Floats)((mask & (Ints)if_set) | (~mask & (Ints)if_clear));
}

INLINE Floats absolute(Floats v) { return (Floats)((Ints)v & INT32_MAX); }

/* For a line that is needed within a microsecond, and for one that can wait in the L2 cache. */
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_far(const void *address) { __builtin_prefetch(address, 0, 2); }

/* larger() and smaller() pass on a NaN in `b`.
 * sum4() adds up each of four vectors, all in the same order.
 * dot_pairs() adds to each lane the products of its two int16 pairs.
 * dot_quads() does so for four levels and four int8s. As many as MAX_NIBBLE_QUADS may go between
 * quads_begin() and quads_end(), which together add `offset`; half as many for each bit past 4.
 * dot_signed_quads() takes levels that are int8s, to which look_up() has added SIGNED_ZERO.
 * look_up() replaces each byte, from 0 to 15, by its entry in the table plus `zero`.
 * max_int_lane() has the largest lane in its first. */
#ifdef X86

INLINE Floats mul_add(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return X86(min_ps)(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)X86(max_epi32)((Native)a, (Native)b); }
INLINE Ints to_nearest(Floats v) { return (Ints)X86(cvtps_epi32)(v); }
INLINE void relax(void) { _mm_pause(); }

#if LANES == 16
typedef __m256i HalfNative;

INLINE Ints load_int8s(const void *from) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}
INLINE Int8s load_table(const void *from) {
    return (Int8s)_mm512_broadcast_i32x4(_mm_loadu_si128(from));
}
INLINE Ints max_int_lane(Ints v) { return (Ints){_mm512_reduce_max_epi32((Native)v)}; }
#else
typedef __m128i HalfNative;

INLINE Ints load_int8s(const void *from) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}
INLINE Int8s load_table(const void *from) {
    return (Int8s)_mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}
INLINE Ints max_int_lane(Ints v) {
    v = larger_ints(v, (Ints)_mm256_permute2x128_si256((Native)v, (Native)v, 1));
    v = larger_ints(v, (Ints)_mm256_shuffle_epi32((Native)v, 0x4E));
    return larger_ints(v, (Ints)_mm256_shuffle_epi32((Native)v, 0xB1));
}
#endif

INLINE Ints look_up(const int8_t table[16], int zero, Ints indices) {
    return (Ints)X86(shuffle_epi8)((Native)(load_table(table) ^ (int8_t)zero), (Native)indices);
}

INLINE HalfNative load_half_width(const void *from) {
    HalfNative v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE Floats load_f16(const void *from) { return X86(cvtph_ps)(load_half_width(from)); }
INLINE Ints load_int8_pairs(const void *from) {
    return (Ints)X86(cvtepi8_epi16)(load_half_width(from));
}

INLINE void store_f16(void *to, Floats v) {
    HalfNative halves = X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
    memcpy(to, &halves, sizeof halves);
}

INLINE Quad sum4(Floats a, Floats b, Floats c, Floats d) {
    Floats ab = X86(unpacklo_ps)(a, b) + X86(unpackhi_ps)(a, b);
    Floats cd = X86(unpacklo_ps)(c, d) + X86(unpackhi_ps)(c, d);
    Floats all = X86(shuffle_ps)(ab, cd, 0x44) + X86(shuffle_ps)(ab, cd, 0xEE);
#if LANES == 16
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
#else
    __m256 half = all;
#endif
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

#ifdef __AVX512VNNI__
/* Assembly, because GCC copies the accumulator around each of these intrinsics. */
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE Ints dot_quads(Ints sum, Ints levels, Ints bytes) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(bytes));
    return sum;
}
#define dot_signed_quads dot_quads
#define SIGNED_ZERO 128
#define HAS_WIDE_QUADS
#else
/* The empty assembly keeps the compiler from reordering a chain of sums, which spills them all. */
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    sum += (Ints)X86(madd_epi16)((Native)a, (Native)b);
    __asm__("" : "+v"(sum));
    return sum;
}

INLINE Ints dot_quads(Ints sum, Ints levels, Ints bytes) {
    sum = (Ints)X86(add_epi16)((Native)sum, X86(maddubs_epi16)((Native)levels, (Native)bytes));
    __asm__("" : "+v"(sum));
    return sum;
}

/* The instruction takes one side without a sign, so the levels' signs move to the other. */
INLINE Ints dot_signed_quads(Ints sum, Ints levels, Ints bytes) {
    const Int8s is_negative = (Int8s)levels < 0;
    return dot_quads(sum, (Ints)X86(abs_epi8)((Native)levels),
                     (Ints)(((Int8s)bytes ^ is_negative) - is_negative));
}
#define SIGNED_ZERO 0

INLINE Ints add_int16_pairs(Ints v) { return (Ints)X86(madd_epi16)((Native)v, X86(set1_epi16)(1)); }
#endif

#else /* NEON */

INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return vmaxq_s32(a, b); }
INLINE Ints max_int_lane(Ints v) { return (Ints){vmaxvq_s32(v)}; }
INLINE Ints to_nearest(Floats v) { return vcvtnq_s32_f32(v); }
INLINE void relax(void) { __asm__ volatile("isb"); }
INLINE Floats load_f16(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u8(from)); }
INLINE Ints load_int8_pairs(const void *from) { return (Ints)vmovl_s8(vld1_s8(from)); }
INLINE void store_f16(void *to, Floats v) { vst1_u8(to, (uint8x8_t)vcvt_f16_f32(v)); }

INLINE Ints load_int8s(const void *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_bytes(from)))));
}

INLINE Ints look_up(const int8_t table[16], int zero, Ints indices) {
    return (void)zero, (Ints)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}
#define dot_signed_quads dot_quads
#define SIGNED_ZERO 0

INLINE Quad sum4(Floats a, Floats b, Floats c, Floats d) {
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

#ifdef __ARM_FEATURE_DOTPROD
INLINE Ints dot_quads(Ints sum, Ints levels, Ints bytes) {
    return vdotq_s32(sum, (int8x16_t)levels, (int8x16_t)bytes);
}
#define HAS_WIDE_QUADS
#else
INLINE Ints dot_quads(Ints sum, Ints levels, Ints bytes) {
    int8x16_t x = (int8x16_t)levels, y = (int8x16_t)bytes;
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
    return (Ints)vaddq_s16((int16x8_t)sum, pairs);
}

INLINE Ints add_int16_pairs(Ints v) { return vpaddlq_s16((int16x8_t)v); }
#endif

#endif

enum { MAX_NIBBLE_QUADS = 8 };
#ifdef HAS_WIDE_QUADS
INLINE Ints quads_begin(Ints offset) { return offset; }
INLINE Ints quads_end(Ints sum, Ints offset) { return (void)offset, sum; }
#else /* The sums are int16s, which 16 products of at most 15 * 127 cannot overflow. */
INLINE Ints quads_begin(Ints offset) { return (void)offset, (Ints){0}; }
INLINE Ints quads_end(Ints sum, Ints offset) { return add_int16_pairs(sum) + offset; }
#endif

INLINE float sum_lanes(Floats v) { return sum4(v, v, v, v)[0]; }

INLINE float max_lane(Floats v) {
#if LANES == 16
    return _mm512_reduce_max_ps(v);
#else
    float best = v[0];
    UNROLL for (int i = 1; i < LANES; i++) best = MAX(v[i], best);
    return best;
#endif
}

/* The next `count` floats, of which at most LANES are taken; missing lanes are zero. */
INLINE Floats load_up_to(const float *from, int count) {
    if (count >= LANES) return load(from);
    Floats v = {0};
    if (count > 0) memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void store_up_to(float *to, Floats v, int count) {
    if (count >= LANES) store(to, v);
    else if (count > 0) memcpy(to, &v, count * sizeof(float));
}

/* e^x to about one unit in the last place: 2^n times a Taylor series of the remainder.
 * Below e^-60 it gives zero, so that no product with it is subnormal, which would be slow. */
INLINE Floats exponential(Floats x) {
    Ints is_tiny = x < splat(-60);
    x = smaller(splat(88), larger(splat(-60), x));
    Ints n = to_nearest(x * 1.44269504f);
    Floats r = mul_add(to_floats(n), splat(-0.693359375f), x);
    r = mul_add(to_floats(n), splat(2.12194440e-4f), r);
    const float terms[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    Floats series = splat(1 / 5040.f);
    FOR_UNROLLED (i, 7) series = mul_add(series, r, splat(terms[i]));
    return choose(is_tiny, splat(0), series * (Floats)((Bits)(n + 127) << 23));
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

/* cap * tanh(x / cap) */
INLINE Floats softcap(Floats x, float cap) { return (2 * sigmoid(x * (2 / cap)) - 1) * cap; }
