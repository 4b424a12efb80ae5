//! Predicts whether a waiting task would end sooner at another site.

mod move_estimator;
mod shortages;
mod transfer;

pub(crate) use self::move_estimator::{MoveEstimator, MoveVerdict};
pub(crate) use self::shortages::SiteShortages;
pub(crate) use self::transfer::RouteEstimate;
