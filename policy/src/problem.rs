//! What is wrong with a policy, and where.

use std::fmt::{self, Display};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub field: Field,
    pub cause: String,
}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.field, self.cause)
    }
}

/// A place in an object, written as Kubernetes writes it: `spec.rules[0].name`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Field(pub(crate) Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Key(String),
    Index(usize),
}

impl Field {
    pub fn named(key: &str) -> Self {
        Self::default().key(key)
    }

    #[must_use]
    pub fn key(&self, key: &str) -> Self {
        self.then(Step::Key(key.into()))
    }

    #[must_use]
    pub fn index(&self, index: usize) -> Self {
        self.then(Step::Index(index))
    }

    pub fn problem(&self, cause: impl Display) -> Problem {
        Problem { field: self.clone(), cause: cause.to_string() }
    }

    fn then(&self, step: Step) -> Self {
        Self(self.0.iter().cloned().chain([step]).collect())
    }
}

impl Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(depth, step)| match step {
            Step::Key(key) => write!(f, "{}{}", if depth == 0 { "" } else { "." }, key.escape_debug()),
            Step::Index(index) => write!(f, "[{index}]"),
        })
    }
}

/// Gathers problems, so that one pass names them all.
#[derive(Default)]
pub(crate) struct Problems {
    pub all: Vec<Problem>,
    /// What the regexes so far take.
    pub regex_bytes: usize,
}

impl Problems {
    pub fn add(&mut self, field: &Field, cause: impl Display) {
        self.all.push(field.problem(cause));
    }

    /// The value, or `None` after noting why there is none.
    pub fn check<T>(&mut self, field: &Field, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|cause| self.add(field, cause)).ok()
    }

    /// Converts each item of a list, leaving out those that fail.
    pub fn each<T, U>(
        &mut self,
        field: &Field,
        items: impl IntoIterator<Item = T>,
        mut convert: impl FnMut(T, &Field, &mut Self) -> Option<U>,
    ) -> Vec<U> {
        items.into_iter().enumerate().filter_map(|(index, item)| convert(item, &field.index(index), self)).collect()
    }
}
