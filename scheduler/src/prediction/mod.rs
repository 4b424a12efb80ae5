//! Predicts whether a waiting task would end sooner at another site.

mod move_estimator;
mod shortages;
mod transfer;

pub(crate) use self::move_estimator::{Scales, Verdict};
pub(crate) use self::shortages::Shortages;
pub(crate) use self::transfer::Route;
