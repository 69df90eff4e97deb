//! The fills are also compared with llama.cpp's own in tests/llama/operations.cpp.

use super::Span;
use super::bits::*;
use super::route::*;
use super::settled::*;
use crate::SampleParams;
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::SliceRandom};

fn span<T>(items: &mut [T]) -> Span<T> {
    Span { data: items.as_mut_ptr(), size: items.len() }
}

fn has(row: &[u32], cell: usize) -> bool {
    row[cell / 32] >> (cell % 32) & 1 == 1
}

#[test]
fn a_range_sets_its_cells_alone() {
    for start in 0..=96 {
        for end in start..=96 {
            let mut row = [0x5a5a_5a5a; 3];
            fill_range(&mut row, start..end);
            assert!((0..96).all(|cell| has(&row, cell) == (start..end).contains(&cell)), "{start}..{end}");
        }
    }
}

#[test]
fn a_causal_token_sees_old_cells_and_its_share_of_recent_ones() {
    let mut random = SmallRng::seed_from_u64(1);
    for _ in 0..200 {
        let mut cells: [u64; 2] = random.random();
        let own: Vec<u32> =
            (0..128).filter(|cell| cells[*cell as usize / 64] >> (cell % 64) & 1 == 1).collect();
        let mut recent = own.clone();
        recent.shuffle(&mut random);
        recent.truncate(20);
        let mut tokens = [4, 0, 2].map(|row| CausalToken { row, seen: random.random_range(0..=20) });
        let mut words = [!0u32; 5 * 8];
        let bits = Bits { words: span(&mut words), row_words: 8 };
        assert!(ggml_topk_glue_fill_causal(bits, span(&mut cells), span(&mut recent), span(&mut tokens)));
        for token in &tokens {
            let sees = |cell| own.contains(&cell) && !recent[token.seen..].contains(&cell);
            assert!((0..256).all(|cell| has(&words[token.row * 8..], cell as usize) == sees(cell)));
        }
        assert_eq!(words[8..16], [!0; 8], "another sequence's row stays");
    }
}

#[test]
fn packing_keeps_each_cell_and_refuses_a_bias() {
    let shown = |i: usize| i < 40 || i.is_multiple_of(3) && i > 100;
    let mut mask: Vec<u32> =
        (0..140).map(|i| if shown(i) { 0 } else { f32::NEG_INFINITY.to_bits() }).collect();
    let mut words = [!0u32; 8];
    let pack = |words: &mut [u32], mask: &mut [u32]| {
        ggml_topk_glue_pack(Bits { words: span(words), row_words: 4 }, span(&mut []), span(mask))
    };
    assert!(pack(&mut words, &mut mask));
    for (row, words) in words.chunks(4).enumerate() {
        assert!((0..128).all(|cell| has(words, cell) == (cell < 70 && shown(row * 70 + cell))));
    }
    mask[139] = (-1f32).to_bits();
    assert!(!pack(&mut words, &mut mask));
}

#[test]
fn a_row_has_one_term_or_is_refused() {
    let (mut dense, mut places, mut terms) = ([0u32; 3 * 100], [-1; 3], [9; 3]);
    (dense[70], dense[299]) = (5, 6);
    let mut find = |dense: &mut [u32]| {
        ggml_topk_glue_find_terms(span(dense), span(&mut places), span(&mut terms)).then_some((places, terms))
    };
    assert_eq!(find(&mut dense), Some(([70, 0, 99], [5, 0, 6])));
    dense[200] = 1;
    assert_eq!(find(&mut dense), None);
}

/// A prompt of DeepSeek V4 at 200K, on a card that gathers.
const GATHERED: Attention = Attention {
    card: Card::Timed,
    fuses: false,
    gathers: true,
    forced: false,
    on_cpu: false,
    over_link: false,
    flash: true,
    picked: true,
    by_head: false,
    heads_per_key: 64,
    queries: 512,
    streams: 1,
    cells: 50_000,
    slots: 640,
    more_slots: 0,
    slot_bytes: 1026,
    most_tokens: 512,
    stream_tokens: 0,
};

#[test]
fn attention_takes_the_best_route_that_the_device_has() {
    let outcome = |attention| ggml_topk_glue_route_attention(attention).outcome;
    assert_eq!(ggml_topk_glue_route_attention(GATHERED), Route { step: 32, ..Outcome::Gathered.into() });
    assert_eq!(outcome(Attention { fuses: true, cells: 256, ..GATHERED }), Outcome::Fused);
    assert_eq!(outcome(Attention { gathers: false, ..GATHERED }), Outcome::NoLibrary);
    assert_eq!(outcome(Attention { cells: 3071, ..GATHERED }), Outcome::DenseIsBetter);
    assert_eq!(outcome(Attention { cells: 3071, forced: true, ..GATHERED }), Outcome::Gathered);
    assert_eq!(outcome(Attention { cells: 256, over_link: true, ..GATHERED }), Outcome::Gathered);
    assert_eq!(outcome(Attention { flash: false, ..GATHERED }), Outcome::DenseIsBetter);
    assert_eq!(outcome(Attention { flash: false, queries: 32, ..GATHERED }), Outcome::Gathered);
    assert_eq!(
        outcome(Attention { fuses: true, on_cpu: true, heads_per_key: 4, ..GATHERED }),
        Outcome::FewHeads
    );
}

