//! BACKUP and `preload-file`. `src/persistence/simulation` covers disk errors and crashes.

use std::fs;

use crate::support::{Client, Dataset, Launcher, Server, encode_command, wait_until};

const MANIFEST_PATH: &str = "backupdir/appendonly.aof.manifest";

fn get_status_field(client: &mut Client, name: &str) -> String {
    client.call("BACKUP STATUS").get_field(name).to_text()
}

fn wait_for_state(client: &mut Client, state: &str) {
    wait_until(state, || get_status_field(client, "state") == state);
}

fn start_backup(client: &mut Client) {
    client.call_ok("BACKUP START");
    wait_for_state(client, "incrementing");
}

fn count_backup_files(server: &Server) -> usize {
    server.get_path("backupdir").read_dir().unwrap().count()
}

#[test]
fn backup_contains_the_writes_until_it_is_sealed_and_replaces_the_data_of_another_server() {
    for appendonly in ["no", "yes"] {
        let server = Server::start(&format!("--appendonly {appendonly}"));
        let mut client = server.connect();
        client.run_commands(&["SELECT 2", "RPUSH list a", "BLESS SET list NO-EVICT"]);
        client.run_commands(&["MULTI", "RPUSH list b", "BACKUP START", "RPUSH list c", "EXEC", "RPUSH list d"]);
        wait_for_state(&mut client, "incrementing");
        assert_eq!((client.get_stat("backup_in_progress"), client.call("BACKUP LIST").as_items().len()), (1, 1));
        client.run_commands(&["RPUSH list e", "BGREWRITEAOF", "RPUSH list f"]);
        let expected = Dataset::from_server(&server);
        client.run_commands(&["BACKUP SEAL", "RPUSH list late"]);
        assert_eq!(get_status_field(&mut client, "state"), "sealed");
        let manifest_path = client.call("BACKUP LIST").as_items()[2].to_text();
        assert!(manifest_path.ends_with(MANIFEST_PATH) && count_backup_files(&server) == 3);

        let mut restored_server = Server::start("--appendonly yes");
        restored_server.connect().run_commands(&["SET obsolete 1", "SAVE"]);
        restored_server.restart(&format!("--preload-file aof:{manifest_path}"));
        Dataset::from_server(&restored_server).assert_equals(&expected, "with preload-file");
        restored_server.connect().call_ok("SET new 1");
        client.call_ok("BACKUP CLEANUP");
        assert_eq!((get_status_field(&mut client, "state"), count_backup_files(&server)), ("idle".into(), 0));
        restored_server.restart("--preload-file \"\"");
        let commands = ["MGET new obsolete", "SELECT 2", "LLEN list", "BLESS GET list"];
        assert_eq!(restored_server.connect().call_pipeline(&commands), "[['1', nil], +OK, :6, ['NO-EVICT']]");
    }
}

#[test]
fn subcommands_check_the_state_and_the_directory() {
    let mut server = Server::start("--enable-debug-command yes");
    let mut client = server.connect();
    client.call("BACKUP ABORT").assert_starts_with("-ERR No backup in progress");
    client.call("BACKUP SEAL").assert_starts_with("-ERR No backup ready to seal");
    for (command, reason) in [("BACKUP ABORT", "aborted by user"), ("DEBUG RELOAD", "debug reload executed")] {
        start_backup(&mut client);
        client.call("BACKUP START").assert_starts_with("-ERR A backup is already in progress");
        client.call("BACKUP CLEANUP").assert_starts_with("-ERR Backup is in progress");
        client.call_ok(command);
        assert_eq!(["state", "error"].map(|name| get_status_field(&mut client, name)), ["failed", reason]);
        wait_until("the files are removed", || count_backup_files(&server) == 0);
    }
    start_backup(&mut client);
    client.call_ok("BACKUP SEAL");
    client.call("BACKUP START").assert_starts_with("-ERR A sealed backup exists");

    server.restart("");
    let mut client = server.connect();
    assert_eq!(client.call("BACKUP START"), "-ERR Backup directory backupdir is not empty, CLEANUP it first");
    assert_eq!(get_status_field(&mut client, "state"), "idle");
    client.run_commands(&["MULTI", "BACKUP START", "BACKUP ABORT", "BACKUP START", "EXEC"]);
    wait_for_state(&mut client, "failed");
    assert!(get_status_field(&mut client, "error").contains("is not empty") && count_backup_files(&server) == 3);

    server.restart("--backupdirname appendonlydir");
    server.connect().call("BACKUP CLEANUP").assert_starts_with("-ERR backupdirname must differ");
}

#[test]
fn full_sync_fails_a_backup_and_a_replica_can_create_one() {
    let (primary, replica) = (Server::start(""), Server::start(""));
    let mut client = replica.connect();
    start_backup(&mut client);
    replica.replicate_from(&primary);
    assert_eq!(get_status_field(&mut client, "error"), "the dataset was replaced");
    start_backup(&mut client);
    primary.connect().call_ok("SET replicated 1");
    replica.wait_for_sync_with(&primary);
    client.call_ok("BACKUP SEAL");
    let restored_server = Server::start(&format!("--preload-file aof:{}", replica.get_path(MANIFEST_PATH).display()));
    assert_eq!(restored_server.connect().call("GET replicated"), "'1'");
}

#[test]
fn preload_file_must_exist_and_is_never_modified() {
    let mut launcher = Launcher::for_ternkv("--appendonly yes");
    let (path, bytes) = (launcher.get_path("source.aof"), [&encode_command("SET k v")[..], b"*2\r\n"].concat());
    launcher.add_flags(&format!("--preload-file aof:{}", path.display()));
    assert!(!launcher.run_to_exit().success() && launcher.read_output().contains("source.aof"));
    fs::write(&path, &bytes).unwrap();
    let server = launcher.start();
    assert_eq!(server.connect().call_pipeline(&["SET other 1", "GET k"]), "[+OK, 'v']");
    assert_eq!(fs::read(path).unwrap(), bytes);
}
