/* Runs every kernel on seeded inputs of odd sizes, and writes the results as float32 to stdout. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum {
    SIZE = 70,
    INNER = 1061,
    HEADS = 6,
    KV_HEADS = 2,
    DIM = 24,
    VOCAB = 45,
    ROWS = 43,
    PAGES = 5
};

static Pool *pool;
static uint32_t seed = 1;

static uint32_t draw(void) { return (seed = seed * 1664525 + 1013904223) >> 16; }

static float *floats(size_t count, float centre, float spread) {
    float *values = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) values[i] = centre + spread * ((int)draw() - 32768) / 32768;
    return values;
}

static Matrix matrix(int outputs, int inputs, Format format) {
    size_t count = (size_t)outputs * inputs;
    Matrix made = {.bias = floats(outputs, 0, 0.1f), .num_outputs = outputs, .num_inputs = inputs};
    if (format == F32 || format >= INT8) {
        made.weights = floats(count, 0, 1 / sqrtf(inputs));
    } else { /* Random signs and fractions, under the exponent of 1/32. */
        uint16_t *halves = malloc(2 * count);
        for (size_t i = 0; i < count; i++)
            halves[i] = format == F16 ? (draw() & 0x83FF) | 0x2800 : (draw() & 0x807F) | 0x3D00;
        made.weights = halves;
    }
    Matrix source = made;
    made.format = format;
    if (format < INT8) return made;
    made.weights = malloc(quantized_size(&made));
    made.input_scale = floats(inputs, 1, 0.5f);
    quantize(pool, &source, &made);
    return made;
}

static Norm norm(int size, bool has_bias) {
    float *weight = floats(size, 1, 0.2f);
    return (Norm){weight, has_bias ? floats(size, 0, 0.1f) : NULL};
}

static void exercise(Format format, Format kv_format) {
    Layer layers[2] = {0};
    for (int i = 0; i < 2; i++) {
        Layer *layer = &layers[i];
        layer->attention_norm = norm(SIZE, i), layer->mlp_norm = norm(SIZE, i),
        layer->q_norm = norm(DIM, i);
        for (int j = 0; j < 3; j++)
            layer->qkv[j] = matrix((j ? KV_HEADS : HEADS) * DIM, SIZE, format);
        for (int j = 0; j < 2; j++) layer->gate_up[j] = matrix(INNER, SIZE, format);
        layer->output = matrix(SIZE, HEADS * DIM, format),
        layer->down = matrix(SIZE, INNER, format);
        layer->keys = calloc(KV_HEADS * PAGES * PAGE * DIM, 4),
        layer->values = calloc(KV_HEADS * PAGES * PAGE * 32, 4);
        layer->window = i ? 0 : 19;
    }
    Model model = {.layers = layers,
                   .num_layers = 2,
                   .num_heads = HEADS,
                   .num_kv_heads = KV_HEADS,
                   .head_dim = DIM,
                   .rotary_dim = 12,
                   .activation = format == F16 || format == INT4,
                   .kv_format = kv_format,
                   .num_pages = PAGES,
                   .num_window_pages = PAGES,
                   .block_size = PAGE,
                   .norm_eps = 1e-5f,
                   .attention_scale = 0.5f,
                   .attention_softcap = 9,
                   .residual_scale = 1,
                   .logit_scale = 1,
                   .logit_softcap = 9};
    model.final_norm = norm(SIZE, false), model.head = matrix(VOCAB, SIZE, format);
    int32_t blocks[] = {3, 0, 4, 1, 2}, rows[ROWS];
    for (int i = 0; i < ROWS; i++) rows[i] = i;
    for (int count = ROWS, position = 0; count;
         position += count, count = count == ROWS ? 8 : count - 1) {
        Batch batch = {.spans = &(Span){0, count, position, 0},
                       .blocks = blocks,
                       .window_blocks = blocks,
                       .output_rows = rows,
                       .num_rows = count,
                       .num_spans = 1,
                       .num_outputs = count};
        batch.hidden = floats(count * SIZE, 0, 1), batch.rotations = floats(count * 12, 0, 1);
        batch.states = floats(count * SIZE, 0, 0), batch.logits = floats(count * VOCAB, 0, 0);
        if (!step(pool, &model, &batch)) exit(1);
        fwrite(batch.logits, sizeof(float), count * VOCAB, stdout);
    }
}

/* The arguments are the formats to run. */
int main(int count, char **arguments) {
    if (!is_supported()) return 2;
    pool = pool_create(3, NULL);
    for (int i = 1; i < count; i++) exercise(atoi(arguments[i]), i == 1 ? F32 : F16);
    pool_destroy(pool);
}
