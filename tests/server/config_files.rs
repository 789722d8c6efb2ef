//! Users and settings in files: `user` lines, the ACL file, and CONFIG REWRITE.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use crate::support::{Client, Launcher, Server, for_each_thread_mode};

#[test]
fn rewritten_config_keeps_comments_and_permissions_and_restores_the_settings() {
    for (name, text) in [
        ("redis.conf", "# rate\nhz 20\n# ann\nuser ann on >hunter2 ~* +@all\n"),
        ("config.toml", "# rate\nhz = 20\n# ann\nuser = [\"ann on >hunter2 ~* +@all\"]\n"),
    ] {
        let mut server = Launcher::for_ternkv("").with_config_file(name, text).start();
        let (link, file) = (server.get_path(name), server.get_path("elsewhere"));
        fs::rename(&link, &file).unwrap();
        symlink(&file, &link).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
        let (mut client, password) = (server.connect(), "a \"b\" 'c'\r\nport 1\\");
        assert_eq!(client.call_args(&["CONFIG", "SET", "requirepass", password, "hz", "30"]), "+OK");
        assert_eq!(client.call_args(&["ACL", "SETUSER", "bob", "on", "~\"x'", "(+get %R~é*)"]), "+OK");
        let users = client.call("ACL LIST");
        assert_eq!(client.call_pipeline(&["MULTI", "CONFIG REWRITE", "EXEC"]).as_items()[2].as_items()[0], "+OK");

        let saved_text = server.read_file("elsewhere");
        assert!(
            saved_text.starts_with("# rate\nhz ")
                && saved_text.contains("# ann\nuser ")
                && !saved_text.contains("hunter2")
        );
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);
        client.call_ok("CONFIG REWRITE");
        assert_eq!(server.read_file("elsewhere"), saved_text);

        server.kill();
        server.restart("");
        let mut client = server.connect();
        client.call_ok("AUTH ann hunter2");
        assert_eq!((client.get_config("requirepass"), client.get_config("hz")), (password.into(), "30".into()));
        assert_eq!(client.call("ACL LIST"), users);
    }
    Server::start("")
        .connect()
        .call("CONFIG REWRITE")
        .assert_starts_with("-ERR The server is running without a config");
}

#[test]
fn acl_file_is_loaded_atomically() {
    let launcher = Launcher::for_ternkv("--aclfile users.acl --requirepass sesame");
    fs::write(launcher.get_path("users.acl"), "\u{feff}# staff\r\n\r\nUSER ann on >a ~* +@all\r\nuser bob on >b\r\n")
        .unwrap();
    let server = launcher.start();
    let (mut ann_client, mut bob_client) = (server.connect(), server.connect());
    ann_client.call("PING").assert_starts_with("-NOAUTH");
    ann_client.call_ok("AUTH ann a");
    bob_client.call_ok("AUTH bob b");
    let users = ann_client.call("ACL LIST");
    ann_client.call_ok("ACL SAVE");
    ann_client.call_ok("ACL LOAD");
    bob_client.call("PING").assert_starts_with("-NOPERM");

    fs::write(server.get_path("users.acl"), "user ann off\nuser bob on hunter2\n").unwrap();
    ann_client.call("ACL LOAD").assert_starts_with("-ERR users.acl:2: rule 2 of user \"bob\": Syntax error");
    assert_eq!(ann_client.call("ACL LIST"), users);
    fs::write(server.get_path("users.acl"), "user ann on +@all").unwrap();
    ann_client.call_ok("ACL LOAD");
    assert!(bob_client.read_until_closed().as_items().is_empty());
    ann_client.call("GET a").assert_starts_with("-NOPERM");
    assert_ne!(ann_client.call("ACL GENPASS"), ann_client.call("ACL GENPASS"));
}

/// Replaces the configuration file with a FIFO, and sends CONFIG REWRITE on `client`. The command stalls in its read
/// of the file until the returned write end of the FIFO is dropped. By then `path` is a regular file again.
fn stall_config_rewrite(path: &Path, client: &mut Client) -> fs::File {
    let original_text = fs::read(path).unwrap();
    fs::remove_file(path).unwrap();
    assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
    client.send_commands(&["CONFIG REWRITE"]);
    let fifo = fs::File::options().write(true).open(path).unwrap();
    fs::remove_file(path).unwrap();
    fs::write(path, original_text).unwrap();
    fifo
}

#[test]
fn slow_settings_writes_block_only_their_clients_and_keep_their_order() {
    let launcher = Launcher::for_ternkv("--aclfile users.acl").with_config_file("redis.conf", "hz 20\n");
    fs::write(launcher.get_path("users.acl"), "").unwrap();
    let mut server = launcher.start();
    let [mut first_client, mut second_client, mut acl_client, mut other_client] = [(); 4].map(|()| server.connect());
    let fifo = stall_config_rewrite(&server.get_path("redis.conf"), &mut first_client);
    other_client.run_commands(&["CONFIG SET hz 30", "ACL SETUSER ann on"]);
    second_client.send_commands(&["CONFIG REWRITE", "PING"]);
    acl_client.send_commands(&["ACL SAVE"]);
    other_client.wait_for_stat("blocked_clients", 3);
    first_client.assert_no_reply();
    other_client.send_commands(&["ACL LOAD", "ACL USERS"]);
    other_client.assert_no_reply();
    drop(fifo);
    assert_eq!(other_client.read_replies(2).as_items()[1].as_items().len(), 2);
    for client in [&mut first_client, &mut second_client, &mut acl_client] {
        assert_eq!(client.read(), "+OK");
    }
    assert_eq!(second_client.read(), "+PONG");
    assert!(server.read_file("redis.conf").contains("hz 30"));

    let fifo = stall_config_rewrite(&server.get_path("redis.conf"), &mut first_client);
    other_client.call_ok("ACL SETUSER bob on");
    acl_client.send_commands(&["ACL SAVE"]);
    other_client.wait_for_stat("blocked_clients", 2);
    other_client.send_commands(&["SHUTDOWN NOSAVE"]);
    server.wait_for_log("ready to exit");
    drop(fifo);
    assert!(server.wait_for_exit().success());
    assert!(server.read_file("users.acl").contains("user bob on"));
}

