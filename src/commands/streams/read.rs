//! XREAD and XREADGROUP, including their blocking forms.

use super::arguments::{self, count_to_limit, is_option_with_value, parse_integer_with_error};
use super::delivery::GroupDelivery;
use super::quota::{ReadLimits, ReadQuota};
use super::session;
use super::work::{PENDING_UPDATE_WORK, ReadProgress, estimate_average_entry_work, estimate_scan_work};
use super::{build_no_key_or_group_error, peek_stream, read_stream, write_array, write_entry};
use crate::engine::{
    Args, Command, Context, Error, FindKeys, InlineLimit, KeyFlags, KeySearchStart, KeySpec, OwnedArgs, Result,
};
use crate::protocol::Reply;
use crate::store::stream::{ConsumerGroup, Stream, StreamEntries, StreamId};
use crate::store::{Key, Millis, ValueType};

const KEYS_IN_FIRST_HALF_OF_ARGS: FindKeys = FindKeys::Range { last_offset: -1, step: 1, limit: 2 };

pub const COMMANDS: &[Command] = &[
    Command::new("xread", -4, execute_xread)
        .flags("readonly blocking")
        .acl("stream")
        .keys(&[KeySpec::new(KeySearchStart::Keyword("STREAMS", 1), KEYS_IN_FIRST_HALF_OF_ARGS, "RO access")])
        .doc(
            "[COUNT count] [MAXCOUNT count] [MAXSIZE bytes] [BLOCK milliseconds] STREAMS key [key ...] id [id ...]",
            "Returns the entries after an ID in each stream, optionally blocking until there are some.",
        ),
    Command::new("xreadgroup", -7, execute_xreadgroup)
        .flags("write blocking")
        .acl("stream")
        .keys(&[KeySpec::new(KeySearchStart::Keyword("STREAMS", 4), KEYS_IN_FIRST_HALF_OF_ARGS, "RO access")])
        .key_finder(find_xreadgroup_keys)
        .doc(
            "GROUP group consumer [COUNT count] [MAXCOUNT count] [MAXSIZE bytes] [BLOCK milliseconds] \
             [CLAIM min-idle-time] [NOACK] STREAMS key [key ...] id [id ...]",
            "Delivers to a consumer the entries that are new to its group (ID `>`), or its own pending entries.",
        ),
];

/// Parses the options to find the keys: GROUP need not come first, and a group or consumer named `streams` must not
/// hide the keys from ACL checks.
fn find_xreadgroup_keys(args: &Args, on_key: &mut dyn FnMut(usize, KeyFlags)) {
    let mut option_index = 1;
    while option_index < args.len() && !args.is_keyword(option_index, "STREAMS") {
        option_index += if args.is_keyword(option_index, "GROUP") {
            3
        } else {
            2 - usize::from(args.is_keyword(option_index, "NOACK"))
        };
    }
    let key_count = args.len().saturating_sub(option_index + 1) / 2;
    (option_index + 1..option_index + 1 + key_count).for_each(|index| on_key(index, KeyFlags::RO | KeyFlags::ACCESS));
}

#[derive(Default)]
struct ReadRequest<'a> {
    now: Millis,
    limits: ReadLimits,
    /// `Some` if BLOCK was given. The inner value is the deadline, or `None` to block indefinitely.
    block_deadline: Option<Option<Millis>>,
    group_and_consumer: Option<[&'a [u8]; 2]>,
    no_ack: bool,
    claim_min_idle_ms: Option<Millis>,
    first_key_index: usize,
    stream_count: usize,
}

