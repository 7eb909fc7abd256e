/* How quantized weights are laid out. A weight is scale * (level - zero) + minimum, or a scale
 * times its level's entry in a table.
 *
 * A block is STRIP outputs by GROUP_SIZE inputs. Its levels are in four parts, of 8 inputs each,
 * in which a vector is a few adjacent inputs of many outputs:
 *   Q8_0    [4 pairs of inputs][output][2 int8s]
 *   others  [output][4 bytes]: inputs 0-3 in the low nibbles, and 4-7 in the high ones
 * The parts lie in eight planes, [strip % 2][part][strip / 2][group], so that reading them in
 * order makes eight streams. Then come the blocks' extras, [strip / 2][group][strip % 2]:
 *   scales     [half][output]
 *   minimums   [half][output]
 *   high bits  [one for each bit past 4][output][4 bytes]: byte j has those of inputs j, j + 4, ...
 * Scales and minimums are float16s. In a nested format they are int8s, which multiply the float16s
 * that come last: [strip / 2][group / NEST][strip % 2][for scales, for minimums][output].
 * Zeros pad the inputs to a whole group, and the outputs to an even number of strips.
 */
#pragma once

#include "matmul.h"

enum { STRIP = 16, GROUP_SIZE = 32, NUM_PARTS = 4, PART_INPUTS = GROUP_SIZE / NUM_PARTS, NEST = 8 };
enum { NEST_BYTES = 2 * STRIP * 2, HIGH_BYTES = 4 * STRIP };

// clang-format off
#define QUANTIZED_FORMATS(F) \
    F(Q4_0) F(Q4_1) F(Q5_0) F(Q5_1) F(Q8_0) F(Q2_K) F(Q3_K) F(Q4_K) F(Q5_K) F(Q6_K) \
    F(IQ4_NL) F(IQ4_XS) F(MXFP4)
// clang-format on

typedef struct {
    int bits, zero;
    int num_halves; /* 2 if each half of a group has its own scale. */
    bool has_minimum, is_nested;
} Traits;

/* Q2_K and Q3_K are widened to 4 bits. MXFP4's scales are powers of two, kept as bfloat16s. */
INLINE Traits traits_of(Format format) {
    switch (format) {
        case Q4_0: return (Traits){4, 8, 1};
        case Q4_1: return (Traits){4, 0, 1, .has_minimum = true};
        case Q5_0: return (Traits){5, 16, 1};
        case Q5_1: return (Traits){5, 0, 1, .has_minimum = true};
        case Q2_K: return (Traits){4, 0, 2, .has_minimum = true, .is_nested = true};
        case Q3_K: return (Traits){4, 4, 2, .is_nested = true};
        case Q4_K: return (Traits){4, 0, 1, .has_minimum = true, .is_nested = true};
        case Q5_K: return (Traits){5, 0, 1, .has_minimum = true, .is_nested = true};
        case Q6_K: return (Traits){6, 32, 2, .is_nested = true};
        case IQ4_NL: return (Traits){4, SIGNED_ZERO, 1};
        case IQ4_XS: return (Traits){4, SIGNED_ZERO, 1, .is_nested = true};
        case MXFP4: return (Traits){4, 12, 1};
        default: return (Traits){8, 0, 1};
    }
}

INLINE size_t part_bytes(Traits t) { return STRIP * PART_INPUTS / (t.bits == 8 ? 1 : 2); }
INLINE size_t factor_bytes(Traits t) { return t.is_nested ? 1 : 2; }
INLINE size_t minimums_offset(Traits t) { return t.num_halves * STRIP * factor_bytes(t); }
INLINE size_t high_offset(Traits t) { return minimums_offset(t) * (1 + t.has_minimum); }
INLINE size_t extras_bytes(Traits t) { return high_offset(t) + t.bits % 4 * HIGH_BYTES; }

INLINE size_t num_block_pairs(const Matrix *matrix) {
    return (size_t)CEIL_DIV(matrix->num_outputs, 2 * STRIP) *
           CEIL_DIV(matrix->num_inputs, GROUP_SIZE);
}

/* An odd number of lines, which keeps the streams in different sets of the cache. */
INLINE size_t plane_bytes(const Matrix *matrix) {
    return num_block_pairs(matrix) * part_bytes(traits_of(matrix->format)) | LINE;
}

typedef struct {
    char *part, *extras, *nest;
    size_t plane_bytes;
} Block;

INLINE Block find_block(const Matrix *matrix, size_t strip, int group) {
    const Traits t = traits_of(matrix->format);
    const size_t plane = plane_bytes(matrix), side = strip % 2;
    const size_t pair = strip / 2 * CEIL_DIV(matrix->num_inputs, GROUP_SIZE) + group;
    char *parts = (char *)matrix->weights, *extras = parts + 2 * NUM_PARTS * plane;
    char *nests = extras + 2 * num_block_pairs(matrix) * extras_bytes(t);
    return (Block){parts + side * NUM_PARTS * plane + pair * part_bytes(t),
                   extras + (2 * pair + side) * extras_bytes(t),
                   t.is_nested ? nests + (pair / NEST * 2 + side) * NEST_BYTES : nests, plane};
}

/* Moves from the block of `group` to that of the next. */
INLINE void next_block(Traits t, Block *block, int group) {
    block->part += part_bytes(t), block->extras += 2 * extras_bytes(t);
    if (t.is_nested && group % NEST == NEST - 1) block->nest += 2 * NEST_BYTES;
}
