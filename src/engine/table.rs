//! The command table, indexed by name and by ID. A table is immutable, so IO threads share the built-in one.
//! Registering module commands creates a new table, in which existing commands keep their IDs.

mod renames;

use super::command::is_valid_arg_count;
use super::{Args, Command, Context, Error, Result, format_excerpt};
use crate::protocol::Reply;

/// The index of a command in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CommandId(u16);

impl CommandId {
    /// Returns the position of the command in [`CommandTable::ids`].
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

#[derive(Clone)]
struct CommandEntry {
    command: Command,
    group: &'static str,
    parent: Option<CommandId>,
    /// The name that clients use, without the container's name. Empty if `rename-command` has disabled the command.
    invocation_name: &'static [u8],
    subcommands: Vec<CommandId>,
    /// True if the command's module was unloaded.
    is_removed: bool,
}

const BUCKET_COUNT: usize = 2048;

/// The keys to prefetch for a command.
#[derive(Clone, Copy)]
pub(super) enum PrefetchKeys {
    None,
    /// One key, at this index, and no members.
    SingleKey(u8),
    /// The command is a container, so its subcommand decides.
    DependsOnSubcommand,
    FromKeySpecs,
}

/// A bucket of the name index. For most commands, it holds everything that the parser needs.
#[derive(Clone, Copy)]
struct NameBucket {
    /// See [`compute_name_prefix`].
    name_prefix: u64,
    name_len: u16,
    /// True if `name_prefix` and `name_len` identify the name without a full comparison.
    is_short: bool,
    id: CommandId,
    prefetch_keys: PrefetchKeys,
    arity: i8,
}

impl Command {
    fn get_prefetch_keys(&self) -> PrefetchKeys {
        match self.single_key_index() {
            Some(index)
                if self.member_args.is_none()
                    && self.get_order_hint.is_none()
                    && index < self.arity.unsigned_abs() as usize =>
            {
                PrefetchKeys::SingleKey(index as u8)
            }
            _ if self.key_specs.is_empty() => PrefetchKeys::None,
            _ => PrefetchKeys::FromKeySpecs,
        }
    }
}

/// All commands and subcommands of the server.
#[derive(Clone)]
pub struct CommandTable {
    entries: Vec<CommandEntry>,
    /// A hash table with linear probing. Its load factor is so low that a lookup rarely needs a second probe.
    by_name: Box<[Option<NameBucket>; BUCKET_COUNT]>,
    /// The same commands with the same IDs, before `rename-command`. `None` if no command is renamed.
    original: Option<Box<Self>>,
}

/// Returns the first eight bytes of the `len`-byte name at the start of `text`, with letters in lowercase. Most names
/// fit entirely. Other bytes are altered too, so the prefix identifies only a name that consists of letters.
#[inline]
fn compute_name_prefix(text: &[u8], len: usize) -> u64 {
    let first_bytes =
        text.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|index| *text.get(index).unwrap_or(&0)));
    (u64::from_le_bytes(first_bytes) | u64::from_le_bytes([0x20; 8])) << (64 - 8 * len.clamp(1, 8))
}

/// Hashes `prefix` to its first bucket. Clients cannot add names, so the hash need not resist flooding.
#[inline]
fn get_bucket_index(prefix: u64) -> usize {
    ((prefix ^ prefix >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BUCKET_COUNT.ilog2())) as usize
}

