//! The cluster bus packet format of Redis. Integers are big-endian, and strings are zero-padded.
//!
//! Every packet starts with a 2,256-byte header that describes the sender. Unknown types, versions and extensions are
//! skipped. Names are written to the nodes file, so a name that could corrupt a line there is discarded.

use bytes::{Buf, BufMut, Bytes, TryGetError};

use super::{NodeAddress, NodeFlags, NodeId};
use crate::config::AnnouncedField;
use crate::engine::InternalSecret;
use crate::store::SlotSet;

const SIGNATURE: &[u8] = b"RCmb";
const VERSION: u16 = 1;
/// The start of the header: signature, total length, version, port, packet type and gossip entry count.
const PREFIX_BYTES: usize = 16;
const HEADER_BYTES: usize = 2256;
const IP_FIELD_BYTES: usize = 46;
/// The size limit of a packet without a pub/sub payload. Gossip entries for 65,535 nodes use about half of it.
const MAX_CONTROL_PACKET_BYTES: usize = 16 << 20;

const FLAG_PAUSED: u8 = 1;
const FLAG_FORCE_ACK: u8 = 1 << 1;
const FLAG_EXTENSION_DATA: u8 = 1 << 2;

/// The packet type names in CLUSTER INFO, indexed by type code.
pub const PACKET_TYPE_NAMES: [&str; 11] =
    ["ping", "pong", "meet", "fail", "publish", "auth-req", "auth-ack", "update", "mfstart", "module", "publishshard"];

/// A decoding error, after which the link must be closed.
#[derive(Debug, PartialEq, Eq)]
pub struct MalformedPacket(pub &'static str);

impl From<TryGetError> for MalformedPacket {
    fn from(_: TryGetError) -> Self {
        Self("packet length is too short for its fields")
    }
}

/// A cluster bus packet. A replica sends its primary's `config_epoch` and `slots`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub sender: NodeId,
    /// The IP is empty unless the sender announces one.
    pub address: NodeAddress,
    pub flags: NodeFlags,
    pub primary: Option<NodeId>,
    pub current_epoch: u64,
    pub config_epoch: u64,
    pub replication_offset: u64,
    pub slots: SlotSet,
    pub is_cluster_down: bool,
    /// The sender has paused writes for a manual failover, so `replication_offset` is final.
    pub is_paused: bool,
    /// The sender requests votes although its primary is not flagged FAIL (manual failover).
    pub is_forced: bool,
    pub body: PacketBody,
}

/// The heartbeat packet types. The discriminants are the type codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeartbeatType {
    /// Requests a PONG.
    Ping = 0,
    /// The reply to a PING or MEET, or an unsolicited configuration broadcast.
    Pong = 1,
    /// A PING that also makes the receiver add the sender to its known nodes.
    Meet = 2,
}

/// The type-specific data after the header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PacketBody {
    Heartbeat(HeartbeatType, Vec<GossipEntry>, Vec<HeartbeatExtension>),
    /// A majority of the primaries with slots have reported the node with this ID as failing.
    Fail(NodeId),
    Publish {
        is_sharded: bool,
        channel: Bytes,
        message: Bytes,
    },
    VoteRequest,
    Vote,
    /// Corrects a stale slot claim.
    Update {
        owner: NodeId,
        config_epoch: u64,
        slots: SlotSet,
    },
    /// MFSTART: a replica requests that its primary pause writes.
    ManualFailoverStart,
}

/// The sender's view of another node, in a heartbeat. The timestamps are Unix times in seconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GossipEntry {
    pub id: NodeId,
    pub ping_sent_seconds: u32,
    pub pong_received_seconds: u32,
    pub address: NodeAddress,
    pub flags: NodeFlags,
}

/// Optional data after the gossip entries of a heartbeat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HeartbeatExtension {
    Hostname(String),
    HumanName(String),
    BlacklistedNode { id: NodeId, ttl_seconds: u64 },
    ShardId(NodeId),
    InternalSecret(InternalSecret),
}

