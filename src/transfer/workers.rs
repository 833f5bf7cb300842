//! Background threads that start at their first use.

use std::sync::OnceLock;

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::os;

pub struct Workers {
    name: &'static str,
    most: usize,
    pool: OnceLock<Option<ThreadPool>>,
}

impl Workers {
    pub fn new(name: &'static str, most: usize) -> Self {
        Self { name, most, pool: OnceLock::new() }
    }

    /// `None` if the system refuses the threads.
    pub fn pool(&self) -> Option<&ThreadPool> {
        let start = || {
            ThreadPoolBuilder::new()
                .num_threads(std::thread::available_parallelism().map_or(1, usize::from).min(self.most))
                .spawn_handler(|thread| os::spawn_background(self.name, || thread.run()))
                // Without a handler, a panic would abort the host. The panic hook has logged it.
                .panic_handler(drop)
                .build()
                .inspect_err(|error| tracing::warn!(%error, "cannot start threads; transfers will be slower"))
        };
        self.pool.get_or_init(|| start().ok()).as_ref()
    }
}
