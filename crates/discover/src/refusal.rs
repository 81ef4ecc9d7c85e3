//! Gives a kind to the errors that come from reading a config, a node or a job.
//!
//! A reader that knows a remedy makes a [`Refusal`] where it finds the fault. Its callers add
//! where they were reading ("topology FILE", "line 3") as `anyhow` context, and the public entry
//! point joins the two with [`OrRefuse::or_refuse`].

use steprun_plan::message::{Refusal, RefusalKind};

/// Turns the error of a `Result` into a [`Refusal`].
pub trait OrRefuse<T> {
    /// Makes a refusal whose cause starts with the error's context, outermost first.
    ///
    /// If the innermost error is a refusal already, its kind, details and remedy are kept. Any
    /// other error, such as one from the kernel or a parser, is given `kind`.
    fn or_refuse(self, kind: RefusalKind) -> Result<T, Refusal>;
}

impl<T, E: Into<anyhow::Error>> OrRefuse<T> for Result<T, E> {
    fn or_refuse(self, kind: RefusalKind) -> Result<T, Refusal> {
        self.map_err(|error| with_context_in_cause(&error.into(), kind))
    }
}

fn with_context_in_cause(error: &anyhow::Error, kind: RefusalKind) -> Refusal {
    let mut phrases = Vec::new();
    for link in error.chain() {
        if let Some(refusal) = link.downcast_ref::<Refusal>() {
            phrases.push(refusal.cause.clone());
            return Refusal { cause: phrases.join(": "), ..refusal.clone() };
        }
        phrases.push(link.to_string());
    }
    Refusal::new(kind, phrases.join(": "))
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn a_refusal_keeps_its_kind_details_and_remedy_under_context() {
        let found = Refusal::locked("the key is locked").detail("by root").remedy("ask root");
        let outcome = Err::<(), _>(found.clone()).context("line 3").context("a.toml");
        let expected = Refusal { cause: "a.toml: line 3: the key is locked".into(), ..found };
        assert_eq!(outcome.or_refuse(RefusalKind::BadConfig), Err(expected));
    }

    #[test]
    fn a_line_break_in_a_file_name_does_not_become_a_remedy() {
        let outcome = "x".parse::<u8>().context("a\nb");
        let refusal = outcome.or_refuse(RefusalKind::BadJob).unwrap_err();
        assert_eq!(refusal, Refusal::bad_job("a\nb: invalid digit found in string"));
    }
}
