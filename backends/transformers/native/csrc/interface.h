/* The library's interface. cffi reads this file too, so it has no preprocessor lines.
 *
 * A model is a list of ops over buffers of float32 rows, with one row for each token of a step.
 * Every result is batch-invariant: the order in which a row's sums are taken depends only on the
 * model's shapes, never on the other rows, the tiling or the number of threads.
 */

/* ggml's types, by its numbers. The quantized ones are laid out as blocks.h says.
 * BF16_DOT is stored as BF16. It also rounds the input to bfloat16, for AVX-512's dot product. */
typedef enum {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    BF16 = 30,
    MXFP4 = 39,
    BF16_DOT = 100
} Format;

/* Computes `input @ weights.T + bias`. Float weights are row-major, as a checkpoint stores them. */
typedef struct {
    const void *weights;
    const float *bias;        /* Optional. */
    const float *input_scale; /* Optional: multiplies the input, to undo quantize()'s scaling. */
    int32_t num_outputs, num_inputs;
    Format format;
    bool is_interleaved; /* F32 weights may instead be laid out as matmul_interleaved.c says. */
} Matrix;

/* The KV cache is divided into pages of this many tokens. A block is a whole number of pages. */
enum { PAGE = 16 };

/* One layer's keys and values. cache.h has their layout. */
typedef struct {
    char *pages;
    Format format; /* F32 or F16. */
    int32_t num_heads, key_size, value_size, num_pages, block_size;
    bool is_sliding; /* Whether its blocks are those of Batch.window_blocks. */
} Cache;

/* One layer's recurrent state: a slot of `size` floats for each sequence or snapshot. */
typedef struct {
    float *slots;
    size_t size;
} State;

/* Some columns of a buffer. A constant has a pitch of 0, and a view that is left out no width. */
typedef struct {
    int32_t buffer, column, width, pitch;
} View;

/* Each kind's inputs, in order, and what it writes. Those in brackets are optional. */
typedef enum {
    /* Row ops read and write one row, so neighbouring ones run as one task for each row. */
    NORM,     /* x [weight] [bias]: RMSNorm or LayerNorm of each head. */
    ADD,      /* x y: y is as wide as x, or one number. */
    MULTIPLY, /* x y: the same. */
    ACTIVATE, /* x */
    ROTATE,   /* x rotation: RoPE on the start of each head. The cosines come before the sines. */
    GATHER,   /* x [columns]: those columns of x, which are int32s, or else all. */
    SOFTMAX,  /* x */
    ROUTE,    /* scores preferences [gains]: the most preferred experts, and then their weights. */
    COMBINE,  /* x places [weights]: adds up each row's slots of x, which is in GROUP's order. */
    CACHE,    /* keys values: writes the row's to the cache. */
    ARRANGE,  /* x [places]: the operand for MATMUL. With places, a row goes to all of its slots. */
    /* The other ops see all rows, and divide their work among the threads in their own way. */
    MATMUL, /* operand [places]: with places, by each slot's own matrix. Neighbours are one job. */
    GROUP,  /* ids: the places of the rows' slots, when those are sorted by id. -1 has none. */
    ATTEND, /* queries reach [sinks]: a row sees the positions from reach[0] up to reach[1]. */
    CONVOLVE, /* x weights [bias]: causal, by channel. The weights are [tap][channel]. */
    SCAN,     /* queries keys values decays rates: linear attention, as scan.c explains. */
    KEEP,     /* x: moves the output rows to the front. Later ops see only those. */
    MEASURE   /* x: adds each column's share of a row's energy to the output, which is one row. */
} Kind;

typedef enum { SILU, GELU, GELU_TANH, RELU2, SIGMOID, SOFTPLUS, EXP, SOFTCAP, CLAMP } Function;

typedef struct {
    Kind kind;
    View output, inputs[5];
    /* Each kind reads a few of the rest. */
    const Matrix *matrices; /* ARRANGE, MATMUL: one, or one for each id. */
    const Cache *cache;     /* CACHE, ATTEND */
    const State *state;     /* CONVOLVE, SCAN */
    Function function;      /* ACTIVATE */
    int32_t head_size;      /* NORM, ROTATE; SCAN, of its queries and keys. */
    int32_t num_ids;        /* GROUP, MATMUL */
    int32_t num_groups;     /* ROUTE: the experts fall into this many groups, */
    int32_t num_top_groups; /* and are chosen from the best few. */
    bool is_centered;       /* NORM: LayerNorm. */
    bool is_normalized;     /* ROUTE: the weights are divided by their sum plus `eps`. */
    bool is_sorted;         /* ARRANGE: x has been to its slots already, and is in GROUP's order. */
    bool is_delta;          /* SCAN: the delta rule. */
    float eps;              /* NORM, ROUTE */
    float scale;            /* ATTEND */
    float low, high; /* CLAMP's bounds. `high` is the cap of SOFTCAP, and ATTEND's if not 0. */
} Op;

/* Adjacent tokens of one sequence. */
typedef struct {
    int32_t first_row, num_rows, position;
    int32_t first_block;       /* Where its tables begin in the batch's. */
    int32_t state, next_state; /* The slot that it reads, or -1 for zeros, and the one it writes. */
} Span;

typedef struct {
    int64_t nanoseconds, num_tasks, num_barriers;
} Cost;

typedef struct {
    float *const *buffers;
    const Span *spans;
    const int32_t *blocks, *window_blocks;
    const int32_t *output_rows; /* Ascending. */
    int32_t num_rows, num_spans, num_outputs;
    Cost *costs; /* Optional, for each op. Ops that run together are charged to the first. */
} Batch;

/* Threads and scratch memory. One caller at a time may use it. */
typedef struct Pool Pool;

/* The signature of OpenMP's GOMP_parallel. */
typedef void (*Fork)(void (*function)(void *), void *data, unsigned num_threads, unsigned flags);

/* Whether this CPU has the instructions that this copy of the library was compiled for. */
bool is_supported(void);

/* Whether BF16_DOT multiplies faster than BF16 on this CPU. */
bool has_fast_bf16(void);

/* With `fork`, the pool borrows its threads from OpenMP instead of starting its own. */
Pool *pool_create(int num_threads, Fork fork);
void pool_destroy(Pool *pool);

/* These two return false if they cannot allocate their scratch memory. */
bool step(Pool *pool, const Op *ops, int num_ops, const Batch *batch);
bool linear(Pool *pool, const Matrix *matrix, const float *input, int num_rows, float *output);

/* These two fill `target.weights`, which is packed_size() zeros. quantize() rounds a matrix of
 * floats, sparing the inputs that have more `energy`, if that is given. repack() keeps the numbers
 * of ggml's blocks exactly. */
void quantize(Pool *pool, const Matrix *source, const float *energy, const Matrix *target);
void repack(Pool *pool, const void *blocks, const Matrix *target);
size_t packed_size(const Matrix *matrix);

/* What repack() reads, or 0 if the matrix's rows are not whole blocks. */
size_t blocks_size(const Matrix *matrix);

/* In floats: a row of ARRANGE's output, and a slot of SCAN's state. In bytes: one head's page. */
int operand_width(int num_inputs, Format format);
size_t scan_size(int num_heads, int key_size, int value_size);
size_t page_size(Format format, int key_size, int value_size);
