//! Module commands. They are *staged* (held outside the command table) during `OnLoad`, and added to the table together
//! if loading succeeds.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::mem;

use super::abi::{ApiStatus, CStrPtr, NonPoisoningMutex};
use super::api::functions;
use super::blocking;
use super::context::{CallbackReason, CallingClient, ModuleContext, ReplyTarget};
use super::global_lock::with_server;
use super::loading::Module;
use super::replies::ReplyBuilder;
use super::strings::ModuleString;
use crate::engine::{
    Args, Command, CommandFlags, CommandId, CommandTable, Context, Engine, FindKeys, KeyFlags, KeySearchStart, KeySpec,
    Result,
};
use crate::protocol::Reply;

functions! {
    CreateCommand: create_command,
    CreateSubcommand: create_subcommand,
    GetCommand: get_command,
    IsKeysPositionRequest: is_keys_position_request,
    KeyAtPos: key_at_pos,
    KeyAtPosWithFlags: key_at_pos_with_flags,
    GetCurrentCommandName: get_current_command_name,
}

const MAX_NAME_LEN: usize = 128;
const FULL_ACCESS_KEY_FLAGS: KeyFlags = KeyFlags::parse("RW access update");

/// `RedisModuleCmdFunc`: takes the context, `argv` and `argc`.
pub type CommandFn = extern "C" fn(&ModuleContext, *mut ModuleString, c_int) -> c_int;

/// `RedisModuleCommand`.
pub struct ModuleCommand {
    module: &'static Module,
    name: CString,
    /// `None` for a container command.
    function: Option<CommandFn>,
    pub command: NonPoisoningMutex<Command>,
}

struct CommandRegistry {
    /// Commands of the module that is being loaded.
    staged_commands: Vec<&'static ModuleCommand>,
    /// Commands in the command table, keyed by table index.
    registered_commands: BTreeMap<usize, &'static ModuleCommand>,
    table: Option<&'static CommandTable>,
}

static REGISTRY: NonPoisoningMutex<CommandRegistry> = NonPoisoningMutex::new(CommandRegistry {
    staged_commands: Vec::new(),
    registered_commands: BTreeMap::new(),
    table: None,
});

impl ModuleCommand {
    /// Returns true if the command is not in the command table yet and can still be modified.
    pub fn is_staged(&self) -> bool {
        REGISTRY.lock().staged_commands.iter().any(|staged_command| std::ptr::eq(*staged_command, self))
    }
}

fn parse_flags(flag_names: &str) -> Option<CommandFlags> {
    let parse_flag = |flag_name: &str| match flag_name {
        "write" | "readonly" | "admin" | "pubsub" | "fast" | "blocking" => Some(CommandFlags::parse(flag_name)),
        "deny-oom" => Some(CommandFlags::DENYOOM),
        "deny-script" => Some(CommandFlags::NOSCRIPT),
        "allow-loading" => Some(CommandFlags::LOADING),
        "allow-stale" => Some(CommandFlags::STALE),
        "allow-busy" => Some(CommandFlags::ALLOW_BUSY),
        "no-monitor" => Some(CommandFlags::SKIP_MONITOR),
        "no-slowlog" => Some(CommandFlags::SKIP_SLOWLOG),
        "no-auth" => Some(CommandFlags::NO_AUTH | CommandFlags::ALLOW_BUSY),
        "no-mandatory-keys" => Some(CommandFlags::NO_MANDATORY_KEYS),
        "may-replicate" => Some(CommandFlags::MAY_REPLICATE),
        "getkeys-api" => Some(CommandFlags::MOVABLEKEYS),
        "random" | "no-cluster" => Some(CommandFlags::empty()),
        _ => None,
    };
    flag_names
        .split_whitespace()
        .try_fold(CommandFlags::MODULE, |flags, flag_name| Some(flags | parse_flag(flag_name)?))
}

