//! Streams, the work in them, and their capture into graphs.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::abi::*;
use crate::contexts::top;
use crate::driver::{self, Driver};
use crate::graphs::Node;

/// The null, legacy and per-thread streams, which are all the context's own here.
const DEFAULT_STREAMS: [Handle; 3] = [0, 1, 2];
const RELAXED: u32 = 2;

thread_local!(pub static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) });

pub struct Stream {
    pub context: Handle,
    busy_until: Instant,
    capture: Option<Capture>,
}

struct Capture {
    graph: Handle,
    mode: u32,
    is_invalidated: bool,
}

impl Stream {
    fn new() -> Self {
        Self { context: top(), busy_until: Instant::now(), capture: None }
    }

    pub fn capture_status(&self) -> u32 {
        self.capture.as_ref().map_or(0, |capture| 1 + u32::from(capture.is_invalidated))
    }
}

impl Driver {
    pub fn stream(&mut self, handle: Handle) -> Answer<&mut Stream> {
        if DEFAULT_STREAMS.contains(&handle) {
            self.current_device()?;
            return Ok(self.streams.entry(top()).or_insert_with(Stream::new));
        }
        self.streams.get_mut(&handle).ok_or(Error::InvalidHandle)
    }

    pub fn stream_device(&mut self, handle: Handle) -> Answer<Ordinal> {
        let context = self.stream(handle)?.context;
        Ok(self.context(context)?.device)
    }

    pub fn create_stream(&mut self) -> Answer<Handle> {
        self.current_device()?;
        let handle = self.new_handle();
        self.streams.insert(handle, Stream::new());
        Ok(handle)
    }

    pub fn begin_capture(&mut self, handle: Handle, mode: u32) -> Answer {
        if DEFAULT_STREAMS[..2].contains(&handle) {
            return Err(Error::CaptureUnsupported);
        }
        if self.stream(handle)?.capture.is_some() {
            return Err(Error::IllegalState);
        }
        let graph = self.create_graph();
        self.stream(handle)?.capture = Some(Capture { graph, mode, is_invalidated: false });
        Ok(())
    }

    pub fn end_capture(&mut self, handle: Handle) -> Answer<Handle> {
        let graph = self.capture_of(handle);
        self.stream(handle)?.capture = None;
        graph?.ok_or(Error::IllegalState)
    }

    /// The graph that the stream's work goes into, if it is being captured.
    pub fn capture_of(&mut self, handle: Handle) -> Answer<Option<Handle>> {
        match &self.stream(handle)?.capture {
            Some(Capture { is_invalidated: true, .. }) => Err(Error::CaptureInvalidated),
            capture => Ok(capture.as_ref().map(|capture| capture.graph)),
        }
    }

    /// For calls that are unsafe during a capture: they break it, unless either side is relaxed.
    pub fn refuse_during_capture(&mut self) -> Answer {
        let captures = self.streams.values_mut().filter_map(|stream| stream.capture.as_mut());
        let strict = captures.filter(|it| it.mode != RELAXED && CAPTURE_MODE.get() != RELAXED);
        match strict.map(|capture| capture.is_invalidated = true).count() {
            0 => Ok(()),
            _ => Err(Error::CaptureUnsupported),
        }
    }

    pub fn launch(&mut self, handle: Handle, nanoseconds: u64) -> Answer {
        if let Some(graph) = self.capture_of(handle)? {
            return self.add_node(graph, Node::Kernel { nanoseconds }).map(drop);
        }
        let stream = self.stream(handle)?;
        stream.busy_until =
            stream.busy_until.max(Instant::now()) + Duration::from_nanos(nanoseconds);
        Ok(())
    }

    pub fn free_in_stream(&mut self, address: u64, handle: Handle) -> Answer {
        match self.capture_of(handle)? {
            Some(graph) => self.add_node(graph, Node::Free { address }).map(drop),
            None => self.free(address),
        }
    }

    /// How long the stream's work, or with none the context's, has left to run.
    pub fn time_left(&mut self, handle: Option<Handle>) -> Answer<Duration> {
        let left = |stream: &mut Stream| match &mut stream.capture {
            Some(capture) => {
                capture.is_invalidated = true;
                Err(Error::CaptureUnsupported)
            }
            None => Ok(stream.busy_until.saturating_duration_since(Instant::now())),
        };
        let Some(handle) = handle else {
            self.current_device()?;
            let mut streams = self.streams.values_mut().filter(|stream| stream.context == top());
            return streams.try_fold(Duration::ZERO, |most, stream| Ok(most.max(left(stream)?)));
        };
        left(self.stream(handle)?)
    }
}

pub fn synchronize(stream: Option<Handle>) -> Answer {
    std::thread::sleep(driver::with(|driver| driver.time_left(stream))?);
    driver::with(|driver| {
        driver.trim_pools(|pool| Some(pool.threshold));
        Ok(())
    })
}
