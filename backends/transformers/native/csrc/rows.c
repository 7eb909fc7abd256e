/* The arithmetic within one row. All but gather() may write over their first input. */
#include "step.h"

static void normalize_head(const Op *op, const float *x, const float *weight, const float *bias,
                           float *y) {
    const int size = op->head_size;
    Floats sum = splat(0), squares = splat(0);
    for (int i = 0; op->is_centered && i < size; i += LANES) sum += load_up_to(x + i, size - i);
    const float mean = sum_lanes(sum) / size;
    for (int i = 0; i < size; i += LANES) {
        store_up_to(y + i, load_up_to(x + i, size - i) - mean, size - i);
        Floats centered = load_up_to(y + i, size - i);
        squares = mul_add(centered, centered, squares);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares) / size + op->eps);
    for (int i = 0; i < size; i += LANES) {
        Floats normed = load_up_to(y + i, size - i) * scale;
        if (weight) normed *= load_up_to(weight + i, size - i);
        if (bias) normed += load_up_to(bias + i, size - i);
        store_up_to(y + i, normed, size - i);
    }
}

void normalize(const Step *step, const Op *op, int row) {
    for (int i = 0; i < op->output.width; i += op->head_size)
        normalize_head(op, row_of(step, op->inputs[0], row) + i, row_of(step, op->inputs[1], row),
                       row_of(step, op->inputs[2], row), row_of(step, op->output, row) + i);
}

INLINE void add_or_multiply(const Step *step, const Op *op, int row, bool is_sum) {
    const float *x = row_of(step, op->inputs[0], row), *y = row_of(step, op->inputs[1], row);
    float *output = row_of(step, op->output, row);
    const bool is_number = op->inputs[1].width == 1;
    for (int i = 0, size = op->output.width; i < size; i += LANES) {
        Floats a = load_up_to(x + i, size - i);
        Floats b = is_number ? splat(*y) : load_up_to(y + i, size - i);
        store_up_to(output + i, is_sum ? a + b : a * b, size - i);
    }
}

void add(const Step *step, const Op *op, int row) { add_or_multiply(step, op, row, true); }
void multiply(const Step *step, const Op *op, int row) { add_or_multiply(step, op, row, false); }

/* x times the normal distribution, by Abramowitz and Stegun's formula 7.1.26 for erf. */
INLINE Floats gelu(Floats x) {
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    Floats t = 1 / mul_add(absolute(x), splat(0.3275911f * (float)M_SQRT1_2), splat(1));
    Floats series = splat(1.061405429f);
    FOR_UNROLLED (i, 5) series = mul_add(series, t, splat(terms[i]));
    Floats tail = 0.5f * series * exponential(-0.5f * x * x);
    return x * choose(x < 0, tail, 1 - tail);
}

/* Only a head's worth of gates goes through this, so libm is quick enough. */
static Floats softplus(Floats x) {
    for (int i = 0; i < LANES; i++) x[i] = x[i] > 20 ? x[i] : log1pf(expf(x[i]));
    return x;
}

INLINE Floats apply(const Op *op, Function function, Floats x) {
    switch (function) {
        case SILU: return x * sigmoid(x);
        case GELU: return gelu(x);
        /* The tanh form is x * sigmoid(2u), where u is the argument of its tanh. */
        case GELU_TANH: return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
        case RELU2: return larger(splat(0), x) * larger(splat(0), x);
        case SIGMOID: return sigmoid(x);
        case SOFTPLUS: return softplus(x);
        case EXP: return exponential(x);
        case SOFTCAP: return softcap(x, op->high);
        default: return larger(splat(op->low), smaller(splat(op->high), x));
    }
}

void activate(const Step *step, const Op *op, int row) {
    const float *x = row_of(step, op->inputs[0], row);
    float *y = row_of(step, op->output, row);
    const Function function = op->function;
    for (int i = 0, size = op->output.width; i < size; i += LANES)
        store_up_to(y + i, apply(op, function, load_up_to(x + i, size - i)), size - i);
}

void rotate(const Step *step, const Op *op, int row) {
    const float *restrict rotation = row_of(step, op->inputs[1], row);
    const float *x = row_of(step, op->inputs[0], row);
    float *y = row_of(step, op->output, row);
    const int half = op->inputs[1].width / 2;
    if (y != x) memcpy(y, x, op->output.width * sizeof(float));
    for (float *head = y; head < y + op->output.width; head += op->head_size)
        for (int i = 0; i < half; i++) {
            float cosine = rotation[i], sine = rotation[half + i], a = head[i], b = head[half + i];
            head[i] = a * cosine - b * sine;
            head[half + i] = b * cosine + a * sine;
        }
}

void gather(const Step *step, const Op *op, int row) {
    const float *x = row_of(step, op->inputs[0], row);
    const int32_t *columns = (int32_t *)row_of(step, op->inputs[1], row);
    float *y = row_of(step, op->output, row);
    if (!columns) memcpy(y, x, op->output.width * sizeof(float));
    for (int i = 0; columns && i < op->output.width; i++) y[i] = x[columns[i]];
}

void softmax(const Step *step, const Op *op, int row) {
    const float *x = row_of(step, op->inputs[0], row);
    float *y = row_of(step, op->output, row), largest = -INFINITY;
    const int size = op->output.width;
    Floats total = splat(0);
    for (int i = 0; i < size; i++) largest = MAX(x[i], largest);
    for (int i = 0; i < size; i += LANES) {
        store_up_to(y + i, exponential(load_up_to(x + i, size - i) - largest), size - i);
        total += load_up_to(y + i, size - i);
    }
    const float scale = 1 / sum_lanes(total);
    for (int i = 0; i < size; i++) y[i] *= scale;
}
