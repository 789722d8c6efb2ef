//! INCREX: an integer or float counter with bounds and a TTL, for uses such as rate limiting.

use super::counters::{INCRBY_EVENT, INCRBYFLOAT_EVENT, read_float, read_integer, store_number};
use super::set::propagate_set;
use crate::commands::expiry_options::TimeFormat;
use crate::commands::keys::set_key_expiry;
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::long_double::LongDouble;
use crate::protocol::number::parse_i64;
use crate::protocol::{Reply, ToBulk};
use crate::store::{Entry, Event, ExpiryUpdate, KeyWriter};

pub const COMMANDS: &[Command] = &[Command::new("increx", -2, execute_increx)
    .flags("write denyoom fast")
    .acl("string")
    .keys(&[KeySpec::at_index(1, "RW access update")])
    .doc(
        "key [NX | XX] [BYINT integer | BYFLOAT float] [SATURATE] [LBOUND lowerbound] [UBOUND upperbound] \
         [EX seconds | PX milliseconds | EXAT unix-seconds | PXAT unix-milliseconds | PERSIST] [ENX]",
        "Adds to a number within bounds, and sets or removes its TTL.",
    )];

/// The operations that INCREX needs from a numeric type.
trait CounterValue: Copy + PartialOrd {
    const ZERO: Self;
    const EVENT: Event;
    /// The end of the error message for an argument that does not parse as this type.
    const PARSE_ERROR_SUFFIX: &str;
    /// The error for an applied increment that this type cannot represent.
    const INCREMENT_OVERFLOW_ERROR: Error;

    fn parse(text: &[u8]) -> Option<Self>;
    fn get_min_max() -> (Self, Self);
    fn read_from_key(key: &KeyWriter) -> Result<Self>;
    fn try_add(self, other: Self) -> Option<Self>;
    fn try_sub(self, other: Self) -> Option<Self>;
    fn to_digits(self) -> impl ToBulk;
    fn write_reply(self, reply: &mut Reply);

    fn parse_argument(name: &str, text: &[u8]) -> Result<Self> {
        Self::parse(text).ok_or_else(|| format!("ERR {name} is not {}", Self::PARSE_ERROR_SUFFIX).into())
    }
}

impl CounterValue for i64 {
    const ZERO: Self = 0;
    const EVENT: Event = INCRBY_EVENT;
    const PARSE_ERROR_SUFFIX: &str = "an integer or out of range";
    const INCREMENT_OVERFLOW_ERROR: Error = Error::new("ERR applied increment would overflow");

    fn parse(text: &[u8]) -> Option<Self> {
        parse_i64(text)
    }

    fn get_min_max() -> (Self, Self) {
        (Self::MIN, Self::MAX)
    }

    fn read_from_key(key: &KeyWriter) -> Result<Self> {
        read_integer(key)
    }

    fn try_add(self, other: Self) -> Option<Self> {
        self.checked_add(other)
    }

    fn try_sub(self, other: Self) -> Option<Self> {
        self.checked_sub(other)
    }

    fn to_digits(self) -> impl ToBulk {
        self
    }

    fn write_reply(self, reply: &mut Reply) {
        reply.write_integer(self);
    }
}

impl CounterValue for LongDouble {
    const ZERO: Self = Self::ZERO;
    const EVENT: Event = INCRBYFLOAT_EVENT;
    const PARSE_ERROR_SUFFIX: &str = "a valid float";
    const INCREMENT_OVERFLOW_ERROR: Error = Error::new("ERR applied increment would be Infinity");

    fn parse(text: &[u8]) -> Option<Self> {
        Self::parse(text)
    }

    fn get_min_max() -> (Self, Self) {
        Self::get_finite_bounds()
    }

    fn read_from_key(key: &KeyWriter) -> Result<Self> {
        Some(read_float(key)?).filter(|value| value.is_finite()).ok_or(Error::new("ERR value cannot be Infinity"))
    }

    fn try_add(self, other: Self) -> Option<Self> {
        self.checked_add(other)
    }

    fn try_sub(self, other: Self) -> Option<Self> {
        self.checked_sub(other)
    }

    fn to_digits(self) -> impl ToBulk {
        self.to_bytes()
    }

    fn write_reply(self, reply: &mut Reply) {
        reply.write_formatted_double(&self.to_bytes());
    }
}

#[derive(Clone, Copy)]
enum Increment {
    Integer(i64),
    Float(LongDouble),
}

/// The INCREX options, each allowed once. The bounds stay unparsed until the numeric type is known.
#[derive(Default)]
struct IncrexOptions<'a> {
    increment: Option<Increment>,
    lower_bound: Option<&'a [u8]>,
    upper_bound: Option<&'a [u8]>,
    /// The expiry time format and the index of its argument.
    expiry_arg: Option<(TimeFormat, usize)>,
    saturate: bool,
    persist: bool,
    /// ENX: set the TTL only if the key has none.
    keep_existing_ttl: bool,
    /// `Some(true)` for XX, and `Some(false)` for NX.
    must_exist: Option<bool>,
}

