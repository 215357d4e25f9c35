//! Turns an `nccl.h` into Rust: its types and constants, then a `functions!` table.

use bindgen::callbacks::{IntKind, ParseCallbacks};
use bindgen::{BindgenError, Builder, CodegenConfig, EnumVariation, Formatter, RustTarget};

/// All that `nccl.h` needs from its includes, so that no CUDA toolkit or sysroot is needed.
const PRELUDE: &str = "
#define NCCL_OS_LINUX
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
typedef __SIZE_TYPE__ size_t;
typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
";

/// Gives each macro the type of the place where it is used.
#[derive(Debug)]
struct MacroTypes;

impl ParseCallbacks for MacroTypes {
    fn int_macro(&self, name: &str, value: i64) -> Option<IntKind> {
        Some(match name {
            "NCCL_UNIQUE_ID_BYTES" | "NCCL_WIN_REQUIRED_ALIGNMENT" => IntKind::Custom {
                name: "usize",
                is_signed: false,
            },
            _ if i32::try_from(value).is_ok() => IntKind::Int,
            _ if u32::try_from(value).is_ok() => IntKind::UInt,
            _ => IntKind::I64,
        })
    }
}

/// Binds the text of a header. Every function is marked `optional`.
pub fn generate(header: &str) -> Result<String, BindgenError> {
    let lines = header.lines().filter(|l| !l.starts_with("#include"));
    let source = PRELUDE.lines().chain(lines).collect::<Vec<_>>().join("\n");
    let bind = |items| {
        Ok(builder(&source)
            .with_codegen_config(items)
            .generate()?
            .to_string())
    };

    let mut rust: String = bind(CodegenConfig::TYPES | CodegenConfig::VARS)?;
    rust.push_str("functions! {\n");
    for declaration in bind(CodegenConfig::FUNCTIONS)?.split("pub fn ").skip(1) {
        let signature = declaration.split(";\n").next().unwrap_or_default();
        let words = signature.split_whitespace().collect::<Vec<_>>().join(" ");
        let line = words.replace("( ", "(").replace(", )", ")");
        rust.push_str(&format!("    optional fn {line};\n"));
    }
    rust.push_str("}\n");
    Ok(rust)
}

fn builder(source: &str) -> Builder {
    Builder::default()
        .header_contents("nccl.h", source)
        .rust_target(RustTarget::stable(85, 0).unwrap_or_default())
        .use_core()
        .allowlist_item("nccl.*|NCCL_.*|cuda.*")
        .default_enum_style(EnumVariation::NewType {
            is_bitfield: false,
            is_global: false,
        })
        .parse_callbacks(Box::new(MacroTypes))
        .generate_comments(false)
        .formatter(Formatter::Prettyplease)
}
