/* Products with float weights, read as the checkpoint stores them.
 *
 * Each output is a dot product along a row of weights, in float32 lanes that are added up at the
 * end of each segment of inputs. A few rows are bound by memory, and stream through the weights.
 * More rows are bound by arithmetic, and are divided into bands. Both take their sums in one order.
 */
#include "matmul.h"

enum { STRIDE = 2 * LANES, TILE_OUTPUTS = 4, WIDE_TILE_OUTPUTS = 8 };
enum { WIDE_TILE_ROWS = FLOAT_TILE_ROWS / 2 };

typedef Floats Sums[FLOAT_TILE_ROWS][WIDE_TILE_OUTPUTS];
typedef float Totals[FLOAT_TILE_ROWS][MAX_PANEL_WIDTH];

/* A unit of the operand stands for STRIDE inputs, and has this many floats. */
INLINE int unit_size(Format format) { return format == BF16_DOT ? LANES : STRIDE; }

Layout float_layout(const Matrix *matrix) {
    return (Layout){FLOAT_TILE_ROWS, CEIL_DIV(matrix->num_inputs, STRIDE),
                    unit_size(matrix->format) * sizeof(float)};
}

INLINE void add_quad(float *to, Quad more) {
    Quad total;
    memcpy(&total, to, sizeof total);
    total += more;
    memcpy(to, &total, sizeof total);
}

INLINE Bits round_to_bf16(Floats v) {
    Bits bits = (Bits)v;
    return (Bits)choose(v == v, (Floats)(bits + 0x7FFF + (bits >> 16 & 1)), v) & 0xFFFF0000;
}

/* A vector of bfloat16 pairs widens to its even and its odd items in one operation each, so for
 * BF16 the input is stored in that order. For BF16_DOT the pairs are put together again. */
