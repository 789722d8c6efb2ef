//! The main thread's implementation of the `Host` traits, through which commands access the process and the operating
//! system.

mod diagnostics;
mod settings;

use std::os::fd::RawFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::{MainLoop, MainLoopContext};
use crate::bio::JobKind;
use crate::cluster::ClusterDriver;
use crate::engine::{
    self, Engine, HostClock, HostEventLoop, HostJobs, HostPeers, HostProcess, HostSubsystems, ReplyBatch,
    ShutdownOptions, SubsystemDispatcher, Task,
};
use crate::event_loop::Interest;
use crate::modules;
use crate::net::{PeerSession, TlsContext};
use crate::notifier::Notifier;
use crate::persistence;
use crate::process::{clock, supervisor};

impl HostClock for MainLoopContext<'_> {
    fn now_unix_us(&mut self) -> i64 {
        clock::get_unix_time_us()
    }

    fn monotonic_us(&mut self) -> i64 {
        clock::get_monotonic_us()
    }

    fn has_coarse_clock_advanced(&mut self) -> bool {
        self.state.coarse_clock.check_advanced()
    }

    fn coarse_clock_resolution_us(&self) -> u64 {
        clock::get_coarse_resolution_us()
    }

    fn sleep(&mut self, duration: Duration) {
        std::thread::sleep(duration);
    }
}

impl HostPeers for MainLoopContext<'_> {
    fn open_peer_session(&mut self) -> Box<dyn PeerSession + Send> {
        let tls = self.state.tls.as_ref().and_then(TlsContext::for_cluster);
        Box::new(self.state.migrate_sockets.open_session(tls.cloned()))
    }
}

impl HostJobs for MainLoopContext<'_> {
    fn start_task(&mut self, task: Task) {
        self.state.bio.submit_compute_job(|| task.run());
    }

    fn get_notifier(&self) -> Arc<Notifier> {
        Arc::clone(&self.state.notifier)
    }
}

impl HostEventLoop for MainLoopContext<'_> {
    fn serve_while_busy(&mut self, engine: &mut Engine, replies: ReplyBatch) {
        self.process_events_while_busy(engine, replies);
    }

    fn flush_change_log(&mut self, engine: &mut Engine) {
        self.seal_log_segment(engine);
    }

    fn register_module_fd(&mut self, fd: RawFd, direction: Interest) -> std::io::Result<()> {
        let register_handler =
            if direction == Interest::READABLE { MainLoop::on_readable } else { MainLoop::on_writable };
        register_handler(self.event_loop, fd, Rc::new(move |_, _, fd| modules::handle_descriptor_ready(fd, direction)))
    }

    fn unregister_module_fd(&mut self, fd: RawFd, direction: Interest) {
        self.event_loop.remove(fd, direction);
    }
}

impl HostSubsystems for MainLoopContext<'_> {
    fn get_subsystem_dispatcher(&self) -> Rc<dyn SubsystemDispatcher> {
        self.state.subsystems.clone()
    }

    fn publish_to_cluster(&mut self, is_sharded: bool, channel: &[u8], message: Bytes) {
        self.state.subsystems.publish_to_cluster(is_sharded, channel, message);
    }
}

const SHUTDOWN_ERROR: engine::Error = engine::Error::new("ERR Errors trying to SHUTDOWN. Check logs.");

impl HostProcess for MainLoopContext<'_> {
    fn fill_secure_random(&mut self, bytes: &mut [u8]) -> Result<(), String> {
        getrandom::fill(bytes).map_err(|error| error.to_string())
    }

    fn shut_down(&mut self, engine: &mut Engine, options: ShutdownOptions) -> engine::Result {
        if options.safe && !options.force && self.state.cluster_driver.as_ref().is_some_and(ClusterDriver::owns_slots) {
            tracing::warn!("SHUTDOWN SAFE rejected: this primary owns cluster slots");
            return Err(SHUTDOWN_ERROR);
        }
        self.seal_log_segment(engine);
        if self.state.subsystems.replication.borrow_mut().defer_shutdown(engine, options) {
            return Ok(());
        }
        if let Err(reason) =
            persistence::prepare_exit(&self.state.subsystems.persistence.clone(), engine, self, options)
        {
            tracing::error!("Cannot persist the dataset before shutdown: {reason}");
            if !options.force {
                return Err(SHUTDOWN_ERROR);
            }
        }
        if options.failover {
            self.request_shutdown_failover(engine);
        }
        tracing::warn!("ternkv is now ready to exit, bye bye");
        self.stop_server(engine);
        Ok(())
    }
}

impl MainLoopContext<'_> {
    /// Closes the listeners, waits for writes to the settings files, and stops the event loop after this tick.
    pub(super) fn stop_server(&mut self, engine: &mut Engine) {
        engine.admission.begin_shutdown();
        supervisor::notify_systemd_stopping(engine.config());
        // Before any connection is closed, so that a disconnected client cannot reconnect.
        self.state.listeners.close_matching_listeners(self.event_loop, |_| true);
        self.state.bio.wait_for_jobs(JobKind::Settings);
        self.event_loop.stop();
    }
}
