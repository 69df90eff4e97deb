//! Rows that start past their first column, on every backend that runs on the host.

#[path = "support/random.rs"]
mod random;

use ggml_topk::{Algo, Backend, Order, TopK, f16, is_built, reference};
use random::{Random, seeds};

#[test]
fn only_the_cells_from_a_start_compete_and_indices_stay_absolute() {
    for seed in seeds(60) {
        let random = &mut Random::new(seed);
        let (rows, cols) = (random.pick(&[1, 3, 9]), random.pick(&[40, 900, 12_000]));
        let (k, order) = (random.size(cols.min(4000)), random.pick(&[Order::Value, Order::Index]));
        let cells: Vec<f32> = (0..rows * cols).map(|_| random.below(999) as f32).collect();
        let halves: Vec<f16> = cells.iter().copied().map(f16::from_f32).collect();
        let entry = |random: &mut Random| {
            [i32::MIN, i32::MAX].get(random.below(12)).copied().unwrap_or(random.below(cols) as i32)
        };
        let [starts, lengths] = [(); 2].map(|()| (0..rows).map(|_| entry(random)).collect::<Vec<_>>());
        let lengths = (seed % 3 > 0).then_some(&lengths[..]);

        let winners = cells.chunks(cols).enumerate().flat_map(|(row, cells)| {
            let start = cols.min(starts[row].max(0) as usize);
            let end = lengths.map_or(cols, |lengths| cols.min(start + lengths[row].max(0) as usize));
            reference::top_k(&cells[start..end], k, order).into_iter().map(
                move |index| match usize::try_from(index) {
                    Ok(at) => ((start + at) as i32, cells[start + at]),
                    Err(_) => (-1, f32::NEG_INFINITY),
                },
            )
        });
        let right: (Vec<_>, Vec<_>) = winners.unzip();
        let emulator = (
            random.pick(&[Backend::Emu32, Backend::Emu64]),
            random.pick(&[Algo::Radix, Algo::Radix, Algo::Argsort]),
        );
        for (backend, algo) in [(Backend::Cpu, Algo::Auto), emulator]
            .into_iter()
            .filter(|&(backend, algo)| is_built(backend, algo))
        {
            let top = TopK::new(rows, cols, k).order(order).backend(backend).algo(algo);
            let mut given = (vec![-7; rows * k], vec![f32::NAN; rows * k]);
            match seed % 2 {
                0 => top.select_from(&cells, Some(&starts), lengths, &mut given.0, Some(&mut given.1)),
                _ => top.select_from(&halves, Some(&starts), lengths, &mut given.0, Some(&mut given.1)),
            }
            .unwrap();
            assert!(given == right, "seed {seed}: {top:?}");
        }
    }
}
