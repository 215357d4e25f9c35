//! A host as the user names it.

use std::fmt;
use std::net::{IpAddr, UdpSocket};
use std::str::FromStr;

/// `[user@]name`, where the name is a host name, an address or an alias from ssh's configuration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    user: Option<String>,
    name: String,
}

impl Host {
    /// The name without the user.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn localhost() -> Host {
        Host {
            user: None,
            name: "localhost".to_owned(),
        }
    }

    /// Whether it is this machine, which then needs no ssh. Naming a user asks for ssh anyway.
    pub(super) fn is_here(&self) -> bool {
        let system = rustix::system::uname();
        let own = system.nodename().to_string_lossy();
        let short = own.split('.').next().unwrap_or_default();
        let is_own = match self.name.parse::<IpAddr>() {
            Ok(ip) => UdpSocket::bind((ip, 0)).is_ok(),
            Err(_) => ["localhost", &own, short, &format!("{short}.local")]
                .iter()
                .any(|name| name.eq_ignore_ascii_case(&self.name)),
        };
        self.user.is_none() && is_own
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Host, String> {
        let text = text.trim();
        let (user, name) = match text.rsplit_once('@') {
            Some((user, name)) => (Some(user), name),
            None => (None, text),
        };
        let is_address = |name: &str| name.parse::<IpAddr>().is_ok();
        // Lists are often pasted from `mpirun -H a:1,b:1`.
        let name = name
            .strip_suffix(":1")
            .filter(|_| !is_address(name))
            .unwrap_or(name);
        let name = name.trim_start_matches('[').trim_end_matches(']');
        let is_word = |word: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            (1..=255).contains(&word.len()) && !word.starts_with('-') && word.chars().all(allowed)
        };
        if user.is_none_or(is_word) && (is_word(name) || is_address(name)) {
            return Ok(Host {
                user: user.map(str::to_owned),
                name: name.to_owned(),
            });
        }
        Err(if name.contains(':') {
            format!(
                "{text:?} is not a host: name a host again for each further rank, and set its ssh \
                 port in ~/.ssh/config"
            )
        } else {
            format!(
                "{text:?} is not a host: give [user@]name or an address, with commas between hosts"
            )
        })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.user {
            Some(user) => write!(f, "{user}@{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pasted_forms_are_understood() {
        for (text, host) in [
            (" spark-1\r", "spark-1"),
            ("me@10.0.0.2:1", "me@10.0.0.2"),
            ("fd00::1", "fd00::1"),
            ("[fd00::2]:1", "fd00::2"),
        ] {
            assert_eq!(text.parse::<Host>().unwrap().to_string(), host);
        }
    }

    #[test]
    fn options_and_shell_syntax_are_not_hosts() {
        for text in [
            "", "-v", "-l@a", "me@-v", "a b", "a;b", "$(a)", "a:22", "@a", "a@",
        ] {
            let error = text.parse::<Host>().unwrap_err();
            assert!(error.contains("is not a host"), "{text}: {error}");
        }
    }
}
