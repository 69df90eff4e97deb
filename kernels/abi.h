// What Rust and the kernels share.
// Generated from each abi.rs by scripts/header: do not edit.

#pragma once

#include <stdint.h>

namespace ggml_topk {

/// The largest block of any device.
constexpr static const uint32_t MAX_THREADS = 1024;

/// The lists that a query may have.
constexpr static const uintptr_t LISTS = 2;

/// The threads that load a tile. They are the whole block of a kernel that attends with single warps.
constexpr static const uint32_t LOADER_THREADS = 256;

/// The cells of a tile in those kernels.
constexpr static const uint32_t WARP_TILE_CELLS = 32;

/// A block of one warp: the halves of a tile's keys, and how many such blocks an SM has the registers for.
constexpr static const uint32_t ONE_WARP_TILE_HALVES = 4096;

constexpr static const uint32_t ONE_WARP_BLOCKS = 8;

/// The block of `AttendHopper`: the QK warpgroup, and two PV warpgroups, which also load.
constexpr static const uint32_t HOPPER_THREADS = 384;

/// The cells of its tiles.
constexpr static const uint32_t HOPPER_TILE_CELLS = 48;

/// The most KV splits of a query's lists.
constexpr static const uint32_t MAX_KV_SPLITS = 32;

/// The most tiles whose loads are in flight.
constexpr static const uint32_t MOST_AHEAD = 4;

/// Room for the kernels' `ListState`.
constexpr static const uint32_t LIST_STATE_BYTES = 192;

/// The floats between two rows of accumulators on their way out, which keep them in different banks.
constexpr static const uint32_t OUTPUT_PADDING = 8;

/// The lanes that copy one slot's rows.
constexpr static const uint32_t GATHER_LANES = 8;

/// In a working set's table: a cell that this call has missed, and that has no line yet.
constexpr static const uint32_t CLAIMED = 4294967295;

/// The classes of age by which lines are evicted.
constexpr static const uint32_t AGES = 32;

/// The largest block of `score_many` and `score_decode`: three warpgroups.
constexpr static const uint32_t MANY_THREADS = 384;

/// The heads that are multiplied with a tile of keys at once, and the bytes of 128 halves of each.
constexpr static const uint32_t PANEL_HEADS = 64;

constexpr static const uint32_t PANEL_BYTES = (PANEL_HEADS * 256);

/// Room for `score_many`'s `Query`.
constexpr static const uint32_t QUERY_BYTES = 48;

/// Room for its `Bounds`.
constexpr static const uint32_t BOUNDS_BYTES = 32;

/// For each lane, the candidates that a warp collects before it adds them to their rows' lists, and their bytes.
constexpr static const uint32_t QUEUE_LANE_PLACES = 3;

constexpr static const uint32_t QUEUE_LANE_BYTES = (QUEUE_LANE_PLACES * 12);

/// For each lane, the cells among which `score_many` looks for visible ones to pack into tiles: a word of bits.
constexpr static const uint32_t PACKED_LANE_CELLS = 32;

/// The runs of 32 cells that a warp of `score_decode` looks at in one go.
constexpr static const uint32_t LOOKED_RUNS = 4;

/// Room for that warp's roster: those runs and what is left of the last, at 16 bytes a cell.
constexpr static const uint32_t ROSTER_BYTES = (((LOOKED_RUNS + 1) * 32) * 16);

/// The sample takes one cell in 2^this.
constexpr static const uint32_t SAMPLE_SHIFT = 6;

/// The words from one list's count to the next. With a line of cache each, additions do not queue.
constexpr static const uint32_t COUNT_PITCH = 32;

/// The cells of a block whose best score is asked for.
constexpr static const uint32_t LEAST_BLOCK_CELLS = 4;

constexpr static const uint32_t MOST_BLOCK_CELLS = 128;

/// Room for the kernels' `Notes` and `Stages`.
constexpr static const uint32_t NOTES_BYTES = 1488;

/// Room for the `Head` of a row's scratch.
constexpr static const uint32_t HEAD_BYTES = 128;

/// The largest block of `SampleDraw`. A larger one would leave its threads too few registers.
constexpr static const uint32_t DRAW_THREADS = 512;

/// The tokens of a shortlist that a thread of `SampleDraw` may have.
constexpr static const uint32_t LISTED_PER_THREAD = 2;

/// The cells of a group that each lane of its warp holds.
constexpr static const uint32_t GROUP_STRIPES = 4;

/// The groups that each warp of the survey reads.
constexpr static const uint32_t TILE_GROUPS = 4;

/// The sums of each bin of a row's histogram.
constexpr static const uint32_t HISTOGRAM_WEIGHTS = 3;

/// The entries of the table of quick masses.
constexpr static const uint32_t OCTAVE_STEPS = 256;

/// The ranks that are quicker to compare pairwise than to bin or sort.
constexpr static const uint32_t FEW = 64;

/// The most winners that the shortcut finds without a histogram.
constexpr static const uint32_t HANDFUL = 16;

/// The largest block that takes the shortcut.
constexpr static const uint32_t SMALL_BLOCK = 256;

/// The most cells that a lane of `Lanes` holds.
constexpr static const uint32_t LANE_CELLS = 16;

/// The most cells that a thread of `Resident` holds.
constexpr static const uint32_t MOST_STRIPES = 24;

/// The same for a kernel that also scans, and so has fewer registers to spare.
constexpr static const uint32_t GUARD_STRIPES = 16;

/// The vectors that a lane of a scan has in flight.
constexpr static const uint32_t DEPTH = 4;

/// The most cells of a row that lie outside its aligned vectors.
constexpr static const uint32_t EDGES = 16;

constexpr static const uint32_t CANDIDATES_PER_THREAD = 12;

/// The most blocks that share a row in `Split`.
constexpr static const uint32_t MAX_PARTS = 128;

/// The entries of a table that the wide path probes at once, in each of its two levels.
constexpr static const uint32_t PROBES = 64;

/// The most winners that a thread of `Order` holds.
constexpr static const uint32_t RUN_STRIPES = 8;

/// Room for the kernels' `Control`, which starts a block's shared memory. The histogram follows it.
constexpr static const uint32_t CONTROL_BYTES = 2304;

/// A kernel, which `kernels/kernels.h` finds by this name.
enum class Kernel : uint32_t {
    lanes,
    resident,
    rows,
    split,
    merge,
    count,
    write,
    order,
    interleave,
    shift,
    argsort,
    cub,
    draft_rows,
    draft_split,
    draft_merge,
    draft_finish,
    sample_rows,
    sample_survey,
    sample_draw,
    score_decode,
    score_many,
    sift_many,
    score_portable,
    carry,
    pick_listed,
    pick_seen,
    block_maxima,
    mark_candidates,
    attend_hopper,
    attend_wide,
    attend512,
    attend256,
    attend128,
    one_warp256,
    one_warp128,
    combine,
    gather,
    forget,
    claim,
    fill,
    store,
};

/// The type of the input's cells.
enum class Format : uint32_t {
    /// IEEE single precision.
    f32 = 0,
    /// IEEE half precision.
    f16 = 1,
    /// The upper half of an `f32`.
    bf16 = 2,
};

/// The matrix instructions of a card's code.
enum class MmaKind : uint32_t {
    /// Packed dot products or plain FMA: Pascal, Volta, Vega, RDNA2 and MUSA.
    none,
    /// NVIDIA's m16n8k8.
    turing,
    /// NVIDIA's m16n8k16, with cp.async: any card from sm_80.
    ampere,
    /// That, and wgmma.
    hopper,
    /// AMD's WMMA, whose operands are in both halves of a wave.
    rdna3,
    /// AMD's later WMMA.
    rdna4,
    /// AMD's MFMA, in waves of 64.
    cdna,
};

/// A branch of a kernel that depends on the data. The emulator notes each, so tests can show that it ran.
enum class Arm : uint32_t {
    whole_row,
    resident,
    scan,
    merge,
    refill,
    retry,
    trim,
    repair,
    below_window,
    tied_keys,
    direct_count,
    shortcut,
    packed_tile,
    rescue,
    wide_range,
    eviction,
};

/// How the rows of a KV cache are stored. The numbers and the layouts are ggml's.
enum class KeyType : uint32_t {
    /// IEEE single precision.
    f32 = 0,
    /// IEEE half precision.
    f16 = 1,
    /// Blocks of 32 four-bit levels, with a scale.
    q4_0 = 2,
    /// The same, with a minimum too.
    q4_1 = 3,
    /// Blocks of 32 five-bit levels, with a scale.
    q5_0 = 6,
    /// The same, with a minimum too.
    q5_1 = 7,
    /// Blocks of 32 signed bytes, with a scale.
    q8_0 = 8,
    /// Blocks of 32 four-bit levels that are spaced unevenly, with a scale.
    iq4_nl = 20,
    /// The upper half of an `f32`.
    bf16 = 30,
    /// Eight-bit floats, with four bits of exponent and no infinity.
    f8e4m3 = 43,
};

/// The order of a row's winners in the output.
enum class Order : uint32_t {
    /// Whichever is fastest. It may change from run to run.
    any = 0,
    /// The ranking: best first.
    value = 1,
    /// Ascending index.
    index = 2,
};

/// The columns that need a score.
enum class Columns : uint32_t {
    /// Every one. A cell that a row does not see gets -inf.
    all,
    /// Those between each row's start and end. A hidden one gets NaN, which ranks last.
    seen,
    /// One cell of every 2^`SAMPLE_SHIFT`, with NaN as above.
    sampled,
};

struct Launch {
    Kernel kernel;
    /// The type of the cells, for a kernel that is compiled for each.
    Format format;
    uint32_t blocks;
    uint32_t threads;
    uint32_t shared_bytes;
    /// Whether it may start before the stream's previous kernel ends.
    bool dependent;
};

/// What the planners know of a device.
struct Device {
    /// The lanes of a warp.
    uint32_t warp;
    uint32_t sms;
    uint32_t max_threads;
    uint32_t max_blocks;
    uint32_t shared_per_block;
    bool dependent_launch;
    MmaKind mma;
};

/// One buffer of the call that a launch belongs to.
struct Region {
    uintptr_t start;
    uintptr_t end;
    /// Whether the kernel may read it before its wait: an earlier launch of the call has waited, and it is
    /// not the scratch, through which launches pass their results on.
    bool settled;
};

/// What one emulated launch is told, and what it reports.
struct Emulation {
    uint64_t seed;
    MmaKind mma;
    const Region *regions;
    uintptr_t region_count;
    /// A barrier to leave out: the end of its file's path, and its line.
    const char *skipped_file;
    uint32_t skipped_line;
    /// Receives a bit for each `Arm` that was taken.
    uint32_t arms;
};

/// An array with a row for each cell.
struct CacheRows {
    const uint8_t *start;
    /// Between the cells of a page, KV heads, streams and pages.
    int64_t strides[4];
};

/// The page that holds each run of 2^`shift` cells. Without `entries`, a stream is one page of 2^31.
struct PageTable {
    const int32_t *entries;
    /// Between streams.
    int64_t stride;
    uint32_t shift;
    /// Entries are clamped to this many pages.
    uint32_t count;
    /// The entries of a run: one, or in a working set one for each KV head.
    uint32_t heads;
};

struct Cache {
    /// The two sides of a cell: its key, and then its value, or for the indexer its key's scale.
    CacheRows sides[2];
    PageTable pages;
};

/// Which cells each query sees, and their bias. Any array may be null. `ggml_topk_indexer_desc` explains them.
struct Visibility {
    const uint16_t *mask;
    int64_t mask_strides[2];
    const uint32_t *visible;
    int64_t visible_strides[2];
    const int32_t *sequences;
    uint32_t sequence_count;
    const int32_t *starts;
    const int32_t *lengths;
};

/// The memory of one list and its cache. `ggml_topk_list` explains the fields.
struct ListBuffers {
    /// Null if the list names every cell in turn.
    const int32_t *picks;
    int64_t pick_strides[3];
    const int32_t *lengths;
    const int32_t *block_cells;
    Cache cache;
    Visibility visibility;
    /// A slot names nothing unless its cell is from the first of these to before the second.
    uint32_t range[2];
};

/// The sizes of one list. It has `k` times `block_size` slots, and each slot names a cell or none.
struct ListShape {
    uint32_t k;
    uint32_t block_size;
    /// The picks below this name a block.
    uint32_t blocks;
    uint32_t cols;
    bool every_cell;
    bool has_table;
};

/// How a key or a value is stored.
struct RowFormat {
    KeyType kind;
    /// The numbers in a row.
    uint32_t size;
    uint32_t bytes;
};

/// The queries of a call. Each stream has its own queries and its own cache.
struct Batch {
    uint32_t kv_heads;
    uint32_t queries;
    uint32_t streams;
    /// Stream s has the mask and the bits of stream s modulo this.
    uint32_t mask_streams;
};

/// The sizes of the lists and their caches.
struct CellsShape {
    ListShape lists[LISTS];
    /// The keys, and then the values.
    RowFormat formats[2];
    /// 1 if the values are the start of the keys, and else 2.
    uint32_t sides;
    Batch batch;
};

/// The cells that each query reads.
struct PickedCells {
    CellsShape shape;
    ListBuffers lists[LISTS];
};

/// What attention reads and writes beside the lists. `ggml_topk_attend_desc` explains the fields.
struct HeadBuffers {
    const uint8_t *q;
    int64_t q_strides[3];
    const float *sinks;
    uint8_t *result;
    int64_t result_strides[3];
};

/// Buffers in shared memory that tiles take in turn.
struct Ring {
    uint32_t count;
    /// 2^32 / count, rounded up.
    uint32_t reciprocal;
    /// The bytes from one buffer to the next, or 0 if there is only one.
    uint32_t pitch;
    /// Where the first buffer has its keys and its values, or its cells and their biases.
    uint32_t offsets[2];
};

/// How a block lays out its shared memory, and how far its loads run ahead.
struct Pipeline {
    /// Swizzled tiles of `f16` rows, as the MMAs read them.
    Ring tiles;
    /// The staging buffers, to which rows of another type are copied before they are converted.
    Ring staging;
    /// For keys and for values: the bytes of a staged row, and those from one to the next.
    uint32_t staged_bytes[2];
    uint32_t staged_pitches[2];
    /// Whether rows are converted. If not, they are copied straight to the tiles.
    bool converts;
    /// Whether a staged row may start anywhere within sixteen bytes.
    bool skewed;
    /// The tiles whose loads are in flight.
    uint32_t ahead;
    /// The live cells of the next tiles, and if `has_bias` their biases.
    Ring roster;
    bool has_bias;
    /// Whether any list has a page table.
    bool has_pages;
    /// Where warps pass each other partial logits, or the factors that rescale the accumulators.
    uint32_t exchange_offset;
    uint32_t state_offset;
    /// Where `AttendHopper` keeps the 64 RoPE dimensions of each head.
    uint32_t rope_offset;
};

/// The online softmax of one head, over the cells so far.
struct alignas(8) SoftmaxState {
    /// The logit, in bits, whose weight is 1.
    float base;
    float sum;
};

/// The argument of attention's kernels.
struct AttendCall {
    PickedCells cells;
    HeadBuffers buffers;
    Format q_format;
    Format result_format;
    /// The heads that share a KV head, those of a block, and the blocks that it takes to hold them.
    uint32_t group_heads;
    uint32_t block_heads;
    uint32_t head_blocks;
    /// What turns a product into a logit in bits.
    float scale;
    /// The KV splits: the blocks that share a head's lists.
    uint32_t splits;
    /// In scratch, for each split of each head from `first_row` on: its weighted values, and its softmax. `Combine` then
    /// follows. Null if blocks write the result.
    float *split_values;
    SoftmaxState *split_softmax;
    uint32_t first_row;
    /// For attention in passes: each head's softmax over the cells that the result has, before this one and after it.
    const SoftmaxState *earlier_softmax;
    SoftmaxState *later_softmax;
    /// The blocks of the launches before this one.
    uint32_t first_block;
    Pipeline pipeline;
};

/// A sum of e^(logit / T), as `sum` times the term of the logit `base`.
struct alignas(8) Partial {
    float base;
    float sum;
};

/// Where each row's winners go. Strides are in bytes, and `values` may be null.
struct Outputs {
    int32_t *indices;
    int64_t indices_stride;
    float *values;
    int64_t values_stride;
};

/// The caller's memory. Strides are in bytes; `starts`, `lengths` and `values` may be null.
struct Buffers {
    const uint8_t *input;
    int64_t input_strides[3];
    const int32_t *starts;
    const int32_t *lengths;
    Outputs outputs;
};

/// The bitmap that puts winners in index order. It starts where the buffer does.
struct WindowLayout {
    /// 0 if the winners are sorted instead.
    uint32_t words;
    /// Where the count of marks before each word starts in shared memory.
    uint32_t counts_offset;
    /// Where the winners wait, in order, to be written.
    uint32_t staged_offset;
};

/// How one launch divides its work and its memory. A kernel ignores the fields that it has no use for.
struct Layout {
    /// The longest row that is held in registers.
    uint32_t resident;
    /// The bins of the histogram: a power of two, and at most four a thread.
    uint32_t bins;
    /// The candidates that the buffer holds.
    uint32_t capacity;
    /// Where the buffer starts in shared memory.
    uint32_t buffer_offset;
    WindowLayout window;
    /// The blocks that merge a row.
    uint32_t mergers;
    /// The blocks that share a row.
    uint32_t parts;
    /// 2^32 / parts, rounded up.
    uint32_t parts_reciprocal;
    /// The parts are dealt pieces of 2^piece_shift vectors.
    uint32_t piece_shift;
    /// The candidates that a part looks for.
    uint32_t keep;
    /// The most candidates that a part may report.
    uint32_t slot;
    /// The ranks that a row's parts report in all. Their thresholds follow in scratch.
    uint32_t reported;
    /// The bytes of scratch of one row in `Split`, or of one table in the wide path.
    uint32_t scratch_pitch;
    /// Which round of the wide path this launch is.
    uint32_t round;
};

/// The argument of top-k's kernels.
struct Call {
    Buffers buffers;
    /// The two inner dimensions of the rows.
    uint64_t extents[2];
    /// The batch of rows that this launch serves.
    uint64_t first_row;
    uint64_t rows;
    uint8_t *scratch;
    uint64_t scratch_size;
    uint32_t cols;
    uint32_t k;
    Order order;
    Layout layout;
};

/// The argument of draft's kernels.
struct DraftCall {
    /// The selection, whose values become log-probabilities.
    Call select;
    /// In scratch: one for each part of each row.
    Partial *partials;
    float two_over_temperature;
    /// Whether probabilities sum to 1 over the row, and not over the winners.
    bool whole_row;
};

/// What gather writes. `ggml_topk_gather_desc` explains the fields.
struct Gathered {
    /// The keys, and then the values.
    uint8_t *rows[2];
    uint16_t *mask;
};

/// The argument of gather's kernel.
struct GatherCall {
    PickedCells cells;
    Gathered to;
    /// That of the keys and values. The mask is `f16`.
    Format format;
    /// The slots that are written for each KV head of each query, and the blocks that write them.
    uint32_t slots;
    uint32_t slot_blocks;
    /// The blocks of the launches before this one.
    uint64_t first_block;
};

/// The start of a working set's state.
struct WorkingSetHeader {
    /// The cells that have crossed the link since it was last empty.
    uint64_t fetched;
    /// Counts the calls.
    uint32_t clock;
    /// The lines that hold a cell.
    uint32_t held;
    /// Where an empty line was last found.
    uint32_t hand;
    /// The blocks that have finished their lookups, and the cells that they missed. Both are 0 between calls.
    uint32_t arrived;
    uint32_t missed;
    /// The lines that the last call had to fill.
    uint32_t fills;
};

/// What a line holds.
struct alignas(8) Tag {
    /// Its cell plus one, or 0 if it is empty.
    uint32_t cell;
    /// The clock when it was last picked.
    uint32_t used;
};

/// A fully associative cache of a KV cache's rows. Its cells count through all streams. With several `heads`, it takes
/// head h of the cache's cell c for a cell of its own: c x `heads` + h.
struct WorkingSet {
    WorkingSetHeader *header;
    /// One for each line.
    Tag *tags;
    /// The cells that a call missed, and then the lines that they were given.
    uint32_t *misses;
    /// Each cell's line, which counts only if that line's tag agrees. So eviction need not touch it.
    uint32_t *table;
    /// The keys and the values of each line.
    uint8_t *rows[2];
    uint32_t capacity;
    uint32_t cols;
    uint32_t cells;
    uint32_t heads;
    /// The stream that is the call's first.
    uint32_t first_stream;
};

/// The argument of the kernel that empties a working set.
struct ForgetCall {
    WorkingSet set;
    /// The first lines, which are left holding the first cells of `first_stream`.
    uint32_t preloaded;
    uint32_t blocks;
};

/// The argument of fetch's kernels.
struct FetchCall {
    PickedCells cells;
    /// Whether each list's cache is the one in host memory.
    bool on_host[LISTS];
    /// The KV heads that share their picks.
    uint32_t shared_heads;
    WorkingSet set;
    /// Receives each slot's line. It may be null.
    int32_t *lines;
    uint32_t blocks;
};

/// The argument of store's kernel. `ggml_topk_store_desc` explains the fields.
struct StoreCall {
    uint32_t count;
    uint32_t row_bytes;
    const int64_t *cells;
    const uint8_t *rows;
    uint8_t *cache;
    int64_t cache_stride;
    WorkingSet set;
    uint32_t blocks;
};

/// The blocks of cells that each row is kept to.
struct Candidates {
    const int32_t *blocks;
    uint32_t count;
    /// The cells of each. 0 if the call has no candidates.
    uint32_t size;
};

/// What is read. `ggml_topk_indexer_desc` explains the fields.
struct Operands {
    const float *q;
    int64_t q_strides[3];
    const float *weights;
    int64_t weight_strides[2];
    Cache cache;
    Visibility visibility;
    Candidates candidates;
};

/// The checked types and sizes of the operands.
struct Form {
    Batch batch;
    RowFormat keys;
    uint32_t heads;
    uint32_t cols;
};

/// Consecutive rows: either some queries of one stream, or all the queries of some.
struct RowSlice {
    uint64_t first_row;
    uint32_t first_stream;
    uint32_t streams;
    uint32_t first_query;
    uint32_t queries;
};

/// How the blocks of a launch share their work.
struct Grid {
    /// The queries of one block.
    uint32_t queries;
    /// The groups of that many queries in a stream.
    uint32_t groups;
    /// The cells that a block takes at once: a power of two.
    uint32_t span;
    /// The blocks that take a group's spans in turn.
    uint32_t parts;
};

/// Each row's list of the cells that passed its threshold, as ranks in no order.
struct Shortlists {
    uint64_t *ranks;
    /// The places that were asked for, which may be more than a list has.
    uint32_t *counts;
    /// The best `depth` of each row's sample, best first. The last is the threshold.
    const int32_t *sample_places;
    const float *sample_scores;
    uint32_t depth;
    uint32_t capacity;
    uint32_t k;
};

/// Scores the columns from `first_col` to `end_col` for a slice of the rows.
struct Scoring {
    Operands operands;
    Form form;
    RowSlice slice;
    Columns columns;
    /// What a seen cell scores in place of NaN: -inf if there is `visible`, and else NaN.
    float floor;
    uint32_t first_col;
    uint32_t end_col;
    /// The score of the slice's first row at `first_col`.
    float *scores;
    int64_t scores_stride;
    Grid grid;
};

/// A group's heads in shared memory, which starts with their panels.
struct PanelLayout {
    /// A query's heads are padded to 2^this.
    uint32_t head_shift;
    uint32_t weights_offset;
    /// Whether Hopper's warpgroup MMA may be used.
    bool wgmma;
};

/// The argument of `score_many` and `sift_many`.
struct ManyCall {
    Scoring scoring;
    PanelLayout panels;
    Shortlists lists;
    uint32_t queries_offset;
    uint32_t bounds_offset;
    uint32_t queues_offset;
    /// Whether to sift only the rows whose sampled threshold failed.
    bool rescues;
};

/// The argument of `score_decode`.
struct DecodeCall {
    Scoring scoring;
    PanelLayout panels;
    uint32_t rosters_offset;
    /// The staging buffer for the next tile's keys, and the bytes from one key there to the next.
    uint32_t staging_offset;
    uint32_t staging_pitch;
    /// The bytes of one `cp.async`.
    uint32_t copy_bytes;
    /// 2^32 / a key's bytes, rounded up.
    uint32_t key_reciprocal;
};

/// Selects each row's picks from its list.
struct ListedCall {
    /// It has no input.
    Call call;
    Shortlists lists;
    bool drop_masked;
};

/// Picks every cell that each row sees, when k is the number of columns.
struct SeenCall {
    /// It has no scores.
    Scoring scoring;
    Outputs to;
};

/// Sets a bit for each cell of a row's candidates, up to its end, unless `visible` hides it.
struct CandidateCall {
    /// It has no scores.
    Scoring scoring;
    /// Packed rows of whole words.
    uint32_t *bits;
};

/// Writes the best of each 2^`shift` scores of a piece.
struct MaximaCall {
    const float *scores;
    float *maxima;
    int64_t maxima_stride;
    uint32_t rows;
    /// From one row of scores to the next, in vectors of `LEAST_BLOCK_CELLS`.
    uint32_t row_vectors;
    uint32_t cols;
    uint32_t shift;
    /// Of the whole launch.
    uint32_t threads;
};

/// Passes on what was selected from the columns before `next_col`. Lists have k slots a row.
struct Carry {
    /// The winners' positions among the earlier picks, which the columns from `first_col` follow.
    const int32_t *positions;
    int64_t positions_stride;
    /// The scores at those positions.
    const float *scores;
    int64_t scores_stride;
    /// The indices of the earlier picks; null in the first chunk.
    const int32_t *earlier;
    /// The caller's. Either may be null.
    const int32_t *starts;
    const int32_t *lengths;
    /// If not null, they receive the start and the length of each row in the next selection.
    int32_t *next_starts;
    int32_t *next_lengths;
    Outputs to;
    uint32_t rows;
    uint32_t cols;
    uint32_t k;
    uint32_t first_col;
    uint32_t next_col;
    bool drop_masked;
    /// Whether to leave out the picks that score NaN, which are hidden cells, and close the gaps.
    bool drop_hidden;
};

/// One row's settings, with llama.cpp's meanings. `ggml_topk_sample_params_init` turns them all off.
struct SampleParams {
    /// Keeps the best k tokens. 0 or less is off.
    int32_t top_k;
    /// Keeps the fewest tokens whose probability, at temperature 1, reaches p. 1 or more is off.
    float top_p;
    /// Keeps the tokens that are at least p times as likely as the best, at temperature 1. 0 or less is off.
    float min_p;
    /// Top-p and min-p keep at least this many tokens, and always one.
    int32_t min_keep;
    /// Divides the logits before the draw. 0 or less is greedy.
    float temperature;
    /// Divides a penalised token's positive logit, and multiplies any other. 1 and 0 are off.
    float repeat_penalty;
    /// Is then subtracted, times the token's count.
    float frequency_penalty;
    /// Is then subtracted once.
    float presence_penalty;
};

/// A term to add to a logit; `llama_logit_bias` has the same layout.
struct Bias {
    /// Ignored if it is not a token of the row, so -1 pads a list.
    int32_t id;
    /// -inf bans the token.
    float bias;
};

/// A token to penalise.
struct Penalty {
    /// Ignored if it is not a token of the row, so -1 pads a list.
    int32_t id;
    /// How often it has appeared. Ignored unless it is positive.
    int32_t count;
};

/// A place in a sequence of uniforms. Each call draws from it and adds one to `step`, so a graph does not
/// repeat its draw.
struct Generator {
    /// Names the sequence.
    uint64_t seed;
    /// The draws that were made.
    uint64_t step;
};

/// The caller's memory, as `ggml_topk_sample_desc` explains it.
struct SampleBuffers {
    const uint8_t *input;
    int64_t input_stride;
    const SampleParams *params;
    int64_t params_stride;
    const Bias *biases;
    int64_t biases_stride;
    const Penalty *penalties;
    int64_t penalties_stride;
    const float *uniforms;
    Generator *generators;
    int32_t *tokens;
    int32_t *counts;
    int32_t *ids;
    float *logits;
    float *probs;
};

/// Where each array of the kernels' `SampleMemory` starts in shared memory.
struct SampleOffsets {
    uint32_t notes;
    uint32_t sorted;
    uint32_t masses;
    uint32_t counts;
    uint32_t filter;
    uint32_t claims;
    uint32_t list;
    uint32_t touched;
    uint32_t powers;
    uint32_t groups;
    uint32_t tile;
};

struct Sampling {
    SampleBuffers buffers;
    Format format;
    /// The lengths of each row's lists.
    uint32_t biases;
    uint32_t penalties;
    uint32_t listed;
    /// The largest top-k that a shortlist serves; 0 if there is no shortlist.
    uint32_t most_wanted;
    /// The largest top-k whose candidates one block collects alone.
    uint32_t alone_wanted;
    /// The longest shortlist of a row whose top-k is off or too large.
    uint32_t few_wanted;
    /// The words of the filter that marks the tokens which a bias or a penalty names.
    uint32_t filter_words;
    /// The bins of a row's histogram.
    uint32_t bins;
    /// The candidates that a row's scratch holds. A histogram fits in their place.
    uint32_t candidates;
    /// The patches that it holds.
    uint32_t patches;
    /// The survey's words for pairs to claim their cells in: a power of two.
    uint32_t claims;
    SampleOffsets offsets;
};

/// The argument of the sampler's kernels.
struct SampleCall {
    /// The rows of the launch, and the selection of a shortlist.
    Call select;
    Sampling sampling;
};

}  // namespace ggml_topk
