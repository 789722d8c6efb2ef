//! `RedisModule_GetApi`: looks up the supported API functions by name.

use super::abi::{ApiStatus, CStrPtr, OutParam};
use super::*;

/// An API function's name, without the `RedisModule_` prefix, and its address.
pub type ApiFunction = (&'static str, *const ());

/// Defines a file's `FUNCTIONS` table. Entries after the semicolon are symbols defined in `shim.c`.
macro_rules! functions {
    ($($name:ident: $function:expr,)* $(; $($variadic:ident: $symbol:ident,)+)?) => {
        $(unsafe extern "C" { $(fn $symbol();)+ })?
        pub(super) const FUNCTIONS: &[super::api::ApiFunction] = &[
            $((stringify!($name), $function as *const ()),)*
            $($((stringify!($variadic), $symbol as *const ()),)+)?
        ];
    };
}
pub(super) use functions;

/// API functions grouped by topic, in the same order as in `docs/modules.md`.
const TOPICS: &[(&str, &[&[ApiFunction]])] = &[
    ("Loading", &[&[("GetApi", get_api as *const ())], loading::FUNCTIONS]),
    ("Memory", &[memory::FUNCTIONS]),
    ("Strings", &[strings::FUNCTIONS]),
    ("Commands", &[commands::FUNCTIONS, command_info::FUNCTIONS]),
    ("Replies", &[replies::FUNCTIONS]),
    ("Calls and replication", &[call::FUNCTIONS, call_reply::FUNCTIONS]),
    ("Keys", &[keys::FUNCTIONS]),
    ("Lists and hashes", &[collections::FUNCTIONS]),
    ("Streams", &[streams::FUNCTIONS]),
    ("Scanning", &[scan::FUNCTIONS]),
    ("Data types", &[types::FUNCTIONS, serialization::FUNCTIONS]),
    ("Defragmentation", &[defrag::FUNCTIONS]),
    ("Blocked clients", &[blocking::FUNCTIONS, blocked_on_keys::FUNCTIONS]),
    ("Threads", &[global_lock::FUNCTIONS]),
    ("The event loop", &[timers::FUNCTIONS, file_events::FUNCTIONS]),
    ("Events", &[events::FUNCTIONS, notifications::FUNCTIONS]),
    ("INFO", &[info::FUNCTIONS]),
    ("Settings", &[settings::FUNCTIONS]),
    ("ACLs", &[acl::FUNCTIONS]),
    ("Dictionaries", &[dictionary::FUNCTIONS]),
    ("The server", &[server::FUNCTIONS]),
];

/// For an unsupported function, leaves `address` unchanged, so the module's function pointer stays null.
pub extern "C" fn get_api(name: CStrPtr, address: OutParam<*const ()>) -> ApiStatus {
    let name = name.as_bytes().strip_prefix(b"RedisModule_");
    let mut all_functions = TOPICS.iter().flat_map(|(_, function_tables)| function_tables.iter().copied().flatten());
    all_functions
        .find(|(function_name, _)| name == Some(function_name.as_bytes()))
        .map(|(_, function)| address.set(*function))
        .into()
}

#[cfg(test)]
mod tests {
    use super::TOPICS;

    #[test]
    fn documentation_lists_exactly_the_supported_functions() {
        let format_row = |(topic, function_tables): &(&str, &[&[super::ApiFunction]])| {
            let names = Vec::from_iter(function_tables.iter().copied().flatten().map(|(name, _)| format!("`{name}`")));
            format!("| {topic} | {} |\n", names.join(" "))
        };
        let table = format!("| Topic | Functions |\n|---|---|\n{}\n", String::from_iter(TOPICS.iter().map(format_row)));
        assert!(include_str!("../../docs/modules.md").contains(&table), "docs/modules.md needs this table:\n{table}");
    }
}