impl<'a> ReadRequest<'a> {
    fn parse(cx: &Context, args: &Args<'a>, is_xreadgroup: bool) -> Result<Self> {
        let require_xreadgroup = |option| match is_xreadgroup {
            true => Ok(()),
            false => Err(format!("ERR The {option} option is only supported by XREADGROUP. You called XREAD instead.")),
        };
        let (mut request, mut option_index) = (Self { now: cx.now(), ..Self::default() }, 1);
        while !is_option_with_value(args, option_index, "STREAMS") {
            if is_option_with_value(args, option_index, "COUNT") {
                request.limits.max_stream_entries = count_to_limit(args.parse_integer(option_index + 1)?);
            } else if is_option_with_value(args, option_index, "BLOCK") {
                let timeout_ms =
                    parse_integer_with_error(&args[option_index + 1], "ERR timeout is not an integer or out of range")?;
                request.block_deadline = Some(cx.compute_deadline(timeout_ms)?);
            } else if is_option_with_value(args, option_index, "CLAIM") {
                require_xreadgroup("CLAIM")?;
                let min_idle_ms = parse_integer_with_error(
                    &args[option_index + 1],
                    "ERR min-idle-time is not an integer or out of range",
                )?;
                if min_idle_ms < 0 {
                    return Err(Error::new("ERR min-idle-time must be a positive integer"));
                }
                request.claim_min_idle_ms = Some(min_idle_ms);
            } else if args.is_keyword(option_index, "GROUP") && option_index + 2 < args.len() {
                require_xreadgroup("GROUP")?;
                request.group_and_consumer = Some([args.at(option_index + 1), args.at(option_index + 2)]);
                option_index += 1;
            } else if args.is_keyword(option_index, "NOACK") {
                require_xreadgroup("NOACK")?;
                request.no_ack = true;
                option_index += 1;
                continue;
            } else if is_option_with_value(args, option_index, "MAXCOUNT") {
                request.limits.max_total_entries = parse_total_limit(args, option_index + 1, "MAXCOUNT")?;
            } else if is_option_with_value(args, option_index, "MAXSIZE") {
                request.limits.max_bytes = parse_total_limit(args, option_index + 1, "MAXSIZE")?;
            } else {
                return Err(Error::SYNTAX);
            }
            option_index += 2;
        }
        let remaining_arg_count = args.len() - option_index - 1;
        if remaining_arg_count % 2 == 1 {
            let (command_name, id_syntax) =
                if is_xreadgroup { ("xreadgroup", "ID or '>'") } else { ("xread", "ID, '+', or '$'") };
            let rule = format!("for each stream key an {id_syntax} must be specified.");
            return Err(format!("ERR Unbalanced '{command_name}' list of streams: {rule}").into());
        } else if is_xreadgroup && request.group_and_consumer.is_none() {
            return Err(Error::new("ERR Missing GROUP option for XREADGROUP"));
        } else if request.limits.max_stream_entries != usize::MAX
            && request.limits.max_stream_entries > request.limits.max_total_entries
        {
            return Err(Error::new("ERR MAXCOUNT must be greater than or equal to COUNT"));
        }
        Ok(Self { first_key_index: option_index + 1, stream_count: remaining_arg_count / 2, ..request })
    }

    fn iter_keys(&self, args: &Args<'a>) -> impl Iterator<Item = Key<'a>> + use<'a> {
        args.get_keys(self.first_key_index..self.first_key_index + self.stream_count)
    }

