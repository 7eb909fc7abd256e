/* Matrix products. The input is first arranged, a row at a time, in the form that the weights'
 * format wants, and then multiplied by one or more matrices of that format. */
#pragma once

#include "step.h"

/* A tile is a band of rows, times a few vectors: as many as keep their sums in registers. */
enum { FLOAT_TILE_ROWS = NUM_REGISTERS == 32 ? 6 : 3, INT_TILE_ROWS = LANES == 16 ? 8 : 4 };
enum { MAX_PANEL_WIDTH = 96 };

/* A core fetches from memory fastest when it reads several distant streams, each a little ahead. */
enum { STREAM_AHEAD = 512 };

INLINE bool is_float(Format format) {
    return format == F32 || format == F16 || format == BF16 || format == BF16_DOT;
}

/* An arranged row is cut into units, and an operand is [band][unit][row of the band]. */
typedef struct {
    int band_rows, num_units;
    size_t unit_bytes;
} Layout;

INLINE size_t row_bytes(Layout layout) { return layout.num_units * layout.unit_bytes; }

/* Some of one matrix's outputs, for some rows: one thread's task. `begin` is a multiple of 32. */
typedef struct {
    const Matrix *matrix;
    const char *operand;
    int num_rows, begin, end;
    float *output; /* Of the matrix's first output. */
    size_t stride;
} Panel;

Layout float_layout(const Matrix *matrix);
Layout int_layout(const Matrix *matrix);

/* These write a row's units `pitch` bytes apart. */
void arrange_floats(const Matrix *matrix, const float *input, char *to, size_t pitch);
void arrange_ints(const Matrix *matrix, const float *input, char *to, size_t pitch);

void multiply_floats(const Panel *panel);
void multiply_interleaved(const Panel *panel);
void multiply_ints(const Panel *panel);