impl CommandTable {
    /// Builds the table from `commands`, each with its COMMAND DOCS group. A command's position is its ID, and a
    /// container must precede its subcommands.
    pub fn new(commands: impl IntoIterator<Item = (Command, &'static str)>) -> Self {
        let mut table = Self { entries: Vec::new(), by_name: Box::new([None; BUCKET_COUNT]), original: None };
        commands.into_iter().for_each(|(command, group)| table.add_command(command, group));
        table
    }

    fn add_command(&mut self, command: Command, group: &'static str) {
        assert!(self.find_by_name(command.name.as_bytes()).is_none(), "{} is declared twice", command.name);
        let id = CommandId(self.entries.len() as u16);
        let (mut parent, mut invocation_name) = (None, command.name);
        if let Some((container, subcommand_name)) = command.name.split_once('|') {
            let container = self.find_by_name(container.as_bytes()).expect("a container comes before its subcommands");
            self.entries[container.index()].subcommands.push(id);
            let buckets = self.by_name.iter_mut().flatten();
            buckets
                .filter(|bucket| bucket.id == container)
                .for_each(|bucket| bucket.prefetch_keys = PrefetchKeys::DependsOnSubcommand);
            (parent, invocation_name) = (Some(container), subcommand_name);
        }
        let invocation_name = invocation_name.as_bytes();
        self.entries.push(CommandEntry {
            command,
            group,
            parent,
            invocation_name,
            subcommands: Vec::new(),
            is_removed: false,
        });
        self.index_command(id);
    }

    /// Adds command `id` to `by_name`, unless it is a subcommand, disabled or removed.
    fn index_command(&mut self, id: CommandId) {
        let CommandEntry { command, invocation_name, subcommands, parent: None, is_removed: false, .. } =
            &self.entries[id.index()]
        else {
            return;
        };
        if let len @ 1.. = invocation_name.len() {
            let is_short = len <= 8 && invocation_name.iter().all(u8::is_ascii_lowercase);
            let prefetch_keys =
                if subcommands.is_empty() { command.get_prefetch_keys() } else { PrefetchKeys::DependsOnSubcommand };
            let (prefix, arity) = (compute_name_prefix(invocation_name, len), command.arity as i8);
            self.insert_bucket(NameBucket {
                name_prefix: prefix,
                name_len: len as u16,
                is_short,
                id,
                prefetch_keys,
                arity,
            });
        }
    }

    fn rebuild_index(&mut self) {
        self.by_name.fill(None);
        self.ids().for_each(|id| self.index_command(id));
    }

    fn insert_bucket(&mut self, bucket: NameBucket) {
        let free_index = (0..BUCKET_COUNT)
            .map(|step| (get_bucket_index(bucket.name_prefix) + step) % BUCKET_COUNT)
            .find(|&index| self.by_name[index].is_none());
        self.by_name[free_index.expect("there are more buckets than commands")] = Some(bucket);
    }

    /// Returns a copy of the table with `commands` added, or `None` if they exceed its capacity.
    pub(super) fn with_commands(&self, commands: &[Command], group: &'static str) -> Option<Self> {
        let name_count = self.by_name.iter().flatten().count() + commands.len();
        (name_count <= BUCKET_COUNT * 3 / 4 && self.entries.len() + commands.len() <= u16::MAX.into()).then(|| {
            self.clone_and_modify(&|table| commands.iter().for_each(|&command| table.add_command(command, group)))
        })
    }

    /// Returns a copy of the table with `ids` marked as removed: they are not found or listed, but the IDs stay valid.
    pub(super) fn without_commands(&self, ids: &[CommandId]) -> Self {
        self.clone_and_modify(&|table| {
            ids.iter().for_each(|id| table.entries[id.index()].is_removed = true);
            table.rebuild_index();
        })
    }

    /// Returns a copy with `modify` applied to both the table and its original, so that their IDs stay equal.
    fn clone_and_modify(&self, modify: &dyn Fn(&mut Self)) -> Self {
        let mut table = self.clone();
        modify(&mut table);
        table.original.as_deref_mut().map(modify);
        table
    }

    /// Iterates over the commands and subcommands that are not removed, including those that `rename-command` has
    /// disabled.
    pub fn iter_registered(&self) -> impl Iterator<Item = CommandId> {
        self.ids().filter(|id| !self.entries[id.index()].is_removed)
    }

    /// Iterates over the IDs of all commands and subcommands, including removed ones.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = CommandId> + use<> {
        (0..self.entries.len() as u16).map(CommandId)
    }

