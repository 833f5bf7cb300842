//! The stream on which a model's copies run, in order.

use super::meter::Meter;
use crate::driver::{Context, Driver, DriverResult, StreamKey};
use crate::timeline::{QueueId, Timeline};

pub struct Link {
    pub key: StreamKey,
    pub queue: QueueId,
    pub meter: Meter,
}

impl Link {
    pub fn open(driver: &'static Driver, timeline: &mut Timeline, context: Context) -> DriverResult<Self> {
        let key = StreamKey::new(context, driver.within(context, || driver.create_stream())?);
        Ok(Self { key, queue: timeline.queue(key), meter: Meter::new(driver, context) })
    }

    /// Not for a link whose context has gone.
    pub fn close(self, driver: &Driver, timeline: &mut Timeline) {
        self.meter.destroy();
        timeline.close(self.key.stream);
        let _ = driver.destroy_stream(self.key.stream);
    }
}
