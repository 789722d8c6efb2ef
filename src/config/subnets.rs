//! The value of `priority-subnets`.

use std::net::IpAddr;

use super::codec::TextCodec;
use super::value_domain::ValueDomain;

/// An IP network in CIDR notation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    address: IpAddr,
    prefix_length: u32,
}

impl Subnet {
    fn parse(text: &str) -> Option<Self> {
        let (address, length) = text.split_once('/').map_or((text, None), |(address, length)| (address, Some(length)));
        let address: IpAddr = address.parse().ok()?;
        let max_length = if address.is_ipv4() { 32 } else { 128 };
        let prefix_length = length.map_or(Ok(max_length), str::parse).ok().filter(|&length| length <= max_length)?;
        Some(Self { address, prefix_length })
    }

    /// Returns true if `address` is in this network.
    pub fn contains(&self, address: IpAddr) -> bool {
        match (self.address, address.to_canonical()) {
            (IpAddr::V4(network), IpAddr::V4(candidate)) => {
                (network.to_bits() ^ candidate.to_bits()).leading_zeros() >= self.prefix_length
            }
            (IpAddr::V6(network), IpAddr::V6(candidate)) => {
                (network.to_bits() ^ candidate.to_bits()).leading_zeros() >= self.prefix_length
            }
            _ => false,
        }
    }
}

/// The codec for a list of networks, separated by commas or spaces.
pub(super) struct SubnetsCodec;

impl TextCodec<Vec<Subnet>> for SubnetsCodec {
    fn parse(&self, text: &str) -> Result<Vec<Subnet>, String> {
        let subnets: Option<_> = text.split([',', ' ']).filter(|token| !token.is_empty()).map(Subnet::parse).collect();
        subnets.ok_or_else(|| "argument must list IP addresses or networks, as in 10.0.0.0/8,::1".to_owned())
    }

    fn parse_args(&self, args: &[String], _previous: Option<&Vec<Subnet>>) -> Result<Vec<Subnet>, String> {
        self.parse(&args.join(","))
    }

    fn format_text(&self, subnets: &Vec<Subnet>) -> String {
        Vec::from_iter(subnets.iter().map(|subnet| format!("{}/{}", subnet.address, subnet.prefix_length))).join(",")
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::List
    }

    fn document_syntax(&self) -> String {
        "networks, as in `10.0.0.0/8,::1`".to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subnet_contains_addresses_with_matching_prefix() {
        for (subnet, address, expected) in [
            ("10.1.0.0/16", "10.1.255.3", true),
            ("10.1.0.0/16", "10.2.0.0", false),
            ("10.1.0.1", "::ffff:10.1.0.1", true),
            ("0.0.0.0/0", "::1", false),
            ("fd00::/8", "fdff::1", true),
        ] {
            assert_eq!(Subnet::parse(subnet).unwrap().contains(address.parse().unwrap()), expected, "{address}");
        }
        assert_eq!(Subnet::parse("10.0.0.0/33"), None);
    }
}
