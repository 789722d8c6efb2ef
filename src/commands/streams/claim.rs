//! XCLAIM and XAUTOCLAIM: transfer ownership of pending entries to a consumer.

use super::arguments::{self, is_option_with_value, parse_integer_with_error};
use super::session::{self, ConsumerSession};
use super::work::{PENDING_UPDATE_WORK, estimate_average_entry_work, estimate_scan_work};
use super::{build_no_key_or_group_error, peek_stream, read_stream, write_entry};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result, format_excerpt};
use crate::protocol::Reply;
use crate::store::Millis;
use crate::store::stream::StreamId;

pub const COMMANDS: &[Command] = &[
    Command::new("xclaim", -6, execute_xclaim)
        .flags("write fast bulk_effect")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .tips("nondeterministic_output")
        .doc(
            "key group consumer min-idle-time id [id ...] [IDLE milliseconds] [TIME unix-milliseconds] \
             [RETRYCOUNT count] [FORCE] [JUSTID] [LASTID id]",
            "Transfers the given pending entries to a consumer if they have been idle for min-idle-time.",
        ),
    Command::new("xautoclaim", -6, execute_xautoclaim)
        .flags("write fast")
        .acl("stream")
        .keys(&[KeySpec::at_index(1, "RW delete")])
        .tips("nondeterministic_output")
        .doc(
            "key group consumer min-idle-time start [COUNT count] [JUSTID]",
            "Scans pending entries and transfers those idle for min-idle-time to a consumer.",
        ),
];

/// Maximum number of pending entries that XAUTOCLAIM examines per requested entry.
const ATTEMPTS_PER_CLAIM: usize = 10;

/// The options of XCLAIM or XAUTOCLAIM.
#[derive(Default)]
struct ClaimOptions {
    min_idle_ms: Millis,
    delivery_time: Millis,
    retry_count: Option<i64>,
    force: bool,
    just_id: bool,
    is_replaying: bool,
}

#[derive(PartialEq)]
enum ClaimOutcome {
    Claimed,
    Deleted,
    Skipped,
}

impl ClaimOptions {
    /// Tries to claim the entry `id`, and writes it to `reply` on success.
    fn try_claim(&self, session: &mut ConsumerSession, id: StreamId, reply: &mut Reply) -> ClaimOutcome {
        let entry = session.entries.get(id);
        // An AOF rewritten as commands uses FORCE JUSTID to recreate the pending IDs of deleted entries.
        let is_restoring_pending_id = self.is_replaying && self.force && self.just_id;
        if entry.is_none() && (!is_restoring_pending_id || session.group.pending_entries().contains_key(&id)) {
            session.remove_pending(id);
            return ClaimOutcome::Deleted;
        }
        let delivery_count = match session.group.pending_entries().get(&id) {
            Some(pending_entry) if pending_entry.is_claimable(session.now, self.min_idle_ms) => {
                pending_entry.delivery_count
            }
            None if self.force => 1,
            _ => return ClaimOutcome::Skipped,
        };
        session.deliver_entry(
            id,
            self.delivery_time,
            self.retry_count.unwrap_or(delivery_count.saturating_add((!self.just_id).into())),
        );
        match entry.filter(|_| !self.just_id) {
            Some(entry) => write_entry(reply, entry),
            None => reply.write_bulk(id),
        }
        ClaimOutcome::Claimed
    }
}

