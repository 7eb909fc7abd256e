/* Runs every kind of op on seeded inputs of odd sizes, and writes the results as float32 to stdout.
 * The arguments are the formats of the weights, one for each run. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

enum { SIZE = 256, HEADS = 6, KV_HEADS = 2, DIM = 24, EXPERTS = 6, TOP = 2, ROWS = 43, PAGES = 20 };

static Pool *pool;
static uint32_t seed;
static float *buffers[200];
static Op ops[100];
static int num_buffers, num_ops;

static uint32_t draw(void) { return (seed = seed * 1664525 + 1013904223) >> 16; }

static float *floats(size_t count, float centre, float spread) {
    float *values = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) values[i] = centre + spread * ((int)draw() - 32768) / 32768;
    return values;
}

static View rows(int width) {
    buffers[num_buffers] = floats(ROWS * width, 0, 1);
    return (View){num_buffers++, 0, width, width};
}

static View constant(int width) {
    View view = rows(width);
    return view.pitch = 0, view;
}

static View add(int width, Op op) {
    buffers[num_buffers] = malloc(ROWS * width * sizeof(float));
    op.output = (View){num_buffers++, 0, width, width};
    return (ops[num_ops++] = op).output;
}

/* Every odd byte, where a float16 has its exponent, keeps that small. */
static void *random_halves(size_t num_bytes) {
    uint8_t *bytes = malloc(num_bytes);
    for (size_t i = 0; i < num_bytes; i++) bytes[i] = draw() & (i % 2 ? 0xBB : 0xFF);
    return bytes;
}

static void fill(Matrix *made, int outputs, int inputs, Format format) {
    *made = (Matrix){NULL, floats(outputs, 0, 0.1f), NULL, outputs, inputs, format};
    Matrix source = {floats((outputs + 31) * inputs, 0, 0.1f), NULL, NULL, outputs, inputs, F32};
    if (format == F32) {
        made->weights = source.weights;
        made->is_interleaved = outputs == HEADS * DIM;
    } else if (format == F16 || format == BF16 || format == BF16_DOT) {
        made->weights = random_halves(packed_size(made));
    } else if (made->weights = calloc(packed_size(made), 1), format == Q8_0 || format == Q4_0) {
        made->input_scale = floats(inputs, 1, 0.5f);
        quantize(pool, &source, floats(inputs, 1, 0.5f), made);
    } else {
        uint8_t *blocks = random_halves(blocks_size(made));
        for (size_t i = 0; format == MXFP4 && i < blocks_size(made); i += 17)
            blocks[i] = 120 + i % 3;
        repack(pool, blocks, made);
    }
}

/* Normalized, since random weights have any size. With places, by each slot's own matrix. */
static View product(View x, int outputs, Format format, View places, bool is_sorted) {
    const int slots = places.width ? TOP : 1, count = places.width ? EXPERTS : 1;
    const int inputs = is_sorted ? x.width / TOP : x.width;
    Matrix *matrices = calloc(count, sizeof(Matrix));
    for (int i = 0; i < count; i++) fill(matrices + i, outputs, inputs, format);
    Op op = {ARRANGE, .inputs = {x, places}, matrices, .is_sorted = is_sorted, .num_ids = count};
    op.inputs[0] = add(slots * operand_width(inputs, format), op), op.kind = MATMUL;
    View y = add(slots * outputs, op);
    return add(y.width, (Op){NORM, .inputs = {y}, .head_size = outputs, .eps = 1e-9f});
}

static View unary(Function function, View x) {
    return add(x.width, (Op){ACTIVATE, .inputs = {x}, .function = function, .low = -2, .high = 3});
}

static State *state(size_t size) {
    return memcpy(malloc(sizeof(State)), &(State){calloc(2 * size, 4), size}, sizeof(State));
}

static void exercise(Format format, Format cache_format) {
    seed = 1, num_buffers = num_ops = 0;
    const View x = rows(SIZE), reach = rows(2), none = {0}, gates = unary(SIGMOID, rows(HEADS));
    const size_t bytes = KV_HEADS * PAGES * page_size(cache_format, DIM, DIM);
    const Cache cache = {calloc(bytes, 1), cache_format, KV_HEADS, DIM, DIM, PAGES, PAGE};
    View q = product(x, HEADS * DIM, format, none, false),
         k = product(x, KV_HEADS * DIM, format, none, false);
    q = add(q.width, (Op){ROTATE, .inputs = {q, rows(12)}, .head_size = DIM});
    add(1, (Op){CACHE, .inputs = {k, unary(GELU, k)}, .cache = &cache});
    View y = add(q.width, (Op){ATTEND, .inputs = {q, reach, constant(HEADS)}, .cache = &cache,
                               .scale = 0.3f, .high = 9});
    y = add(y.width,
            (Op){CONVOLVE, .inputs = {y, constant(3 * y.width)}, .state = state(2 * y.width)});
    k = add(k.width, (Op){SOFTMAX, .inputs = {k}});
    y = add(y.width,
            (Op){SCAN, .inputs = {k, k, y, gates, gates},
                 .state = state(scan_size(HEADS, DIM, DIM)), .head_size = DIM, .is_delta = true});
    y = add(y.width, (Op){NORM, .inputs = {y, constant(DIM), constant(DIM)}, .head_size = DIM,
                          .is_centered = true});

    View scores = unary(EXP, rows(EXPERTS));
    View ids = add(2 * TOP, (Op){ROUTE, .inputs = {scores, scores}, .num_groups = 3,
                                 .num_top_groups = 2, .is_normalized = true});
    const View weights = {ids.buffer, TOP, TOP, 2 * TOP};
    ids.width = TOP;
    View places = add(4 * TOP, (Op){GROUP, .inputs = {ids}, .num_ids = EXPERTS});
    View inner = product(unary(SILU, product(x, SIZE, format, places, false)), y.width, format,
                         places, true);
    View mixed = add(y.width, (Op){COMBINE, .inputs = {inner, places, weights}});
    y = add(y.width, (Op){ADD, .inputs = {y, mixed}});
    for (Function function = GELU_TANH; function <= CLAMP; function++)
        y = add(y.width, (Op){ADD, .inputs = {y, unary(function, unary(CLAMP, mixed))}});

    int32_t blocks[PAGES], all[ROWS];
    for (int i = 0; i < PAGES; i++) blocks[i] = i * 7 % PAGES;
    for (int i = 0; i < ROWS; i++) all[i] = i;
    /* Whole chunks until the context has two segments, and then every height of tile. */
    for (int count = ROWS, position = 0, slot = -1; count; slot = slot == 0) {
        for (int i = 0; i < count; i++)
            buffers[reach.buffer][2 * i] = position / 9,
                                      buffers[reach.buffer][2 * i + 1] = position + i + 1;
        Batch batch = {
            buffers, &(Span){0, count, position, 0, slot, slot == 0}, blocks, blocks, all, count, 1,
            count};
        if (!step(pool, ops, num_ops, &batch)) exit(1);
        fwrite(buffers[y.buffer], sizeof(float), count * y.width, stdout);
        position += count, count = position < 256 ? ROWS : count == ROWS ? 8 : count - 1;
    }
}

int main(int count, char **arguments) {
    if (!is_supported()) return 2;
    pool = pool_create(3, NULL);
    for (int i = 1; i < count; i++) exercise(atoi(arguments[i]), i == 1 ? F32 : F16);
    pool_destroy(pool);
}
