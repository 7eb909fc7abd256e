/* Products with float weights, read as the checkpoint stores them.
 *
 * Each output is a dot product along a row of weights, in float32 lanes that are added up at the
 * end of each segment of inputs. A segment of a tile's input stays in the L1 cache while a panel of
 * weights streams past it.
 */
#include "matmul.h"

enum { TILE_OUTPUTS = 4, STRIDE = 2 * LANES, MAX_SEGMENT = 1024, STREAM_AHEAD = 4096 };

typedef struct {
    const char *weights[TILE_OUTPUTS];
    const float *input; /* [stride][row][STRIDE] */
    int num_inputs, num_outputs;
    float *output;
    size_t stride;
    bool is_first_segment;
    size_t weights_ahead;   /* How many bytes after its own weights are those to prefetch. */
    const char *next_input; /* To prefetch, a line for each stride. */
} Tile;

INLINE Bits round_to_bf16(Floats v) {
    Bits bits = (Bits)v;
    return (Bits)choose(v == v, (Floats)(bits + 0x7FFF + (bits >> 16 & 1)), v) & 0xFFFF0000;
}

/* A vector of bfloat16 pairs widens to its even and its odd items in one operation each, so for
 * BF16 the input is stored in that order. For BF16_DOT the pairs are put together again. */
void arrange_floats(const Matrix *matrix, Operand operand, int row, const float *input) {
    int size = matrix->num_inputs, first = row - row % FLOAT_TILE_ROWS;
    int height = MIN(FLOAT_TILE_ROWS, operand.num_rows - first);
    float *to = (float *)operand.data + (size_t)first * ROUND_UP(size, STRIDE) + (row - first) * STRIDE;
    for (int i = 0; i < size; i += STRIDE, to += height * STRIDE) {
        float items[STRIDE];
        store(items, load_up_to(input + i, size - i));
        store(items + LANES, load_up_to(input + i + LANES, size - i - LANES));
        if (matrix->format < BF16) {
            memcpy(to, items, sizeof items);
            continue;
        }
        for (int j = 0; j < LANES; j++) to[j] = items[2 * j], to[LANES + j] = items[2 * j + 1];
        if (matrix->format == BF16_DOT)
            store(to, (Floats)(round_to_bf16(load(to)) >> 16 | round_to_bf16(load(to + LANES))));
    }
}

INLINE Floats load_weights(Format format, const char *from, int half) {
    if (format == F32) return load(from + half * LANES * 4);
    if (format == F16) return load_f16(from + half * LANES * 2);
    Bits pairs = (Bits)load(from);
    return (Floats)(format == BF16_DOT ? pairs : half ? pairs & 0xFFFF0000 : pairs << 16);
}

INLINE Floats accumulate(Format format, Floats weights, Floats input, Floats sum) {
#ifdef __AVX512BF16__
    if (format == BF16_DOT) return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)input);
#endif
    return mul_add(weights, input, sum);
}

INLINE void add_stride(int height, Format format, Floats sums[][TILE_OUTPUTS],
                       const char *const weights[], size_t offset, const float *input) {
    const int num_halves = format == BF16_DOT ? 1 : 2;
    UNROLL for (int half = 0; half < num_halves; half++) {
        /* Keeps the compiler from holding both halves at once, for which registers are too few. */
        __asm__ volatile("" ::: "memory");
        if (height < TILE_OUTPUTS) { /* Whichever side is smaller stays in registers. */
            Floats x[TILE_OUTPUTS];
            UNROLL for (int r = 0; r < height; r++) x[r] = load(input + r * STRIDE + half * LANES);
            UNROLL for (int j = 0; j < TILE_OUTPUTS; j++) {
                Floats w = load_weights(format, weights[j] + offset, half);
                UNROLL for (int r = 0; r < height; r++) sums[r][j] = accumulate(format, w, x[r], sums[r][j]);
            }
        } else {
            Floats w[TILE_OUTPUTS];
            UNROLL for (int j = 0; j < TILE_OUTPUTS; j++) w[j] = load_weights(format, weights[j] + offset, half);
            UNROLL for (int r = 0; r < height; r++) {
                Floats x = load(input + r * STRIDE + half * LANES);
                UNROLL for (int j = 0; j < TILE_OUTPUTS; j++) sums[r][j] = accumulate(format, w[j], x, sums[r][j]);
            }
        }
    }
}

INLINE void multiply_tile(int height, Format format, const Tile *tile) {
    const size_t stride_bytes = STRIDE * item_bytes(format), ahead = tile->weights_ahead;
    const char *weights[TILE_OUTPUTS], *next_input = tile->next_input;
    const float *input = tile->input;
    Floats sums[FLOAT_TILE_ROWS][TILE_OUTPUTS];
    UNROLL for (int j = 0; j < TILE_OUTPUTS; j++) {
        weights[j] = tile->weights[j];
        UNROLL for (int r = 0; r < height; r++) sums[r][j] = splat(0);
    }
    const size_t end = tile->num_inputs / STRIDE * stride_bytes;
    for (size_t offset = 0; offset < end; offset += stride_bytes, input += height * STRIDE) {
        UNROLL for (int j = 0; j < TILE_OUTPUTS; j++)
            UNROLL for (size_t line = 0; line < stride_bytes; line += 64)
                prefetch(weights[j] + offset + ahead + line);
        if (height == FLOAT_TILE_ROWS) prefetch(next_input + offset);
        add_stride(height, format, sums, weights, offset, input);
    }
    UNROLL for (int r = 0; r < height; r++) {
        Quad total = sum4(sums[r][0], sums[r][1], sums[r][2], sums[r][3]), earlier;
        float *to = tile->output + r * tile->stride;
        if (tile->num_outputs == TILE_OUTPUTS) {
            if (!tile->is_first_segment) memcpy(&earlier, to, sizeof earlier), total += earlier;
            memcpy(to, &total, sizeof total);
        } else {
            UNROLL for (int j = 0; j < TILE_OUTPUTS - 1; j++)
                if (j < tile->num_outputs) to[j] = tile->is_first_segment ? total[j] : to[j] + total[j];
        }
    }
}

