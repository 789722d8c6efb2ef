//! The filters that select clients in CLIENT LIST and CLIENT KILL.

use std::collections::BTreeSet;
use std::mem;

use super::client_list::{format_client_capabilities, format_client_flags};
use crate::commands::expiry_options::match_keyword;
use crate::engine::{Args, Client, ClientFlags, ClientId, Engine, Error, Result, format_excerpt};
use crate::net::Address;
use crate::protocol::number::parse_i64;

/// The letters that the FLAGS filter accepts. Some denote states that only Valkey's clients can have.
const FLAG_LETTERS: &[u8] = b"OSMPxbtRBdcuAUreThIiEHN";
const CAPABILITY_LETTERS: &[u8] = b"r";

/// Builds a usage string that ends with the filters.
macro_rules! build_filter_usage {
    ($start:literal) => {
        concat!(
            $start,
            "[ID client-id [client-id ...]] [TYPE <NORMAL | MASTER | PRIMARY | SLAVE | REPLICA | PUBSUB>] ",
            "[USER username] [ADDR ip:port] [LADDR ip:port] [IP ip] [NAME name] [FLAGS flags] [CAPA capabilities] ",
            "[DB db] [LIB-NAME libname] [LIB-VER libver] [MAXAGE seconds] [IDLE seconds] [SKIPME <YES | NO>] ",
            "[NOT-ID client-id [client-id ...]] [NOT-TYPE type] [NOT-USER username] [NOT-ADDR ip:port] ",
            "[NOT-LADDR ip:port] [NOT-IP ip] [NOT-NAME name] [NOT-FLAGS flags] [NOT-CAPA capabilities] [NOT-DB db] ",
            "[NOT-LIB-NAME libname] [NOT-LIB-VER libver]"
        )
    };
}
pub(super) use build_filter_usage;

/// The values of the TYPE filter.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ClientType {
    Normal,
    Subscriber,
    Replica,
    Primary,
}

impl ClientType {
    fn parse(name: &[u8]) -> Result<Self> {
        match name.to_ascii_lowercase().as_slice() {
            b"normal" => Ok(Self::Normal),
            b"pubsub" => Ok(Self::Subscriber),
            b"replica" | b"slave" => Ok(Self::Replica),
            b"master" | b"primary" => Ok(Self::Primary),
            _ => Err(format!("ERR Unknown client type '{}'", format_excerpt(name)).into()),
        }
    }

    fn from_client(client: &Client) -> Self {
        let client_types = [
            (ClientFlags::REPLICA, Self::Replica),
            (ClientFlags::PRIMARY, Self::Primary),
            (ClientFlags::SUBSCRIBED, Self::Subscriber),
        ];
        client_types
            .into_iter()
            .find(|(flag, _)| client.flags.contains(*flag))
            .map_or(Self::Normal, |(_, client_type)| client_type)
    }
}

