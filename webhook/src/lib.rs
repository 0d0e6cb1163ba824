//! gpuclaim's admission server: parse a review, ask the model, answer.

pub mod gpu;
pub mod review;
pub mod server;
pub mod sticky;
pub mod tls;
