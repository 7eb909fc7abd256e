/* One step of a dense decoder, from input embeddings to logits.
 *
 * Matrix products and attention are divided among the threads by output. The little work between
 * them is divided by row, and ends by arranging that row for the next product.
 */
#include "attention.h"
#include "matmul.h"

typedef struct {
    Pool *pool;
    const Model *model;
    const Batch *batch;
    const Layer *layer;
    Attention attention;
    Operand operand;
    int size;      /* The hidden size. */
    float *normed; /* [row][size] */
    float *update; /* [row][size]: what attention or the MLP adds to the hidden state. */
    float *wide;   /* The queries, keys and values, or the MLP's inner activations. */
} Step;

static void normalize(Norm norm, float eps, const float *input, float *output, int size) {
    Floats sum = splat(0), squares = splat(0);
    for (int i = 0; norm.bias && i < size; i += LANES) sum += load_up_to(input + i, size - i);
    const float mean = sum_lanes(sum) / size;
    for (int i = 0; i < size; i++) output[i] = input[i] - mean;
    for (int i = 0; i < size; i += LANES) {
        Floats x = load_up_to(output + i, size - i);
        squares = mul_add(x, x, squares);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares) / size + eps);
    for (int i = 0; i < size; i++) output[i] = output[i] * scale * norm.weight[i];
    for (int i = 0; norm.bias && i < size; i++) output[i] += norm.bias[i];
}

/* Adds a row's update to its hidden state, and returns that. */
static float *add_update(const Step *s, Norm norm, size_t row) {
    float *hidden = s->batch->hidden + row * s->size, *update = s->update + row * s->size;
    const float scale = s->model->residual_scale;
    if (norm.weight) normalize(norm, s->model->norm_eps, update, update, s->size);
    for (int i = 0; i < s->size; i++) hidden[i] += update[i] * scale;
    return hidden;
}

static void before_qkv(void *context, int row, int thread) {
    const Step *s = context;
    float *normed = s->normed + (size_t)row * s->size,
          *hidden = s->batch->hidden + (size_t)row * s->size;
    if (s->layer > s->model->layers) add_update(s, s->layer[-1].mlp_output_norm, row);
    normalize(s->layer->attention_norm, s->model->norm_eps, hidden, normed, s->size);
    arrange_row(s->layer->qkv, s->operand, row, normed);
}

static void rotate(float *restrict head, const float *restrict rotation, int half) {
    for (int i = 0; i < half; i++) {
        float cosine = rotation[i], sine = rotation[half + i], x = head[i], y = head[half + i];
        head[i] = x * cosine - y * sine;
        head[half + i] = y * cosine + x * sine;
    }
}

static void before_attention(void *context, int row, int thread) {
    const Step *s = context;
    const Model *model = s->model;
    const int dim = model->head_dim, rope = s->layer->rope;
    float *head = s->wide + (size_t)row * (model->num_heads + 2 * model->num_kv_heads) * dim;
    for (int i = 0; i < model->num_heads + model->num_kv_heads; i++, head += dim) {
        Norm norm = i < model->num_heads ? s->layer->q_norm : s->layer->k_norm;
        if (norm.weight) normalize(norm, model->norm_eps, head, head, dim);
        if (rope < 0) continue;
        rotate(head,
               s->batch->rotations + ((size_t)rope * s->batch->num_rows + row) * model->rotary_dim,
               model->rotary_dim / 2);
    }
    cache_row(&s->attention, row);
}

static void before_output(void *context, int row, int thread) {
    const Step *s = context;
    const Matrix *output = &s->layer->output;
    arrange_row(output, s->operand, row, s->attention.output + (size_t)row * output->num_inputs);
}

static void before_mlp(void *context, int row, int thread) {
    const Step *s = context;
    float *normed = s->normed + (size_t)row * s->size,
          *hidden = add_update(s, s->layer->attention_output_norm, row);
    if (s->layer->mlp_norm.weight)
        normalize(s->layer->mlp_norm, s->model->norm_eps, hidden, normed, s->size);
    arrange_row(s->layer->gate_up, s->operand, row, normed);
}

/* GELU's tanh form is x * sigmoid(2u), where u is the argument of its tanh. */
INLINE Floats activate(Activation activation, Floats x) {
    return x * sigmoid(activation == SILU ? x : 1.5957691216f * (x + 0.044715f * x * x * x));
}

