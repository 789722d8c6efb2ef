//! Validation of the address and names that a cluster node announces. Each becomes a field of a line that is split at
//! spaces and commas, as in CLUSTER NODES.

use super::codec::TextCodec;
use super::value_domain::ValueDomain;

/// A field that a cluster node announces, and the codec for its `cluster-announce-*` setting. The empty string is
/// always valid.
#[derive(Clone, Copy)]
pub enum AnnouncedField {
    /// An IP address, or a host name of at most 45 bytes, the maximum length of an IP address.
    Ip,
    /// The value of `cluster-announce-hostname`.
    Hostname,
    /// The value of `cluster-announce-human-nodename`.
    HumanNodename,
}

impl AnnouncedField {
    /// Returns an error message if `value` is not valid for this field.
    pub fn validate_value(self, value: &str) -> Result<(), &'static str> {
        let is_alphanumeric_or = |allowed_symbols: &str| {
            value.chars().all(|character| character.is_ascii_alphanumeric() || allowed_symbols.contains(character))
        };
        let is_reserved = |character: char| {
            character.is_control() || character.is_whitespace() || "!#$%&()*+;<>?@[]^{|}~,=\"'\\".contains(character)
        };
        match self {
            Self::Ip if value.len() > 45 => Err("an address must be less than 46 characters"),
            Self::Ip if !is_alphanumeric_or("-.:_%") => Err("argument must be an IP address or a host name"),
            Self::Hostname if value.len() > 255 => Err("Hostnames must be less than 256 characters"),
            Self::Hostname if !is_alphanumeric_or("-.") => {
                Err("Hostnames may only contain alphanumeric characters, hyphens or dots")
            }
            Self::HumanNodename if value.len() > 255 => Err("a node name must be less than 256 characters"),
            Self::HumanNodename if value.contains(is_reserved) => {
                Err("Announced human node name contained invalid character")
            }
            _ => Ok(()),
        }
    }
}

impl TextCodec<String> for AnnouncedField {
    fn parse(&self, text: &str) -> Result<String, String> {
        self.validate_value(text).map(|()| text.to_owned()).map_err(str::to_owned)
    }

    fn format_text(&self, value: &String) -> String {
        value.clone()
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::String
    }

    fn document_syntax(&self) -> String {
        ["an address", "a host name", "letters, digits and `-.:_/`"][*self as usize].to_owned()
    }

    fn is_free_text(&self) -> bool {
        true
    }
}
