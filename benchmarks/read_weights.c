#include <stddef.h>
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(64), aligned(64)));

/* Reads memory as fast as one core can: eight streams at once, each fetched a little ahead. */
uint64_t read_all(const Line *lines, size_t count) {
    Line total = {0};
    for (size_t i = 0, length = count / 8; i < length; i++)
        for (size_t stream = 0; stream < 8; stream++) {
            __builtin_prefetch(&lines[stream * length + i + 8]);
            total ^= lines[stream * length + i];
        }
    return total[0] ^ total[1] ^ total[2] ^ total[3] ^ total[4] ^ total[5] ^ total[6] ^ total[7];
}
