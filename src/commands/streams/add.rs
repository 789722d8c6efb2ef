//! XADD, XTRIM and XSETID.

use super::arguments::{self, INVALID_ID_ERROR, is_option_with_value};
use super::producers::IdempotencyOption;
use super::propagation::{propagate_group_position, propagate_trim_removals};
use super::work::estimate_trim_work;
use super::{create_stream_event, get_stream_mut};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::stream::{
    BlockLimits, MAX_ENTRY_BYTES, ProducerSettings, ReferencePolicy, Stream, StreamId, TrimRequest, TrimResult,
    TrimThreshold,
};
use crate::store::{Key, Millis, ValueType};

pub const COMMANDS: &[Command] = &[
    Command::new("xadd", -5, execute_xadd)
        .flags("write denyoom fast")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .tips("nondeterministic_output")
        .doc(
            "key [NOMKSTREAM] [KEEPREF | DELREF | ACKED] [IDMP producer-id idempotent-id | IDMPAUTO producer-id] \
             [MAXLEN [= | ~] length | MINID [= | ~] id] [LIMIT count] id field value [field value ...]",
            "Adds an entry to a stream. With `*`, the server generates the ID. IDMP and IDMPAUTO skip a duplicate.",
        ),
    Command::new("xtrim", -4, execute_xtrim)
        .flags("write")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RW delete")])
        .tips("nondeterministic_output")
        .doc(
            "key [MAXLEN [= | ~] length | MINID [= | ~] id] [LIMIT count] [KEEPREF | DELREF | ACKED]",
            "Removes a stream's oldest entries.",
        ),
    Command::new("xsetid", -3, execute_xsetid)
        .flags("write denyoom fast bulk_effect")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc("key last-id [ENTRIESADDED count] [MAXDELETEDID id]", "Sets a stream's last ID and its counters."),
];

/// The trimming options parsed so far.
#[derive(Default)]
struct TrimOptions {
    threshold: Option<TrimThreshold>,
    is_approximate: bool,
    limit: Option<usize>,
    reference_policy: Option<ReferencePolicy>,
}

impl TrimOptions {
    /// Parses the trimming option at `index`. Returns the index of the next argument, or `None` if it is not a trimming
    /// option.
    #[inline]
    fn parse_option(&mut self, args: &Args, mut index: usize) -> Result<Option<usize>> {
        let parse_count = |index, error| usize::try_from(args.parse_integer(index)?).map_err(|_| Error::new(error));
        let is_max_len = is_option_with_value(args, index, "MAXLEN");
        if is_max_len || is_option_with_value(args, index, "MINID") {
            if self.threshold.is_some() {
                return Err(Error::new(
                    "ERR syntax error, MAXLEN and MINID options at the same time are not compatible",
                ));
            }
            self.is_approximate = is_option_with_value(args, index + 1, "~");
            index += if self.is_approximate || is_option_with_value(args, index + 1, "=") { 2 } else { 1 };
            self.threshold = Some(match is_max_len {
                true => TrimThreshold::MaxLen(parse_count(index, "ERR The MAXLEN argument must be >= 0.")?),
                false => TrimThreshold::MinId(arguments::parse_id(&args[index])?),
            });
        } else if is_option_with_value(args, index, "LIMIT") {
            index += 1;
            self.limit = Some(parse_count(index, "ERR The LIMIT argument must be >= 0.")?);
        } else if let (None, Some(reference_policy)) =
            (self.reference_policy, arguments::parse_reference_policy(args, index))
        {
            self.reference_policy = Some(reference_policy);
        } else {
            return Ok(None);
        }
        Ok(Some(index + 1))
    }

