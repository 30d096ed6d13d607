//! Samples in, containers' figures out, on a made-up clock.

mod accuracy;
mod attribution;
