//! Server-side implementation of the Redis module C API. `docs/modules.md` lists the supported functions.
//!
//! Each file implements one API topic and lists its functions for `api.rs`. Raw pointers are wrapped by the types in
//! `abi.rs`, `auto_memory.rs` and `strings.rs`, and the engine is accessed only through `global_lock.rs`. Module
//! registrations are stored in statics, because a shared library is process-wide and many API functions take no
//! context.
//!
//! With no module loaded, each main loop hook costs one branch.

mod abi;
mod acl;
mod api;
mod auto_memory;
mod blocked_on_keys;
mod blocking;
mod call;
mod call_reply;
mod collections;
mod command_info;
mod commands;
mod context;
mod defrag;
mod dictionary;
mod events;
mod file_events;
mod global_lock;
mod hooks;
mod info;
mod job_queue;
mod keys;
mod loading;
mod memory;
mod notifications;
mod replies;
mod scan;
mod serialization;
mod server;
mod settings;
mod streams;
mod strings;
mod timers;
mod types;

pub use blocking::force_unblock_client;
pub use commands::get_command_module_name;
pub use defrag::{DefragStage, run_defrag_callbacks};
pub use events::{flush_and_notify, notify_config_change, notify_swap_db};
pub use file_events::handle_descriptor_ready;
pub use hooks::{
    LoadingSubevent, after_sleep, before_sleep, get_max_sleep_duration, load_configured_modules, notify_loading,
    notify_reload_start, notify_shutdown, run_cron,
};
pub use info::write_info_module_sections;
pub use loading::{load_module, unload_module, write_info_modules, write_module_list};
pub use serialization::{AuxPosition, deserialize_entry, is_type_registered, load_aux_data, save_aux_data};
pub use settings::{
    ModuleSetting, SettingChange, SettingFlags, SettingValues, apply_setting_changes, export_to_config, find_setting,
    get_all_settings,
};
