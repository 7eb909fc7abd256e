/* A task takes a tile of queries that share a KV head, and reads their keys and values once.
 *
 * Keys are stored with a page's tokens adjacent, so scores are computed a vector of positions at a
 * time, and values a vector of dimensions at a time. Each sum runs in the order of dimensions or of
 * positions, and a position that a query may not see adds an exact zero.
 */
#include "attention.h"

#include "matmul.h"

enum { TILE_QUERIES = FLOAT_TILE_ROWS, TILE_VECTORS = 4, TILE_WIDTH = TILE_VECTORS * LANES };
enum { PAGES_AHEAD = 4 };

typedef struct {
    const Model *model;
    const int32_t *blocks;
    const char *keys, *values; /* Of one KV head. */
    const float *queries[TILE_QUERIES];
    float *outputs[TILE_QUERIES], *scores[TILE_QUERIES]; /* Scores are indexed by position. */
    float normalizers[TILE_QUERIES];
    int begin, end; /* The positions that any of the queries sees. */
} Tile;

static int scores_pitch(int max_length) { return ROUND_UP(max_length, 64) + TILE_WIDTH + PAGE; }
static int value_dim(const Model *model) { return ROUND_UP(model->head_dim, 16); }
size_t scores_size(int max_length) {
    return sizeof(float) * TILE_QUERIES * scores_pitch(max_length);
}

INLINE size_t page_of(const Model *model, const int32_t *blocks, unsigned position) {
    unsigned size = model->block_size;
    return (size_t)blocks[position / size] * (size / PAGE) + position % size / PAGE;
}

INLINE Floats load_item(Format format, const char *from) {
    return format == F32 ? load(from) : load_f16(from);
}

static const Span *span_of(const Batch *batch, int row) {
    const Span *span = batch->spans;
    while (row >= span->first_row + span->num_rows) span++;
    return span;
}

/* Layers with a window have pages and block tables of their own. */
static int num_pages(const Attention *attention) {
    return attention->layer->window ? attention->model->num_window_pages
                                    : attention->model->num_pages;
}

static const int32_t *table_of(const Attention *attention, const Span *span) {
    return (attention->layer->window ? attention->batch->window_blocks : attention->batch->blocks) +
           span->first_block;
}

/* Stores `count` floats, `pitch` items apart. Those too large for float16 saturate. */
static void store_items(Format format, void *cache, size_t index, int pitch, const float *from,
                        int count) {
    for (int i = 0; i < count; i += LANES) {
        Floats x = load_up_to(from + i, count - i);
        uint16_t halves[LANES];
        store_f16(halves, larger(splat(-65504), smaller(splat(65504), x)));
        for (int j = 0; j < MIN(LANES, count - i); j++)
            if (format == F32) ((float *)cache)[index + (i + j) * pitch] = from[i + j];
            else ((uint16_t *)cache)[index + (i + j) * pitch] = halves[j];
    }
}

void cache_row(const Attention *attention, int row) {
    const Model *model = attention->model;
    const Span *span = span_of(attention->batch, row);
    const int dim = model->head_dim, position = span->position + row - span->first_row;
    const float *key =
        attention->qkv +
        ((size_t)row * (model->num_heads + 2 * model->num_kv_heads) + model->num_heads) * dim;
    size_t page = page_of(model, table_of(attention, span), position);
    for (int head = 0; head < model->num_kv_heads;
         head++, key += dim, page += num_pages(attention)) {
        store_items(model->kv_format, attention->layer->keys, page * dim * PAGE + position % PAGE,
                    PAGE, key, dim);
        store_items(model->kv_format, attention->layer->values,
                    (page * PAGE + position % PAGE) * value_dim(model), 1,
                    key + model->num_kv_heads * dim, dim);
    }
}

