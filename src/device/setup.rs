//! One device, and setting it up from the settings.

use std::sync::Arc;

use super::blocks::Blocks;
use super::stash::Stashes;
use super::tables::{Locked, Profile, Tables};
use crate::arena::{Arena, Limits};
use crate::driver::Context;
use crate::error::{ErrorKind, Result};
use crate::os;
use crate::report::Traced;
use crate::residency::{Lock, Residency};
use crate::settings::{DeviceSizes, Mode, Settings};
use crate::size::{Bytes, MIB};

const DEFAULT_HEADROOM: usize = 256 * MIB;
/// On unified memory the headroom is the system's reserve, and is this fraction by default.
const UNIFIED_HEADROOM_DIVISOR: usize = 16;

pub struct Device {
    pub profile: Profile,
    /// Why mapping cannot be used, if it cannot.
    mapping: std::result::Result<(), String>,
    pub(super) stashes: Arc<Stashes>,
    pub(super) tables: Lock<Tables>,
}

pub fn limits(settings: &Settings, index: usize, arena: &Arena) -> Limits {
    let total = arena.ledger.total;
    let usual = DEFAULT_HEADROOM.max(if arena.is_unified { total / UNIFIED_HEADROOM_DIVISOR } else { 0 });
    let bytes = |sizes: &DeviceSizes| sizes.for_device(index).map(|size| size.of(total));
    let extra = bytes(&settings.extra_headroom).unwrap_or(0);
    Limits {
        cap: settings.cap(index, total),
        headroom: bytes(&settings.headroom).unwrap_or(usual) + extra,
        reserve: bytes(&settings.reserve).unwrap_or(0) + extra,
    }
}

/// compute-sanitizer knows a mapped page as one block, so it would miss an overrun that stays inside it.
fn is_under_sanitizer() -> bool {
    std::env::vars_os().any(|(name, value)| match name.to_string_lossy().as_ref() {
        "CUDA_INJECTION64_PATH" => value.to_string_lossy().contains("sanitizer-collection"),
        name => name.starts_with("NV_SANITIZER_INJECTION"),
    }) || !os::loaded::named(&["libsanitizer-collection"]).is_empty()
}

impl Device {
    pub(super) fn new(mut residency: Residency, index: usize, contexts: Vec<Context>, settings: &Settings) -> Self {
        residency.arena.ledger.limits = limits(settings, index, &residency.arena);
        let Arena { driver, device: ordinal, is_unified, .. } = residency.arena;
        let mapping = residency.try_mapping();
        match &mapping {
            Ok(features) => {
                let budget = Bytes(residency.budget());
                tracing::info!(device = index, %budget, mode = ?settings.mode, ?features, "attached");
            }
            Err(why) => os::tell_user(format_args!("device {index} is left to the driver's own allocator: {why}")),
        }
        let is_checked = settings.mode == Mode::Arena && is_under_sanitizer();
        if is_checked {
            os::tell_user(format_args!(
                "device {index} is left to the driver's own allocator, so that compute-sanitizer sees each block; \
                 the cap holds, but nothing spills"
            ));
        }
        if settings.spill && settings.mode == Mode::Count {
            os::tell_user_once!("--spill has no effect with --mode count, which leaves allocations to the driver");
        }
        let contexts = driver.active_primary_context(ordinal).into_iter().chain(contexts);
        contexts.for_each(|context| residency.timeline.note_context(context));
        let keep_below = settings.keep_below.filter(|_| settings.aggressive_offload && is_unified);
        let profile = Profile {
            index,
            ordinal,
            can_map: mapping.is_ok(),
            serves: mapping.is_ok() && settings.mode == Mode::Arena && !is_checked,
            keep_below: keep_below.map(|size| size.of(residency.arena.ledger.total)),
            explains: settings.explain,
        };
        residency.paging.is_on = settings.spills() && profile.serves && !is_unified;
        let (stashes, traced) = (Arc::new(Stashes::new()), residency.trace.map(Traced::new).map(Box::new));
        let mut tables = Tables::new(profile, Blocks::new(&residency, stashes.clone()), traced);
        tables.adopt_pools(&mut residency);
        Self { profile, mapping: mapping.map(drop), stashes, tables: Lock::new(residency, tables) }
    }

    pub fn lock(&self) -> Locked<'_> {
        self.tables.lock()
    }

    pub fn require_mapping(&self) -> Result<&Self> {
        let refuse =
            |why| ErrorKind::Unsupported.because(format!("device {} cannot map memory: {why}", self.profile.index));
        self.mapping.as_ref().map(|()| self).map_err(refuse)
    }
}
