use crate::commands::get_command_table;
use crate::commands::testing::Harness;
use crate::config::{Config, ProtectedActionPolicy};
use crate::engine::{AclDenial, Command, CommandFlags, CommandId, CommandTable, KeyFlags, OwnedArgs, Users};

const KEY_DENIED_ERROR: &str = "-NOPERM No permissions to access a key";
const CHANNEL_DENIED_ERROR: &str = "-NOPERM No permissions to access a channel";

/// Starts a server whose client 0 is authenticated as user `u` with `rules`, and whose client 1 is the default user.
pub(super) fn start_server_as_user(rules: &str) -> Harness {
    let mut server = Harness::new();
    server.connect_client();
    server.assert_replies(&[(&format!("ACL SETUSER u on nopass {rules}"), "+OK"), ("AUTH u any", "+OK")]);
    server
}

fn format_command_denied_error(name: &str) -> String {
    format!("-NOPERM User u has no permissions to run the '{name}' command")
}

/// Builds a command line with the minimum arity of `command`, in which every argument is `1`.
fn build_command_line(command: &Command) -> String {
    let args = command.name.split('|').chain(std::iter::repeat("1"));
    Vec::from_iter(args.take(command.arity.unsigned_abs() as usize)).join(" ")
}

/// Iterates over the commands that an ordinary client can call.
fn iter_public_commands() -> impl Iterator<Item = CommandId> {
    get_command_table().ids().filter(|&id| !get_command_table()[id].flags.contains(CommandFlags::INTERNAL))
}

#[test]
fn every_command_is_denied_without_command_permission() {
    let mut server = start_server_as_user("");
    let config = Config { enable_module_command: ProtectedActionPolicy::Yes, ..server.engine.config().clone() };
    server.engine.set_config(config);
    for id in iter_public_commands() {
        let (command, line) = (&get_command_table()[id], build_command_line(&get_command_table()[id]));
        if command.flags.contains(CommandFlags::NO_AUTH) {
            assert!(["auth", "hello", "quit", "reset"].contains(&command.name));
        } else if get_command_table().subcommands(id).is_empty() || command.accepts_arg_count(1) {
            let category_rules = command.get_acl_categories().iter_names().map(|name| format!("+@all -@{name}"));
            let container_rules =
                get_command_table().parent(id).map(|parent| format!("+@all -{}", get_command_table()[parent].name));
            for rules in
                category_rules.chain(container_rules).chain(["-@all".into(), format!("+@all -{}", command.name)])
            {
                assert_eq!(server.run_command_as(1, &format!("ACL SETUSER u ~* &* {rules}")), "+OK");
                let reply = server.run_command(&line).replace("EXECABORT Transaction discarded because of: ", "");
                assert_eq!(reply, format_command_denied_error(command.name), "{rules}");
            }
            server.run_command_as(1, &format!("ACL SETUSER u -@all +{}", command.name));
            assert_eq!(server.run_command_as(1, &format!("ACL DRYRUN u {line}")), "+OK");
        }
    }
}

#[test]
fn every_command_with_keys_is_denied_without_key_permission() {
    let mut server = start_server_as_user("+@all ~other");
    for command in iter_public_commands().map(|id| &get_command_table()[id]) {
        if command.key_specs.iter().any(|spec| !spec.flags.contains(KeyFlags::NOT_KEY)) {
            let line = match command.name {
                "xread" => "xread streams 1 1".to_owned(),
                "xreadgroup" => "xreadgroup group 1 1 streams 1 1".to_owned(),
                _ if command.flags.contains(CommandFlags::NO_MANDATORY_KEYS) => build_command_line(command) + " 1",
                _ => build_command_line(command),
            };
            assert_eq!(server.run_command(&line), KEY_DENIED_ERROR, "{line}");
        }
    }
}

#[test]
fn read_and_write_key_permissions_are_independent() {
    start_server_as_user("+@all %R~r* %W~w? ~S*").assert_replies(&[
        ("GET r1", "nil"),
        ("SET r1 a", KEY_DENIED_ERROR),
        ("SET w1 get", "+OK"),
        ("SET w12 a", KEY_DENIED_ERROR),
        ("SET w1 a GET", KEY_DENIED_ERROR),
        ("STRLEN w1", ":3"),
        ("COPY r1 w2", ":0"),
        ("COPY w1 w2", KEY_DENIED_ERROR),
        ("BITFIELD r1 OVERFLOW SAT GET u4 0", "[:0]"),
        ("BITFIELD r1 GET u4 0 SET u4 0 1", KEY_DENIED_ERROR),
        ("SORT r1 BY nosort GET #", "[]"),
        ("SORT r1 BY r*", "-ERR BY option of SORT denied due to insufficient ACL permissions."),
        ("SORT_RO r1 GET r*", "-ERR GET option of SORT denied due to insufficient ACL permissions."),
        ("XREADGROUP COUNT 1 GROUP g streams STREAMS hidden >", KEY_DENIED_ERROR),
        ("ACL SETUSER u (+sort %R~*)", "+OK"),
        ("SORT r1 BY r*", "[]"),
    ]);
}