/* Lanes past a sequence's end hold whatever the page held before; softmax() masks them. */
INLINE void score(int height, Format format, const Tile *tile) {
    const int dim = tile->model->head_dim, last = tile->end - 1;
    const size_t item = item_bytes(format), page_bytes = dim * PAGE * item;
    for (int start = tile->begin / PAGE * PAGE; start < tile->end; start += TILE_WIDTH) {
        const char *keys[TILE_VECTORS], *next[TILE_VECTORS];
        Floats sums[TILE_QUERIES][TILE_VECTORS];
        FOR_UNROLLED (v, TILE_VECTORS) {
            int position = start + v * LANES, later = MIN(position + PAGES_AHEAD * PAGE, last);
            keys[v] = tile->keys +
                      page_of(tile->model, tile->blocks, MIN(position, last)) * page_bytes +
                      position % PAGE * item;
            next[v] = tile->keys + page_of(tile->model, tile->blocks, later) * page_bytes;
            FOR_UNROLLED (r, height) sums[r][v] = splat(0);
        }
        for (int d = 0; d < dim; d++) {
            Floats k[TILE_VECTORS];
            FOR_UNROLLED (v, TILE_VECTORS) {
                k[v] = load_item(format, keys[v] + d * PAGE * item);
                if (v * LANES % PAGE == 0 && height < TILE_QUERIES + (NUM_REGISTERS == 16))
                    prefetch_far(next[v] + d * PAGE * item);
            }
            FOR_UNROLLED (r, height) {
                Floats q = splat(tile->queries[r][d]);
                FOR_UNROLLED (v, TILE_VECTORS) sums[r][v] = mul_add(q, k[v], sums[r][v]);
            }
        }
        FOR_UNROLLED (r, height)
            FOR_UNROLLED (v, TILE_VECTORS) store(tile->scores[r] + start + v * LANES, sums[r][v]);
    }
}

/* Turns the scores from `begin` up to `end` into weights, and the tile's others into zeros.
 * Returns what normalizes them. */
static float softmax(const Tile *tile, float *scores, int begin, int end) {
    const Model *model = tile->model;
    const int first = tile->begin / LANES * LANES;
    Ints lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    Floats largest = splat(-INFINITY), total = splat(0);
    for (int i = first; i < tile->end; i += LANES) {
        Floats x = load(scores + i) * model->attention_scale;
        if (model->attention_softcap) x = softcap(x, model->attention_softcap);
        if (i < begin || i + LANES > end)
            x = choose((lanes + i >= begin) & (lanes + i < end), x, splat(-INFINITY));
        store(scores + i, x);
        largest = larger(largest, x);
    }
    const float shift = max_lane(largest);
    for (int i = first; i < tile->end; i += LANES) {
        Floats weight = exponential(load(scores + i) - shift);
        store(scores + i, weight);
        total += weight;
    }
    return 1 / sum_lanes(total);
}

/* The weighted sum of `width` vectors of the values' dimensions, from `first_dim` on. */
INLINE void mix(int height, int width, Format format, const Tile *tile, int first_dim) {
    const size_t item = item_bytes(format), pitch = value_dim(tile->model) * item;
    Floats sums[TILE_QUERIES][TILE_VECTORS];
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, width) sums[r][v] = splat(0);
    for (int position = tile->begin; position < tile->end;) {
        int later = MIN(position + PAGES_AHEAD * PAGE, tile->end - 1);
        const char *base = tile->values + position % PAGE * pitch + first_dim * item;
        const char *values = base + page_of(tile->model, tile->blocks, position) * PAGE * pitch;
        const char *next = base + page_of(tile->model, tile->blocks, later) * PAGE * pitch;
        for (int stop = MIN(tile->end, (position / PAGE + 1) * PAGE); position < stop; position++) {
            Floats x[TILE_VECTORS];
            FOR_UNROLLED (v, width) {
                x[v] = load_item(format, values + v * LANES * item);
                if (v * LANES * item % 64 == 0) prefetch_far(next + v * LANES * item);
            }
            FOR_UNROLLED (r, height) {
                Floats weight = splat(tile->scores[r][position]);
                FOR_UNROLLED (v, width) sums[r][v] = mul_add(weight, x[v], sums[r][v]);
            }
            values += pitch, next += pitch;
        }
    }
    float totals[TILE_QUERIES][TILE_WIDTH];
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, width) store(totals[r] + v * LANES, sums[r][v] * tile->normalizers[r]);
    for (int r = 0; r < height; r++)
        for (int i = 0; i < width * LANES; i += LANES)
            store_up_to(tile->outputs[r] + first_dim + i, load(totals[r] + i),
                        tile->model->head_dim - first_dim - i);
}

