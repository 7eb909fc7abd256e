/* Moves the numbers of ggml's blocks, which lie along one output, into the layout of blocks.h. */
#include "blocks.h"

/* One of ggml's blocks: a group or, in a nested format, NEST of them. */
typedef struct {
    uint8_t levels[NEST * GROUP_SIZE];
    uint16_t scale, minimum;
    int8_t scales[2 * NEST], minimums[2 * NEST];
} Unpacked;

INLINE uint16_t half_at(const uint8_t *from) { return from[0] | from[1] << 8; }

/* ggml packs a run of `width` levels into the lowest bits of as many bytes, the next run into the
 * bits above, and so on. This adds such fields to `count` levels, from the bit `shift` up. */
INLINE void add_fields(uint8_t *restrict levels, int count, const uint8_t *restrict from, int width,
                       int bits, int shift) {
    FOR_UNROLLED (run, count / width)
        for (int i = 0; i < width; i++)
            levels[run * width + i] |=
                (from[run * bits / 8 * width + i] >> run * bits % 8 & ((1 << bits) - 1)) << shift;
}

/* Q5_0 and Q5_1 keep their fifth bits in the order of the inputs. */
INLINE void add_fifth_bits(uint8_t *restrict levels, const uint8_t *restrict from) {
    FOR_UNROLLED (i, 4) {
        uint64_t own = from[i] * 0x0101010101010101u & 0x8040201008040201, eight;
        memcpy(&eight, levels + 8 * i, 8);
        eight |= (own + 0x7F7F7F7F7F7F7F7F) >> 3 & 0x1010101010101010;
        memcpy(levels + 8 * i, &eight, 8);
    }
}

/* Q4_K's and Q5_K's 6-bit scales and minimums. The last four of each borrow their top bits. */
INLINE void unpack_k_factors(const uint8_t *from, Unpacked *u) {
    u->scale = half_at(from), u->minimum = half_at(from + 2) ^ 0x8000;
    for (int i = 0; i < 4; i++) {
        const uint8_t scale = from[4 + i], minimum = from[8 + i], both = from[12 + i];
        u->scales[i] = scale & 63, u->scales[4 + i] = (both & 15) | scale >> 6 << 4;
        u->minimums[i] = minimum & 63, u->minimums[4 + i] = both >> 4 | minimum >> 6 << 4;
    }
}

INLINE size_t source_bytes(Format format) {
    static const uint8_t SIZES[] = {[Q4_0] = 18,  [Q4_1] = 20,  [Q5_0] = 22,   [Q5_1] = 24,
                                    [Q8_0] = 34,  [Q2_K] = 84,  [Q3_K] = 110,  [Q4_K] = 144,
                                    [Q5_K] = 176, [Q6_K] = 210, [IQ4_NL] = 18, [IQ4_XS] = 136,
                                    [MXFP4] = 17};
    return SIZES[format];
}

INLINE void unpack_group(Format format, const uint8_t *from, Unpacked *u) {
    const Traits t = traits_of(format);
    u->scale = half_at(from), u->minimum = half_at(from + 2);
    /* MXFP4's byte is a power of two, halved here because its table has twice the values. */
    if (format == MXFP4) u->scale = from[0] < 2 ? 0x20 << from[0] : (from[0] - 1) << 7;
    if (format == Q8_0) return (void)memcpy(u->levels, from + 2, GROUP_SIZE);
    memset(u->levels, 0, GROUP_SIZE);
    add_fields(u->levels, GROUP_SIZE, from + source_bytes(format) - 16, 16, 4, 0);
    if (t.bits == 5) add_fifth_bits(u->levels, from + source_bytes(format) - 20);
}

INLINE void unpack_nest(Format format, const uint8_t *from, Unpacked *u) {
    uint8_t *scales = (uint8_t *)u->scales;
    memset(u, 0, sizeof *u);
    if (format == Q2_K) {
        for (int i = 0; i < 16; i++) u->scales[i] = from[i] & 15, u->minimums[i] = from[i] >> 4;
        add_fields(u->levels, 256, from + 16, 32, 2, 0);
        u->scale = half_at(from + 80), u->minimum = half_at(from + 82) ^ 0x8000;
    } else if (format == Q3_K) {
        add_fields(u->levels, 256, from, 32, 1, 2), add_fields(u->levels, 256, from + 32, 32, 2, 0);
        add_fields(scales, 16, from + 96, 8, 4, 0), add_fields(scales, 16, from + 104, 4, 2, 4);
        u->scale = half_at(from + 108);
    } else if (format == Q4_K || format == Q5_K) {
        unpack_k_factors(from, u);
        if (format == Q5_K) add_fields(u->levels, 256, from + 16, 32, 1, 4);
        add_fields(u->levels, 256, from + source_bytes(format) - 128, 32, 4, 0);
    } else if (format == Q6_K) {
        add_fields(u->levels, 256, from, 64, 4, 0),
            add_fields(u->levels, 256, from + 128, 32, 2, 4);
        memcpy(scales, from + 192, 16);
        u->scale = half_at(from + 208);
    } else {
        u->scale = half_at(from);
        add_fields(scales, 8, from + 4, 1, 4, 0), add_fields(scales, 8, from + 2, 1, 2, 4);
        add_fields(u->levels, 256, from + 8, 16, 4, 0);
    }
    for (int i = 0; (format == Q3_K || format == IQ4_XS) && i < 16; i++) u->scales[i] -= 32;
}

