/* Attention over the paged KV cache. A tile is a few queries that share a KV head.
 *
 * Scores are computed a vector of positions at a time, and values a vector of dimensions at a time.
 * A position that a query may not see adds an exact zero. The context is cut into segments at fixed
 * positions, each with a softmax of its own, and these are folded together in order. So it makes no
 * difference whether one task reads a tile's segments, or many threads share them.
 */
#include "cache.h"

enum { TILE_QUERIES = NUM_REGISTERS == 32 ? 6 : 3, TILE_VECTORS = 4 };
enum { TILE_WIDTH = TILE_VECTORS * LANES, SEGMENT = 256, MAX_BUNDLE = 16, PAGES_AHEAD = 4 };

typedef struct {
    const Op *op;
    Pages pages;
    int height, begin, end; /* The positions that any of the queries sees. */
    const float *queries[TILE_QUERIES];
    float *outputs[TILE_QUERIES], sinks[TILE_QUERIES];
    int begins[TILE_QUERIES], ends[TILE_QUERIES];
} Tile;

/* A query's softmax over some positions, before it is normalized. */
typedef struct {
    float largest, total;
    _Alignas(64) float sums[];
} Partial;

/* The part of one segment that a tile sees. The arrays begin at the position `base`. */
typedef struct {
    int base, begin, end;
    _Alignas(64) float scores[TILE_QUERIES][SEGMENT + TILE_WIDTH];
    float value_scales[SEGMENT + TILE_WIDTH];
} Segment;

typedef struct {
    const Step *step;
    int bundle; /* How many tiles a task takes. Each segment serves them all from the cache. */
    int num_segments; /* The most that a tile has, if segments are tasks of their own; or else 0. */
    char *of_threads, *of_segments; /* Partials, in runs of TILE_QUERIES. */
} Job;

static size_t partial_size(const Op *op) {
    return sizeof(Partial) + value_pitch(op->cache->value_size) * sizeof(float);
}

INLINE Partial *partial_at(const Op *op, char *partials, size_t tile, int query) {
    return (Partial *)(partials + (tile * TILE_QUERIES + query) * partial_size(op));
}

INLINE Floats load_item(Format format, const char *from) {
    return format == F32 ? load(from) : load_f16(from);
}

/* Lanes past a sequence's end hold whatever the page held before; weigh() masks them. */
INLINE void score(int height, Format format, const Tile *tile, Segment *segment) {
    const int size = tile->op->cache->key_size, last = tile->end - 1;
    const size_t item = item_bytes(format);
    for (int start = segment->begin / PAGE * PAGE; start < segment->end; start += TILE_WIDTH) {
        const char *keys[TILE_VECTORS], *next[TILE_VECTORS];
        const float *scales[TILE_VECTORS];
        Floats sums[TILE_QUERIES][TILE_VECTORS];
        FOR_UNROLLED (v, TILE_VECTORS) {
            const int position = start + v * LANES;
            const char *page = page_at(&tile->pages, MIN(position, last));
            keys[v] = page + position % PAGE * item;
            scales[v] = (float *)(page + tile->pages.scales) + position % PAGE;
            next[v] = page_at(&tile->pages, MIN(position + PAGES_AHEAD * PAGE, last));
            FOR_UNROLLED (r, height) sums[r][v] = splat(0);
            prefetch(scales[v]), prefetch(scales[v] + PAGE);
        }
        for (int d = 0; d < size; d++) {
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
        FOR_UNROLLED (v, TILE_VECTORS) {
            const int index = start + v * LANES - segment->base;
            FOR_UNROLLED (r, height)
                store(segment->scores[r] + index, sums[r][v] * load(scales[v]));
            store(segment->value_scales + index, load(scales[v] + PAGE));
        }
    }
}

/* Turns a query's scores into weights where it sees, and into zeros where only its tile does. */
static void weigh(const Tile *tile, Segment *segment, int query, Partial *partial) {
    const float scale = tile->op->scale, cap = tile->op->high;
    const int base = segment->base, first = (segment->begin - base) / LANES * LANES;
    const int last = segment->end - base, begin = tile->begins[query] - base;
    const int end = MIN(tile->ends[query] - base, last);
    float *scores = segment->scores[query];
    Ints lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    Floats largest = splat(-FLT_MAX), total = splat(0);
    for (int i = first; i < last; i += LANES) {
        Floats x = load(scores + i) * scale;
        if (cap) x = softcap(x, cap);
        if (i < begin || i + LANES > end)
            x = choose((lanes + i >= begin) & (lanes + i < end), x, splat(-INFINITY));
        store(scores + i, x);
        largest = larger(largest, x);
    }
    const float shift = partial->largest = max_lane(largest);
    for (int i = first; i < last; i += LANES) {
        Floats weight = exponential(load(scores + i) - shift);
        store(scores + i, weight * load(segment->value_scales + i));
        total += weight;
    }
    partial->total = sum_lanes(total);
}

/* The weighted sum of `width` vectors of the values' dimensions, from `first_dim` on. */
INLINE void mix(int height, int width, Format format, const Tile *tile, const Segment *segment,
                int first_dim, char *partials) {
    const size_t item = item_bytes(format), pitch = value_pitch(tile->op->cache->value_size) * item;
    Floats sums[TILE_QUERIES][TILE_VECTORS];
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, width) sums[r][v] = splat(0);
    for (int position = segment->begin; position < segment->end;) {
        const size_t offset = tile->pages.values + position % PAGE * pitch + first_dim * item;
        const int later = MIN(position + PAGES_AHEAD * PAGE, tile->end - 1);
        const char *values = page_at(&tile->pages, position) + offset;
        const char *next = page_at(&tile->pages, later) + offset;
        const float *weights = segment->scores[0] + (position - segment->base);
        for (int stop = MIN(segment->end, (position / PAGE + 1) * PAGE); position < stop;
             position++, weights++, values += pitch, next += pitch) {
            Floats x[TILE_VECTORS];
            FOR_UNROLLED (v, width) {
                x[v] = load_item(format, values + v * LANES * item);
                if (v * LANES * item % LINE == 0) prefetch_far(next + v * LANES * item);
            }
            FOR_UNROLLED (r, height) {
                Floats weight = splat(weights[r * (SEGMENT + TILE_WIDTH)]);
                FOR_UNROLLED (v, width) sums[r][v] = mul_add(weight, x[v], sums[r][v]);
            }
        }
    }
    FOR_UNROLLED (r, height)
        FOR_UNROLLED (v, width)
            store(partial_at(tile->op, partials, 0, r)->sums + first_dim + v * LANES, sums[r][v]);
}

