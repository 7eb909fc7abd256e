/* Products with quantized weights, in integers within a group of inputs and in float32 across them.
 *
 * The input is rounded more finely than the weights, so that it adds almost nothing to their error:
 * to 16 bits with a scale for each row for INT8, and to 8 bits with one for each group for INT4.
 */
#include "matmul.h"

enum { TILE_VECTORS = LANES == 4 ? 4 : 2, TILE_OUTPUTS = TILE_VECTORS * LANES };

/* One row's part of a group. The operand is a float scale for each row, then [band][group][row]. */
typedef struct {
    int16_t values[GROUP];
} Group16;

typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t offset; /* -8 times the sum of the values, which cancels the 8 added to each nibble. */
} Group8;

typedef int8_t Bytes __attribute__((vector_size(LANES)));

typedef struct {
    Block first;
    const char *input;
    const float *row_scales, *bias;
    int num_groups, num_outputs;
    float *output;
    size_t stride;
    bool is_streaming;   /* Whether this is the only band, so that the weights come from memory. */
    size_t groups_ahead; /* If not 0, the blocks this much further on are prefetched for later. */
} Tile;

INLINE size_t group_bytes(Format format) {
    return format == INT8 ? sizeof(Group16) : sizeof(Group8);
}

static char *band_start(const Matrix *matrix, Operand operand, size_t row) {
    size_t row_bytes = CEIL_DIV(matrix->num_inputs, GROUP) * group_bytes(matrix->format);
    return operand.data + ROUND_UP(operand.num_rows * sizeof(float), 64) + row * row_bytes;
}

INLINE Floats scaled_input(const Matrix *matrix, const float *input, int i) {
    Floats x = load_up_to(input + i, matrix->num_inputs - i);
    return matrix->input_scale ? x * load_up_to(matrix->input_scale + i, matrix->num_inputs - i)
                               : x;
}

/* The scale at which the largest of these inputs is `limit`; NaN if one is not finite. */
INLINE float scale_for(const Matrix *matrix, const float *input, int begin, int end, float limit) {
    Floats largest = splat(1e-30f), poison = splat(0);
    for (int i = begin; i < end; i += LANES) {
        Floats x = scaled_input(matrix, input, i);
        largest = larger(largest, absolute(x));
        poison = mul_add(x, splat(0), poison);
    }
    return max_lane(largest + poison) / limit + sum_lanes(poison);
}

void arrange_ints(const Matrix *matrix, Operand operand, int row, const float *input) {
    int size = matrix->num_inputs, first = row - row % INT_TILE_ROWS;
    size_t unit = group_bytes(matrix->format),
           pitch = MIN(INT_TILE_ROWS, operand.num_rows - first) * unit;
    char *to = band_start(matrix, operand, first) + (row - first) * unit;
    if (matrix->format == INT8) {
        float scale = ((float *)operand.data)[row] =
            scale_for(matrix, input, 0, size, INT16_MAX - 1);
        for (int begin = 0; begin < size; begin += GROUP, to += pitch)
            for (int i = 0; i < GROUP; i += LANES) {
                Ints values = to_nearest(scaled_input(matrix, input, begin + i) * (1 / scale));
                Shorts narrow = __builtin_convertvector(values, Shorts);
                memcpy(((Group16 *)to)->values + i, &narrow, sizeof narrow);
            }
        return;
    }
    for (int begin = 0; begin < size; begin += GROUP, to += pitch) {
        Group8 *group = (Group8 *)to;
        Floats sum = splat(0);
        group->scale = scale_for(matrix, input, begin, begin + GROUP, INT8_MAX);
        for (int i = 0; i < GROUP; i += LANES) {
            Ints values = to_nearest(scaled_input(matrix, input, begin + i) * (1 / group->scale));
            Bytes narrow = __builtin_convertvector(values, Bytes);
            memcpy(group->values + i, &narrow, sizeof narrow);
            sum += to_floats(values);
        }
        group->offset = to_nearest(splat(-8 * sum_lanes(sum)))[0];
    }
}

/* Where vector `v` of a tile finds its outputs' items in a part. Each has `size` bytes. */
INLINE const char *items(Block block, int part, int v, int size) {
    return block.part + (v * LANES / STRIP * NUM_PARTS + part) * block.plane_bytes +
           v * LANES % STRIP * size;
}

INLINE void prefetch_blocks(Format format, Block block, size_t groups_ahead, bool is_far) {
    FOR_UNROLLED (plane, TILE_OUTPUTS / STRIP * NUM_PARTS) {
        const char *part =
            block.part + plane * block.plane_bytes + groups_ahead * part_bytes(format);
        FOR_UNROLLED (line, (int)part_bytes(format) / LINE) {
            if (is_far) prefetch_far(part + line * LINE);
            else prefetch(part + line * LINE);
        }
    }
    prefetch_far(block.scales + 2 * groups_ahead * SCALE_BYTES);
}

