//! gpuclaim's controller: feeds the model and carries out its writes.

pub mod booking;
pub mod extender;
pub mod leader;
pub mod placeholder;
mod reconciler;
pub mod sticky;
pub mod usage;
