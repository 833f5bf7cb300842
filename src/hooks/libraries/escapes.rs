//! Tells the user of a driver whose memory vramp does not see.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use super::copies::{MANAGED, copies, copy_of};
use crate::driver::{self, Backend, Driver};
use crate::hooks::instance;
use crate::os::{self, CUDA_STEM, HIP_STEM, Library};
use crate::settings::{DRIVER, DriverChoice};

/// A `cuInit` has been seen, of a copy whose functions are all within reach.
pub static HAS_SEEN_INIT: AtomicBool = AtomicBool::new(false);

pub fn tell_of_escape(path: &Path, why: impl std::fmt::Display) {
    os::tell_user(format_args!("not in effect for {}, whose memory has no cap: {why}", path.display()));
}

/// Finds the drivers that the program has used without any hook seeing it.
pub fn tell_of_escapes() {
    let (managed, choice) = (MANAGED.try_lock().and_then(|managed| *managed), driver::chosen());
    let is_blind = !HAS_SEEN_INIT.load(Ordering::Relaxed)
        && !instance::started().is_some_and(|process| process.devices.is_in_use());
    let may_be_used = |driver: &Driver| driver.backend == Backend::Hip || (is_blind && driver.was_started());
    for copy in copies().filter(|copy| copy.account_for() && may_be_used(&copy.driver)) {
        if !managed.is_some_and(|managed| std::ptr::eq(copy, managed)) {
            tell_of_escape(&copy.path, copy.obstacle());
        } else if !copy.driver.is_hip() {
            tell_of_escape(&copy.path, "it hands out functions that vramp cannot find");
        }
    }
    for path in os::loaded::out_of_reach(&[CUDA_STEM, HIP_STEM]) {
        tell_of_escape(&path, "it was loaded by dlmopen");
    }
    for path in os::loaded::named(&[CUDA_STEM, HIP_STEM]) {
        let unseen = copies().all(|copy| copy.path != path).then(|| Library::already_loaded(&path)).flatten();
        match unseen.filter(|library| copy_of(*library).is_none()).map(Driver::of) {
            Some(Err(why)) if choice == DriverChoice::Any => tell_of_escape(&path, why),
            Some(Ok(driver)) if driver.backend.is_allowed_by(&choice) && may_be_used(&driver) => {
                tell_of_escape(&path, format_args!("it was loaded unseen; name it with {}", DRIVER.label()));
            }
            _ => {}
        }
    }
}
