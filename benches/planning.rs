//! How planning time grows with the number of weights: `cargo bench --bench planning`.

use std::hint::black_box;
use std::time::Instant;

use vramp::plan::{History, Order, Problem, SourceKind, Weight, plan};

const MIB: usize = 1 << 20;

fn main() {
    println!(
        "{:>8} {:>12} {:>22} {:>14} {:>22}",
        "weights", "in order, ms", "forward and back, ms", "shuffled, ms", "learning, ns per step"
    );
    for count in [100, 1_000, 10_000, 100_000] {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut bytes = 0;
        let mut next_weight = || {
            let size = rng.usize(1..4 * MIB);
            bytes += size;
            Weight { offset: bytes - size, size, source: SourceKind::Locked }
        };
        let weights: Vec<_> = (0..count).map(|_| next_weight()).collect();
        let forward: Vec<_> = (0..count).map(|id| [id]).collect();
        let mut shuffled = forward.clone();
        rng.shuffle(&mut shuffled);

        let orders: [Order; 3] =
            [forward.iter().collect(), forward.iter().chain(forward.iter().rev()).collect(), shuffled.iter().collect()];
        let [in_order, there_and_back, shuffled] = orders.map(|order| {
            let problem = Problem {
                page_size: 2 * MIB,
                weights: &weights,
                order: &order,
                budget: bytes / 2,
                activation_bytes: 0,
                least_ring_pages: 0,
                link_bytes_per_second: 55e9,
                compute_seconds: 0.0,
                step_seconds: &[],
            };
            1e3 * best_seconds(|| plan(&problem).expect("half of the model holds any step"))
        });
        let learning = best_seconds(|| {
            let mut history = History::default();
            forward.iter().cycle().take(3 * count).filter_map(|step| history.push(step)).count()
        });
        let learning = 1e9 * learning / (3 * count) as f64;
        println!("{count:>8} {in_order:>12.1} {there_and_back:>22.1} {shuffled:>14.1} {learning:>22.0}");
    }
}

fn best_seconds<Output>(work: impl Fn() -> Output) -> f64 {
    let time = |_| {
        let start = Instant::now();
        black_box(work());
        start.elapsed().as_secs_f64()
    };
    (0..3).map(time).fold(f64::INFINITY, f64::min)
}
