//! Rust's allocator for this crate. It is the C library's, except for a thread that has paused the others: one of them
//! may hold `malloc`'s lock, and retour allocates.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use linked_list_allocator::Heap;

/// retour reads all of `/proc/self/maps` into a growing string. Only the pages that are touched cost memory.
const RESERVE_BYTES: usize = 64 << 20;

/// Not parking_lot's lock, which may allocate.
static HEAP: Mutex<Heap> = Mutex::new(Heap::empty());
/// Where the reserve is, or zero. It is never unmapped, since the detours live there.
static BASE: AtomicUsize = AtomicUsize::new(0);
/// The thread that the reserve serves, or zero.
static SERVED: AtomicUsize = AtomicUsize::new(0);

fn heap() -> MutexGuard<'static, Heap> {
    HEAP.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Not a thread-local, whose first use in a library that was loaded late calls `malloc`.
fn this_thread() -> usize {
    // SAFETY: the call takes no arguments and cannot fail.
    usize::try_from(unsafe { libc::pthread_self() }).unwrap_or(usize::MAX)
}

#[inline]
fn serves_this_thread() -> bool {
    let served = SERVED.load(Ordering::Relaxed);
    served != 0 && served == this_thread()
}

#[inline]
fn is_in_reserve(block: *mut u8) -> bool {
    let base = BASE.load(Ordering::Relaxed);
    base != 0 && block.addr().wrapping_sub(base) < RESERVE_BYTES
}

/// Memory that can be allocated with no lock that another thread takes.
pub struct Reserve(());

impl Reserve {
    pub fn get() -> io::Result<Self> {
        let mut heap = heap();
        if heap.size() == 0 {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            // SAFETY: the kernel chooses the address, so no mapping is replaced.
            let base =
                unsafe { libc::mmap(null_mut(), RESERVE_BYTES, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
            if base == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            // SAFETY: the heap is empty, and the mapping is its alone for good.
            unsafe { heap.init(base.cast(), RESERVE_BYTES) };
            BASE.store(base.addr(), Ordering::Relaxed);
        }
        Ok(Self(()))
    }

    /// Serves this thread's allocations during `work`. Any thread may keep them or free them afterwards.
    pub fn serve<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Serving;
        impl Drop for Serving {
            fn drop(&mut self) {
                SERVED.store(0, Ordering::Relaxed);
            }
        }
        SERVED.store(this_thread(), Ordering::Relaxed);
        let _serving = Serving;
        work()
    }
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: each block comes from one of two sound allocators, and goes back to that one or to neither.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if serves_this_thread() {
            return heap().allocate_first_fit(layout).map_or(null_mut(), NonNull::as_ptr);
        }
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same, and a block that is not null has the layout's size.
        unsafe {
            if !serves_this_thread() {
                return System.alloc_zeroed(layout);
            }
            NonNull::new(self.alloc(layout)).inspect(|block| block.write_bytes(0, layout.size()))
        }
        .map_or(null_mut(), NonNull::as_ptr)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match (serves_this_thread(), is_in_reserve(block)) {
            // SAFETY: a block outside the reserve came from `System`, with this layout.
            (false, false) => unsafe { System.dealloc(block, layout) },
            // SAFETY: a block inside came from the heap, with this layout, and is not null.
            (true, true) => unsafe { heap().deallocate(NonNull::new_unchecked(block), layout) },
            // The few blocks that cross over are leaked, so that neither side takes the other's lock.
            _ => {}
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises a live block of that layout, and a size that is valid for its alignment.
        unsafe {
            if !serves_this_thread() && !is_in_reserve(block) {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
