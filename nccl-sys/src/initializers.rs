//! The `NCCL_*_INITIALIZER` macros, which bindgen cannot translate.

use std::ptr::{null, null_mut};

use crate::{
    NCCL_API_MAGIC, NCCL_CONFIG_UNDEF_INT as UNSET, NCCL_UNDEF_FLOAT, NCCL_VERSION_CODE,
    ncclCollConfig_t, ncclConfig_t, ncclEncryptionConfig_t, ncclEncryptionMode_t, ncclSimInfo_t,
};

impl ncclConfig_t {
    /// Every option unset. A library ignores the fields that are newer than itself.
    #[doc(alias = "NCCL_CONFIG_INITIALIZER")]
    pub const fn initializer() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: NCCL_API_MAGIC,
            version: NCCL_VERSION_CODE as u32,
            blocking: UNSET,
            cgaClusterSize: UNSET,
            minCTAs: UNSET,
            maxCTAs: UNSET,
            netName: null(),
            splitShare: UNSET,
            trafficClass: UNSET,
            commName: null(),
            collnetEnable: UNSET,
            CTAPolicy: UNSET,
            shrinkShare: UNSET,
            nvlsCTAs: UNSET,
            nChannelsPerNetPeer: UNSET,
            nvlinkCentricSched: UNSET,
            graphUsageMode: UNSET,
            numRmaCtx: UNSET,
            maxP2pPeers: UNSET,
            graphStreamOrdering: UNSET,
            launchOrderImplicit: UNSET,
            numRmaSig: UNSET,
            rmaEagerInit: UNSET,
            hostCftMode: UNSET,
            nvlsHostMode: UNSET,
        }
    }
}

impl ncclCollConfig_t {
    /// Every option at its default.
    #[doc(alias = "NCCL_COLLCONFIG_INITIALIZER")]
    pub const fn initializer() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: NCCL_API_MAGIC,
            version: NCCL_VERSION_CODE as u32,
            ext: null_mut(),
            minCTAs: UNSET,
            maxCTAs: UNSET,
            nvlsCTAs: UNSET,
            cgaClusterSize: UNSET,
            algSelection: null(),
            forceAlgSelection: 1,
            CTAPolicy: UNSET,
            userProfilerTag: 0,
            launchCompletionEvent: null_mut(),
        }
    }
}

impl ncclSimInfo_t {
    /// No estimate yet.
    #[doc(alias = "NCCL_SIM_INFO_INITIALIZER")]
    pub const fn initializer() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0x7468_5283,
            version: NCCL_VERSION_CODE as u32,
            estimatedTime: NCCL_UNDEF_FLOAT as f32,
        }
    }
}

impl ncclEncryptionConfig_t {
    /// No encryption.
    #[doc(alias = "NCCL_ENCRYPTION_CONFIG_INITIALIZER")]
    pub const fn initializer() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: NCCL_API_MAGIC,
            version: NCCL_VERSION_CODE as u32,
            mode: ncclEncryptionMode_t::NCCL_ENCRYPTION_MODE_NONE.0 as i32,
            psk: null(),
        }
    }
}
