//! Models to plan for.

use crate::plan::{Order, Placement, Plan, Problem, SourceKind, Weight};

pub const MIB: usize = 1 << 20;
pub const PAGE: usize = 2 * MIB;
pub const LINK: f64 = 55e9;

pub struct Model {
    pub weights: Vec<Weight>,
    pub order: Order,
}

impl Model {
    /// Weights end to end from `offset`, each a step of its own.
    pub fn packed(mut offset: usize, sizes: impl IntoIterator<Item = usize>) -> Self {
        let place = |size| {
            offset += size;
            Weight { offset: offset - size, size, source: SourceKind::Locked }
        };
        let weights: Vec<_> = sizes.into_iter().map(place).collect();
        Self { order: (0..weights.len()).map(|id| [id]).collect(), weights }
    }

    pub fn forty_blocks(offset: usize) -> Self {
        Self::packed(offset, [54, 18, 72, 72].repeat(40).into_iter().map(|size| size * MIB))
    }

    /// Llama 3 8B in 16 bits.
    pub fn llama() -> Self {
        let (norm, embedding) = (8192, 1002 * MIB);
        let layer = [norm, 32 * MIB, 8 * MIB, 8 * MIB, 32 * MIB, norm, 112 * MIB, 112 * MIB, 112 * MIB];
        Self::packed(0, [vec![embedding], layer.repeat(32), vec![norm, embedding]].concat())
    }

    pub fn bytes(&self) -> usize {
        self.weights.iter().map(|weight| weight.size).sum()
    }

    pub fn problem(&self, budget: usize) -> Problem<'_> {
        Problem {
            page_size: PAGE,
            weights: &self.weights,
            order: &self.order,
            budget,
            activation_bytes: 0,
            least_ring_pages: 0,
            link_bytes_per_second: LINK,
            compute_seconds: 0.0,
            step_seconds: &[],
        }
    }

    pub fn pages(&self, id: usize) -> std::ops::Range<usize> {
        match self.weights[id] {
            Weight { size: 0, .. } => 0..0,
            Weight { offset, size, .. } => offset / PAGE..(offset + size).div_ceil(PAGE),
        }
    }

    pub fn streamed_pages(&self, plan: &Plan, id: usize) -> Vec<usize> {
        self.pages(id).filter(|&page| plan.pages[page] != Placement::Resident).collect()
    }

    /// Whether these weights can be in the ring together. It shares no code with the planner's own check.
    pub fn fit_together(&self, plan: &Plan, ids: impl IntoIterator<Item = usize>) -> bool {
        let mut owners = vec![None; plan.ring_pages];
        let mut pages = ids.into_iter().flat_map(|id| self.pages(id));
        pages.all(|page| plan.pages[page].slot().is_none_or(|slot| *owners[slot].get_or_insert(page) == page))
    }

    /// The weights of each segment that streams.
    pub fn loads(&self, plan: &Plan) -> Vec<Vec<usize>> {
        let segments = plan.segments().map(|steps| steps.flat_map(|step| self.order.step(step)).copied().collect());
        segments.filter(|ids: &Vec<_>| ids.iter().any(|&id| !self.streamed_pages(plan, id).is_empty())).collect()
    }

    pub fn can_always_prefetch(&self, plan: &Plan) -> bool {
        let loads = self.loads(plan);
        let mut pairs = loads.iter().zip(loads.iter().cycle().skip(1));
        pairs.all(|(ids, next)| self.fit_together(plan, ids.iter().chain(next).copied()))
    }
}