#[test]
fn one_selector_must_allow_the_whole_command() {
    start_server_as_user("+select|1 (+mget ~a) '(+mget ~b &c* +publish +psubscribe)'").assert_replies(&[
        ("MGET a", "[nil]"),
        ("MGET b", "[nil]"),
        ("MGET a b", KEY_DENIED_ERROR),
        ("SELECT 1", "+OK"),
        ("SELECT 0", &format_command_denied_error("select")),
        ("PUBLISH c1 x", ":0"),
        ("PUBLISH d x", CHANNEL_DENIED_ERROR),
        ("PSUBSCRIBE c?", CHANNEL_DENIED_ERROR),
        ("PSUBSCRIBE c*", "[psubscribe, c*, :1]"),
    ]);
}

#[test]
fn revoked_permission_denies_queued_and_blocked_commands() {
    let mut server = start_server_as_user("+@all ~*");
    server.assert_replies(&[("MULTI", "+OK"), ("SET a 1", "+QUEUED"), ("GET a", "+QUEUED")]);
    server.run_command_as(1, "ACL SETUSER u -set");
    let replies = server.run_command("EXEC");
    assert!(replies.starts_with("[-NOPERM ACLs rules changed") && replies.ends_with(", nil]"), "{replies}");

    server.assert_replies(&[("BLPOP list 0", ""), ("GET a", "")]);
    server.run_command_as(1, "ACL SETUSER u resetkeys");
    server.run_command_as(1, "RPUSH list x");
    assert_eq!(server.take_output(0), format!("{KEY_DENIED_ERROR} | {KEY_DENIED_ERROR}"));
    assert_eq!(server.run_command_as(1, "LLEN list"), ":1");
}

#[test]
fn clients_are_closed_when_channel_permission_or_user_is_removed() {
    let mut server = start_server_as_user("+@all &a &b");
    server.run_command("SUBSCRIBE a");
    server.run_command_as(1, "ACL SETUSER u resetchannels (&a)");
    assert!(!server.is_closed(0));
    server.run_command_as(1, "ACL SETUSER u clearselectors");
    assert!(server.is_closed(0));

    let mut server = start_server_as_user("+@all ~*");
    server.assert_replies(&[("MULTI", "+OK"), ("ACL DELUSER u none", "+QUEUED"), ("SET a 1", "+QUEUED")]);
    assert!(server.run_command("EXEC").is_empty() && server.is_closed(0));
    assert_eq!(server.run_command_as(1, "GET a"), "nil");
    assert!(server.run_command_as(1, "ACL LOG").contains("object, set, username, (unpriv),"));

    let mut server = start_server_as_user("");
    assert!(server.run_command_as(1, "CLIENT LIST").contains(" user=u "));
    assert_eq!(server.run_command_as(1, "CLIENT KILL USER u SKIPME no"), ":1");
    assert!(server.is_closed(0));
}

#[test]
fn scripts_run_with_caller_permissions() {
    let mut server = start_server_as_user("+eval +get ~a");
    let check_script = "EVAL \"return {redis.acl_check_cmd('get', 'a'), redis.acl_check_cmd('get', 'b')}\" 0";
    server.assert_replies(&[(check_script, "[:1, nil]"), ("EVAL 'return 1' 1 b", KEY_DENIED_ERROR)]);
    let reply = server.run_command("EVAL \"return redis.call('get', 'b')\" 0");
    assert!(reply.starts_with("-ERR ACL failure in script: No permissions to access a key"), "{reply}");
    assert!(
        server
            .run_command_as(1, "ACL LOG 1")
            .starts_with("[[count, :1, reason, key, context, lua, object, b, username, u")
    );
}

#[test]
fn acl_log_groups_repeated_denials_and_is_bounded() {
    let mut server = start_server_as_user("");
    for line in ["GET a", "AUTH nobody x", "GET b"] {
        server.run_command(line);
    }
    let log = server.run_command_as(1, "ACL LOG");
    assert!(log.starts_with("[[count, :2, reason, command, context, toplevel, object, get, username, u"), "{log}");
    assert!(log.contains(" cmd=get user=u ") && log.contains("reason, auth, context, toplevel, object, AUTH"), "{log}");
    assert!(server.run_command_as(1, "INFO stats").contains("acl_access_denied_auth:1\r\nacl_access_denied_cmd:2\r\n"));
    server.run_command_as(1, "CONFIG SET acllog-max-len 1");
    server.run_command(&format!("AUTH {} x", "n".repeat(1025)));
    assert_eq!(
        Vec::from_iter(server.engine.admission.acl_log().entries().iter().map(|it| it.event.user_name.len())),
        [1024]
    );
}