    #[inline]
    fn build_trim_request(&self, cx: &Context, is_required: bool) -> Result<Option<TrimRequest>> {
        let limits = BlockLimits::from_config(cx.config());
        let fail_with_syntax_error = |reason| Err(format!("ERR syntax error, {reason}").into());
        let limit = match (self.threshold, self.limit, self.is_approximate) {
            (None, Some(1..), _) => {
                return fail_with_syntax_error("LIMIT cannot be used without specifying a trimming strategy");
            }
            (None, ..) if is_required => {
                return fail_with_syntax_error("XTRIM must be called with a trimming strategy");
            }
            // A Redis primary replaces `~` with `=` and an exact threshold, and leaves LIMIT in the command.
            (_, Some(_), false) if cx.is_replaying() => usize::MAX,
            (_, Some(_), false) => return fail_with_syntax_error("LIMIT cannot be used without the special ~ option"),
            (_, None, false) | (_, Some(0), true) => usize::MAX,
            (_, Some(limit), true) => limit,
            (_, None, true) if limits.max_entries == 0 => 10_000,
            (_, None, true) => limits.max_entries.min(10_000) * 100,
        };
        let (is_approximate, reference_policy) = (self.is_approximate, self.reference_policy.unwrap_or_default());
        Ok(self.threshold.map(|threshold| TrimRequest { threshold, is_approximate, limit, reference_policy }))
    }
}

/// The ID argument of XADD.
#[derive(Clone, Copy, PartialEq)]
enum IdSpec {
    Auto,
    AutoSequence(u64),
    Explicit(StreamId),
}

impl IdSpec {
    fn parse(text: &[u8]) -> Result<Self> {
        match text {
            b"*" => Ok(Self::Auto),
            [ms @ .., b'-', b'*'] => StreamId::parse_part(ms).map(Self::AutoSequence).ok_or(INVALID_ID_ERROR),
            _ => arguments::parse_id(text).map(Self::Explicit),
        }
    }

    #[inline]
    fn resolve_id(self, last_id: StreamId, now_ms: u64) -> Result<StreamId> {
        const ID_EXHAUSTED_ERROR: Error =
            Error::new("ERR The stream has exhausted the last possible ID, unable to add more items");
        let next_id = last_id.checked_increment().ok_or(ID_EXHAUSTED_ERROR)?;
        let id = match self {
            Self::Auto => next_id.max(StreamId { ms: now_ms, seq: 0 }),
            Self::AutoSequence(ms) => StreamId { ms, seq: if ms == next_id.ms { next_id.seq } else { 0 } },
            Self::Explicit(id) => id,
        };
        if id < next_id {
            return Err(Error::new("ERR The ID specified in XADD is equal or smaller than the target stream top item"));
        }
        Ok(id)
    }
}

