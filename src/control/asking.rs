//! Asks this user's running programs, any of which may be stopped.

use std::io;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::messages::{self, Reply, Request};
use crate::os;
use crate::os::doors::{self, Connection};

/// A program greets from a thread that does nothing else, so one that takes longer is stopped.
const PATIENCE_FOR_GREETING: Duration = Duration::from_secs(2);

/// What became of a request.
pub enum Answer<T> {
    Given(Reply<T>),
    /// It never spoke, and will not be sent the request.
    Silent,
    /// It has the request, and may yet carry it out.
    Late,
    Broken(io::Error),
}

/// One request and its answer. It has a thread, since a pipe has no time limit.
pub struct Exchange<T> {
    began: Instant,
    /// Whether the request is sent. The first to set it decides: the thread, or its caller on giving up.
    is_sent: Arc<OnceLock<bool>>,
    outcome: mpsc::Receiver<Answer<T>>,
}

impl<T: DeserializeOwned + Send + 'static> Exchange<T> {
    pub fn begin(mut connection: Connection, request: Request) -> io::Result<Self> {
        let (is_sent, (sender, outcome)) = (Arc::new(OnceLock::new()), mpsc::channel());
        let exchange = Self { began: Instant::now(), is_sent: is_sent.clone(), outcome };
        let mut converse = move || {
            messages::await_greeting(&mut connection)?;
            if *is_sent.get_or_init(|| true) {
                messages::ask(&mut connection, &request).map(Answer::Given)
            } else {
                Ok(Answer::Silent)
            }
        };
        os::spawn_background("vramp-ask", move || _ = sender.send(converse().unwrap_or_else(Answer::Broken)))?;
        Ok(exchange)
    }

    /// `patience` counts from the beginning.
    pub fn answer(&self, patience: Duration) -> Answer<T> {
        let within = |limit: Duration| self.outcome.recv_timeout(limit.saturating_sub(self.began.elapsed()));
        within(PATIENCE_FOR_GREETING).unwrap_or_else(|_| {
            if *self.is_sent.get_or_init(|| false) { within(patience).unwrap_or(Answer::Late) } else { Answer::Silent }
        })
    }

    /// After an answer that was silent or late: whether the program has still neither spoken nor ended.
    pub fn is_stuck(&self) -> bool {
        matches!(self.outcome.try_recv(), Err(mpsc::TryRecvError::Empty))
    }
}

/// Asks all the programs that `is_wanted` accepts at once. The answers are in the order of their process ids.
pub fn ask_all<T: DeserializeOwned + Send + 'static>(
    is_wanted: impl Fn(u32) -> bool,
    request: &Request,
    patience: Duration,
) -> io::Result<Vec<(u32, Answer<T>)>> {
    let mut found: Vec<_> = doors::list()?.iter().filter_map(doors::knock).filter(|(id, _)| is_wanted(*id)).collect();
    found.sort_by_key(|(id, _)| *id);
    let begin = |(id, connection)| Ok((id, Exchange::begin(connection, request.clone())?));
    let exchanges = found.into_iter().map(begin).collect::<io::Result<Vec<_>>>()?;
    Ok(exchanges.into_iter().map(|(id, exchange)| (id, exchange.answer(patience))).collect())
}
