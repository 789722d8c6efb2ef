//! The CLUSTER command family, and ASKING, READONLY and READWRITE.

mod admin;
mod introspection;
mod keys;
mod migration;
mod slot_stats;
#[cfg(test)]
mod tests;

use std::rc::Rc;

pub use admin::parse_slot_arg;

use super::family::CommandFamily;
use crate::cluster::ClusterSubsystem;
use crate::engine::{ClientFlags, Command, Context, Error, Result};
use crate::protocol::Reply;
use crate::store::{Entry, Table};
use crate::subsystems::Subsystems;

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::new("cluster", COMMANDS),
    CommandFamily::with_subsystems("cluster", introspection::COMMANDS),
    CommandFamily::with_subsystems("cluster", admin::COMMANDS),
    CommandFamily::with_subsystems("cluster", migration::COMMANDS),
    CommandFamily::with_subsystems("cluster", slot_stats::COMMANDS),
    CommandFamily::with_subsystems("cluster", keys::COMMANDS),
];

const COMMANDS: &[Command] = &[
    Command::new("asking", 1, |cx, _, reply| set_client_flag(cx, reply, ClientFlags::ASKING, true))
        .flags("fast keeps_asking")
        .acl("connection")
        .doc("", "Allows the next command to access a slot that this node is importing."),
    Command::new("readonly", 1, |cx, _, reply| set_client_flag(cx, reply, ClientFlags::READONLY, true))
        .flags("loading stale fast")
        .acl("connection")
        .doc("", "Enables reads from a cluster replica on this connection."),
    Command::new("readwrite", 1, |cx, _, reply| set_client_flag(cx, reply, ClientFlags::READONLY, false))
        .flags("loading stale fast")
        .acl("connection")
        .doc("", "Disables reads from a cluster replica on this connection."),
    Command::container("cluster", "Inspects and configures the cluster."),
    Command::help("cluster|help"),
];

const CLUSTER_DISABLED_ERROR: Error = Error::new("ERR This instance has cluster support disabled");

fn require_cluster(subsystems: &Subsystems) -> Result<&Rc<ClusterSubsystem>> {
    subsystems.cluster.as_ref().ok_or(CLUSTER_DISABLED_ERROR)
}

fn get_key_table<'a>(cx: &'a Context) -> &'a Table<Entry> {
    cx.engine.keyspace.databases()[0].table()
}

fn set_client_flag(cx: &mut Context, reply: &mut Reply, flag: ClientFlags, is_enabled: bool) -> Result {
    // Outside a cluster, READONLY matters only to a client whose reads a replica would redirect.
    let affects_redirects = flag == ClientFlags::READONLY && cx.client().flags.contains(ClientFlags::FOLLOWS_REDIRECTS);
    if !cx.config().cluster_enabled && !affects_redirects {
        return Err(CLUSTER_DISABLED_ERROR);
    }
    cx.client().flags.set(flag, is_enabled);
    reply.write_ok();
    Ok(())
}
