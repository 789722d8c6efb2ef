//! The state of a script that has exceeded `busy-reply-threshold`, and is suspended while other clients are served.

use crate::engine::{Admission, ClientId, Error, OwnedArgs};
use crate::store::Millis;

/// A script that has run past `busy-reply-threshold`.
pub struct BusyScript {
    /// The client that called the script.
    pub client_id: ClientId,
    /// The command that called the script.
    pub command: OwnedArgs,
    /// The name of the function, or `None` for an EVAL script.
    pub function_name: Option<String>,
    /// The monotonic time at which the script started.
    pub started_at: Millis,
    /// True if the script has called a write command, so that killing it would break atomicity.
    pub has_written: bool,
    /// True if the script must abort.
    pub is_killed: bool,
}

impl BusyScript {
    /// Returns the BUSY error for other clients.
    pub fn build_busy_error(&self) -> Error {
        let container = if self.function_name.is_some() { "FUNCTION" } else { "SCRIPT" };
        format!("BUSY Redis is busy running a script. You can only call {container} KILL or SHUTDOWN NOSAVE.").into()
    }
}

impl Admission {
    /// Returns the script that is suspended while other clients are served, if there is one.
    #[inline]
    pub fn busy_script(&self) -> Option<&BusyScript> {
        self.busy_script.as_deref()
    }

    /// Makes the busy script abort when it resumes.
    pub fn kill_busy_script(&mut self) {
        if let Some(busy_script) = &mut self.busy_script {
            busy_script.is_killed = true;
        }
    }

    pub(in crate::engine) fn begin_busy_script(&mut self, busy_script: Box<BusyScript>) {
        self.busy_script = Some(busy_script);
    }

    pub(in crate::engine) fn end_busy_script(&mut self) -> Box<BusyScript> {
        self.busy_script.take().expect("a script is busy")
    }
}