static void before_down(void *context, int row, int thread) {
    const Step *s = context;
    const int size = s->layer->down.num_inputs;
    const bool is_gated = s->layer->gate_up[1].weights;
    float *inner = s->wide + (size_t)row * size * (1 + is_gated);
    for (int i = 0; i < size; i += LANES) {
        Floats x = activate(s->model->activation, load_up_to(inner + i, size - i));
        store_up_to(inner + i, is_gated ? x * load_up_to(inner + size + i, size - i) : x, size - i);
    }
    arrange_row(&s->layer->down, s->operand, row, inner);
}

static void before_head(void *context, int row, int thread) {
    const Step *s = context;
    float *state = s->batch->states + (size_t)row * s->size;
    normalize(s->model->final_norm, s->model->norm_eps,
              add_update(s, s->layer->mlp_output_norm, row), state, s->size);
    arrange_row(&s->model->head, s->operand, row, state);
}

static void after_head(void *context, int row, int thread) {
    const Step *s = context;
    const int size = s->model->head.num_outputs;
    float *logits = s->batch->logits + (size_t)row * size;
    for (int i = 0; i < size; i += LANES) {
        Floats x = load_up_to(logits + i, size - i) * s->model->logit_scale;
        store_up_to(logits + i, s->model->logit_softcap ? softcap(x, s->model->logit_softcap) : x,
                    size - i);
    }
}

/* When the matrices record their inputs' energy, all rows add to the same sums, so they take turns.
 */
static void for_each_row(Step *s, Task task) {
    if (!s->model->head.energy) pool_run(s->pool, task, s, s->operand.num_rows);
    else
        for (int row = 0; row < s->operand.num_rows; row++) task(s, row, 0);
}

/* After the last layer's attention, only the rows that give an output need any more work. */
static void keep_output_rows(Step *s) {
    float *buffers[] = {s->batch->hidden, s->normed, s->attention.output};
    const size_t sizes[] = {s->size, s->size, s->layer->output.num_inputs};
    for (int b = 0; b < 3; b++)
        for (int i = 0; i < s->batch->num_outputs; i++)
            memmove(buffers[b] + i * sizes[b], buffers[b] + s->batch->output_rows[i] * sizes[b],
                    sizes[b] * sizeof(float));
    s->operand.num_rows = s->batch->num_outputs;
}

static bool allocate(Step *s) {
    const Layer *layer = s->model->layers;
    const size_t row = s->batch->num_rows * sizeof(float), attended = layer->output.num_inputs,
                 inner = layer->down.num_inputs;
    void **const buffers[] = {
        (void **)&s->normed,           (void **)&s->update,           (void **)&s->wide,
        (void **)&s->attention.output, (void **)&s->attention.scores, (void **)&s->operand.data};
    const size_t sizes[] = {
        row * s->size,
        row * s->size,
        row * MAX(3 * attended, 2 * inner),
        row * attended,
        pool_size(s->pool) * scores_size(s->attention.max_length),
        operand_size(s->batch->num_rows, MAX(MAX(attended, inner), (size_t)s->size))};
    return pool_allocate(s->pool, 6, buffers, sizes);
}

bool step(Pool *pool, const Model *model, const Batch *batch) {
    Step s = {.pool = pool,
              .model = model,
              .batch = batch,
              .attention = {.model = model, .batch = batch},
              .operand.num_rows = batch->num_rows,
              .size = model->head.num_inputs};
    for (const Span *span = batch->spans; span < batch->spans + batch->num_spans; span++)
        s.attention.max_length = MAX(s.attention.max_length, span->position + span->num_rows);
    if (!allocate(&s)) return false;
    s.attention.qkv = s.wide;

    for (int index = 0; index < model->num_layers; index++) {
        const Layer *layer = s.attention.layer = s.layer = &model->layers[index];
        for_each_row(&s, before_qkv);
        multiply(pool, layer->qkv, 3, s.operand, s.wide);
        for_each_row(&s, before_attention);
        attend(pool, &s.attention);
        if (index == model->num_layers - 1) keep_output_rows(&s);
        if (!s.operand.num_rows) return true;
        for_each_row(&s, before_output);
        multiply(pool, &layer->output, 1, s.operand, s.update);
        for_each_row(&s, before_mlp);
        multiply(pool, layer->gate_up, layer->gate_up[1].weights ? 2 : 1, s.operand, s.wide);
        for_each_row(&s, before_down);
        multiply(pool, &layer->down, 1, s.operand, s.update);
    }
    for_each_row(&s, before_head);
    if (!batch->logits) return true;
    multiply(pool, &model->head, 1, s.operand, batch->logits);
    if (model->logit_scale != 1 || model->logit_softcap) for_each_row(&s, after_head);
    return true;
}
