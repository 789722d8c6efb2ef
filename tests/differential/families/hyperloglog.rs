//! HyperLogLog commands, including a comparison of the stored bytes.

use super::CommandFamily;
use crate::grammar::Expansion::Template;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "PFADD {sketch} [{value}...]",
        "PFADD {sketch} {0..99999}...{1..200}",
        "PFCOUNT {sketch}|PFCOUNT {sketch}...",
        "PFMERGE {sketch} [{sketch}]",
        "GET {sketch}",
        "PFDEBUG (ENCODING|DECODE) {sketch}",
        "DEL {sketch}|SET {key} {word}|(PFCOUNT|PFADD|PFMERGE) {key}",
    ],
    rare_commands: &["PFDEBUG (TODENSE|GETREG) {sketch}", "FLUSHDB"],
    // Dedicated keys, since other families would corrupt the HyperLogLog strings.
    placeholders: &[("sketch", Template("sketch{0..5}"))],
    ..CommandFamily::EMPTY
};

register!(FAMILY);
