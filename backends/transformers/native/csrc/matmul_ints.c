/* Products with quantized weights, in integers within a group of inputs and in float32 across them.
 *
 * The input is rounded more finely than the weights, so that it adds almost nothing to their error:
 * to 16 bits with a scale for each row for Q8_0, and to 8 bits with one for each group otherwise.
 */
#include "blocks.h"

enum { TILE_VECTORS = LANES == 4 ? 4 : 2, TILE_OUTPUTS = TILE_VECTORS * LANES };
enum { NUM_QUADS = GROUP_SIZE / 4 };

/* The operand's units. Q8_0's groups are followed by one that begins with the row's scale. */
typedef struct {
    int16_t values[GROUP_SIZE];
} Group16;

typedef struct {
    int8_t values[GROUP_SIZE];
    float scale;
    union { /* For each half: what cancels the weights' zero, or what their minimum multiplies. */
        int32_t offsets[2];
        float totals[2];
    };
} Group8;

typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef Ints Dots[INT_TILE_ROWS][TILE_VECTORS];
typedef Floats Sums[INT_TILE_ROWS][TILE_VECTORS];

typedef struct {
    Block first;
    const char *input;
    const float *bias;
    int num_groups, num_outputs;
    float *output;
    size_t stride;
    bool is_streaming;   /* Whether this is the only band, so that the weights come from memory. */
    size_t groups_ahead; /* If not 0, the blocks this much further on are prefetched for later. */
} Tile;

INLINE size_t unit_bytes(Format format) {
    return format == Q8_0 ? sizeof(Group16) : sizeof(Group8);
}

Layout int_layout(const Matrix *matrix) {
    const int num_units = CEIL_DIV(matrix->num_inputs, GROUP_SIZE) + (matrix->format == Q8_0);
    return (Layout){INT_TILE_ROWS, num_units, unit_bytes(matrix->format)};
}

INLINE Floats scaled_input(const Matrix *matrix, const float *input, int i) {
    Floats x = load_up_to(input + i, matrix->num_inputs - i);
    return matrix->input_scale ? x * load_up_to(matrix->input_scale + i, matrix->num_inputs - i)
                               : x;
}

/* The scale at which the largest of these inputs is `limit`. It is not finite if one is not. */
INLINE float scale_for(const Matrix *matrix, const float *input, int begin, int end, float limit) {
    Ints largest = (Ints)splat(1e-30f); /* As integers, NaNs are the largest floats of all. */
    for (int i = begin; i < end; i += LANES)
        largest = larger_ints(largest, (Ints)absolute(scaled_input(matrix, input, i)));
    return ((Floats)max_int_lane(largest))[0] / limit;
}

static void arrange_16(const Matrix *matrix, const float *input, char *to, size_t pitch) {
    const float scale = scale_for(matrix, input, 0, matrix->num_inputs, INT16_MAX - 1);
    for (int begin = 0; begin < matrix->num_inputs; begin += GROUP_SIZE, to += pitch)
        for (int i = 0; i < GROUP_SIZE; i += LANES) {
            Ints values = to_nearest(scaled_input(matrix, input, begin + i) * (1 / scale));
            Shorts narrow = __builtin_convertvector(values, Shorts);
            memcpy(((Group16 *)to)->values + i, &narrow, sizeof narrow);
        }
    *(float *)to = scale;
}

void arrange_ints(const Matrix *matrix, const float *input, char *to, size_t pitch) {
    if (matrix->format == Q8_0) return arrange_16(matrix, input, to, pitch);
    const Traits t = traits_of(matrix->format);
    for (int begin = 0; begin < matrix->num_inputs; begin += GROUP_SIZE, to += pitch) {
        Group8 *group = (Group8 *)to;
        const float scale = scale_for(matrix, input, begin, begin + GROUP_SIZE, INT8_MAX);
        Floats halves[2] = {0};
        UNROLL for (int i = 0; i < GROUP_SIZE; i += LANES) {
            Ints values = to_nearest(scaled_input(matrix, input, begin + i) * (1 / scale));
            Bytes narrow = __builtin_convertvector(values, Bytes);
            memcpy(group->values + i, &narrow, sizeof narrow);
            halves[2 * i / GROUP_SIZE] += to_floats(values);
        }
        Quad sums = sum4(halves[0], halves[1], halves[0], halves[1]);
        if (t.num_halves == 1) sums[0] += sums[1];
        group->scale = scale;
        for (int half = 0; half < 2; half++)
            if (t.has_minimum) group->totals[half] = sums[half] * scale;
            else group->offsets[half] = to_nearest(splat(-t.zero * sums[half]))[0];
    }
}