fn execute_xadd(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (mut options, mut may_create, mut index) = (TrimOptions::default(), true, 2);
    let mut idempotency_option = None;
    while args.get(index).is_some_and(|arg| arg != b"*") {
        if let Some(next_index) = options.parse_option(args, index)? {
            index = next_index;
        } else if args.is_keyword(index, "NOMKSTREAM") {
            may_create = false;
            index += 1;
        } else if let Some(next_index) = IdempotencyOption::parse(&mut idempotency_option, args, index)? {
            index = next_index;
        } else {
            break;
        }
    }
    let (limits, now_ms) = (BlockLimits::from_config(cx.config()), cx.now() as u64);
    let id_spec = args.get(index).map_or(Ok(IdSpec::Auto), IdSpec::parse)?;
    let is_idempotent_replay = idempotency_option.is_some() && cx.is_replaying();
    if idempotency_option.is_some() && id_spec != IdSpec::Auto && !is_idempotent_replay {
        return Err(Error::new("ERR syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs"));
    }
    let (trim_request, fields_and_values) = (options.build_trim_request(cx, false)?, args.iter_from(index + 1));
    if fields_and_values.len() == 0 || fields_and_values.len() % 2 == 1 {
        return Err(Error::wrong_arity("xadd"));
    } else if id_spec == IdSpec::Explicit(StreamId::ZERO) {
        return Err(Error::new("ERR The ID specified in XADD must be greater than 0-0"));
    } else if fields_and_values.clone().map(<[u8]>::len).sum::<usize>() > MAX_ENTRY_BYTES {
        return Err(Error::new("ERR Elements are too large to be stored"));
    }

    let mut id_buffer = [0; _];
    let request = idempotency_option.map(|option| option.resolve(args, fields_and_values.clone(), &mut id_buffer));

    let (key, inline_limit) = (args.get_key(1), cx.inline_limit());
    let producer_settings = ProducerSettings::from_config(cx.config());
    let mut writer = cx.lookup_write(key);
    if !may_create && writer.entry().is_none() {
        reply.write_null();
        return Ok(());
    }
    let stream = writer.get_or_create_object(ValueType::Stream, || Stream::new(producer_settings))?;
    if let (Some(request), IdSpec::Auto) = (request, id_spec)
        && let Some(original_id) = request.detect_duplicate(stream, now_ms as Millis, is_idempotent_replay)
    {
        writer.signal_modified_without_event();
        reply.write_bulk(original_id);
        return Ok(());
    }
    let id = id_spec.resolve_id(stream.entries.last_id, now_ms)?;
    if let Some(trim_request) = &trim_request {
        inline_limit.check_write(estimate_trim_work(stream, trim_request))?;
    }
    stream.entries.append(id, fields_and_values.clone(), limits);
    let mut removed_blocks = Vec::new();
    let trim_result = trim_request
        .map(|trim_request| stream.trim_entries(&trim_request, &mut removed_blocks))
        .filter(|trim_result| trim_result.removed_count > 0);
    writer.free_detached_part(removed_blocks.len(), removed_blocks);
    let new_settings = request.and_then(|request| writer.edit_stream(|stream| request.record(stream, id)));
    writer.signal_modified(create_stream_event("xadd"));
    if trim_result.is_some() {
        writer.signal_modified(create_stream_event("xtrim"));
    }
    drop(writer);
    if let (Some(request), Some(settings)) = (request, new_settings) {
        // XCFGSET needs the key, and XIDMPRECORD needs the entry, which the trim may remove.
        cx.propagate_as(|command| command.arg("XADD").arg(key).arg(id).args(fields_and_values));
        request.propagate_first_record(cx, key, id, settings);
        trim_result.inspect(|trim_result| propagate_trim(cx, key, trim_result));
    } else {
        cx.propagate_as(|command| {
            let mut command = command.arg("XADD").arg(key);
            if let Some(request) = request {
                command = command.args(request.to_option());
            }
            if let Some(trim_result) = &trim_result {
                command = command.arg("MAXLEN").arg(trim_result.max_len);
            }
            command.arg(id).args(fields_and_values)
        });
        trim_result.inspect(|trim_result| propagate_trim_removals(cx, key, &trim_result.removals));
    }
    reply.write_bulk(id);
    Ok(())
}

fn propagate_trim(cx: &mut Context, key: Key, trim_result: &TrimResult) {
    cx.propagate_as(|command| command.arg("XTRIM").arg(key).arg("MAXLEN").arg(trim_result.max_len));
    propagate_trim_removals(cx, key, &trim_result.removals);
}

fn execute_xtrim(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (mut options, mut index) = (TrimOptions::default(), 2);
    while index < args.len() {
        index = options.parse_option(args, index)?.ok_or(Error::SYNTAX)?;
    }
    let (trim_request, inline_limit) = (options.build_trim_request(cx, true)?, cx.inline_limit());
    let mut writer = cx.lookup_write(args.get_key(1));
    let mut removed_blocks = Vec::new();
    let mut trim_result = None;
    if let (Some(stream), Some(trim_request)) = (get_stream_mut(&mut writer)?, &trim_request) {
        inline_limit.check_write(estimate_trim_work(stream, trim_request))?;
        trim_result = Some(stream.trim_entries(trim_request, &mut removed_blocks));
    }
    writer.free_detached_part(removed_blocks.len(), removed_blocks);
    let count = trim_result.as_ref().map_or(0, |trim_result| trim_result.removed_count);
    if let Some(trim_result @ TrimResult { removed_count: 1.., .. }) = trim_result {
        writer.signal_modified(create_stream_event("xtrim"));
        drop(writer);
        propagate_trim(cx, args.get_key(1), &trim_result);
    }
    reply.write_count(count);
    Ok(())
}