/// Returns the length of the packet at the start of `input`, or `None` if its prefix is incomplete. The length may
/// exceed `input.len()`. `max_message_bytes` is the size limit of a pub/sub payload.
pub fn parse_packet_length(input: &[u8], max_message_bytes: usize) -> Result<Option<usize>, MalformedPacket> {
    if !SIGNATURE.starts_with(&input[..input.len().min(SIGNATURE.len())]) {
        return Err(MalformedPacket("invalid signature"));
    }
    let Some(prefix) = input.get(..PREFIX_BYTES) else { return Ok(None) };
    let (length, type_code) = ((&prefix[4..]).get_u32() as usize, (&prefix[12..]).get_u16());
    let max_length = if matches!(type_code, 0..=3 | 5..=8) {
        MAX_CONTROL_PACKET_BYTES
    } else {
        MAX_CONTROL_PACKET_BYTES.saturating_add(max_message_bytes)
    };
    if (PREFIX_BYTES..=max_length).contains(&length) {
        Ok(Some(length))
    } else {
        Err(MalformedPacket("packet length out of range"))
    }
}

fn read_bytes(input: &mut Bytes, count: usize) -> Result<Bytes, TryGetError> {
    let available_bytes = input.len();
    if count <= available_bytes {
        Ok(input.split_to(count))
    } else {
        Err(TryGetError { requested: count, available: available_bytes })
    }
}

fn read_array<const N: usize>(input: &mut Bytes) -> Result<[u8; N], TryGetError> {
    let mut bytes = [0; N];
    input.try_copy_to_slice(&mut bytes).map(|()| bytes)
}

fn read_node_id(input: &mut Bytes) -> Result<NodeId, MalformedPacket> {
    NodeId::parse(&read_array::<40>(input)?).ok_or(MalformedPacket("invalid node ID"))
}

fn parse_padded_name(field: &[u8], name_type: AnnouncedField) -> String {
    let text = field.split(|&byte| byte == 0).next().and_then(|text| str::from_utf8(text).ok());
    text.filter(|text| name_type.validate_value(text).is_ok()).unwrap_or_default().to_owned()
}

fn write_padded_string(output: &mut Vec<u8>, text: &str, width: usize) {
    output.put_slice(text.as_bytes());
    output.put_bytes(0, width - text.len());
}

impl PacketBody {
    /// The packet type code in the header.
    pub fn type_code(&self) -> u16 {
        match self {
            Self::Heartbeat(heartbeat_type, ..) => *heartbeat_type as u16,
            Self::Fail(_) => 3,
            Self::Publish { is_sharded: false, .. } => 4,
            Self::VoteRequest => 5,
            Self::Vote => 6,
            Self::Update { .. } => 7,
            Self::ManualFailoverStart => 8,
            Self::Publish { is_sharded: true, .. } => 10,
        }
    }

    fn decode(
        input: &mut Bytes,
        [type_code, gossip_count, extension_count]: [u16; 3],
        is_tls: bool,
    ) -> Result<Self, MalformedPacket> {
        Ok(match type_code {
            0..=2 => Self::Heartbeat(
                [HeartbeatType::Ping, HeartbeatType::Pong, HeartbeatType::Meet][usize::from(type_code)],
                (0..gossip_count).map(|_| GossipEntry::decode(input, is_tls)).collect::<Result<_, _>>()?,
                (0..extension_count)
                    .filter_map(|_| HeartbeatExtension::decode(input).transpose())
                    .collect::<Result<_, _>>()?,
            ),
            3 => Self::Fail(read_node_id(input)?),
            5 => Self::VoteRequest,
            6 => Self::Vote,
            7 => Self::Update {
                config_epoch: read_epoch(input)?,
                owner: read_node_id(input)?,
                slots: SlotSet::from_bytes(&read_array(input)?),
            },
            8 => Self::ManualFailoverStart,
            _ => {
                let (channel_len, message_len) = (input.try_get_u32()? as usize, input.try_get_u32()? as usize);
                Self::Publish {
                    is_sharded: type_code == 10,
                    channel: read_bytes(input, channel_len)?,
                    message: read_bytes(input, message_len)?,
                }
            }
        })
    }