    /// Yields each key with its ID argument.
    fn iter_keys_with_ids(&self, args: &Args<'a>) -> impl Iterator<Item = (Key<'a>, &'a [u8])> + use<'a> {
        self.iter_keys(args).zip(args.iter_from(self.first_key_index + self.stream_count))
    }

    /// Writes the output of `read_entries` for each stream, omitting the streams for which it returns false. Returns
    /// false, with nothing written, if all are omitted.
    fn write_reply(
        &self,
        args: &Args<'a>,
        reply: &mut Reply,
        mut read_entries: impl FnMut(Key, &[u8], &mut Reply) -> Result<bool>,
    ) -> Result<bool> {
        let (header, mut served_count) = (reply.defer_header(), 0);
        for (key, id) in self.iter_keys_with_ids(args) {
            let reply_start = reply.position();
            write_stream_key(reply, key);
            if read_entries(key, id, reply)? { served_count += 1 } else { reply.truncate(reply_start) }
        }
        if served_count > 0 {
            reply.write_deferred_header(header, |reply| write_stream_count(reply, served_count));
        }
        Ok(served_count > 0)
    }
}

/// Parses the value at `index` of the option `name`, which is MAXCOUNT or MAXSIZE.
fn parse_total_limit(args: &Args, index: usize, name: &str) -> Result<usize> {
    match args.parse_integer(index)? {
        limit @ 1.. => Ok(limit as usize),
        _ => Err(format!("ERR {name} must be a positive integer").into()),
    }
}

fn write_stream_count(reply: &mut Reply, count: usize) {
    if reply.is_resp3() { reply.write_map_len(count) } else { reply.write_array_len(count) }
}

/// Writes the part of a stream's reply that precedes the array of its entries.
fn write_stream_key(reply: &mut Reply, key: Key) {
    if !reply.is_resp3() {
        reply.write_array_len(2);
    }
    reply.write_bulk(key.bytes);
}

/// Returns the ID after which XREAD starts reading.
fn resolve_start_id(stream: Option<&Stream>, id: &[u8]) -> Result<StreamId> {
    match id {
        b"$" => Ok(stream.map(|stream| stream.entries.last_id).unwrap_or_default()),
        b"+" => Ok(stream.and_then(|stream| stream.entries.last()?.id.checked_decrement()).unwrap_or_default()),
        b">" => Err(Error::new(
            "ERR The > ID can be specified only when calling XREADGROUP using the GROUP <group> <consumer> option.",
        )),
        _ => arguments::parse_id(id),
    }
}

/// Writes the reply of XREAD with every header before its elements, so that it can be streamed. Returns false, with
/// nothing written, if no stream has entries to read.
fn stream_xread_reply<'a>(
    cx: &mut Context,
    args: &Args<'a>,
    request: &ReadRequest<'a>,
    reply: &mut Reply,
) -> Result<bool> {
    let (mut ranges, mut quota) = (Vec::new(), ReadQuota::new(request.limits, reply));
    for (key, id) in request.iter_keys_with_ids(args) {
        let stream = read_stream(cx, key)?;
        if let (Some(stream), Some(start_id)) = (stream, resolve_start_id(stream, id)?.checked_increment()) {
            let count = quota.read_stream(key.bytes, |quota, max_count| {
                let mut entries = stream.entries.iter_from(start_id).take(max_count).peekable();
                Ok(entries.peek().is_some().then(|| match quota.is_size_limited() {
                    true => entries.take_while(|&entry| quota.try_add_entry(entry)).count(),
                    false => stream.entries.count_range(start_id..=StreamId::MAX, max_count),
                }))
            })?;
            ranges.extend(count.map(|count| (key, start_id, count)));
        }
    }
    if !ranges.is_empty() {
        write_stream_count(reply, ranges.len());
    }
    reply.write_elements(&ranges, |reply, &(key, start_id, count)| {
        let stream = peek_stream(cx, key).expect("the stream was looked up above");
        write_stream_key(reply, key);
        write_array(reply, count, stream.entries.iter_from(start_id), write_entry);
    });
    Ok(!ranges.is_empty())
}

fn execute_xread(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (request, mut progress) = (ReadRequest::parse(cx, args, false)?, ReadProgress::new(cx.inline_limit()));
    let is_served = if reply.is_streamed() {
        stream_xread_reply(cx, args, &request, reply)?
    } else {
        let mut quota = ReadQuota::new(request.limits, reply);
        request.write_reply(args, reply, |key, id, reply| {
            let stream = read_stream(cx, key)?;
            let after_id = resolve_start_id(stream, id)?;
            let Some(stream) = stream else { return Ok(false) };
            let count = quota.read_stream(key.bytes, |quota, max_count| {
                let mut has_entries = false;
                let entries = stream.entries.iter_after(after_id).take(max_count).inspect(|_| has_entries = true);
                let count = progress.write_entry_array(reply, entries.take_while(|&it| quota.try_add_entry(it)))?;
                Ok(has_entries.then_some(count))
            })?;
            Ok(count.is_some())
        })?
    };
    if is_served {
        return Ok(());
    }
    // `$` means the last ID at the time of the call, so replace it with that ID for the retry.
    let retry_args = (request.block_deadline.is_some() && request.iter_keys_with_ids(args).any(|(_, id)| id == b"$"))
        .then(|| {
            OwnedArgs::build(|command| {
                let command = command.args(args.iter_from(0).take(request.first_key_index + request.stream_count));
                request.iter_keys_with_ids(args).fold(command, |command, (key, id)| match id {
                    b"$" => command.arg(resolve_start_id(peek_stream(cx, key), id).unwrap_or_default()),
                    _ => command.arg(id),
                })
            })
        });
    match request
        .block_deadline
        .and_then(|deadline| cx.block_on_keys(request.iter_keys(args), ValueType::Stream, deadline))
    {
        Some(block) => block.retry_args = retry_args,
        None => reply.write_null_array(),
    }
    Ok(())
}

