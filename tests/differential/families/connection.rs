//! Connection commands and unknown commands.
//!
//! The server tests cover AUTH, because Redis 8.8 drops the reply to a failed AUTH inside a pipeline.

use super::CommandFamily;
use crate::rules::match_reply_type;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "PING [{value}]|ECHO {value}",
        "CLIENT (GETNAME|ID|SETNAME {word}|SETINFO (LIB-NAME|LIB-VER) {word}|(NO-EVICT|NO-TOUCH) (ON|OFF))",
        "TIME|NO-SUCH-COMMAND [{word}...]",
    ],
    rules: &[("CLIENT ID", match_reply_type), ("TIME", match_reply_type)],
    ..CommandFamily::EMPTY
};

register!(FAMILY);