void arrange_floats(const Matrix *matrix, const float *input, char *to, size_t pitch) {
    for (int i = 0, size = matrix->num_inputs; i < size; i += STRIDE, to += pitch) {
        float items[STRIDE], sorted[STRIDE];
        store(items, load_up_to(input + i, size - i));
        store(items + LANES, load_up_to(input + i + LANES, size - i - LANES));
        for (int j = 0; j < LANES; j++)
            sorted[j] = items[2 * j], sorted[LANES + j] = items[2 * j + 1];
        if (matrix->format == BF16_DOT)
            store(to, (Floats)(round_to_bf16(load(sorted)) >> 16 |
                               round_to_bf16(load(sorted + LANES))));
        else memcpy(to, matrix->format == BF16 ? sorted : items, sizeof items);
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

INLINE void add_stride(int height, int width, Format format, Sums sums, const char *const weights[],
                       size_t offset, const float *input) {
    const int num_halves = format == BF16_DOT ? 1 : 2;
    FOR_UNROLLED (half, num_halves) {
        /* Keeps the compiler from holding both halves at once, for which registers are too few. */
        __asm__ volatile("" ::: "memory");
        Floats held[WIDE_TILE_OUTPUTS];
        if (height < width) { /* Whichever side is smaller stays in registers. */
            FOR_UNROLLED (r, height) held[r] = load(input + r * unit_size(format) + half * LANES);
            FOR_UNROLLED (j, width) {
                Floats w = load_weights(format, weights[j] + offset, half);
                FOR_UNROLLED (r, height) sums[r][j] = accumulate(format, w, held[r], sums[r][j]);
            }
        } else {
            FOR_UNROLLED (j, width) held[j] = load_weights(format, weights[j] + offset, half);
            FOR_UNROLLED (r, height) {
                Floats x = load(input + r * unit_size(format) + half * LANES);
                FOR_UNROLLED (j, width) sums[r][j] = accumulate(format, held[j], x, sums[r][j]);
            }
        }
    }
}

/* What to prefetch while a segment is multiplied, in bytes after its own weights. */
typedef struct {
    size_t near, far;       /* Either may be 0, for none. */
    const char *next_input; /* May be null. */
} Ahead;

/* The lanes of `height` rows times `width` outputs, over `count` inputs. */
INLINE void multiply_segment(int height, int width, Format format, Sums sums,
                             const char *const weights[], const float *input, int count,
                             Ahead ahead) {
    const size_t step = STRIDE * item_bytes(format), end = count / STRIDE * step;
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (j, width) sums[r][j] = splat(0);
    for (size_t offset = 0; offset < end; offset += step, input += height * unit_size(format)) {
        UNROLL for (size_t line = 0; line < step; line += LINE) {
            if (ahead.near)
                FOR_UNROLLED (j, width) prefetch(weights[j] + offset + line + ahead.near);
            if (ahead.far)
                FOR_UNROLLED (j, width) prefetch_far(weights[j] + offset + line + ahead.far);
        }
        if (ahead.next_input) prefetch_far(ahead.next_input + offset);
        add_stride(height, width, format, sums, weights, offset, input);
    }
    /* The rest comes from a padded copy, since the weights may end with their file. The copy is
     * volatile because a call to memcpy would push the sums out of their registers. */
    if (count % STRIDE) {
        float copies[WIDE_TILE_OUTPUTS][STRIDE] = {0};
        const char *tails[WIDE_TILE_OUTPUTS];
        FOR_UNROLLED (j, width) {
            for (size_t i = 0; i < count % STRIDE * item_bytes(format); i++)
                ((volatile char *)copies[j])[i] = weights[j][end + i];
            tails[j] = (char *)copies[j];
        }
        add_stride(height, width, format, sums, tails, 0, input);
    }
}

/* A band's input for one segment should fit the L1 cache. */
static int segment_length(const Matrix *matrix) {
    const int size = matrix->num_inputs, most = matrix->format == BF16_DOT ? 2048 : 640;
    return ROUND_UP(CEIL_DIV(size, CEIL_DIV(size, most)), STRIDE);
}

/* One band. The matrix is cut into `width` slabs, each a stream, and the panel is its share of
 * each. */
INLINE void stream(int height, Format format, const Panel *panel) {
    const Matrix *matrix = panel->matrix;
    const int width = height <= WIDE_TILE_ROWS ? WIDE_TILE_OUTPUTS : TILE_OUTPUTS,
              size = matrix->num_inputs;
    const int slab = CEIL_DIV(matrix->num_outputs, width), segment = segment_length(matrix);
    for (int index = panel->begin / width; index < CEIL_DIV(panel->end, width); index++) {
        float totals[FLOAT_TILE_ROWS][WIDE_TILE_OUTPUTS] = {0};
        for (int first = 0; first < size; first += segment) {
            const char *weights[WIDE_TILE_OUTPUTS];
            FOR_UNROLLED (j, width) {
                size_t output = MIN(index + j * slab, matrix->num_outputs - 1);
                weights[j] = (char *)matrix->weights + (output * size + first) * item_bytes(format);
            }
            Sums sums;
            multiply_segment(height, width, format, sums, weights,
                             (float *)panel->operand + first / STRIDE * height * unit_size(format),
                             MIN(segment, size - first), (Ahead){.near = STREAM_AHEAD});
            FOR_UNROLLED (r, height)
                UNROLL for (int j = 0; j < width; j += 4)
                    add_quad(totals[r] + j,
                             sum4(sums[r][j], sums[r][j + 1], sums[r][j + 2], sums[r][j + 3]));
        }
        for (int j = 0, output = index; j < width && output < matrix->num_outputs;
             j++, output += slab)
            for (int r = 0; r < height; r++)
                panel->output[r * panel->stride + output] =
                    totals[r][j] + (matrix->bias ? matrix->bias[output] : 0);
    }
}

/* One of several bands, over one segment. Its input stays in the L1 cache while the panel's weights
 * pass by, and the bands take turns to prefetch the next segment, or else the next panel. */
INLINE void multiply_band(int height, Format format, const Panel *panel, int band, int first,
                          Totals totals) {
    const Matrix *matrix = panel->matrix;
    const int count = MIN(segment_length(matrix), matrix->num_inputs - first),
              num_outputs = panel->end - panel->begin;
    const int num_bands = CEIL_DIV(panel->num_rows, FLOAT_TILE_ROWS);
    const size_t item = item_bytes(format), pitch = matrix->num_inputs * item;
    const size_t band_floats =
        FLOAT_TILE_ROWS * CEIL_DIV(matrix->num_inputs, STRIDE) * unit_size(format);
    const size_t far =
        first + count < matrix->num_inputs ? count * item : num_outputs * pitch - first * item;
    const float *input =
        (float *)panel->operand + band * band_floats + first / STRIDE * height * unit_size(format);
    const char *start = (char *)matrix->weights + panel->begin * pitch + first * item;
    Ahead ahead = {.next_input = (char *)(input + band_floats)};
    for (int output = 0, turn = band; output < num_outputs; output += TILE_OUTPUTS) {
        const char *weights[TILE_OUTPUTS];
        FOR_UNROLLED (j, TILE_OUTPUTS)
            weights[j] = start + MIN(output + j, num_outputs - 1) * pitch;
        ahead.far = turn ? 0 : far;
        turn = turn ? turn - 1 : num_bands - 1;
        Sums sums;
        multiply_segment(height, TILE_OUTPUTS, format, sums, weights, input, count, ahead);
        FOR_UNROLLED (r, height)
            add_quad(totals[r] + output, sum4(sums[r][0], sums[r][1], sums[r][2], sums[r][3]));
        ahead.next_input += count * item;
    }
}

INLINE void multiply_in(Format format, const Panel *panel) {
    const Matrix *matrix = panel->matrix;
    const int num_rows = panel->num_rows, width = panel->end - panel->begin;
    if (num_rows <= FLOAT_TILE_ROWS) {
        WITH_HEIGHT(num_rows, FLOAT_TILE_ROWS, stream, format, panel)
        return;
    }
    for (int first = 0, segment = segment_length(matrix); first < matrix->num_inputs;
         first += segment)
        for (int band = 0, row = 0; row < num_rows; band++, row += FLOAT_TILE_ROWS) {
            const int height = MIN(FLOAT_TILE_ROWS, num_rows - row);
            const float *bias = matrix->bias && first + segment >= matrix->num_inputs
                                    ? matrix->bias + panel->begin
                                    : NULL;
            float *output = panel->output + row * panel->stride + panel->begin;
            Totals totals = {0};
            for (int r = 0; r < height; r++)
                for (int i = 0; i < width; i += LANES)
                    __builtin_prefetch(output + r * panel->stride + i, 1);
            for (int r = 0; first && r < height; r++)
                memcpy(totals[r], output + r * panel->stride, width * sizeof(float));
            WITH_HEIGHT(height, FLOAT_TILE_ROWS, multiply_band, format, panel, band, first, totals)
            for (int r = 0; r < height; r++)
                for (int i = 0; i < width; i += LANES) {
                    Floats total =
                        load(totals[r] + i) + (bias ? load_up_to(bias + i, width - i) : splat(0));
                    store_up_to(output + r * panel->stride + i, total, width - i);
                }
        }
}

void multiply_floats(const Panel *panel) {
    if (panel->matrix->format == BF16) multiply_in(BF16, panel);
    if (panel->matrix->format == F16) multiply_in(F16, panel);
    if (panel->matrix->format == F32) multiply_in(F32, panel);
#ifdef __AVX512BF16__
    if (panel->matrix->format == BF16_DOT) multiply_in(BF16_DOT, panel);
#endif
}
