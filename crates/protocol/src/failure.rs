//! Why root's code could not do something, in a form that can be sent to another process.

use std::fmt;

use serde::{Deserialize, Serialize};
use steprun_cgroup::Obstacle;

/// An error, as the one line that gives its cause and the one line that says what to do about it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
    pub remedy: Option<String>,
}

impl Failure {
    /// Joins an error and its contexts into one cause. The remedy is that of an [`Obstacle`] or a
    /// [`Failure`] at the bottom of the error's chain.
    pub fn of(error: &anyhow::Error) -> Self {
        let mut causes = Vec::new();
        let mut remedy = None;
        for link in error.chain() {
            if let Some(obstacle) = link.downcast_ref::<Obstacle>() {
                causes.push(obstacle.cause.clone());
                remedy = Some(obstacle.remedy.clone());
            } else if let Some(failure) = link.downcast_ref::<Self>() {
                causes.push(failure.cause.clone());
                remedy = failure.remedy.clone();
            } else {
                causes.push(link.to_string());
            }
        }
        Self { cause: causes.join(": "), remedy }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.remedy {
            Some(remedy) => write!(f, "{}\n{remedy}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

impl std::error::Error for Failure {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remedy_stays_apart_from_the_cause_through_contexts_and_the_socket() {
        let obstacle = Obstacle { cause: "a\nb is full".into(), remedy: "empty it".into() };
        let in_helper = Failure::of(&anyhow::Error::new(obstacle).context("cannot limit memory"));
        let sent = crate::encode(&in_helper).unwrap();
        let received: Failure = crate::parse(sent.as_bytes()).unwrap();
        let in_client = Failure::of(&anyhow::Error::new(received).context("no step"));
        assert_eq!(in_client.cause, "no step: cannot limit memory: a\nb is full");
        assert_eq!(in_client.remedy.as_deref(), Some("empty it"));
    }
}
