/* Divides a matrix product among the threads. */
#include "matmul.h"

/* Panels are whole units of 2 strips. A wide one reuses the input more; narrow ones share out
 * evenly. */
enum { PANEL_UNIT = 2 * STRIP, PANELS_PER_THREAD = 8 };

typedef struct {
    const Matrix *matrices;
    Operand operand;
    float *output;
    size_t stride;
    int panel_width;
} Product;

size_t operand_size(int num_rows, int num_inputs) {
    return (size_t)num_rows * (ROUND_UP(num_inputs, GROUP) + GROUP) * sizeof(float);
}

/* Each row counts the same, or the huge activations of a sequence's first token would decide. */
static void record_energy(const Matrix *matrix, const float *input) {
    float total = 1e-30f;
    for (int i = 0; i < matrix->num_inputs; i++) total += input[i] * input[i];
    for (int i = 0; i < matrix->num_inputs; i++) matrix->energy[i] += input[i] * input[i] / total;
}

void arrange_row(const Matrix *matrix, Operand operand, int row, const float *input) {
    if (matrix->energy) record_energy(matrix, input);
    (matrix->format >= INT8 ? arrange_ints : arrange_floats)(matrix, operand, row, input);
}

static void multiply_panel(void *context, int index, int thread) {
    const Product *product = context;
    const Matrix *matrix = product->matrices;
    float *output = product->output;
    int width = product->panel_width;
    for (; index >= CEIL_DIV(matrix->num_outputs, width); matrix++) {
        index -= CEIL_DIV(matrix->num_outputs, width);
        output += matrix->num_outputs;
    }
    int begin = index * width, end = MIN(begin + width, matrix->num_outputs);
    Panel panel = {matrix, product->operand, begin, end, output, product->stride};
    (matrix->format >= INT8 ? multiply_ints : multiply_floats)(&panel);
}

void multiply(Pool *pool, const Matrix *matrices, int count, Operand operand, float *output) {
    Product product = {matrices, operand, output, 0, 0};
    for (int i = 0; i < count; i++) product.stride += matrices[i].num_outputs;
    int units = product.stride / PANEL_UNIT / (PANELS_PER_THREAD * pool_size(pool));
    product.panel_width = MAX(1, MIN(units, MAX_PANEL_WIDTH / PANEL_UNIT)) * PANEL_UNIT;
    int num_panels = 0;
    for (int i = 0; i < count; i++)
        num_panels += CEIL_DIV(matrices[i].num_outputs, product.panel_width);
    pool_run(pool, multiply_panel, &product, num_panels);
}

typedef struct {
    const Matrix *matrix;
    Operand operand;
    const float *input;
} Rows;

static void arrange_task(void *context, int row, int thread) {
    const Rows *rows = context;
    arrange_row(rows->matrix, rows->operand, row,
                rows->input + (size_t)row * rows->matrix->num_inputs);
}

bool linear(Pool *pool, const Matrix *matrix, const float *input, int num_rows, float *output) {
    void *data;
    size_t size = operand_size(num_rows, matrix->num_inputs);
    if (!pool_allocate(pool, 1, (void **[]){&data}, &size)) return false;
    Rows rows = {matrix, {data, num_rows}, input};
    pool_run(pool, arrange_task, &rows, num_rows);
    multiply(pool, matrix, 1, rows.operand, output);
    return true;
}
