//! A paged cache gives the bytes of the plain one that its table stands for.

use super::{Problem, on_every_backend};
use crate::random::Random;
use ggml_topk::{Heads, KeyType, Slots, f16};

const PAGE_SIZE: usize = 4;

#[test]
fn attention_and_gather_find_their_cells_through_pages() {
    for (sizes, key_type) in [([576, 512], KeyType::F16), ([128, 128], KeyType::Bf16)] {
        let problem = Problem::new(&mut Random::new(1), key_type, sizes, [2, 4, 20]);
        let count = problem.list().cols.div_ceil(PAGE_SIZE);
        // The pages are in reverse. The entries of the first and the last are out of range, and so clamped.
        let mut table: Vec<_> = (0..count as i32).rev().collect();
        (table[0], table[count - 1]) = (i32::MAX, -5);
        let reverse = |(cache, size): (&Vec<u8>, usize)| {
            let (mut cache, page_bytes) = (cache.clone(), PAGE_SIZE * key_type.row_size(size));
            cache.resize(count * page_bytes, 0xff);
            cache.rchunks(page_bytes).flatten().copied().collect::<Vec<u8>>()
        };
        let caches: Vec<_> = problem.caches.iter().zip(sizes).map(reverse).collect();

        on_every_backend(|backend| {
            let results = [false, true].map(|paged| {
                let mut list = problem.list();
                if paged {
                    (list.keys, list.values) =
                        (&caches[0], list.values.and(caches.last().map(|values| &values[..])));
                    (list.pages, list.page_size, list.page_count) = (Some(&table[..]), PAGE_SIZE, count);
                }
                let (mut result, mut mask) = (vec![0.0f32; 2 * 4 * sizes[1]], [f16::ZERO; 2 * 20]);
                let [mut keys, mut values] = sizes.map(|size| vec![0.0f32; 2 * 20 * size]);
                let to = Slots {
                    slots: 20,
                    keys: &mut keys[..],
                    values: list.values.and(Some(&mut values[..])),
                    mask: &mut mask[..],
                };
                let (attention, lists) = (problem.attention(backend), [list]);
                attention.gather(&lists, to).unwrap();
                attention.attend(&lists, &Heads::<f32>::new(&problem.q, 4, 0.1), &mut result).unwrap();
                (result, keys, values, mask)
            });
            assert!(
                results[0] == results[1] && results[0].1.iter().any(|&number| number != 0.0),
                "{backend}"
            );
        });
    }
}
