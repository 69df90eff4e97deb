//! A call of attention, held to double precision, and one of gather, held to the bit.

use super::cells::{Cells, share_of};
use crate::call::{Buffers, Call, Output, Settings, succeed};
use crate::device::{Buffer, Device};
use crate::input::cache;
use anyhow::{Context, Result, ensure};
use ggml_topk::ffi::{self, ggml_topk_attend_desc, ggml_topk_gather_desc};
use ggml_topk::reference::{self, Attended};
use ggml_topk::{Backend, Format, bf16, f16};
use itertools::{Itertools, izip};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rayon::prelude::*;

/// About how many products the reference computes. Past that, each query has only some of its heads compared.
const VERIFIED_PRODUCTS: usize = 1 << 31;

#[derive(Clone, Copy, Debug)]
pub struct HeadsSpec {
    pub heads: usize,
    /// Of q, and of the result.
    pub formats: [Format; 2],
    pub sinks: bool,
    /// The standard deviation of a logit, for keys of unit variance.
    pub spread: f32,
}

pub struct AttendCall<'a> {
    desc: ggml_topk_attend_desc,
    spec: HeadsSpec,
    q: Vec<f32>,
    sinks: Vec<f32>,
    buffers: Buffers<'a>,
    result: Output<u8>,
    _inputs: Vec<Buffer<'a>>,
}

fn encode(format: Format, numbers: &[f32]) -> Vec<u8> {
    match format {
        Format::F16 => numbers.iter().flat_map(|&number| f16::from_f32(number).to_le_bytes()).collect(),
        Format::Bf16 => numbers.iter().flat_map(|&number| bf16::from_f32(number).to_le_bytes()).collect(),
        _ => bytemuck::cast_slice(numbers).to_vec(),
    }
}

fn decode(format: Format, bytes: &[u8]) -> Vec<f32> {
    match format {
        Format::F16 => bytes.as_chunks().0.iter().map(|&bits| f16::from_le_bytes(bits).into()).collect(),
        Format::Bf16 => bytes.as_chunks().0.iter().map(|&bits| bf16::from_le_bytes(bits).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&bits| f32::from_le_bytes(bits)).collect(),
    }
}

impl<'a> AttendCall<'a> {
    /// Each of the settings' sets of outputs gets its own share of the queries.
    pub fn new(device: &'a dyn Device, cells: &Cells, spec: HeadsSpec, settings: Settings) -> Result<Self> {
        let ([key_size, value_size], [q_format, result_format]) = (cells.spec.sizes, spec.formats);
        let mut q = vec![0.0; cells.spec.rows() * spec.heads * key_size];
        q.par_chunks_mut(key_size).enumerate().for_each(|(head, numbers)| {
            let rng = &mut SmallRng::seed_from_u64(head as u64);
            numbers.fill_with(|| cache::number(false, rng));
        });
        let encoded = encode(q_format, &q);
        let sinks = (0..if spec.sinks { spec.heads } else { 0 })
            .map(|head| (head % 7) as f32 * spec.spread - 1.0)
            .collect_vec();
        let (all, mut inputs) = cells.upload(device)?;
        let (q_buffer, sinks_buffer) = (Buffer::holding(device, &encoded)?, Buffer::holding(device, &sinks)?);
        let strides =
            |bytes: i64| [1, spec.heads, spec.heads * cells.spec.queries].map(|heads| heads as i64 * bytes);
        let mut desc = ggml_topk_attend_desc {
            q_type: q_format as u32,
            result_type: result_format as u32,
            q: q_buffer.at(0, 0).cast(),
            q_strides: strides((key_size * q_format.size()) as i64),
            sinks: if spec.sinks { sinks_buffer.at(0, 0).cast() } else { std::ptr::null() },
            ..ggml_topk_attend_desc::packed(all, spec.heads as i64, spec.spread / (key_size as f32).sqrt())
        };
        inputs.extend([q_buffer, sinks_buffer]);

        let one_turn = ggml_topk_attend_desc { cells: share_of(all, 0, settings.sets), ..desc };
        // SAFETY: all three pointers come from references.
        let query =
            |exec: &_, bytes: &mut _| unsafe { ffi::ggml_topk_attend_scratch_size(&one_turn, exec, bytes) };
        let mut buffers = Buffers::new(device, settings, query)?;
        ensure!(buffers.exec.scratch_size <= 32_000_000, "the scratch is over 32 MB");
        let heads = cells.spec.rows() / settings.sets * spec.heads;
        let result = buffers.output("result", heads, value_size * result_format.size())?;
        desc.result_strides = strides(result.stride());
        Ok(Self { desc, spec, q: decode(q_format, &encoded), sinks, buffers, result, _inputs: inputs })
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        self.buffers.read(self.result)
    }
}

