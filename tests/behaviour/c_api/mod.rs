//! The fuzz target's programs, from seeds. `scripts/fuzz` searches for more.

mod abi;
mod program;

use crate::support::*;

const PROGRAM_BYTES: usize = 4000;

#[test]
fn any_sequence_of_calls_keeps_the_books_and_the_bytes() {
    Machine::with_devices(&[64 * GIB]).simulate(|gpu| {
        for seed in 0..std::env::var("VRAMP_TEST_SEEDS").map_or(20, |seeds| seeds.parse().unwrap()) {
            eprint!("\rseed {seed} ");
            let mut bytes = [0; PROGRAM_BYTES];
            fastrand::Rng::with_seed(seed).fill(&mut bytes);
            program::play(gpu, &bytes);
        }
        let books = gpu.books();
        let counts = [books.plain_allocations, books.ordered_allocations, books.graph_allocations, books.refusals];
        assert!(!counts.contains(&0) && books.faults > books.misses && books.evicted_bytes > 0, "{books:?}");
    });
}
