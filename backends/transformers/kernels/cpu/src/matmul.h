/* Matrix products. The input is first arranged, a row at a time, in the form that the weights'
 * format wants, and then multiplied by one or more matrices of that format. */
#pragma once

#include "pool.h"
#include "simd.h"

typedef struct {
    char *data; /* Holds operand_size() bytes. */
    int num_rows;
} Operand;

size_t operand_size(int num_rows, int num_inputs);
void arrange_row(const Matrix *matrix, Operand operand, int row, const float *input);

/* The matrices' outputs lie side by side in each row of `output`. */
void multiply(Pool *pool, const Matrix *matrices, int count, Operand operand, float *output);

/* What follows is shared by the files that implement the above. */

/* Some of one matrix's outputs, for all rows: one thread's task. `begin` is a multiple of 32. */
typedef struct {
    const Matrix *matrix;
    Operand operand;
    int begin, end;
    float *output; /* Of the matrix's first output. */
    size_t stride;
} Panel;

enum { MAX_PANEL_WIDTH = 96 };

/* A tile is as many rows, times a few vectors, as keep their sums in registers. */
enum { FLOAT_TILE_ROWS = NUM_REGISTERS == 32 ? 6 : 3, INT_TILE_ROWS = LANES == 16 ? 8 : 4 };

/* A core fetches from memory fastest when it reads several distant streams, each a little ahead. */
enum { LINE = 64, STREAM_AHEAD = 512 };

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

void arrange_floats(const Matrix *matrix, Operand operand, int row, const float *input);
void arrange_ints(const Matrix *matrix, Operand operand, int row, const float *input);
void multiply_floats(const Panel *panel);
void multiply_ints(const Panel *panel);

/* Quantized weights are stored in blocks of STRIP outputs by GROUP inputs. A block has four parts,
 * of 8 inputs each, in which a vector is a few adjacent inputs of many outputs:
 *   INT8  [4 pairs of inputs][output][2 int8s]
 *   INT4  [output][4 bytes]: inputs 0-3 in the low nibbles and 4-7 in the high ones, each plus 8
 * The parts lie in eight planes, [strip % 2][part][strip / 2][group], so that reading the blocks in
 * order makes eight streams. Then come the float16 scales, [strip / 2][group][strip % 2][output].
 * Zeros pad the inputs to a whole group, and the outputs to an even number of strips. */
enum {
    STRIP = 16,
    GROUP = 32,
    NUM_PARTS = 4,
    PART_INPUTS = GROUP / NUM_PARTS,
    SCALE_BYTES = 2 * STRIP
};

typedef struct {
    char *part, *scales; /* The block's first part, and its scales. */
    size_t plane_bytes;
} Block;

INLINE size_t item_bytes(Format format) { return format == F32 ? 4 : 2; }
INLINE size_t part_bytes(Format format) { return STRIP * PART_INPUTS / (format == INT4 ? 2 : 1); }

INLINE size_t num_block_pairs(const Matrix *matrix) {
    return (size_t)CEIL_DIV(matrix->num_outputs, 2 * STRIP) * CEIL_DIV(matrix->num_inputs, GROUP);
}

/* An odd number of lines, which keeps the streams in different sets of the cache. */
INLINE size_t plane_bytes(const Matrix *matrix) {
    return num_block_pairs(matrix) * part_bytes(matrix->format) | LINE;
}

INLINE Block find_block(const Matrix *matrix, size_t strip, int group) {
    size_t plane = plane_bytes(matrix),
           pair = strip / 2 * CEIL_DIV(matrix->num_inputs, GROUP) + group;
    char *start = (char *)matrix->weights;
    return (Block){start + strip % 2 * NUM_PARTS * plane + pair * part_bytes(matrix->format),
                   start + 2 * NUM_PARTS * plane + (2 * pair + strip % 2) * SCALE_BYTES, plane};
}
