//! Chooses the route of each pattern that the pass has matched.

use crate::ffi::{GGML_TOPK_MMA_AMPERE, GGML_TOPK_MMA_HOPPER, GGML_TOPK_MMA_NONE};

/// A batch is cut into at most this many slices, each of at least this many queries.
const MAX_SLICES: i64 = 32;
pub const MIN_SLICE_QUERIES: i64 = 32;
/// The most slices in which a cache is pooled.
const MAX_POOL_SLICES: i64 = 16;
/// ggml's flash attention wants a multiple of this many cells.
pub const CELL_PADDING: i64 = 256;
/// Gathering writes each pick and reads it again for each query, where dense attention shares its reads.
/// It pays once the cache has this many cells for each slot. So does fusing on a card that nobody has timed.
const GATHER_SPARSITY: i64 = 4;
/// Until then, attention has up to three masks in `f16`.
const DENSE_CELL_BYTES: i64 = 6;
/// With fewer heads to a key, ggml's attention is quicker on the CPU.
const MIN_CPU_HEADS: i64 = 8;

/// What became of a pattern. From `TurnedOff` on, it was left as llama.cpp built it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(dead_code, reason = "the pass itself finds some of these")]
pub enum Outcome {
    Fused,
    Gathered,
    Sliced,
    TurnedOff,
    UnknownPattern,
    TransposedValues,
    ScoresRead,
    FewHeads,
    NoLibrary,
    DenseIsBetter,
    GraphFull,
}

#[repr(C)]
#[derive(Debug, PartialEq)]
pub struct Route {
    pub outcome: Outcome,
    /// The rows of a slice, if the route has slices.
    pub step: i64,
    /// The least scratch of a fused node: what the graph needs in its place while the cache is shallow.
    pub scratch: i64,
}

impl From<Outcome> for Route {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, step: 0, scratch: 0 }
    }
}

fn divide_up(a: i64, b: i64) -> i64 {
    (a + b - 1) / b
}

/// The rows of a slice, which holds `row_bytes` for each and should hold at most `budget`. A row is a query, a whole
/// stream or a cell.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_slice_rows(rows: i64, least: i64, row_bytes: i64, budget: i64) -> i64 {
    (budget / row_bytes.max(1)).max(least).max(divide_up(rows, MAX_SLICES))
}

/// What is known of the speed of a device's fused attention.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub enum Card {
    /// Its kernels have been timed: the CPU's, and NVIDIA's from sm_80.
    Timed,
    /// By count, they issue the MMAs of the gathered route and move a third of its bytes.
    Counted,
    /// With no MMA that holds too, but a prompt is bound by arithmetic, which ggml does in packed halves.
    Fma,
}

#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_card(mma: u32) -> Card {
    match mma {
        GGML_TOPK_MMA_AMPERE | GGML_TOPK_MMA_HOPPER => Card::Timed,
        GGML_TOPK_MMA_NONE => Card::Fma,
        _ => Card::Counted,
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Attention {
    pub card: Card,
    /// Whether the layer's devices take the library's attention; and its gather.
    pub fuses: bool,
    pub gathers: bool,
    /// The user wants the library even where ggml is quicker.
    pub forced: bool,
    pub on_cpu: bool,
    /// The cache is in host memory. Dense attention would read all of it over the link, or upload keys and values apart.
    pub over_link: bool,
    pub flash: bool,
    /// False if every query reads its whole cache.
    pub picked: bool,
    /// Each KV head has picks of its own.
    pub by_head: bool,
    pub heads_per_key: i64,
    /// Of a stream.
    pub queries: i64,
    pub streams: i64,
    pub cells: i64,
    /// The cells that a query may see, if its batch is causal; and how many more it may see in this batch.
    pub slots: i64,
    pub more_slots: i64,
    /// Of one gathered cell.
    pub slot_bytes: i64,
    /// Of the batch for which llama.cpp reserved memory; and of one of its streams, if each has nodes of its own.
    pub most_tokens: i64,
    pub stream_tokens: i64,
}

impl Attention {
    fn causal_step(&self, queries: i64) -> i64 {
        divide_up(MIN_SLICE_QUERIES, self.streams).max(divide_up(queries, MAX_SLICES))
    }

    /// A slice must fit where one was reserved, though a stream be alone in its batch, or a non-causal batch have
    /// longer lists.
    fn step(&self) -> i64 {
        if self.by_head {
            return Self { streams: 1, ..*self }.causal_step(self.most_tokens).min(self.stream_tokens);
        } else if self.more_slots == 0 {
            return self.causal_step(self.queries);
        }
        let query_bytes = |slots| divide_up(slots, CELL_PADDING) * CELL_PADDING * self.slot_bytes;
        let most_queries = divide_up(self.most_tokens, self.streams);
        let reserved = self.causal_step(most_queries).min(most_queries) * query_bytes(self.slots);
        let longer_lists = self.more_slots * self.queries * size_of::<i32>() as i64;
        ((reserved - longer_lists) / query_bytes(self.slots + self.more_slots)).max(1)
    }

    fn is_small(&self) -> bool {
        self.queries * self.streams <= MIN_SLICE_QUERIES
    }

    /// The depth from which reading only the picks wins by a wide margin.
    fn sparse_cells(&self) -> i64 {
        GATHER_SPARSITY * divide_up(self.slots, CELL_PADDING) * CELL_PADDING
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_route_attention(attention: Attention) -> Route {
    let Attention { card, forced, flash, picked, by_head, over_link, .. } = attention;
    // A mask for each KV head is made through two in `f32`, and would outgrow the reserved memory even in a shallow cache.
    let any_depth = over_link || by_head;
    let deep = attention.cells >= attention.sparse_cells();
    // Without flash attention, a large batch is never gathered: in a shallow cache it would be dense, and need more
    // memory than gathering had reserved. For that reason too, it is fused at any depth.
    let gathers =
        attention.gathers && picked && (forced || any_depth || deep && (flash || attention.is_small()));
    let fuses_always = card == Card::Timed || forced || picked && !flash;
    let fuses_here = gathers && (card == Card::Counted || attention.is_small());

    if attention.on_cpu && attention.heads_per_key < MIN_CPU_HEADS && !forced {
        Outcome::FewHeads.into()
    } else if attention.fuses && (fuses_always || fuses_here) {
        let dense = attention.sparse_cells() * attention.most_tokens * DENSE_CELL_BYTES;
        Route { scratch: if fuses_always || any_depth { 0 } else { dense }, ..Outcome::Fused.into() }
    } else if gathers {
        Route { step: attention.step(), ..Outcome::Gathered.into() }
    } else if attention.gathers {
        Outcome::DenseIsBetter.into()
    } else {
        Outcome::NoLibrary.into()
    }
}

/// The most pools that are pooled at once, in a cache of that many cells. A cell takes up to 4 KB there.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_pools_at_once(cells: i64, pool_size: i64, budget: i64) -> i64 {
    (budget / 4096).max(cells / MAX_POOL_SLICES) / pool_size.max(1) + 1
}

/// The most slices of one layer, for causal batches of up to `tokens`.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_most_slices(tokens: i64) -> i64 {
    (divide_up(tokens, MIN_SLICE_QUERIES) + 1).clamp(MAX_POOL_SLICES, MAX_SLICES)
}