    /// Returns the COMMAND DOCS group of command `id`.
    pub fn group(&self, id: CommandId) -> &'static str {
        self.entries[id.index()].group
    }

    /// Returns the container of `id` if it is a subcommand.
    pub fn parent(&self, id: CommandId) -> Option<CommandId> {
        self.entries[id.index()].parent
    }

    /// Returns the subcommands of the container `id`.
    pub fn subcommands(&self, id: CommandId) -> &[CommandId] {
        &self.entries[id.index()].subcommands
    }

    /// Looks up the name that is the first `len` bytes of `text`. It is fastest if more bytes follow.
    #[inline(always)]
    fn find_bucket(&self, text: &[u8], len: usize) -> Option<&NameBucket> {
        let prefix = compute_name_prefix(text, len);
        let mut index = get_bucket_index(prefix);
        loop {
            let bucket = self.by_name[index % BUCKET_COUNT].as_ref()?;
            if (bucket.name_prefix, bucket.name_len.into()) == (prefix, len)
                && (bucket.is_short || self.has_invocation_name(bucket.id, &text[..len]))
            {
                return Some(bucket);
            }
            index += 1;
        }
    }

    #[inline(always)]
    fn find_command_bucket(&self, args: &Args) -> Option<&NameBucket> {
        let name = args.spans[0].range();
        self.find_bucket(&args.frame[name.start..], name.len())
    }

    #[inline(never)]
    fn has_invocation_name(&self, id: CommandId, name: &[u8]) -> bool {
        name.eq_ignore_ascii_case(self.entries[id.index()].invocation_name)
    }

    fn find_subcommand(&self, container: CommandId, name: &[u8]) -> Option<CommandId> {
        self.subcommands(container).iter().copied().find(|&id| self.has_invocation_name(id, name))
    }

    /// Looks up a command by its full `name`, such as `get` or `client|kill`, ignoring case.
    pub fn find_by_name(&self, name: &[u8]) -> Option<CommandId> {
        let mut name_parts = name.splitn(2, |&byte| byte == b'|');
        let command_id = self.find_bucket(name, name_parts.next()?.len())?.id;
        name_parts.next().map_or(Some(command_id), |subcommand_name| self.find_subcommand(command_id, subcommand_name))
    }

    /// Looks up the command or subcommand that `args` calls, without checking the arity.
    pub fn find_ignoring_arity(&self, args: &Args) -> Option<CommandId> {
        let bucket = self.find_command_bucket(args)?;
        let has_subcommand = matches!(bucket.prefetch_keys, PrefetchKeys::DependsOnSubcommand) && args.len() > 1;
        if has_subcommand { self.find_subcommand(bucket.id, args.at(1)) } else { Some(bucket.id) }
    }

    /// Looks up the command that `args` calls. Returns `None` if it is unknown or the arity is wrong.
    #[inline(always)]
    pub fn find_command(&self, args: &Args) -> Option<CommandId> {
        self.find_with_prefetch_keys(args).map(|(id, _)| id)
    }

    #[inline(always)]
    pub(super) fn find_with_prefetch_keys(&self, args: &Args) -> Option<(CommandId, PrefetchKeys)> {
        let bucket = self.find_command_bucket(args)?;
        if matches!(bucket.prefetch_keys, PrefetchKeys::DependsOnSubcommand) {
            return self
                .find_ignoring_arity(args)
                .filter(|&id| self[id].accepts_args(args))
                .map(|id| (id, PrefetchKeys::FromKeySpecs));
        }
        if is_valid_arg_count(bucket.arity.into(), args.len()) {
            return Some((bucket.id, bucket.prefetch_keys));
        }
        self.has_extra_options(bucket.id, *args).then_some((bucket.id, PrefetchKeys::FromKeySpecs))
    }

    #[cold]
    #[inline(never)]
    fn has_extra_options(&self, id: CommandId, args: Args) -> bool {
        self[id].accepts_args(&args)
    }

    /// Returns the unknown-command or wrong-arity error for `args`, after [`CommandTable::find_command`] returned
    /// `None`.
    pub fn build_lookup_error(&self, args: &Args) -> Error {
        if let Some(id) = self.find_ignoring_arity(args) {
            return Error::wrong_arity(self[id].name);
        }
        let name = format_excerpt(args.at(0));
        if self.find_command_bucket(args).is_some() {
            return format!(
                "ERR unknown subcommand '{}'. Try {} HELP.",
                format_excerpt(args.at(1)),
                name.to_uppercase()
            )
            .into();
        }
        Self::build_unknown_command_error(args)
    }

    /// Returns the error for `args`, whose command does not exist for the client.
    pub fn build_unknown_command_error(args: &Args) -> Error {
        let (name, mut quoted_args) = (format_excerpt(args.at(0)), String::new());
        for arg in args.iter_from(1) {
            let Some(remaining_bytes @ 1..) = 128_usize.checked_sub(quoted_args.len()) else { break };
            quoted_args += &format!("'{}' ", format_excerpt(&arg[..arg.len().min(remaining_bytes)]));
        }
        let args_label = if args.len() > 1 { ", with args beginning with: " } else { "" };
        format!("ERR unknown command '{name}'{args_label}{quoted_args}").into()
    }
}

impl std::ops::Index<CommandId> for CommandTable {
    type Output = Command;

    #[inline]
    fn index(&self, id: CommandId) -> &Command {
        &self.entries[id.index()].command
    }
}

/// The handler of [`Command::help`].
pub(super) fn execute_help(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let table = cx.engine.commands.original_table();
    let container = table.find_by_name(args.at(0)).expect("HELP is called through its container");
    Command::write_help(table[container].name, table.subcommands(container).iter().map(|&id| table[id]), reply);
    Ok(())
}
