/* What an op is given, and the function for each kind. */
#pragma once

#include "pool.h"
#include "simd.h"

typedef struct {
    Pool *pool;
    const Batch *batch;
    const Op *op;
    int num_ops;  /* That run together, from `op` on. */
    int num_rows; /* The batch's, until KEEP leaves only its outputs. */
} Step;

typedef void RowOp(const Step *step, const Op *op, int row);
RowOp normalize, add, multiply, activate, rotate, gather, softmax, route, combine, cache, arrange;

/* These return false if they cannot allocate their scratch memory. */
typedef bool BatchOp(Step *step);
BatchOp matmul, group, attend, convolve, scan, keep, measure;

/* A row of a view, or null if the view is left out. */
INLINE float *row_of(const Step *step, View view, size_t row) {
    return view.width ? step->batch->buffers[view.buffer] + row * view.pitch + view.column : NULL;
}

INLINE const Span *span_of(const Batch *batch, int row) {
    const Span *span = batch->spans;
    while (row >= span->first_row + span->num_rows) span++;
    return span;
}

/* A row has a slot for each expert that it goes through. Sorting all slots by expert gives each a
 * position, and a buffer in that order has as many positions in a row as there are slots. GROUP
 * writes one of these for each slot, and so one for each position too. */
typedef struct {
    int32_t position;         /* Of this slot, or -1. */
    int32_t id, first, count; /* Of the group that has this position. Past the last, count is 0. */
} Place;

INLINE int num_slots(View places) { return places.width * sizeof(float) / sizeof(Place); }
