//! Sets how the shared library is linked.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");

    if env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // The name lets a preloaded, a linked and a late-loaded copy resolve to one instance.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libvramp.so");
        // The driver's code jumps into this library for good, so it must never be unloaded.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
        // Unlike `.init_array`, this leaves out the programs that link the crate statically.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-init,vramp_on_load");
        if env::var("CARGO_CFG_TARGET_ARCH").as_deref() == Ok("x86_64") {
            // Only this library's own calls go there. The function says why.
            println!("cargo::rustc-cdylib-link-arg=-Wl,--defsym=mmap=vramp_map_without_replacing");
        }
    }
}
