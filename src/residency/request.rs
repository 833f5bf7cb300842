//! Serves one request: tries it, meets the need that it returns, and tries again.
//!
//! It fails only when nothing more can be done. A wait has a time limit where giving it up leaves another way.

use std::time::Duration;

use super::clients::{Asker, Clients};
use super::lock::Locked;
use super::mapping::host_kind;
use super::mover::in_callback;
use super::need::{Claim, Failure, Need, Shortfall};
use super::owners::OwnerId;
use super::reclaim::{Step, Terms};
use super::victims::{Callbacks, Reach, Victims};
use super::waiting::{LONG_WAIT, Patience};
use crate::driver::DriverError;
use crate::size::{Bytes, MIB};
use crate::timeline::{Marks, Progress};
use crate::turns::Taking;

/// After this many waits, faults on other threads miss sooner than take what the request frees.
const WAITS_BEFORE_STARVING: usize = 8;
/// How often a driver that refuses to unmap or release is asked again.
const RETRIES: usize = 8;
/// What is released, a round at a time, to a driver that keeps answering "not ready".
const OFFERINGS: [usize; 5] = [64 * MIB, 128 * MIB, 256 * MIB, 512 * MIB, 1024 * MIB];

#[derive(Clone, Copy, Debug)]
pub enum Requester {
    /// A hooked call, whose caller may hold locks that a callback needs.
    Hook {
        asker: Asker,
        can_follow: bool,
    },
    Api,
    /// vramp's own thread, which runs none of the program's page-out callbacks.
    Background,
    /// It may take only from lower ranks and from its own extents above `end`. It misses sooner than eat into the
    /// headroom.
    Fault {
        owner: OwnerId,
        end: usize,
    },
}

impl Requester {
    /// A hooked call that is not in any stream's order.
    pub const UNORDERED_HOOK: Self = Self::Hook { asker: Asker { queue: None, graph: None }, can_follow: false };

    fn terms(self, patience: Patience) -> Terms {
        let everywhere = Terms { patience, ..Terms::quietly(Reach::Everywhere) };
        match self {
            Self::Hook { asker, .. } => {
                Terms { asker, callbacks: [Callbacks::None, Callbacks::SafeInHooks], ..everywhere }
            }
            Self::Api => Terms { callbacks: [Callbacks::All; 2], ..everywhere },
            Self::Background => everywhere,
            Self::Fault { owner, end } => {
                Terms { reach: Reach::Below { owner, own_from: end }, callbacks: [Callbacks::All; 2], ..everywhere }
            }
        }
    }
}

struct Request {
    requester: Requester,
    claim: Claim,
    /// One that has somewhere else to go fails sooner than eat into the headroom.
    spares_headroom: bool,
    /// For the next wait.
    patience: Patience,
    /// For a wait that is its last hope.
    most_patience: Patience,
    waits: usize,
    retries: usize,
    offerings: usize,
    has_waited_for_fragments: bool,
    host_pages_made: usize,
    /// Its place among the programs that take turns, once it has asked them for room.
    taking: Option<Taking>,
    has_asked_in_vain: bool,
}

impl Request {
    fn is_fault(&self) -> bool {
        matches!(self.requester, Requester::Fault { .. })
    }

    fn is_starving(&self) -> bool {
        self.waits > WAITS_BEFORE_STARVING
    }

    /// Says whether it had any patience left to turn to.
    fn turn_patient(&mut self) -> bool {
        self.claim.can_wait = true;
        std::mem::replace(&mut self.patience, self.most_patience) != self.most_patience
    }
}

