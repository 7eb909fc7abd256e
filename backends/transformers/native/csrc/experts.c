/* Sends rows to experts, and brings their answers back. step.h explains slots and positions. */
#include "step.h"

/* Strikes out the largest that is left, and returns its index. NaNs get a valid index too. */
static int take_best(const float *values, bool *is_out, int count) {
    int best = -1;
    for (int i = 0; i < count; i++)
        if (!is_out[i] && (best < 0 || values[i] > values[best])) best = i;
    is_out[best] = true;
    return best;
}

/* Strikes out the experts of all but the best groups. A group counts by its two best experts. */
static void keep_top_groups(const Op *op, const float *preferences, bool *is_out) {
    const int size = op->inputs[0].width / op->num_groups;
    float totals[op->num_groups];
    bool is_top[op->num_groups];
    for (int i = 0; i < op->num_groups; i++) {
        const float *own = preferences + i * size;
        totals[i] = own[take_best(own, is_out + i * size, size)];
        totals[i] += own[take_best(own, is_out + i * size, size)];
        is_top[i] = false;
    }
    for (int i = 0; i < op->num_top_groups; i++) take_best(totals, is_top, op->num_groups);
    for (int i = 0; i < op->inputs[0].width; i++) is_out[i] = !is_top[i / size];
}

void route(const Step *step, const Op *op, int row) {
    const float *scores = row_of(step, op->inputs[0], row);
    const float *preferences = row_of(step, op->inputs[1], row);
    const float *gains = row_of(step, op->inputs[2], row);
    const int num_experts = op->inputs[0].width, count = op->output.width / 2;
    float *ids = row_of(step, op->output, row), *weights = ids + count, total = op->eps;
    bool is_out[num_experts];
    memset(is_out, false, sizeof is_out);
    if (op->num_top_groups < op->num_groups) keep_top_groups(op, preferences, is_out);
    for (int i = 0; i < count; i++) {
        ids[i] = take_best(preferences, is_out, num_experts);
        total += weights[i] = scores[(int)ids[i]];
    }
    for (int i = 0; i < count; i++)
        weights[i] *= (gains ? gains[(int)ids[i]] : 1) / (op->is_normalized ? total : 1);
}

/* A counting sort. */
bool group(Step *step) {
    const Op *op = step->op;
    const int width = op->inputs[0].width, total = step->num_rows * width;
    Place *places = (Place *)row_of(step, op->output, 0);
    int counts[op->num_ids], next[op->num_ids];
    memset(counts, 0, sizeof counts);
    memset(places, 0, total * sizeof(Place));
    for (int slot = 0; slot < total; slot++) {
        int id = row_of(step, op->inputs[0], slot / width)[slot % width];
        if (id >= 0) counts[id]++;
    }
    for (int id = 0, first = 0; id < op->num_ids; first += counts[id++]) {
        next[id] = first;
        for (int i = 0; i < counts[id]; i++) places[first + i] = (Place){0, id, first, counts[id]};
    }
    for (int slot = 0; slot < total; slot++) {
        int id = row_of(step, op->inputs[0], slot / width)[slot % width];
        places[slot].position = id < 0 ? -1 : next[id]++;
    }
    return true;
}

void combine(const Step *step, const Op *op, int row) {
    const Place *places = (Place *)row_of(step, op->inputs[1], row);
    const float *x = row_of(step, op->inputs[0], 0), *weights = row_of(step, op->inputs[2], row);
    float *y = row_of(step, op->output, row);
    const int size = op->output.width;
    memset(y, 0, size * sizeof(float));
    for (int slot = 0; slot < num_slots(op->inputs[1]); slot++) {
        if (places[slot].position < 0) continue;
        const float *answer = x + (size_t)places[slot].position * size;
        const float weight = weights ? weights[slot] : 1;
        for (int i = 0; i < size; i++) y[i] += answer[i] * weight;
    }
}