    fn encode(&self, output: &mut Vec<u8>, is_tls: bool) {
        match self {
            Self::Heartbeat(_, gossip_entries, extensions) => {
                gossip_entries.iter().for_each(|entry| entry.encode(output, is_tls));
                extensions.iter().for_each(|extension| extension.encode(output));
            }
            Self::Fail(id) => output.put_slice(&id.0),
            Self::Publish { channel, message, .. } => {
                [channel, message].iter().for_each(|part| output.put_u32(part.len() as u32));
                [channel, message].iter().for_each(|part| output.put_slice(part));
            }
            Self::Update { owner, config_epoch, slots } => {
                output.put_u64(*config_epoch);
                output.put_slice(&owner.0);
                slots.write_bytes(output);
            }
            Self::VoteRequest | Self::Vote | Self::ManualFailoverStart => {}
        }
    }
}

/// Rejects an epoch above `i64::MAX`, since received epochs are incremented and must not overflow.
fn read_epoch(input: &mut Bytes) -> Result<u64, MalformedPacket> {
    u64::try_from(input.try_get_i64()?).map_err(|_| MalformedPacket("epoch out of range"))
}

impl GossipEntry {
    fn decode(input: &mut Bytes, is_tls: bool) -> Result<Self, MalformedPacket> {
        let (id, ping_sent_seconds, pong_received_seconds) =
            (read_node_id(input)?, input.try_get_u32()?, input.try_get_u32()?);
        let ip = parse_padded_name(&read_array::<IP_FIELD_BYTES>(input)?, AnnouncedField::Ip);
        let mut trailing_fields = read_bytes(input, 10)?;
        let [first_port, bus_port, flags, second_port] = [(); 4].map(|()| trailing_fields.get_u16());
        let address = NodeAddress::from_ports(ip, [first_port, second_port, bus_port], is_tls);
        Ok(Self { id, ping_sent_seconds, pong_received_seconds, address, flags: NodeFlags::from_bits_truncate(flags) })
    }

    fn encode(&self, output: &mut Vec<u8>, is_tls: bool) {
        let Self { id, ping_sent_seconds, pong_received_seconds, address, flags } = self;
        output.put_slice(&id.0);
        output.put_u32(*ping_sent_seconds);
        output.put_u32(*pong_received_seconds);
        write_padded_string(output, &address.ip, IP_FIELD_BYTES);
        for number in
            [address.get_client_port(is_tls), address.bus_port, flags.bits(), address.get_client_port(!is_tls), 0]
        {
            output.put_u16(number);
        }
    }
}

impl HeartbeatExtension {
    fn decode(input: &mut Bytes) -> Result<Option<Self>, MalformedPacket> {
        let (length, type_code, _) = (input.try_get_u32()? as usize, input.try_get_u16()?, input.try_get_u16()?);
        if length < 8 || length % 8 != 0 {
            return Err(MalformedPacket("extension length is not a multiple of 8"));
        }
        let data = &mut read_bytes(input, length - 8)?;
        Ok(Some(match type_code {
            0 => Self::Hostname(parse_padded_name(data, AnnouncedField::Hostname)),
            1 => Self::HumanName(parse_padded_name(data, AnnouncedField::HumanNodename)),
            2 => Self::BlacklistedNode { id: read_node_id(data)?, ttl_seconds: data.try_get_u64()? },
            3 => Self::ShardId(read_node_id(data)?),
            4 => Self::InternalSecret(read_array(data)?),
            _ => return Ok(None),
        }))
    }

    fn encode(&self, output: &mut Vec<u8>) {
        let (type_code, data) = match self {
            Self::Hostname(name) => (0, [name.as_bytes(), &[0]].concat()),
            Self::HumanName(name) => (1, [name.as_bytes(), &[0]].concat()),
            Self::BlacklistedNode { id, ttl_seconds } => (2, [&id.0[..], &ttl_seconds.to_be_bytes()].concat()),
            Self::ShardId(id) => (3, id.0.to_vec()),
            Self::InternalSecret(secret) => (4, secret.to_vec()),
        };
        let padded_len = data.len().next_multiple_of(8);
        output.put_u32(8 + padded_len as u32);
        output.put_u16(type_code);
        output.put_u16(0);
        output.put_slice(&data);
        output.put_bytes(0, padded_len - data.len());
    }
}

