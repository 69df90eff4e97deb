//! Every number of the planners that was fitted by timing.
//!
//! None changes which cells or tokens are selected. Those that divide a row among blocks also choose the order of its
//! sums, and so the last bits of attention's results and of draft's log-probabilities.
//!
//! They are fits to an H100, stated in the device's own terms so that they scale to other cards. `bench/sweep.py`
//! times each one against its neighbours. A *thread* here is one of the largest block that the device allows.

macro_rules! tuning {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr,)+) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct Tuning { $($(#[$doc])* pub $name: $type,)+ }

        impl Tuning {
            pub const H100: Self = Self { $($name: $value,)+ };

            /// For the sweep, with the feature `tuning`: the variable `GGML_TOPK_TUNE_name` replaces that number.
            pub fn current() -> &'static Self {
                static SWEPT: once_cell::sync::Lazy<Tuning> = once_cell::sync::Lazy::new(|| Tuning {
                    $($name: std::env::var(concat!("GGML_TOPK_TUNE_", stringify!($name)))
                        .map_or($value, |text| text.parse().expect(stringify!($name))),)+
                });
                if cfg!(feature = "tuning") { &SWEPT } else { &Self::H100 }
            }
        }
    };
}

tuning! {
    /// `Lanes`: the most cells a lane, for a handful of winners when every row could have an SM.
    lanes_cells_when_idle: u32 = 8,
    /// `Lanes`: the rows of a block.
    lanes_rows: u32 = 4,

    /// `Resident`: the most cells a thread, with a row for most SMs. Longer rows are scanned.
    resident_cells: u32 = 13,
    /// The same when SMs are idle, and a split is the rival.
    resident_cells_when_idle: u32 = 11,
    /// The same when rows share an SM.
    resident_cells_when_crowded: u32 = 4,
    /// The same for a handful of winners, when SMs are idle.
    resident_handful_cells_when_idle: u32 = 7,
    /// The same for a handful of winners, when rows share an SM.
    resident_handful_cells_when_crowded: u32 = 6,
    /// `Resident`: the further cells that each winner allows, since winners cost a scan more.
    resident_cells_per_winner: u32 = 6,
    /// The same when rows share an SM.
    resident_cells_per_winner_when_crowded: u32 = 5,
    /// `Resident`: up to this many cells a thread, a row with its own SM is spread over twice the warps.
    resident_spread_cells: u32 = 4,

    /// `Rows`: the most blocks that share an SM.
    rows_blocks_per_sm: u32 = 4,
    /// `Rows`: the cells that pay for one more thread. It is twice this when blocks share an SM.
    rows_cells_per_thread: u32 = 48,
    /// `Rows`: the winners that pay for one more thread.
    rows_winners_per_thread: u32 = 4,
    /// `Rows`: the buffer's size, over the candidates that are expected.
    rows_buffer_margin: f64 = 1.5,

    /// `Split`: with a handful of winners, it pays while rows are under this share of the SMs.
    split_handful_share: f64 = 0.5,
    /// The same for more winners, in the longest rows.
    split_most_share: f64 = 0.43,
    /// The same in rows of middling length.
    split_share: f64 = 0.28,
    /// The same when a merge has many winners to go through.
    split_share_many_winners: f64 = 0.19,
    /// `Split`: the winners that count as many.
    split_many_winners: u32 = 1024,
    /// `Split`: the cells a thread over which the middling share would grow by all the SMs.
    split_share_growth_cells: f64 = 1000.0,
    /// `Split`: in short rows the share is the cells a thread over this.
    split_short_cells: f64 = 80.0,
    /// The same for a few winners.
    split_short_cells_few: f64 = 96.0,
    /// The same for a handful.
    split_short_cells_handful: f64 = 32.0,
    /// `Split`: over this many winners a thread, the wide path is a rival.
    wide_winners: u32 = 2,
    /// `Split`: the fewest cells a winner, against the wide path.
    split_cells_per_winner: u32 = 9,
    /// `Split`: the most passes, against the wide path, if the parts leave most SMs idle.
    split_idle_passes: u32 = 8,
    /// `Split`: they do if there are this many SMs for each part.
    split_idle_sms: u32 = 5,
    /// `Split`: the most parts in the smallest blocks. Blocks of twice the size may be twice as many.
    split_small_parts: u32 = 32,
    /// `Split`: over this many winners, blocks of half size are at most half as many.
    split_halving_winners: u32 = 512,
    /// `Split`: the standard deviations that a part keeps beyond its share of k.
    split_deviations: f64 = 4.0,
    /// `Split`: the cells that it keeps on top, for a small share.
    split_spare_cells: u32 = 12,
    /// `Split`: the reported cells a thread that the merge can take without slowing.
    merge_affordable_cells: u32 = 4,
    /// `Merge`: the reported cells that pay for one more thread.
    merge_cells_per_thread: u32 = 6,
    /// `Merge`: the columns a thread that pay for one more block to write index order.
    merge_window_cells: u32 = 64,

    /// `Count` and `Write` against `Rows`, in cells scanned: what a winner costs a scan.
    scan_winner_cost: f64 = 40.0,
    /// The same when winners are too dense for the scan's sample.
    scan_dense_winner_cost: f64 = 70.0,
    /// They are that dense under this many cells a winner.
    scan_dense_cells: f64 = 4.5,
    /// What the wide path's launches cost, for each thread.
    wide_launch_cost: f64 = 150.0,
    /// What it pays for each cell of an SM's share.
    wide_cell_cost: f64 = 15.0,
    /// The wide path: the cells a thread that pay for a part.
    wide_part_cells: u32 = 4,
    /// The wide path: past this many parts it takes twice the cells, as every block reads every table.
    wide_cheap_parts: u32 = 64,

    /// `AttendHopper`: what a block costs before its first cell and after its last, and for each key of 576.
    /// Attention's costs are fitted with cold caches, as `bench/sparse` has them.
    attend_hopper_block_ns: f64 = 14000.0,
    attend_hopper_cell_ns: f64 = 28.0,
    /// The same for `AttendWide`.
    attend_wide_block_ns: f64 = 14000.0,
    attend_wide_cell_ns: f64 = 60.0,
    /// The same for a block of 32 heads.
    attend_medium_block_ns: f64 = 6300.0,
    attend_medium_cell_ns: f64 = 62.0,
    /// The same for a block of 16 heads.
    attend_narrow_block_ns: f64 = 5000.0,
    attend_narrow_cell_ns: f64 = 43.0,
    /// The same for a block of one warp.
    attend_one_warp_block_ns: f64 = 9000.0,
    attend_one_warp_cell_ns: f64 = 110.0,
    /// Attention by several warps: shorter rows cost as much as these, since a tile's barriers stay.
    attend_least_row_size: u32 = 400,
    /// Attention: how much more a cell costs if it is not in half precision.
    attend_conversion_factor: f64 = 1.6,
    /// The same on a card with no MMA.
    attend_fma_factor: f64 = 3.3,
    /// Attention: the share of a block's time that each further block on its SM adds.
    attend_sharing: f64 = 0.3,
    /// The same for blocks of one warp.
    attend_one_warp_sharing: f64 = 0.05,
    /// Attention: the reads of each cell from which a quantised cache is first converted whole.
    attend_reads_to_dequantise: u32 = 16,
    /// Attention to a cache in host memory: the queries that pay for one more pass.
    attend_pass_queries: u32 = 16,
    /// Attention: what the launch that combines the KV splits costs.
    attend_combine_ns: f64 = 2000.0,
    /// Attention: how fast the splits' results pass through scratch.
    attend_split_bytes_per_ns: f64 = 2500.0,
    /// Attention: the most live cells that a block lists at once.
    attend_roster_cells: u32 = 1152,
    /// `Order`: the runs that a row's winners are divided into, until they are as long as a block can sort.
    order_runs: u32 = 16,
    /// `Interleave`: the size of a block.
    interleave_threads: u32 = 256,

    /// Draft: up to this many cells a thread, one block is done before a second launch could be.
    logits_unsplit_cells: u32 = 11,
    /// The same for the sampler.
    sample_one_block_cells: u32 = 7,
    /// Sample: the most pairs with which short or many rows stay in one block each.
    sample_one_block_pairs: u32 = 256,
    /// `SampleRows`: the top-k that the scan is sized for, as the host cannot see a row's own.
    sample_usual_k: u32 = 64,
    /// `SampleRows`: the shortlist of a row whose top-k is off.
    sample_open_shortlist: u32 = 128,
    /// `SampleSurvey`: the size of a block, with few pairs.
    sample_survey_threads: u32 = 128,
    /// The same with the most pairs.
    sample_survey_most_threads: u32 = 512,
    /// `SampleSurvey`: the pairs that pay for one more thread, since each block reads all of its row's.
    sample_survey_pairs: u32 = 4,
    /// `SampleDraw`: the groups a warp that pay for one more block.
    sample_draw_groups: u32 = 1,
    /// `SampleDraw`: the share of the SMs that one row may take. The next kernel starts early on the others.
    sample_draw_share: f64 = 0.57,
    /// `SampleDraw`: the size of a block that has an SM to itself.
    sample_draw_threads: u32 = 512,
    /// `SampleDraw`: the most blocks that share an SM.
    sample_draws_per_sm: u32 = 4,
    /// `SampleDraw`: the most tokens that its buffer holds for each thread of its own.
    sample_buffer_tokens: u32 = 12,
    /// `SampleDraw`: the largest top-k whose candidates one block collects alone.
    sample_alone_k: u32 = 56,
    /// `SampleDraw`: the most survivors of min-p that a draw by id sorts into a shortlist.
    sample_few_survivors: u32 = 128,

    /// Indexer: the most waves of scoring blocks.
    indexer_waves: u32 = 8,
    /// Indexer: each further wave counts as one part in this quicker, since masks make blocks uneven.
    indexer_wave_bonus: u32 = 128,
    /// Indexer: the blocks of the portable kernel that share an SM.
    indexer_portable_blocks: u32 = 16,
    /// Indexer: the most panels of a block of `score_many`.
    indexer_panels: u32 = 12,
    /// Indexer: the cycles in which such a block starts.
    indexer_start_cycles: u32 = 3000,
    /// The same for each of its panels.
    indexer_panel_start_cycles: u32 = 600,
    /// Indexer: the cycles in which four warps load their keys.
    indexer_key_cycles: u32 = 500,
    /// The same to multiply them by one panel.
    indexer_panel_cycles: u32 = 700,
    /// Indexer: the most queries of a stream that `score_decode` serves. It has a bit for each, so 32 is the limit.
    indexer_decode_queries: u32 = 8,
    /// Indexer: the most panels that `score_decode` serves.
    indexer_decode_panels: u32 = 4,
    /// Indexer: the most queries of a group whose visible cells are packed into tiles.
    indexer_packed_queries: u32 = 32,
    /// Indexer: over this many scores an SM, a call sifts even if its cap would hold them all.
    indexer_sifted_scores: u64 = 60_000,
    /// Indexer: rows are sifted only from this many cells a thread.
    indexer_sifted_cells: u32 = 48,
    /// Indexer: they must also be this many times as long as their lists.
    indexer_sifted_margin: f64 = 3.0,
}
