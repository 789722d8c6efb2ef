//! The module event loop API: file descriptors that modules register, and one-shot callbacks from other threads.
//!
//! The event loop handler only records that a descriptor is ready. The module is called later in the same tick, when
//! the engine is accessible.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::RawFd;

use super::abi::{ApiStatus, ErrnoResult, NonPoisoningMutex, OpaquePtr, ensure_condition};
use super::api::functions;
use super::global_lock::{get_running_module, run_with_server_access, with_server};
use super::job_queue;
use super::loading::Module;
use crate::engine::Context;
use crate::event_loop::Interest;

functions! {
    EventLoopAdd: event_loop_add,
    EventLoopDel: event_loop_del,
    EventLoopAddOneShot: event_loop_add_one_shot,
}

type FileEventCallback = extern "C" fn(RawFd, OpaquePtr, c_int);

#[derive(Clone, Copy)]
struct FileEvent {
    module: Option<&'static Module>,
    callback: FileEventCallback,
    user_data: OpaquePtr,
    is_ready: bool,
}

/// Keyed by descriptor and direction. The module API uses the same direction bits as [`Interest`].
static FILE_EVENTS: NonPoisoningMutex<BTreeMap<(RawFd, u8), FileEvent>> = NonPoisoningMutex::new(BTreeMap::new());

/// Schedules the module callback for `fd`, which is ready in `direction`.
pub fn handle_descriptor_ready(fd: RawFd, direction: Interest) {
    let key = (fd, direction.bits());
    if FILE_EVENTS.lock().get_mut(&key).is_some_and(|event| !std::mem::replace(&mut event.is_ready, true)) {
        job_queue::submit_job(move |cx| {
            // An earlier callback may have removed or replaced the registration.
            let event = FILE_EVENTS.lock().get_mut(&key).and_then(|it| std::mem::take(&mut it.is_ready).then_some(*it));
            event.inspect(|event| {
                run_with_server_access(cx, event.module, || (event.callback)(fd, event.user_data, key.1.into()))
            });
        });
    }
}

fn parse_event_mask(fd: RawFd, mask: c_int) -> ErrnoResult<Interest> {
    ensure_condition(fd >= 0, libc::ERANGE)?;
    u8::try_from(mask).ok().and_then(Interest::from_bits).ok_or(libc::EINVAL)
}

extern "C" fn event_loop_add(
    fd: RawFd,
    mask: c_int,
    callback: Option<FileEventCallback>,
    user_data: OpaquePtr,
) -> ApiStatus {
    let result = parse_event_mask(fd, mask).and_then(|directions| {
        let event = FileEvent {
            module: get_running_module(),
            callback: callback.ok_or(libc::EINVAL)?,
            user_data,
            is_ready: false,
        };
        for direction in directions {
            let register_result = with_server(|cx| cx.host.register_module_fd(fd, direction)).ok_or(libc::EPERM)?;
            register_result.map_err(|error| error.raw_os_error().unwrap_or(libc::EINVAL))?;
            FILE_EVENTS.lock().insert((fd, direction.bits()), event);
        }
        // Both directions of a descriptor share one user data pointer.
        FILE_EVENTS.lock().range_mut((fd, 0)..=(fd, u8::MAX)).for_each(|(_, event)| event.user_data = user_data);
        Ok(())
    });
    result.into()
}

fn remove_file_events(cx: &mut Context, should_remove: impl Fn(RawFd, Interest, &FileEvent) -> bool) {
    FILE_EVENTS.lock().retain(|&(fd, bits), event| {
        let direction = Interest::from_bits_retain(bits);
        should_remove(fd, direction, event).then(|| cx.host.unregister_module_fd(fd, direction)).is_none()
    });
}

extern "C" fn event_loop_del(fd: RawFd, mask: c_int) -> ApiStatus {
    let result = parse_event_mask(fd, mask).and_then(|directions| {
        with_server(|cx| {
            remove_file_events(cx, |event_fd, direction, _| event_fd == fd && directions.contains(direction))
        })
        .ok_or(libc::EPERM)
    });
    result.into()
}

pub fn remove_module_file_events(cx: &mut Context, module: &Module) {
    remove_file_events(cx, |_, _, event| module.is_same_as(event.module));
}

extern "C" fn event_loop_add_one_shot(callback: Option<extern "C" fn(OpaquePtr)>, user_data: OpaquePtr) -> ApiStatus {
    let module = get_running_module();
    let schedule_callback = |callback: extern "C" fn(OpaquePtr)| {
        job_queue::submit_job(move |cx| {
            _ = module.is_none_or(Module::is_loaded).then(|| run_with_server_access(cx, module, || callback(user_data)))
        });
    };
    callback.map(schedule_callback).ok_or(libc::EINVAL).into()
}
