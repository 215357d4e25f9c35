//! Rank 0's side of the rendezvous.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use super::dial::Dialler;
use super::door::{Door, listen};
use super::message::{Card, Hello, Message, Refusal, SHORT};
use super::{Joined, Request, Venue, random};
use crate::job::JobError;
use crate::job::wire::Connection;

/// How often guests hear from the host when nothing changes.
const PULSE: Duration = Duration::from_millis(250);
/// How long ranks that come late are told of a conflict, and so spared their deadline.
const LINGER: Duration = Duration::from_secs(2);

struct Guest {
    connection: Connection,
    card: Card,
    /// The guests that it has no link to, once it has the roster.
    lacking: Option<Vec<usize>>,
}

struct Host<'a> {
    request: &'a Request,
    job: &'a str,
    port: u16,
    /// By rank; the first is always `None`.
    guests: Vec<Option<Guest>>,
    /// Guests that cannot be seated, kept to be told why.
    unseated: Vec<Connection>,
    /// Why the last guest of another job was turned away.
    turned_away: Option<String>,
    is_linking: bool,
    announced: (Instant, Vec<usize>),
}

enum Stop {
    Refused(Refusal),
    Broken(JobError),
}

/// Takes the first free port of the venue and hosts the job there.
pub(super) fn open(request: &Request, venue: &Venue) -> Result<Joined, JobError> {
    let mut failure = None;
    for (index, &port) in venue.ports.iter().enumerate() {
        match listen(venue.loopback, port) {
            // Another rank 0 would hold an earlier port here, or this port on the named host.
            Ok((listener, _)) => {
                let rivals = Dialler::new(&venue.hosts, &venue.ports[..=index]);
                return serve(request, &venue.job, listener, rivals);
            }
            Err(error) => failure = Some((port, error)),
        }
    }
    let (port, error) = failure.expect("a venue has a port");
    let action = format!("listen on port {port} as rank 0");
    if error.kind() != ErrorKind::AddrInUse {
        return Err(JobError::io(action, error));
    }
    let mut rivals = Dialler::new(&venue.hosts, &venue.ports);
    while request.began.elapsed() < LINGER.min(request.timeout) {
        challenge(request, &venue.job, &mut rivals)?;
        Request::pause(rivals.fds());
    }
    Err(JobError::system(
        action,
        format!("{error}; choose another port"),
    ))
}

/// Fails if another rank 0 of the same job answers, which then fails too.
fn challenge(request: &Request, job: &str, rivals: &mut Dialler) -> Result<(), Refusal> {
    let hello = request.hello(job, request.card(0, Vec::new()));
    match rivals.advance(|nonce| nonce != request.nonce, &hello) {
        Some((_, _, Message::Refused(refusal))) => Err(refusal),
        _ => Ok(()),
    }
}

pub(super) fn serve(
    request: &Request,
    job: &str,
    listener: TcpListener,
    rivals: Dialler,
) -> Result<Joined, JobError> {
    let world_size = request.place.world_size;
    let mut host = Host {
        request,
        job,
        port: listener.local_addr().map_or(0, |address| address.port()),
        guests: (0..world_size).map(|_| None).collect(),
        unseated: Vec::new(),
        turned_away: None,
        is_linking: false,
        announced: (Instant::now(), Vec::new()),
    };
    let mut door = Door::new(listener, request.nonce, world_size);
    if let Err(stop) = host.gather(&mut door, rivals) {
        return Err(host.refuse(stop, Some(door)));
    }
    // A guest that finishes first may be back at once for its next job, and must not find this one.
    drop(door);
    let cards = host.link().map_err(|stop| host.refuse(stop, None))?;
    host.tell_all(&Message::Go);
    let links = host.guests.into_iter();
    Ok(Joined {
        members: cards.iter().map(Card::member).collect(),
        links: links.map(|guest| Some(guest?.connection)).collect(),
    })
}

