/* A causal convolution of each channel. Its state is the rows before a span that it reaches. */
#include "step.h"

/* The input at a row of the span or, below 0, before it. Null stands for zeros. */
static const float *input_at(const Step *step, const Span *span, int index) {
    const View x = step->op->inputs[0];
    const State *state = step->op->state;
    if (index >= 0) return row_of(step, x, span->first_row + index);
    return span->state < 0 ? NULL
                           : state->slots + (span->state + 1) * state->size + index * x.width;
}

static void convolve_row(void *context, int row, int thread) {
    const Step *step = context;
    const Op *op = step->op;
    const Span *span = span_of(step->batch, row);
    const int size = op->output.width, reach = op->inputs[1].width / size - 1;
    const int index = row - span->first_row;
    const float *weights = row_of(step, op->inputs[1], 0), *bias = row_of(step, op->inputs[2], 0);
    float *y = row_of(step, op->output, row);
    if (bias) memcpy(y, bias, size * sizeof(float));
    else memset(y, 0, size * sizeof(float));
    for (int tap = 0; tap <= reach; tap++, weights += size) {
        const float *x = input_at(step, span, index - reach + tap);
        for (int i = 0; x && i < size; i++) y[i] += x[i] * weights[i];
    }
    if (index < span->num_rows - 1) return;
    float *kept = op->state->slots + span->next_state * op->state->size;
    for (int i = span->num_rows - reach; i < span->num_rows; i++, kept += size) {
        const float *x = input_at(step, span, i);
        if (x) memcpy(kept, x, size * sizeof(float));
        else memset(kept, 0, size * sizeof(float));
    }
}

bool convolve(Step *step) {
    pool_run(step->pool, convolve_row, step, step->num_rows);
    return true;
}