INLINE void read_as(int height, Format format, const Tile *tile, Segment *segment, char *partials) {
    const int size = value_pitch(tile->op->cache->value_size);
    score(height, format, tile, segment);
    for (int r = 0; r < height; r++) weigh(tile, segment, r, partial_at(tile->op, partials, 0, r));
    int dim = 0;
    for (; dim + TILE_WIDTH <= size; dim += TILE_WIDTH)
        mix(height, TILE_VECTORS, format, tile, segment, dim, partials);
    for (; dim + TILE_WIDTH / 2 <= size; dim += TILE_WIDTH / 2)
        mix(height, TILE_VECTORS / 2, format, tile, segment, dim, partials);
    for (; dim < size; dim += LANES) mix(height, 1, format, tile, segment, dim, partials);
}

static bool sees(const Tile *tile, int base) {
    return tile->begin < base + SEGMENT && base < tile->end;
}

static void read_segment(const Tile *tile, int base, char *partials) {
    Segment segment;
    segment.base = base;
    segment.begin = MAX(tile->begin, base), segment.end = MIN(tile->end, base + SEGMENT);
    if (tile->op->cache->format == F32)
        WITH_HEIGHT(tile->height, TILE_QUERIES, read_as, F32, tile, &segment, partials)
    if (tile->op->cache->format == F16)
        WITH_HEIGHT(tile->height, TILE_QUERIES, read_as, F16, tile, &segment, partials)
}

static void fold(Partial *all, const Partial *more, int size) {
    const float largest = MAX(more->largest, all->largest);
    const Floats factors = exponential((Floats){all->largest - largest, more->largest - largest});
    all->largest = largest;
    all->total = all->total * factors[0] + more->total * factors[1];
    for (int i = 0; i < size; i += LANES)
        store(all->sums + i, load(all->sums + i) * factors[0] + load(more->sums + i) * factors[1]);
}

/* How many query heads share a KV head. */
static int group_size(const Op *op) {
    return op->inputs[0].width / op->cache->key_size / op->cache->num_heads;
}

/* A span's queries for one KV head are numbered by token, and then by head. */
static int num_bundles(const Job *job, const Span *span) {
    return CEIL_DIV(span->num_rows * group_size(job->step->op), job->bundle * TILE_QUERIES);
}

static int count_bundles(const Job *job) {
    const Batch *batch = job->step->batch;
    int count = 0;
    for (int i = 0; i < batch->num_spans; i++) count += num_bundles(job, batch->spans + i);
    return count * job->step->op->cache->num_heads;
}