impl<C: Clients> Locked<'_, C> {
    /// Tries `attempt` until it succeeds or nothing more can be done for it.
    pub fn persist<T>(
        &mut self,
        requester: Requester,
        attempt: impl FnMut(&mut Self, Claim) -> Result<T, Need>,
    ) -> Result<T, Failure> {
        self.persist_within(requester, matches!(requester, Requester::Fault { .. }), attempt)
    }

    /// One that has somewhere else to go `spares_headroom`, and fails sooner than eat into it.
    pub fn persist_within<T>(
        &mut self,
        requester: Requester,
        spares_headroom: bool,
        mut attempt: impl FnMut(&mut Self, Claim) -> Result<T, Need>,
    ) -> Result<T, Failure> {
        let most_patience = match requester {
            Requester::Fault { .. } | Requester::Background => Patience::Limited,
            // The bare driver refuses this one at once, and a program may count on that before it lets the work end.
            Requester::Hook { can_follow: false, .. } if self.residency.owners.is_empty() => Patience::Long,
            Requester::Hook { .. } | Requester::Api => Patience::Endless,
        };
        let mut value = None;
        let mut keep = |state: &mut Self, claim| attempt(state, claim).map(|made| value = Some(made));
        self.serve(requester, spares_headroom, most_patience, &mut keep)?;
        Ok(value.expect("the last attempt succeeded"))
    }

    /// Makes room for as many of `bytes` as it can. With none, it reclaims down to the cap and the headroom.
    pub fn reclaim_towards(&mut self, requester: Requester, bytes: usize) {
        let _ = self.reclaim_within(requester, false, bytes);
    }

    /// Likewise, with `spares_headroom` as in `persist_within`.
    pub fn reclaim_within(&mut self, requester: Requester, spares_headroom: bool, bytes: usize) -> Result<(), Failure> {
        self.serve(requester, spares_headroom, Patience::Limited, &mut |state, claim| {
            state.residency.make_room(bytes, claim).map_err(|need| match need {
                Need::Memory(shortfall) => Need::Memory(Shortfall { required: 0, ..shortfall }),
                other => other,
            })
        })
    }

    fn serve(
        &mut self,
        requester: Requester,
        spares_headroom: bool,
        most_patience: Patience,
        attempt: &mut dyn FnMut(&mut Self, Claim) -> Result<(), Need>,
    ) -> Result<(), Failure> {
        let (queue, can_follow) = if let Requester::Hook { asker, can_follow } = requester {
            (asker.queue, can_follow)
        } else {
            (None, false)
        };
        let mut request = Request {
            requester,
            claim: Claim { queue, can_follow, keep_headroom: true, can_wait: true, may_spill: false },
            spares_headroom,
            patience: Patience::Limited,
            most_patience,
            waits: 0,
            retries: 0,
            offerings: 0,
            has_waited_for_fragments: false,
            host_pages_made: 0,
            taking: None,
            has_asked_in_vain: false,
        };
        let maps_before = self.residency.mappings.counts.maps;
        let outcome = loop {
            if !matches!(requester, Requester::Background)
                && let Err(failure) = self.rouse()
            {
                break Err(failure);
            }
            if !self.residency.is_awake() {
                break Err(Failure::Asleep);
            }
            if request.is_fault() && !request.is_starving() && self.residency.starving > 0 {
                break Err(Failure::Busy);
            }
            let Err(need) = attempt(self, request.claim) else { break Ok(()) };
            let is_starving = usize::from(request.is_starving());
            self.residency.starving += is_starving;
            let met = self.meet(&mut request, need);
            self.residency.starving -= is_starving;
            if let Err(failure) = met {
                break Err(failure);
            }
        };
        let table = &mut self.residency;
        table.pool.spoken_for -= request.host_pages_made;
        table.mapping_is_stuck &= outcome.is_err() || table.mappings.counts.maps == maps_before;
        if request.host_pages_made > 0 {
            table.release_pool()
        } else {
            table.release_pool_if_any()
        }
        self.note_change();
        outcome
    }

    fn meet(&mut self, request: &mut Request, need: Need) -> Result<(), Failure> {
        match need {
            Need::Memory(shortfall) => self.find_memory(request, shortfall),
            Need::HostPages(sizes) => self.make_host_pages(request, &sizes),
            Need::Completion(marks) => self.await_completion(request, &marks),
            Need::Readiness(error) => self.offer(request, error),
            Need::Hopeless(failure) => Err(failure),
        }
    }

    fn await_completion(&mut self, request: &mut Request, marks: &Marks) -> Result<(), Failure> {
        // With the work done, it is the driver that will not let the memory go.
        let is_done = self.residency.timeline.all_precede(marks, None);
        *if is_done { &mut request.retries } else { &mut request.waits } += 1;
        let may_go_on = if is_done { request.retries <= RETRIES } else { self.wait(marks, request.patience) };
        if may_go_on || std::mem::take(&mut request.claim.can_wait) || (!is_done && request.turn_patient()) {
            return Ok(());
        }
        Err(Failure::Busy)
    }

    fn find_memory(&mut self, request: &mut Request, mut shortfall: Shortfall) -> Result<(), Failure> {
        if request.is_fault() {
            shortfall.required = shortfall.wanted;
        }
        if self.ask_neighbours(request, shortfall)?
            || self.reclaim(request, shortfall)? > 0
            || self.await_page_outs(request)?
        {
            return Ok(());
        }
        if !request.spares_headroom && std::mem::take(&mut request.claim.keep_headroom) {
            return Ok(());
        }
        if request.claim.can_wait {
            return if self.await_fragments(request) { Ok(()) } else { Err(Failure::NoRoom) };
        }
        let pending = self.residency.retired_marks();
        match self.residency.timeline.progress(&pending) {
            Progress::Done if !pending.is_empty() && request.retries == 0 => {
                request.claim.can_wait = true;
                Ok(())
            }
            Progress::Running | Progress::RunningBehindLaterWork if request.turn_patient() => Ok(()),
            _ => Err(Failure::Busy),
        }
    }

    /// Other programs give way before this one loses anything but idle memory. Says whether there is more room now.
    fn ask_neighbours(
        &mut self,
        request: &mut Request,
        Shortfall { required, wanted }: Shortfall,
    ) -> Result<bool, Failure> {
        let is_last_hope = required > 0 && !request.spares_headroom;
        let is_barred = request.has_asked_in_vain || matches!(request.requester, Requester::Background);
        if is_barred || !self.residency.may_borrow(is_last_hope) {
            return Ok(false);
        }
        let has_more = self.take(Step::IDLE, request.requester.terms(request.most_patience), wanted)? > 0
            || self.borrow_more(&mut request.taking, wanted);
        request.has_asked_in_vain = !has_more;
        Ok(has_more)
    }

    /// Takes from the cheapest step that has anything, and says how much. The next attempt then measures the shortfall
    /// afresh. A request that cannot fit takes nothing.
    fn reclaim(&mut self, request: &mut Request, Shortfall { required, wanted }: Shortfall) -> Result<usize, Failure> {
        let terms = request.requester.terms(request.most_patience);
        // The last sleep's copy may be what leaves no room to spill. Unlocking it waits for the whole device.
        let is_background = matches!(request.requester, Requester::Background);
        if is_background && self.residency.paging.is_on && self.residency.host.budget.room() < wanted {
            self.drop_unused_store();
        }
        let spares_passes = required == 0 || request.is_fault();
        let is_open = |step: &Step| match step {
            Step::GraphsInPass => !spares_passes,
            // What has somewhere else to go does not push the program's pages out.
            Step::Spill => !request.spares_headroom,
            _ => true,
        };
        let steps: Vec<_> = Step::ALL.iter().copied().filter(is_open).collect();
        while self.available(&steps, terms, required) >= required {
            for step in &steps {
                let bytes = if *step == Step::GraphsInPass { required } else { wanted };
                if let freed @ 1.. = self.take(&[*step], terms, bytes)? {
                    tracing::debug!(required = %Bytes(required), wanted = %Bytes(wanted), freed = %Bytes(freed), "reclaimed");
                    return Ok(freed);
                }
            }
            // Extents that were used during their callbacks have stayed, but may go the next time.
            if self.available(&[Step::LastResort], terms, 1) == 0 {
                break;
            }
            request.waits += 1;
        }
        Ok(0)
    }

    /// Extents whose callbacks another thread is running are on their way, though nobody can choose them.
    /// Says whether there were any.
    fn await_page_outs(&mut self, request: &mut Request) -> Result<bool, Failure> {
        let terms = request.requester.terms(request.most_patience);
        let leaving = |state: &Self, callbacks| {
            let owners = state.residency.within_reach(Victims { reach: Reach::Everywhere, callbacks });
            owners.flat_map(|(id, _)| state.residency.extents_of(id)).filter(|(_, extent)| extent.is_leaving).count()
        };
        let before = leaving(self, Callbacks::All);
        if before == 0 || in_callback() || matches!(request.requester, Requester::Background) {
            return Ok(false);
        }
        // A callback that this thread may not run may be waiting for a lock that it holds.
        let is_safe = leaving(self, terms.callbacks[1]) == before && request.most_patience == Patience::Endless;
        request.waits += 1;
        match self.wait_until(if is_safe { Duration::MAX } else { LONG_WAIT }, |state| {
            leaving(state, Callbacks::All) != before
        }) {
            true => Ok(true),
            false => Err(if request.is_fault() { Failure::Busy } else { Failure::StuckCallback }),
        }
    }

    /// Waits once for frees of less than a page, which only their own stream can use until then. They may not suffice.
    fn await_fragments(&mut self, request: &mut Request) -> bool {
        let pending = self.clients.pending_frees(request.claim.queue);
        let is_worth_it = matches!(request.requester, Requester::Hook { .. }) && !pending.is_empty();
        is_worth_it
            && !std::mem::replace(&mut request.has_waited_for_fragments, true)
            && self.wait(&pending, Patience::Limited)
    }

    fn make_host_pages(&mut self, request: &mut Request, sizes: &[usize]) -> Result<(), Failure> {
        let (host, device, bytes) =
            (self.residency.host.clone(), self.residency.arena.device, sizes.iter().sum::<usize>());
        self.residency.pool.spoken_for += bytes;
        request.host_pages_made += bytes;
        let mut made = Vec::new();
        let outcome = self.unlocked(|| {
            sizes.iter().try_for_each(|size| host.make_page(device, host_kind(*size)).map(|place| made.push(place)))
        });
        for (place, size) in made.into_iter().zip(sizes) {
            let id = self.residency.extents.add(host_kind(*size), place);
            self.residency.pool_extent(id);
        }
        outcome
    }

    /// Returns some memory to a driver that is "not ready", and fails if neither that nor waiting can have helped.
    fn offer(&mut self, request: &mut Request, error: DriverError) -> Result<(), Failure> {
        if let Some(&bytes) = OFFERINGS.get(request.offerings).filter(|_| !self.residency.mapping_is_stuck) {
            let mut freed = 0;
            while freed < bytes
                && let Ok(more @ 1..) = self.reclaim(request, Shortfall { required: 0, wanted: bytes - freed })
            {
                freed += more;
            }
            let pending = self.residency.retired_marks();
            self.return_memory(&pending);
            if freed > 0 || !pending.is_empty() {
                request.offerings += 1;
                return Ok(());
            }
        }
        self.residency.mapping_is_stuck |= request.offerings > 0;
        Err(Failure::NotReady(error))
    }
}
