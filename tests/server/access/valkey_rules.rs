//! Rules in Valkey and Redis ACL files beyond ternkv's command set: databases, roles, and names of unimplemented
//! commands.

use std::fs;

use crate::support::{Launcher, for_each_thread_mode};

const DATABASE_DENIED_ERROR: &str = "-NOPERM No permissions to access database";

#[test]
fn user_can_access_only_permitted_databases() {
    for_each_thread_mode("--user ann on nopass ~* db=1,2 +@all", |server| {
        let mut ann_client = server.connect();
        ann_client.call_ok("AUTH ann any");
        for command in ["GET k", "DBSIZE", "MOVE k 1", "SELECT 3"] {
            assert_eq!(ann_client.call(command), DATABASE_DENIED_ERROR, "{command}");
        }
        assert_eq!(ann_client.call_pipeline(&["MULTI", "SELECT 1", "SET k v", "EXEC"]).as_items()[3], "[+OK, +OK]");
        for command in ["MOVE k 0", "COPY k j DB 2 DB 0", "SWAPDB 1 0", "FLUSHALL"] {
            assert_eq!(ann_client.call(command), DATABASE_DENIED_ERROR, "{command}");
        }
        ann_client.call("EVAL \"redis.call('select', 0)\" 0").assert_starts_with("-ERR ACL failure in script");
        assert_eq!(ann_client.call_pipeline(&["COPY k j DB 2", "SWAPDB 1 2", "GET j"]), "[:1, +OK, 'v']");
        server.connect().call_ok("ACL SETUSER ann resetdbs");
        assert_eq!(ann_client.call("GET j"), DATABASE_DENIED_ERROR);
        server.connect().call_ok("ACL SETUSER ann alldbs");
        ann_client.call_ok("FLUSHALL");
    });
}

#[test]
fn roles_and_unimplemented_commands_load_and_are_saved() {
    let launcher = Launcher::for_ternkv("--aclfile users.acl");
    let text = "user ann on nopass alldbs -@all +vadd -@array +json.get -cluster|migration role=reader,writer\n\
                role reader ~a* db=0 +get\nrole writer ~b* +set\n";
    fs::write(launcher.get_path("users.acl"), text).unwrap();
    let mut server = launcher.start();
    let users = server.connect().call("ACL LIST");
    assert!(users.to_string().contains("-@all +vadd -@array +json.get -cluster|migration role=reader,writer"));
    server.connect().call_ok("ACL SAVE");
    server.restart("");
    let mut client = server.connect();
    assert_eq!(client.call("ACL LIST"), users);
    for rule in ["role=nobody", "+vaddd", "+@arrays", "db=x"] {
        client.call(&format!("ACL SETUSER ann {rule}")).assert_starts_with("-ERR Error in ACL SETUSER");
    }
    client.call_ok("AUTH ann any");
    assert_eq!(client.call_pipeline(&["GET a", "SET b 1"]), "[nil, +OK]");
    client.call_pipeline(&["GET b", "SET a 1"]).as_items().iter().for_each(|reply| reply.assert_starts_with("-NOPERM"));
}

#[test]
fn roles_that_commands_have_changed_survive_config_rewrite() {
    for (file_name, text) in [("redis.conf", "role old +get\n"), ("config.toml", "role = [\"old +get\"]\n")] {
        let mut server = Launcher::for_ternkv("").with_config_file(file_name, text).start();
        let mut client = server.connect();
        client.run_commands(&[
            "ACL DELROLE old",
            "ACL SETROLE new ~a* db=1 '(+get resetdbs)'",
            "ACL SETUSER u role=new",
        ]);
        let users = client.call("ACL LIST");
        client.call_ok("CONFIG REWRITE");
        server.restart("");
        assert_eq!(server.connect().call("ACL LIST"), users, "{file_name}");
    }
}
