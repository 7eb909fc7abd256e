/* The layout of the KV cache: [head][page], and in each page
 *
 *   keys    [key size][PAGE]
 *   values  [PAGE][value size, rounded up to 16]
 *   scales  [key or value][PAGE] floats, which multiply a token's key and its value
 *
 * A scale is 1, unless a float16 could not hold the token's numbers.
 */
#pragma once

#include "step.h"

INLINE int value_pitch(int value_size) { return ROUND_UP(value_size, 16); }

/* One head of one sequence. */
typedef struct {
    char *first;
    const int32_t *blocks;
    unsigned per_block;
    size_t size, values, scales; /* Of a page, and its parts' offsets, in bytes. */
} Pages;

INLINE Pages pages_of(const Batch *batch, const Cache *cache, const Span *span, size_t head) {
    const size_t size = page_size(cache->format, cache->key_size, cache->value_size);
    return (Pages){
        .first = cache->pages + head * cache->num_pages * size,
        .blocks = (cache->is_sliding ? batch->window_blocks : batch->blocks) + span->first_block,
        .per_block = cache->block_size / PAGE,
        .size = size,
        .values = cache->key_size * PAGE * item_bytes(cache->format),
        .scales = size - 2 * PAGE * sizeof(float),
    };
}

INLINE char *page_at(const Pages *pages, unsigned position) {
    const unsigned page = position / PAGE, count = pages->per_block;
    if (count == 1) return pages->first + pages->blocks[page] * pages->size;
    return pages->first +
           ((size_t)pages->blocks[page / count] * count + page % count) * pages->size;
}
