//! The macro that makes a table of function pointers out of generated signatures.

macro_rules! entry_type {
    (required $function:ty) => { $function };
    (optional $function:ty) => { Option<$function> };
}

macro_rules! entry_value {
    (required $name:ident $found:expr) => {
        $found.ok_or(stringify!($name))?
    };
    (optional $name:ident $found:expr) => {
        $found
    };
}

macro_rules! functions {
    ($($need:ident fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        /// NCCL's host functions, under their C names. Those that a library may lack are `Option`s.
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct Functions {
            $(pub $name: entry_type!($need unsafe extern "C" fn($($argument: $type),*) $(-> $result)?),)*
        }

        impl Functions {
            /// Fails with the name of the first required function that is absent.
            ///
            /// # Safety
            ///
            /// `library` must be an NCCL, and must stay loaded for ever.
            pub(crate) unsafe fn resolve(library: &libloading::Library) -> Result<Self, &'static str> {
                Ok(Self {
                    $($name: entry_value!($need $name {
                        // SAFETY: the field's type comes from NCCL's own declaration of this name.
                        unsafe { library.get(stringify!($name)) }.ok().map(|symbol| *symbol)
                    }),)*
                })
            }
        }
    };
}
