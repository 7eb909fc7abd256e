/* The library's interface. ../abi.py declares the same structs for ctypes.
 *
 * Every result is batch-invariant: the order in which a row's sums are taken depends only on the
 * model's shapes, never on the other rows, the tiling or the number of threads.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* BF16_DOT is stored as BF16. It also rounds the input to bfloat16, for AVX-512's dot product. */
typedef enum { F32, F16, BF16, BF16_DOT, INT8, INT4 } Format;
typedef enum { SILU, GELU_TANH } Activation;

/* The KV cache is divided into pages of this many tokens. A block is a whole number of pages. */
enum { PAGE = 16 };

/* Computes `input @ weights.T + bias`. Float weights are row-major, as a checkpoint stores them. */
typedef struct {
    const void *weights;
    const float *bias;        /* Optional. */
    const float *input_scale; /* Optional: multiplies the input, to undo quantize()'s scaling. */
    float *energy;            /* Optional: accumulates each input channel's share of the power. */
    int32_t num_outputs, num_inputs, format;
} Matrix;

/* A null weight means no norm. A bias makes it a LayerNorm; without one it is an RMSNorm. */
typedef struct {
    const float *weight, *bias;
} Norm;

typedef struct {
    Norm attention_norm, q_norm, k_norm, attention_output_norm;
    Norm mlp_norm, mlp_output_norm; /* Without mlp_norm, the MLP reads the attention's input. */
    Matrix qkv[3], output;
    Matrix gate_up[2], down; /* An MLP without a gate has its one matrix first, and none second. */
    void *keys;              /* [kv head][page][head_dim][PAGE] */
    void *values;            /* [kv head][page][PAGE][head_dim, rounded up to 16] */
    int32_t window;          /* How many positions a token sees, itself included; 0 is all. */
    int32_t rope;            /* An index into Batch.rotations, or -1 for no RoPE. */
} Layer;

typedef struct {
    const Layer *layers;
    Norm final_norm;
    Matrix head;
    int32_t num_layers, num_heads, num_kv_heads, head_dim, rotary_dim, activation;
    int32_t kv_format, num_pages, block_size;
    float norm_eps, attention_scale, attention_softcap, residual_scale, logit_scale, logit_softcap;
    int32_t num_window_pages; /* Takes the place of num_pages in the layers that have a window. */
} Model;

/* Adjacent tokens of one sequence. `first_block` is where its table begins in Batch.blocks. */
typedef struct {
    int32_t first_row, num_rows, position, first_block;
} Span;

typedef struct {
    float *hidden; /* [row][hidden size]: the input embeddings. The step overwrites them. */
    const float *rotations; /* [rope][row][rotary_dim]: the cosines, then the sines. */
    const Span *spans;
    const int32_t *blocks;
    const int32_t *output_rows; /* Ascending. */
    float *states;              /* [output][hidden size]: receives the final hidden states. */
    float *logits;              /* [output][vocabulary], or null if only the states are wanted. */
    int32_t num_rows, num_spans, num_outputs;
    const int32_t
        *window_blocks; /* As `blocks`, for layers with a window. They read none before it. */
} Batch;

/* Threads and scratch memory. One caller at a time may use it. */
typedef struct Pool Pool;

/* The signature of OpenMP's GOMP_parallel. */
typedef void (*Fork)(void (*function)(void *), void *data, unsigned num_threads, unsigned flags);

/* Whether this CPU has the instructions that this copy of the library was compiled for. */
EXPORT bool is_supported(void);

/* With `fork`, the pool borrows its threads from OpenMP instead of starting its own. */
EXPORT Pool *pool_create(int num_threads, Fork fork);
EXPORT void pool_destroy(Pool *pool);

/* These two return false if they cannot allocate their scratch memory. */
EXPORT bool step(Pool *pool, const Model *model, const Batch *batch);
EXPORT bool linear(Pool *pool, const Matrix *matrix, const float *input, int num_rows,
                   float *output);

/* Fills `target.weights`, which holds quantized_size() bytes, from a matrix of floats. */
EXPORT void quantize(Pool *pool, const Matrix *source, const Matrix *target);
EXPORT size_t quantized_size(const Matrix *matrix);
