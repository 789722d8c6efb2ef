//! The commands and categories of Redis 8.12, its bundled modules and Valkey 9.2 that ternkv does not implement.
//!
//! ACL rules may name them, so that the ACL files of those servers load unchanged. Any other unknown name is an error.

const COMMANDS: &str = "\
    backup backup|abort backup|cleanup backup|help backup|list backup|seal backup|start \
    backup|status bless bless|clear bless|get bless|scan bless|set clusterscan \
    cluster|cancelslotmigrations cluster|flushslot cluster|getslotmigrations cluster|migrateslots cluster|migration \
    cluster|slot-stats cluster|syncslots commandlog commandlog|get commandlog|help commandlog|len commandlog|reset \
    himport himport|discard himport|discardall himport|prepare himport|set hotkeys hotkeys|get hotkeys|help \
    hotkeys|reset hotkeys|start hotkeys|stop \
    saddex sdiffcard sexpire sexpireat sexpiretime spersist spexpire \
    spexpireat spexpiretime spttl sttl sunioncard trimslots vadd vcard vdim vemb vgetattr vinfo vismember vlinks \
    vrandmember vrange vrem vsetattr vsim";

/// The command name prefixes of the bundled modules, without the dot.
const MODULE_PREFIXES: &str = "json ft _ft search bf cf cms topk tdigest ts timeseries";

const CATEGORIES: &str = "ratelimit json search bloom cuckoo cms topk tdigest timeseries";

fn find_name(list: &'static str, name: &[u8]) -> Option<&'static str> {
    list.split(' ').find(|listed_name| name.eq_ignore_ascii_case(listed_name.as_bytes()))
}

/// Returns `name` in lowercase if it is an unsupported command or subcommand.
pub(super) fn find_command(name: &[u8]) -> Option<String> {
    let lowercase_name = str::from_utf8(name).ok()?.to_ascii_lowercase();
    let is_valid_name = |rest: &str| rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_|".contains(&byte));
    let is_module_command = lowercase_name.split_once('.').is_some_and(|(prefix, rest)| {
        find_name(MODULE_PREFIXES, prefix.as_bytes()).is_some() && !rest.is_empty() && is_valid_name(rest)
    });
    (is_module_command || find_name(COMMANDS, name).is_some()).then_some(lowercase_name)
}

/// Returns `name` in lowercase if it is an unsupported category.
pub(super) fn find_category(name: &[u8]) -> Option<&'static str> {
    find_name(CATEGORIES, name)
}
