//! What carried a run's data.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The kind of path that data took between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TransportKind {
    /// InfiniBand or RoCE.
    Rdma,
    /// TCP sockets.
    Tcp,
    /// NVLink, PCIe or shared memory, within one host.
    Local,
    /// Nothing shows it.
    #[default]
    #[serde(other)]
    Unknown,
}

/// What carried a run's data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Transport {
    /// The kind of path.
    pub kind: TransportKind,
    /// NCCL's name for it, such as `IB`, `Socket`, `IBext_v10` or `P2P`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
    /// The RDMA devices or network interfaces used.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<Device>,
}

impl Transport {
    /// Whether nothing is known.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Adds what another rank saw. The slowest kind of path sets a job's speed, so it wins.
    pub fn merge(&mut self, other: Self) {
        let slowness = |kind| match kind {
            TransportKind::Unknown => 0,
            TransportKind::Local => 1,
            TransportKind::Rdma => 2,
            TransportKind::Tcp => 3,
        };
        if slowness(other.kind) > slowness(self.kind) {
            (self.kind, self.network) = (other.kind, other.network);
        } else if self.network.is_none() && other.kind == self.kind {
            self.network = other.network;
        }
        for device in other.devices {
            let same = |own: &&mut Device| own.node == device.node && own.name == device.name;
            match self.devices.iter_mut().find(same) {
                Some(own) => {
                    own.sent_bytes = own.sent_bytes.max(device.sent_bytes);
                    own.received_bytes = own.received_bytes.max(device.received_bytes);
                }
                None => self.devices.push(device),
            }
        }
    }
}

impl fmt::Display for Transport {
    /// One line, such as `RDMA (IB) over spark-a: rocep1s0f0, roceP2p1s0f0`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            TransportKind::Rdma => "RDMA",
            TransportKind::Tcp => "TCP",
            TransportKind::Local => "within one host",
            TransportKind::Unknown => "unknown",
        })?;
        if let Some(network) = &self.network {
            write!(f, " ({network})")?;
        }
        let nodes = self.devices.chunk_by(|a, b| a.node == b.node);
        for (index, devices) in nodes.enumerate() {
            let lead = if index == 0 { " over" } else { ";" };
            f.write_str(lead)?;
            if !devices[0].node.is_empty() {
                write!(f, " {}:", devices[0].node)?;
            }
            for (index, device) in devices.iter().enumerate() {
                write!(f, "{} {}", if index == 0 { "" } else { "," }, device.name)?;
                if let Some(bytes) = device.sent_bytes {
                    write!(f, " (sent {})", super::format_size(bytes))?;
                }
            }
        }
        Ok(())
    }
}

/// An RDMA device or network interface that carried data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Device {
    /// Its host.
    pub node: String,
    /// Such as `rocep1s0f0`.
    pub name: String,
    /// Bytes sent during the run, by its counters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent_bytes: Option<u64>,
    /// Bytes received during the run, by its counters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub received_bytes: Option<u64>,
}

impl Device {
    /// A device whose counters were not read.
    pub fn new(node: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            node: node.into(),
            name: name.into(),
            ..Self::default()
        }
    }
}
