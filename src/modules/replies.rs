//! The `RedisModule_ReplyWith*` functions. They write to a `Reply` like built-in commands do, so they support RESP2,
//! RESP3 and Lua.

use std::cell::RefCell;
use std::ffi::{c_int, c_long};

use super::abi::{ApiStatus, ArrayLen, ArrayPtr, CStrPtr, VarArgs};
use super::api::functions;
use super::context::{CallbackReason, ModuleContext, ReplyTarget};
use super::strings::ModuleStr;
use crate::engine::{Diagnostics, Error};
use crate::protocol::{DeferredHeader, Protocol, Reply};

functions! {
    WrongArity: reply_with_wrong_arity,
    ReplyWithError: reply_with_error,
    ReplyWithSimpleString: reply_with_simple_string,
    ReplyWithLongLong: reply_with_long_long,
    ReplyWithDouble: reply_with_double,
    ReplyWithBool: reply_with_bool,
    ReplyWithBigNumber: reply_with_big_number,
    ReplyWithString: reply_with_string,
    ReplyWithStringBuffer: reply_with_string_buffer,
    ReplyWithCString: reply_with_c_string,
    ReplyWithEmptyString: reply_with_empty_string,
    ReplyWithVerbatimString: reply_with_verbatim_string,
    ReplyWithVerbatimStringType: reply_with_verbatim_string_type,
    ReplyWithNull: reply_with_null,
    ReplyWithNullArray: reply_with_null_array,
    ReplyWithEmptyArray: reply_with_empty_array,
    ReplyWithArray: reply_with_aggregate::<b'*'>,
    ReplyWithMap: reply_with_aggregate::<b'%'>,
    ReplyWithSet: reply_with_aggregate::<b'~'>,
    ReplyWithAttribute: reply_with_aggregate::<b'|'>,
    ReplySetArrayLength: reply_set_aggregate_length::<b'*'>,
    ReplySetMapLength: reply_set_aggregate_length::<b'%'>,
    ReplySetSetLength: reply_set_aggregate_length::<b'~'>,
    ReplySetAttributeLength: reply_set_aggregate_length::<b'|'>,
    ;
    ReplyWithErrorFormat: ternkv_error_format,
    ReplyWithLongDouble: ternkv_reply_long_double,
}

/// Accumulates the replies that a module writes.
#[derive(Default)]
pub struct ReplyBuilder {
    pub reply: Reply,
    /// Aggregates with a postponed length that has not been set yet.
    deferred_headers: Vec<DeferredHeader>,
    errors: Vec<Error>,
}

impl ReplyBuilder {
    /// Creates a builder that appends to `reply`.
    pub fn new(reply: Reply) -> Self {
        Self { reply, ..Self::default() }
    }

    pub fn with_protocol(protocol: Protocol) -> Self {
        let mut output = Self::default();
        output.reply.protocol = protocol;
        output
    }

    pub fn write_error(&mut self, text: &[u8]) {
        self.reply.write_error(text);
        self.errors.push(String::from_utf8_lossy(text).into_owned().into());
    }

    /// Counts the errors in `diagnostics`. Returns the replies and whether any of them is an error.
    pub fn into_reply(mut self, diagnostics: &mut Diagnostics) -> (Reply, bool) {
        while let Some(deferred_header) = self.deferred_headers.pop() {
            tracing::warn!("Module API misuse detected: a postponed reply length was never set");
            self.reply.write_deferred_header(deferred_header, |reply| reply.write_array_len(0));
        }
        self.errors.iter().for_each(|error| diagnostics.count_error(error));
        (self.reply, !self.errors.is_empty())
    }
}

impl ReplyTarget {
    pub fn from_builder(output: ReplyBuilder) -> Self {
        Self::Buffer(RefCell::new(output))
    }

    /// Calls `write` on the reply builder. Returns `None` if replies are discarded.
    pub fn with_builder<R>(&self, write: impl FnOnce(&mut ReplyBuilder) -> R) -> Option<R> {
        match self {
            Self::Discard => None,
            Self::Buffer(output) => Some(write(&mut output.borrow_mut())),
            Self::Blocked(blocked_client) => Some(write(&mut blocked_client.output.lock())),
        }
    }

    pub fn take_builder(&self) -> ReplyBuilder {
        self.with_builder(std::mem::take).unwrap_or_default()
    }
}

fn write_reply(ctx: &ModuleContext, write_value: impl FnOnce(&mut Reply)) -> ApiStatus {
    ctx.reply_target.with_builder(|output| write_value(&mut output.reply));
    ApiStatus::Ok
}

pub fn write_error_reply(ctx: &ModuleContext, text: &[u8]) -> ApiStatus {
    ctx.reply_target.with_builder(|output| output.write_error(text));
    ApiStatus::Ok
}

extern "C" fn reply_with_wrong_arity(ctx: &ModuleContext) -> ApiStatus {
    let name = match &ctx.reason {
        CallbackReason::Command(name, ..) => name.to_string_lossy(),
        _ => "".into(),
    };
    write_error_reply(ctx, Error::wrong_arity(&name).text().as_bytes())
}

