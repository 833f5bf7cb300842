//! How large the ring must be.

use super::groups::Groups;
use super::layout::Layout;

/// The smallest rings that hold any one, two and three consecutive groups, or the whole budget if none does.
///
/// A larger ring leaves fewer pages resident and so makes the groups larger. One sweep of the ranking settles both.
pub fn rings_holding(layout: &Layout, groups: &Groups, ranking: &[usize], budget_pages: usize) -> [usize; 3] {
    let count = groups.len();
    let in_pass = groups.steps().enumerate().flat_map(|(group, steps)| steps.map(move |_| group));
    let group_of: Vec<usize> = in_pass.chain(count..count + layout.stray_steps().len()).collect();
    let mut sizes = vec![0; count + layout.stray_steps().len()];
    let mut needs = [0; 3];
    let mut rings = [budget_pages; 3];
    for (index, &page) in ranking.iter().enumerate() {
        for steps in layout.page_steps[page].chunk_by(|&step, &next| group_of[step] == group_of[next]) {
            let group = group_of[steps[0]];
            sizes[group] += 1;
            let near = |shift: usize| if group < count { sizes[(group + 2 * count + shift - 2) % count] } else { 0 };
            let around = [near(0), near(1), sizes[group], near(3), near(4)];
            for (reach, need) in needs.iter_mut().enumerate() {
                let windows = around[2 - reach..=2 + reach].windows(reach + 1);
                *need = windows.map(|window| window.iter().sum()).fold(*need, usize::max);
            }
        }
        let ring_pages = (index + 1).saturating_sub(layout.used_pages - budget_pages);
        for (ring, need) in rings.iter_mut().zip(needs) {
            if need <= ring_pages {
                *ring = ring_pages.min(*ring);
            }
        }
        if rings[2] <= ring_pages {
            break;
        }
    }
    rings
}