#[test]
fn failed_settings_writes_reply_with_the_error() {
    let launcher = Launcher::for_ternkv("--aclfile users.acl").with_config_file("redis.conf", "");
    fs::write(launcher.get_path("users.acl"), "").unwrap();
    let server = launcher.start();
    let mut client = server.connect();
    for (file_name, command, expected) in [
        ("redis.conf", "CONFIG REWRITE", "-ERR Rewriting config file: cannot read"),
        ("users.acl", "ACL SAVE", "-ERR There was an error trying to save the ACLs: cannot write"),
    ] {
        fs::remove_file(server.get_path(file_name)).unwrap();
        fs::create_dir(server.get_path(file_name)).unwrap();
        client.call(command).assert_starts_with(expected);
        client.call_pipeline(&["MULTI", command, "EXEC"]).as_items()[2].as_items()[0].assert_starts_with(expected);
    }
}

#[test]
fn invalid_users_abort_startup() {
    for (flags, expected) in [
        ("--user a on hunter2", "rule 2 of user \"a\": Syntax error"),
        ("--user a +gte --check-config", "rule 1 (\"+gte\") of user \"a\": Unknown command"),
        ("--user a --user a", "Duplicate user 'a'"),
        ("--aclfile missing", "cannot read"),
        ("--user a --aclfile empty", "cannot both be set"),
    ] {
        let mut launcher = Launcher::for_ternkv(flags);
        fs::write(launcher.get_path("empty"), "").unwrap();
        assert!(!launcher.run_to_exit().success());
        assert!(
            launcher.read_output().contains(expected) && !launcher.read_output().contains("hunter2"),
            "{}",
            launcher.read_output()
        );
    }
}

#[test]
fn non_utf8_redis_conf_loads_and_is_preserved_by_rewrite() {
    for thread_count in [1, 3] {
        let launcher = Launcher::for_ternkv(&format!("--io-threads {thread_count}")).with_config_file("redis.conf", "");
        let (path, directory) =
            (launcher.get_path("redis.conf"), launcher.get_path("").join(OsStr::from_bytes(b"d\xe9")));
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join(OsStr::from_bytes(b"\xe8.conf")), b"user b\xf6b on >\xff +@all\n").unwrap();
        let text = b"# caf\xe9\nrequirepass s\xe9same\ndir d\xe9\ndbfilename \"\\xfe.rdb\"\ninclude *.conf\n";
        fs::write(&path, text).unwrap();
        let mut server = launcher.start();
        let mut client = server.connect();
        assert_eq!(client.call_args(&[&b"AUTH"[..], b"s\xe9same"]), "+OK");
        assert_eq!(client.call_args(&[&b"CONFIG"[..], b"SET", b"masterauth", b"\x00\x80\n"]), "+OK");
        client.run_commands(&["SET k v", "SAVE", "CONFIG REWRITE"]);
        assert!(directory.join(OsStr::from_bytes(b"\xfe.rdb")).exists());
        assert!(fs::read(&path).unwrap().starts_with(text));

        server.restart("");
        let mut client = server.connect();
        assert_eq!(client.call_args(&[&b"AUTH"[..], b"b\xf6b", b"\xff"]), "+OK");
        assert_eq!(client.call("CONFIG GET masterauth").as_items()[1].as_bytes(), b"\x00\x80\n");
        assert_eq!(client.call("DBSIZE"), ":1");
    }
}

#[test]
fn config_rewrite_removes_replicaof_after_promotion() {
    for (thread_count, line) in [(1, "replicaof 127.0.0.1 0"), (3, "slaveof 127.0.0.1 0"), (1, "replicaof \"\"")] {
        let server =
            Launcher::for_ternkv(&format!("--io-threads {thread_count}")).with_config_file("redis.conf", line).start();
        server.connect().run_commands(&["REPLICAOF NO ONE", "CONFIG REWRITE"]);
        let text = server.read_file("redis.conf");
        assert!(!text.contains("replicaof") && !text.contains("slaveof"), "{text}");
    }
}

#[test]
fn empty_dbfilename_disables_the_rdb_file() {
    for_each_thread_mode("--dbfilename '' --appendonly yes", |server| {
        server.connect().call_ok("SET k v");
        server.connect().call("SAVE").assert_starts_with("-ERR");
        server.restart("");
        assert_eq!(server.connect().call("GET k"), "'v'");
    });
}

#[test]
fn hide_user_data_from_log_redacts_arguments() {
    for command in ["NOTHING hunter2 hunter2", "SET hunter2 v NOTHING"] {
        for (value, is_logged) in [("no", true), ("yes", false)] {
            let mut launcher = Launcher::for_ternkv(&format!("--appendonly yes --hide-user-data-from-log {value}"));
            fs::write(launcher.get_path("appendonly.aof"), crate::support::encode_command(command)).unwrap();
            assert!(!launcher.run_to_exit().success());
            assert_eq!(launcher.read_output().contains("hunter2"), is_logged, "{}", launcher.read_output());
        }
    }
}
