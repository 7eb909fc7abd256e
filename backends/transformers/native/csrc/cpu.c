/* What this CPU can do. is_supported() runs first, so it is compiled for the oldest of them. */
#include "library.h"

#ifdef __x86_64__

__attribute__((target("no-avx"))) bool is_supported(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")
#ifdef __AVX512F__
           && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl")
#endif
#ifdef __AVX512VNNI__
           && __builtin_cpu_supports("avx512vnni")
#endif
#ifdef __AVX512BF16__
           && __builtin_cpu_supports("avx512bf16")
#endif
        ;
}

#elif defined(__ARM_FEATURE_DOTPROD) && defined(__linux__)

#include <sys/auxv.h>

bool is_supported(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

#else

bool is_supported(void) { return true; } /* All of Apple's ARM processors have the dot product. */

#endif

/* AMD's cores do twice as much with the instruction as without. Intel's split it up, and gain none.
 */
bool has_fast_bf16(void) {
#if defined(__AVX512BF16__)
    __builtin_cpu_init();
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}
