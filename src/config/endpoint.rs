//! The network address of another server, as in `replicaof`.

use std::fmt;

use super::codec::TextCodec;
use super::value_domain::ValueDomain;

const MAX_HOST_BYTES: usize = 255;

/// A host name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// Returns `text` as a host, or `None` if it is empty, too long, or has invalid characters, which could inject a
    /// field into INFO.
    pub fn parse_host(text: &[u8]) -> Option<String> {
        let is_valid = text.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-_:%".contains(byte));
        (is_valid && (1..=MAX_HOST_BYTES).contains(&text.len())).then(|| text.escape_ascii().to_string())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

/// The codec for `HOST PORT`. An empty value or `no one` means no endpoint.
pub(super) struct HostAndPort;

impl TextCodec<Option<Endpoint>> for HostAndPort {
    fn parse(&self, text: &str) -> Result<Option<Endpoint>, String> {
        match Vec::from_iter(text.split_whitespace())[..] {
            [] => Ok(None),
            [first, second] if first.eq_ignore_ascii_case("no") && second.eq_ignore_ascii_case("one") => Ok(None),
            [host, port] => {
                let host = Endpoint::parse_host(host.as_bytes()).ok_or("Invalid master host")?;
                Ok(Some(Endpoint { host, port: port.parse().or(Err("Invalid master port"))? }))
            }
            _ => Err("expected a host and a port, separated by a space".to_owned()),
        }
    }

    fn parse_args(&self, args: &[String], _previous: Option<&Option<Endpoint>>) -> Result<Option<Endpoint>, String> {
        self.parse(&args.join(" "))
    }

    fn format_text(&self, value: &Option<Endpoint>) -> String {
        value.as_ref().map(|Endpoint { host, port }| format!("{host} {port}")).unwrap_or_default()
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::List
    }

    fn document_syntax(&self) -> String {
        "`HOST PORT`".to_owned()
    }
}
