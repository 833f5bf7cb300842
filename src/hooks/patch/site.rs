//! A function to rewrite, and who may be running it.

use std::sync::atomic::AtomicUsize;

use crate::error::{Error, ErrorKind};

/// Who may be running the code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Callers {
    /// The library is still being loaded.
    Nobody,
    AnyThread,
}

/// One function to rewrite.
pub struct Site {
    pub name: &'static str,
    pub entry: usize,
    /// Where the rewritten entry jumps. It starts at the trampoline, which runs the function's own code.
    pub route: &'static AtomicUsize,
}

impl Site {
    /// Code that jumps where `route` says. It uses only a register that no call passes anything in.
    pub fn relay(&self) -> Vec<u8> {
        let address = self.route.as_ptr().expose_provenance().to_le_bytes();
        if cfg!(target_arch = "x86_64") {
            // mov rax, address; jmp [rax]
            [&[0x48, 0xb8], &address[..], &[0xff, 0x20]].concat()
        } else {
            // ldr x16, address; ldr x16, [x16]; br x16; nop
            [[0x5800_0090_u32, 0xf940_0210, 0xd61f_0200, 0xd503_201f].map(u32::to_le_bytes).as_flattened(), &address]
                .concat()
        }
    }

    pub fn refusal(&self, why: impl std::fmt::Display) -> Error {
        ErrorKind::Unsupported.because(format!("{} cannot be detoured: {why}", self.name))
    }
}
