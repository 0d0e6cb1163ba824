//! gpuclaim's admission server: parse a review, ask the model, answer.

mod configurations;
mod fail_closed;
pub mod gpu;
pub mod review;
pub mod server;
pub mod sticky;
pub mod tls;