impl Packet {
    /// Decodes a complete packet, as delimited by [`parse_packet_length`]. Returns `None` for an unknown version or
    /// type. If `is_tls`, the first port is the TLS port.
    pub fn decode(mut input: Bytes, is_tls: bool) -> Result<Option<Self>, MalformedPacket> {
        let input = &mut input;
        let mut prefix = read_bytes(input, PREFIX_BYTES)?.slice(8..);
        let [version, first_port, type_code, gossip_count] = [(); 4].map(|()| prefix.get_u16());
        if version != VERSION || !matches!(type_code, 0..=8 | 10) {
            return Ok(None);
        }
        let (current_epoch, config_epoch, replication_offset) =
            (read_epoch(input)?, read_epoch(input)?, input.try_get_u64()?);
        let (sender, slots, primary) =
            (read_node_id(input)?, SlotSet::from_bytes(&read_array(input)?), read_array::<40>(input)?);
        let primary = (primary != [0; 40]).then(|| read_node_id(&mut Bytes::copy_from_slice(&primary))).transpose()?;
        let (ip, extension_count) =
            (parse_padded_name(&read_array::<IP_FIELD_BYTES>(input)?, AnnouncedField::Ip), input.try_get_u16()?);
        let mut trailing_fields = read_bytes(input, 40)?.slice(30..);
        let [second_port, bus_port, flags] = [(); 3].map(|()| trailing_fields.get_u16());
        let (cluster_state, message_flags) = (trailing_fields.get_u8(), trailing_fields.get_u8());
        let extension_count = if message_flags & FLAG_EXTENSION_DATA == 0 { 0 } else { extension_count };
        let body = PacketBody::decode(input, [type_code, gossip_count, extension_count], is_tls)?;
        if !input.is_empty() {
            return Err(MalformedPacket("trailing bytes after the last field"));
        }
        Ok(Some(Self {
            sender,
            address: NodeAddress::from_ports(ip, [first_port, second_port, bus_port], is_tls),
            flags: NodeFlags::from_bits_truncate(flags),
            primary,
            current_epoch,
            config_epoch,
            replication_offset,
            slots,
            is_cluster_down: cluster_state != 0,
            is_paused: message_flags & FLAG_PAUSED != 0,
            is_forced: message_flags & FLAG_FORCE_ACK != 0,
            body,
        }))
    }

    /// Encodes the packet in the format that [`Packet::decode`] reads.
    pub fn encode(&self, is_tls: bool) -> Bytes {
        let (gossip_count, extension_count) = match &self.body {
            PacketBody::Heartbeat(_, gossip_entries, extensions) => {
                (gossip_entries.len() as u16, extensions.len() as u16)
            }
            _ => (0, 0),
        };
        let mut output = Vec::with_capacity(HEADER_BYTES + 512);
        output.put_slice(SIGNATURE);
        output.put_u32(0);
        [VERSION, self.address.get_client_port(is_tls), self.body.type_code(), gossip_count]
            .iter()
            .for_each(|&it| output.put_u16(it));
        [self.current_epoch, self.config_epoch, self.replication_offset].iter().for_each(|&it| output.put_u64(it));
        output.put_slice(&self.sender.0);
        self.slots.write_bytes(&mut output);
        output.put_slice(&self.primary.map_or([0; 40], |id| id.0));
        write_padded_string(&mut output, &self.address.ip, IP_FIELD_BYTES);
        output.put_u16(extension_count);
        output.put_bytes(0, 30);
        [self.address.get_client_port(!is_tls), self.address.bus_port, self.flags.bits()]
            .iter()
            .for_each(|&it| output.put_u16(it));
        let message_flags = FLAG_EXTENSION_DATA
            | (u8::from(self.is_paused) * FLAG_PAUSED)
            | (u8::from(self.is_forced) * FLAG_FORCE_ACK);
        output.put_slice(&[self.is_cluster_down.into(), message_flags, 0, 0]);
        self.body.encode(&mut output, is_tls);
        let length = output.len() as u32;
        output[4..8].copy_from_slice(&length.to_be_bytes());
        output.into()
    }
}
