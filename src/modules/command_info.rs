//! Optional metadata for a module command: arity, key specifications, ACL categories and summary.

use std::ffi::c_int;

use super::abi::{ApiStatus, CStrPtr, ErrnoResult, OpaquePtr, ensure_condition};
use super::api::functions;
use super::commands::ModuleCommand;
use crate::engine::{AclCategories, FindKeys, KeyFlags, KeySearchStart, KeySpec};

functions! {
    SetCommandInfo: set_command_info,
    SetCommandACLCategories: set_command_acl_categories,
}

/// `RedisModuleCommandInfoVersion`: the struct sizes that the module was compiled with.
#[repr(C)]
struct StructSizes {
    _version: c_int,
    _history_entry: usize,
    key_spec_size: usize,
}

#[repr(C)]
struct CommandInfo<'a> {
    sizes: Option<&'a StructSizes>,
    summary: CStrPtr<'a>,
    _complexity_since_and_history: [OpaquePtr; 3],
    tips: CStrPtr<'a>,
    arity: c_int,
    /// Terminated by an entry whose `begin_search_type` is 0.
    key_specs: *const RawKeySpec<'a>,
}

#[derive(Clone, Copy)]
#[repr(C)]
union RawBeginSearch<'a> {
    index: c_int,
    keyword: KeywordSearch<'a>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct KeywordSearch<'a> {
    keyword: CStrPtr<'a>,
    start_from: c_int,
}

#[repr(C)]
struct RawKeySpec<'a> {
    _notes: CStrPtr<'a>,
    flags: u64,
    begin_search_type: c_int,
    begin_search: RawBeginSearch<'a>,
    find_keys_type: c_int,
    /// For a range: the last key, step and limit. Otherwise: the indexes of the key count and first key, and the step.
    find_keys: [c_int; 3],
}

fn leak_string(text: CStrPtr) -> &'static str {
    text.to_string_lossy().into_owned().leak()
}

impl RawKeySpec<'_> {
    fn parse(&self) -> Option<KeySpec> {
        // SAFETY: `begin_search_type` determines which union field is initialized.
        let begin_search = unsafe {
            match self.begin_search_type {
                1 => KeySearchStart::Unknown,
                2 => KeySearchStart::Index(self.begin_search.index.try_into().ok()?),
                3 => KeySearchStart::Keyword(
                    leak_string(self.begin_search.keyword.keyword),
                    self.begin_search.keyword.start_from as isize,
                ),
                _ => return None,
            }
        };
        let build_range = |last_key: c_int, step: c_int, limit: c_int| FindKeys::Range {
            last_offset: last_key as isize,
            step: step.max(1) as usize,
            limit: if limit > 1 { limit as usize } else { 0 },
        };
        let (begin_search, find_keys) = match (self.find_keys_type, self.find_keys, begin_search) {
            (0, ..) => (begin_search, build_range(0, 1, 0)),
            (1, ..) => (KeySearchStart::Unknown, build_range(0, 1, 0)),
            (2, [last_key, step, limit], _) => (begin_search, build_range(last_key, step, limit)),
            (3, [0, 1, step @ (1..)], _) => (begin_search, FindKeys::KeyNum { step: step as usize }),
            (3, [key_count_index @ (0..), first_key_index, step @ (1..)], KeySearchStart::Index(index))
                if first_key_index.checked_sub(1) == Some(key_count_index) =>
            {
                (KeySearchStart::Index(index + key_count_index as usize), FindKeys::KeyNum { step: step as usize })
            }
            _ => return None,
        };
        Some(KeySpec { begin_search, find_keys, flags: KeyFlags::from_bits_truncate(self.flags as u32) })
    }
}

impl CommandInfo<'_> {
    fn parse_key_specs(&self) -> Option<Vec<KeySpec>> {
        let size = self.sizes?.key_spec_size;
        // SAFETY: by the API contract, the entries are `size` bytes apart, up to and including the terminator.
        let get_spec = |index: usize| unsafe { self.key_specs.wrapping_byte_add(index * size).as_ref() };
        (0..)
            .map_while(|index| get_spec(index).filter(|spec| spec.begin_search_type != 0))
            .map(RawKeySpec::parse)
            .collect()
    }

    fn apply_to_command(&self, module_command: &ModuleCommand) -> ErrnoResult {
        ensure_condition(module_command.is_staged() && i8::try_from(self.arity).is_ok(), libc::EINVAL)?;
        let key_specs = self.parse_key_specs().ok_or(libc::EINVAL)?;
        let mut command = module_command.command.lock();
        if !key_specs.is_empty() {
            *command = command.keys(key_specs.leak());
        }
        if self.arity != 0 {
            command.arity = self.arity;
        }
        *command = command.tips(leak_string(self.tips)).doc("", leak_string(self.summary));
        Ok(())
    }
}

extern "C" fn set_command_info(module_command: &ModuleCommand, info: &CommandInfo) -> ApiStatus {
    info.apply_to_command(module_command).into()
}

extern "C" fn set_command_acl_categories(module_command: Option<&ModuleCommand>, names: CStrPtr) -> ApiStatus {
    let categories = names.to_string_lossy().split_whitespace().try_fold(AclCategories::NONE, |categories, name| {
        Some(categories | AclCategories::from_category_name(name.as_bytes())?)
    });
    let add_categories = |(module_command, categories): (&ModuleCommand, _)| {
        let mut command = module_command.command.lock();
        *command = command.with_acl_categories(categories);
    };
    module_command.filter(|module_command| module_command.is_staged()).zip(categories).map(add_categories).into()
}