/* Fills in the tiles of a bundle, and returns how many it has. */
static int find_tiles(const Job *job, int bundle, Tile tiles[]) {
    const Step *step = job->step;
    const Op *op = step->op;
    const Span *span = step->batch->spans;
    while (bundle >= op->cache->num_heads * num_bundles(job, span))
        bundle -= op->cache->num_heads * num_bundles(job, span++);
    const int group = group_size(op), kv_head = bundle / num_bundles(job, span);
    const int first = bundle % num_bundles(job, span) * job->bundle * TILE_QUERIES;
    const int count = MIN(job->bundle * TILE_QUERIES, span->num_rows * group - first);
    const float *sinks = row_of(step, op->inputs[2], 0);
    for (int i = 0; i < count; i++) {
        const int r = i % TILE_QUERIES, row = span->first_row + (first + i) / group;
        const int head = kv_head * group + (first + i) % group;
        const float *reach = row_of(step, op->inputs[1], row);
        Tile *tile = tiles + i / TILE_QUERIES;
        if (!r) *tile = (Tile){op, pages_of(step->batch, op->cache, span, kv_head), 0, INT32_MAX};
        tile->queries[r] = row_of(step, op->inputs[0], row) + head * op->cache->key_size;
        tile->outputs[r] = row_of(step, op->output, row) + head * op->cache->value_size;
        tile->sinks[r] = sinks ? sinks[head] : -INFINITY;
        tile->begins[r] = reach[0], tile->ends[r] = reach[1];
        tile->begin = MIN(tile->begin, tile->begins[r]), tile->end = MAX(tile->end, tile->ends[r]);
        tile->height++;
    }
    return CEIL_DIV(count, TILE_QUERIES);
}

static void attend_segment(void *context, int index, int thread) {
    const Job *job = context;
    Tile tile;
    find_tiles(job, index / job->num_segments, &tile);
    const int base = (tile.begin / SEGMENT + index % job->num_segments) * SEGMENT;
    if (sees(&tile, base))
        read_segment(&tile, base, (char *)partial_at(tile.op, job->of_segments, index, 0));
}

static void attend_bundle(void *context, int index, int thread) {
    const Job *job = context;
    const Op *op = job->step->op;
    const int size = op->cache->value_size;
    char *const own = (char *)partial_at(op, job->of_threads, thread * (job->bundle + 1), 0);
    Tile tiles[MAX_BUNDLE];
    int count = find_tiles(job, index, tiles), begin = INT32_MAX, end = 0;
    for (int t = 0; t < count; t++) {
        begin = MIN(begin, tiles[t].begin), end = MAX(end, tiles[t].end);
        for (int r = 0; r < tiles[t].height; r++) {
            /* A sink is a position whose value is zero. At -infinity it has no weight either. */
            Partial *all = memset(partial_at(op, own, t, r), 0, partial_size(op));
            all->largest = tiles[t].sinks[r], all->total = 1;
        }
    }
    for (int base = begin / SEGMENT * SEGMENT, n = 0; base < end; base += SEGMENT, n++)
        for (int t = 0; t < count; t++) {
            if (!sees(tiles + t, base)) continue;
            char *more = (char *)(job->num_segments ? partial_at(op, job->of_segments,
                                                                 index * job->num_segments + n, 0)
                                                    : partial_at(op, own, job->bundle, 0));
            if (!job->num_segments) read_segment(tiles + t, base, more);
            for (int r = 0; r < tiles[t].height; r++)
                fold(partial_at(op, own, t, r), partial_at(op, more, 0, r), size);
        }
    for (int t = 0; t < count; t++)
        for (int r = 0; r < tiles[t].height; r++) {
            const Partial *all = partial_at(op, own, t, r);
            for (int i = 0; i < size; i += LANES)
                store_up_to(tiles[t].outputs[r] + i, load(all->sums + i) * (1 / all->total),
                            size - i);
        }
}

static int count_segments(const Job *job, int num_tiles) {
    int most = 0;
    for (int index = 0; index < num_tiles; index++) {
        Tile tile;
        find_tiles(job, index, &tile);
        most = MAX(most, CEIL_DIV(tile.end, SEGMENT) - tile.begin / SEGMENT);
    }
    return most > 1 ? most : 0;
}

/* Tiles that are too few to keep the threads busy are split, and those that are many are bundled.
 */
bool attend(Step *step) {
    Job job = {.step = step, .bundle = 1};
    const int num_tiles = count_bundles(&job), num_threads = pool_size(step->pool);
    if (num_tiles < 2 * num_threads) job.num_segments = count_segments(&job, num_tiles);
    job.bundle = MAX(1, MIN(num_tiles / (8 * num_threads), MAX_BUNDLE));
    const size_t run = TILE_QUERIES * partial_size(step->op),
                 num_own = num_threads * (job.bundle + 1);
    job.of_threads = pool_scratch(step->pool, run * (num_own + num_tiles * job.num_segments));
    if (!job.of_threads) return false;
    job.of_segments = job.of_threads + run * num_own;
    pool_run(step->pool, attend_segment, &job, num_tiles * job.num_segments);
    pool_run(step->pool, attend_bundle, &job, count_bundles(&job));
    return true;
}
