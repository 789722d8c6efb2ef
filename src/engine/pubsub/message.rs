//! Encodes a message once per protocol version, and appends it to the push buffers of its recipients.

use crate::engine::{ClientId, Clients};
use crate::protocol::{BytesRef, MIN_SHARED_BYTES, Protocol, Reply, ReplyPosition};

/// Several recipients share a frame of at least this size. Below it, a copy costs less than a reference and its entry
/// in a vectored write.
const MIN_SHARED_FRAME_BYTES: usize = 1024;

/// Buffers that are empty between messages, and are kept to reuse their allocations.
#[derive(Default)]
pub(super) struct MessageEncoder {
    resp2_frame: Reply,
    resp3_frame: Reply,
}

impl MessageEncoder {
    /// Sends a push message that consists of `header_fields` and `payload` to each of `recipients`.
    pub fn send_message(
        &mut self,
        clients: &mut Clients,
        recipients: impl ExactSizeIterator<Item = ClientId>,
        header_fields: &[&[u8]],
        payload: BytesRef,
    ) {
        let has_several_recipients = recipients.len() > 1;
        for id in recipients {
            let push_buffer = clients.get_push_buffer(id);
            let frame = match push_buffer.protocol {
                Protocol::Resp2 => &mut self.resp2_frame,
                Protocol::Resp3 => &mut self.resp3_frame,
            };
            if frame.position() == ReplyPosition::default() {
                frame.protocol = push_buffer.protocol;
                encode_frame(frame, header_fields, payload, has_several_recipients);
            }
            push_buffer.append(frame, ReplyPosition::default());
        }
        self.resp2_frame.reset(2 * MIN_SHARED_BYTES);
        self.resp3_frame.reset(2 * MIN_SHARED_BYTES);
    }
}

fn encode_frame(frame: &mut Reply, header_fields: &[&[u8]], payload: BytesRef, has_several_recipients: bool) {
    frame.write_push_len(header_fields.len() + 1);
    header_fields.iter().for_each(|field| frame.write_bulk(field));
    if payload.len() < MIN_SHARED_BYTES {
        frame.write_bulk(&*payload);
        if has_several_recipients && frame.len() >= MIN_SHARED_FRAME_BYTES {
            frame.share_content();
        }
    } else {
        frame.write_shared_bulk((&payload.to_bytes()).into());
    }
}
