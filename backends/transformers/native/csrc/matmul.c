/* Arranges the operands of matrix products, and divides the products among the threads. */
#include "matmul.h"

/* Panels are whole units of outputs. A wide one reuses the input more; narrow ones share out
 * evenly. If even those are too few, the rows are cut into slices of whole bands. */
enum { PANEL_UNIT = 32, PANELS_PER_THREAD = 8, SLICE_UNIT = 24 };

static Layout layout_of(const Matrix *matrix) {
    return is_float(matrix->format) ? float_layout(matrix) : int_layout(matrix);
}

int operand_width(int num_inputs, Format format) {
    return row_bytes(layout_of(&(Matrix){.num_inputs = num_inputs, .format = format})) /
           sizeof(float);
}

typedef struct {
    char *first;
    size_t pitch;
} Units;

static Units units_of(Layout layout, char *operand, int num_rows, int row) {
    const int first = row - row % layout.band_rows;
    return (Units){operand + first * row_bytes(layout) + (row - first) * layout.unit_bytes,
                   MIN(layout.band_rows, num_rows - first) * layout.unit_bytes};
}

static void arrange_row(const Matrix *matrix, const float *input, Units to) {
    (is_float(matrix->format) ? arrange_floats : arrange_ints)(matrix, input, to.first, to.pitch);
}

/* Each group of positions is an operand of its own. */
void arrange(const Step *step, const Op *op, int row) {
    const Matrix *matrix = op->matrices;
    const Layout layout = layout_of(matrix);
    const float *x = row_of(step, op->inputs[0], row);
    const Place *places = (Place *)row_of(step, op->inputs[1], 0);
    char *operand = (char *)row_of(step, op->output, 0);
    if (!places) return arrange_row(matrix, x, units_of(layout, operand, step->num_rows, row));

    const int count = num_slots(op->inputs[1]);
    Units done = {0};
    for (int slot = 0; slot < count; slot++) {
        const int position =
            op->is_sorted ? row * count + slot : places[row * count + slot].position;
        if (position < 0 || !places[position].count) continue;
        const Place group = places[position];
        const Units to = units_of(layout, operand + group.first * row_bytes(layout), group.count,
                                  position - group.first);
        if (op->is_sorted) arrange_row(matrix, x + slot * matrix->num_inputs, to);
        else if (!done.first) arrange_row(matrix, x, done = to);
        else
            for (int i = 0; i < layout.num_units; i++)
                memcpy(to.first + i * to.pitch, done.first + i * done.pitch, layout.unit_bytes);
    }
}

/* Whole products. The `begin` of each is the number of its first panel, among them all. */
typedef struct {
    Panel *products;
    int count, panel_width, num_slices;
} Job;

static void multiply_panel(void *context, int index, int thread) {
    const Job *job = context;
    const int number = index / job->num_slices;
    int low = 0;
    for (int high = job->count, middle; middle = (low + high) / 2, low < middle;)
        if (job->products[middle].begin <= number) low = middle;
        else high = middle;
    Panel panel = job->products[low];
    panel.begin = (number - panel.begin) * job->panel_width;
    panel.end = MIN(panel.begin + job->panel_width, panel.matrix->num_outputs);
    if (job->num_slices > 1) {
        const int height = ROUND_UP(CEIL_DIV(panel.num_rows, job->num_slices), SLICE_UNIT);
        const int first = index % job->num_slices * height;
        if (first >= panel.num_rows) return;
        panel.operand += first * row_bytes(layout_of(panel.matrix));
        panel.output += first * panel.stride;
        panel.num_rows = MIN(height, panel.num_rows - first);
    }
    if (panel.matrix->is_interleaved) multiply_interleaved(&panel);
    else (is_float(panel.matrix->format) ? multiply_floats : multiply_ints)(&panel);
}

static void run_products(Pool *pool, Panel *products, int count) {
    int num_outputs = 0, num_rows = 0, num_panels = 0, num_threads = pool_size(pool);
    for (Panel *each = products; each < products + count; each++)
        num_outputs += each->matrix->num_outputs, num_rows = MAX(num_rows, each->num_rows);
    const int num_units = num_outputs / PANEL_UNIT / (PANELS_PER_THREAD * num_threads);
    const int width = MAX(1, MIN(num_units, MAX_PANEL_WIDTH / PANEL_UNIT)) * PANEL_UNIT;
    for (Panel *each = products; each < products + count; each++)
        each->begin = num_panels, num_panels += CEIL_DIV(each->matrix->num_outputs, width);
    if (!num_panels) return;
    const int num_slices =
        MIN(CEIL_DIV(4 * num_threads, num_panels), CEIL_DIV(num_rows, SLICE_UNIT));
    pool_run(pool, multiply_panel, &(Job){products, count, width, num_slices},
             num_panels * num_slices);
}

bool matmul(Step *step) {
    const Op *end = step->op + step->num_ops;
    size_t most = 0;
    for (const Op *op = step->op; op < end; op++) most += MAX(op->num_ids, 1);
    Panel *products = pool_scratch(step->pool, most * sizeof(Panel)), *next = products;
    if (!products) return false;
    for (const Op *op = step->op; op < end; op++) {
        const char *operand = (char *)row_of(step, op->inputs[0], 0);
        const Place *places = (Place *)row_of(step, op->inputs[1], 0);
        float *output = row_of(step, op->output, 0);
        if (!places)
            *next++ = (Panel){op->matrices, operand, step->num_rows, .output = output,
                              .stride = op->output.pitch};
        const size_t size = row_bytes(layout_of(op->matrices)), width = op->matrices->num_outputs;
        const int total = step->num_rows * num_slots(op->inputs[1]);
        for (int i = 0; i < total && places[i].count; i += places[i].count)
            *next++ = (Panel){op->matrices + places[i].id, operand + i * size, places[i].count,
                              .output = output + i * width, .stride = width};
    }
    run_products(step->pool, products, next - products);
    return true;
}

typedef struct {
    Panel product;
    const float *input;
} Linear;

static void arrange_task(void *context, int row, int thread) {
    const Linear *job = context;
    const Panel *product = &job->product;
    arrange_row(
        product->matrix, job->input + (size_t)row * product->matrix->num_inputs,
        units_of(layout_of(product->matrix), (char *)product->operand, product->num_rows, row));
}

bool linear(Pool *pool, const Matrix *matrix, const float *input, int num_rows, float *output) {
    const char *operand = pool_scratch(pool, num_rows * row_bytes(layout_of(matrix)));
    if (!operand) return false;
    Linear job = {{matrix, operand, num_rows, .output = output, .stride = matrix->num_outputs},
                  input};
    pool_run(pool, arrange_task, &job, num_rows);
    run_products(pool, &job.product, 1);
    return true;
}