static void run_tile(int height, Format format, const Tile *tile) {
    if (format == BF16) WITH_HEIGHT(height, FLOAT_TILE_ROWS, multiply_tile, BF16, tile)
    if (format == F16) WITH_HEIGHT(height, FLOAT_TILE_ROWS, multiply_tile, F16, tile)
    if (format == F32) WITH_HEIGHT(height, FLOAT_TILE_ROWS, multiply_tile, F32, tile)
#ifdef __AVX512BF16__
    if (format == BF16_DOT) WITH_HEIGHT(height, FLOAT_TILE_ROWS, multiply_tile, BF16_DOT, tile)
#endif
}

/* The inputs past the last whole stride, from a padded copy: the weights may end with the file. */
static void run_tail(int height, Format format, Tile tile) {
    int num_whole = tile.num_inputs / STRIDE * STRIDE;
    float copies[TILE_OUTPUTS][STRIDE] = {0};
    for (int j = 0; j < TILE_OUTPUTS; j++) {
        const char *from = tile.weights[j] + num_whole * item_bytes(format);
        tile.weights[j] = memcpy(copies[j], from, (tile.num_inputs - num_whole) * item_bytes(format));
    }
    tile.input += num_whole * height;
    tile.num_inputs = STRIDE;
    tile.is_first_segment = false;
    run_tile(height, format, &tile);
}

/* Rows from `row` on, times the outputs from `begin` to `end`, over one segment of inputs. Of each
 * `period` tiles, the one at `phase` prefetches the weights that lie `ahead` bytes further on. */
static void multiply_segment(const Panel *panel, int row, int begin, int end, int first_input,
                             int num_inputs, size_t ahead, int period, int phase) {
    const Matrix *matrix = panel->matrix;
    const size_t item = item_bytes(matrix->format), row_bytes = matrix->num_inputs * item;
    const size_t padded = ROUND_UP(matrix->num_inputs, STRIDE);
    const int height = MIN(FLOAT_TILE_ROWS, panel->operand.num_rows - row);
    const float *input = (float *)panel->operand.data + row * padded + first_input * height;
    Tile tile = {.input = input, .num_inputs = num_inputs, .stride = panel->stride,
                 .is_first_segment = !first_input, .next_input = (char *)(input + height * padded)};
    for (int output = begin; output < end; output += TILE_OUTPUTS) {
        tile.num_outputs = MIN(TILE_OUTPUTS, end - output);
        for (int j = 0; j < TILE_OUTPUTS; j++)
            tile.weights[j] = (char *)matrix->weights + MIN(output + j, end - 1) * row_bytes + first_input * item;
        tile.output = panel->output + row * panel->stride + output;
        tile.weights_ahead = phase ? 0 : ahead;
        phase = phase ? phase - 1 : period - 1;
        run_tile(height, matrix->format, &tile);
        if (num_inputs % STRIDE) run_tail(height, matrix->format, tile);
        tile.next_input += num_inputs * item;
    }
}

void multiply_floats(const Panel *panel) {
    const int size = panel->matrix->num_inputs, num_rows = panel->operand.num_rows;
    const int segment = ROUND_UP(CEIL_DIV(size, CEIL_DIV(size, MAX_SEGMENT)), STRIDE);
    const int num_bands = CEIL_DIV(num_rows, FLOAT_TILE_ROWS);
    const size_t item = item_bytes(panel->matrix->format), row_bytes = size * item;
    if (num_bands == 1) { /* Each weight is used once, so they are read in the order of memory. */
        int width = segment >= size ? panel->end - panel->begin : TILE_OUTPUTS;
        size_t ahead = ROUND_UP(STREAM_AHEAD, TILE_OUTPUTS * row_bytes);
        for (int begin = panel->begin; begin < panel->end; begin += width)
            for (int first = 0; first < size; first += segment)
                multiply_segment(panel, 0, begin, MIN(begin + width, panel->end), first,
                                 MIN(segment, size - first), ahead, 1, 0);
        return;
    }
    /* The bands of rows take turns to prefetch the next segment, or else the next panel. */
    for (int first = 0; first < size; first += segment) {
        size_t ahead = first + segment < size ? segment * item
                                              : (panel->end - panel->begin) * row_bytes - first * item;
        for (int band = 0; band < num_bands; band++)
            multiply_segment(panel, band * FLOAT_TILE_ROWS, panel->begin, panel->end, first,
                             MIN(segment, size - first), ahead, num_bands, band);
    }
}