impl<'a> IncrexOptions<'a> {
    fn parse(args: &Args<'a>) -> Result<Self> {
        let mut options = Self::default();
        let mut index = 2;
        while index < args.len() {
            let is_option = |name| args.is_keyword(index, name);
            if is_option("saturate") && !options.saturate {
                options.saturate = true;
            } else if is_option("persist")
                && !options.persist
                && !options.keep_existing_ttl
                && options.expiry_arg.is_none()
            {
                options.persist = true;
            } else if is_option("enx") && !options.keep_existing_ttl && !options.persist {
                options.keep_existing_ttl = true;
            } else if (is_option("nx") || is_option("xx")) && options.must_exist.is_none() {
                options.must_exist = Some(is_option("xx"));
            } else {
                options.parse_option_with_value(args, index)?;
                index += 1;
            }
            index += 1;
        }
        Ok(options)
    }

    /// Parses the option at `index` and its value at `index + 1`.
    fn parse_option_with_value(&mut self, args: &Args<'a>, index: usize) -> Result {
        let (is_option, value) = (|name| args.is_keyword(index, name), args.get(index + 1).ok_or(Error::SYNTAX)?);
        if is_option("byint") && self.increment.is_none() {
            self.increment = Some(Increment::Integer(i64::parse_argument("Increment", value)?));
        } else if is_option("byfloat") && self.increment.is_none() {
            let increment = LongDouble::parse_argument("Increment", value)?;
            if !increment.is_finite() {
                return Err(Error::new("ERR BYFLOAT increment cannot be Infinity"));
            }
            self.increment = Some(Increment::Float(increment));
        } else if is_option("lbound") && self.lower_bound.is_none() {
            self.lower_bound = Some(value);
        } else if is_option("ubound") && self.upper_bound.is_none() {
            self.upper_bound = Some(value);
        } else {
            let format = TimeFormat::from_option(&args[index]).filter(|_| self.expiry_arg.is_none() && !self.persist);
            self.expiry_arg = Some((format.ok_or(Error::SYNTAX)?, index + 1));
        }
        Ok(())
    }

    fn parse_bounds<N: CounterValue>(&self) -> Result<(N, N)> {
        let lower_bound = self.lower_bound.map_or(Ok(N::get_min_max().0), |text| N::parse_argument("LBOUND", text))?;
        let upper_bound = self.upper_bound.map_or(Ok(N::get_min_max().1), |text| N::parse_argument("UBOUND", text))?;
        if lower_bound > upper_bound {
            Err(Error::new("ERR LBOUND can't be greater than UBOUND"))
        } else {
            Ok((lower_bound, upper_bound))
        }
    }
}

fn execute_increx(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let options = IncrexOptions::parse(args)?;
    match options.increment.unwrap_or(Increment::Integer(1)) {
        Increment::Integer(increment) => apply_increment(cx, args, reply, &options, increment),
        Increment::Float(increment) => apply_increment(cx, args, reply, &options, increment),
    }
}

/// Returns `Ok(sum)` if the sum is within the bounds, or `Err` with the bound that it exceeds.
fn add_within_bounds<N: CounterValue>(
    old_value: N,
    increment: N,
    (lower_bound, upper_bound): (N, N),
) -> std::result::Result<N, N> {
    match old_value.try_add(increment) {
        Some(sum) if sum < lower_bound => Err(lower_bound),
        Some(sum) if sum > upper_bound => Err(upper_bound),
        Some(sum) => Ok(sum),
        None if increment < N::ZERO => Err(lower_bound),
        None => Err(upper_bound),
    }
}

fn apply_increment<N: CounterValue>(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    options: &IncrexOptions,
    increment: N,
) -> Result {
    let bounds = options.parse_bounds()?;
    if options.keep_existing_ttl && options.expiry_arg.is_none() {
        return Err(Error::new("ERR ENX flag requires an expiration"));
    }
    let expires_at =
        options.expiry_arg.map(|(format, index)| format.parse_positive_expiry(args, index, cx.now())).transpose()?;
    let is_already_expired = expires_at.is_some_and(|expires_at| cx.engine.keyspace.is_already_expired(expires_at));

    let key_name = args.get_key(1);
    let mut key = cx.lookup_write(key_name);
    let old_value = N::read_from_key(&key)?;
    reply.write_array_len(2);
    let is_condition_met = options.must_exist.is_none_or(|must_exist| must_exist == key.entry().is_some());
    let new_value = match add_within_bounds(old_value, increment, bounds) {
        Ok(sum) if is_condition_met => sum,
        Err(bound) if is_condition_met && options.saturate => bound,
        _ => {
            old_value.write_reply(reply);
            N::ZERO.write_reply(reply);
            return Ok(());
        }
    };
    new_value.write_reply(reply);
    new_value.try_sub(old_value).ok_or(N::INCREMENT_OVERFLOW_ERROR)?.write_reply(reply);

    let old_expires_at = key.entry().and_then(Entry::expires_at);
    let expires_at = expires_at.filter(|_| !options.keep_existing_ttl || old_expires_at.is_none());
    if let Some(expires_at) = expires_at.filter(|_| is_already_expired) {
        drop(key);
        set_key_expiry(cx, key_name, expires_at, |_| true);
        cx.engine.keyspace.stats.expired_keys += 1;
        return Ok(());
    }
    let digits = new_value.to_digits();
    store_number(&mut key, &digits, N::EVENT)?;
    if expires_at.is_some() || options.persist && old_expires_at.is_some() {
        key.set_expires_at(expires_at);
        key.signal_modified(if options.persist { Event::PERSIST } else { Event::EXPIRE });
    }
    drop(key);
    let expiry =
        if options.persist { ExpiryUpdate::Clear } else { expires_at.map_or(ExpiryUpdate::Keep, ExpiryUpdate::At) };
    propagate_set(cx, key_name, digits, expiry);
    Ok(())
}
