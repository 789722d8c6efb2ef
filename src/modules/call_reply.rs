//! `RedisModuleCallReply`: the reply to `RedisModule_Call`, parsed into a tree.

use std::ffi::c_int;
use std::sync::Arc;

use bytes::Bytes;

use super::abi::{ApiStatus, OutParam};
use super::api::functions;
use super::auto_memory::{AutoMemory, Handle};
use super::call::Promise;
use super::context::ModuleContext;
use super::replies::{ReplyBuilder, write_aggregate_header};
use super::strings::ModuleStr;
use crate::protocol::number::{parse_f64, parse_i64};

functions! {
    FreeCallReply: free_call_reply,
    CallReplyType: call_reply_type,
    CallReplyLength: call_reply_length,
    CallReplyInteger: call_reply_integer,
    CallReplyDouble: call_reply_double,
    CallReplyBool: call_reply_bool,
    CallReplyBigNumber: call_reply_big_number,
    CallReplyVerbatim: call_reply_verbatim,
    CallReplyStringPtr: call_reply_string_ptr,
    CallReplyProto: call_reply_proto,
    CallReplyArrayElement: call_reply_element::<b'*'>,
    CallReplySetElement: call_reply_element::<b'~'>,
    CallReplyMapElement: call_reply_pair_element::<b'%'>,
    CallReplyAttribute: call_reply_attribute,
    CallReplyAttributeElement: call_reply_pair_element::<b'|'>,
    CreateStringFromCallReply: create_string_from_call_reply,
    ReplyWithCallReply: reply_with_call_reply,
}

const NULL_TYPE: u8 = b'_';

pub type CallReplyHandle = Handle<CallReply>;

#[derive(Default)]
pub struct CallReply {
    /// The RESP3 type byte.
    type_byte: u8,
    /// The complete RESP encoding, including nested elements.
    encoded: Bytes,
    /// The string payload, or the digits of a number.
    text: Bytes,
    elements: Vec<CallReplyHandle>,
    attribute: Option<CallReplyHandle>,
    /// Only a root is freed directly. Nested replies are freed with their parent.
    is_root: bool,
    /// Set while the command is blocked, in which case the reply has no contents.
    pub promise: Option<Arc<Promise>>,
}

impl Drop for CallReply {
    fn drop(&mut self) {
        // SAFETY: these handles come from `Handle::new_child`, which does not track them.
        self.elements.drain(..).chain(self.attribute.take()).for_each(|child| unsafe { child.free_untracked() });
    }
}

impl CallReply {
    /// Parses the first reply in `encoded`. A module command may have written no reply, which is treated as null.
    pub fn from_encoded(auto_memory: &AutoMemory, encoded: Vec<u8>) -> CallReplyHandle {
        let mut reply = Self::parse(auto_memory, &mut encoded.into()).unwrap_or_else(|| Self::with_type(NULL_TYPE));
        reply.is_root = true;
        Handle::new(Some(auto_memory), reply)
    }

    pub fn from_promise(auto_memory: &AutoMemory, promise: Arc<Promise>) -> CallReplyHandle {
        let mut reply = Self::with_type(0);
        (reply.is_root, reply.promise) = (true, Some(promise));
        Handle::new(Some(auto_memory), reply)
    }

    fn with_type(type_byte: u8) -> Self {
        let mut reply = Self::default();
        reply.type_byte = type_byte;
        reply
    }

    fn parse(auto_memory: &AutoMemory, input: &mut Bytes) -> Option<Self> {
        let original_input = input.clone();
        let mut take_line = |len: usize| (len + 2 <= input.len()).then(|| input.split_to(len + 2).slice(..len));
        let line = take_line(memchr::memmem::find(&original_input, b"\r\n").filter(|&len| len > 0)?)?;
        let mut reply = Self::with_type(line[0]);
        reply.text = line.slice(1..);
        match (reply.type_byte, parse_i64(&reply.text).and_then(|count| usize::try_from(count).ok())) {
            (b'$' | b'*', None) => reply.type_byte = NULL_TYPE,
            (b'$' | b'=', len) => reply.text = take_line(len?)?,
            (b'*' | b'~' | b'>' | b'%' | b'|', count) => {
                for _ in 0..count?.saturating_mul(reply.elements_per_entry()) {
                    reply.elements.push(Handle::new_child(Some(auto_memory), Self::parse(auto_memory, input)?));
                }
            }
            _ => {}
        }
        if reply.type_byte == b'|' {
            let attribute = std::mem::replace(&mut reply, Self::parse(auto_memory, input)?);
            reply.attribute.get_or_insert_with(|| Handle::new_child(Some(auto_memory), attribute));
        }
        reply.encoded = original_input.slice(..original_input.len() - input.len());
        Some(reply)
    }

    /// Returns the number of elements per entry: 2 for maps and attributes, otherwise 1.
    fn elements_per_entry(&self) -> usize {
        if matches!(self.type_byte, b'%' | b'|') { 2 } else { 1 }
    }

    pub fn get_text_if_type(&self, type_bytes: &[u8]) -> Option<&[u8]> {
        type_bytes.contains(&self.type_byte).then_some(&self.text)
    }

    fn requires_resp3(&self) -> bool {
        self.encoded.first().is_some_and(|type_byte| !b"+-:$*".contains(type_byte))
            || self.elements.iter().any(|it| it.requires_resp3())
    }

