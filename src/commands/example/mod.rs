//! The commands of the example value type, which exists only in tests. See `store/example`.
//!
//! A production command family adds its `FAMILIES` to the list in `commands/mod.rs`. The example family is registered
//! only by its own tests, so that it appears neither in the manual nor in other tests.

mod tests;

use super::family::CommandFamily;
use crate::engine::{Args, Command, Context, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::example::IntegerStack;

pub const FAMILIES: &[CommandFamily] = &[CommandFamily::new("example", COMMANDS)];

const COMMANDS: &[Command] = &[
    Command::new("example.push", 3, execute_example_push)
        .flags("write denyoom fast")
        .acl("example")
        .keys(&[KeySpec::at_index(1, "RW insert")])
        .doc("key integer", "Pushes an unsigned integer onto a stack, and returns the new length."),
    Command::new("example.pop", 2, execute_example_pop)
        .flags("write fast")
        .acl("example")
        .keys(&[KeySpec::at_index(1, "RW access delete")])
        .doc("key", "Removes and returns the top integer of a stack."),
    Command::new("example.get", 2, execute_example_get)
        .flags("readonly")
        .acl("example")
        .keys(&[KeySpec::at_index(1, "RO access")])
        .doc("key", "Returns the integers of a stack."),
];

fn execute_example_push(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let integer = args.parse_integer_in_range(2, 0..=i64::MAX)?.unsigned_abs();
    let mut key = cx.lookup_write(args.get_key(1));
    let IntegerStack(integers) = key.get_or_create_object(ValueType::Example, IntegerStack::default)?;
    integers.push(integer);
    reply.write_count(integers.len());
    key.signal_modified(ValueType::Example.create_event("example.push"));
    Ok(())
}

fn execute_example_pop(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut key = cx.lookup_write(args.get_key(1));
    let integer = key.get_mut(ValueType::Example)?.and_then(|entry| IntegerStack::from_entry_mut(entry).0.pop());
    if integer.is_some() {
        key.signal_modified(ValueType::Example.create_event("example.pop"));
    }
    reply.write_optional_bulk(integer);
    Ok(())
}

fn execute_example_get(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let entry = cx.lookup_read(args.get_key(1), ValueType::Example)?;
    reply.write_bulk_array(entry.map_or(&[][..], |entry| &IntegerStack::from_entry(entry).0).iter().copied());
    Ok(())
}