/// The bound of docs/attention.md.
struct Bound {
    scale: f32,
    tensor_cores: bool,
    result_format: Format,
}

impl Bound {
    fn hold(&self, q: &[f32], cells: &[Attended], sink: f32, given: &[f32]) -> Result<()> {
        let exact = reference::attend(q, cells, given.len(), self.scale, sink);
        let magnitude = |cell: &Attended| izip!(q, cell.key).map(|(q, key)| (q * key).abs()).sum::<f32>();
        let logit = self.scale * cells.iter().map(magnitude).fold(0.0, f32::max);
        let value = cells.iter().flat_map(|cell| cell.value).fold(0.0, |most, value| value.abs().max(most));
        let weights = if self.tensor_cores { 5e-4 } else { 2e-5 };
        let last_place = match self.result_format {
            Format::F16 => 2f64.powi(-11),
            Format::Bf16 => 2f64.powi(-8),
            _ => 0.0,
        };
        for (at, (&given, exact)) in given.iter().zip(exact).enumerate() {
            let bound = f64::from(value * (weights + 1e-6 * logit)) + last_place * exact.abs();
            ensure!((f64::from(given) - exact).abs() <= bound, "number {at} is {given}, not {exact}");
        }
        Ok(())
    }
}

impl Call for AttendCall<'_> {
    type Expected = Cells;

    fn buffers(&self) -> &Buffers<'_> {
        &self.buffers
    }

    fn launch(&self, turn: usize) -> Result<()> {
        let cells = share_of(self.desc.cells, turn, self.buffers.settings.sets);
        let q =
            self.desc.q.wrapping_byte_offset((turn as i64 * cells.queries * self.desc.q_strides[1]) as isize);
        let desc = ggml_topk_attend_desc { cells, q, result: self.result.start(turn).cast(), ..self.desc };
        // SAFETY: `self` owns every buffer that the descriptor names.
        succeed(unsafe { ffi::ggml_topk_attend(&desc, &self.buffers.exec) })
    }

    fn compare(&self, cells: &Cells) -> Result<()> {
        let (spec, [key_size, value_size], bytes) = (cells.spec, cells.spec.sizes, self.read()?);
        let group_heads = self.spec.heads / spec.kv_heads;
        let products = spec.rows() * self.spec.heads * spec.slots() * (key_size + value_size);
        let step = products.div_ceil(VERIFIED_PRODUCTS).clamp(1, group_heads);
        // Tensor cores take q and the cache in half precision.
        let tensor_cores = self.buffers.device.backend() != Backend::Cpu;
        let rounded = |numbers: Vec<f32>| {
            if tensor_cores { decode(Format::F16, &encode(Format::F16, &numbers)) } else { numbers }
        };

        let Self { q, sinks, spec: HeadsSpec { formats: [_, result_format], .. }, .. } = self;
        let bound = Bound { scale: self.desc.scale, tensor_cores, result_format: *result_format };
        let groups = bytes.par_chunks(group_heads * value_size * result_format.size()).enumerate();
        groups.try_for_each(|(group, bytes)| {
            let (row, kv_head) = (group / spec.kv_heads, group % spec.kv_heads);
            let live = cells.slots(row, kv_head).into_iter().flatten();
            let rows = live
                .map(|cell| (cells.decode(cell).into_iter().map(rounded).collect_vec(), cell.term))
                .collect_vec();
            let attended = rows.iter().map(|(sides, term)| Attended {
                key: &sides[0],
                value: &sides[sides.len() - 1][..value_size],
                term: term.to_f32(),
            });
            let (attended, given) = (attended.collect_vec(), decode(*result_format, bytes));
            for (head, given) in given.chunks(value_size).enumerate() {
                let place = || format!("row {row}, head {}", kv_head * group_heads + head);
                // The poison is tiny, but not zero.
                let written = given.iter().all(|number| number.is_finite())
                    && given.iter().any(|&number| number != given[0] || number == 0.0);
                ensure!(written, "{} is unwritten or not finite", place());
                if head % step == group % step {
                    let q = rounded(q[(group * group_heads + head) * key_size..][..key_size].to_vec());
                    let sink = sinks.get(kv_head * group_heads + head).copied().unwrap_or(f32::NEG_INFINITY);
                    bound.hold(&q, &attended, sink, given).with_context(place)?;
                }
            }
            Ok(())
        })
    }
}