fn execute_xclaim(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if !read_stream(cx, args.get_key(1))?.is_some_and(|stream| stream.groups.contains_key(&args[2])) {
        return Err(build_no_key_or_group_error(&args[1], &args[2]));
    } else if super::propagation::try_replay_nack(cx, args)? {
        reply.write_ok();
        return Ok(());
    }
    let (now, min_idle_ms) =
        (cx.now(), parse_integer_with_error(&args[4], "ERR Invalid min-idle-time argument for XCLAIM")?);
    let ids = args.iter_from(5).map_while(|text| StreamId::parse(text, 0));
    let mut options =
        ClaimOptions { min_idle_ms, delivery_time: now, is_replaying: cx.is_replaying(), ..ClaimOptions::default() };
    let mut last_id = StreamId::ZERO;
    let mut option_indexes = 5 + ids.clone().count()..args.len();
    while let Some(index) = option_indexes.next() {
        if args.is_keyword(index, "FORCE") {
            options.force = true;
            continue;
        } else if args.is_keyword(index, "JUSTID") {
            options.just_id = true;
            continue;
        } else if is_option_with_value(args, index, "IDLE") {
            options.delivery_time = now.saturating_sub(parse_integer_with_error(
                &args[index + 1],
                "ERR Invalid IDLE option argument for XCLAIM",
            )?);
        } else if is_option_with_value(args, index, "TIME") {
            options.delivery_time =
                parse_integer_with_error(&args[index + 1], "ERR Invalid TIME option argument for XCLAIM")?;
        } else if is_option_with_value(args, index, "RETRYCOUNT") {
            let count =
                parse_integer_with_error(&args[index + 1], "ERR Invalid RETRYCOUNT option argument for XCLAIM")?;
            options.retry_count = (count >= 0).then_some(count);
        } else if is_option_with_value(args, index, "LASTID") {
            last_id = arguments::parse_id(&args[index + 1])?;
        } else {
            return Err(format!("ERR Unrecognized XCLAIM option '{}'", format_excerpt(&args[index])).into());
        }
        option_indexes.next();
    }
    // The time may come from a host whose clock is ahead. A replayed time was validated before it was propagated.
    if options.delivery_time < 0 || options.delivery_time > now && !options.is_replaying {
        options.delivery_time = now;
    }
    let header = reply.defer_header();
    let count = session::run_as_consumer(cx, args.get_key(1), [&args[2], &args[3]], reply, |session, reply| {
        session.group.last_delivered_id = session.group.last_delivered_id.max(last_id);
        ids.filter(|&id| options.try_claim(session, id, reply) == ClaimOutcome::Claimed).count()
    })?;
    reply.write_deferred_header(header, |reply| reply.write_array_len(count));
    if count > 0 && (options.force || options.delivery_time < now) {
        // A client blocked in XREADGROUP with CLAIM may become servable before its scheduled wakeup.
        cx.signal_key_ready(args.get_key(1));
    }
    Ok(())
}

fn execute_xautoclaim(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    const INVALID_COUNT_ERROR: Error = Error::new("ERR COUNT must be > 0");
    let min_idle_ms = parse_integer_with_error(&args[4], "ERR Invalid min-idle-time argument for XAUTOCLAIM")?;
    let start_id = arguments::parse_range_start(&args[5])?;
    let (mut options, mut count, mut index) =
        (ClaimOptions { min_idle_ms, delivery_time: cx.now(), ..ClaimOptions::default() }, 100, 6);
    while index < args.len() {
        if is_option_with_value(args, index, "COUNT") {
            index += 1;
            count = args.parse_count(index, 1, INVALID_COUNT_ERROR)?;
            if count > i64::MAX as usize / size_of::<StreamId>() {
                return Err(INVALID_COUNT_ERROR);
            }
        } else if args.is_keyword(index, "JUSTID") {
            options.just_id = true;
        } else {
            return Err(Error::SYNTAX);
        }
        index += 1;
    }
    if let Some(stream) = peek_stream(cx, args.get_key(1))
        && let Some(pending_entries) = stream.groups.get(&args[2]).map(|group| group.pending_entries())
    {
        let (limit, max_attempts) = (cx.inline_limit(), pending_entries.len().min(count * ATTEMPTS_PER_CLAIM));
        let scan_work = estimate_scan_work(limit, (max_attempts, PENDING_UPDATE_WORK), count, || {
            pending_entries.iter_from(start_id).map(|(_, it)| it.is_claimable(cx.now(), min_idle_ms))
        });
        limit.check_write(
            scan_work + count.min(scan_work / PENDING_UPDATE_WORK) * estimate_average_entry_work(&stream.entries),
        )?;
    }
    reply.write_array_len(3);
    session::run_as_consumer(cx, args.get_key(1), [&args[2], &args[3]], reply, |session, reply| {
        let find_next_pending =
            |session: &ConsumerSession, id| session.group.pending_entries().iter_from(id).next().map(|(&id, _)| id);
        let (header, mut next_id) = (reply.defer_header(), find_next_pending(session, start_id));
        let (mut claimed_count, mut deleted_ids) = (0, Vec::new());
        for _ in 0..count * ATTEMPTS_PER_CLAIM {
            let Some(id) = next_id.filter(|_| claimed_count + deleted_ids.len() < count) else { break };
            match options.try_claim(session, id, reply) {
                ClaimOutcome::Claimed => claimed_count += 1,
                ClaimOutcome::Deleted => deleted_ids.push(id),
                ClaimOutcome::Skipped => {}
            }
            next_id = id.checked_increment().and_then(|id| find_next_pending(session, id));
        }
        reply.write_deferred_header(header, |reply| {
            reply.write_bulk(next_id.unwrap_or_default());
            reply.write_array_len(claimed_count);
        });
        reply.write_bulk_array(deleted_ids);
    })
}