impl Host<'_> {
    fn gather(&mut self, door: &mut Door, mut rivals: Dialler) -> Result<(), Stop> {
        loop {
            challenge(self.request, self.job, &mut rivals)?;
            let mut conflict = Ok(());
            for (connection, hello) in self.callers(door)? {
                conflict = conflict.and(self.seat(connection, hello));
            }
            conflict?;
            if self.is_stage_done()? {
                return Ok(());
            }
            let guests = self.seated().map(|guest| guest.connection.fd());
            Request::pause(guests.chain(door.fds()).chain(rivals.fds()));
        }
    }

    fn link(&mut self) -> Result<Vec<Card>, Stop> {
        self.is_linking = true;
        let mut cards = vec![self.request.card(self.port, Vec::new())];
        cards.extend(self.seated().map(|guest| guest.card.clone()));
        self.tell_all(&Message::Roster {
            session: random()?,
            cards: cards.clone(),
        });
        while !self.is_stage_done()? {
            Request::pause(self.seated().map(|guest| guest.connection.fd()));
        }
        Ok(cards)
    }

    /// The callers that belong to this job. The rest are turned away.
    fn callers(&mut self, door: &mut Door) -> Result<Vec<(Connection, Hello)>, JobError> {
        let mut ours = Vec::new();
        for (mut connection, message) in door.answer()? {
            let Message::Hello(hello) = message else {
                continue;
            };
            let reason = if hello.job != self.job {
                "another job (with a different job id) is using the port; choose another port"
            } else if hello.token != self.request.token {
                "the token differs from rank 0's; set the same NCCL_RS_TOKEN on every rank, or give \
                 each job its own port"
            } else {
                ours.push((connection, *hello));
                continue;
            };
            connection.say(&Message::TurnedAway(reason.to_owned()));
            let (rank, process) = (hello.rank, hello.card.member());
            self.turned_away = Some(format!(
                "a rank {rank} ({process}) was turned away: {reason}"
            ));
        }
        Ok(ours)
    }

    fn seat(&mut self, mut connection: Connection, mut hello: Hello) -> Result<(), Refusal> {
        if let Err(refusal) = self.check(&hello) {
            self.unseated.push(connection);
            return Err(refusal);
        }
        // Only a broken caller has a rank outside its own world.
        if let Some(seat) = self.guests.get_mut(hello.rank) {
            hello.card.seen_at = connection.peer_ip();
            connection.say(&Message::Waiting(Vec::new()));
            *seat = Some(Guest {
                connection,
                card: hello.card,
                lacking: None,
            });
        }
        Ok(())
    }

    fn check(&self, hello: &Hello) -> Result<(), Refusal> {
        let (rank, process) = (hello.rank, hello.card.member().to_string());
        let first = match self.guests.get(rank) {
            _ if rank == 0 => Some(self.request.member.clone()),
            Some(Some(guest)) => Some(guest.card.member()),
            _ => None,
        };
        if let Some(first) = first {
            return Err(Refusal::Duplicate {
                rank,
                first: first.to_string(),
                second: process,
            });
        }
        let compare = |label: &str, ours: Option<String>, theirs: Option<String>| {
            if ours == theirs {
                return Ok(());
            }
            Err(Refusal::Disagreement {
                label: label.to_owned(),
                rank,
                process: process.clone(),
                expected: ours.unwrap_or_else(|| "none".to_owned()),
                found: theirs.unwrap_or_else(|| "none".to_owned()),
            })
        };
        let [ours, theirs] = [self.guests.len(), hello.world_size].map(|n| Some(n.to_string()));
        compare("world size", ours, theirs)?;
        let (ours, theirs) = (&self.request.agreed, &hello.agreed);
        let mut labels = ours.keys().chain(theirs.keys());
        labels.try_for_each(|l| compare(l, ours.get(l).cloned(), theirs.get(l).cloned()))
    }

    /// Hears the guests, keeps them informed and watches the deadline.
    fn is_stage_done(&mut self) -> Result<bool, Refusal> {
        let mut gave_up = None;
        for (rank, guest) in self.guests.iter_mut().enumerate() {
            let Some(guest) = guest else { continue };
            match guest.connection.hear(SHORT) {
                Ok(None) => {}
                Ok(Some(Message::Lacking(ranks))) => guest.lacking = Some(ranks),
                Ok(Some(Message::GiveUp(waited))) => gave_up = Some((rank, waited)),
                _ => {
                    let process = guest.card.member().to_string();
                    return Err(Refusal::Dead { rank, process });
                }
            }
        }
        let awaited = self.awaited();
        match gave_up {
            Some((rank, waited)) if awaited.is_empty() => Err(Refusal::Missing {
                ranks: vec![rank],
                waited,
                detail: "its deadline passed just as the last rank arrived".to_owned(),
            }),
            Some((_, waited)) => Err(self.missing(awaited, waited)),
            None if awaited.is_empty() => Ok(true),
            None if self.request.is_late() => {
                Err(self.missing(awaited, self.request.began.elapsed()))
            }
            None => {
                let (when, told) = &self.announced;
                if *told != awaited || when.elapsed() >= PULSE {
                    self.tell_all(&Message::Waiting(awaited.clone()));
                    self.announced = (Instant::now(), awaited);
                }
                Ok(false)
            }
        }
    }

    /// The ranks that hold up this stage.
    fn awaited(&self) -> Vec<usize> {
        let is_mute = |rank: &usize| match &self.guests[*rank] {
            Some(guest) => self.is_linking && guest.lacking.is_none(),
            None => true,
        };
        let mute: Vec<_> = (1..self.guests.len()).filter(is_mute).collect();
        if !mute.is_empty() {
            return mute;
        }
        let lacking = self
            .seated()
            .flat_map(|guest| guest.lacking.iter().flatten());
        lacking
            .copied()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    fn missing(&self, ranks: Vec<usize>, waited: Duration) -> Refusal {
        let mut detail = if self.is_linking {
            "every rank reached rank 0, but not every other rank; look for a stopped process, a \
             firewall or a missing route between the hosts"
                .to_owned()
        } else {
            format!(
                "check that every rank was started and can reach port {} on {}",
                self.port, self.request.member.host
            )
        };
        detail.extend(self.turned_away.iter().map(|note| format!("; {note}")));
        Refusal::Missing {
            ranks,
            waited,
            detail,
        }
    }

    /// Tells every guest why the join has failed.
    fn refuse(&mut self, stop: Stop, door: Option<Door>) -> JobError {
        let refusal = match stop {
            Stop::Refused(refusal) => refusal,
            Stop::Broken(error) => return error,
        };
        let message = Message::Refused(refusal.clone());
        self.tell_all(&message);
        self.unseated.iter_mut().for_each(|c| c.say(&message));
        let is_conflict = matches!(
            refusal,
            Refusal::Duplicate { .. } | Refusal::Disagreement { .. }
        );
        if let Some(mut door) = door.filter(|_| is_conflict) {
            let began = Instant::now();
            let mut told = 1 + self.seated().count() + self.unseated.len();
            while told < self.guests.len() && began.elapsed() < LINGER && !self.request.is_late() {
                Request::pause(door.fds());
                for (mut connection, _) in self.callers(&mut door).unwrap_or_default() {
                    connection.say(&message);
                    told += 1;
                }
            }
        }
        refusal.into()
    }

    fn seated(&self) -> impl Iterator<Item = &Guest> {
        self.guests.iter().flatten()
    }

    fn tell_all(&mut self, message: &Message) {
        for guest in self.guests.iter_mut().flatten() {
            guest.connection.say(message);
        }
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Stop::Refused(refusal)
    }
}

impl From<JobError> for Stop {
    fn from(error: JobError) -> Self {
        Stop::Broken(error)
    }
}
