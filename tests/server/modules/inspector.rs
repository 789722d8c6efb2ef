//! The module API for streams, ACLs and defragmentation, through `inspector.c`.

use std::sync::LazyLock;

use super::{assert_replies, build_load_flags, compile_module};
use crate::support::{Server, wait_until};

static INSPECTOR_MODULE: LazyLock<String> = LazyLock::new(|| compile_module("tests/server/modules/inspector.c"));

fn format_errno(number: i32) -> String {
    format!("-ERRNO {number}")
}

#[test]
fn stream_iterator_reads_and_deletes_entries_in_both_directions() {
    let server = Server::start(&build_load_flags(&INSPECTOR_MODULE));
    let mut client = server.connect();
    client.call_pipeline(&["XADD s 1 a 1 b 2", "XADD s 2 c 3", "XADD s 3 d 4", "SET string x"]);
    // The arguments are the key, the open mode (2 writes), the flags (1 exclusive, 2 reverse), the two bounds and the
    // entry to delete.
    assert_replies(
        &mut client,
        &[
            ("INSPECTOR.RANGE s 1 0 -1 2 0", "[:1, :2, 'a', '1', 'b', '2', :2, :1, 'c', '3']"),
            ("INSPECTOR.RANGE s 1 2 2 -1 0", "[:3, :1, 'd', '4', :2, :1, 'c', '3']"),
            ("INSPECTOR.RANGE s 1 1 1 3 2", &format!("[:2, :1, 'c', '3', {}]", format_errno(libc::EBADF))),
            ("INSPECTOR.RANGE s 2 0 2 -1 2", "[:2, :1, 'c', '3', :3, :1, 'd', '4']"),
            ("INSPECTOR.RANGE s 1 3 1 3 0", "[]"),
            ("XLEN s", ":2"),
            ("INSPECTOR.RANGE s 1 1 -1 0 0", &format_errno(libc::EDOM)),
            ("INSPECTOR.RANGE s 1 4 -1 -1 0", &format_errno(libc::EINVAL)),
            ("INSPECTOR.RANGE missing 1 0 -1 -1 0", &format_errno(libc::EINVAL)),
            ("INSPECTOR.RANGE string 1 0 -1 -1 0", &format_errno(libc::ENOTSUP)),
        ],
    );
}

#[test]
fn stream_is_trimmed_by_length_and_by_id() {
    let server = Server::start(&build_load_flags(&INSPECTOR_MODULE));
    let mut client = server.connect();
    client.call_pipeline(&["XADD s 1 a 1", "XADD s 2 a 1", "XADD s 3 a 1", "XADD s 4 a 1"]);
    assert_replies(
        &mut client,
        &[
            ("INSPECTOR.TRIM s 1 MAXLEN 3", ":0"),
            ("INSPECTOR.TRIM s 0 MAXLEN 3", ":1"),
            ("INSPECTOR.TRIM s 0 MINID 4", ":2"),
            ("XRANGE s - +", "[['4-0', ['a', '1']]]"),
            ("INSPECTOR.TRIM s 0 MAXLEN -1", &format_errno(libc::EINVAL)),
            ("INSPECTOR.TRIM s 2 MINID 9", &format_errno(libc::EINVAL)),
            ("INSPECTOR.TRIM missing 0 MINID 9", &format_errno(libc::ENOTSUP)),
        ],
    );
}

#[test]
fn module_user_has_the_current_permissions_of_the_acl_user() {
    let server = Server::start(&build_load_flags(&INSPECTOR_MODULE));
    let denial = format_errno(libc::EACCES);
    // The flag 16 reads a key, and 32 updates it.
    assert_replies(
        &mut server.connect(),
        &[
            ("MSET public 1 private 2", "+OK"),
            ("INSPECTOR.CHECK reader public 16", "nil"),
            ("INSPECTOR.CHECK default private 48", ":1"),
            ("ACL SETUSER reader +get %R~public", "+OK"),
            ("INSPECTOR.CHECK reader public 16", ":1"),
            ("INSPECTOR.CHECK reader public 48", &denial),
            ("INSPECTOR.CHECK reader private 16", &denial),
            ("INSPECTOR.CHECK reader public 1", &format_errno(libc::EINVAL)),
            ("INSPECTOR.GET reader public", "['1', '1']"),
            ("INSPECTOR.GET reader private", &format!("[{denial}, '2']")),
        ],
    );
}

#[test]
fn acl_category_of_a_module_selects_its_commands_also_after_a_reload() {
    let server = Server::start("--enable-module-command yes");
    let (mut admin, mut user) = (server.connect(), server.connect());
    let load_command = format!("MODULE LOAD '{}' without-type", *INSPECTOR_MODULE);
    assert_replies(
        &mut admin,
        &[
            (&load_command, "+OK"),
            ("ACL SETUSER auditor on nopass +@inspection", "+OK"),
            ("MODULE UNLOAD inspector", "+OK"),
            (&load_command, "+OK"),
            ("ACL CAT inspection", "['inspector.log']"),
        ],
    );
    assert!(admin.call("ACL CAT").to_string().ends_with("'inspection']"));
    assert!(admin.call("ACL GETUSER auditor").to_string().contains("-@all +@inspection"));
    assert_replies(&mut user, &[("AUTH auditor any", "+OK"), ("INSPECTOR.LOG", "['', 'unique']")]);
    assert!(user.call("INSPECTOR.TEXT a").to_string().starts_with("-NOPERM"));
}

#[test]
fn defrag_pass_moves_module_values_and_global_data() {
    let server = Server::start(&format!("{} --activedefrag no", build_load_flags(&INSPECTOR_MODULE)));
    let mut client = server.connect();
    let enable_command = "CONFIG SET activedefrag yes active-defrag-ignore-bytes 1 active-defrag-threshold-lower 0";
    assert_replies(&mut client, &[("INSPECTOR.TEXT name", "'name'"), (enable_command, "+OK")]);
    wait_until("the first pass has ended", || client.call("INSPECTOR.LOG").to_string().contains('E'));
    assert_replies(&mut client, &[("INSPECTOR.LOG", "['S0012GE', 'unique']"), ("INSPECTOR.TEXT name", "'name'")]);
}
