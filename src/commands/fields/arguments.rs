//! Argument parsing for the commands that take `FIELDS numfields field ...` or `MEMBERS nummembers member ...`.
//!
//! Redis has three grammars for these commands, each with its own errors. A command replayed from the AOF or the
//! replication stream may also use Valkey's more permissive grammar, which allows later expiry times, repeated options,
//! and XX together with GT or LT.

use std::ops::Range;

use super::FieldCommands;
use crate::commands::expiry_options::{ExpireCondition, TimeFormat, build_invalid_expire_error, match_keyword};
use crate::engine::{Args, Context, Error, Result, format_excerpt};
use crate::protocol::number::parse_i64;
use crate::store::fields::{FieldWriter, MAX_FIELD_EXPIRES_AT};
use crate::store::{ExpiryUpdate, Key, Millis};

/// Returns the argument range of the field names in `key FIELDS numfields field ...`.
pub fn parse_fields_after_key<T: FieldCommands>(args: &Args) -> Result<Range<usize>> {
    let (keyword, noun) = (T::EXPIRY.members_keyword, T::NOUN);
    if !args.is_keyword(2, keyword) {
        return Err(format!("ERR Mandatory argument {keyword} is missing or not at the right position").into());
    }
    match parse_i64(&args[3]) {
        None | Some(..=0) => Err(format!("ERR Number of {noun}s must be a positive integer").into()),
        Some(count) if count as usize == args.len() - 4 => Ok(4..args.len()),
        _ => Err(format!("ERR The `num{noun}s` parameter must match the number of arguments").into()),
    }
}

/// Server state needed to parse an expiry time.
#[derive(Clone, Copy)]
pub struct ParseContext {
    now: Millis,
    is_replaying: bool,
}

impl From<&Context<'_>> for ParseContext {
    fn from(cx: &Context) -> Self {
        Self { now: cx.now(), is_replaying: cx.is_replaying() }
    }
}

/// The arguments of HEXPIRE, SEXPIRE and their variants.
pub struct ExpireArgs {
    pub expires_at: Millis,
    /// The condition and its argument index.
    pub condition: Option<(ExpireCondition, usize)>,
    /// True if XX was given. A replayed command may have XX in addition to `condition`.
    pub requires_ttl: bool,
    pub field_range: Range<usize>,
}

impl ExpireArgs {
    pub fn parse<T: FieldCommands>(args: &Args, format: TimeFormat, context: ParseContext) -> Result<Self> {
        let (expires_at, mut requires_ttl) = (parse_expires_at(args, 2, format, context)?, false);
        let (mut condition, mut has_conflict, mut field_range, mut index) = (None, false, None, 3);
        let (keyword, noun) = (T::EXPIRY.members_keyword, T::NOUN);
        while index < args.len() {
            if args.is_keyword(index, keyword) {
                if field_range.is_some() {
                    return Err(build_repeated_keyword_error::<T>());
                }
                if index + 2 >= args.len() {
                    return Err(format!("ERR {keyword} requires at least num{noun}s and one {noun} argument").into());
                }
                let format_error = || format!("ERR Parameter `{}` should be greater than 0", T::COUNT_PARAMETER);
                index = field_range.insert(parse_field_range(args, index + 1, 1, format_error)?).end;
            } else {
                let new_condition = ExpireCondition::from_option(&args[index])
                    .ok_or_else(|| build_unknown_argument_error(&args[index]))?;
                requires_ttl |= new_condition == ExpireCondition::Xx;
                if new_condition != ExpireCondition::Xx || !context.is_replaying {
                    has_conflict |= condition
                        .replace((new_condition, index))
                        .is_some_and(|(old_condition, _)| old_condition != new_condition);
                }
                index += 1;
            }
        }
        let field_range = field_range.ok_or_else(build_missing_keyword_error::<T>)?;
        if has_conflict {
            return Err(Error::new("ERR Multiple condition flags specified"));
        }
        Ok(Self { expires_at, condition, requires_ttl, field_range })
    }
}

/// The command whose [`FieldOptions`] are parsed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FieldCommand {
    Hgetex,
    Hsetex,
    Saddex,
}

/// The arguments of HGETEX, HSETEX and SADDEX.
pub struct FieldOptions {
    pub expiry: Option<ExpiryUpdate>,
    /// `Some(true)` if all fields must exist (FXX, MXX), `Some(false)` if none may exist (FNX, MNX).
    pub must_exist: Option<bool>,
    /// Like `must_exist`, for the key: Valkey's options XX and NX of HSETEX.
    pub must_key_exist: Option<bool>,
    /// Argument range of the field names or, for HSETEX, the field-value pairs.
    pub field_range: Range<usize>,
}

