/* Products with interleaved float32 weights: [group of 32 outputs][input][output of the group].
 *
 * A lane is one output's sum over the inputs, in order, so no lanes are added up at the end. That
 * suits an encoder's many rows and short inputs. The operand is that of matmul_floats.c.
 */
#include "matmul.h"

enum { INTERLEAVED = 32, TILE_VECTORS = 4, UNIT = 2 * LANES };

/* `height` rows times `width` vectors of outputs, from the output `first` on. */
INLINE void multiply_tile(int height, int width, const Panel *panel, int row, int first) {
    const Matrix *matrix = panel->matrix;
    const size_t size = matrix->num_inputs;
    const float *input = (float *)panel->operand + row * ROUND_UP(size, UNIT);
    const float *weights[TILE_VECTORS];
    Floats sums[FLOAT_TILE_ROWS][TILE_VECTORS];
    FOR_UNROLLED (v, width) {
        const int output = first + v * LANES, count = matrix->num_outputs - output;
        weights[v] = (float *)matrix->weights + output / INTERLEAVED * INTERLEAVED * size +
                     output % INTERLEAVED;
        const Floats bias = matrix->bias ? load_up_to(matrix->bias + output, count) : splat(0);
        FOR_UNROLLED (r, height) sums[r][v] = bias;
    }
    for (size_t i = 0; i < size; input += (height - 1) * UNIT)
        for (const size_t end = MIN(i + UNIT, size); i < end; i++, input++) {
            Floats w[TILE_VECTORS];
            FOR_UNROLLED (v, width) w[v] = load(weights[v] + i * INTERLEAVED);
            FOR_UNROLLED (r, height) {
                const Floats x = splat(input[r * UNIT]);
                FOR_UNROLLED (v, width) sums[r][v] = mul_add(w[v], x, sums[r][v]);
            }
        }
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, width) {
            const int output = first + v * LANES;
            float *to = panel->output + (row + r) * panel->stride + output;
            store_up_to(to, sums[r][v], panel->end - output);
        }
}

void multiply_interleaved(const Panel *panel) {
    for (int first = panel->begin; first < panel->end; first += TILE_VECTORS * LANES)
        for (int row = 0; row < panel->num_rows; row += FLOAT_TILE_ROWS) {
            const int height = MIN(FLOAT_TILE_ROWS, panel->num_rows - row);
            if (panel->end - first > TILE_VECTORS / 2 * LANES)
                WITH_HEIGHT(height, FLOAT_TILE_ROWS, multiply_tile, TILE_VECTORS, panel, row, first)
            else
                WITH_HEIGHT(height, FLOAT_TILE_ROWS, multiply_tile, TILE_VECTORS / 2, panel, row,
                            first)
        }
}
