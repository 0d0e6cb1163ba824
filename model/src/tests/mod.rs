//! The engine and the admission rules together, against a model of the cluster.

mod cases;
mod simulation;
mod world;
