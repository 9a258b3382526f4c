//! Chooses the workers of a fleet that a fork runs on.
//!
//! ```text
//! shortlist ──▶ each of those workers makes an offer ──▶ place
//! ```
//!
//! Nothing is remembered between forks, so every worker schedules, and none tells etcd of its load.

mod placement;
mod shortlist;

pub use placement::{Decision, Offer, Verdict, place};
pub use shortlist::{Candidate, Seat, shortlist};