fn execute_xsetid(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let fail_with_too_small_error = |parameter_name, bound_name| {
        Err(format!("ERR The {parameter_name} specified in XSETID is smaller than {bound_name}").into())
    };
    let (id, mut entries_added, mut max_deleted_id) = (arguments::parse_id(&args[2])?, None, StreamId::ZERO);
    for index in (3..args.len()).step_by(2) {
        if is_option_with_value(args, index, "ENTRIESADDED") {
            let count = u64::try_from(args.parse_integer(index + 1)?);
            entries_added = Some(count.map_err(|_| Error::new("ERR entries_added must be positive"))?);
        } else if is_option_with_value(args, index, "MAXDELETEDID") {
            max_deleted_id = arguments::parse_id(&args[index + 1])?;
            if id < max_deleted_id {
                return fail_with_too_small_error("ID", "the provided max_deleted_entry_id");
            }
        } else {
            return Err(Error::SYNTAX);
        }
    }
    // An existing AOF may contain `XSETID key <last id> MAXDELETEDID 0-0` after an ACKED trim, to reset
    // `max_deleted_id`.
    let may_reset_max_deleted_id = cx.is_replaying() && args.len() == 5 && &args[3] == b"MAXDELETEDID";
    let mut writer = cx.lookup_write(args.get_key(1));
    let Stream { entries, groups, .. } = get_stream_mut(&mut writer)?.ok_or(Error::NO_SUCH_KEY)?;
    if id < entries.max_deleted_id {
        return fail_with_too_small_error("ID", "current max_deleted_entry_id");
    } else if entries.last().is_some_and(|last_entry| id < last_entry.id) {
        return fail_with_too_small_error("ID", "the target stream top item");
    } else if entries_added.is_some_and(|entries_added| entries_added < entries.len() as u64) {
        return fail_with_too_small_error("entries_added", "the target stream length");
    }
    if max_deleted_id != StreamId::ZERO || may_reset_max_deleted_id && id == entries.last_id {
        entries.max_deleted_id = max_deleted_id;
    }
    let (entries_added, max_deleted_id, mut clamped_groups) =
        (entries_added.unwrap_or(entries.entries_added), entries.max_deleted_id, Vec::new());
    if entries_added < entries.entries_added {
        let groups_to_clamp = groups.iter().filter(|(_, group)| group.entries_read > Some(entries_added));
        clamped_groups.extend(groups_to_clamp.map(|(name, group)| (name.clone(), group.last_delivered_id)));
        clamped_groups.iter().for_each(|(name, _)| {
            groups.get_mut(name).expect("the group name came from groups.iter()").entries_read = Some(entries_added)
        });
    }
    (entries.last_id, entries.entries_added) = (id, entries_added);
    writer.signal_modified(create_stream_event("xsetid"));
    drop(writer);
    // Propagating both ENTRIESADDED and MAXDELETEDID prevents a client's `MAXDELETEDID 0-0` from being replayed as a
    // reset. Older servers do not clamp `entries_read`, so each clamped group is propagated too.
    if !may_reset_max_deleted_id {
        cx.propagate_as(|command| {
            command
                .arg("XSETID")
                .arg(&args[1])
                .arg(id)
                .arg("ENTRIESADDED")
                .arg(entries_added)
                .arg("MAXDELETEDID")
                .arg(max_deleted_id)
        });
    }
    clamped_groups.iter().for_each(|(name, last_delivered_id)| {
        propagate_group_position(cx, [&args[1], name], *last_delivered_id, Some(entries_added))
    });
    reply.write_ok();
    Ok(())
}
