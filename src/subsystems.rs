//! The state of the subsystems: the layers above the engine, which depend on it.
//!
//! The layers are, from lowest to highest: modules and scripting, persistence, replication, cluster. Each depends only
//! on lower ones, which it receives at construction or as parameters. Modules have no field here: their state is
//! process-wide, as their shared libraries are.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use crate::cluster::{ClusterSubsystem, MigrationResources};
use crate::engine::Engine;
use crate::notifier::Notifier;
use crate::persistence::{DiskIo, Persistence, SharedPersistence};
use crate::replication::{Replication, SharedReplication};
use crate::scripting::Scripting;

/// The subsystems, shared by the host and the command handlers. A handler can run inside another, or inside a call into
/// the host, so no `RefCell` in this struct may stay borrowed while a command executes or the host is called.
pub struct Subsystems {
    pub scripting: Scripting,
    pub persistence: SharedPersistence,
    pub replication: SharedReplication,
    /// `Some` in cluster mode.
    pub cluster: Option<Rc<ClusterSubsystem>>,
}

impl Subsystems {
    /// Creates the subsystems of a standalone server. `notifier` wakes the main thread.
    pub fn new(engine: &mut Engine, disk_io: DiskIo, notifier: Arc<Notifier>) -> Self {
        let scripting = Scripting::default();
        let persistence = Persistence::new(engine, disk_io.clone(), Rc::clone(&scripting.functions));
        let replication = Replication::new(engine, disk_io, notifier, Rc::clone(&scripting.functions));
        Self {
            scripting,
            persistence: Rc::new(persistence.into()),
            replication: Rc::new(replication.into()),
            cluster: None,
        }
    }

    /// Returns what the cluster subsystem needs from the others for slot migrations.
    pub fn get_migration_resources(&self, disk_io: DiskIo, notifier: Arc<Notifier>) -> MigrationResources {
        let (persistence, functions) = (Rc::clone(&self.persistence), Rc::clone(&self.scripting.functions));
        MigrationResources { persistence, functions, disk_io, notifier }
    }

    /// Implements [`crate::engine::HostSubsystems::publish_to_cluster`].
    pub fn publish_to_cluster(&self, is_sharded: bool, channel: &[u8], message: Bytes) {
        if let Some(subsystem) = &self.cluster {
            subsystem.cluster.borrow_mut().propagate_publish(is_sharded, channel, message);
        }
    }
}
