//! The functions with which a handler blocks its client. `clients/blocking.rs` describes the retries.

use crate::engine::{BlockRequest, Context, DbKey, Error, Result, WaitCondition};
use crate::protocol::Reply;
use crate::protocol::number::parse_f64;
use crate::store::{Key, Millis, ValueType};

impl Context<'_> {
    /// Parses `timeout` as decimal seconds and returns the monotonic deadline. Zero means no deadline.
    pub fn parse_timeout_seconds(&self, timeout: &[u8]) -> Result<Option<Millis>> {
        let seconds = parse_f64(timeout).ok_or(Error::new("ERR timeout is not a float or out of range"))?;
        self.compute_deadline((seconds * 1000.0).ceil() as i64)
    }

    /// Returns the monotonic deadline `timeout_ms` from now. Zero means no deadline.
    pub fn compute_deadline(&self, timeout_ms: Millis) -> Result<Option<Millis>> {
        match timeout_ms {
            ..0 => Err(Error::new("ERR timeout is negative")),
            0 => Ok(None),
            _ => self
                .engine
                .monotonic_ms()
                .checked_add(timeout_ms)
                .map(Some)
                .ok_or(Error::new("ERR timeout is out of range")),
        }
    }

    /// Blocks the client on `keys` after the handler returns. The handler must write no reply.
    ///
    /// Returns the request, for the handler to adjust. Returns `None` inside a transaction or script, where commands
    /// cannot block: the handler must then reply.
    #[must_use]
    pub fn block_on_keys<'k>(
        &mut self,
        keys: impl IntoIterator<Item = Key<'k>>,
        value_type: ValueType,
        deadline: Option<Millis>,
    ) -> Option<&mut BlockRequest> {
        if self.is_nested {
            return None;
        }
        let db_keys = keys.into_iter().map(|key| DbKey::new(self.db, key)).collect();
        let request = BlockRequest::new(db_keys, value_type, deadline);
        Some(self.block_request.insert(Box::new(request)))
    }

    /// Replies when `condition` is met or `deadline` has passed. Inside a transaction or script, replies immediately.
    pub fn block_until(
        &mut self,
        condition: impl WaitCondition + 'static,
        deadline: Option<Millis>,
        reply: &mut Reply,
    ) -> Result {
        if !condition.is_met(self.engine)
            && let Some(request) = self.block_on_keys([], ValueType::String, deadline)
        {
            request.set_condition(Box::new(condition));
            return Ok(());
        }
        condition.write_reply(self.engine, reply)
    }

    /// Retries the clients blocked on `key`, after a change that records no key event.
    pub fn signal_key_ready(&mut self, key: Key) {
        self.engine.clients.blocked_mut().signal_key_ready(self.db, key);
    }
}
