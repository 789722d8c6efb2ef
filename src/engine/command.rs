//! Command declarations. Dispatch, COMMAND, ACL, prefetching and the manual are all derived from them.
//!
//! ```text
//! Command::new("get", 2, execute_get)
//!     .flags("readonly fast")
//!     .acl("string")
//!     .keys(&[KeySpec::at_index(1, "RO access")])
//!     .doc("key", "Returns the string value of a key."),
//! ```
//!
//! Flags and categories use the names that COMMAND INFO reports. An unknown name is a compile error.

mod acl_categories;

pub use acl_categories::AclCategories;

use super::{Args, CommandId, Context, FindKeys, KeyFlags, KeySearchStart, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::sorted_set::OrderHint;

/// Declares a bit flag type that can be parsed from a space-separated list of flag names.
macro_rules! named_flags {
    ($(#[$doc:meta])+ $type:ident: $bits:ty { $($(#[$($flag_doc:tt)+])* $flag:ident = $bit:literal,)+ }) => {
        bitflags::bitflags! {
            $(#[$doc])+
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $type: $bits {
                $($(#[$($flag_doc)+])* const $flag = 1 << $bit;)+
            }
        }

        impl $type {
            /// Parses space-separated flag names, ignoring case. Panics on an unknown name.
            pub const fn parse(names: &str) -> Self {
                let known_flags = &[$((stringify!($flag), $bit)),+];
                Self::from_bits_retain($crate::engine::command::parse_flag_names(names, known_flags) as $bits)
            }
        }
    };
}
pub(super) use named_flags;

pub(super) const fn parse_flag_names(names: &str, known_flags: &[(&str, u32)]) -> u64 {
    let (mut rest, mut bits) = (names.as_bytes(), 0);
    while !rest.is_empty() {
        let mut len = 0;
        while len < rest.len() && rest[len] != b' ' {
            len += 1;
        }
        let (flag_name, remainder) = rest.split_at(len);
        let mut index = 0;
        while !known_flags[index].0.as_bytes().eq_ignore_ascii_case(flag_name) {
            index += 1;
            assert!(index < known_flags.len(), "unknown flag name");
        }
        bits |= 1 << known_flags[index].1;
        rest = remainder.trim_ascii_start();
    }
    bits
}

named_flags! {
    /// The properties of a command that affect dispatch.
    CommandFlags: u64 {
        /// May modify data. If it does, it is propagated verbatim, unless its handler propagates something else.
        WRITE = 0,
        READONLY = 1,
        /// May increase memory usage, so it is rejected when the server is out of memory.
        DENYOOM = 2,
        /// Registered by a module. It has no implied ACL categories.
        MODULE = 19,
        ADMIN = 3,
        PUBSUB = 4,
        NOSCRIPT = 5,
        BLOCKING = 6,
        /// Allowed while data is being loaded.
        LOADING = 7,
        /// Allowed on a replica whose link to the primary is down.
        STALE = 8,
        SKIP_MONITOR = 9,
        SKIP_SLOWLOG = 10,
        ASKING = 11,
        FAST = 12,
        /// Allowed before authentication.
        NO_AUTH = 13,
        NO_MANDATORY_KEYS = 14,
        NO_ASYNC_LOADING = 15,
        NO_MULTI = 16,
        /// The keys are not at fixed indexes. Derived from the key specifications.
        MOVABLEKEYS = 17,
        /// Allowed while a script is past `busy-reply-threshold`.
        ALLOW_BUSY = 18,
        /// Runs a script or a function.
        SCRIPT_RUNNER = 20,
        /// Not a write command, but may append to the change log.
        MAY_REPLICATE = 24,
        /// Needs `enable-debug-command`, unless it has `LOADS_MODULES`.
        PROTECTED = 25,
        /// Executes immediately inside MULTI.
        NEVER_QUEUED = 26,
        /// Allowed on a RESP2 connection that has subscriptions.
        WHILE_SUBSCRIBED = 27,
        /// With `PROTECTED`: needs `enable-module-command`.
        LOADS_MODULES = 29,
        /// Opens a transaction.
        BEGINS_TRANSACTION = 30,
        /// Executes the queued commands, so the admission checks apply to those.
        EXECUTES_TRANSACTION = 31,
        /// Allowed on a connection that receives the replication stream.
        FROM_REPLICA = 32,
        /// Moves keys to another node, so it is not redirected while their slot is migrating.
        MIGRATES_KEYS = 33,
        /// Does not clear the client's ASKING flag.
        KEEPS_ASKING = 34,
        /// On a container command: its subcommands do not clear the client's CLIENT CACHING flag.
        KEEPS_CACHING = 35,
        /// One large command can be propagated as a transaction of very many of these, which a replica runs as one job.
        /// The handler must use only its single key and the settings.
        BULK_EFFECT = 36,
        /// Part of a protocol between cluster nodes: allowed on their connections, and in the streams that they send.
        BETWEEN_NODES = 44,
        /// Exists only in the AOF, in the replication stream, and for a client with `ClientFlags::INTERNAL`.
        INTERNAL = 28,
    }
}

impl CommandFlags {
    /// The flags that COMMAND reports. All other flags are internal to ternkv.
    pub const PUBLIC_FLAGS: Self = Self::from_bits_truncate((1 << 24) - 1);
}

/// Executes a command and writes one reply. If it returns an error, that error replaces any output written so far.
pub type Handler = fn(&mut Context, &Args, &mut Reply) -> Result;

/// How a command is executed.
#[derive(Clone, Copy)]
pub enum CommandHandler<H> {
    /// The dispatcher calls the function directly.
    Direct(Handler),
    /// The handler also takes the state of a subsystem, such as persistence. The engine cannot name that type, so a
    /// higher layer defines `H`. The command table stores `()` instead, and the dispatcher calls the handler through a
    /// [`SubsystemDispatcher`].
    Subsystem(H),
}

/// The handlers of the commands that use a subsystem such as persistence or scripting, by command ID.
pub trait SubsystemDispatcher {
    /// Executes command `id`, which must have a [`CommandHandler::Subsystem`], as a [`Handler`] does.
    fn execute_command(&self, id: CommandId, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result;

    /// Returns true if command `id`, which is flagged as possibly writing, cannot write when it is called with `args`.
    fn is_read_only_call(&self, id: CommandId, args: &Args) -> bool;
}

/// Reports the index and flags of each key, for a command whose keys a [`KeySpec`] cannot describe.
pub type KeyFinder = fn(&Args, &mut dyn FnMut(usize, KeyFlags));

/// The arguments that are channels subject to ACL checks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChannelArgs {
    /// The first argument is a channel.
    First,
    /// All arguments are channels.
    All,
    /// All arguments are channel patterns.
    Patterns,
}

/// The databases that a command specifies, which are subject to ACL checks. Arguments that are not numeric are skipped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DatabaseArgs {
    /// The argument at this index.
    At(usize),
    /// The arguments from this index on.
    From(usize),
    /// The first argument, which becomes the selected database.
    NewSelection,
    /// All arguments. The command does not access the selected database.
    AllArguments,
    /// The command accesses every database.
    AllDatabases,
}

/// The declaration of a command or subcommand. `H` is the type of a [`CommandHandler::Subsystem`].
#[derive(Clone, Copy)]
pub struct Command<H = ()> {
    /// The lowercase name. A subcommand's name has the form `client|kill`.
    pub name: &'static str,
    /// The number of arguments, including the name. A negative value `-n` means at least `n`.
    pub arity: i32,
    pub handler: CommandHandler<H>,
    pub flags: CommandFlags,
    categories: AclCategories,
    /// The positions of the keys among the arguments.
    pub key_specs: &'static [KeySpec],
    key_finder: Option<KeyFinder>,
    has_extra_options: Option<fn(&Args) -> bool>,
    pub(super) channel_args: Option<ChannelArgs>,
    pub(super) database_args: Option<DatabaseArgs>,
    is_secret_arg: fn(&Args, usize) -> bool,
    pub(super) member_args: Option<MemberArgs>,
    pub(super) get_order_hint: Option<OrderHintFinder>,
    /// Redis command tips (hints for cluster clients), separated by spaces.
    pub tips: &'static str,
    /// The arguments after the name, as in `key [NX | XX] [EX seconds] member [member ...]`.
    pub usage: &'static str,
    /// A one-sentence description.
    pub summary: &'static str,
}

/// See [`Command::order_hint`].
type OrderHintFinder = fn(&Args, usize) -> Option<OrderHint>;

/// The arguments that are members of the collection at the first key: see [`Command::members`].
#[derive(Clone, Copy)]
pub(super) struct MemberArgs {
    pub first_index: isize,
    pub step: usize,
    /// True if the members are the indexes of an array, which are parsed instead of hashed.
    pub is_numeric: bool,
}

impl<H: Copy> Command<H> {
    /// Declares a command with no flags and no keys.
    pub const fn new(name: &'static str, arity: i32, handler: Handler) -> Self {
        Self::with_handler(name, arity, CommandHandler::Direct(handler))
    }

    /// Like [`Command::new`], for a direct or subsystem `handler`.
    pub const fn with_handler(name: &'static str, arity: i32, handler: CommandHandler<H>) -> Self {
        Self {
            name,
            arity,
            handler,
            flags: CommandFlags::empty(),
            categories: AclCategories::NONE,
            key_specs: &[],
            key_finder: None,
            has_extra_options: None,
            channel_args: None,
            database_args: None,
            is_secret_arg: |_, _| false,
            member_args: None,
            get_order_hint: None,
            tips: "",
            usage: "",
            summary: "",
        }
    }

    /// Declares a *container*: a command that only groups subcommands, such as CLIENT.
    pub const fn container(name: &'static str, summary: &'static str) -> Self {
        Self::new(name, -2, |_, _, _| unreachable!("a second argument selects a subcommand")).doc("", summary)
    }

    /// Declares a container's HELP subcommand, whose reply is generated from the subcommand declarations.
    pub const fn help(name: &'static str) -> Self {
        Self::new(name, 2, super::table::execute_help).flags("loading stale").doc("", "Lists the subcommands.")
    }

    /// Splits the declaration into its entry in the command table and its subsystem handler, if it has one.
    pub fn split_handler(self) -> (Command, Option<H>) {
        let (handler, subsystem_handler) = match self.handler {
            CommandHandler::Direct(handler) => (CommandHandler::Direct(handler), None),
            CommandHandler::Subsystem(handler) => (CommandHandler::Subsystem(()), Some(handler)),
        };
        let command = Command {
            handler,
            name: self.name,
            arity: self.arity,
            flags: self.flags,
            categories: self.categories,
            key_specs: self.key_specs,
            key_finder: self.key_finder,
            has_extra_options: self.has_extra_options,
            channel_args: self.channel_args,
            database_args: self.database_args,
            is_secret_arg: self.is_secret_arg,
            member_args: self.member_args,
            get_order_hint: self.get_order_hint,
            tips: self.tips,
            usage: self.usage,
            summary: self.summary,
        };
        (command, subsystem_handler)
    }

    /// Writes the HELP reply for `container`, listing `subcommands`.
    pub fn write_help(container: &str, subcommands: impl ExactSizeIterator<Item = Self>, reply: &mut Reply) {
        reply.write_array_len(1 + subcommands.len() * 2);
        reply.write_status(format!(
            "{} <subcommand> [<arg> [value] [opt] ...]. Subcommands are:",
            container.to_uppercase()
        ));
        for Self { name, usage, summary, .. } in subcommands {
            let subcommand_name = name.split_once('|').map_or(name, |(_, subcommand_name)| subcommand_name);
            reply.write_status(format!("{} {usage}", subcommand_name.to_uppercase()).trim_end());
            reply.write_status(format!("    {summary}"));
        }
    }

    /// Adds the [`CommandFlags`] in the space-separated `names`.
    pub const fn flags(mut self, names: &str) -> Self {
        self.flags = self.flags.union(CommandFlags::parse(names));
        self
    }

    /// Adds the [`AclCategories`] that the flags do not imply.
    pub const fn acl(self, names: &str) -> Self {
        self.with_acl_categories(AclCategories::parse(names))
    }

    /// Like [`Command::acl`], for categories that are not known at compile time.
    pub const fn with_acl_categories(mut self, categories: AclCategories) -> Self {
        self.categories = self.categories.union(categories);
        self
    }

    /// Sets the key specifications.
    pub const fn keys(self, key_specs: &'static [KeySpec]) -> Self {
        let mut index = 0;
        while index < key_specs.len() && key_specs[index].is_fixed() {
            index += 1;
        }
        Self { key_specs, ..self }.flags(if index < key_specs.len() { "movablekeys" } else { "" })
    }

    /// Finds the keys with `finder`. The key specifications are then only reported to clients.
    pub const fn key_finder(self, finder: KeyFinder) -> Self {
        Self { key_finder: Some(finder), ..self }
    }

    /// Accepts more arguments than the arity allows if `predicate` is true for them. The arity and its error then stay
    /// those of Redis for a command to which Valkey has added options.
    pub const fn extra_options(self, predicate: fn(&Args) -> bool) -> Self {
        Self { has_extra_options: Some(predicate), ..self }
    }

    /// Declares that the argument at `first_index` (from the end if negative) and every `step`th after it (none if
    /// `step` is zero) are members of the single key's collection. They are hashed on the IO thread and prefetched:
    /// read them with [`Args::get_key`].
    pub const fn members(self, first_index: isize, step: usize) -> Self {
        Self { member_args: Some(MemberArgs { first_index, step, is_numeric: false }), ..self }
    }

    /// Like [`Command::members`], for the indexes of an array. The prefetch hint is the index's bitwise complement.
    pub const fn indexes(self, first_index: isize, step: usize) -> Self {
        Self { member_args: Some(MemberArgs { first_index, step, is_numeric: true }), ..self }
    }

    /// Declares how the command accesses the order of the sorted set at its single key, for prefetching. `finder`
    /// receives the index of each of the [`Command::members`], or that of the key if none are declared. Only the arity
    /// has been validated.
    pub const fn order_hint(self, finder: OrderHintFinder) -> Self {
        Self { get_order_hint: Some(finder), ..self }
    }

    /// Declares which arguments are channels.
    pub const fn channels(self, channels: ChannelArgs) -> Self {
        Self { channel_args: Some(channels), ..self }
    }

    /// Declares which arguments are database indexes.
    pub const fn databases(self, databases: DatabaseArgs) -> Self {
        Self { database_args: Some(databases), ..self }
    }

    /// Sets a predicate on the argument index for the arguments to redact in the slow log and MONITOR.
    pub const fn secrets(self, is_secret: fn(&Args, usize) -> bool) -> Self {
        Self { is_secret_arg: is_secret, ..self }
    }

    /// Iterates over `args`, with each secret argument replaced by `(redacted)`.
    pub fn redact_args<'a>(&self, args: &Args<'a>) -> impl Iterator<Item = &'a [u8]> + use<'a, H> {
        let (args, is_secret) = (*args, self.is_secret_arg);
        (0..args.len()).map(move |index| if is_secret(&args, index) { b"(redacted)" } else { args.at(index) })
    }

    /// Sets the command tips.
    pub const fn tips(self, tips: &'static str) -> Self {
        Self { tips, ..self }
    }

    /// Sets the usage and the summary.
    pub const fn doc(self, usage: &'static str, summary: &'static str) -> Self {
        Self { usage, summary, ..self }
    }

    /// Returns true for EXEC.
    #[inline]
    pub fn executes_transaction(&self) -> bool {
        self.flags.contains(CommandFlags::EXECUTES_TRANSACTION)
    }

    /// Returns true if `arg_count` satisfies the arity.
    #[inline]
    pub fn accepts_arg_count(&self, arg_count: usize) -> bool {
        is_valid_arg_count(self.arity, arg_count)
    }

    /// Returns true if `args` satisfies the arity, or has [`Command::extra_options`].
    #[inline]
    pub fn accepts_args(&self, args: &Args) -> bool {
        self.accepts_arg_count(args.len())
            || self.has_extra_options.is_some_and(|predicate| args.len() > self.arity as usize && predicate(args))
    }

    /// Returns the declared ACL categories and those that the flags imply.
    pub fn get_acl_categories(&self) -> AclCategories {
        if self.flags.contains(CommandFlags::MODULE) {
            return self.categories;
        }
        let is_script = self.categories.contains(AclCategories::SCRIPTING);
        let implied_categories = [
            (self.flags.contains(CommandFlags::WRITE), AclCategories::WRITE),
            (self.flags.contains(CommandFlags::READONLY) && !is_script, AclCategories::READ),
            (self.flags.contains(CommandFlags::ADMIN), AclCategories::ADMIN | AclCategories::DANGEROUS),
            (self.flags.contains(CommandFlags::PUBSUB), AclCategories::PUBSUB),
            (self.flags.contains(CommandFlags::BLOCKING), AclCategories::BLOCKING),
            (true, if self.flags.contains(CommandFlags::FAST) { AclCategories::FAST } else { AclCategories::SLOW }),
        ];
        implied_categories
            .into_iter()
            .filter(|(is_implied, _)| *is_implied)
            .fold(self.categories, |categories, (_, category)| categories | category)
    }

    /// Returns the index of the key if the command always has exactly one.
    #[inline]
    pub fn single_key_index(&self) -> Option<usize> {
        match self.key_specs {
            [
                KeySpec {
                    begin_search: KeySearchStart::Index(index),
                    find_keys: FindKeys::Range { last_offset: 0, .. },
                    ..
                },
            ] => Some(*index),
            _ => None,
        }
    }

    /// Calls `visit` with the index and flags of each key in `args`.
    #[inline]
    pub fn visit_keys(&self, args: &Args, mut visit: impl FnMut(usize, KeyFlags)) {
        match self.key_finder {
            Some(finder) => finder(args, &mut visit),
            None => self
                .key_specs
                .iter()
                .for_each(|spec| spec.find_key_indexes(args).for_each(|index| visit(index, spec.flags))),
        }
    }

    /// Returns true if the command may modify the dataset. Publishing is replicated, but modifies nothing.
    pub(super) fn may_write(&self) -> bool {
        self.flags.intersects(CommandFlags::WRITE | CommandFlags::MAY_REPLICATE)
            && !self.flags.contains(CommandFlags::PUBSUB)
    }
}

#[inline]
pub(super) fn is_valid_arg_count(arity: i32, arg_count: usize) -> bool {
    arg_count == arity as usize || (arity < 0 && arg_count >= arity.unsigned_abs() as usize)
}

impl MemberArgs {
    /// Iterates over the member indexes of a command with `arg_count` arguments.
    #[inline]
    pub fn iter_indexes(self, arg_count: usize) -> impl Iterator<Item = usize> {
        let first_index = if self.first_index < 0 {
            arg_count.saturating_add_signed(self.first_index)
        } else {
            self.first_index as usize
        };
        (first_index..arg_count).step_by(if self.step == 0 { arg_count } else { self.step })
    }
}
