//! MIGRATE: transfers keys to another server as RESTORE commands. The keys are locked during the transfer, and
//! stay readable until the target has accepted them.
//!
//! The AUTH and SELECT replies are checked before any key is sent, so no key is written to the wrong database.

use std::ops::Range;
use std::time::Duration;

use crate::engine::{Args, Command, Context, Error, FindKeys, KeyFlags, KeySearchStart, KeySpec, OwnedArgs, Result};
use crate::net::{PeerEndpoint, PeerError, PeerSession};
use crate::persistence::rdb::payload;
use crate::protocol::{CommandWriter, Reply};
use crate::store::Key;

const SINGLE_KEY_SPEC: KeySpec = KeySpec::at_index(3, "RW access delete");
const KEYS_OPTION_SPEC: KeySpec = KeySpec::new(
    KeySearchStart::Keyword("KEYS", -2),
    FindKeys::Range { last_offset: -1, step: 1, limit: 0 },
    "RW access delete incomplete",
);

pub const COMMANDS: &[Command] = &[Command::new("migrate", -6, execute_migrate)
    .flags("write migrates_keys")
    .acl("keyspace dangerous")
    .keys(&[SINGLE_KEY_SPEC, KEYS_OPTION_SPEC])
    .key_finder(find_keys)
    .secrets(is_secret_arg)
    .tips("nondeterministic_output")
    .doc(
        "host port key db timeout [COPY] [REPLACE] [AUTH password | AUTH2 username password] [KEYS key [key ...]]",
        "Moves keys to another server.",
    )];

/// Keys are added to a request until it reaches this size. Their replies are read before the next request is sent.
const REQUEST_BATCH_BYTES: usize = 1 << 20;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);

/// Yields the index of each option and the index range of its values, which may extend past the last argument.
fn iter_options<'a>(args: &'a Args) -> impl Iterator<Item = (usize, Range<usize>)> + 'a {
    let get_option_at = |index: usize| {
        let value_count = match args.get(index)? {
            _ if args.is_keyword(index, "auth") => 1,
            _ if args.is_keyword(index, "auth2") => 2,
            _ if args.is_keyword(index, "keys") => args.len() - index - 1,
            _ => 0,
        };
        Some((index, index + 1..index + 1 + value_count))
    };
    std::iter::successors(get_option_at(6), move |(_, value_range)| get_option_at(value_range.end))
}

fn get_key_indexes(args: &Args) -> Range<usize> {
    iter_options(args).find(|&(index, _)| args.is_keyword(index, "keys")).map_or(3..4, |(_, keys)| keys)
}

fn find_keys(args: &Args, on_key: &mut dyn FnMut(usize, KeyFlags)) {
    get_key_indexes(args).for_each(|index| on_key(index, SINGLE_KEY_SPEC.flags));
}

fn is_secret_arg(args: &Args, index: usize) -> bool {
    iter_options(args)
        .any(|(option_index, value_range)| value_range.contains(&index) && !args.is_keyword(option_index, "keys"))
}

struct MigrateOptions<'a> {
    peer: PeerEndpoint<'a>,
    db: i64,
    copy: bool,
    replace: bool,
    /// Argument range of the AUTH or AUTH2 values.
    credential_range: Option<Range<usize>>,
}

fn execute_migrate(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let options = MigrateOptions::parse(args)?;
    let mut keys: Vec<_> = args.get_keys(get_key_indexes(args)).collect();
    keys.retain(|&key| cx.engine.keyspace.lookup_read(cx.db, key).is_some());
    if keys.is_empty() {
        reply.write_status("NOKEY");
        return Ok(());
    }
    cx.inline_limit().check_external()?;
    let mut session = cx.host.open_peer_session();
    options.send_auth_and_select(&mut *session, args)?;
    let (mut keys, mut first_error) = (keys.into_iter(), None);
    while keys.len() > 0 {
        options.send_key_batch(cx, &mut *session, &mut keys, &mut first_error)?;
    }
    first_error.map_or(Ok(()), Err)?;
    // If a key changes despite its lock, the transfer is repeated, and must replace what this one has sent.
    cx.set_retry_args(|| {
        OwnedArgs::build(|writer| writer.args(args.iter_from(0).take(6)).arg("REPLACE").args(args.iter_from(6)))
    });
    reply.write_ok();
    Ok(())
}

