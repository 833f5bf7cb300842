//! Makes a thread repeat the wait that parking cut short. `SA_RESTART` does that for most calls, but `poll` and
//! `nanosleep` and their like would fail with `EINTR`, which a thread that handles no signal does not expect.

use libc::{REG_R8, REG_R9, REG_R10, REG_RAX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP, ucontext_t};

use super::signal::{self, Mask, bit};
use super::tasks::SystemCall;

const SYSCALL_BYTES: i64 = 2;
const SMALLEST_PAGE: i64 = 4096;
/// A thread that blocks these takes itself to be out of any signal's reach.
const COMMON_SIGNALS: Mask = bit(libc::SIGINT) | bit(libc::SIGTERM) | bit(libc::SIGALRM);

/// What repeating a call does to its timeout.
enum Delay {
    /// It ends on time, or at most a second late.
    Slight,
    Long,
}

pub fn hide_interruption(context: &mut ucontext_t, seen: Option<&SystemCall>) {
    // SAFETY: the C library's signal set begins with the kernel's.
    let blocked = unsafe { (&raw const context.uc_sigmask).cast::<Mask>().read() };
    let registers = &mut context.uc_mcontext.gregs;
    let [result, position, returns_to, stack] = [REG_RAX, REG_RIP, REG_RCX, REG_RSP].map(|r| registers[r as usize]);
    let arguments = [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9].map(|r| registers[r as usize]);
    // `syscall` leaves its return address in rcx. If one of the host's signals is due, the interruption is real.
    if result != -i64::from(libc::EINTR) || returns_to != position || signal::pending() & !blocked != 0 {
        return;
    }
    let seen = seen.filter(|call| (call.arguments, call.stack, call.position) == (arguments, stack, position));
    let Some(number) = seen.map(|call| call.number).or_else(|| number_loaded_before(position)) else { return };
    match delay(number, arguments) {
        Some(Delay::Slight) => {}
        Some(Delay::Long) if blocked & COMMON_SIGNALS == COMMON_SIGNALS => {}
        _ => return,
    }
    registers[REG_RAX as usize] = number;
    registers[REG_RIP as usize] = position - SYSCALL_BYTES;
}

/// The kernel does not tell a handler which call it interrupted, but most begin `mov eax, number; syscall`.
fn number_loaded_before(position: i64) -> Option<i64> {
    let start = usize::try_from(position - 7).ok().filter(|_| position % SMALLEST_PAGE >= 7)?;
    // SAFETY: the bytes are in the page of code that the thread is running.
    match unsafe { std::ptr::with_exposed_provenance::<[u8; 7]>(start).read() } {
        [0xb8, low, high, 0, 0, 0x0f, 0x05] => Some(u16::from_le_bytes([low, high]).into()),
        _ => None,
    }
}

/// `None` for a call that is left to fail. A wait that unblocks signals is one: it is there to be interrupted.
fn delay(number: i64, [first, second, third, fourth, fifth, sixth]: [i64; 6]) -> Option<Delay> {
    let slight_if = |slight| if slight { Delay::Slight } else { Delay::Long };
    // It is an `int`, and a negative one means no timeout.
    let milliseconds = |timeout: i64| slight_if(timeout << 32 >> 32 <= 1000);
    let timespec = |address: i64| {
        let timeout = std::ptr::with_exposed_provenance::<libc::timespec>(usize::try_from(address).unwrap_or(0));
        // SAFETY: the pointer is null, or the kernel has just read it for this very call.
        let timeout = (!timeout.is_null()).then(|| unsafe { timeout.read_unaligned() });
        slight_if(timeout.is_none_or(|timeout| (timeout.tv_sec, timeout.tv_nsec) <= (1, 0)))
    };
    let has = |flags: i64, flag: i32| flags & i64::from(flag) != 0;
    let futex_command = second & i64::from(libc::FUTEX_CMD_MASK);
    Some(match number {
        // These have no timeout, an absolute one, or one that the kernel has counted down in place.
        libc::SYS_pause | libc::SYS_select | libc::SYS_msgrcv | libc::SYS_msgsnd | libc::SYS_semop => Delay::Slight,
        libc::SYS_ppoll if fourth == 0 => Delay::Slight,
        libc::SYS_pselect6 if sixth == 0 => Delay::Slight,
        libc::SYS_nanosleep if first == second => Delay::Slight,
        libc::SYS_clock_nanosleep if third == fourth || has(second, libc::TIMER_ABSTIME) => Delay::Slight,
        libc::SYS_futex if futex_command == i64::from(libc::FUTEX_WAIT_BITSET) => Delay::Slight,

        libc::SYS_poll => milliseconds(third),
        libc::SYS_epoll_wait => milliseconds(fourth),
        libc::SYS_epoll_pwait if fifth == 0 => milliseconds(fourth),
        libc::SYS_nanosleep => timespec(first),
        libc::SYS_clock_nanosleep | libc::SYS_rt_sigtimedwait => timespec(third),
        libc::SYS_semtimedop => timespec(fourth),
        libc::SYS_futex if futex_command == i64::from(libc::FUTEX_WAIT) => timespec(fourth),
        _ => return None,
    })
}
