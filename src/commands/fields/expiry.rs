//! The handlers that set, read and remove the TTLs of hash fields and set members.
//!
//! They treat an expired field as missing, but do not delete it. A replica would still see it, so they propagate only
//! the fields that they change.

use super::arguments::{self, ExpireArgs, ParseContext};
use super::{ChangedFields, FieldCommands, open_for_write};
use crate::commands::expiry_options::TimeFormat;
use crate::engine::{Args, Context, Result};
use crate::protocol::Reply;
use crate::store::fields::FieldWriter;
use crate::store::{Event, Key, Millis};

// Per-field reply codes.
const NO_FIELD: i64 = -2;
const NO_TTL: i64 = -1;
const CONDITION_NOT_MET: i64 = 0;
const TTL_CHANGED: i64 = 1;
const FIELD_DELETED: i64 = 2;

/// The change that a command applies to the affected fields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExpiryChange {
    SetExpiry(Millis),
    DeleteField,
    Persist,
}

impl ExpiryChange {
    pub fn from_expires_at<T: FieldCommands>(expires_at: Option<Millis>, writer: &FieldWriter<T>) -> Self {
        match expires_at {
            Some(expires_at) if writer.is_already_expired(expires_at) => Self::DeleteField,
            Some(expires_at) => Self::SetExpiry(expires_at),
            None => Self::Persist,
        }
    }

    pub fn to_event<T: FieldCommands>(self) -> Event {
        match self {
            Self::SetExpiry(_) => T::EXPIRE_EVENT,
            Self::DeleteField => T::DELETE_EVENT,
            Self::Persist => T::PERSIST_EVENT,
        }
    }

    /// Propagates a command that applies this change to `names`, if there are any, regardless of when it is replayed.
    pub fn propagate<'k, T: FieldCommands>(
        self,
        cx: &mut Context,
        key: &[u8],
        condition: Option<&[u8]>,
        names: impl ExactSizeIterator<Item = Key<'k>>,
    ) {
        if names.len() == 0 {
            return;
        }
        cx.propagate_as(|writer| {
            let prefix = match self {
                Self::SetExpiry(time) => writer.arg(T::EXPIRY.expire_command).arg(key).arg(time).args(condition),
                Self::DeleteField => return writer.arg(T::EXPIRY.delete_command).arg(key).args(names),
                Self::Persist => writer.arg(T::PERSIST_COMMAND).arg(key),
            };
            prefix.arg(T::EXPIRY.members_keyword).arg(names.len()).args(names)
        });
    }
}

/// Executes HEXPIRE, SEXPIRE or one of their variants.
pub fn execute_expire<T: FieldCommands>(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    format: TimeFormat,
) -> Result {
    let (parse_context, is_propagation_enabled) = (ParseContext::from(&*cx), cx.is_propagation_enabled());
    let mut writer = open_for_write::<T>(cx, args.get_key(1))?;
    let ExpireArgs { expires_at, condition, requires_ttl, field_range } =
        ExpireArgs::parse::<T>(args, format, parse_context)?;
    let change = ExpiryChange::from_expires_at(Some(expires_at), &writer);
    if T::IS_EXPIRY_ENABLED_EAGERLY {
        writer.enable_field_expiry();
    }
    reply.write_array_len(field_range.len());
    let mut changed_fields = ChangedFields::new(&writer, is_propagation_enabled);
    for name in args.get_keys(field_range) {
        match writer.find_expiry(name) {
            None => reply.write_integer(NO_FIELD),
            Some(None) if requires_ttl => reply.write_integer(CONDITION_NOT_MET),
            Some(old_expires_at)
                if condition.is_some_and(|(condition, _)| !condition.is_satisfied(old_expires_at, expires_at)) =>
            {
                reply.write_integer(CONDITION_NOT_MET)
            }
            Some(_) => {
                writer.set_field_expires_at(name, Some(expires_at));
                changed_fields.push(name);
                reply.write_integer(if change == ExpiryChange::DeleteField { FIELD_DELETED } else { TTL_CHANGED });
            }
        }
    }
    changed_fields.signal(&mut writer, change.to_event::<T>());
    drop(writer);
    change.propagate::<T>(cx, &args[1], condition.map(|(_, index)| &args[index]), changed_fields.iter());
    Ok(())
}

/// Executes HTTL, STTL or one of their variants.
pub fn execute_ttl<T: FieldCommands>(cx: &mut Context, args: &Args, reply: &mut Reply, format: TimeFormat) -> Result {
    let (base_time_ms, unit_ms) = (format.base_time_ms(cx.now()), format.unit_ms());
    let expiry_cutoff = cx.engine.keyspace.get_expiry_cutoff();
    let entry = cx.lookup_read(args.get_key(1), T::VALUE_TYPE)?;
    let names = args.get_keys(arguments::parse_fields_after_key::<T>(args)?);
    reply.write_array_len(names.len());
    for name in names {
        reply.write_integer(match entry.and_then(|entry| T::find_expiry(entry, name)) {
            Some(None) => NO_TTL,
            Some(Some(expires_at)) if expires_at >= expiry_cutoff => {
                ((expires_at - base_time_ms).max(0) + unit_ms - 1) / unit_ms
            }
            _ => NO_FIELD,
        });
    }
    Ok(())
}

/// Executes HPERSIST or SPERSIST.
pub fn execute_persist<T: FieldCommands>(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let is_propagation_enabled = cx.is_propagation_enabled();
    let mut writer = open_for_write::<T>(cx, args.get_key(1))?;
    let names = args.get_keys(arguments::parse_fields_after_key::<T>(args)?);
    reply.write_array_len(names.len());
    let mut changed_fields = ChangedFields::new(&writer, is_propagation_enabled);
    for name in names {
        match writer.find_expiry(name) {
            None => reply.write_integer(NO_FIELD),
            Some(None) => reply.write_integer(NO_TTL),
            Some(Some(_)) => {
                writer.set_field_expires_at(name, None);
                changed_fields.push(name);
                reply.write_integer(TTL_CHANGED);
            }
        }
    }
    changed_fields.signal(&mut writer, T::PERSIST_EVENT);
    drop(writer);
    ExpiryChange::Persist.propagate::<T>(cx, &args[1], None, changed_fields.iter());
    Ok(())
}
