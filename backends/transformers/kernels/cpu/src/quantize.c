/* Rounds float weights to INT8 or INT4, in the layout that matmul.h describes.
 *
 * Two things make the error smaller than plain rounding's. Each input channel is first divided by
 * `input_scale`, so that the channels with large activations are rounded more finely. Then each
 * group tries several scales, and keeps the one that changes the product least.
 */
#include "matmul.h"

typedef struct {
    const Matrix *source, *target;
} Conversion;

static float read_weight(const Matrix *matrix, size_t index) {
    const char *from = (char *)matrix->weights + index * item_bytes(matrix->format);
    uint16_t halves[LANES] = {0};
    if (matrix->format == F32) return ((Floats)splat_bytes(from))[0];
    memcpy(halves + (matrix->format != F16), from, 2);
    return matrix->format == F16 ? load_f16(halves)[0] : ((Floats)splat_bytes(halves))[0];
}

INLINE Floats round_to_f16(Floats v) {
    uint16_t halves[LANES];
    store_f16(halves, v);
    return load_f16(halves);
}

INLINE Floats inverse(Floats scale) { return choose(scale == 0, splat(0), 1 / scale); }

INLINE Floats levels(Floats weights, Floats inverse_scale, float limit) {
    return to_floats(to_nearest(larger(splat(-limit), smaller(splat(limit - 1), weights * inverse_scale))));
}

/* Each lane is one output. The weight of greatest size goes near the lowest level, -limit. */
static Floats best_scale(const Floats weights[GROUP], const float importance[GROUP], float limit) {
    Floats extreme = splat(0), poison = splat(0), best = splat(0), least_error = splat(INFINITY);
    for (int i = 0; i < GROUP; i++) {
        extreme = choose(absolute(weights[i]) > absolute(extreme), weights[i], extreme);
        poison += weights[i] * 0;
    }
    for (int trial = -4; trial <= 4; trial++) {
        Floats scale = round_to_f16(extreme / -(limit + (limit > 8 ? trial * 0.5f - 1.5f : trial * 0.25f)));
        Floats inverse_scale = inverse(scale), error = splat(0);
        for (int i = 0; i < GROUP; i++) {
            Floats miss = mul_add(levels(weights[i], inverse_scale, limit), scale, -weights[i]);
            error = mul_add(miss * importance[i], miss, error);
        }
        best = choose(error < least_error, scale, best);
        least_error = choose(error < least_error, error, least_error);
    }
    return best + poison;
}

static void quantize_block(const Matrix *source, const Matrix *target, int first_output,
                           int first_input, uint8_t *block) {
    const float limit = target->format == INT8 ? 128 : 8;
    const int num_inputs = MIN(GROUP, source->num_inputs - first_input);
    float importance[GROUP] = {0}, factors[GROUP];
    for (int i = 0; i < num_inputs; i++) {
        float scale = target->input_scale ? target->input_scale[first_input + i] : 1;
        factors[i] = 1 / scale;
        importance[i] = (source->energy ? source->energy[first_input + i] : 1) * scale * scale;
    }
    memset(block, 0, block_bytes(target->format));
    for (int lane = 0; lane < STRIP; lane += LANES) {
        Floats weights[GROUP] = {0};
        for (int j = 0; j < MIN(LANES, source->num_outputs - first_output - lane); j++) {
            size_t start = (size_t)(first_output + lane + j) * source->num_inputs + first_input;
            for (int i = 0; i < num_inputs; i++) weights[i][j] = read_weight(source, start + i) * factors[i];
        }
        Floats scale = best_scale(weights, importance, limit), inverse_scale = inverse(scale);
        store_f16(block + 2 * lane, scale);
        for (int i = 0; i < GROUP; i++) {
            Ints values = to_nearest(levels(weights[i], inverse_scale, limit));
            uint8_t *to = block + SCALE_BYTES;
            for (int j = 0; j < LANES; j++)
                if (target->format == INT8) to[(i / 2 * STRIP + lane + j) * 2 + i % 2] = values[j];
                else to[(i / 8 * STRIP + lane + j) * 4 + i % 4] |= (values[j] + 8u) << (i & 4);
        }
    }
}

static void quantize_strip(void *context, int strip, int thread) {
    const Conversion *job = context;
    const size_t size = block_bytes(job->target->format), num_groups = CEIL_DIV(job->source->num_inputs, GROUP);
    uint8_t *blocks = (uint8_t *)job->target->weights + strip * num_groups * size;
    for (size_t group = 0; group < num_groups; group++)
        quantize_block(job->source, job->target, strip * STRIP, group * GROUP, blocks + group * size);
}

static int num_strips(const Matrix *matrix) { return ROUND_UP(CEIL_DIV(matrix->num_outputs, STRIP), 2); }

void quantize(Pool *pool, const Matrix *source, const Matrix *target) {
    pool_run(pool, quantize_strip, &(Conversion){source, target}, num_strips(source));
}

size_t quantized_size(const Matrix *matrix) {
    return block_bytes(matrix->format) * num_strips(matrix) * CEIL_DIV(matrix->num_inputs, GROUP);
}