pub struct GatherCall<'a> {
    desc: ggml_topk_gather_desc,
    buffers: Buffers<'a>,
    /// The mask, the keys and perhaps the values.
    outputs: Vec<Output<u16>>,
    _inputs: Vec<Buffer<'a>>,
}

impl<'a> GatherCall<'a> {
    /// As for `AttendCall`.
    pub fn new(device: &'a dyn Device, cells: &Cells, slots: usize, settings: Settings) -> Result<Self> {
        let (all, inputs) = cells.upload(device)?;
        let desc = ggml_topk_gather_desc::packed(all, slots as i64);
        // SAFETY: all three pointers come from references.
        let query =
            |exec: &_, bytes: &mut _| unsafe { ffi::ggml_topk_gather_scratch_size(&desc, exec, bytes) };
        let mut buffers = Buffers::new(device, Settings { gap: 0, ..settings }, query)?;
        let rows = cells.spec.rows() / settings.sets * cells.spec.kv_heads * slots;
        let sizes = [1].into_iter().chain(cells.spec.sides().map(|side| side.1));
        let outputs = ["mask", "keys", "values"]
            .into_iter()
            .zip(sizes)
            .map(|(name, size)| buffers.output(name, rows, size));
        Ok(Self { desc, outputs: outputs.try_collect()?, buffers, _inputs: inputs })
    }
}

impl Call for GatherCall<'_> {
    type Expected = Cells;

    fn buffers(&self) -> &Buffers<'_> {
        &self.buffers
    }

    fn launch(&self, turn: usize) -> Result<()> {
        let [gathered_mask, gathered_keys, gathered_values] = [0, 1, 2]
            .map(|n| self.outputs.get(n).map_or(std::ptr::null_mut(), |output| output.start(turn).cast()));
        let cells = share_of(self.desc.cells, turn, self.buffers.settings.sets);
        let desc =
            ggml_topk_gather_desc { gathered_keys, gathered_values, gathered_mask, cells, ..self.desc };
        // SAFETY: `self` owns every buffer that the descriptor names.
        succeed(unsafe { ffi::ggml_topk_gather(&desc, &self.buffers.exec) })
    }

    fn compare(&self, cells: &Cells) -> Result<()> {
        let given: Vec<_> = self.outputs.iter().map(|&output| self.buffers.read(output)).try_collect()?;
        let (spec, slots) = (cells.spec, self.desc.slots as usize);
        (0..spec.rows() * spec.kv_heads).into_par_iter().try_for_each(|group| {
            let named = cells
                .slots(group / spec.kv_heads, group % spec.kv_heads)
                .into_iter()
                .pad_using(slots, |_| None);
            for (slot, cell) in named.enumerate() {
                let term = vec![cell.map_or(f32::NEG_INFINITY, |cell| cell.term.into())];
                let rows = cell.map_or_else(
                    || spec.sides().map(|side| vec![0.0; side.1]).collect(),
                    |cell| cells.decode(cell),
                );
                for (given, right) in given.iter().zip([term].into_iter().chain(rows)) {
                    let given = given[(group * slots + slot) * right.len()..]
                        .iter()
                        .map(|&bits| f16::from_bits(bits));
                    ensure!(
                        right.into_iter().zip(given).all(|(right, given)| f16::from_f32(right) == given),
                        "list {group}, slot {slot} is wrong"
                    );
                }
            }
            Ok(())
        })
    }
}
