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

/* Some of one matrix's outputs, for all rows: one thread's task. */
typedef struct {
    const Matrix *matrix;
    Operand operand;
    int begin, end;
    float *output; /* Of the matrix's first output. */
    size_t stride;
} Panel;

/* A tile is as many rows, times a few vectors, as keep their sums in registers. */
enum { FLOAT_TILE_ROWS = NUM_REGISTERS == 32 ? 6 : 3, INT_TILE_ROWS = LANES == 16 ? 8 : 4 };

/* Calls `function(height, ...)` with the height as a constant, so that its loops unroll. */
#define HEIGHT_CASE(n, limit, function, ...) \
    case n: if (n <= limit) function(MIN(n, limit), __VA_ARGS__); break;
#define WITH_HEIGHT(height, ...) \
    switch (height) { \
        HEIGHT_CASE(1, __VA_ARGS__) HEIGHT_CASE(2, __VA_ARGS__) HEIGHT_CASE(3, __VA_ARGS__) \
        HEIGHT_CASE(4, __VA_ARGS__) HEIGHT_CASE(5, __VA_ARGS__) HEIGHT_CASE(6, __VA_ARGS__) \
        HEIGHT_CASE(7, __VA_ARGS__) HEIGHT_CASE(8, __VA_ARGS__) \
    }

void arrange_floats(const Matrix *matrix, Operand operand, int row, const float *input);
void arrange_ints(const Matrix *matrix, Operand operand, int row, const float *input);
void multiply_floats(const Panel *panel);
void multiply_ints(const Panel *panel);

/* Quantized weights are stored as [strip of STRIP outputs][group of GROUP inputs]. Each such block
 * holds a float16 scale for each output, and then the integers, so that a vector is a few adjacent
 * inputs of many outputs:
 *   INT8  [16 pairs of inputs][output][2 int8s]
 *   INT4  [4 octets of inputs][output][4 bytes]: inputs 0-3 in the low nibbles, 4-7 in the high
 *         ones, each plus 8
 * Zeros pad the inputs to a whole group, and the outputs to an even number of strips. */
enum { STRIP = 16, GROUP = 32, SCALE_BYTES = 2 * STRIP };

INLINE size_t block_bytes(Format format) { return SCALE_BYTES + STRIP * GROUP / (format == INT4 ? 2 : 1); }
INLINE size_t item_bytes(Format format) { return format == F32 ? 4 : 2; }
