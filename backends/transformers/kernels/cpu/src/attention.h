/* Attention over the paged KV cache. */
#pragma once

#include "pool.h"

typedef struct {
    const Model *model;
    const Layer *layer;
    const Batch *batch;
    const float *qkv; /* [row][q, k and v heads][head_dim] */
    float *output;    /* [row][head][head_dim] */
    float *scores;    /* scores_size() bytes for each thread. */
    int max_length;   /* Of the batch's sequences. */
} Attention;

size_t scores_size(int max_length);

/* Writes a row's keys and values to the cache. */
void cache_row(const Attention *attention, int row);

/* Every row must be cached first. */
void attend(Pool *pool, const Attention *attention);
