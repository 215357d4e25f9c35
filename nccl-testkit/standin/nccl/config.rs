//! The versioned configuration structs.

use std::ffi::c_char;
use std::sync::Mutex;

use super::{ENCRYPTION, bootstrap, invalid, since};
use crate::ffi::{Code, In, Status, lock};
use crate::settings::{settings, var};

const API_MAGIC: u32 = 0xcafe_beef;
const UNSET: i32 = i32::MIN;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Header {
    size: usize,
    pub magic: u32,
    version: u32,
}

/// The fields that `ncclConfig_t` has had since before 2.28.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawConfig {
    header: Header,
    blocking: i32,
    cluster_size: i32,
    min_ctas: i32,
    max_ctas: i32,
    net_name: In<c_char>,
    split_share: i32,
}

#[derive(Clone)]
pub struct Config {
    pub blocking: bool,
    net_name: Option<String>,
}

impl Config {
    /// The variables win over the struct, as in NCCL.
    pub fn parse(raw: In<RawConfig>) -> Result<Self, Code> {
        let mut config = Self {
            blocking: true,
            net_name: None,
        };
        if let Some(raw) = raw.get() {
            if raw.header.magic != API_MAGIC {
                return Err(invalid(
                    "ncclConfig_t argument not initialized via NCCL_CONFIG_INITIALIZER",
                ));
            }
            for (name, value, most) in [
                ("blocking", raw.blocking, 1),
                ("cgaClusterSize", raw.cluster_size, i32::MAX),
                ("splitShare", raw.split_share, 1),
            ] {
                if value != UNSET && !(0..=most).contains(&value) {
                    return Err(invalid(&format!(
                        "Invalid config {name} attribute value {value}"
                    )));
                }
            }
            let (min, max) = (raw.min_ctas, raw.max_ctas);
            if [min, max].iter().any(|&n| n != UNSET && n <= 0) || (max != UNSET && min > max) {
                return Err(invalid(&format!(
                    "Invalid config min/max channels attribute value {min}/{max}"
                )));
            }
            config = Self {
                blocking: raw.blocking != 0,
                net_name: raw.net_name.text(),
            };
        }
        if let Some(value @ ("0" | "1")) = var("NCCL_COMM_BLOCKING").as_deref() {
            config.blocking = value == "1";
        }
        config.net_name = var("NCCL_NET").or(config.net_name);
        Ok(config)
    }

    /// The network that the log names, unless the one demanded is missing.
    pub fn network(&self) -> Option<&'static str> {
        let rdma = settings().rdma && var("NCCL_IB_DISABLE").is_none_or(|value| value == "0");
        let offered = if rdma {
            &["IB", "Socket"][..]
        } else {
            &["Socket"]
        };
        let wanted = |name: &&str| {
            self.net_name
                .as_ref()
                .is_none_or(|net| net.eq_ignore_ascii_case(name))
        };
        offered.iter().copied().find(wanted)
    }
}

/// `ncclCollConfig_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CollectiveConfig {
    header: Header,
    resources: [u64; 3],
    algorithms: In<c_char>,
    policy_and_tag: [u64; 2],
    launch_event: usize,
}

/// Whether NCCL could choose PAT for a reduce-scatter. Its variables overrule a collective's own selection.
pub fn allows_pat(config: In<CollectiveConfig>) -> bool {
    let own = whole(config).filter(|_| var("NCCL_PROTO").is_none());
    let selection = var("NCCL_ALGO").or_else(|| own?.algorithms.text());
    let selection = selection.unwrap_or_default().to_uppercase();
    let mut allowed = true;
    for entry in selection.split(';').filter(|entry| !entry.is_empty()) {
        let list = entry.trim_start_matches("REDUCESCATTER:");
        if !list.contains(':') {
            allowed = list.contains("PAT") != list.starts_with('^');
        }
    }
    allowed
}

/// The configuration, if it has every field.
fn whole(config: In<CollectiveConfig>) -> Option<CollectiveConfig> {
    let header = config.cast::<Header>().get()?;
    (header.size >= size_of::<CollectiveConfig>()).then(|| config.get())?
}

/// Checks a collective's configuration and returns its launch event, or zero.
pub fn launch_event(config: In<CollectiveConfig>) -> Result<usize, Code> {
    let Some(header) = config.cast::<Header>().get() else {
        return Ok(0);
    };
    if header.magic != API_MAGIC {
        return Err(invalid(
            "ncclCollConfig_t argument not initialized via NCCL_COLLCONFIG_INITIALIZER",
        ));
    }
    Ok(whole(config).map_or(0, |config| config.launch_event))
}

#[repr(C)]
#[derive(Clone, Copy)]
struct EncryptionConfig {
    header: Header,
    mode: i32,
    key: In<c_char>,
}

/// A digest of the pre-shared key. Ranks must agree on it, but nothing is encrypted.
pub static KEY: Mutex<u64> = Mutex::new(0);

#[unsafe(no_mangle)]
extern "C" fn ncclSetEncryption(config: In<EncryptionConfig>) -> Status {
    since(ENCRYPTION, "ncclSetEncryption")?;
    let config = config
        .get()
        .filter(|config| config.header.magic == API_MAGIC);
    let config =
        config.ok_or_else(|| invalid("ncclEncryptionConfig_t argument not initialized"))?;
    *lock(&KEY) = match (config.mode, config.key.text()) {
        (0, _) => 0,
        (1, Some(key)) if !key.is_empty() => bootstrap::hash(&key),
        _ => return Err(invalid("invalid encryption mode or key")),
    };
    Ok(())
}