#[test]
fn passwords_can_be_added_and_removed_and_never_appear_in_output() {
    let mut server = Harness::with_settings(&[("slowlog-log-slower-than", "0")]);
    let monitor = server.connect_client();
    server.run_command_as(monitor, "MONITOR");
    let wrongpass_error = "-WRONGPASS invalid username-password pair or user is disabled.";
    server.assert_replies(&[("ACL SETUSER u >hunter1 >hunter2 +@all", "+OK"), ("AUTH u hunter1", wrongpass_error)]);
    server.assert_replies(&[
        ("ACL SETUSER u on <hunter1", "+OK"),
        ("AUTH u hunter1", wrongpass_error),
        ("AUTH u hunter2", "+OK"),
    ]);
    let mut output = String::new();
    for rules in ["<hunter3", "#hunter2", "> hunter2", "(>hunter2)", "(+get >hunter2)", "(>hunter2"] {
        let reply = server.run_command(&format!("ACL SETUSER u off {rules}"));
        assert!(reply.starts_with("-ERR"), "{reply}");
        output += &reply;
    }
    server.assert_replies(&[("AUTH u hunter2", "+OK"), ("ACL WHOAMI", "u")]);
    for line in ["ACL DRYRUN u AUTH hunter2", "ACL LIST", "ACL GETUSER u", "ACL LOG", "SLOWLOG GET 99"] {
        output += &server.run_command(line);
    }
    assert!(!(output + &server.take_output(monitor)).contains("hunter"));
    server.assert_replies(&[("RESET", "+RESET"), ("ACL WHOAMI", "default"), ("ACL SETUSER default off", "+OK")]);
    server.assert_replies(&[("RESET", "+RESET"), ("PING", "-NOAUTH Authentication required.")]);
}

#[test]
fn acl_list_omits_superseded_rules() {
    let mut server = start_server_as_user("%R~a %W~a %W~b &c +config|get +select|0 +GET -config +@read +get ( +set )");
    let expected_rules = "~a %W~b resetchannels &c -@all +select|0 -config +@read +get (resetchannels -@all +set)";
    assert!(
        server.run_command_as(1, "ACL LIST").ends_with(&format!("user u on nopass sanitize-payload {expected_rules}]"))
    );
    // These rules would not round-trip through an ACL file.
    for rules in ["'~a b'", "'+select|a b'", "'(~a) +get)'", "%RX", "~* ~a"] {
        assert!(
            server.run_command_as(1, &format!("ACL SETUSER u {rules}")).starts_with("-ERR Error in ACL"),
            "{rules}"
        );
    }
    let excess_rules = String::from_iter((0..4097).map(|db| format!(" +select|{db}")));
    assert!(server.run_command_as(1, &format!("ACL SETUSER v{excess_rules}")).ends_with("at most 4096 command rules"));
}

#[test]
fn existing_rules_apply_to_commands_registered_later() {
    let existing_command = (Command::new("old", 1, |_, _, _| Ok(())), "");
    let added_command = (Command::new("new", 1, |_, _, _| Ok(())).flags("write"), "");
    let acl_file_text = b"user a +@all -old\nuser b +@all -@write\nuser c +old";
    let users =
        Users::from_config_or_file(&CommandTable::new([existing_command]), &Config::default(), Some(acl_file_text))
            .unwrap();
    let (table, command) =
        (CommandTable::new([existing_command, added_command]), OwnedArgs::build(|command| command.arg("new")));
    let denials =
        users.iter().map(|user| user.check_command(&table, table.find_by_name(b"new").unwrap(), &command.args()).err());
    assert!(denials.eq([None, Some(AclDenial::Command), Some(AclDenial::Command), None]));
}

#[test]
fn key_rule_without_a_pattern_allows_only_the_empty_key() {
    start_server_as_user("+get %RW").assert_replies(&[("GET ''", "nil"), ("GET a", KEY_DENIED_ERROR)]);
}

#[test]
fn only_the_last_destination_of_georadius_requires_write_permission() {
    start_server_as_user("+georadius %R~map %W~out").assert_replies(&[
        ("GEORADIUS map 0 0 1 m STORE other STOREDIST out", ":0"),
        ("GEORADIUS map 0 0 1 m STORE out STORE other", KEY_DENIED_ERROR),
    ]);
}
