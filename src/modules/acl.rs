//! The module API for ACL users and ACL categories.

use std::ffi::c_int;
use std::rc::Rc;

use super::abi::{ApiStatus, CStrPtr, ErrnoResult, NonPoisoningMutex, ensure_condition};
use super::api::functions;
use super::context::ModuleContext;
use super::global_lock::with_server;
use super::loading::Module;
use super::strings::ModuleStr;
use crate::engine::{AclCategories, Engine, KeyFlags, User};

functions! {
    GetModuleUserFromUserName: get_module_user_from_user_name,
    FreeModuleUser: free_module_user,
    SetContextUser: set_context_user,
    ACLCheckKeyPermissions: acl_check_key_permissions,
    AddACLCategory: add_acl_category,
}

/// `RedisModuleUser`. It holds only the name, so that each use sees the user's current permissions.
#[derive(Clone)]
pub struct ModuleUser {
    name: Box<[u8]>,
}

/// The categories that modules have added, each with the module that added it last.
static CATEGORY_OWNERS: NonPoisoningMutex<Vec<(AclCategories, &'static Module)>> = NonPoisoningMutex::new(Vec::new());

impl ModuleUser {
    /// Returns `None` if the user has been deleted.
    pub fn find_user(&self, engine: &Engine) -> Option<Rc<User>> {
        engine.admission.users().get(&self.name).cloned()
    }
}

extern "C" fn get_module_user_from_user_name(name: ModuleStr) -> Option<Box<ModuleUser>> {
    let user = ModuleUser { name: name.as_bytes().into() };
    with_server(|cx| user.find_user(cx.engine).is_some())?.then(|| Box::new(user))
}

extern "C" fn free_module_user(user: Option<Box<ModuleUser>>) -> ApiStatus {
    drop(user);
    ApiStatus::Ok
}

extern "C" fn set_context_user(ctx: &ModuleContext, user: Option<&ModuleUser>) {
    ctx.user.replace(user.cloned());
}

extern "C" fn acl_check_key_permissions(user: &ModuleUser, key: ModuleStr, flags: c_int) -> ApiStatus {
    const ACCESS_FLAGS: KeyFlags = KeyFlags::parse("access update insert delete");
    let flags = KeyFlags::from_bits(flags.cast_unsigned()).filter(|&flags| ACCESS_FLAGS.contains(flags));
    let result = flags.ok_or(libc::EINVAL).and_then(|flags| {
        let is_allowed = with_server(|cx| Some(user.find_user(cx.engine)?.allows_key(key.as_bytes(), flags)));
        ensure_condition(is_allowed.flatten() == Some(true), libc::EACCES)
    });
    result.into()
}

/// ACL rules may refer to a category, so it outlives its module. Another module instance can then add it again.
fn add_category(ctx: &ModuleContext, name: &str) -> ErrnoResult {
    let module = ctx.loading_module().ok_or(libc::EINVAL)?;
    let is_valid_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    ensure_condition(!name.is_empty() && name.bytes().all(is_valid_byte), libc::EINVAL)?;
    ensure_condition(!name.eq_ignore_ascii_case("all"), libc::EBUSY)?;
    let mut owners = CATEGORY_OWNERS.lock();
    match AclCategories::from_category_name(name.as_bytes()) {
        Some(existing_category) => {
            let entry =
                owners.iter_mut().find(|(category, owner)| *category == existing_category && !owner.is_loaded());
            entry.ok_or(libc::EBUSY)?.1 = module;
        }
        None => owners.push((AclCategories::add_module_category(name).ok_or(libc::ENOMEM)?, module)),
    }
    Ok(())
}

extern "C" fn add_acl_category(ctx: &ModuleContext, name: CStrPtr) -> ApiStatus {
    add_category(ctx, &name.to_string_lossy()).into()
}
