//! Keeps the CPU's products among the normal numbers. Outside them they overflow, or take a hundred times as long.
//!
//! The host's floating-point mode is not ours to change, so a vector that might leave them is scaled by a power of
//! two instead, with integer arithmetic.

const MAGNITUDE: u32 = 0x7fff_ffff;
const ONE: i32 = 1f32.to_bits() as i32;
const INFINITY: u32 = f32::INFINITY.to_bits();
/// Fifty powers of two, in the bits of a float.
const REACH: i32 = 50 << 23;

/// Whether any value but zero lies outside 2^-50 to 2^50.
#[inline(always)]
pub fn is_extreme(values: &[f32]) -> bool {
    let outside = |bits: u32| (bits != 0) & (bits.wrapping_sub((ONE - REACH) as u32) > 2 * REACH as u32);
    values.iter().fold(0, |any, value| any | u32::from(outside(value.to_bits() & MAGNITUDE))) != 0
}

/// Brings the largest finite value to between 1 and 2, makes those under 2^-50 of it zero, and returns the factor that
/// undoes the scaling.
#[inline(always)]
pub fn normalise(values: &mut [f32]) -> f64 {
    let finite = |bits: u32| if bits < INFINITY { bits } else { 0 };
    let largest = values.iter().fold(0, |largest, value| largest.max(finite(value.to_bits() & MAGNITUDE)));
    let exponent = (unbounded(largest) >> 23) - 127;
    let floor = unbounded(largest).saturating_sub(REACH);
    for value in values {
        let (bits, magnitude) = (value.to_bits(), value.to_bits() & MAGNITUDE);
        let scaled = unbounded(magnitude).wrapping_sub(exponent.wrapping_shl(23)) as u32 | bits & !MAGNITUDE;
        let kept = if (magnitude != 0) & (unbounded(magnitude) >= floor) { scaled } else { 0 };
        *value = f32::from_bits(if magnitude < INFINITY { kept } else { bits });
    }
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// The bits that a magnitude would have if exponents went on below the normal numbers.
#[inline(always)]
fn unbounded(magnitude: u32) -> i32 {
    if magnitude < 1 << 23 {
        (magnitude as i32 as f32).to_bits() as i32 - (149 << 23)
    } else {
        magnitude as i32
    }
}

/// `value as f32`, without a slow step for a subnormal result.
#[inline(always)]
pub fn narrow(value: f64) -> f32 {
    // The last place of this number is that of a subnormal `f32`, so adding it rounds the value into its low bits.
    const CARRIER: f64 = f64::from_bits((1023 + 52 - 149) << 52);
    if value.abs() < f32::MIN_POSITIVE.into() {
        let magnitude = (value.abs() + CARRIER).to_bits() as u32;
        return f32::from_bits(magnitude | u32::from(value < 0.0) << 31);
    }
    value as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scaling_loses_only_what_is_negligible() {
        for largest in [f32::MAX, 1e20, 1.0, 1e-30, 1e-40, 3e-45, 0.0] {
            let given = [-largest, largest / 3.0, largest * 1e-10, 0.0, largest * 1e-20, f32::INFINITY];
            let mut values = given;
            let factor = normalise(&mut values);
            assert!(!is_extreme(&values[..5]), "{values:?}");
            let expected = [given[0], given[1], given[2], 0.0, 0.0, given[5]];
            assert_eq!(values.map(|value| narrow(f64::from(value) * factor)), expected);
        }
    }

    #[test]
    fn narrowing_rounds_as_a_cast_does() {
        for value in [0.0, 7e-46, 7.1e-46, -1e-40, 1.175_494_3e-38, 1e-37, -1e300] {
            assert_eq!(narrow(value).to_bits(), (value as f32).to_bits(), "{value:e}");
        }
    }
}
