//! The reply to CONFIG REWRITE and ACL SAVE, which waits until a background thread has written the file.

use crate::engine::{Context, Engine, Error, Result, SettingsWrite, WaitCondition};
use crate::protocol::Reply;

struct WriteFinishedCondition {
    write: SettingsWrite,
    error_prefix: &'static str,
}

impl WaitCondition for WriteFinishedCondition {
    fn is_met(&self, _: &Engine) -> bool {
        self.write.get().is_some()
    }

    fn write_reply(&self, _: &Engine, reply: &mut Reply) -> Result {
        let result = self.write.get().ok_or(Error::new("UNBLOCKED client unblocked before the file was written"))?;
        result.as_ref().map(|()| reply.write_ok()).map_err(|reason| format!("{}: {reason}", self.error_prefix).into())
    }
}

/// Replies with the result of `write` once it has finished. A client that cannot block, such as one in a transaction,
/// makes the main thread wait.
pub fn reply_after_write(
    cx: &mut Context,
    write: SettingsWrite,
    error_prefix: &'static str,
    reply: &mut Reply,
) -> Result {
    if cx.is_nested() || cx.is_replaying() {
        write.wait();
    }
    cx.block_until(WriteFinishedCondition { write, error_prefix }, None, reply)
}
