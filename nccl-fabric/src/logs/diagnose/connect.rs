//! Connections that were never made, or that lost their packets.

use super::Job;
use crate::FindingId::{BootstrapUnreachable, IfnameNoMatch, LinkDown, RdmaRetries};
use crate::Severity::{Error, Warning};
use crate::logs::clean::{after, word};
use crate::logs::fault::Kind;

const CHOOSE_INTERFACE: &str = "\
# On every rank, name an interface that reaches all the others (enP7s7 is a Spark's RJ45 port):
export NCCL_SOCKET_IFNAME=enP7s7";

pub(super) fn findings(job: &mut Job) {
    for fault in job.of(Kind::NoInterface) {
        let list = job
            .host(&fault.host)
            .and_then(|host| host.setting("NCCL_SOCKET_IFNAME"));
        let list = list.map_or(String::new(), |list| format!("={list}"));
        let evidence = format!(
            "\"{}\". NCCL_SOCKET_IFNAME{list} matches no interface that is up and has an address. \
             It takes network interfaces, not RDMA devices, and case counts.",
            fault.text
        );
        let fix = format!("ip -brief address\n{CHOOSE_INTERFACE}");
        job.add(IfnameNoMatch, Error, &fault.host, evidence, &fix);
    }
    // A rank that has died refuses connections and acknowledges no packets.
    let peer_died = |job: &Job, own: Kind| {
        let cause = |kind: Kind| kind.is_fatal() && kind < Kind::Timeout;
        job.faults
            .iter()
            .any(|f| cause(f.kind) && f.kind != own && f.kind != Kind::Connect)
    };
    private_interfaces(job);
    for fault in job.of(Kind::Connect) {
        let refused = fault.text.contains("refused");
        if refused && peer_died(job, Kind::Connect) || job.has(&[BootstrapUnreachable]) {
            continue;
        }
        let cause = if refused {
            "Nothing listens there: that rank has exited, a firewall rejects the port, or the \
             address is one that this host has too."
        } else {
            "A firewall drops the port, or that rank chose an interface that this host cannot reach."
        };
        let fix = format!(
            "{CHOOSE_INTERFACE}\n# NCCL listens on any free port, so let the other hosts through:\nsudo ufw status"
        );
        job.add(
            BootstrapUnreachable,
            Error,
            &fault.host,
            format!("\"{}\". {cause}", fault.text),
            &fix,
        );
    }
    for fault in job.of(Kind::PortError) {
        let evidence = format!(
            "A port lost its link while the job ran: \"{}\".",
            fault.text
        );
        job.add(
            LinkDown,
            Warning,
            &fault.host,
            evidence,
            "# Reseat the cable, and see when it happened:\nsudo dmesg -T | grep mlx5",
        );
    }
    if peer_died(job, Kind::RetryExceeded) {
        return;
    }
    for fault in job.of(Kind::RetryExceeded) {
        let peer = after(&fault.text, "from peer").and_then(|rest| word(rest).split('<').next());
        let device =
            after(&fault.text, " hca ").map_or(String::new(), |d| format!(" on {}", word(d)));
        let evidence = format!(
            "Packets to {}{device} were never acknowledged (status 12, retries exceeded). Unless \
             that rank died first, they are lost on the way: a switch with a smaller MTU, a bad \
             cable, or hosts with no direct link.",
            peer.unwrap_or("a peer")
        );
        let fix = "# Compare MTUs and subnets, then see which counters rise during a run:\nnccl-bench doctor\n\
                   grep . /sys/class/infiniband/*/ports/1/hw_counters/{local_ack_timeout_err,packet_seq_err}";
        job.add(RdmaRetries, Error, &fault.host, evidence, fix);
    }
}

/// Bootstrap on an interface that no other host can reach.
fn private_interfaces(job: &mut Job) {
    let failed = !job.of(Kind::Connect).is_empty();
    let members = job.runs.iter().flat_map(|run| run.members.windows(2));
    let several =
        job.named_hosts().count() > 1 || members.into_iter().any(|w| w[0].host != w[1].host);
    let started = job
        .hosts()
        .any(|(_, host)| host.init_complete || host.nodes.is_some() || !host.links.is_empty())
        || job.runs.iter().any(|run| !run.rows.is_empty());
    if started && !failed || job.ranks == Some(1) {
        return;
    }
    for (name, host) in job.hosts() {
        let Some((interface, address)) = &host.bootstrap else {
            continue;
        };
        let bridge = ["docker", "virbr", "br-", "veth", "cni"]
            .iter()
            .any(|p| interface.starts_with(p));
        if bridge || interface == "lo" && several {
            let evidence = format!(
                "NCCL bootstraps on {interface} ({address}), which exists only inside this host, so \
                 other hosts wait for it for ever."
            );
            let severity = if several || failed { Error } else { Warning };
            job.add(
                BootstrapUnreachable,
                severity,
                name,
                evidence,
                CHOOSE_INTERFACE,
            );
        }
    }
}
