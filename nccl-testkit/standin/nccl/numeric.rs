//! Reductions on every NCCL type. Like NCCL, they round to the element type after each step.

/// Defines [`Type`] with NCCL's numbering, and `with_element!`, which picks a function's element type.
macro_rules! types {
    ($($name:ident: $element:ty),*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Type { $($name),* }

        const TYPES: &[Type] = &[$(Type::$name),*];

        macro_rules! with_element {
            ($kind:expr, $function:ident $arguments:tt) => {
                match $kind { $(Type::$name => $function::<$element> $arguments),* }
            };
        }
    };
}

types! {
    I8: i8, U8: u8, I32: i32, U32: u32, I64: i64, U64: u64,
    F16: Half, F32: f32, F64: f64, Bf16: Brain, E4m3: E4m3, E5m2: E5m2
}

#[derive(Clone, Copy, PartialEq)]
pub enum Combine {
    Sum,
    Product,
    Max,
    Min,
}

impl Type {
    pub fn from_code(code: i32) -> Option<Self> {
        TYPES.get(usize::try_from(code).ok()?).copied()
    }

    pub fn size(self) -> usize {
        with_element!(self, size_of())
    }

    pub fn is_integer(self) -> bool {
        (self as u8) < Self::F16 as u8
    }

    pub fn is_fp8(self) -> bool {
        matches!(self, Self::E4m3 | Self::E5m2)
    }

    /// Combines `other` into `total`, as far as the shorter one goes.
    pub fn combine(self, how: Combine, total: &mut [u8], other: &[u8]) {
        with_element!(self, combine(how, total, other));
    }

    /// Multiplies every element by the one in `factor`.
    pub fn scale(self, elements: &mut [u8], factor: &[u8]) {
        with_element!(self, scale(elements, factor));
    }

    pub fn divide(self, elements: &mut [u8], divisor: usize) {
        with_element!(self, divide(elements, divisor));
    }

    /// The bytes of 1/n.
    pub fn reciprocal(self, n: usize) -> Vec<u8> {
        with_element!(self, reciprocal(n))
    }
}

trait Element: Copy {
    const ONE: Self;
    fn load(bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
    fn with(self, how: Combine, other: Self) -> Self;
    fn over(self, divisor: usize) -> Self;
}

fn combine<T: Element>(how: Combine, total: &mut [u8], other: &[u8]) {
    let pairs = total
        .chunks_exact_mut(size_of::<T>())
        .zip(other.chunks_exact(size_of::<T>()));
    match how {
        // Its own loop, so that the common case is vectorised.
        Combine::Sum => pairs.for_each(|(a, b)| T::load(a).with(Combine::Sum, T::load(b)).store(a)),
        _ => pairs.for_each(|(a, b)| T::load(a).with(how, T::load(b)).store(a)),
    }
}

fn scale<T: Element>(elements: &mut [u8], factor: &[u8]) {
    let factor = T::load(factor);
    elements
        .chunks_exact_mut(size_of::<T>())
        .for_each(|a| T::load(a).with(Combine::Product, factor).store(a));
}

fn divide<T: Element>(elements: &mut [u8], divisor: usize) {
    elements
        .chunks_exact_mut(size_of::<T>())
        .for_each(|a| T::load(a).over(divisor).store(a));
}

fn reciprocal<T: Element>(n: usize) -> Vec<u8> {
    let mut bytes = vec![0; size_of::<T>()];
    T::ONE.over(n).store(&mut bytes);
    bytes
}

macro_rules! native {
    ($($element:ty),*: $add:expr, $multiply:expr, $wide:ty) => {$(
        impl Element for $element {
            const ONE: Self = 1 as Self;
            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().expect("one element"))
            }
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
            fn with(self, how: Combine, other: Self) -> Self {
                match how {
                    Combine::Sum => $add(self, other),
                    Combine::Product => $multiply(self, other),
                    Combine::Max => self.max(other),
                    Combine::Min => self.min(other),
                }
            }
            fn over(self, divisor: usize) -> Self {
                (self as $wide / divisor as $wide) as Self
            }
        }
    )*};
}

native!(i8, u8, i32, u32, i64, u64: Self::wrapping_add, Self::wrapping_mul, i128);
native!(f32, f64: std::ops::Add::add, std::ops::Mul::mul, f64);

/// A floating-point format narrower than `f32`.
struct Format {
    exponent: u32,
    mantissa: u32,
    /// The bits of the largest finite value. Infinity, if the format has one, comes next.
    largest: u32,
    has_infinity: bool,
    /// NCCL converts to FP8 with saturation, of infinities too.
    saturates: bool,
}

impl Format {
    const fn sign(&self) -> u32 {
        1 << (self.exponent + self.mantissa)
    }

    /// What to add to this format's exponent to get that of `f32`.
    const fn rebias(&self) -> u32 {
        128 - (1 << (self.exponent - 1))
    }

    /// The distance between subnormal values.
    fn quantum(&self) -> f64 {
        f64::from_bits(u64::from(1023 - 126 + self.rebias() - self.mantissa) << 52)
    }

