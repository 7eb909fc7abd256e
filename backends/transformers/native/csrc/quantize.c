/* Rounds float weights to Q8_0 or Q4_0, in the layout that blocks.h describes.
 *
 * Two things make the error smaller than plain rounding's. Each input channel is first divided by
 * `input_scale`, so that the channels with large activations are rounded more finely. Then each
 * group tries several scales, and keeps the one that changes the product least.
 */
#include "blocks.h"

typedef struct {
    const Matrix *source, *target;
    const float *energy;
} Job;

/* Each row counts the same, or the huge activations of a sequence's first token would decide. */
bool measure(Step *step) {
    const View view = step->op->inputs[0];
    float *energy = row_of(step, step->op->output, 0);
    for (int row = 0; row < step->num_rows; row++) {
        const float *x = row_of(step, view, row);
        float total = 1e-30f;
        for (int i = 0; i < view.width; i++) total += x[i] * x[i];
        for (int i = 0; i < view.width; i++) energy[i] += x[i] * x[i] / total;
    }
    return true;
}

/* Widens `count` weights, at most a group's, and pads them with zeros. */
static void read_weights(const Matrix *matrix, size_t index, int count, float to[GROUP_SIZE]) {
    float raw[GROUP_SIZE] = {0};
    const char *from = (char *)matrix->weights + index * item_bytes(matrix->format);
    if (count < GROUP_SIZE) from = memcpy(raw, from, count * item_bytes(matrix->format));
    for (int i = 0; i < GROUP_SIZE; i += LANES)
        store(to + i, matrix->format == F32   ? load(from + 4 * i)
                      : matrix->format == F16 ? load_f16(from + 2 * i)
                                              : load_bf16(from + 2 * i));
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
static Floats best_scale(const Floats weights[GROUP_SIZE], const float importance[GROUP_SIZE],
                         float limit) {
    Floats extreme = splat(0), poison = splat(0), best = splat(0), least_error = splat(INFINITY);
    for (int i = 0; i < GROUP_SIZE; i++) {
        extreme = choose(absolute(weights[i]) > absolute(extreme), weights[i], extreme);
        poison += weights[i] * 0;
    }
    for (int trial = -4; trial <= 4; trial++) {
        Floats scale =
            round_to_f16(extreme / -(limit + (limit > 8 ? trial * 0.5f - 1.5f : trial * 0.25f)));
        Floats inverse_scale = inverse(scale), error = splat(0);
        for (int i = 0; i < GROUP_SIZE; i++) {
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
    if (format == Q4_0) store(part + 4 * first_lane, (Floats)nibbles);
    for (int i = 0; format == Q8_0 && i < PART_INPUTS; i += 2) {
        Shorts pairs = __builtin_convertvector((values[i] & 0xFF) | values[i + 1] << 8, Shorts);
        memcpy(part + i * STRIP + 2 * first_lane, &pairs, sizeof pairs);
    }
}

static void quantize_block(const Job *job, int strip, int group) {
    const Matrix *source = job->source, *target = job->target;
    const Block block = find_block(target, strip, group);
    const int first_output = strip * STRIP, first_input = group * GROUP_SIZE;
    const float limit = target->format == Q8_0 ? 128 : 8;
    const int num_inputs = MIN(GROUP_SIZE, source->num_inputs - first_input);
    float importance[GROUP_SIZE] = {0}, factors[GROUP_SIZE] = {0};
    for (int i = 0; i < num_inputs; i++) {
        float scale = target->input_scale ? target->input_scale[first_input + i] : 1;
        factors[i] = 1 / scale;
        importance[i] = (job->energy ? job->energy[first_input + i] : 1) * scale * scale;
    }
    for (int lane = 0; lane < STRIP; lane += LANES) {
        float rows[LANES][GROUP_SIZE] = {0};
        for (int j = 0; j < MIN(LANES, source->num_outputs - first_output - lane); j++)
            read_weights(source,
                         (size_t)(first_output + lane + j) * source->num_inputs + first_input,
                         num_inputs, rows[j]);
        Floats weights[GROUP_SIZE];
        for (int i = 0; i < GROUP_SIZE; i++) {
            Floats column;
            FOR_UNROLLED (j, LANES) column[j] = rows[j][i];
            weights[i] = column * factors[i];
        }
        Floats scale = best_scale(weights, importance, limit), inverse_scale = inverse(scale);
        store_f16(block.extras + 2 * lane, scale);
        Bits values[GROUP_SIZE];
        for (int i = 0; i < GROUP_SIZE; i++)
            values[i] = (Bits)to_nearest(levels(weights[i], inverse_scale, limit));
        for (int part = 0; part < NUM_PARTS; part++)
            pack(target->format, values + part * PART_INPUTS, lane,
                 block.part + part * block.plane_bytes);
    }
}

static void quantize_strip(void *context, int strip, int thread) {
    const Job *job = context;
    for (int group = 0; group < CEIL_DIV(job->source->num_inputs, GROUP_SIZE); group++)
        quantize_block(job, strip, group);
}

void quantize(Pool *pool, const Matrix *source, const float *energy, const Matrix *target) {
    pool_run(pool, quantize_strip, &(Job){source, target, energy},
             CEIL_DIV(source->num_outputs, STRIP));
}
