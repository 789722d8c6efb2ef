//! LMOVE, LMOVEM, RPOPLPUSH and their blocking variants.

use super::{END_KEYWORDS, get_pop_event, get_push_event};
use crate::commands::multi_pop::{ElementBuffer, parse_end, parse_pop_count};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::list::{ListEnd, ListLimits, ListMut, ListRef};
use crate::store::{Entry, ValueType};

const KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW access delete"), KeySpec::at_index(2, "RW insert")];

pub const COMMANDS: &[Command] = &[
    Command::new("lmove", 5, |cx, args, reply| execute_move_generic(cx, args, reply, parse_ends(args)?))
        .flags("write denyoom")
        .acl("list")
        .keys(KEY_SPECS)
        .doc("source destination <LEFT | RIGHT> <LEFT | RIGHT>", "Moves an element from one list to another."),
    Command::new("rpoplpush", 3, |cx, args, reply| execute_move_generic(cx, args, reply, BACK_TO_FRONT))
        .flags("write denyoom")
        .acl("list")
        .keys(KEY_SPECS)
        .doc("source destination", "Moves the back element of one list to the front of another."),
    Command::new("blmove", 6, |cx, args, reply| execute_blocking_move(cx, args, reply, parse_ends(args)?, "LMOVE"))
        .flags("write denyoom blocking")
        .acl("list")
        .keys(KEY_SPECS)
        .doc(
            "source destination <LEFT | RIGHT> <LEFT | RIGHT> timeout",
            "Moves an element from one list to another, blocking while the source is empty.",
        ),
    Command::new("brpoplpush", 4, |cx, args, reply| execute_blocking_move(cx, args, reply, BACK_TO_FRONT, "RPOPLPUSH"))
        .flags("write denyoom blocking")
        .acl("list")
        .keys(KEY_SPECS)
        .doc(
            "source destination timeout",
            "Moves the back element of one list to the front of another, blocking while the source is empty.",
        ),
    Command::new("lmovem", -5, execute_lmovem).flags("write denyoom").acl("list").keys(KEY_SPECS).doc(
        "source destination <LEFT | RIGHT> <LEFT | RIGHT> [<COUNT count | EXACTLY count> <OBO | BULK>]",
        "Moves several elements from one list to another, one by one (OBO) or as a block that keeps its order (BULK).",
    ),
    Command::new("blmovem", -6, execute_blmovem).flags("write denyoom blocking").acl("list").keys(KEY_SPECS).doc(
        "source destination <LEFT | RIGHT> <LEFT | RIGHT> timeout [<COUNT count | EXACTLY count> <OBO | BULK>]",
        "Moves several elements from one list to another, blocking while the source has too few.",
    ),
];

/// The work of moving one element, relative to reading it.
const MOVE_WORK: usize = 2;

/// The source end to pop from and the destination end to push to.
type MoveEnds = (ListEnd, ListEnd);

const BACK_TO_FRONT: MoveEnds = (ListEnd::Back, ListEnd::Front);

fn parse_ends(args: &Args) -> Result<MoveEnds> {
    Ok((parse_end(args, 3, END_KEYWORDS)?, parse_end(args, 4, END_KEYWORDS)?))
}

/// Moves the elements that `pop` removes from the source to the destination, with `push`, and returns them. Returns
/// `None` if the source does not exist or if `count_elements`, which receives its entry, returns zero.
#[inline]
fn move_elements<T>(
    cx: &mut Context,
    args: &Args,
    (source_end, destination_end): MoveEnds,
    count_elements: impl FnOnce(&Entry) -> Result<usize>,
    pop: impl FnOnce(ListMut, usize) -> T,
    push: impl FnOnce(ListMut, &T),
) -> Result<Option<T>> {
    let (source, destination, limits) = (args.get_key(1), args.get_key(2), ListLimits::from_config(cx.config()));
    let is_destination_wrong_type =
        cx.engine.keyspace.peek_entry(cx.db, destination).is_some_and(|entry| entry.value_type() != ValueType::List);
    let mut key = cx.lookup_write(source);
    let Some(entry) = key.get_mut(ValueType::List)? else { return Ok(None) };
    let elements = match count_elements(entry)? {
        0 => return Ok(None),
        _ if is_destination_wrong_type => return Err(Error::WRONG_TYPE),
        count => pop(ListMut::from_entry(entry, limits), count),
    };
    drop(key);
    let mut key = cx.lookup_write(destination);
    push(ListMut::from_entry(key.get_or_create_mut(ValueType::List)?, limits), &elements);
    key.signal_modified(get_push_event(destination_end));
    drop(key);
    // The pop is reported last: this is Redis's event order, and it keeps a list from being deleted when all its
    // elements are rotated.
    cx.lookup_write(source).signal_modified(get_pop_event(source_end));
    // A move counts as one change in INFO.
    cx.engine.keyspace.change_count -= 1;
    Ok(Some(elements))
}

