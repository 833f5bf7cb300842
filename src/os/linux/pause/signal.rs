//! The signal that calls a thread to park.
//!
//! It is the one with which glibc makes every thread follow a `setuid`. glibc lets no program block it, handle it or
//! wait for it, so it reaches threads that "block all signals" and takes nothing from the host. Hence the raw calls.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{siginfo_t, ucontext_t};

use super::processor::return_from_handler;
use super::tasks::Task;

const SIGSETXID: c_int = 33;
const SA_RESTORER: c_int = 0x0400_0000;
/// Tells vramp's signals from glibc's, whose code is `SI_TKILL`.
const OUR_CODE: c_int = libc::SI_QUEUE;

/// One bit for each signal, as the kernel has it.
pub type Mask = u64;
type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
/// What a thread does when it is called, given the value that was sent.
type Answer = fn(usize, &mut ucontext_t);

static ANSWER: OnceLock<Answer> = OnceLock::new();
/// glibc's handler, or zero.
static DISPLACED: AtomicUsize = AtomicUsize::new(0);

/// The kernel's `struct sigaction`, which differs from the C library's.
#[repr(C)]
#[derive(Default)]
struct Action {
    handler: usize,
    flags: i64,
    restorer: usize,
    mask: Mask,
}

/// The kernel's `siginfo_t` for a queued signal.
#[repr(C)]
#[derive(Default)]
struct Message {
    signal: c_int,
    errno: c_int,
    code: c_int,
    padding: c_int,
    process: libc::pid_t,
    user: libc::uid_t,
    value: usize,
    rest: [u64; 12],
}

fn checked(result: i64) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Puts the handler in front of glibc's. It stays, so a signal that arrives late is harmless.
pub fn listen(answer: Answer) -> io::Result<()> {
    ANSWER.get_or_init(|| answer);
    let ours = Action {
        handler: on_signal as Handler as usize,
        flags: (libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK | SA_RESTORER).into(),
        restorer: return_from_handler as extern "C" fn() as usize,
        // A parked thread must not run the host's handlers either.
        mask: Mask::MAX,
    };
    let mut found = Action::default();
    // SAFETY: the output is a live local of the kernel's layout.
    checked(unsafe {
        libc::syscall(libc::SYS_rt_sigaction, SIGSETXID, null::<Action>(), &mut found, size_of::<Mask>())
    })?;
    if ![libc::SIG_DFL, libc::SIG_IGN, ours.handler].contains(&found.handler) {
        DISPLACED.store(found.handler, Ordering::Release);
    }
    // SAFETY: the action has the kernel's layout, and its code is never unloaded.
    checked(unsafe { libc::syscall(libc::SYS_rt_sigaction, SIGSETXID, &ours, null_mut::<Action>(), size_of::<Mask>()) })
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a message and this thread's saved context, and errno is this thread's own.
    // A displaced address is a handler of this signal, which may be given the same three arguments.
    unsafe {
        let message = &*info.cast::<Message>();
        if message.code == OUR_CODE {
            let errno = *libc::__errno_location();
            if let Some(answer) = ANSWER.get() {
                answer(message.value, &mut *context.cast::<ucontext_t>());
            }
            *libc::__errno_location() = errno;
        } else if let Some(displaced) = std::mem::transmute::<usize, Option<Handler>>(DISPLACED.load(Ordering::Acquire))
        {
            displaced(signal, info, context);
        }
    }
}

pub fn send(task: Task, value: usize) -> io::Result<()> {
    let process = std::process::id().cast_signed();
    let message = Message { signal: SIGSETXID, code: OUR_CODE, process, value, ..Message::default() };
    // SAFETY: the message is a live local of the kernel's layout and size.
    checked(unsafe { libc::syscall(libc::SYS_rt_tgsigqueueinfo, process, task.id(), SIGSETXID, &message) })
}

/// The blocked signals that wait for this thread or its process, leaving out the one that parks.
pub fn pending() -> Mask {
    let mut pending: Mask = 0;
    // SAFETY: the output is a live local of the size given.
    unsafe { libc::syscall(libc::SYS_rt_sigpending, &mut pending, size_of::<Mask>()) };
    pending & !bit(SIGSETXID)
}

pub const fn bit(signal: c_int) -> Mask {
    1 << (signal - 1)
}

/// Restores this thread's signal mask when dropped.
pub struct Blocked(Mask);

pub fn block_all() -> Blocked {
    Blocked(exchange_mask(Mask::MAX))
}

impl Drop for Blocked {
    fn drop(&mut self) {
        exchange_mask(self.0);
    }
}

fn exchange_mask(mask: Mask) -> Mask {
    let mut before: Mask = 0;
    // SAFETY: both masks are live locals of the size given.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, &mut before, size_of::<Mask>()) };
    before
}
