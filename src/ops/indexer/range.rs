//! Keeps the CPU's products among the normal numbers. Outside them they overflow, or take a hundred times as long.
//!
//! The host's floating-point mode is not ours to change, so a vector that might leave them is scaled by a power of
//! two instead, with integer arithmetic.

const MAGNITUDE: i32 = i32::MAX;
const ONE: i32 = 1f32.to_bits() as i32;
const INFINITY: i32 = f32::INFINITY.to_bits() as i32;
/// Fifty powers of two, in the bits of a float.
const REACH: i32 = 50 << 23;

// These loops use masks and not conditions, which the compiler would turn into branches.

#[inline(always)]
fn all_ones_if(condition: bool) -> i32 {
    -i32::from(condition)
}

/// The bits of a finite value's magnitude, or else 0.
#[inline(always)]
fn finite_magnitude(value: f32) -> i32 {
    let magnitude = value.to_bits() as i32 & MAGNITUDE;
    magnitude & all_ones_if(magnitude < INFINITY)
}

/// Whether any finite value but zero lies outside 2^-50 to 2^50.
#[inline(always)]
pub fn is_extreme(values: &[f32]) -> bool {
    let (mut below_smallest, mut largest) = (u32::MAX, 0);
    for &value in values {
        below_smallest = below_smallest.min((finite_magnitude(value) - 1) as u32);
        largest = largest.max(finite_magnitude(value));
    }
    below_smallest < (ONE - REACH - 1) as u32 || largest > ONE + REACH
}

/// Brings the largest finite value to between 1 and 2^23, makes those under 2^-50 of it zero, and returns the factor that
/// undoes the scaling.
#[inline(always)]
pub fn normalise(values: &mut [f32]) -> f64 {
    let mut exponents = 0;
    for value in &*values {
        exponents |= value.to_bits() as i32 & INFINITY;
    }
    if exponents == 0 {
        // The bits of subnormal numbers are whole multiples of the least one.
        for value in values {
            *value = ((value.to_bits() as i32 & MAGNITUDE) as f32).copysign(*value);
        }
        return f64::from_bits((1023 - 149) << 52);
    }
    let mut largest = 0;
    for &value in &*values {
        largest = largest.max(finite_magnitude(value));
    }
    let exponent = (unbounded(largest) >> 23) - 127;
    let floor = (unbounded(largest) - REACH).max(unbounded(1));
    for value in values {
        let bits = value.to_bits() as i32;
        let (magnitude, special) = (unbounded(bits & MAGNITUDE), all_ones_if(bits & MAGNITUDE >= INFINITY));
        let scaled = magnitude.wrapping_sub(exponent.wrapping_shl(23) & !special) | bits & !MAGNITUDE;
        *value = f32::from_bits((scaled & all_ones_if(magnitude >= floor)) as u32);
    }
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// The bits that a magnitude would have if exponents went on below the normal numbers.
#[inline(always)]
fn unbounded(magnitude: i32) -> i32 {
    // Converting a subnormal's bits gives it an exponent. The least normal number converts to its own bits.
    let low = magnitude.min(1 << 23);
    (low as f32).to_bits() as i32 - (149 << 23) + (magnitude - low)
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
    fn subnormals_are_scaled_exactly() {
        let given = [1e-40, -1e-45, 0.0, -1.1e-38];
        let mut values = given;
        let factor = normalise(&mut values);
        assert!(!is_extreme(&values), "{values:?}");
        assert_eq!(values.map(|value| narrow(f64::from(value) * factor)), given);
    }

    #[test]
    fn narrowing_rounds_as_a_cast_does() {
        for value in [0.0, 7e-46, 7.1e-46, -1e-40, 1.175_494_3e-38, 1e-37, -1e300] {
            assert_eq!(narrow(value).to_bits(), (value as f32).to_bits(), "{value:e}");
        }
    }
}
