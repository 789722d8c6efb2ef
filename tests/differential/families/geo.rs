//! Geospatial commands. Searches use dedicated keys that contain only valid positions; stores and lookups use any key.

use super::CommandFamily;
use crate::grammar::Expansion::Template;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "GEOADD {geo-key} [NX|XX] [CH] ({point} {member})...",
        "GEOADD {geo-key} ({point} {member})...{1..20}|GEOADD {key} (NX|XX|CH)... ({point} {member})...",
        "(GEOPOS|GEOHASH) ({geo-key}|{key}) [{member}...]",
        "GEODIST ({geo-key}|{geo-key}|{key}) {member} {member} [{unit}]",
        "(GEORADIUS|GEORADIUS_RO) {geo-key} {point} {length} {unit} {with-options} {order}",
        "(GEORADIUSBYMEMBER|GEORADIUSBYMEMBER_RO) {geo-key} {member} {length} {unit} {with-options} {order}",
        "(GEORADIUS {geo-key} {point}|GEORADIUSBYMEMBER {geo-key} {member}) {length} {unit} {order} (STORE|STOREDIST) {key}",
        "GEOSEARCH {geo-key} {center} {shape} {with-options} {order}",
        "GEOSEARCH {geo-key} ({center}|{shape}|WITHDIST|STOREDIST|ANY|STORE {key})...{2..4}",
        "GEOSEARCHSTORE {key} {geo-key} {center} {shape} {order} [STOREDIST]",
    ],
    rare_commands: &["DEL {geo-key}", "SET {geo-key} a"],
    placeholders: &[
        ("geo-key", Template("map{0..3}")),
        ("member", Template("p{0..9}|p{0..200}")),
        ("point", Template("13.{digits} 38.{digits}|{-179..179}.{digits} {-85..85}.{digits}|{boundary-point}")),
        ("boundary-point", Template("(179|-179|0|-0).{digits} (84|-84|0|-0|70).{digits}")),
        ("digits", Template("{0..9}{0..9}{0..9}{0..9999}")),
        ("length", Template("{0..100}|{0..3000}.5|{0..30000}")),
        ("unit", Template("M|KM|KM|KM|FT|MI")),
        ("center", Template("FROMMEMBER {member}|FROMLONLAT {point}")),
        ("shape", Template("BYRADIUS {length} {unit}|BYBOX {length} {length} {unit}")),
        ("with-options", Template("[WITHDIST] [WITHCOORD] [WITHHASH]")),
        ("order", Template("[ASC|DESC] [COUNT {1..12} [ANY]]")),
    ],
    ..CommandFamily::EMPTY
};

register!(FAMILY);