/* Where vector `v` of a tile finds its outputs' items, given those of its first strip. */
INLINE const char *items(const char *first, size_t strip_bytes, int v, size_t item_bytes) {
    return first + v * LANES / STRIP * strip_bytes + v * LANES % STRIP * item_bytes;
}

INLINE const char *part_items(Block block, int part, int v, size_t item_bytes) {
    return items(block.part + part * block.plane_bytes, NUM_PARTS * block.plane_bytes, v,
                 item_bytes);
}

INLINE void prefetch_blocks(Traits t, Block block, size_t groups_ahead, bool is_far) {
    FOR_UNROLLED (plane, TILE_OUTPUTS / STRIP * NUM_PARTS) {
        const char *part = block.part + plane * block.plane_bytes + groups_ahead * part_bytes(t);
        FOR_UNROLLED (line, (int)part_bytes(t) / LINE) {
            if (is_far) prefetch_far(part + line * LINE);
            else prefetch(part + line * LINE);
        }
    }
    FOR_UNROLLED (line, (int)CEIL_DIV(2 * extras_bytes(t), LINE))
        prefetch_far(block.extras + 2 * groups_ahead * extras_bytes(t) + line * LINE);
    FOR_UNROLLED (side, 2 * t.is_nested)
        prefetch_far(block.nest + (2 * groups_ahead / NEST + side) * NEST_BYTES);
}

INLINE void dot_8_bits(int height, Dots dots, Block block, const Group16 *input) {
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, TILE_VECTORS) dots[r][v] = (Ints){0};
    _Pragma("GCC unroll 1") for (int part = 0; part < NUM_PARTS; part++) {
        UNROLL for (int i = 0; i < PART_INPUTS; i += 2) {
            Ints w[TILE_VECTORS];
            FOR_UNROLLED (v, TILE_VECTORS)
                w[v] = load_int8_pairs(part_items(block, part, v, 2) + i * STRIP);
            FOR_UNROLLED (r, height) {
                Ints x = splat_bytes(input[r].values + part * PART_INPUTS + i);
                FOR_UNROLLED (v, TILE_VECTORS) dots[r][v] = dot_pairs(dots[r][v], w[v], x);
            }
        }
    }
}

INLINE bool is_signed(Format format) { return format == IQ4_NL || format == IQ4_XS; }

/* Four adjacent inputs' levels, a byte each, for a vector of outputs. */
INLINE Ints load_levels(Format format, Block block, int v, int quad) {
    static const int8_t IQ4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
    static const int8_t FP4[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const Traits t = traits_of(format);
    const Bits low = (Bits)load(part_items(block, quad / 2, v, 4)) >> quad % 2 * 4 & 0x0F0F0F0F;
    if (is_signed(format)) return look_up(IQ4, SIGNED_ZERO, (Ints)low);
    if (format == MXFP4) return look_up(FP4, 0, (Ints)low);
    if (t.bits == 4) return (Ints)low;
    const int bit = quad * (t.bits - 4), shift = bit % 8 - 4;
    const char *high = block.extras + high_offset(t) + bit / 8 * HIGH_BYTES;
    const Bits bits = (Bits)load(items(high, extras_bytes(t), v, 4));
    const Bits moved = bits >> MAX(shift, 0) << MAX(-shift, 0);
    return (Ints)(low | (moved & (t.bits == 5 ? 0x10101010 : 0x30303030)));
}

INLINE void dot_levels(int height, Format format, Dots dots, Block block, const Group8 *input,
                       int half) {
    const Traits t = traits_of(format);
    const int count = NUM_QUADS / t.num_halves,
              bits = is_signed(format) ? 7 : t.bits + (format == MXFP4);
    const int run = MIN(count, MAX_NIBBLE_QUADS >> (bits - 4));
    Dots runs;
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, TILE_VECTORS)
            dots[r][v] = t.has_minimum ? (Ints){0} : splat_bytes(&input[r].offsets[half]);
    FOR_UNROLLED (i, count) {
        Ints w[TILE_VECTORS];
        FOR_UNROLLED (v, TILE_VECTORS) w[v] = load_levels(format, block, v, half * count + i);
        FOR_UNROLLED (r, height) {
            Ints x = splat_bytes(input[r].values + 4 * (half * count + i));
            FOR_UNROLLED (v, TILE_VECTORS) {
                if (i % run == 0) runs[r][v] = quads_begin(dots[r][v]);
                runs[r][v] =
                    (is_signed(format) ? dot_signed_quads : dot_quads)(runs[r][v], w[v], x);
                if (i % run == run - 1) dots[r][v] = quads_end(runs[r][v], dots[r][v]);
            }
        }
    }
}

