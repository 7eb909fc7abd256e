/* Linear attention, token by token. Each head has a matrix S, of keys by values:
 *
 *   S = decay * S + outer(key, rate * value)      output = query @ S
 *
 * That is Mamba-2's scan. The delta rule first takes from the value what the decayed S recalls for
 * the key. S's columns never mix, so a task takes a strip of them, which stays in the L1 cache.
 */
#include "step.h"

enum { VECTORS = 4, COLUMNS = VECTORS * LANES };
enum { QUERIES, KEYS, VALUES, DECAYS, RATES };

size_t scan_size(int num_heads, int key_size, int value_size) {
    return (size_t)num_heads * key_size * ROUND_UP(value_size, COLUMNS);
}

/* Turns the token's values into its outputs. `to` may be `from`. */
static inline void advance(const Op *op, const float *from, float *to, const float *query,
                           const float *key, float decay, float rate, Floats values[VECTORS]) {
    Floats update[VECTORS], sums[VECTORS] = {0};
    for (int i = 0; op->is_delta && i < op->head_size; i++)
        FOR_UNROLLED (v, VECTORS)
            sums[v] = mul_add(load(from + i * COLUMNS + v * LANES), splat(key[i]), sums[v]);
    FOR_UNROLLED (v, VECTORS) update[v] = (values[v] - sums[v] * decay) * rate, sums[v] = splat(0);
    for (int i = 0, size = op->head_size; i < size; i++) {
        const Floats k = splat(key[i]), q = splat(query[i]);
        FOR_UNROLLED (v, VECTORS) {
            Floats s = mul_add(update[v], k, load(from + i * COLUMNS + v * LANES) * decay);
            store(to + i * COLUMNS + v * LANES, s);
            sums[v] = mul_add(s, q, sums[v]);
        }
    }
    FOR_UNROLLED (v, VECTORS) values[v] = sums[v];
}

static int strips_per_slot(const Op *op) { return op->state->size / op->head_size / COLUMNS; }

static void scan_strip(void *context, int index, int thread) {
    const Step *step = context;
    const Op *op = step->op;
    const View *inputs = op->inputs;
    const Span *span = step->batch->spans + index / strips_per_slot(op);
    const int num_heads = inputs[DECAYS].width, value_size = inputs[VALUES].width / num_heads;
    const int strip = index % strips_per_slot(op), strips_per_head = CEIL_DIV(value_size, COLUMNS);
    const int head = strip / strips_per_head, first = strip % strips_per_head * COLUMNS;
    /* Neighbouring heads share their queries and keys. */
    const int key = head / (num_heads / (inputs[KEYS].width / op->head_size)) * op->head_size;
    const size_t size = op->head_size * COLUMNS, column = head * value_size + first;
    float *const strips = op->state->slots + strip * size;
    float *to = strips + span->next_state * op->state->size;
    const float *from = span->state < 0 ? memset(to, 0, size * sizeof(float))
                                        : strips + span->state * op->state->size;
    for (int row = span->first_row; row < span->first_row + span->num_rows; row++, from = to) {
        const float *x = row_of(step, inputs[VALUES], row) + column;
        float *y = row_of(step, op->output, row) + column;
        Floats values[VECTORS];
        FOR_UNROLLED (v, VECTORS)
            values[v] = load_up_to(x + v * LANES, value_size - first - v * LANES);
        advance(op, from, to, row_of(step, inputs[QUERIES], row) + key,
                row_of(step, inputs[KEYS], row) + key, row_of(step, inputs[DECAYS], row)[head],
                row_of(step, inputs[RATES], row)[head], values);
        FOR_UNROLLED (v, VECTORS)
            store_up_to(y + v * LANES, values[v], value_size - first - v * LANES);
    }
}

bool scan(Step *step) {
    pool_run(step->pool, scan_strip, step, step->batch->num_spans * strips_per_slot(step->op));
    return true;
}
