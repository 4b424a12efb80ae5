//! Shows an enum as the word that stands for it in JSON, so that it is spelt in one place.

use std::fmt;

use serde::Serialize;

use crate::{GuestState, ReservationState, Role, Scope, SiteAction, SiteState, State};

macro_rules! display_as_in_json {
    ($($name:ty),+) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )+};
}

display_as_in_json!(GuestState, ReservationState, Role, Scope, SiteAction, SiteState, State);
