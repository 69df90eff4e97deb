//! Which cells the generated queries see: the mask's terms, and the ways to keep sequences apart in one cache.

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mask {
    /// No mask at all
    Absent,
    /// Zeros
    Open,
    /// The queries are spread evenly over the context, and none sees past itself
    Causal,
    /// Runs hidden from every query, random cells hidden from one, and non-zero terms elsewhere
    Patchy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Apart {
    /// By -inf in the mask
    Mask,
    /// By a row of bits for each query
    Bits,
    /// By a row of bits for each sequence
    Shared,
    /// By starts and lengths, so each sequence has one run
    Starts,
}

/// Each has an even share of a stream's queries, and they take runs of its cells in turn.
#[derive(Clone, Copy, Debug)]
pub struct Sequences {
    pub count: usize,
    pub apart: Apart,
    /// With 0, each cell goes to any of them.
    pub run: usize,
}

impl Sequences {
    pub fn name(&self) -> String {
        let Self { count, apart, run } = *self;
        if count == 1 && apart == Apart::Mask {
            "1".into()
        } else {
            format!("{count}/{run}/{}", crate::output::word(apart))
        }
    }

    pub fn of_query(&self, query: usize, queries: usize) -> usize {
        query * self.count / queries
    }

    pub fn of_cell(&self, cell: usize) -> usize {
        let scrambled = || ((cell as u64).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize;
        cell.checked_div(self.run).unwrap_or_else(scrambled) % self.count
    }
}