/// Stages a new command. `key_positions` contains the first key index, the last key index and the step.
fn stage_command(
    module: &'static Module,
    name: String,
    function: Option<CommandFn>,
    flag_names: CStrPtr,
    key_positions: [c_int; 3],
) -> ApiStatus {
    let flag_names = flag_names.to_string_lossy().to_ascii_lowercase();
    let find_in_table = |table: &CommandTable| {
        table.find_by_name(name.as_bytes()).or(table.original_table().find_by_name(name.as_bytes()))
    };
    let is_name_in_use = with_server(|cx| find_in_table(cx.engine.commands).is_some()) != Some(false)
        || REGISTRY
            .lock()
            .staged_commands
            .iter()
            .any(|staged_command| staged_command.name.as_bytes().eq_ignore_ascii_case(name.as_bytes()));
    let is_forbidden_in_cluster =
        flag_names.contains("no-cluster") && with_server(|cx| cx.config().cluster_enabled) == Some(true);
    let Some(flags) = parse_flags(&flag_names).filter(|_| !is_name_in_use && !is_forbidden_in_cluster) else {
        tracing::warn!(
            "Module {} cannot register command '{name}': the name is already in use, or a flag in '{flag_names}' is \
             unknown or not allowed",
            module.name()
        );
        return ApiStatus::Err;
    };
    let arity = if function.is_none() || name.contains('|') { -2 } else { -1 };
    let c_name = CString::new(&*name).expect("a name from a C string contains no NUL byte");
    let mut command = Command::new(name.leak(), arity, execute_module_command);
    command.flags = flags;
    if let [first_key @ (1..), last_key, step] = key_positions.map(|number| number as isize) {
        let last_key = if last_key < 0 { last_key } else { (last_key - first_key).max(0) };
        let key_range = FindKeys::Range { last_offset: last_key, step: step.max(1) as usize, limit: 0 };
        command = command.keys(
            vec![KeySpec {
                begin_search: KeySearchStart::Index(first_key as usize),
                find_keys: key_range,
                flags: FULL_ACCESS_KEY_FLAGS,
            }]
            .leak(),
        );
    }
    if flags.contains(CommandFlags::MOVABLEKEYS) {
        command = command.key_finder(find_keys);
    }
    let module_command = ModuleCommand { module, name: c_name, function, command: NonPoisoningMutex::new(command) };
    REGISTRY.lock().staged_commands.push(Box::leak(Box::new(module_command)));
    ApiStatus::Ok
}

/// Rejects names with characters that would be misparsed in INFO output or in an ACL rule.
fn validate_command_name(name: CStrPtr) -> Option<String> {
    let is_valid = |candidate: &&str| {
        (1..=MAX_NAME_LEN).contains(&candidate.len()) && !candidate.contains([' ', '\r', '\n', '|', '@', '=', ','])
    };
    name.as_c_str()?.to_str().ok().filter(is_valid).map(str::to_owned)
}

extern "C" fn create_command(
    ctx: &ModuleContext,
    name: CStrPtr,
    function: Option<CommandFn>,
    flags: CStrPtr,
    first_key: c_int,
    last_key: c_int,
    key_step: c_int,
) -> ApiStatus {
    let module_and_name = ctx.loading_module().zip(validate_command_name(name));
    module_and_name.map_or(ApiStatus::Err, |(module, name)| {
        stage_command(module, name, function, flags, [first_key, last_key, key_step])
    })
}

extern "C" fn create_subcommand(
    parent: &ModuleCommand,
    name: CStrPtr,
    function: Option<CommandFn>,
    flags: CStrPtr,
    first_key: c_int,
    last_key: c_int,
    key_step: c_int,
) -> ApiStatus {
    let container_name = parent.name.to_string_lossy();
    let subcommand = validate_command_name(name)
        .filter(|_| parent.is_staged() && parent.function.is_none() && !container_name.contains('|'));
    subcommand.map_or(ApiStatus::Err, |subcommand| {
        stage_command(
            parent.module,
            format!("{container_name}|{subcommand}"),
            function,
            flags,
            [first_key, last_key, key_step],
        )
    })
}

extern "C" fn get_command(ctx: &ModuleContext, name: CStrPtr) -> Option<&'static ModuleCommand> {
    let registry = REGISTRY.lock();
    let mut module_commands = registry
        .staged_commands
        .iter()
        .chain(registry.registered_commands.values())
        .filter(|it| it.module.is_same_as(ctx.module));
    module_commands.find(|module_command| module_command.name.as_bytes().eq_ignore_ascii_case(name.as_bytes())).copied()
}

/// Adds the staged commands to the command table after a module has loaded.
pub fn register_staged_commands(engine: &mut Engine) -> std::result::Result<(), &'static str> {
    let mut registry = REGISTRY.lock();
    let staged_commands = mem::take(&mut registry.staged_commands);
    let first_index = engine.commands.ids().len();
    if !engine
        .add_commands(&Vec::from_iter(staged_commands.iter().map(|module_command| *module_command.command.lock())))
    {
        return Err("the command table is full");
    }
    registry.registered_commands.extend((first_index..).zip(staged_commands));
    registry.table = Some(engine.commands);
    Ok(())
}

