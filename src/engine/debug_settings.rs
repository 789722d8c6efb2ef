//! The settings that DEBUG subcommands change, for tests.

/// Overrides of the server's normal behaviour.
pub struct DebugSettings {
    is_active_expiry_enabled: bool,
    is_cron_paused: bool,
    plain_node_threshold_bytes: usize,
    allows_noscript_commands: bool,
}

impl Default for DebugSettings {
    fn default() -> Self {
        Self {
            is_active_expiry_enabled: true,
            is_cron_paused: false,
            plain_node_threshold_bytes: usize::MAX,
            allows_noscript_commands: false,
        }
    }
}

impl DebugSettings {
    /// Returns true if expired keys are deleted in the background.
    pub fn is_active_expiry_enabled(&self) -> bool {
        self.is_active_expiry_enabled
    }

    pub fn set_active_expiry_enabled(&mut self, is_enabled: bool) {
        self.is_active_expiry_enabled = is_enabled;
    }

    pub fn is_cron_paused(&self) -> bool {
        self.is_cron_paused
    }

    pub fn set_cron_paused(&mut self, is_paused: bool) {
        self.is_cron_paused = is_paused;
    }

    /// Returns the size from which a list element is pushed as a separate chunk. Only DEBUG QUICKLIST-PACKED-THRESHOLD
    /// lowers it.
    #[inline]
    pub fn plain_node_threshold_bytes(&self) -> usize {
        self.plain_node_threshold_bytes
    }

    pub fn set_plain_node_threshold_bytes(&mut self, threshold_bytes: usize) {
        self.plain_node_threshold_bytes = threshold_bytes;
    }

    /// Returns true if scripts may call commands flagged `noscript`.
    pub fn allows_noscript_commands(&self) -> bool {
        self.allows_noscript_commands
    }

    pub fn set_noscript_commands_allowed(&mut self, is_allowed: bool) {
        self.allows_noscript_commands = is_allowed;
    }
}
