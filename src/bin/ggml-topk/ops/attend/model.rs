//! The attention of real models.

use super::call::HeadsSpec;
use super::cells::{CellsSpec, ListSpec};
use ggml_topk::{Format, KeyType};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Model {
    /// 128 heads, and keys of 576 whose first 512 are the values
    Deepseek32,
    /// 64 heads with sinks, keys of 512, a quarter of the picks in a quarter of the cells, and a window of 128
    Deepseek4,
    /// 64 heads, keys of 512, pools of 16 cells through a table, and a tail
    Glm5Next,
    /// 16 heads over 2, keys and values of 256, pools of 4 cells through a table, and a tail
    Qwen4,
    /// 64 heads over 4, keys and values of 128, and each KV head's own blocks of 128 cells
    Minimax,
}

/// `k` counts cells.
pub fn specs(
    model: Model,
    key_type: KeyType,
    queries: usize,
    cols: usize,
    k: usize,
) -> (CellsSpec, HeadsSpec) {
    let cells = |k, cols| ListSpec { k, cols, ..ListSpec::default() };
    let blocks = |size: usize| ListSpec { block: Some(size), ..cells(k.div_ceil(size), cols) };
    let pools = |size| [ListSpec { table: true, ..blocks(size) }, cells(size - 1, 256)];
    let window = ListSpec { every_cell: true, visible: true, ..cells(768, 768) };
    let (heads, kv_heads, sizes, lists) = match model {
        Model::Deepseek32 => (128, 1, [576, 512], [cells(k, cols), cells(0, 0)]),
        Model::Deepseek4 => (64, 1, [512, 512], [cells(k.div_ceil(4), cols.div_ceil(4)), window]),
        Model::Glm5Next => (64, 1, [512, 512], pools(16)),
        Model::Qwen4 => (16, 2, [256, 256], pools(4)),
        Model::Minimax => (64, 4, [128, 128], [ListSpec { by_head: true, ..blocks(128) }, cells(0, 0)]),
    };
    let cells = CellsSpec {
        key_type,
        value_type: (kv_heads > 1).then_some(key_type),
        sizes,
        kv_heads,
        queries,
        streams: 1,
        mask_streams: 1,
        lists,
        guarded: false,
        working_set: 0,
    };
    let sinks = matches!(model, Model::Deepseek4);
    (cells, HeadsSpec { heads, formats: [Format::F32; 2], sinks, spread: 1.0 })
}
