//! Backups on the simulated disk.

use std::path::Path;

use super::{FaultyDisk, QUEUES, ServerRun};
use crate::commands::testing::create_config;
use crate::config::{Config, PreloadFile};
use crate::persistence::WorkerPool;
use crate::persistence::disk::Disk;

const MANIFEST_PATH: &str = "/backupdir/appendonly.aof.manifest";
const SETTINGS: [(&str, &str); 4] = [("backup-sealed-ttl", "5"), ("dir", "/"), ("appendonly", "no"), ("save", "")];

fn start_server(disk: &FaultyDisk, preload_file: Option<PreloadFile>) -> ServerRun {
    disk.configure_faults(usize::MAX, 0.0);
    ServerRun::start(disk, Config { preload_file, ..create_config(&SETTINGS) }, 0).unwrap()
}

/// Sends `line`, runs the BIO jobs that it causes, and returns the reply.
fn run_with_jobs(server_run: &mut ServerRun, line: &str) -> String {
    let mut reply = server_run.server.run_command(line);
    for _ in 0..6 {
        server_run.run_tick(0);
        QUEUES.into_iter().for_each(|queue| server_run.worker_pool.drain(queue));
        reply += &server_run.server.take_output(0);
    }
    reply
}

#[test]
fn manifest_exists_after_a_power_loss_only_if_the_backup_is_complete() {
    const COMMANDS: [&str; 5] = ["INCR count", "BACKUP START", "INCR count", "BACKUP SEAL", "INCR count"];
    let mut complete_count = 0;
    for (operation_count, seed) in (1..40).flat_map(|count| (0..6).map(move |seed| (count, seed))) {
        let (disk, should_clean_up) = (FaultyDisk::new(seed), seed % 2 == 0);
        let mut server_run = start_server(&disk, None);
        disk.configure_faults(operation_count, 0.0);
        let replies = COMMANDS.map(|line| run_with_jobs(&mut server_run, line));
        assert_eq!(replies[4], ":3", "a failed backup does not affect writes");
        if should_clean_up {
            run_with_jobs(&mut server_run, "BACKUP CLEANUP");
        }
        disk.configure_faults(0, 0.0);
        drop(server_run);
        disk.simulate_power_loss();
        if disk.stat(Path::new(MANIFEST_PATH)).is_ok() {
            let mut restored_run = start_server(&disk, Some(PreloadFile { path: MANIFEST_PATH.into(), is_aof: true }));
            assert_eq!(restored_run.server.run_command("GET count"), "2");
            complete_count += 1;
        } else {
            assert!(replies[3] != "+OK" || should_clean_up, "lost a sealed backup in operation {operation_count}");
        }
    }
    assert!(complete_count > 20, "only {complete_count} backups were complete");
}

#[test]
fn sealed_backup_is_removed_after_backup_sealed_ttl() {
    let disk = FaultyDisk::new(0);
    let mut server_run = start_server(&disk, None);
    ["BACKUP START", "BACKUP SEAL"].iter().for_each(|line| assert_eq!(run_with_jobs(&mut server_run, line), "+OK"));
    for (elapsed_ms, expected_file_count) in [(4999, 3), (1, 0)] {
        server_run.run_tick(elapsed_ms);
        run_with_jobs(&mut server_run, "PING");
        assert_eq!(disk.list_dir(Path::new("/backupdir")).unwrap().len(), expected_file_count);
    }
    server_run.server.assert_replies(&[("BACKUP STATUS", "[state, idle, error, , start_time, :0, end_time, :0]")]);
}