    #[inline(always)]
    fn widen(&self, bits: u32) -> f32 {
        let magnitude = bits & (self.sign() - 1);
        let value = if magnitude > self.largest {
            if self.has_infinity && magnitude == self.largest + 1 {
                f32::INFINITY
            } else {
                f32::NAN
            }
        } else if magnitude >> self.mantissa == 0 {
            (f64::from(magnitude) * self.quantum()) as f32
        } else {
            f32::from_bits((magnitude << (23 - self.mantissa)) + (self.rebias() << 23))
        };
        f32::from_bits(value.to_bits() | u32::from(bits & self.sign() != 0) << 31)
    }

    /// Rounds to the nearest value, and to the even one in a tie.
    #[inline(always)]
    fn narrow(&self, value: f32) -> u32 {
        if value.is_nan() {
            return self.sign() - 1;
        }
        let bits = value.abs().to_bits();
        let magnitude = if bits >> 23 <= self.rebias() {
            (f64::from(value.abs()) / self.quantum()).round_ties_even() as u32
        } else {
            let (bits, dropped) = (bits - (self.rebias() << 23), 23 - self.mantissa);
            (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
        };
        magnitude.min(self.largest + u32::from(!self.saturates))
            | (u32::from(value.is_sign_negative()) * self.sign())
    }
}

macro_rules! narrow {
    ($name:ident($bits:ty), $exponent:literal, $mantissa:literal, $largest:literal, $has_infinity:literal) => {
        #[derive(Clone, Copy)]
        struct $name($bits);

        impl $name {
            const FORMAT: Format = Format {
                exponent: $exponent,
                mantissa: $mantissa,
                largest: $largest,
                has_infinity: $has_infinity,
                saturates: <$bits>::BITS == 8,
            };
        }

        impl Element for $name {
            const ONE: Self = Self(((1 << ($exponent - 1)) - 1) << $mantissa);
            fn load(bytes: &[u8]) -> Self {
                Self(<$bits>::from_ne_bytes(
                    bytes.try_into().expect("one element"),
                ))
            }
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.0.to_ne_bytes());
            }
            fn with(self, how: Combine, other: Self) -> Self {
                let (a, b) = (
                    Self::FORMAT.widen(self.0.into()),
                    Self::FORMAT.widen(other.0.into()),
                );
                Self(Self::FORMAT.narrow(a.with(how, b)) as $bits)
            }
            fn over(self, divisor: usize) -> Self {
                Self(Self::FORMAT.narrow(Self::FORMAT.widen(self.0.into()).over(divisor)) as $bits)
            }
        }
    };
}

narrow!(Half(u16), 5, 10, 0x7bff, true);
narrow!(Brain(u16), 8, 7, 0x7f7f, true);
narrow!(E4m3(u8), 4, 3, 0x7e, false);
narrow!(E5m2(u8), 5, 2, 0x7b, true);

#[cfg(test)]
mod tests {
    use float8::{F8E4M3, F8E5M2};
    use half::{bf16, f16};

    use super::*;

    /// Compares every value, and every tie with its two neighbours, against an independent crate.
    fn agrees(format: &Format, widen: fn(u32) -> f32, narrow: fn(f32) -> u32) {
        for bits in (0..=format.largest).flat_map(|bits| [bits, bits | format.sign()]) {
            let value = format.widen(bits);
            assert_eq!(value.to_bits(), widen(bits).to_bits(), "{bits:#x}");
            assert_eq!(format.narrow(value), bits);
            if bits & !format.sign() < format.largest {
                let tie = value / 2.0 + format.widen(bits + 1) / 2.0;
                for near in [tie.next_down(), tie, tie.next_up()] {
                    assert_eq!(format.narrow(near), narrow(near), "{near:e}");
                }
            }
        }
        assert!(format.widen(format.narrow(f32::NAN)).is_nan());
    }

    #[test]
    fn narrow_floats_round_as_other_implementations_do() {
        agrees(
            &Half::FORMAT,
            |b| f16::from_bits(b as u16).to_f32(),
            |v| f16::from_f32(v).to_bits().into(),
        );
        agrees(
            &Brain::FORMAT,
            |b| bf16::from_bits(b as u16).to_f32(),
            |v| bf16::from_f32(v).to_bits().into(),
        );
        agrees(
            &E4m3::FORMAT,
            |b| F8E4M3::from_bits(b as u8).to_f32(),
            |v| F8E4M3::from_f32(v).to_bits().into(),
        );
        agrees(
            &E5m2::FORMAT,
            |b| F8E5M2::from_bits(b as u8).to_f32(),
            |v| F8E5M2::from_f32(v).to_bits().into(),
        );
    }

    #[test]
    fn sixteen_bits_overflow_and_eight_saturate() {
        let rounded = |format: Format, value| format.widen(format.narrow(value));
        assert_eq!(rounded(Half::FORMAT, 65520.0), f32::INFINITY);
        assert_eq!(rounded(Brain::FORMAT, f32::NEG_INFINITY), f32::NEG_INFINITY);
        assert_eq!(rounded(E4m3::FORMAT, -1e9), -448.0);
        assert_eq!(rounded(E5m2::FORMAT, f32::INFINITY), 57344.0);
    }

    #[test]
    fn integers_wrap_and_divide_towards_zero() {
        let mut total = [200, -7i8 as u8];
        Type::U8.combine(Combine::Sum, &mut total, &[100]);
        Type::I8.divide(&mut total, 2);
        assert_eq!(total, [22, -3i8 as u8]);
    }
}