extern "C" fn reply_with_error(ctx: &ModuleContext, text: CStrPtr) -> ApiStatus {
    write_error_reply(ctx, text.as_bytes())
}

/// # Safety
/// `varargs` must match `format`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternkv_error_format_varargs(ctx: &ModuleContext, format: CStrPtr, varargs: VarArgs) -> ApiStatus {
    // SAFETY: guaranteed by the caller.
    write_error_reply(ctx, &unsafe { varargs.format_printf(format) })
}

extern "C" fn reply_with_simple_string(ctx: &ModuleContext, text: CStrPtr) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_status(text.as_bytes()))
}

extern "C" fn reply_with_long_long(ctx: &ModuleContext, number: i64) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_integer(number))
}

extern "C" fn reply_with_double(ctx: &ModuleContext, number: f64) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_double(number))
}

#[unsafe(no_mangle)]
extern "C" fn ternkv_reply_digits(ctx: &ModuleContext, digits: CStrPtr) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_formatted_double(digits.as_bytes()))
}

extern "C" fn reply_with_bool(ctx: &ModuleContext, value: c_int) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_boolean(value != 0))
}

extern "C" fn reply_with_big_number<'a>(ctx: &ModuleContext, digits: ArrayPtr<'a>, len: ArrayLen<'a>) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_big_number(digits.as_slice(len)))
}

extern "C" fn reply_with_string(ctx: &ModuleContext, string: ModuleStr) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_bulk(string.as_bytes()))
}

extern "C" fn reply_with_string_buffer<'a>(ctx: &ModuleContext, bytes: ArrayPtr<'a>, len: ArrayLen<'a>) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_bulk(bytes.as_slice(len)))
}

extern "C" fn reply_with_c_string(ctx: &ModuleContext, text: CStrPtr) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_optional_bulk(text.as_c_str().map(|text| text.to_bytes())))
}

extern "C" fn reply_with_empty_string(ctx: &ModuleContext) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_bulk(""))
}

extern "C" fn reply_with_verbatim_string<'a>(ctx: &ModuleContext, bytes: ArrayPtr<'a>, len: ArrayLen<'a>) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_text(bytes.as_slice(len)))
}

/// # Safety
/// `format` must be null, or point to three bytes or to a shorter NUL-terminated string.
unsafe extern "C" fn reply_with_verbatim_string_type<'a>(
    ctx: &ModuleContext,
    bytes: ArrayPtr<'a>,
    len: ArrayLen<'a>,
    format: *const u8,
) -> ApiStatus {
    // SAFETY: at most three bytes are read, and none after a null pointer or a NUL byte.
    let read_byte = |index| unsafe { format.wrapping_add(index).as_ref() }.copied();
    let mut format_bytes = (0..3).map_while(|index| read_byte(index).filter(|&byte| byte != 0)).fuse();
    write_reply(ctx, |reply| {
        reply.write_verbatim([(); 3].map(|()| format_bytes.next().unwrap_or(b' ')), bytes.as_slice(len))
    })
}

extern "C" fn reply_with_null(ctx: &ModuleContext) -> ApiStatus {
    write_reply(ctx, Reply::write_null)
}

extern "C" fn reply_with_null_array(ctx: &ModuleContext) -> ApiStatus {
    write_reply(ctx, Reply::write_null_array)
}

extern "C" fn reply_with_empty_array(ctx: &ModuleContext) -> ApiStatus {
    write_reply(ctx, |reply| reply.write_array_len(0))
}

/// Writes the header of the aggregate whose RESP3 type byte is `type_byte`.
pub fn write_aggregate_header(reply: &mut Reply, type_byte: u8, len: usize) {
    match type_byte {
        b'%' => reply.write_map_len(len),
        b'~' => reply.write_set_len(len),
        b'|' => reply.write_attribute_len(len),
        _ => reply.write_array_len(len),
    }
}

/// A negative `len` postpones the length until `reply_set_aggregate_length` is called.
extern "C" fn reply_with_aggregate<const TYPE_BYTE: u8>(ctx: &ModuleContext, len: c_long) -> ApiStatus {
    let write_result = ctx.reply_target.with_builder(|ReplyBuilder { reply, deferred_headers, .. }| {
        let is_supported = TYPE_BYTE != b'|' || reply.is_resp3();
        match usize::try_from(len) {
            _ if !is_supported => {}
            Ok(len) => write_aggregate_header(reply, TYPE_BYTE, len),
            Err(_) => deferred_headers.push(reply.defer_header()),
        }
        is_supported
    });
    write_result.unwrap_or(true).into()
}

extern "C" fn reply_set_aggregate_length<const TYPE_BYTE: u8>(ctx: &ModuleContext, len: c_long) {
    ctx.reply_target.with_builder(|ReplyBuilder { reply, deferred_headers, .. }| {
        if let Some(deferred_header) = deferred_headers.pop_if(|_| TYPE_BYTE != b'|' || reply.is_resp3()) {
            reply.write_deferred_header(deferred_header, |reply| {
                write_aggregate_header(reply, TYPE_BYTE, len.max(0) as usize)
            });
        }
    });
}