/// One filter, with its value.
enum Condition<'a> {
    PublicIds(BTreeSet<u64>),
    Type(ClientType),
    UserName(&'a [u8]),
    Address(&'a [u8]),
    LocalAddress(&'a [u8]),
    Ip(&'a [u8]),
    Name(&'a [u8]),
    LibraryName(&'a [u8]),
    LibraryVersion(&'a [u8]),
    /// The client has every one of these flag letters.
    Flags(Vec<u8>),
    /// The client has every one of these capability letters.
    Capabilities(Vec<u8>),
    Database(usize),
    /// MAXAGE.
    MinAgeSeconds(i64),
    MinIdleSeconds(i64),
}

impl<'a> Condition<'a> {
    /// Parses the filter with the lowercase `name`, whose value starts at `index`. Returns it with the index of the
    /// next filter. `is_negated` is true if `name` had the prefix `NOT-`.
    fn parse(engine: &Engine, args: &Args<'a>, name: &[u8], index: usize, is_negated: bool) -> Result<(Self, usize)> {
        let value = args.get(index).ok_or(Error::SYNTAX)?;
        let parse_letters = |description: &str, valid_letters: &[u8]| {
            if value.iter().all(|letter| valid_letters.contains(letter)) {
                return Ok(Vec::from_iter(valid_letters.iter().copied().filter(|letter| value.contains(letter))));
            }
            let filter_name =
                if is_negated { format!("NOT-{}", description.to_uppercase()) } else { "provided".into() };
            Err(format!("ERR Unknown {description} found in the {filter_name} filter: {}", format_excerpt(value)))
        };
        let condition = match name {
            b"id" => {
                let end = (index + 1..args.len()).find(|&index| args.parse_integer(index).is_err());
                let parse_id = |index| args.parse_count(index, 1, Error::new("ERR client-id should be greater than 0"));
                let end = end.unwrap_or(args.len());
                let public_ids = (index..end).map(|index| Ok(parse_id(index)? as u64)).collect::<Result<_>>()?;
                return Ok((Self::PublicIds(public_ids), end));
            }
            b"type" => Self::Type(ClientType::parse(value)?),
            b"user" if engine.admission.users().get(value).is_some() => Self::UserName(value),
            b"user" => return Err(format!("ERR No such user '{}'", format_excerpt(value)).into()),
            b"addr" => Self::Address(value),
            b"laddr" => Self::LocalAddress(value),
            b"ip" => Self::Ip(value),
            b"name" => Self::Name(value),
            b"lib-name" => Self::LibraryName(value),
            b"lib-ver" => Self::LibraryVersion(value),
            b"flags" => Self::Flags(parse_letters("flags", FLAG_LETTERS)?),
            b"capa" => Self::Capabilities(parse_letters("capa", CAPABILITY_LETTERS)?),
            b"db" => Self::Database(parse_database(engine, value, if is_negated { "NOT-DB" } else { "DB" })?),
            b"maxage" if !is_negated => Self::MinAgeSeconds(parse_seconds(value, "maxage")?),
            b"idle" if !is_negated => Self::MinIdleSeconds(parse_seconds(value, "idle")?),
            _ => return Err(Error::SYNTAX),
        };
        Ok((condition, index + 1))
    }

    fn is_satisfied(&self, engine: &Engine, id: ClientId) -> bool {
        let (client, now) = (&engine.clients[id], engine.monotonic_ms());
        let equals_attribute = |attribute: &str, text: &[u8]| !attribute.is_empty() && attribute.as_bytes() == text;
        let contains_all = |text: &str, letters: &[u8]| letters.iter().all(|letter| text.as_bytes().contains(letter));
        match self {
            Self::PublicIds(public_ids) => public_ids.contains(&client.public_id),
            Self::Type(client_type) => *client_type == ClientType::from_client(client),
            Self::UserName(name) => client.user().is_some_and(|user| *user.name == **name),
            Self::Address(address) => client.address.to_string().as_bytes() == *address,
            Self::LocalAddress(address) => client.local_address.to_string().as_bytes() == *address,
            Self::Ip(ip) => matches!(client.address, Address::Tcp(it) if it.ip().to_string().as_bytes() == *ip),
            Self::Name(name) => equals_attribute(&client.name, name),
            Self::LibraryName(name) => equals_attribute(&client.library_name, name),
            Self::LibraryVersion(version) => equals_attribute(&client.library_version, version),
            Self::Flags(letters) => contains_all(&format_client_flags(engine, id), letters),
            Self::Capabilities(letters) => contains_all(format_client_capabilities(client), letters),
            Self::Database(db) => client.db == *db,
            Self::MinAgeSeconds(seconds) => (now - client.created_at) / 1000 >= *seconds,
            Self::MinIdleSeconds(seconds) => (now - client.last_active_at) / 1000 >= *seconds,
        }
    }
}

fn parse_filter_integer(value: &[u8], filter_name: &str) -> Result<i64> {
    parse_i64(value).ok_or_else(|| format!("ERR {filter_name} is not an integer or out of range").into())
}

fn parse_seconds(value: &[u8], filter_name: &str) -> Result<i64> {
    let seconds = Some(parse_filter_integer(value, filter_name)?).filter(|&seconds| seconds > 0);
    seconds.ok_or_else(|| format!("ERR {filter_name} should be greater than 0").into())
}

fn parse_database(engine: &Engine, value: &[u8], filter_name: &str) -> Result<usize> {
    let max_db = engine.keyspace.databases().len() - 1;
    let db = usize::try_from(parse_filter_integer(value, filter_name)?).ok().filter(|&db| db <= max_db);
    db.ok_or_else(|| format!("ERR {filter_name} number should be between 0 and {max_db}").into())
}

/// A set of filters. A client matches if it satisfies all of them.
pub(super) struct ClientFilter<'a> {
    /// Each condition, with true if it is negated.
    conditions: Vec<(Condition<'a>, bool)>,
    skips_caller: bool,
}

impl<'a> ClientFilter<'a> {
    /// Creates a filter that matches the client whose remote address is `address`.
    pub fn from_address(address: &'a [u8]) -> Self {
        Self { conditions: vec![(Condition::Address(address), false)], skips_caller: false }
    }

    /// Parses the arguments after the subcommand name. If `is_kill`, SKIPME defaults to YES.
    pub fn parse(engine: &Engine, args: &Args<'a>, is_kill: bool) -> Result<Self> {
        let (mut filter, mut index) = (Self { conditions: Vec::new(), skips_caller: is_kill }, 2);
        while index < args.len() {
            if args.is_keyword(index, "skipme") {
                let value = args.get(index + 1).and_then(|value| match_keyword(value, [("yes", true), ("no", false)]));
                (filter.skips_caller, index) = (value.ok_or(Error::SYNTAX)?, index + 2);
                continue;
            }
            let name = args.at(index).to_ascii_lowercase();
            let (name, is_negated) = name.strip_prefix(b"not-").map_or((&*name, false), |name| (name, true));
            let (condition, next_index) = Condition::parse(engine, args, name, index + 1, is_negated)?;
            // In Redis, the last ID filter of CLIENT KILL replaces the earlier ones.
            filter.add_condition(condition, is_negated, is_negated || !is_kill);
            index = next_index;
        }
        Ok(filter)
    }

    /// A repeated filter replaces the earlier one, except that client IDs accumulate if `merges_ids`.
    fn add_condition(&mut self, condition: Condition<'a>, is_negated: bool, merges_ids: bool) {
        let filter_type = (mem::discriminant(&condition), is_negated);
        let earlier_entry = self.conditions.iter_mut().find(|it| (mem::discriminant(&it.0), it.1) == filter_type);
        match (earlier_entry, condition) {
            (Some((Condition::PublicIds(ids), _)), Condition::PublicIds(new_ids)) if merges_ids => ids.extend(new_ids),
            (Some((earlier_condition, _)), condition) => *earlier_condition = condition,
            (None, condition) => self.conditions.push((condition, is_negated)),
        }
    }

    /// Returns the matching clients, oldest first. `caller` is the client that executes the command.
    pub fn find_matching_clients(&self, engine: &Engine, caller: ClientId) -> Vec<ClientId> {
        let required_ids = self.conditions.iter().find_map(|entry| match entry {
            (Condition::PublicIds(public_ids), false) => Some(public_ids),
            _ => None,
        });
        let mut ids: Vec<_> = match required_ids {
            Some(public_ids) => public_ids.iter().filter_map(|&it| engine.clients.find_by_public_id(it)).collect(),
            None => engine.clients.iter().map(|(id, _)| id).collect(),
        };
        ids.retain(|&id| {
            !(self.skips_caller && id == caller)
                && self
                    .conditions
                    .iter()
                    .all(|(condition, is_negated)| condition.is_satisfied(engine, id) != *is_negated)
        });
        ids.sort_unstable_by_key(|&id| engine.clients[id].public_id);
        ids
    }
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn each_filter_and_its_negation_select_complementary_clients() {
        let mut server = Harness::new();
        let other_client = server.connect_client();
        server.run_command("ACL SETUSER ann on nopass +@all");
        for line in [
            "AUTH ann any",
            "SELECT 3",
            "CLIENT SETNAME worker",
            "CLIENT SETINFO lib-name glide",
            "CLIENT SETINFO lib-ver 2",
            "CLIENT CAPA unknown redirect",
            "CLIENT NO-TOUCH ON",
            "MULTI",
        ] {
            assert_eq!(server.run_command_as(other_client, line), "+OK", "{line}");
        }
        server.advance_clock(3000);
        let mut list_client_ids = |filters: &str| {
            let list = server.run_command(&format!("CLIENT LIST {filters}"));
            Vec::from_iter(list.lines().filter_map(|line| line.split(' ').next())).join(" ")
        };
        for filter in [
            "ID 2 9",
            "USER ann",
            "ADDR 127.0.0.1:50001",
            "NAME worker",
            "LIB-NAME glide",
            "LIB-VER 2",
            "DB 3",
            "FLAGS Tx",
            "CAPA r",
        ] {
            assert_eq!(list_client_ids(filter), "id=2", "{filter}");
            assert_eq!(list_client_ids(&format!("NOT-{filter}")), "id=1", "{filter}");
        }
        for (filters, expected_ids) in [
            ("IDLE 3", "id=2"),
            ("SKIPME yes", "id=2"),
            ("ID 2 1", "id=2 id=1"),
            ("ID 2 1 FLAGS N", "id=1"),
            ("IP 127.0.0.1 NOT-TYPE primary", "id=1 id=2"),
            ("IP 127.0.0", ""),
            ("NAME ''", ""),
            ("DB 3 DB 0", "id=1"),
            ("NOT-ID 1 NOT-ID 2", ""),
            ("ID 2 ID 1", "id=1 id=2"),
        ] {
            assert_eq!(list_client_ids(filters), expected_ids, "{filters}");
        }
    }

    #[test]
    fn invalid_filters_are_rejected() {
        Harness::new().assert_replies(&[
            ("CLIENT LIST ID 1 x", "-ERR Invalid client ID"),
            ("CLIENT KILL ID 2 0", "-ERR client-id should be greater than 0"),
            ("CLIENT KILL IDLE 0", "-ERR idle should be greater than 0"),
            ("CLIENT KILL NOT-IDLE 1", "-ERR syntax error"),
            ("CLIENT LIST NOT-DB 16", "-ERR NOT-DB number should be between 0 and 15"),
            ("CLIENT LIST DB x", "-ERR DB is not an integer or out of range"),
            ("CLIENT LIST FLAGS NQ", "-ERR Unknown flags found in the provided filter: NQ"),
            ("CLIENT LIST NOT-CAPA x", "-ERR Unknown capa found in the NOT-CAPA filter: x"),
            ("CLIENT LIST NAME", "-ERR syntax error"),
        ]);
    }
}
