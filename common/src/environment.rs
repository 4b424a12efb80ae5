//! A job's environment variables. Jobs from one shell all have the same ones, so they share one copy.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

type Variables = BTreeMap<String, String>;

/// When this many distinct environments are remembered, all are forgotten.
const MAX_INTERNED: usize = 64;

/// A job's environment variables, which are cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Environment(Arc<Variables>);

/// Interns the environments that were seen lately.
#[derive(Default)]
pub struct EnvironmentInterner(BTreeSet<Environment>);

impl EnvironmentInterner {
    /// Returns an equal environment, which shares its memory with any equal one that came before.
    pub fn share(&mut self, env: Environment) -> Environment {
        if let Some(known) = self.0.get(&env) {
            return known.clone();
        }
        if self.0.len() >= MAX_INTERNED {
            self.0.clear();
        }
        self.0.insert(env.clone());
        env
    }
}

impl<T: IntoIterator<Item = (String, String)>> From<T> for Environment {
    fn from(variables: T) -> Self {
        Self(Arc::new(variables.into_iter().collect()))
    }
}

impl Deref for Environment {
    type Target = Variables;

    fn deref(&self) -> &Variables {
        &self.0
    }
}

impl DerefMut for Environment {
    fn deref_mut(&mut self) -> &mut Variables {
        Arc::make_mut(&mut self.0)
    }
}
