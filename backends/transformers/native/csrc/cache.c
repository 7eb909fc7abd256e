/* Writes a row's keys and values to the cache. */
#include "cache.h"

size_t page_size(Format format, int key_size, int value_size) {
    return PAGE * ((key_size + value_pitch(value_size)) * item_bytes(format) + 2 * sizeof(float));
}

/* 1 if the largest is a normal float16, and otherwise a power of two that makes it one. */
static float scale_for(const float *x, int count) {
    Floats sizes = splat(0);
    for (int i = 0; i < count; i += LANES)
        sizes = larger(sizes, absolute(load_up_to(x + i, count - i)));
    const float largest = max_lane(sizes);
    const bool fits = 0x1p-14f <= largest && largest <= 65504;
    return fits || !isfinite(largest) || largest < 0x1p-100f ? 1 : ldexpf(1, ilogbf(largest) - 14);
}

/* Stores `count` floats, `pitch` items apart, and returns their scale. */
static float store_items(Format format, char *to, int pitch, const float *x, int count) {
    if (format == F32) {
        for (int i = 0; i < count; i++) ((float *)to)[i * pitch] = x[i];
        return 1;
    }
    const float scale = scale_for(x, count);
    for (int i = 0; i < count; i += LANES) {
        uint16_t halves[LANES];
        store_f16(halves, load_up_to(x + i, count - i) * (1 / scale));
        for (int j = 0; j < MIN(LANES, count - i); j++)
            ((uint16_t *)to)[(i + j) * pitch] = halves[j];
    }
    return scale;
}

void cache(const Step *step, const Op *op, int row) {
    const Cache *c = op->cache;
    const Span *span = span_of(step->batch, row);
    const int position = span->position + row - span->first_row;
    const size_t offset = position % PAGE * item_bytes(c->format);
    const float *key = row_of(step, op->inputs[0], row), *value = row_of(step, op->inputs[1], row);
    for (int head = 0; head < c->num_heads; head++, key += c->key_size, value += c->value_size) {
        const Pages pages = pages_of(step->batch, c, span, head);
        char *page = page_at(&pages, position);
        char *values = page + pages.values + offset * value_pitch(c->value_size);
        float *scales = (float *)(page + pages.scales) + position % PAGE;
        scales[0] = store_items(c->format, page + offset, PAGE, key, c->key_size);
        scales[PAGE] = store_items(c->format, values, 1, value, c->value_size);
    }
}
