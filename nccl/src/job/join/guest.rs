//! The other ranks' side of the rendezvous.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::dial::Dialler;
use super::door::{Door, listen};
use super::interfaces::own_addresses;
use super::message::{Card, LONG, Message};
use super::{Joined, Request, Venue};
use crate::job::JobError;
use crate::job::placement::Env;
use crate::job::wire::Connection;

/// How long a guest at its deadline waits for the host's account of who is missing.
const LAST_WORD: Duration = Duration::from_secs(1);
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

struct Guest<'a> {
    request: &'a Request,
    host: Connection,
    host_address: SocketAddr,
    /// Whom the host last waited for.
    awaited: Vec<usize>,
    gave_up: Option<Instant>,
}

pub(super) fn join(request: &Request, venue: &Venue, env: Env<'_>) -> Result<Joined, JobError> {
    let (listener, port) =
        listen(venue.loopback, 0).map_err(|error| JobError::io("listen for other ranks", error))?;
    let door = Door::new(listener, request.nonce, request.place.world_size);
    let hello = request.hello(&venue.job, request.card(port, own_addresses(env)));
    let mut guest = Guest::arrive(request, venue, &hello)?;
    loop {
        match guest.hear()? {
            Some(Message::Roster { session, cards }) if cards.len() == request.place.world_size => {
                return guest.link(door, session, &cards);
            }
            Some(_) => return Err(guest.lost_host()),
            None => Request::pause([guest.host.fd()]),
        }
    }
}

impl<'a> Guest<'a> {
    fn arrive(request: &'a Request, venue: &Venue, hello: &Message) -> Result<Self, JobError> {
        let mut dialler = Dialler::new(&venue.hosts, &venue.ports);
        let mut turned_away = None;
        loop {
            match dialler.advance(|_| true, hello) {
                Some((host_address, host, Message::Waiting(awaited))) => {
                    return Ok(Guest {
                        request,
                        host,
                        host_address,
                        awaited,
                        gave_up: None,
                    });
                }
                Some((_, _, Message::Refused(refusal))) => return Err(refusal.into()),
                Some((address, _, Message::TurnedAway(reason))) => {
                    let address = address.to_string();
                    let error = JobError::TurnedAway { address, reason };
                    let (since, error) = turned_away.get_or_insert((Instant::now(), error));
                    if since.elapsed() >= venue.persistence {
                        return Err(error.clone());
                    }
                }
                _ => {}
            }
            if request.is_late() {
                let mut detail = format!(
                    "check that it was started, that its address is right, that no firewall is in \
                     the way, and that no other process has joined as rank {} (tried {})",
                    request.place.rank,
                    dialler.report()
                );
                detail.extend(turned_away.map(|(_, error)| format!("; {error}")));
                return Err(request.missing(vec![0], detail));
            }
            Request::pause(dialler.fds());
        }
    }

    /// The host's next message that moves the join on. It also watches the deadline.
    fn hear(&mut self) -> Result<Option<Message>, JobError> {
        loop {
            match self.host.hear(LONG) {
                Ok(Some(Message::Waiting(ranks))) => self.awaited = ranks,
                Ok(Some(Message::Refused(refusal))) => return Err(refusal.into()),
                // The host has yet to read that we gave up.
                Ok(Some(Message::Go)) if self.gave_up.is_some() => {
                    let ranks = std::mem::take(&mut self.awaited);
                    return Err(self.request.missing(ranks, "the deadline had just passed"));
                }
                Ok(Some(message)) => return Ok(Some(message)),
                Ok(None) => break,
                Err(_) => return Err(self.lost_host()),
            }
        }
        match self.gave_up {
            None if self.request.is_late() => {
                self.host
                    .say(&Message::GiveUp(self.request.began.elapsed()));
                self.gave_up = Some(Instant::now());
            }
            Some(since) if since.elapsed() >= LAST_WORD => {
                let detail = format!("it stopped answering at {}", self.host_address);
                return Err(self.request.missing(vec![0], detail));
            }
            _ => {}
        }
        Ok(None)
    }

    fn lost_host(&self) -> JobError {
        let process = format!("at {}", self.host_address);
        JobError::Dead { rank: 0, process }
    }

    /// Dials the guests below this one and answers those above, until the host says go.
    fn link(mut self, mut door: Door, session: u64, cards: &[Card]) -> Result<Joined, JobError> {
        let rank = self.request.place.rank;
        let introduction = Message::Link { session, rank };
        let mut links: Vec<Option<Connection>> = cards.iter().map(|_| None).collect();
        let mut diallers: Vec<_> = (1..rank)
            .map(|peer| {
                (
                    peer,
                    Dialler::at(&self.routes(&cards[peer]), cards[peer].port),
                )
            })
            .collect();
        let mut reported: Option<(Instant, Vec<usize>)> = None;
        loop {
            match self.hear()? {
                Some(Message::Go) => break,
                Some(_) => return Err(self.lost_host()),
                None => {}
            }
            for (mut connection, message) in door.answer()? {
                if let Message::Link {
                    session: theirs,
                    rank: peer,
                } = message
                    && theirs == session
                    && (rank + 1..cards.len()).contains(&peer)
                {
                    connection.say(&Message::Linked);
                    links[peer] = Some(connection);
                }
            }
            diallers.retain_mut(|(peer, dialler)| {
                let reply = dialler.advance(|nonce| nonce == cards[*peer].nonce, &introduction);
                if let Some((_, connection, Message::Linked)) = reply {
                    links[*peer] = Some(connection);
                }
                links[*peer].is_none()
            });
            let lacking = (1..cards.len()).filter(|&peer| peer != rank && links[peer].is_none());
            let lacking: Vec<_> = lacking.collect();
            if reported.as_ref().is_none_or(|(when, told)| {
                *told != lacking && (lacking.is_empty() || when.elapsed() >= REPORT_INTERVAL)
            }) {
                self.host.say(&Message::Lacking(lacking.clone()));
                reported = Some((Instant::now(), lacking));
            }
            let dialling = diallers.iter().flat_map(|(_, dialler)| dialler.fds());
            Request::pause(dialling.chain(door.fds()).chain([self.host.fd()]));
        }
        links[0] = Some(self.host);
        let members = cards.iter().map(Card::member).collect();
        Ok(Joined { members, links })
    }

    /// The addresses at which to try a peer, best first.
    fn routes(&self, peer: &Card) -> Vec<IpAddr> {
        let host = self.host_address.ip();
        let mut routes = Vec::new();
        if peer.seen_at.is_some_and(|ip| ip.is_loopback()) {
            // It shares rank 0's network stack, so the way to rank 0 leads to it too.
            return vec![host];
        }
        if peer.member().shares_host_with(&self.request.member) {
            routes.push(Ipv4Addr::LOCALHOST.into());
        }
        routes.extend(peer.seen_at);
        routes.extend(&peer.addresses);
        routes
    }
}