INLINE void dot_int8(int height, Ints dots[][TILE_VECTORS], Block block, const Group16 *input) {
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, TILE_VECTORS) dots[r][v] = (Ints){0};
    _Pragma("GCC unroll 1") for (int part = 0; part < NUM_PARTS; part++) {
        UNROLL for (int i = 0; i < PART_INPUTS; i += 2) {
            Ints w[TILE_VECTORS];
            FOR_UNROLLED (v, TILE_VECTORS)
                w[v] = load_int8_pairs(items(block, part, v, 2) + i * STRIP);
            FOR_UNROLLED (r, height) {
                Ints x = splat_bytes(input[r].values + part * PART_INPUTS + i);
                FOR_UNROLLED (v, TILE_VECTORS) dots[r][v] = dot_pairs(dots[r][v], w[v], x);
            }
        }
    }
}

INLINE void dot_int4(int height, Ints dots[][TILE_VECTORS], Block block, const Group8 *input) {
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, TILE_VECTORS) dots[r][v] = quads_begin(splat_bytes(&input[r].offset));
    UNROLL for (int i = 0; i < GROUP; i += 4) {
        Ints w[TILE_VECTORS];
        FOR_UNROLLED (v, TILE_VECTORS) {
            Bits both = (Bits)load(items(block, i / PART_INPUTS, v, 4));
            w[v] = (Ints)(both >> i % PART_INPUTS & 0x0F0F0F0F);
        }
        FOR_UNROLLED (r, height) {
            Ints x = splat_bytes(input[r].values + i);
            FOR_UNROLLED (v, TILE_VECTORS) dots[r][v] = dot_quads(dots[r][v], w[v], x);
        }
    }
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, TILE_VECTORS)
            dots[r][v] = quads_end(dots[r][v], splat_bytes(&input[r].offset));
}

INLINE void multiply_tile(int height, Format format, const Tile *tile) {
    Block block = tile->first;
    const char *input = tile->input;
    Floats sums[INT_TILE_ROWS][TILE_VECTORS];
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, TILE_VECTORS) sums[r][v] = splat(0);
    for (int group = 0; group < tile->num_groups; group++) {
        if (tile->is_streaming)
            prefetch_blocks(format, block, STREAM_AHEAD / part_bytes(format), false);
        if (tile->groups_ahead) prefetch_blocks(format, block, tile->groups_ahead, true);
        Ints dots[INT_TILE_ROWS][TILE_VECTORS];
        if (format == INT8) dot_int8(height, dots, block, (Group16 *)input);
        else dot_int4(height, dots, block, (Group8 *)input);
        FOR_UNROLLED (v, TILE_VECTORS) {
            Floats scales = load_f16(block.scales + 2 * v * LANES);
            FOR_UNROLLED (r, height) {
                Floats both = format == INT8 ? scales : scales * ((Group8 *)input)[r].scale;
                sums[r][v] = mul_add(to_floats(dots[r][v]), both, sums[r][v]);
            }
        }
        block.part += part_bytes(format), block.scales += 2 * SCALE_BYTES,
            input += height * group_bytes(format);
    }
    float totals[INT_TILE_ROWS][TILE_OUTPUTS];
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, TILE_VECTORS)
            store(totals[r] + v * LANES,
                  format == INT8 ? sums[r][v] * tile->row_scales[r] : sums[r][v]);
    for (int r = 0; r < height; r++)
        for (int i = 0, left = tile->num_outputs; i < TILE_OUTPUTS; i += LANES, left -= LANES) {
            Floats bias = tile->bias ? load_up_to(tile->bias + i, left) : splat(0);
            store_up_to(tile->output + r * tile->stride + i, load(totals[r] + i) + bias, left);
        }
}

static void run_tile(int height, Format format, const Tile *tile) {
    if (format == INT8) WITH_HEIGHT(height, INT_TILE_ROWS, multiply_tile, INT8, tile)
    if (format == INT4) WITH_HEIGHT(height, INT_TILE_ROWS, multiply_tile, INT4, tile)
}

void multiply_ints(const Panel *panel) {
    const Matrix *matrix = panel->matrix;
    const int num_rows = panel->operand.num_rows, num_bands = CEIL_DIV(num_rows, INT_TILE_ROWS);
    Tile tile = {.num_groups = CEIL_DIV(matrix->num_inputs, GROUP),
                 .stride = panel->stride,
                 .is_streaming = num_bands == 1};
    /* The bands of rows, if there are several, take turns to prefetch the next panel. */
    const size_t ahead =
        num_bands > 1 ? (panel->end - panel->begin) / (2 * STRIP) * tile.num_groups : 0;
    for (int band = 0, row = 0; band < num_bands; band++, row += INT_TILE_ROWS) {
        tile.input = band_start(matrix, panel->operand, row);
        tile.row_scales = (float *)panel->operand.data + row;
        for (int output = panel->begin, index = 0; output < panel->end;
             output += TILE_OUTPUTS, index++) {
            tile.first = find_block(matrix, output / STRIP, 0);
            tile.bias = matrix->bias ? matrix->bias + output : NULL;
            tile.num_outputs = panel->end - output;
            tile.output = panel->output + row * panel->stride + output;
            tile.groups_ahead = index % num_bands == band ? ahead : 0;
            run_tile(MIN(INT_TILE_ROWS, num_rows - row), matrix->format, &tile);
        }
    }
}
