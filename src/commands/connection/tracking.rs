//! The CLIENT subcommands that control client-side caching. The engine implements the tracking.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};
use std::rc::Rc;

use super::client::declare_client_subcommand;
use crate::engine::{
    Args, ClientFlags, Command, Context, Error, Result, TrackingMode, TrackingOptions, format_excerpt,
};
use crate::protocol::Reply;

pub const COMMANDS: &[Command] = &[
    declare_client_subcommand("client|tracking", -3, execute_client_tracking).doc(
        "<ON | OFF> [REDIRECT client-id] [PREFIX prefix [PREFIX prefix ...]] [BCAST] [OPTIN] [OPTOUT] [NOLOOP]",
        "Enables or disables invalidation messages for client-side caching.",
    ),
    declare_client_subcommand("client|caching", 3, execute_client_caching)
        .doc("<YES | NO>", "Sets whether the next command's keys are tracked."),
    declare_client_subcommand("client|getredir", 2, execute_client_getredir)
        .doc("", "Returns the ID of the client to which invalidation messages are redirected."),
    declare_client_subcommand("client|trackinginfo", 2, execute_client_trackinginfo)
        .doc("", "Returns the connection's key tracking settings."),
];

#[derive(Default)]
struct TrackingArgs<'a> {
    is_broadcast: bool,
    is_opt_in: bool,
    is_opt_out: bool,
    no_loop: bool,
    redirect_id: Option<u64>,
    prefixes: Vec<&'a [u8]>,
}

