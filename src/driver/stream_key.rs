//! A stream's identity. A default stream's handle means another stream in each context, or on each thread.

use super::{Context, Stream};
use crate::sync::ThreadToken;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StreamKey {
    pub context: Context,
    /// Null stands for all the work in the context.
    pub stream: Stream,
    thread: Option<ThreadToken>,
}

impl StreamKey {
    /// What the handle means to the calling thread.
    #[inline(always)]
    pub fn new(context: Context, stream: Stream) -> Self {
        Self { context, stream, thread: (stream == Stream::PER_THREAD).then(ThreadToken::current) }
    }

    /// Whether only one thread can name the stream.
    #[inline(always)]
    pub fn is_per_thread(&self) -> bool {
        self.thread.is_some()
    }
}
