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

/* Widens `count` weights, at most a group's, and pads them with zeros. */
static void read_weights(const Matrix *matrix, size_t index, int count, float to[GROUP]) {
    float raw[GROUP] = {0};
    const char *from = (char *)matrix->weights + index * item_bytes(matrix->format);
    if (count < GROUP) from = memcpy(raw, from, count * item_bytes(matrix->format));
    for (int i = 0; i < GROUP; i += LANES) {
        Shorts halves;
        memcpy(&halves, from + 2 * i, sizeof halves);
        store(to + i, matrix->format == F32 ? load(from + 4 * i)
                      : matrix->format == F16
                          ? load_f16(&halves)
                          : (Floats)(__builtin_convertvector(halves, Bits) << 16));
    }
}

INLINE Floats round_to_f16(Floats v) {
    uint16_t halves[LANES];
    store_f16(halves, v);
    return load_f16(halves);
}

INLINE Floats inverse(Floats scale) { return choose(scale == 0, splat(0), 1 / scale); }

INLINE Floats levels(Floats weights, Floats inverse_scale, float limit) {
    return to_floats(
        to_nearest(larger(splat(-limit), smaller(splat(limit - 1), weights * inverse_scale))));
}

/* Each lane is one output. The weight of greatest size goes near the lowest level, -limit. */
static Floats best_scale(const Floats weights[GROUP], const float importance[GROUP], float limit) {
    Floats extreme = splat(0), poison = splat(0), best = splat(0), least_error = splat(INFINITY);
    for (int i = 0; i < GROUP; i++) {
        extreme = choose(absolute(weights[i]) > absolute(extreme), weights[i], extreme);
        poison += weights[i] * 0;
    }
    for (int trial = -4; trial <= 4; trial++) {
        Floats scale =
            round_to_f16(extreme / -(limit + (limit > 8 ? trial * 0.5f - 1.5f : trial * 0.25f)));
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

static void pack(Format format, const Bits values[PART_INPUTS], int first_lane, char *part) {
    Bits nibbles = {0};
    for (int i = 0; i < PART_INPUTS; i++) nibbles |= (values[i] + 8) << (i % 4 * 8 + (i & 4));
    if (format == INT4) store(part + 4 * first_lane, (Floats)nibbles);
    for (int i = 0; format == INT8 && i < PART_INPUTS; i += 2) {
        Shorts pairs = __builtin_convertvector((values[i] & 0xFF) | values[i + 1] << 8, Shorts);
        memcpy(part + i * STRIP + 2 * first_lane, &pairs, sizeof pairs);
    }
}

static void quantize_block(const Matrix *source, const Matrix *target, int strip, int group) {
    const Block block = find_block(target, strip, group);
    const int first_output = strip * STRIP, first_input = group * GROUP;
    const float limit = target->format == INT8 ? 128 : 8;
    const int num_inputs = MIN(GROUP, source->num_inputs - first_input);
    float importance[GROUP] = {0}, factors[GROUP] = {0};
    for (int i = 0; i < num_inputs; i++) {
        float scale = target->input_scale ? target->input_scale[first_input + i] : 1;
        factors[i] = 1 / scale;
        importance[i] = (source->energy ? source->energy[first_input + i] : 1) * scale * scale;
    }
    for (int lane = 0; lane < STRIP; lane += LANES) {
        float rows[LANES][GROUP] = {0};
        for (int j = 0; j < MIN(LANES, source->num_outputs - first_output - lane); j++)
            read_weights(source,
                         (size_t)(first_output + lane + j) * source->num_inputs + first_input,
                         num_inputs, rows[j]);
        Floats weights[GROUP];
        for (int i = 0; i < GROUP; i++) {
            Floats column;
            FOR_UNROLLED (j, LANES) column[j] = rows[j][i];
            weights[i] = column * factors[i];
        }
        Floats scale = best_scale(weights, importance, limit), inverse_scale = inverse(scale);
        store_f16(block.scales + 2 * lane, scale);
        Bits values[GROUP];
        for (int i = 0; i < GROUP; i++)
            values[i] = (Bits)to_nearest(levels(weights[i], inverse_scale, limit));
        for (int part = 0; part < NUM_PARTS; part++)
            pack(target->format, values + part * PART_INPUTS, lane,
                 block.part + part * block.plane_bytes);
    }
}

static void quantize_strip(void *context, int strip, int thread) {
    const Conversion *job = context;
    for (int group = 0; group < CEIL_DIV(job->source->num_inputs, GROUP); group++)
        quantize_block(job->source, job->target, strip, group);
}

void quantize(Pool *pool, const Matrix *source, const Matrix *target) {
    pool_run(pool, quantize_strip, &(Conversion){source, target},
             2 * CEIL_DIV(source->num_outputs, 2 * STRIP));
}

size_t quantized_size(const Matrix *matrix) {
    return 2 * (NUM_PARTS * plane_bytes(matrix) + num_block_pairs(matrix) * SCALE_BYTES);
}
