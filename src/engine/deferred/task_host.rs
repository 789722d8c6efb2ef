//! The [`Host`](crate::engine::Host) of a private engine. A deferred handler uses only its keys, its settings and, for
//! MIGRATE, a peer session, so no other method is reachable.

use std::os::fd::RawFd;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::config::{Config, ConfigApplyError, Setting};
use crate::engine::*;
use crate::event_loop::Interest;
use crate::net::PeerSession;
use crate::notifier::Notifier;

pub(super) struct TaskHost {
    pub peer_session: Option<Box<dyn PeerSession + Send>>,
}

impl HostPeers for TaskHost {
    fn open_peer_session(&mut self) -> Box<dyn PeerSession + Send> {
        self.peer_session.take().expect("a job with Access::External opens one session")
    }
}

/// Implements each trait for [`TaskHost`] with methods that panic.
macro_rules! implement_unreachable {
    ($($trait:ident { $(fn $method:ident($($parameter:tt)*) $(-> $output:ty)?;)+ })+) => {
        $(impl $trait for TaskHost {
            $(fn $method($($parameter)*) $(-> $output)? {
                unreachable!(concat!("a deferred handler called ", stringify!($method)))
            })+
        })+
    };
}

implement_unreachable! {
    HostClock {
        fn now_unix_us(&mut self) -> i64;
        fn monotonic_us(&mut self) -> i64;
        fn has_coarse_clock_advanced(&mut self) -> bool;
        fn coarse_clock_resolution_us(&self) -> u64;
        fn sleep(&mut self, _: Duration);
    }
    HostSettings {
        fn apply_config(&mut self, _: &Config, _: &Config, _: &[&Setting]) -> std::result::Result<(), ConfigApplyError>;
        fn read_settings_file(&mut self, _: &Path) -> std::result::Result<Vec<u8>, String>;
        fn replace_settings_file(&mut self, _: &Path, _: Vec<u8>) -> SettingsWrite;
        fn rewrite_config(&mut self, _: &Path, _: Config) -> SettingsWrite;
    }
    HostDiagnostics {
        fn write_info_section(&mut self, _: &Engine, _: &str, _: &mut InfoBuilder);
        fn connection_buffer_bytes(&self) -> usize;
        fn get_process_cpu_time(&self) -> ProcessCpuTime;
        fn get_thread_cpu_us(&self) -> u64;
        fn reset_stats(&mut self);
    }
    HostEventLoop {
        fn serve_while_busy(&mut self, _: &mut Engine, _: ReplyBatch);
        fn flush_change_log(&mut self, _: &mut Engine);
        fn register_module_fd(&mut self, _: RawFd, _: Interest) -> std::io::Result<()>;
        fn unregister_module_fd(&mut self, _: RawFd, _: Interest);
    }
    HostJobs {
        fn start_task(&mut self, _: Task);
        fn get_notifier(&self) -> Arc<Notifier>;
    }
    HostSubsystems {
        fn get_subsystem_dispatcher(&self) -> Rc<dyn SubsystemDispatcher>;
        fn publish_to_cluster(&mut self, _: bool, _: &[u8], _: Bytes);
    }
    HostProcess {
        fn fill_secure_random(&mut self, _: &mut [u8]) -> std::result::Result<(), String>;
        fn shut_down(&mut self, _: &mut Engine, _: ShutdownOptions) -> Result;
    }
}