impl<'a> TrackingArgs<'a> {
    fn parse(cx: &Context, args: &Args<'a>) -> Result<Self> {
        let (mut options, mut indexes) = (Self::default(), 3..args.len());
        while let Some(index) = indexes.next() {
            let mut next_value_index = || indexes.next().ok_or(Error::SYNTAX);
            match args.at(index).to_ascii_lowercase().as_slice() {
                b"bcast" => options.is_broadcast = true,
                b"optin" => options.is_opt_in = true,
                b"optout" => options.is_opt_out = true,
                b"noloop" => options.no_loop = true,
                b"prefix" => options.prefixes.push(args.at(next_value_index()?)),
                b"redirect" => {
                    let value_index = next_value_index()?;
                    if options.redirect_id.is_some() {
                        return Err(Error::new("ERR A client can only redirect to a single other client"));
                    }
                    let public_id = args.parse_integer(value_index)? as u64;
                    let unknown_client_error = Error::new("ERR The client ID you want redirect to does not exist");
                    cx.engine.clients.find_by_public_id(public_id).ok_or(unknown_client_error)?;
                    options.redirect_id = Some(public_id);
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        Ok(options)
    }

    /// Returns the requested mode, or an error if the options conflict with each other or with `current_mode`.
    fn resolve_mode(&self, current_mode: Option<TrackingMode>) -> Result<TrackingMode> {
        let build_mode_switch_error = |mode_name| {
            let suffix = "before disabling tracking for this client, and then re-enabling it with a different mode.";
            Err(format!("ERR You can't switch {mode_name} {suffix}").into())
        };
        if !self.is_broadcast && !self.prefixes.is_empty() {
            return Err(Error::new("ERR PREFIX option requires BCAST mode to be enabled"));
        }
        if current_mode.is_some_and(|mode| (mode == TrackingMode::Broadcast) != self.is_broadcast) {
            return build_mode_switch_error("BCAST mode on/off");
        }
        match (self.is_broadcast, self.is_opt_in, self.is_opt_out, current_mode) {
            (true, false, false, _) => Ok(TrackingMode::Broadcast),
            (true, ..) => Err(Error::new("ERR OPTIN and OPTOUT are not compatible with BCAST")),
            (_, true, true, _) => Err(Error::new("ERR You can't specify both OPTIN mode and OPTOUT mode")),
            (_, true, _, Some(TrackingMode::OptOut)) | (_, _, true, Some(TrackingMode::OptIn)) => {
                build_mode_switch_error("OPTIN/OPTOUT mode")
            }
            (_, true, ..) => Ok(TrackingMode::OptIn),
            (_, _, true, _) => Ok(TrackingMode::OptOut),
            _ => Ok(TrackingMode::Default),
        }
    }

    /// Returns the prefixes to add to `current_prefixes`. No prefix may start with another, or a change would be
    /// reported twice.
    fn validate_new_prefixes(&self, current_prefixes: Option<&BTreeSet<Rc<[u8]>>>) -> Result<BTreeSet<Rc<[u8]>>> {
        let build_overlap_error = |first_prefix: &[u8], description, other_prefix: &[u8]| {
            let (first_prefix, other_prefix, rule) = (
                format_excerpt(first_prefix),
                format_excerpt(other_prefix),
                "Prefixes for a single client must not overlap.",
            );
            Err(format!("ERR Prefix '{first_prefix}' overlaps with {description} prefix '{other_prefix}'. {rule}")
                .into())
        };
        let mut new_prefixes = BTreeSet::new();
        for &prefix in &self.prefixes {
            if let Some(other_prefix) = current_prefixes.and_then(|prefixes| find_overlapping_prefix(prefixes, prefix))
            {
                return build_overlap_error(prefix, "an existing", other_prefix);
            }
            if let Some(earlier_prefix) = find_overlapping_prefix(&new_prefixes, prefix) {
                return build_overlap_error(earlier_prefix, "another provided", prefix);
            }
            new_prefixes.insert(prefix.into());
        }
        if self.is_broadcast && new_prefixes.is_empty() {
            new_prefixes.insert(Rc::default());
        }
        Ok(new_prefixes)
    }
}

/// Returns an element of `prefixes` that starts with `new_prefix` or is a prefix of it. Only the first element and the
/// neighbors of `new_prefix` need to be checked.
fn find_overlapping_prefix<'a>(prefixes: &'a BTreeSet<Rc<[u8]>>, new_prefix: &[u8]) -> Option<&'a [u8]> {
    let predecessor = prefixes.range::<[u8], _>((Unbounded, Included(new_prefix))).next_back();
    let successor = prefixes.range::<[u8], _>((Included(new_prefix), Unbounded)).next();
    let mut candidates = [prefixes.first(), predecessor, successor].into_iter().flatten().map(|prefix| &**prefix);
    candidates.find(|other_prefix| other_prefix.starts_with(new_prefix) || new_prefix.starts_with(other_prefix))
}

fn get_tracking_options<'a>(cx: &'a Context) -> Option<&'a TrackingOptions> {
    cx.engine.tracking.get_client_options(cx.engine.clients[cx.client_id].public_id)
}

fn execute_client_tracking(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let options = TrackingArgs::parse(cx, args)?;
    if args.is_keyword(2, "on") {
        let mode = options.resolve_mode(get_tracking_options(cx).map(|tracking_options| tracking_options.mode))?;
        let prefixes = options
            .validate_new_prefixes(get_tracking_options(cx).map(|tracking_options| &tracking_options.prefixes))?;
        let TrackingArgs { no_loop, redirect_id: redirect, .. } = options;
        cx.engine.start_tracking(
            cx.client_id,
            TrackingOptions { mode, no_loop, redirect_id: redirect, is_redirect_broken: false, prefixes },
        );
    } else if args.is_keyword(2, "off") {
        cx.engine.stop_tracking(cx.client_id);
    } else {
        return Err(Error::SYNTAX);
    }
    reply.write_ok();
    Ok(())
}

fn execute_client_caching(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let not_tracking_error = Error::new(
        "ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or OPTOUT mode enabled",
    );
    let mode = get_tracking_options(cx).ok_or(not_tracking_error)?.mode;
    let (argument, required_mode, mode_name) = match () {
        () if args.is_keyword(2, "yes") => ("YES", TrackingMode::OptIn, "OPTIN"),
        () if args.is_keyword(2, "no") => ("NO", TrackingMode::OptOut, "OPTOUT"),
        () => return Err(Error::SYNTAX),
    };
    if mode != required_mode {
        return Err(format!(
            "ERR CLIENT CACHING {argument} is only valid when tracking is enabled in {mode_name} mode."
        )
        .into());
    }
    cx.client().flags |= ClientFlags::CACHING;
    reply.write_ok();
    Ok(())
}

