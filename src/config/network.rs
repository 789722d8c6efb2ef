//! The addresses of the `bind` setting.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::{fmt, io};

use super::codec::TextCodec;
use super::endpoint::Endpoint;
use super::value_domain::ValueDomain;

const MAX_ADDRESSES: usize = 16;

/// An address to listen on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BindAddress {
    /// An IP address, a host name, or `*` or `::*` for the unspecified addresses of IPv4 and IPv6.
    pub host: String,
    /// True if written with a leading `-`: the server starts even if this address is not available.
    pub is_optional: bool,
}

impl BindAddress {
    fn parse(text: &str) -> Result<Self, String> {
        let host = text.strip_prefix('-').unwrap_or(text);
        if !matches!(host, "*" | "::*") && Endpoint::parse_host(host.as_bytes()).is_none() {
            return Err("argument(s) must be IP addresses, host names, '*' or '::*'".to_owned());
        }
        Ok(Self { host: host.to_owned(), is_optional: text.starts_with('-') })
    }

    /// Returns the socket address, with port 0. A host name resolves to its first IPv4 address, as in Redis, or else to
    /// its first IPv6 address. The DNS lookup blocks.
    pub fn resolve(&self) -> io::Result<SocketAddr> {
        match self.host.to_ascii_lowercase().as_str() {
            "*" => Ok((Ipv4Addr::UNSPECIFIED, 0).into()),
            "::*" => Ok((Ipv6Addr::UNSPECIFIED, 0).into()),
            // A container may have no /etc/hosts.
            "localhost" => Ok((Ipv4Addr::LOCALHOST, 0).into()),
            _ => {
                let addresses = (self.host.as_str(), 0).to_socket_addrs()?;
                addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| io::ErrorKind::NotFound.into())
            }
        }
    }
}

impl fmt::Display for BindAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", if self.is_optional { "-" } else { "" }, self.host)
    }
}

/// The codec for a list of addresses to listen on.
pub(super) struct BindAddressesCodec;

impl TextCodec<Vec<BindAddress>> for BindAddressesCodec {
    fn parse(&self, text: &str) -> Result<Vec<BindAddress>, String> {
        if text.split_whitespace().nth(MAX_ADDRESSES).is_some() {
            return Err("Too many bind addresses specified.".to_owned());
        }
        text.split_whitespace().map(BindAddress::parse).collect()
    }

    fn parse_args(&self, args: &[String], _previous: Option<&Vec<BindAddress>>) -> Result<Vec<BindAddress>, String> {
        self.parse(&args.join(" "))
    }

    fn format_text(&self, value: &Vec<BindAddress>) -> String {
        value.iter().map(BindAddress::to_string).collect::<Vec<_>>().join(" ")
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::List
    }

    fn document_syntax(&self) -> String {
        format!("up to {MAX_ADDRESSES} IP addresses or host names")
    }
}
