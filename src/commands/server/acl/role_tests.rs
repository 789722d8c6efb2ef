//! Roles and per-database permissions.

use super::tests::start_server_as_user;
use crate::commands::get_command_table;
use crate::commands::testing::Harness;
use crate::config::Config;
use crate::engine::Users;

const DATABASE_DENIED_ERROR: &str = "-NOPERM No permissions to access database";

#[test]
fn role_changes_apply_to_connected_members() {
    let mut server = start_server_as_user("");
    for line in ["ACL SETROLE reader ~a* &news +get +subscribe", "ACL SETUSER u role=reader"] {
        assert_eq!(server.run_command_as(1, line), "+OK");
    }
    server.assert_replies(&[("GET a", "nil"), ("GET b", "-NOPERM No permissions to access a key")]);
    server.run_command_as(1, "ACL SETROLE reader ~b*");
    server.assert_replies(&[("GET b", "nil"), ("SUBSCRIBE news", "[subscribe, news, :1]")]);
    server.run_command_as(1, "ACL SETROLE reader resetchannels");
    assert!(server.is_closed(0));
}

#[test]
fn roles_are_listed_and_cannot_be_deleted_while_assigned() {
    Harness::new().assert_replies(&[
        ("ACL SETROLE r ~a* +get '(~b* +set db=1)'", "+OK"),
        ("ACL SETROLE empty", "+OK"),
        ("ACL SETUSER u role=r,empty,r", "+OK"),
        ("ACL ROLES", "[empty, r]"),
        (
            "ACL GETROLE r",
            "[commands, -@all +get, keys, ~a*, channels, , databases, alldbs, \
             selectors, [[commands, -@all +set, keys, ~b*, channels, , databases, db=1]], users, [u]]",
        ),
        (
            "ACL GETUSER u",
            "[flags, [off, sanitize-payload], passwords, [], commands, -@all, keys, , channels, , \
             databases, alldbs, selectors, [], roles, [r, empty]]",
        ),
        ("ACL DELROLE nothing r", "-ERR Role 'r' is assigned to one or more users. Remove it from them first."),
        ("ACL SETUSER u resetroles", "+OK"),
        (
            "ACL GETUSER u",
            "[flags, [off, sanitize-payload], passwords, [], commands, -@all, keys, , channels, , selectors, []]",
        ),
        ("ACL DELROLE nothing r r", ":1"),
        ("ACL GETROLE r", "nil"),
    ]);
}

#[test]
fn invalid_role_names_and_rules_change_nothing() {
    Harness::new().assert_replies(&[
        ("ACL SETROLE ''", "-ERR Role names can't be empty"),
        ("ACL SETROLE a,b", "-ERR Role names can't contain commas"),
        ("ACL SETROLE 'a b'", "-ERR Role names can only contain printable ASCII characters"),
        ("ACL SETROLE r +get reset", "-ERR Error in ACL SETROLE modifier 'reset': Syntax error"),
        ("ACL SETROLE r >secret", "-ERR Error in ACL SETROLE modifier '(redacted)': Syntax error"),
        ("ACL SETROLE r db=-1", "-ERR Error in ACL SETROLE modifier 'db=-1': The provided database ID is out of range"),
        ("ACL SETUSER u role=r", "-ERR Error in ACL SETUSER modifier 'role=r': The specified ACL role does not exist"),
        ("ACL SETUSER u role=", "-ERR Error in ACL SETUSER modifier 'role=': Syntax error"),
        ("ACL ROLES", "[]"),
    ]);
}

#[test]
fn files_may_contain_role_names_and_rules_that_commands_reject() {
    let text = "role lés\"er reset sanitize-payload db=4294967296 +get\nuser u role=lés\"er\n";
    let users = Users::from_config_or_file(get_command_table(), &Config::default(), Some(text.as_bytes())).unwrap();
    let role_line = users.format_acl_file_lines().next().unwrap();
    assert_eq!(role_line, "role lés\"er resetchannels db=4294967296 -@all +get".as_bytes());
}

#[test]
fn digest_depends_only_on_the_current_users_and_roles() {
    let mut server = Harness::new();
    let initial_digest = server.run_command("ACL DIGEST");
    assert_eq!(initial_digest, "17465efa889c8c39083d3387974549c891c796c88a1e30cf29910ad10097e004");
    let mut digests = vec![initial_digest.clone()];
    for line in ["ACL SETROLE r", "ACL SETUSER r", "ACL SETROLE r +get"] {
        server.run_command(line);
        let digest = server.run_command("ACL DIGEST");
        assert!(!digests.contains(&digest), "{line}");
        digests.push(digest);
    }
    server.assert_replies(&[("ACL DELROLE r", ":1"), ("ACL DELUSER r", ":1"), ("ACL DIGEST", &initial_digest)]);
}

#[test]
fn queued_commands_are_checked_against_the_database_of_the_last_queued_select() {
    let mut server = start_server_as_user("~* +@all db=1");
    server.assert_replies(&[("MULTI", "+OK"), ("GET a", DATABASE_DENIED_ERROR), ("DISCARD", "+OK")]);
    server.assert_replies(&[("MULTI", "+OK"), ("SELECT 1", "+QUEUED"), ("GET a", "+QUEUED")]);
    server.assert_replies(&[
        ("EXEC NX a", "-EXECABORT Transaction discarded because of: NOPERM No permissions to access database"),
        ("SELECT 16", "-ERR DB index is out of range"),
    ]);
    assert!(server.run_command_as(1, "ACL LOG").contains("reason, database, context, multi, object, get,"));
    assert!(server.run_command_as(1, "INFO stats").contains("acl_access_denied_db:2"));
}

#[test]
fn flushall_requires_every_database() {
    let all_dbs = Vec::from_iter((0..16).map(|db| db.to_string()));
    for (db_count, expected) in [(15, DATABASE_DENIED_ERROR), (16, "+OK")] {
        let mut server = start_server_as_user(&format!("+@all db={}", all_dbs[..db_count].join(",")));
        server.assert_replies(&[("FLUSHALL", expected)]);
    }
}

#[test]
fn exec_conditions_require_read_permission() {
    start_server_as_user("+@all %R~a %W~b").assert_replies(&[
        ("MULTI", "+OK"),
        ("EXEC NX a NX b", "-EXECABORT Transaction discarded because of: NOPERM No permissions to access a key"),
        ("MULTI", "+OK"),
        ("EXEC IFNE a b", "[]"),
    ]);
}