/* A vector of outputs' scales, or their minimums. */
INLINE Floats load_factors(Format format, Block block, int v, int half, bool is_minimum) {
    const Traits t = traits_of(format);
    const char *first =
        block.extras + is_minimum * minimums_offset(t) + half * STRIP * factor_bytes(t);
    const char *own = items(first, extras_bytes(t), v, factor_bytes(t));
    if (!t.is_nested) return format == MXFP4 ? load_bf16(own) : load_f16(own);
    return to_floats(load_int8s(own)) *
           load_f16(items(block.nest + is_minimum * NEST_BYTES / 2, NEST_BYTES, v, 2));
}

INLINE void add_group(int height, Format format, Sums sums, Block block, const char *input) {
    const Traits t = traits_of(format);
    const Group8 *groups = (Group8 *)input;
    FOR_UNROLLED (half, t.num_halves) {
        Dots dots;
        if (format == Q8_0) dot_8_bits(height, dots, block, (Group16 *)input);
        else dot_levels(height, format, dots, block, groups, half);
        FOR_UNROLLED (v, TILE_VECTORS) {
            const Floats scales = load_factors(format, block, v, half, false);
            const Floats minimums = load_factors(format, block, v, half, t.has_minimum);
            FOR_UNROLLED (r, height) {
                Floats both = format == Q8_0 ? scales : scales * groups[r].scale;
                sums[r][v] = mul_add(to_floats(dots[r][v]), both, sums[r][v]);
                if (t.has_minimum)
                    sums[r][v] = mul_add(minimums, splat(groups[r].totals[half]), sums[r][v]);
            }
        }
    }
}

INLINE void multiply_tile(int height, Format format, const Tile *tile) {
    const Traits t = traits_of(format);
    Block block = tile->first;
    const char *input = tile->input;
    Sums sums;
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, TILE_VECTORS) sums[r][v] = splat(0);
    for (int group = 0; group < tile->num_groups; group++) {
        if (tile->is_streaming) prefetch_blocks(t, block, STREAM_AHEAD / part_bytes(t), false);
        if (tile->groups_ahead) prefetch_blocks(t, block, tile->groups_ahead, true);
        add_group(height, format, sums, block, input);
        next_block(t, &block, group);
        input += height * unit_bytes(format);
    }
    float totals[INT_TILE_ROWS][TILE_OUTPUTS];
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, TILE_VECTORS)
            store(totals[r] + v * LANES, format == Q8_0
                                             ? sums[r][v] * *(float *)(input + r * sizeof(Group16))
                                             : sums[r][v]);
    for (int r = 0; r < height; r++)
        for (int i = 0, left = tile->num_outputs; i < TILE_OUTPUTS; i += LANES, left -= LANES) {
            Floats bias = tile->bias ? load_up_to(tile->bias + i, left) : splat(0);
            store_up_to(tile->output + r * tile->stride + i, load(totals[r] + i) + bias, left);
        }
}

/* A function for each format. One for them all would take the compiler several times as long. */
#define DEFINE(format)                                                  \
    static void tile_##format(int height, const Tile *tile) {           \
        WITH_HEIGHT(height, INT_TILE_ROWS, multiply_tile, format, tile) \
    }
#define NAME(format) [format] = tile_##format,
QUANTIZED_FORMATS(DEFINE)
static void (*const TILES[])(int height, const Tile *tile) = {QUANTIZED_FORMATS(NAME)};

void multiply_ints(const Panel *panel) {
    const Matrix *matrix = panel->matrix;
    const int num_bands = CEIL_DIV(panel->num_rows, INT_TILE_ROWS);
    Tile tile = {.num_groups = CEIL_DIV(matrix->num_inputs, GROUP_SIZE),
                 .stride = panel->stride,
                 .is_streaming = num_bands == 1};
    /* The bands of rows, if there are several, take turns to prefetch the next panel. */
    const size_t ahead =
        num_bands > 1 ? (panel->end - panel->begin) / (2 * STRIP) * tile.num_groups : 0;
    for (int band = 0, row = 0; band < num_bands; band++, row += INT_TILE_ROWS) {
        tile.input = panel->operand + row * row_bytes(int_layout(matrix));
        for (int output = panel->begin, index = 0; output < panel->end;
             output += TILE_OUTPUTS, index++) {
            tile.first = find_block(matrix, output / STRIP, 0);
            tile.bias = matrix->bias ? matrix->bias + output : NULL;
            tile.num_outputs = panel->end - output;
            tile.output = panel->output + row * panel->stride + output;
            tile.groups_ahead = index % num_bands == band ? ahead : 0;
            TILES[matrix->format](MIN(INT_TILE_ROWS, panel->num_rows - row), &tile);
        }
    }
}