INLINE void put_levels(Traits t, Block block, int lane, const uint8_t *levels) {
    if (t.bits == 8) {
        FOR_UNROLLED (i, GROUP_SIZE / 2)
            memcpy(block.part + i / 4 * block.plane_bytes + 2 * (i % 4 * STRIP + lane),
                   levels + 2 * i, 2);
        return;
    }
    uint32_t quads[2 * NUM_PARTS], high[2] = {0};
    const int extra = t.bits - 4;
    memcpy(quads, levels, sizeof quads);
    FOR_UNROLLED (i, NUM_PARTS) {
        uint32_t both = (quads[2 * i] & 0x0F0F0F0F) | (quads[2 * i + 1] & 0x0F0F0F0F) << 4;
        memcpy(block.part + i * block.plane_bytes + 4 * lane, &both, 4);
    }
    FOR_UNROLLED (i, 2 * NUM_PARTS)
        high[i * extra / 8] |= (quads[i] >> 4 & 0x03030303) << i * extra % 8;
    FOR_UNROLLED (i, extra)
        memcpy(block.extras + high_offset(t) + i * HIGH_BYTES + 4 * lane, high + i, 4);
}

INLINE void put(Traits t, Block block, int lane, const Unpacked *u) {
    char *halves = (t.is_nested ? block.nest : block.extras) + 2 * lane;
    memcpy(halves, &u->scale, 2);
    if (t.has_minimum) memcpy(halves + 2 * STRIP, &u->minimum, 2);
    for (int group = 0; group < (t.is_nested ? NEST : 1); next_block(t, &block, group++)) {
        put_levels(t, block, lane, u->levels + group * GROUP_SIZE);
        for (int half = 0; t.is_nested && half < t.num_halves; half++) {
            char *own = block.extras + half * STRIP + lane;
            *own = u->scales[group * t.num_halves + half];
            if (t.has_minimum) own[minimums_offset(t)] = u->minimums[group * t.num_halves + half];
        }
    }
}

typedef struct {
    const uint8_t *blocks;
    const Matrix *target;
} Job;

/* The target begins as zeros, which pad the last strip. */
INLINE void repack_as(Format format, const Job *job, size_t strip) {
    const Traits t = traits_of(format);
    const int step = t.is_nested ? NEST : 1, num_groups = job->target->num_inputs / GROUP_SIZE;
    const size_t size = source_bytes(format), pitch = num_groups / step * size;
    const uint8_t *from = job->blocks + strip * STRIP * pitch;
    for (int group = 0; group < num_groups; group += step, from += size) {
        const Block block = find_block(job->target, strip, group);
        for (int lane = 0; lane < MIN(STRIP, job->target->num_outputs - (int)strip * STRIP);
             lane++) {
            Unpacked unpacked;
            (t.is_nested ? unpack_nest : unpack_group)(format, from + lane * pitch, &unpacked);
            put(t, block, lane, &unpacked);
        }
    }
}

static void repack_strip(void *context, int strip, int thread) {
    const Job *job = context;
#define REPACK(name) \
    if (job->target->format == name) repack_as(name, job, strip);
    QUANTIZED_FORMATS(REPACK)
}

void repack(Pool *pool, const void *blocks, const Matrix *target) {
    pool_run(pool, repack_strip, &(Job){blocks, target}, CEIL_DIV(target->num_outputs, STRIP));
}

size_t packed_size(const Matrix *matrix) {
    if (is_float(matrix->format))
        return (size_t)matrix->num_outputs * matrix->num_inputs * item_bytes(matrix->format);
    const Traits t = traits_of(matrix->format);
    const size_t count = 2 * num_block_pairs(matrix);
    return 2 * NUM_PARTS * plane_bytes(matrix) + count * extras_bytes(t) +
           t.is_nested * count / NEST * NEST_BYTES;
}

size_t blocks_size(const Matrix *matrix) {
    const int length = GROUP_SIZE * (traits_of(matrix->format).is_nested ? NEST : 1);
    if (matrix->num_inputs % length) return 0;
    return (size_t)matrix->num_outputs * (matrix->num_inputs / length) *
           source_bytes(matrix->format);
}
