//! The types that NCCL moves, and the ways it combines them.

use std::fmt;
use std::marker::PhantomData;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use nccl_sys::{ncclDataType_t, ncclRedOp_t};

mod sealed {
    pub trait Sealed {}
}

/// A type that NCCL can move and reduce. Every bit pattern is a valid value. Sealed.
pub trait Element:
    sealed::Sealed + DeviceRepr + ValidAsZeroBits + Copy + Default + Send + Sync + 'static
{
    /// This type at run time.
    const TYPE: DataType;
}

macro_rules! elements {
    ($($variant:ident $rust:ident $name:literal $c:ident,)*) => {
        /// An [`Element`] type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[doc(alias = "ncclDataType_t")]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($rust), "`")] $variant,)*
        }

        impl DataType {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// Bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$rust>(),)* }
            }

            #[inline]
            pub(crate) const fn raw(self) -> ncclDataType_t {
                match self { $(Self::$variant => ncclDataType_t::$c,)* }
            }
        }

        impl fmt::Display for DataType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)* })
            }
        }

        $(
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const TYPE: DataType = DataType::$variant;
            }
        )*
    };
}

elements! {
    I8 i8 "i8" ncclInt8,
    U8 u8 "u8" ncclUint8,
    I32 i32 "i32" ncclInt32,
    U32 u32 "u32" ncclUint32,
    I64 i64 "i64" ncclInt64,
    U64 u64 "u64" ncclUint64,
    F16 f16 "f16" ncclFloat16,
    F32 f32 "f32" ncclFloat32,
    F64 f64 "f64" ncclFloat64,
    Bf16 bf16 "bf16" ncclBfloat16,
    F8E4M3 F8E4M3 "f8e4m3" ncclFloat8e4m3,
    F8E5M2 F8E5M2 "f8e5m2" ncclFloat8e5m2,
}

/// NCCL's built-in reductions. Integers wrap. Reducing FP8 needs compute capability 9.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ncclRedOp_t")]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The largest value.
    Max,
    /// The smallest value.
    Min,
    /// The sum divided by the number of ranks; integers round towards zero.
    Avg,
}

impl ReduceOp {
    pub(crate) const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];

    #[inline]
    pub(crate) const fn raw(self) -> ncclRedOp_t {
        match self {
            Self::Sum => ncclRedOp_t::ncclSum,
            Self::Prod => ncclRedOp_t::ncclProd,
            Self::Max => ncclRedOp_t::ncclMax,
            Self::Min => ncclRedOp_t::ncclMin,
            Self::Avg => ncclRedOp_t::ncclAvg,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Prod => "prod",
            Self::Max => "max",
            Self::Min => "min",
            Self::Avg => "avg",
        })
    }
}

/// How to combine elements of type `T`: any [`ReduceOp`], or a pre-multiplied sum.
#[derive(Clone, Copy, Debug)]
pub struct Reduction<T> {
    pub(crate) reducer: Reducer,
    element: PhantomData<T>,
}

impl<T: Element> Reduction<T> {
    /// The sum of every rank's input times that rank's own `factor`.
    ///
    /// NCCL has no such kernel for FP8 on a communicator of one rank, and refuses it.
    #[doc(alias = "ncclRedOpCreatePreMulSum", alias = "ncclRedOpDestroy")]
    pub fn pre_mul_sum(factor: T) -> Self {
        let mut bits = 0u64;
        // SAFETY: no element is larger or more strictly aligned than a `u64`, or has padding.
        unsafe { (&raw mut bits).cast::<T>().write(factor) };
        Self {
            reducer: Reducer::PreMulSum(bits),
            element: PhantomData,
        }
    }
}

impl<T> From<ReduceOp> for Reduction<T> {
    #[inline]
    fn from(op: ReduceOp) -> Self {
        Self {
            reducer: Reducer::BuiltIn(op),
            element: PhantomData,
        }
    }
}

/// A [`Reduction`] with its type forgotten.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reducer {
    BuiltIn(ReduceOp),
    /// The factor's bytes come first in memory.
    PreMulSum(u64),
}

impl Reducer {
    #[inline(always)]
    pub(crate) fn scales(self) -> bool {
        matches!(self, Self::BuiltIn(ReduceOp::Avg) | Self::PreMulSum(_))
    }
}