pub fn remove_module_commands(engine: &mut Engine, module: &Module) {
    let mut registry = REGISTRY.lock();
    registry.staged_commands.clear();
    let removed_indexes = Vec::from_iter(
        registry.registered_commands.extract_if(.., |_, it| module.is_same_as(Some(it.module))).map(|(index, _)| index),
    );
    engine.remove_commands(&Vec::from_iter(engine.commands.ids().filter(|id| removed_indexes.contains(&id.index()))));
    registry.table = Some(engine.commands);
}

/// Returns the name of the module that registered `command`.
pub fn get_command_module_name(command: &Command) -> Option<&'static str> {
    let registry = REGISTRY.lock();
    registry
        .registered_commands
        .get(&registry.table?.original_table().find_by_name(command.name.as_bytes())?.index())
        .map(|it| it.module.name())
}

fn find_module_command(args: &Args) -> Option<(CommandId, &'static ModuleCommand, CommandFn)> {
    let registry = REGISTRY.lock();
    let id = registry.table?.find_ignoring_arity(args)?;
    registry
        .registered_commands
        .get(&id.index())
        .and_then(|&module_command| Some((id, module_command, module_command.function?)))
}

pub fn to_module_strings(args: &Args) -> Vec<ModuleString> {
    args.iter_from(0).map(ModuleString::new).collect()
}

/// The handler shared by all module commands.
fn execute_module_command(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    // The command may have been queued in a transaction before its module was unloaded.
    let (id, module_command, function) =
        find_module_command(args).ok_or_else(|| cx.engine.commands.build_lookup_error(args))?;
    let mut ctx = ModuleContext::new(Some(module_command.module), cx.db);
    ctx.caller = Some(CallingClient { id: cx.client_id, public_id: cx.client().public_id, protocol: reply.protocol });
    ctx.reason = CallbackReason::Command(&module_command.name, *args, Cell::new(None));
    ctx.reply_target = ReplyTarget::from_builder(ReplyBuilder::new(mem::take(reply)));
    let mut argv = to_module_strings(args);
    ctx.run_callback(cx, |ctx| function(ctx, argv.as_mut_ptr(), argv.len() as c_int));

    let has_failed;
    (*reply, has_failed) = ctx.reply_target.take_builder().into_reply(&mut cx.engine.diagnostics);
    // A module may replicate a command whose reply contains errors, which must not abort a replay.
    if has_failed && !cx.is_replaying() {
        cx.engine.diagnostics.count_failed_call(id);
    }
    cx.prevent_propagation();
    cx.select_db(ctx.db.get());
    if let CallbackReason::Command(_, _, blocked_client_slot) = &ctx.reason
        && let Some(blocked_client) = blocked_client_slot.take()
    {
        blocking::suspend_client(cx, blocked_client, argv);
    }
    Ok(())
}

/// Gets the key positions from a command with the `getkeys-api` flag. The module has no server access during this call.
fn find_keys(args: &Args, visit: &mut dyn FnMut(usize, KeyFlags)) {
    let Some((_, module_command, function)) = find_module_command(args) else { return };
    let (mut ctx, mut argv) = (ModuleContext::new(Some(module_command.module), 0), to_module_strings(args));
    ctx.reason = CallbackReason::KeyPositions(RefCell::default());
    function(&ctx, argv.as_mut_ptr(), argv.len() as c_int);
    if let CallbackReason::KeyPositions(keys) = &ctx.reason {
        keys.take().into_iter().filter(|(index, _)| *index < args.len()).for_each(|(index, flags)| visit(index, flags));
    }
}

extern "C" fn is_keys_position_request(ctx: &ModuleContext) -> c_int {
    matches!(ctx.reason, CallbackReason::KeyPositions(_)).into()
}

extern "C" fn key_at_pos(ctx: &ModuleContext, index: c_int) {
    key_at_pos_with_flags(ctx, index, FULL_ACCESS_KEY_FLAGS.bits());
}

extern "C" fn key_at_pos_with_flags(ctx: &ModuleContext, index: c_int, flags: u32) {
    if let (CallbackReason::KeyPositions(keys), 1..) = (&ctx.reason, index) {
        keys.borrow_mut().push((index as usize, KeyFlags::from_bits_truncate(flags)));
    }
}

extern "C" fn get_current_command_name(ctx: &ModuleContext) -> CStrPtr<'static> {
    match ctx.reason {
        CallbackReason::Command(name, ..) => CStrPtr::from_c_str(name),
        _ => CStrPtr::NULL,
    }
}