/// Moves one element and replies with it. Returns false if the source key does not exist.
fn try_move_element(cx: &mut Context, args: &Args, reply: &mut Reply, ends: MoveEnds) -> Result<bool> {
    let (source_end, destination_end) = ends;
    let pop = |mut source: ListMut, count| {
        let mut element = Vec::new();
        source.pop(source_end, count, |popped_element| element = popped_element.to_vec());
        element
    };
    let push = |mut destination: ListMut, element: &Vec<u8>| _ = destination.push(destination_end, element);
    Ok(move_elements(cx, args, ends, |_| Ok(1), pop, push)?.map(|element| reply.write_bulk(element)).is_some())
}

fn execute_move_generic(cx: &mut Context, args: &Args, reply: &mut Reply, ends: MoveEnds) -> Result {
    if !try_move_element(cx, args, reply, ends)? {
        reply.write_null();
    }
    Ok(())
}

/// Executes BLMOVE or BRPOPLPUSH. `nonblocking_name` is the command to propagate, which takes the same arguments
/// without the timeout.
fn execute_blocking_move(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    ends: MoveEnds,
    nonblocking_name: &str,
) -> Result {
    let deadline = cx.parse_timeout_seconds(&args[args.len() - 1])?;
    if try_move_element(cx, args, reply, ends)? {
        cx.propagate_as(|writer| writer.arg(nonblocking_name).args(args.iter_from(1).take(args.len() - 2)));
    } else if cx.block_on_keys([args.get_key(1)], ValueType::List, deadline).is_none() {
        reply.write_null();
    }
    Ok(())
}

/// The arguments of LMOVEM or BLMOVEM, except for the keys and the timeout.
struct BatchMove {
    ends: MoveEnds,
    max_count: usize,
    /// True for EXACTLY: nothing is moved unless the source has `max_count` elements.
    is_exact: bool,
    /// True for BULK, and false for OBO.
    keeps_order: bool,
}

impl BatchMove {
    /// Parses the options from `index` on.
    fn parse(args: &Args, ends: MoveEnds, index: usize) -> Result<Self> {
        if index == args.len() {
            return Ok(Self { ends, max_count: 1, is_exact: false, keeps_order: true });
        }
        let is_exact = args.is_keyword(index, "EXACTLY");
        if args.len() != index + 3 || !is_exact && !args.is_keyword(index, "COUNT") {
            return Err(Error::SYNTAX);
        }
        let (max_count, keeps_order) = (parse_pop_count(args, index + 1)?, args.is_keyword(index + 2, "BULK"));
        if !keeps_order && !args.is_keyword(index + 2, "OBO") {
            return Err(Error::SYNTAX);
        }
        Ok(Self { ends, max_count, is_exact, keeps_order })
    }

    /// Moves the elements, replies with them in their order in the destination, and returns their number. Returns
    /// `None`, without a reply, if the source has too few.
    fn try_execute(&self, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result<Option<usize>> {
        let (inline_limit, (source_end, destination_end)) = (cx.inline_limit(), self.ends);
        let count_elements = |source: &Entry| {
            let count = self.max_count.min(ListRef::from_entry(source).len());
            if self.is_exact && count < self.max_count {
                return Ok(0);
            }
            inline_limit.check_write(source.estimate_work(count * MOVE_WORK)).map(|()| count)
        };
        let pop = |mut source: ListMut, count| {
            let mut elements = ElementBuffer::with_capacity(count);
            source.pop(source_end, count, |element| elements.push(element, ()));
            // Popping and pushing at the same end reverses the elements.
            if self.keeps_order && source_end == destination_end {
                elements.reverse();
            }
            elements
        };
        let push = |mut destination: ListMut, elements: &ElementBuffer<()>| {
            elements.iter().for_each(|(element, ())| _ = destination.push(destination_end, element))
        };
        let Some(mut elements) = move_elements(cx, args, self.ends, count_elements, pop, push)? else {
            return Ok(None);
        };
        if destination_end == ListEnd::Front {
            elements.reverse();
        }
        reply.write_bulk_array_in_chunks(elements.iter().map(|(element, ())| element));
        Ok(Some(elements.iter().len()))
    }
}

fn execute_lmovem(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if BatchMove::parse(args, parse_ends(args)?, 5)?.try_execute(cx, args, reply)?.is_none() {
        reply.write_null_array();
    }
    Ok(())
}

fn execute_blmovem(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let ends = parse_ends(args)?;
    let (deadline, batch_move) = (cx.parse_timeout_seconds(&args[5])?, BatchMove::parse(args, ends, 6)?);
    if let Some(count) = batch_move.try_execute(cx, args, reply)? {
        let order = if batch_move.keeps_order { "BULK" } else { "OBO" };
        cx.propagate_as(|writer| {
            writer.arg("LMOVEM").args(args.iter_from(1).take(4)).arg("EXACTLY").arg(count).arg(order)
        });
    } else if cx.block_on_keys([args.get_key(1)], ValueType::List, deadline).is_none() {
        reply.write_null_array();
    }
    Ok(())
}
