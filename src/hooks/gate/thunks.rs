//! Hooks for functions whose signatures vramp need not know.
//!
//! The driver takes only integers and pointers, and a caller clears up its own arguments. So a function that takes more
//! words than any of them, and passes them all on, can stand in for each.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use seq_macro::seq;

use super::launches;
use super::roles::{self, IN_OUTSIDERS, Role};
use crate::cuda::driver_room::with_room;
use crate::cuda::{Answer, gated, stand_ins};
use crate::driver::{Code, CudaGraph, CudaGraphExec, Driver, MemoryHandle};
use crate::hooks::instance;
use crate::hooks::patch::Hook;
use crate::os::{self, Library};
use crate::process::Process;
use crate::{gate, poison};

const TWINS: [&str; 2] = ["_ptsz", "_ptds"];
/// Enough for a loader, the driver behind it and one more copy.
const MOST_THUNKS: usize = 512;

type Words = [usize; 16];

struct Slot {
    original: AtomicUsize,
    role: Role,
}

static SLOTS: [OnceLock<Slot>; MOST_THUNKS] = [const { OnceLock::new() }; _];

seq!(N in 0..16 {
    /// Some outsiders return a pointer.
    type Wide = unsafe extern "C" fn(#(usize,)*) -> usize;

    #[allow(clippy::too_many_arguments)]
    unsafe extern "C" fn thunk<const INDEX: usize>(#(word~N: usize,)*) -> usize {
        // SAFETY: the words are the caller's.
        unsafe { enter(INDEX, [#(word~N,)*]) }
    }

    /// # Safety
    /// The words must be arguments for the slot's function.
    unsafe fn forward(slot: &Slot, words: Words) -> usize {
        // SAFETY: the slot holds a function that stays loaded, and it ignores the words that it does not take.
        unsafe { std::mem::transmute::<usize, Wide>(slot.original.load(Ordering::Acquire))(#(words[N],)*) }
    }
});

static THUNKS: [Wide; MOST_THUNKS] = seq!(N in 0..512 { [#(thunk::<N>,)*] });

/// # Safety
/// As for `forward`.
#[inline(never)]
unsafe fn enter(index: usize, words: Words) -> usize {
    let Some(slot) = SLOTS[index].get() else { return Code::UNKNOWN.0 as usize };
    // SAFETY: the words are the caller's, but for a handle that is replaced by the driver's own.
    let call = |words| unsafe { forward(slot, words) };
    if let Role::Bypasses(who) = slot.role {
        gate::note_bypass(|| format!("the program uses {who}, which reaches them unseen"));
    }
    let Some(process) = instance::started() else { return call(words) };
    match slot.role {
        // These may return anything, so they are called whatever happens.
        Role::Bypasses(_) => drop(poison::contain(|| drop(process.devices.pass()))),
        Role::Exposes { address, size } => {
            _ = poison::contain(|| {
                gated::expose(&process.devices, words[address]..words[address].saturating_add(words[size]))
            });
        }
        role => {
            #[allow(clippy::cast_possible_truncation, reason = "the driver returns 32 bits")]
            let call = |words| Code(call(words) as u32);
            // SAFETY: the words are those of a function with this role.
            return poison::contain(|| unsafe { play(process, role, words, &call) }).unwrap_or(Code::UNKNOWN).0
                as usize;
        }
    }
    call(words)
}

/// # Safety
/// The words must be arguments for a function with this role.
#[inline(always)]
unsafe fn play(process: &Process, role: Role, mut words: Words, call: &impl Fn(Words) -> Code) -> Code {
    let (devices, launches) = (&*process.devices, &process.launches);
    match role {
        Role::NeedsRoom => return with_room(devices, || call(words)),
        Role::MakesGraph | Role::UpdatesGraph => {
            let code = with_room(devices, || gated::pass(devices, || call(words)));
            // A graph is read when it is made, since it may be long gone by the time that anything spills.
            if code.succeeded() && role == Role::MakesGraph {
                // SAFETY: the driver has just written it.
                launches.note_graph(unsafe { (words[0] as *const CudaGraphExec).read() }, CudaGraph(words[1]));
            } else if code.succeeded() && devices.gate.has_memory_away() {
                launches.note_graph(CudaGraphExec(words[0]), CudaGraph(words[1]));
            }
            return code;
        }
        Role::DestroysGraph => launches.forget_graph(CudaGraphExec(words[0])),
        Role::UnloadsKernels => return launches.unloading(|| call(words)),
        Role::ExposesPage { handle } => match stand_ins::expose(devices, MemoryHandle(words[handle])) {
            Answer::Served(real) => words[handle] = real.0,
            Answer::Refused(code) => return code,
            Answer::Forward => {}
        },
        _ => return gated::pass(devices, || call(words)),
    }
    call(words)
}

fn hook(library: Library, name: &'static str, role: Role) -> Option<Hook<'static>> {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let original = AtomicUsize::new(library.address_of(name)?);
    let index = COUNT.fetch_add(1, Ordering::Relaxed);
    let Some(slot) = SLOTS.get(index) else {
        gate::note_bypass(|| "too many copies of the driver are loaded".into());
        return None;
    };
    // SAFETY: the library stays loaded, and a thunk can stand in for any of these functions.
    Some(unsafe {
        Hook::of_address(name, &slot.get_or_init(|| Slot { original, role }).original, THUNKS[index] as usize)
    })
}

/// Adds the gate's hooks to a driver's others, which pass the gate themselves.
pub fn hooks<'a>(driver: &'a Driver, all: &mut Vec<Hook<'a>>) {
    all.extend(launches::hooks(&driver.table));
    let names = driver.library.address_of("cuInit").map(os::loaded::names_beside).unwrap_or_default();
    // A linker may store one name as the end of another, but none of the driver's ends in another.
    let names: BTreeSet<_> = names.into_iter().filter(|name| name.starts_with("cu")).collect();
    let twinned: BTreeSet<_> =
        names.iter().filter_map(|name| TWINS.iter().find_map(|twin| name.strip_suffix(twin))).collect();
    if !twinned.contains("cuLaunchKernel") {
        gate::note_bypass(|| "the driver's functions cannot be listed".into());
    }
    // SAFETY: each is given only to a hook on the function that it already leads to.
    let (own_calls, taken) = (unsafe { driver.table.targets() }, all.iter().map(Hook::name).collect::<BTreeSet<_>>());
    for name in names.difference(&taken) {
        let has_twin = twinned.contains(name) || TWINS.iter().any(|twin| name.ends_with(twin));
        let Some(hook) = roles::in_driver(name, has_twin).and_then(|role| hook(driver.library, name, role)) else {
            continue;
        };
        // vramp's own calls of the function must go round the hook too.
        all.extend(own_calls.iter().filter(|(own, _)| own == name).map(|(_, target)| hook.also_for(target)));
        all.push(hook);
    }
}

/// A library answers for the functions of those that it needs too, which have hooks of their own.
pub fn outsider_hooks(library: Library) -> Vec<Hook<'static>> {
    static HOOKED: parking_lot::Mutex<BTreeSet<usize>> = parking_lot::Mutex::new(BTreeSet::new());
    let is_new = |name: &str| library.address_of(name).is_some_and(|address| HOOKED.lock().insert(address));
    IN_OUTSIDERS.iter().filter(|(name, _)| is_new(name)).filter_map(|(name, role)| hook(library, name, *role)).collect()
}