/// Returns the ID of the redirect client: 0 without REDIRECT, and -1 if tracking is disabled.
pub(super) fn get_redirect_id(tracking_options: Option<&TrackingOptions>) -> i64 {
    tracking_options.map_or(-1, |tracking_options| tracking_options.redirect_id.unwrap_or(0) as i64)
}

fn execute_client_getredir(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_integer(get_redirect_id(get_tracking_options(cx)));
    Ok(())
}

fn execute_client_trackinginfo(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let is_caching = cx.client().flags.contains(ClientFlags::CACHING);
    let tracking_options = get_tracking_options(cx);
    let mut flags = match tracking_options.map(|tracking_options| tracking_options.mode) {
        None => vec!["off"],
        Some(TrackingMode::Default) => vec!["on"],
        Some(TrackingMode::Broadcast) => vec!["on", "bcast"],
        Some(TrackingMode::OptIn) if is_caching => vec!["on", "optin", "caching-yes"],
        Some(TrackingMode::OptIn) => vec!["on", "optin"],
        Some(TrackingMode::OptOut) if is_caching => vec!["on", "optout", "caching-no"],
        Some(TrackingMode::OptOut) => vec!["on", "optout"],
    };
    flags.extend(tracking_options.filter(|tracking_options| tracking_options.no_loop).and(Some("noloop")));
    flags.extend(
        tracking_options.filter(|tracking_options| tracking_options.is_redirect_broken).and(Some("broken_redirect")),
    );
    reply.write_map_len(3);
    reply.write_bulk("flags");
    reply.write_set_len(flags.len());
    flags.iter().for_each(|flag| reply.write_bulk(flag));
    reply.write_bulk("redirect");
    reply.write_integer(get_redirect_id(tracking_options));
    reply.write_bulk("prefixes");
    reply.write_bulk_array(Vec::from_iter(
        tracking_options.iter().flat_map(|tracking_options| &tracking_options.prefixes).map(|prefix| &**prefix),
    ));
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    const OTHER_CLIENT: usize = 1;

    /// Returns a server whose first client uses RESP3 and has enabled tracking with `options`.
    fn create_tracking_server(options: &str) -> Harness {
        let mut server = Harness::new();
        server.connect_client();
        server.run_command("HELLO 3");
        assert_eq!(server.run_command(&format!("CLIENT TRACKING ON {options}")), "+OK");
        server
    }

    /// Sets the space-separated `keys` in one transaction of the other client, and returns the first client's output.
    fn set_keys_and_take_invalidations(server: &mut Harness, keys: &str) -> String {
        server.run_command_as(OTHER_CLIENT, "MULTI");
        keys.split(' ').for_each(|key| drop(server.run_command_as(OTHER_CLIENT, &format!("SET {key} 1"))));
        server.run_command_as(OTHER_CLIENT, "EXEC");
        server.take_output(0)
    }

    #[test]
    fn reader_is_invalidated_only_on_the_next_change() {
        let mut server = create_tracking_server("");
        server.run_command("GET a");
        assert_eq!(set_keys_and_take_invalidations(&mut server, "a b a"), ">[invalidate, [a]]");
        assert_eq!(set_keys_and_take_invalidations(&mut server, "a"), "");
        server.assert_replies(&[("GET a", "1"), ("SET a 2", "+OK | >[invalidate, [a]]")]);
    }

    #[test]
    fn noloop_skips_own_writes_but_not_expiry() {
        let mut server = create_tracking_server("NOLOOP");
        server.assert_replies(&[("GET a", "nil"), ("SET a 1 PX 5", "+OK"), ("GET a", "1")]);
        server.advance_clock(6);
        server.assert_replies(&[("GET a", "nil | >[invalidate, [a]]")]);
    }

    #[test]
    fn client_caching_applies_to_one_command_or_transaction() {
        for (mode, argument, expected) in [("OPTIN", "YES", ["a", "c"]), ("OPTOUT", "NO", ["b", "d"])] {
            let (mut server, caching_command) = (create_tracking_server(mode), format!("CLIENT CACHING {argument}"));
            for line in
                [&caching_command, "GET a", "GET b", &caching_command, "MULTI", "PING", "GET c", "EXEC", "GET d"]
            {
                server.run_command(line);
            }
            assert_eq!(
                set_keys_and_take_invalidations(&mut server, "a b c d"),
                expected.map(|key| format!(">[invalidate, [{key}]]")).join(" | ")
            );
        }
    }

    #[test]
    fn broadcast_batches_changed_keys_by_prefix() {
        let mut server = create_tracking_server("BCAST PREFIX a PREFIX bb NOLOOP");
        assert_eq!(
            set_keys_and_take_invalidations(&mut server, "a2 b a1 bb a2"),
            ">[invalidate, [a1, a2]] | >[invalidate, [bb]]"
        );
        server.assert_replies(&[
            ("SET a 1", "+OK"),
            ("CLIENT TRACKINGINFO", "{flags: ~[on, bcast, noloop], redirect: :0, prefixes: [a, bb]}"),
        ]);
        assert!(server.run_command("CLIENT TRACKING ON BCAST PREFIX b").starts_with("-ERR Prefix 'b' overlaps"));
        server.disconnect_client(0);
        assert_eq!(server.engine.tracking.count_prefixes(), 0);
        assert!(server.engine.keyspace.key_events.subscribed_classes.is_empty());
    }

    #[test]
    fn invalidations_are_redirected_until_the_subscriber_disconnects() {
        let mut server = create_tracking_server("REDIRECT 2");
        server.run_command_as(OTHER_CLIENT, "SUBSCRIBE __redis__:invalidate");
        server.assert_replies(&[("GET a", "nil"), ("SET a 1", "+OK"), ("GET a", "1"), ("CLIENT GETREDIR", ":2")]);
        assert_eq!(server.take_output(OTHER_CLIENT), "[message, __redis__:invalidate, [a]]");
        server.disconnect_client(OTHER_CLIENT);
        server.assert_replies(&[("SET a 2", "+OK | >[tracking-redir-broken, :2]")]);
    }

    #[test]
    fn flushing_or_swapping_databases_invalidates_all_keys() {
        let mut server = create_tracking_server("");
        server.run_command("GET a");
        server.engine.flush_databases(None, false);
        server.engine.swap_databases(0, 1);
        assert_eq!(server.run_command("PING"), ">[invalidate, nil] | >[invalidate, nil] | +PONG");
        assert_eq!(server.engine.tracking.key_count(), 0);
    }

    #[test]
    fn keys_over_tracking_table_max_keys_are_invalidated() {
        let mut server = create_tracking_server("");
        (0..10).for_each(|key| drop(server.run_command(&format!("GET {key}"))));
        assert_eq!(server.run_command("CONFIG SET tracking-table-max-keys 3").matches("invalidate").count(), 7);
        assert_eq!(server.run_command("GET more").matches("invalidate").count(), 1);
        assert_eq!((server.engine.tracking.key_count(), server.engine.tracking.item_count()), (3, 3));
    }

    #[test]
    fn disconnected_readers_are_pruned_from_the_tracking_table() {
        let mut server = create_tracking_server("");
        for _ in 0..200 {
            let client = server.connect_client();
            ["CLIENT TRACKING ON", "GET a"].iter().for_each(|line| drop(server.run_command_as(client, line)));
            server.disconnect_client(client);
        }
        assert!(server.engine.tracking.item_count() < 64);
    }
}