    fn write_reply(&self, output: &mut ReplyBuilder) {
        self.attribute.iter().for_each(|attribute| attribute.write_reply(output));
        let (reply, text) = (&mut output.reply, &self.text[..]);
        match self.type_byte {
            b'-' => output.write_error(text),
            b'+' => reply.write_status(text),
            b':' => reply.write_integer(parse_i64(text).unwrap_or(0)),
            b'$' => reply.write_shared_bulk((&self.text).into()),
            b',' => reply.write_formatted_double(text),
            b'#' => reply.write_boolean(text == b"t"),
            b'(' => reply.write_big_number(text),
            b'=' => reply.write_verbatim([text[0], text[1], text[2]], &text[4..]),
            NULL_TYPE if self.encoded.starts_with(b"*") => reply.write_null_array(),
            NULL_TYPE => reply.write_null(),
            type_byte => write_aggregate_header(reply, type_byte, self.elements.len() / self.elements_per_entry()),
        }
        self.elements.iter().for_each(|element| element.write_reply(output));
    }
}

extern "C" fn free_call_reply(reply: Option<CallReplyHandle>) {
    reply.into_iter().filter(|reply| reply.is_root).for_each(Handle::free);
}

extern "C" fn call_reply_type(reply: Option<CallReplyHandle>) -> c_int {
    const TYPES: [&[u8]; 13] = [b"+$", b"-", b":", b"*>", b"_", b"%", b"~", b"#", b",", b"(", b"=", b"|", b"\0"];
    reply
        .and_then(|reply| TYPES.iter().position(|type_bytes| type_bytes.contains(&reply.type_byte)))
        .map_or(-1, |index| index as c_int)
}

extern "C" fn call_reply_length(reply: CallReplyHandle) -> usize {
    reply.get_text_if_type(b"+$-").map_or(reply.elements.len() / reply.elements_per_entry(), <[u8]>::len)
}

extern "C" fn call_reply_integer(reply: CallReplyHandle) -> i64 {
    reply.get_text_if_type(b":").and_then(parse_i64).unwrap_or(i64::MIN)
}

extern "C" fn call_reply_double(reply: CallReplyHandle) -> f64 {
    reply.get_text_if_type(b",").map_or(i64::MIN as f64, |digits| parse_f64(digits).unwrap_or(f64::NAN))
}

extern "C" fn call_reply_bool(reply: CallReplyHandle) -> c_int {
    reply.get_text_if_type(b"#").map_or(c_int::MIN, |text| (text == b"t").into())
}

extern "C" fn call_reply_big_number(reply: CallReplyHandle, len: OutParam<usize>) -> *const u8 {
    len.set_len_and_get_ptr(reply.get_text_if_type(b"("))
}

extern "C" fn call_reply_verbatim(
    reply: CallReplyHandle,
    len: OutParam<usize>,
    format: OutParam<*const u8>,
) -> *const u8 {
    len.set_len_and_get_ptr(
        reply.get_text_if_type(b"=").inspect(|payload| format.set(payload.as_ptr())).map(|payload| &payload[4..]),
    )
}

extern "C" fn call_reply_string_ptr(reply: CallReplyHandle, len: OutParam<usize>) -> *const u8 {
    len.set_len_and_get_ptr(reply.get_text_if_type(b"+$-"))
}

extern "C" fn call_reply_proto(reply: CallReplyHandle, len: OutParam<usize>) -> *const u8 {
    len.set_len_and_get_ptr(Some(&reply.encoded))
}

extern "C" fn call_reply_element<const TYPE_BYTE: u8>(reply: CallReplyHandle, index: usize) -> Option<CallReplyHandle> {
    // SAFETY: `FreeCallReply` ignores a nested reply, and by the API contract it is not used after its parent is freed.
    reply
        .elements
        .get(index)
        .filter(|_| reply.type_byte == TYPE_BYTE)
        .map(|element| unsafe { element.clone_borrowed() })
}

extern "C" fn call_reply_pair_element<const TYPE_BYTE: u8>(
    reply: CallReplyHandle,
    index: usize,
    key: OutParam<CallReplyHandle>,
    value: OutParam<CallReplyHandle>,
) -> ApiStatus {
    let pair = reply.elements.as_chunks().0.get(index).filter(|_| reply.type_byte == TYPE_BYTE);
    // SAFETY: as in `call_reply_element`.
    let result = pair.map(|[key_reply, value_reply]| unsafe {
        key.set(key_reply.clone_borrowed());
        value.set(value_reply.clone_borrowed());
    });
    result.into()
}

extern "C" fn call_reply_attribute(reply: CallReplyHandle) -> Option<CallReplyHandle> {
    // SAFETY: as in `call_reply_element`.
    reply.attribute.as_ref().map(|attribute| unsafe { attribute.clone_borrowed() })
}

extern "C" fn create_string_from_call_reply(reply: CallReplyHandle) -> Option<ModuleStr> {
    reply.get_text_if_type(b"+$-:").map(|text| ModuleStr::new_for_module(reply.auto_memory(), text))
}

extern "C" fn reply_with_call_reply(ctx: &ModuleContext, reply: CallReplyHandle) -> ApiStatus {
    let write_result = ctx.reply_target.with_builder(|output| {
        let is_representable = reply.promise.is_none() && (output.reply.is_resp3() || !reply.requires_resp3());
        is_representable.then(|| reply.write_reply(output))
    });
    write_result.unwrap_or(Some(())).into()
}
