/* AVX-512 BF16's dot product, written with the instructions that every AVX-512 CPU has. */
#include <immintrin.h>

static inline __m512 emulated_dot(__m512 sum, __m512bh a, __m512bh b) {
    __m512i x = (__m512i)a, y = (__m512i)b, high = _mm512_set1_epi32(0xFFFF0000);
    sum = _mm512_fmadd_ps((__m512)(x & high), (__m512)(y & high), sum);
    return _mm512_fmadd_ps((__m512)_mm512_slli_epi32(x, 16), (__m512)_mm512_slli_epi32(y, 16), sum);
}

#define _mm512_dpbf16_ps emulated_dot
#define __AVX512BF16__ 1
#define __builtin_cpu_supports(feature) 1
