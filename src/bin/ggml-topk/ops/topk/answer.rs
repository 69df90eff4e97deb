//! The right winners of a row, and an exact comparison with them.

use crate::input::Matrix;
use anyhow::{Result, bail, ensure};
use ggml_topk::Order;
use rayon::prelude::*;

/// The right indices of one row.
pub struct Answer {
    by_value: Vec<i32>,
    by_index: Vec<i32>,
}

impl Answer {
    /// From the reference's sort.
    pub fn by_sorting(row: &[f32], k: usize) -> Self {
        Self::new(ggml_topk::reference::top_k(row, k, Order::Value))
    }

    /// The same in linear time, by comparing floats: it shares no code with any backend.
    /// Each of the `cells` is a value and its index.
    pub fn by_partition(cells: impl Iterator<Item = (f32, i32)>, k: usize) -> Self {
        let better_first = |a: &(f32, i32), b: &(f32, i32)| {
            b.0.partial_cmp(&a.0).unwrap_or_else(|| a.0.is_nan().cmp(&b.0.is_nan())).then(a.1.cmp(&b.1))
        };
        let mut cells: Vec<(f32, i32)> = cells.collect();
        if k < cells.len() {
            cells.select_nth_unstable_by(k, better_first);
            cells.truncate(k);
        }
        cells.sort_unstable_by(better_first);
        Self::new(cells.iter().map(|cell| cell.1).chain(std::iter::repeat(-1)).take(k).collect())
    }

    fn new(by_value: Vec<i32>) -> Self {
        Self { by_index: ascending(&by_value), by_value }
    }

    /// For a result in which the winners that are not `kept` have become -1.
    pub fn compare_kept(&self, given: &[i32], order: Order, kept: impl Fn(i32) -> bool) -> Result<()> {
        let right = if order == Order::Value { &self.by_value } else { &self.by_index };
        let right: Vec<i32> = right.iter().map(|&index| if kept(index) { index } else { -1 }).collect();
        Self::new(right.clone()).compare(&ascending(given), Order::Index)?;
        ensure!(order == Order::Any || given == right, "the slots are out of order");
        Ok(())
    }

    fn compare(&self, given: &[i32], order: Order) -> Result<()> {
        let right = if order == Order::Value { &self.by_value } else { &self.by_index };
        if given == right {
            return Ok(());
        }
        let sorted = ascending(given);
        if sorted != self.by_index {
            let lacking = |all: &[i32], from: &[i32]| -> Vec<i32> {
                let has = |index: i32| from.binary_search_by_key(&(index as u32), |&i| i as u32).is_ok();
                all.iter().copied().filter(|&index| !has(index)).collect()
            };
            let unwritten = given.iter().filter(|&&index| index < -1).count();
            let repeated = sorted.windows(2).filter(|pair| pair[0] >= 0 && pair[0] == pair[1]).count();
            let some = |all: Vec<i32>| format!("{} {:?}", all.len(), &all[..all.len().min(4)]);
            let missing = some(lacking(&self.by_value, &sorted));
            let extra = some(lacking(given, &self.by_index));
            bail!("missing {missing}, extra {extra}, repeated {repeated}, unwritten {unwritten}");
        }
        // Any order will do for the winners, but the padding still comes last.
        let differs = |(&a, &b): (&i32, &i32)| if order == Order::Any { (a < 0) != (b < 0) } else { a != b };
        match given.iter().zip(right).position(differs) {
            Some(slot) => bail!("out of order: slot {slot} holds {}, not {}", given[slot], right[slot]),
            None => Ok(()),
        }
    }
}

/// Index order, with the padding last.
fn ascending(indices: &[i32]) -> Vec<i32> {
    let mut sorted = indices.to_vec();
    sorted.sort_unstable_by_key(|&index| index as u32);
    sorted
}

/// Fails unless the `values` that there are have the bits of the cells that `indices` name.
pub fn compare_values(indices: &[i32], values: &[i32], cell: impl Fn(usize) -> f32) -> Result<()> {
    for (slot, (&index, &bits)) in indices.iter().zip(values).enumerate() {
        let (value, right) =
            (f32::from_bits(bits as u32), usize::try_from(index).map_or(f32::NEG_INFINITY, &cell));
        let same = value.to_bits() == right.to_bits() || value.is_nan() && right.is_nan();
        ensure!(same, "slot {slot} (index {index}) has the value {value:e}, not {right:e}");
    }
    Ok(())
}

/// Fails with the first wrong row of `input`. Every set of outputs in a call's `results` must be right.
pub fn compare(input: &Matrix, answers: &[&Answer], order: Order, results: &[Vec<i32>]) -> Result<()> {
    let Some(k) = answers.first().map(|answer| answer.by_value.len()) else { return Ok(()) };
    let check_row = |n: usize, indices: &[i32]| {
        let (row, values) = (n % answers.len(), results.get(1).map_or(&[][..], |values| &values[n * k..]));
        answers[row].compare(indices, order)?;
        compare_values(indices, values, |col| input.get(row, col))
    };
    let rows = results[0].par_chunks(k).enumerate().with_min_len(4096usize.div_ceil(k));
    let wrong: Vec<_> = rows.filter_map(|(n, indices)| Some((n, check_row(n, indices).err()?))).collect();
    let Some((n, error)) = wrong.first() else { return Ok(()) };
    let (row, output, all) = (n % answers.len(), n / answers.len(), results[0].len() / k);
    bail!("{} of {all} rows are wrong; row {row} of output {output}: {error}", wrong.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::Layout;
    use ggml_topk::Format;

    #[test]
    fn each_kind_of_wrong_result_is_named() {
        let row = [1.0, -0.0, 2.0, 0.0, f32::NAN];
        let input = Matrix::new(Format::F32, Layout::packed(1, 5), |_| row.map(f32::to_bits).into_iter());
        for (length, order, indices, values, complaint) in [
            (5, Order::Any, [1, 2, 0], Some([-0.0, 2.0, 1.0]), None),
            (2, Order::Any, [1, 0, -1], Some([-0.0, 1.0, f32::NEG_INFINITY]), None),
            (5, Order::Any, [3, 2, 0], None, Some("missing 1 [1], extra 1 [3]")),
            (5, Order::Any, [2, 2, 0], None, Some("repeated 1")),
            (5, Order::Any, [2, -9, 0], None, Some("unwritten 1")),
            (2, Order::Any, [-1, 0, 1], None, Some("slot 0 holds -1")),
            (5, Order::Value, [0, 1, 2], None, Some("slot 0 holds 0, not 2")),
            (5, Order::Index, [2, 0, 1], None, Some("slot 0 holds 2, not 0")),
            (5, Order::Index, [0, 1, 2], Some([1.0, 0.0, 2.0]), Some("the value 0e0, not -0e0")),
        ] {
            let mut results = vec![indices.to_vec()];
            results.extend(values.map(|values: [f32; 3]| bytemuck::cast_slice(&values).to_vec()));
            let cells = row[..length].iter().copied().zip(0..);
            for answer in [Answer::by_sorting(&row[..length], 3), Answer::by_partition(cells, 3)] {
                let error = compare(&input, &[&answer], order, &results).err().map(|error| error.to_string());
                assert_eq!(error.is_some(), complaint.is_some(), "{indices:?}: {error:?}");
                assert!(
                    error.iter().zip(complaint).all(|(error, complaint)| error.contains(complaint)),
                    "{error:?}"
                );
            }
        }
    }
}