/// Returns the ID after which the consumer reads its own pending entries, or `None` for `>` (new entries).
fn parse_history_id(id: &[u8]) -> Result<Option<StreamId>> {
    match id {
        b">" => Ok(None),
        &[special_id @ (b'$' | b'+')] => Err(format!(
            "ERR The {0} ID is meaningless in the context of XREADGROUP: you want to read the history of this consumer \
             by specifying a proper ID, or use the > ID to get new messages. The {0} ID would just return an empty \
             result set.",
            char::from(special_id)
        )
        .into()),
        _ => arguments::parse_id(id).map(Some),
    }
}

/// Returns the work of XREADGROUP on one stream. For `history_id`, see [`parse_history_id`].
fn estimate_delivery_work(
    limit: InlineLimit,
    request: &ReadRequest,
    (entries, group, consumer_name): (&StreamEntries, &ConsumerGroup, &[u8]),
    history_id: Option<StreamId>,
) -> usize {
    let count = request.limits.estimate_max_count(|| entries.estimate_entry_bytes());
    let entry_work = PENDING_UPDATE_WORK + estimate_average_entry_work(entries);
    if let Some(after_id) = history_id {
        let pending_count = group.consumers().get(consumer_name).map_or(0, |it| it.pending_ids().count_from(after_id));
        return pending_count.min(count) * entry_work;
    }
    let claim_work = request.claim_min_idle_ms.map_or(0, |min_idle_ms| {
        estimate_scan_work(limit, (group.pending_entries().len(), entry_work), count, || {
            let idle_entries =
                group.iter_claim_queue().take_while(move |(_, it)| it.is_claimable(request.now, min_idle_ms));
            idle_entries.map(|(id, _)| entries.get(id).is_some())
        })
    });
    let max_new_count = entries.get_max_count_after(group.last_delivered_id).min(count);
    claim_work
        + estimate_scan_work(limit, (max_new_count, entry_work), count, || {
            entries.iter_after(group.last_delivered_id).map(|_| true)
        })
}

fn execute_xreadgroup(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let request = ReadRequest::parse(cx, args, true)?;
    let group_and_consumer @ [group, consumer] = request.group_and_consumer.expect("parsing requires GROUP");
    let (limit, mut work) = (cx.inline_limit(), 0);
    for (key, id) in request.iter_keys_with_ids(args) {
        let Some(source) = read_stream(cx, key)?.and_then(|it| Some((&it.entries, it.groups.get(group)?, consumer)))
        else {
            return Err(
                format!("{} in XREADGROUP with GROUP option", build_no_key_or_group_error(key.bytes, group)).into()
            );
        };
        work += estimate_delivery_work(limit, &request, source, parse_history_id(id)?);
    }
    // With no work the command may block, which a job cannot do.
    if work > 0 {
        limit.check_write(work)?;
    }
    let mut quota = ReadQuota::new(request.limits, reply);
    let is_served = request.write_reply(args, reply, |key, id, reply| {
        let history_id = parse_history_id(id)?;
        let count = quota.read_stream(key.bytes, |quota, max_count| {
            session::run_as_consumer(cx, key, group_and_consumer, reply, |session, reply| {
                let header = reply.defer_header();
                let mut delivery = GroupDelivery { session, quota, reply, max_count, count: 0, has_entries: false };
                if let Some(after_id) = history_id {
                    delivery.read_history(after_id);
                } else {
                    request.claim_min_idle_ms.inspect(|&min_idle_ms| delivery.claim_idle_entries(min_idle_ms));
                    delivery.read_new_entries(request.no_ack, request.claim_min_idle_ms.is_some());
                }
                let GroupDelivery { count, has_entries, .. } = delivery;
                reply.write_deferred_header(header, |reply| reply.write_array_len(count));
                (has_entries || history_id.is_some()).then_some(count)
            })
        })?;
        Ok(count.is_some())
    })?;
    if is_served {
        return Ok(());
    }
    let get_next_claim_time = |key| {
        let stream = peek_stream(cx, key)?;
        let min_idle_ms = request.claim_min_idle_ms?;
        let (_, oldest_pending_entry) =
            stream.groups[group].iter_claim_queue().find(|&(id, _)| stream.entries.get(id).is_some())?;
        oldest_pending_entry.delivered_at().checked_add(min_idle_ms)
    };
    let retry_at = request.iter_keys(args).filter_map(get_next_claim_time).min();
    match request
        .block_deadline
        .and_then(|deadline| cx.block_on_keys(request.iter_keys(args), ValueType::Stream, deadline))
    {
        Some(block) => (block.wake_on_delete, block.retry_at) = (true, retry_at),
        None => reply.write_null_array(),
    }
    Ok(())
}