impl FieldOptions {
    pub fn parse<T: FieldCommands>(args: &Args, field_command: FieldCommand, context: ParseContext) -> Result<Self> {
        let (command_name, args_per_field, valueless_option) = match field_command {
            FieldCommand::Hgetex => ("hgetex", 1, ("PERSIST", ExpiryUpdate::Clear)),
            FieldCommand::Hsetex => ("hsetex", 2, ("KEEPTTL", ExpiryUpdate::Keep)),
            FieldCommand::Saddex => ("saddex", 1, ("KEEPTTL", ExpiryUpdate::Keep)),
        };
        let format_conflict_error =
            || format!("ERR Only one of EX, PX, EXAT, PXAT or {} arguments can be specified", valueless_option.0);
        let (mut expiry, mut must_exist, mut must_key_exist, mut field_range, mut index) = (None, None, None, None, 2);
        while let Some(arg) = args.get(index) {
            index += 1;
            if arg.eq_ignore_ascii_case(T::EXPIRY.members_keyword.as_bytes()) {
                if field_range.is_some() {
                    return Err(build_repeated_keyword_error::<T>());
                }
                if index == args.len() {
                    return Err(Error::wrong_arity(command_name));
                }
                let format_error = || format!("ERR invalid number of {}s", T::NOUN);
                index = field_range.insert(parse_field_range(args, index, args_per_field, format_error)?).end;
            } else if let Some(format) = TimeFormat::from_option(arg) {
                if expiry.is_some() {
                    return Err(format_conflict_error().into());
                }
                args.get(index).ok_or(Error::new("ERR missing expire time"))?;
                // If an option is repeated, Valkey parses only its last value.
                let is_repeated = args.get(index + 1).is_some_and(|next_arg| next_arg.eq_ignore_ascii_case(arg));
                if !is_repeated || !context.is_replaying {
                    expiry = Some(ExpiryUpdate::At(parse_expires_at(args, index, format, context)?));
                }
                index += 1;
            } else if let Some(new_expiry) = match_keyword(arg, [valueless_option]) {
                if expiry.replace(new_expiry).is_some() && !context.is_replaying {
                    return Err(format_conflict_error().into());
                }
            } else if field_command == FieldCommand::Hsetex
                && let Some(new_must_exist) = match_keyword(arg, [("xx", true), ("nx", false)])
            {
                if must_key_exist.replace(new_must_exist) == Some(!new_must_exist) {
                    return Err(Error::SYNTAX);
                }
            } else {
                let [all_keyword, none_keyword] = T::CONDITION_KEYWORDS;
                let new_must_exist = match_keyword(arg, [(all_keyword, true), (none_keyword, false)])
                    .filter(|_| field_command != FieldCommand::Hgetex);
                if must_exist.replace(new_must_exist.ok_or_else(|| build_unknown_argument_error(arg))?).is_some() {
                    return Err(
                        format!("ERR Only one of {all_keyword} or {none_keyword} arguments can be specified").into()
                    );
                }
            }
        }
        let field_range = field_range.ok_or_else(build_missing_keyword_error::<T>)?;
        Ok(Self { expiry, must_exist, must_key_exist, field_range })
    }

    /// Returns true if the conditions allow the command. `names` are the names in [`FieldOptions::field_range`].
    pub fn is_allowed<'k, T: FieldCommands>(
        &self,
        writer: &FieldWriter<T>,
        mut names: impl Iterator<Item = Key<'k>>,
    ) -> bool {
        self.must_key_exist.is_none_or(|must_exist| writer.key_exists() == must_exist)
            && self.must_exist.is_none_or(|must_exist| names.all(|it| writer.find_expiry(it).is_some() == must_exist))
    }
}

/// Parses `numfields` at `index` and returns the argument range of the fields, each `args_per_field` arguments long.
fn parse_field_range(
    args: &Args,
    index: usize,
    args_per_field: usize,
    format_count_error: impl FnOnce() -> String,
) -> Result<Range<usize>> {
    let count =
        parse_i64(&args[index]).filter(|count| (1..=i32::MAX.into()).contains(count)).ok_or_else(format_count_error)?;
    let field_range = index + 1..index + 1 + count as usize * args_per_field;
    if field_range.end <= args.len() { Ok(field_range) } else { Err(Error::new("ERR wrong number of arguments")) }
}

fn parse_expires_at(args: &Args, index: usize, format: TimeFormat, context: ParseContext) -> Result<Millis> {
    match args.parse_integer(index)? {
        ..0 => Err(Error::new("ERR invalid expire time, must be >= 0")),
        number => format
            .to_expires_at(number, context.now)
            .map(|expires_at| if context.is_replaying { expires_at.min(MAX_FIELD_EXPIRES_AT) } else { expires_at })
            .filter(|&expires_at| expires_at <= MAX_FIELD_EXPIRES_AT)
            .ok_or_else(|| build_invalid_expire_error(args)),
    }
}

fn build_unknown_argument_error(arg: &[u8]) -> Error {
    format!("ERR unknown argument: {}", format_excerpt(arg)).into()
}

fn build_repeated_keyword_error<T: FieldCommands>() -> Error {
    format!("ERR {} keyword specified multiple times", T::EXPIRY.members_keyword).into()
}

fn build_missing_keyword_error<T: FieldCommands>() -> Error {
    format!("ERR missing {} argument", T::EXPIRY.members_keyword).into()
}
