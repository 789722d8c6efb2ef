//! Tests of the bus packet format and the nodes file format.

use bytes::Bytes;

use super::packet::*;
use super::*;

fn make_node_id(byte: u8) -> NodeId {
    NodeId([byte; 40])
}

fn build_heartbeat() -> Packet {
    let address = NodeAddress { ip: "::1".to_owned(), port: 7000, tls_port: 7001, bus_port: 17_000 };
    let gossip_entry = GossipEntry {
        id: make_node_id(b'c'),
        ping_sent_seconds: 1,
        pong_received_seconds: 2,
        address: address.clone(),
        flags: NodeFlags::FAIL,
    };
    let extensions = vec![
        HeartbeatExtension::Hostname("12345678".to_owned()),
        HeartbeatExtension::HumanName("n_1".to_owned()),
        HeartbeatExtension::BlacklistedNode { id: make_node_id(b'd'), ttl_seconds: 60 },
        HeartbeatExtension::ShardId(make_node_id(b'e')),
    ];
    Packet {
        sender: make_node_id(b'a'),
        address,
        flags: NodeFlags::REPLICA,
        primary: Some(make_node_id(b'b')),
        current_epoch: 9,
        config_epoch: 8,
        replication_offset: 7,
        slots: SlotSet::from_iter([1, 16_383]),
        is_cluster_down: true,
        is_paused: true,
        is_forced: false,
        body: PacketBody::Heartbeat(HeartbeatType::Meet, vec![gossip_entry], extensions),
    }
}

fn decode_modified_heartbeat(modify: impl FnOnce(&mut [u8])) -> Result<Option<Packet>, MalformedPacket> {
    let mut bytes = build_heartbeat().encode(false).to_vec();
    modify(&mut bytes);
    Packet::decode(bytes.into(), false)
}

#[test]
fn field_offsets_match_redis() {
    let bytes = build_heartbeat().encode(false);
    assert_eq!(bytes[..24], *b"RCmb\0\0\x09\xc8\0\x01\x1b\x58\0\x02\0\x01\0\0\0\0\0\0\0\x09");
    assert_eq!([40, 80, 2127, 2128, 2168, 2215].map(|offset| bytes[offset]), [b'a', 2, 0x80, b'b', b':', 4]);
    assert_eq!(bytes[2246..2257], *b"\x1b\x59\x42\x68\0\x02\x01\x05\0\0c");
    assert_eq!(bytes[2350..2369], *b"\x1b\x58\x42\x68\0\x08\x1b\x59\0\0\0\0\0\x18\0\0\0\x001");
}

#[test]
fn every_packet_type_round_trips_and_wrong_lengths_are_rejected() {
    let build_publish = |is_sharded| PacketBody::Publish { is_sharded, channel: "news".into(), message: Bytes::new() };
    let update = PacketBody::Update { owner: make_node_id(b'c'), config_epoch: 3, slots: SlotSet::from_iter([5]) };
    let other_bodies = [
        PacketBody::Fail(make_node_id(b'c')),
        PacketBody::VoteRequest,
        PacketBody::Vote,
        PacketBody::ManualFailoverStart,
    ];
    for body in
        [build_heartbeat().body, build_publish(true), build_publish(false), update].into_iter().chain(other_bodies)
    {
        let packet = Packet { body, ..build_heartbeat() };
        let bytes = packet.encode(true);
        assert_eq!(parse_packet_length(&bytes[..16], 0), Ok(Some(bytes.len())));
        assert!((0..bytes.len()).all(|len| Packet::decode(bytes.slice(..len), true).is_err()));
        assert!(Packet::decode([&bytes[..], &[0]].concat().into(), true).is_err());
        assert_eq!(Packet::decode(bytes, true), Ok(Some(packet)));
    }
}

#[test]
fn unknown_types_are_skipped_and_invalid_fields_are_rejected() {
    assert_eq!(
        [decode_modified_heartbeat(|bytes| bytes[13] = 77), decode_modified_heartbeat(|bytes| bytes[9] = 2)],
        [Ok(None), Ok(None)]
    );
    let get_extensions = |packet: Option<Packet>| match packet.unwrap().body {
        PacketBody::Heartbeat(_, _, extensions) => extensions,
        other_body => panic!("{other_body:?}"),
    };
    assert_eq!(
        get_extensions(decode_modified_heartbeat(|bytes| bytes[2365] = 99).unwrap()),
        get_extensions(Some(build_heartbeat()))[1..]
    );
    assert_eq!(
        get_extensions(decode_modified_heartbeat(|bytes| bytes[2369] = b'\n').unwrap())[0],
        HeartbeatExtension::Hostname(String::new())
    );
    assert!(
        decode_modified_heartbeat(|bytes| bytes[41] = b' ').is_err()
            && decode_modified_heartbeat(|bytes| bytes[16] = 0x80).is_err()
    );
    assert!(
        parse_packet_length(b"GET", 0).is_err()
            && parse_packet_length(b"RCmb\x7f\0\0\0\0\x01\0\0\0\0\0\0", 1 << 40).is_err()
    );
}

/// Loads `text` as a nodes file, after expanding `A`, `B` and `C` to node IDs.
fn load_cluster(text: &str) -> Result<Cluster, String> {
    let text = text.replace('A', &"a".repeat(40)).replace('B', &"b".repeat(40)).replace('C', &"c".repeat(40));
    Cluster::new(&text, &Config::default(), 5, 0)
}

#[test]
fn nodes_file_round_trips_with_any_line_ending() {
    let text = "A 10.0.0.1:6379@16379,,tls-port=0,shard-id=C myself,master - 0 0 3 connected 0-5 9 [9->-B] [7-<-B]\n\
        B ::1:7000@17001,b.example,tls-port=7002,nodename=bee,shard-id=B master,fail - 0 0 2 disconnected 7\n\
        C :0@0,,tls-port=0,shard-id=C slave,noaddr,nofailover A 0 0 3 disconnected\n\
        vars currentEpoch 4 lastVoteEpoch 2\n";
    for variant in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', " \r\n\r\n"))] {
        let saved_text = load_cluster(&variant).unwrap().format_nodes_file();
        assert_eq!(
            saved_text
                .replace(make_node_id(b'a').as_str(), "A")
                .replace(make_node_id(b'b').as_str(), "B")
                .replace(make_node_id(b'c').as_str(), "C"),
            text
        );
    }
}

#[test]
fn invalid_nodes_file_is_rejected_with_reason() {
    for (text, expected_suffix) in [
        ("A :0@0 myself,master - 0 0 0", "line 1: too few fields"),
        ("\nA :0@0 myself,master - 0 0 0 connected 16384", "line 2: \"16384\" is not a valid slot"),
        ("A :0@0 master - 0 0 0 connected", "exactly one node must be flagged \"myself\""),
        ("A :0@0 myself,slave B 0 0 0 connected", "is referenced but not defined"),
        ("A :0 myself,master - 0 0 0 connected 1\nB :0 master - 0 0 0 connected 1", "duplicate node ID or slot"),
    ] {
        let error = load_cluster(text).err().unwrap();
        assert!(error.ends_with(expected_suffix), "{error}");
    }
}