INLINE void attend_tile(int height, Format format, Tile *tile, const int begins[],
                        const int ends[]) {
    score(height, format, tile);
    for (int r = 0; r < height; r++)
        tile->normalizers[r] = softmax(tile, tile->scores[r], begins[r], ends[r]);
    int first_dim = 0;
    for (; first_dim + TILE_WIDTH <= value_dim(tile->model); first_dim += TILE_WIDTH)
        mix(height, TILE_VECTORS, format, tile, first_dim);
    for (; first_dim < tile->model->head_dim; first_dim += LANES)
        mix(height, 1, format, tile, first_dim);
}

/* A span's queries for one KV head are numbered by token, and then by head. */
static int num_tiles(const Model *model, const Span *span) {
    return CEIL_DIV(span->num_rows * (model->num_heads / model->num_kv_heads), TILE_QUERIES);
}

static void attend_task(void *context, int index, int thread) {
    const Attention *attention = context;
    const Model *model = attention->model;
    const Span *span = attention->batch->spans;
    while (index >= model->num_kv_heads * num_tiles(model, span))
        index -= model->num_kv_heads * num_tiles(model, span++);
    const int group = model->num_heads / model->num_kv_heads, dim = model->head_dim,
              window = attention->layer->window;
    const int kv_head = index / num_tiles(model, span),
              first = index % num_tiles(model, span) * TILE_QUERIES;
    const int height = MIN(TILE_QUERIES, span->num_rows * group - first);
    const size_t offset =
        (size_t)kv_head * num_pages(attention) * PAGE * item_bytes(model->kv_format);
    Tile tile = {.model = model,
                 .blocks = table_of(attention, span),
                 .keys = (char *)attention->layer->keys + offset * dim,
                 .values = (char *)attention->layer->values + offset * value_dim(model)};
    int begins[TILE_QUERIES] = {0}, ends[TILE_QUERIES] = {0};
    for (int r = 0; r < height; r++) {
        size_t token = (first + r) / group, row = span->first_row + token,
               head = kv_head * group + (first + r) % group;
        tile.queries[r] =
            attention->qkv + (row * (model->num_heads + 2 * model->num_kv_heads) + head) * dim;
        tile.outputs[r] = attention->output + (row * model->num_heads + head) * dim;
        tile.scores[r] = attention->scores +
                         (size_t)(thread * TILE_QUERIES + r) * scores_pitch(attention->max_length);
        tile.end = ends[r] = span->position + token + 1;
        begins[r] = window ? MAX(0, ends[r] - window) : 0;
    }
    tile.begin = begins[0];
    if (model->kv_format == F32)
        WITH_HEIGHT(height, TILE_QUERIES, attend_tile, F32, &tile, begins, ends)
    if (model->kv_format == F16)
        WITH_HEIGHT(height, TILE_QUERIES, attend_tile, F16, &tile, begins, ends)
}

void attend(Pool *pool, const Attention *attention) {
    int count = 0;
    for (int i = 0; i < attention->batch->num_spans; i++)
        count += num_tiles(attention->model, &attention->batch->spans[i]);
    pool_run(pool, attend_task, (void *)attention, count * attention->model->num_kv_heads);
}
