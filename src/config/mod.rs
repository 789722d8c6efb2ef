//! Declaration, parsing and rewriting of the server's settings.
//!
//! Each setting is declared once, in `settings.rs`. The declaration generates a typed field of [`Config`] and a
//! [`Setting`] with its metadata. Every source (config.toml, redis.conf, command-line flags, CONFIG SET) is reduced to
//! a name and arguments, which the setting's codec (`codec.rs`) parses, so all sources accept the same values and
//! report the same errors.
//!
//! The remaining settings of Redis and Valkey are listed in `unsupported.rs`. They are ignored where that is safe, so
//! that existing files and tools keep working, and are otherwise rejected with an explanation.

mod announced_field;
mod apply_error;
mod byte_codec;
mod choices;
mod client_limits;
mod codec;
mod command_line;
mod declaration;
mod derived;
mod directive;
mod edit;
mod endpoint;
mod files;
mod include;
mod keyspace_events;
mod load;
mod module_directives;
mod network;
mod preload_file;
mod redaction;
mod redis_conf;
mod redis_syntax;
#[cfg(test)]
mod reference_docs;
mod registry;
mod rename_directives;
mod rewrite;
mod settings;
mod slot_metrics;
mod storage;
mod subnets;
#[cfg(test)]
mod tests;
mod toml_file;
mod unsupported;
mod user_directives;
mod value_domain;

pub use announced_field::AnnouncedField;
pub use apply_error::{ConfigApplyError, create_apply_error};
pub use byte_codec::ConfigArg;
pub use choices::{
    BusProtection, DefaultChannelPermissions, EndpointType, EventBackend, EvictionOrder, EvictionPolicy, FsyncPolicy,
    IoThreads, LogFormat, LogLevel, NoFailoverMode, ProtectedActionPolicy, SupervisionMode, TlsClientAuth,
};
pub use client_limits::OutputBufferLimit;
pub use codec::parse_memory;
pub use command_line::CommandLine;
pub use derived::BUS_PORT_OFFSET;
pub use endpoint::Endpoint;
pub use files::{check_can_create, check_can_write, read_file, replace_file};
pub use keyspace_events::EventClass;
pub use preload_file::PreloadFile;
pub use redaction::{is_user_data_hidden, set_user_data_hidden};
pub use registry::{ConfigSetError, find_setting, iter_runtime_settings};
#[cfg(any(test, fuzzing))]
pub use rewrite::ConfigDocument;
pub use rewrite::rewrite_config_file;
pub use settings::{Config, Setting};
pub use slot_metrics::SlotMetrics;
pub use storage::{ShutdownOptions, is_file_name};
pub use value_domain::ValueDomain;