#[test]
fn a_card_that_nobody_has_timed_fuses_only_where_the_count_says_so() {
    let route = ggml_topk_glue_route_attention;
    let counted = Attention { card: Card::Counted, fuses: true, ..GATHERED };
    assert_eq!(route(counted), Route { scratch: 3072 * 512 * 6, ..Outcome::Fused.into() });
    assert_eq!(route(Attention { cells: 256, by_head: true, ..counted }), Outcome::Fused.into());
    assert_eq!(route(Attention { cells: 3071, ..counted }), Outcome::DenseIsBetter.into());
    assert_eq!(route(Attention { picked: false, ..counted }), Outcome::DenseIsBetter.into());
    assert_eq!(route(Attention { cells: 256, over_link: true, ..counted }), Outcome::Fused.into());
    assert_eq!(route(Attention { cells: 256, flash: false, ..counted }), Outcome::Fused.into());

    let fma = Attention { card: Card::Fma, ..counted };
    assert_eq!(route(fma).outcome, Outcome::Gathered);
    assert_eq!(route(Attention { queries: 32, ..fma }).outcome, Outcome::Fused);
    assert_eq!(route(Attention { forced: true, ..fma }).outcome, Outcome::Fused);
}

#[test]
fn a_lone_stream_of_blocks_is_sliced_as_the_reserved_ones_were() {
    for (most_tokens, streams, step) in [(512, 4, 32), (2048, 4, 64), (512, 32, 16)] {
        let stream_tokens = most_tokens / streams;
        for (queries, streams) in [(stream_tokens, streams), (most_tokens, 1)] {
            let blocks =
                Attention { by_head: true, queries, streams, most_tokens, stream_tokens, ..GATHERED };
            assert_eq!(ggml_topk_glue_route_attention(blocks).step, step);
        }
    }
}

#[test]
fn a_non_causal_slice_fits_where_a_causal_one_was_reserved() {
    for most_tokens in [64, 512, 2048] {
        let step = |queries, more_slots| {
            ggml_topk_glue_route_attention(Attention { queries, more_slots, most_tokens, ..GATHERED }).step
        };
        for queries in 1..=most_tokens {
            let slots = (640 + queries + 255) / 256 * 256;
            assert!(
                step(queries, queries) * slots * 1026 + 4 * queries * queries
                    <= step(most_tokens, 0) * 768 * 1026
            );
        }
    }
}

#[test]
fn slices_of_scores_fit_their_budget_and_their_number() {
    let step = |rows, row_bytes| ggml_topk_glue_slice_rows(rows, 32, row_bytes, 32_000_000);
    assert_eq!([step(512, 800_000), step(512, 4_000_000), step(4096, 800_000)], [40, 32, 128]);
}

/// What llama.cpp's cuts leave of `logits`, which are sorted.
fn survivors(cuts: SampleParams, logits: &[f32]) -> usize {
    let top = &logits[..if cuts.top_k > 0 { logits.len().min(cuts.top_k as usize) } else { logits.len() }];
    let mass = |count: usize| top[..count].iter().map(|logit| f64::from(logit - top[0]).exp()).sum::<f64>();
    let top_p = (1..top.len())
        .find(|&count| cuts.top_p < 1.0 && mass(count) >= f64::from(cuts.top_p) * mass(top.len()));
    let min_p = top.iter().filter(|&&logit| logit >= top[0] + cuts.min_p.ln()).count();
    top_p.unwrap_or(top.len()).min(min_p).max(cuts.min_keep as usize).min(top.len())
}

#[test]
fn a_settled_search_leaves_what_the_whole_one_would() {
    let mut random = SmallRng::seed_from_u64(2);
    let mut early = 0;
    for _ in 0..20_000 {
        let spread = random.random_range(1.0..60.0);
        let mut logits: Vec<f32> = (0..30).map(|_| random.random_range(0.0..spread)).collect();
        logits.sort_by(|a, b| b.total_cmp(a));
        let cuts = SampleParams {
            top_k: [0, 5, 20, 40][random.random_range(0..4)],
            top_p: [1.0, 0.95, 0.5][random.random_range(0..3)],
            min_p: [0.0, 0.05][random.random_range(0..2)],
            min_keep: [0, 0, 4][random.random_range(0..3)],
            ..SampleParams::default()
        };
        let found = random.random_range(1..20);
        if ggml_topk_glue_is_settled(&cuts, span(&mut logits[..found]), 30 - found, logits[found]) {
            // The unseen tokens are all legal, or all as good as the bound allows.
            let bounded: Vec<f32> = (0..30).map(|i| logits[i.min(found)]).collect();
            assert_eq!(
                [survivors(cuts, &logits), survivors(cuts, &bounded)],
                [survivors(cuts, &logits[..found]); 2]
            );
            early += usize::from(cuts.top_k == 0 || found < cuts.top_k as usize);
        }
    }
    assert!(early > 4000, "only {early} searches stopped by their bound");
}
