/* Runs a list of ops on a batch. Between two stages, all threads meet. */
#include "step.h"

static RowOp *const ROW_OPS[] = {
    [NORM] = normalize,  [ADD] = add,       [MULTIPLY] = multiply, [ACTIVATE] = activate,
    [ROTATE] = rotate,   [GATHER] = gather, [SOFTMAX] = softmax,   [ROUTE] = route,
    [COMBINE] = combine, [CACHE] = cache,   [ARRANGE] = arrange,
};

static BatchOp *const BATCH_OPS[] = {
    [MATMUL] = matmul, [GROUP] = group, [ATTEND] = attend,   [CONVOLVE] = convolve,
    [SCAN] = scan,     [KEEP] = keep,   [MEASURE] = measure,
};

static bool is_row_op(const Op *op) { return op->kind < MATMUL; }

/* COMBINE reads its input in any row, so all of that must be written first. */
static bool run_together(const Op *first, const Op *op) {
    if (first->kind == MATMUL) return op->kind == MATMUL;
    return is_row_op(first) && is_row_op(op) && op->kind != COMBINE;
}

static void run_row(void *context, int row, int thread) {
    const Step *step = context;
    for (const Op *op = step->op; op < step->op + step->num_ops; op++)
        ROW_OPS[op->kind](step, op, row);
}

bool keep(Step *step) {
    const View x = step->op->inputs[0];
    step->num_rows = step->batch->num_outputs;
    for (int row = 0; row < step->num_rows; row++)
        memmove(row_of(step, x, row), row_of(step, x, step->batch->output_rows[row]),
                x.width * sizeof(float));
    return true;
}

bool step(Pool *pool, const Op *ops, int num_ops, const Batch *batch) {
    Step s = {.pool = pool, .batch = batch, .op = ops, .num_rows = batch->num_rows};
    for (const Op *end = ops + num_ops; s.op < end && s.num_rows; s.op += s.num_ops) {
        for (s.num_ops = 1; s.op + s.num_ops < end && run_together(s.op, s.op + s.num_ops);)
            s.num_ops++;
        if (batch->costs) pool_charge(pool, batch->costs + (s.op - ops));
        if (is_row_op(s.op)) pool_run(pool, run_row, &s, s.num_rows);
        else if (!BATCH_OPS[s.op->kind](&s)) return pool_charge(pool, NULL), false;
    }
    pool_charge(pool, NULL);
    return true;
}
