//! Why the code that runs as root could not do something, in a form that can be sent to another
//! process.

use std::fmt;

use serde::{Deserialize, Serialize};
use steprun_cgroup::Obstacle;

/// An error, as the one line that gives its cause and the one line that says what to do about it.
///
/// Version 1 of the protocol sends a failure as one string: the cause and then, if there is a remedy,
/// a newline and the remedy. Helpers and clients of different releases rely on that form.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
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

impl From<Failure> for String {
    fn from(failure: Failure) -> Self {
        // A failure is sent as its cause, a newline and its remedy. So the cause must have no
        // newline, even in a path that it quotes.
        Failure { cause: failure.cause.replace('\n', " "), ..failure }.to_string()
    }
}

impl From<String> for Failure {
    fn from(text: String) -> Self {
        match text.split_once('\n') {
            Some((cause, remedy)) => Self { cause: cause.into(), remedy: Some(remedy.into()) },
            None => Self { cause: text, remedy: None },
        }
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
        assert_eq!(in_client.cause, "no step: cannot limit memory: a b is full");
        assert_eq!(in_client.remedy.as_deref(), Some("empty it"));
    }

    #[test]
    fn a_refusal_is_read_and_written_as_released_programs_do() {
        for (text, cause, remedy) in [
            ("it is full", "it is full", None),
            (r"it is full\nempty it", "it is full", Some("empty it")),
        ] {
            let packet = format!(r#"{{"version":1,"body":{{"refused":"{text}"}}}}"#);
            let reply: crate::Reply = crate::parse(packet.as_bytes()).unwrap();
            assert_eq!(crate::encode(&reply).unwrap(), packet);
            let crate::Reply::Refused(failure) = reply else { panic!("{reply:?}") };
            assert_eq!((failure.cause.as_str(), failure.remedy.as_deref()), (cause, remedy));
        }
    }
}