impl<'a> MigrateOptions<'a> {
    fn parse(args: &Args<'a>) -> Result<Self> {
        let (mut copy, mut replace, mut credential_range) = (false, false, None);
        for (index, value_range) in iter_options(args) {
            match &args.at(index).to_ascii_lowercase()[..] {
                b"copy" => copy = true,
                b"replace" => replace = true,
                b"auth" | b"auth2" if value_range.end <= args.len() => credential_range = Some(value_range),
                b"keys" if args.at(3).is_empty() => {}
                b"keys" => {
                    return Err(Error::new(
                        "ERR When using MIGRATE KEYS option, the key argument must be set to the empty string",
                    ));
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        let timeout = match args.parse_integer(5)? {
            ..=0 => DEFAULT_TIMEOUT,
            milliseconds => Duration::from_millis(milliseconds as u64),
        };
        let peer = PeerEndpoint { host: args.at(1), port: args.at(2), timeout };
        Ok(Self { peer, db: args.parse_integer(4)?, copy, replace, credential_range })
    }

    fn send_auth_and_select(&self, session: &mut dyn PeerSession, args: &Args) -> Result {
        let mut request = Vec::new();
        if let Some(credential_range) = self.credential_range.clone() {
            CommandWriter::new(&mut request).arg("AUTH").args(credential_range.map(|index| args.at(index)));
        }
        CommandWriter::new(&mut request).arg("SELECT").arg(self.db);
        let mut replies = vec![Vec::new(); 1 + usize::from(self.credential_range.is_some())];
        match session.send_request(&self.peer, &request, &mut replies) {
            // The target may have closed a connection cached by an earlier call, so retry once.
            Err(PeerError { timed_out: false, .. }) => session.send_request(&self.peer, &request, &mut replies),
            result => result,
        }
        .map_err(to_io_error)?;
        replies.iter().find_map(|reply| parse_target_error(reply)).map_or(Ok(()), Err)
    }

    /// Sends one batch of `keys` and, without COPY, deletes the keys that the target accepted. Stores the target's
    /// first error in `first_error`.
    fn send_key_batch<'k>(
        &self,
        cx: &mut Context,
        session: &mut dyn PeerSession,
        keys: &mut impl Iterator<Item = Key<'k>>,
        first_error: &mut Option<Error>,
    ) -> Result {
        let (mut request, mut sent_keys) = (Vec::new(), Vec::new());
        while request.len() < REQUEST_BATCH_BYTES
            && let Some(key) = keys.next()
        {
            // A key listed twice may already have been deleted.
            if let Some(entry) = cx.engine.keyspace.peek_entry(cx.db, key) {
                let ttl = entry.expires_at().map_or(0, |expires_at| expires_at.saturating_sub(cx.now()).max(1));
                let restore = CommandWriter::new(&mut request)
                    .arg(if cx.config().cluster_enabled { "RESTORE-ASKING" } else { "RESTORE" })
                    .arg(key)
                    .arg(ttl);
                restore
                    .arg(payload::dump_value(&entry.to_serializable(cx.db), cx.config().rdbcompression))
                    .args(self.replace.then_some("REPLACE"));
                sent_keys.push(key);
            }
        }
        let mut replies = vec![Vec::new(); sent_keys.len()];
        let result = session.send_request(&self.peer, &request, &mut replies);
        for (key, reply) in sent_keys.into_iter().zip(&replies).filter(|(_, reply)| !reply.is_empty()) {
            match parse_target_error(reply) {
                Some(error) => _ = first_error.get_or_insert(error),
                None if !self.copy && cx.lookup_write(key).delete_key() => {
                    cx.propagate_as(|writer| writer.arg("DEL").arg(key))
                }
                None => {}
            }
        }
        result.map_err(to_io_error)
    }
}

fn parse_target_error(reply: &[u8]) -> Option<Error> {
    let text = String::from_utf8_lossy(reply.strip_prefix(b"-").unwrap_or(reply));
    (reply != b"+OK").then(|| format!("ERR Target instance replied with error: {text}").into())
}

fn to_io_error(error: PeerError) -> Error {
    format!("IOERR error or timeout {} to target instance", if error.was_sent { "reading" } else { "writing" }).into()
}
