//! Asks this user's running programs.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use vramp::control::{self, Reply, Request};
use vramp::os::doors::{self, Connection};

/// A program greets from a thread that does nothing else, so one that takes longer is stopped.
const PATIENCE_FOR_GREETING: Duration = Duration::from_secs(2);

/// What became of a request.
pub enum Answer {
    Given(Reply),
    /// It never spoke, and has not been sent the request.
    Silent,
    /// It has the request, and may yet carry it out.
    Late,
    Broken(io::Error),
}

/// It waits on a thread of its own, since a pipe has no time limit.
fn within<T: Send + 'static>(
    patience: Duration,
    otherwise: Answer,
    wait: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Answer> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(wait()));
    receiver.recv_timeout(patience).map_err(|_| otherwise)?.map_err(Answer::Broken)
}

/// Asks all the programs that `is_wanted` accepts at once. The answers are in the order of their process ids.
pub fn ask(is_wanted: impl Fn(u32) -> bool, request: &Request, patience: Duration) -> io::Result<Vec<(u32, Answer)>> {
    let mut found = doors::knock_on_all()?;
    found.retain(|(id, _)| is_wanted(*id));
    found.sort_by_key(|(id, _)| *id);
    let exchange = |mut connection: Connection| {
        let greet = move || control::await_greeting(&mut connection).map(|()| connection);
        let (mut connection, request) = (within(PATIENCE_FOR_GREETING, Answer::Silent, greet)?, request.clone());
        within(patience, Answer::Late, move || control::ask(&mut connection, &request))
    };
    Ok(std::thread::scope(|scope| {
        let asking: Vec<_> = found.into_iter().map(|(id, door)| (id, scope.spawn(move || exchange(door)))).collect();
        let answer_of = |outcome: Result<Reply, Answer>| outcome.map_or_else(|other| other, Answer::Given);
        asking
            .into_iter()
            .map(|(id, thread)| (id, answer_of(thread.join().expect("an exchange cannot panic"))))
            .collect()
    }))
}
