//! The simulator's control keys. `docs/internals/simulator.md` lists them.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};

use vramp::os::{self, Library, launch};
use vramp::settings::DRIVER;

pub const ALWAYS: usize = usize::MAX;

type Set = unsafe extern "C" fn(*const c_char, usize) -> i32;
type Get = unsafe extern "C" fn(*const c_char) -> usize;

/// Whether the suite is being run for HIP.
pub fn is_hip() -> bool {
    std::env::var(DRIVER.variable)
        .is_ok_and(|driver| driver.rsplit(['/', '\\']).next().is_some_and(|name| name.contains("hip")))
}

pub struct Simulator {
    set: Set,
    get: Get,
}

impl Simulator {
    pub fn load() -> Self {
        let (file, name) = match is_hip() {
            true => (os::HIP_SIMULATOR_LIBRARY, os::HIP_LIBRARIES[0]),
            false => (os::SIMULATOR_LIBRARY, os::CUDA_LIBRARY),
        };
        let path = launch::under_name(&std::env::current_exe().unwrap().with_file_name(file), name);
        let library = Library::open(path.unwrap()).unwrap();
        let [set, get] = ["vramp_sim_set", "vramp_sim_get"].map(|name| library.address_of(name).unwrap());
        // SAFETY: these are the two functions' signatures.
        unsafe { Self { set: std::mem::transmute::<usize, Set>(set), get: std::mem::transmute::<usize, Get>(get) } }
    }

    pub fn set(&self, key: &str, value: usize) {
        let text = CString::new(key).unwrap();
        // SAFETY: the key is a live C string.
        assert_eq!(unsafe { (self.set)(text.as_ptr(), value) }, 0, "{key}");
    }

    /// Runs `trial` once for each driver call that follows its call of `arm`, and fails that one.
    pub fn fail_each_call(&self, trial: impl Fn(&dyn Fn())) {
        for call in 1.. {
            let injected = self.get("injected");
            trial(&|| self.set("fail_call", call));
            if self.get("injected") == injected {
                return assert!(call > 1, "the trial made no driver call");
            }
        }
    }

    pub fn get(&self, key: &str) -> usize {
        let text = CString::new(key).unwrap();
        // SAFETY: the key is a live C string.
        let value = unsafe { (self.get)(text.as_ptr()) };
        assert_ne!(value, usize::MAX, "{key}");
        value
    }
}
