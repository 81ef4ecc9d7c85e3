//! Refuses braces on a sweep's command line that may or may not be meant as a placeholder.

use steprun_plan::message::Refusal;

use crate::spec::{ItemValues, WordPart};

/// Refuses braces in one word of a sweep's command line that may or may not be a placeholder.
/// `item` is any of the sweep's items, and `chosen_mark` is the text of `--placeholder`, if that
/// was given.
pub fn check(word: &str, item: &ItemValues, chosen_mark: Option<&str>) -> Result<(), Refusal> {
    let is_grid = !item.parameters().is_empty();
    match chosen_mark {
        Some(mark) if is_grid => check_chosen_mark(word, item, mark),
        Some(_) => Ok(()),
        None if is_grid => check_in_grid(word, item),
        None => check_in_list(word),
    }
}

/// A `{` and its matching `}` in a word of a sweep's command line.
struct BracePair<'a> {
    before: &'a str,
    inside: &'a str,
    after: &'a str,
}

impl BracePair<'_> {
    /// Whether a shell would read the braces as `${name}`.
    fn follows_dollar(&self) -> bool {
        self.before.ends_with('$')
    }
}

/// Returns the matching pairs of braces in `word`, each inner pair before the pair around it.
fn brace_pairs(word: &str) -> Vec<BracePair<'_>> {
    let mut pairs = Vec::new();
    let mut open_offsets = Vec::new();
    for (offset, brace) in word.match_indices(['{', '}']) {
        if brace == "{" {
            open_offsets.push(offset);
        } else if let Some(start) = open_offsets.pop() {
            let inside = &word[start + 1..offset];
            pairs.push(BracePair { before: &word[..start], inside, after: &word[offset + 1..] });
        }
    }
    pairs
}

/// In a sweep of numbers or lines, refuses `{}` inside other braces, as in JSON, and the
/// replacement strings of GNU parallel.
fn check_in_list(word: &str) -> Result<(), Refusal> {
    const REMEDY: &str =
        "to leave all braces alone, pick another mark for the item, as in --placeholder=@@";
    let mut last_placeholder_at = None;
    for pair in brace_pairs(word) {
        let start = pair.before.len();
        if pair.inside.is_empty() {
            last_placeholder_at = Some(start);
        } else if last_placeholder_at.is_some_and(|offset| offset > start) {
            let cause =
                format!("in {word:.80}, {{}} is inside other braces, and may not mean the item");
            return Err(Refusal::bad_flag(cause).remedy(REMEDY));
        } else if is_of_gnu_parallel(pair.inside) && !pair.follows_dollar() {
            let example = r#"sh -c 'echo "${STEPRUN_ITEM%.*}"'"#;
            return Err(Refusal::bad_flag(cause_for_gnu_parallel(pair.inside))
                .detail("{} is the whole item, and $STEPRUN_ITEM_INDEX is its number")
                .detail(format!("a shell can take an item apart, as in {example}"))
                .remedy(REMEDY));
        }
    }
    Ok(())
}

/// In a grid, refuses braces that look like a placeholder and name no parameter, and a
/// parameter's placeholder where a shell or a template would give it another meaning.
fn check_in_grid(word: &str, item: &ItemValues) -> Result<(), Refusal> {
    for pair in brace_pairs(word) {
        let inside = pair.inside;
        let is_parameter = item.parameters().iter().any(|(name, _)| name == inside);
        let is_doubled = pair.before.ends_with('{') && pair.after.starts_with('}');
        let cause = if is_parameter && pair.follows_dollar() {
            format!("${{{inside}}} may mean the shell's variable or the grid's parameter")
        } else if is_parameter && is_doubled {
            format!("{{{{{inside}}}}} has double braces, and may not mean the grid's parameter")
        } else if is_parameter || pair.follows_dollar() {
            continue;
        } else if inside.is_empty() {
            "{} does not say which parameter of the grid it stands for".into()
        } else if is_of_gnu_parallel(inside) {
            cause_for_gnu_parallel(inside)
        } else if looks_like_a_name(inside) {
            format!("{{{inside:.40}}} is not a parameter of the grid")
        } else {
            continue;
        };
        let (first_name, _) = &item.parameters()[0];
        let marks = format!("{}; each parameter needs its own --param", list_marks(item, None));
        return Err(Refusal::bad_flag(cause).detail(marks).remedy(format!(
            "to leave all braces alone, give --placeholder=@@ and write @@{first_name}@@"
        )));
    }
    Ok(())
}

/// In a sweep over parameters with `--placeholder=@@` or the like, refuses an `@@` that is not
/// around the name of a parameter.
fn check_chosen_mark(word: &str, item: &ItemValues, mark: &str) -> Result<(), Refusal> {
    for part in item.placeholders(Some(mark)).split(word.as_ref()) {
        if let WordPart::Literal(bytes) = part
            && String::from_utf8_lossy(bytes).contains(mark)
        {
            let cause = format!("in {word:.80}, {mark} is not around the name of a parameter");
            return Err(Refusal::bad_flag(cause).remedy(list_marks(item, Some(mark))));
        }
    }
    Ok(())
}

fn list_marks(item: &ItemValues, chosen_mark: Option<&str>) -> String {
    let placeholders = item.placeholders(chosen_mark);
    let marks: Vec<&str> = placeholders.all().iter().map(|it| it.mark.as_str()).collect();
    format!("the grid's placeholders are {:.400}", marks.join(" "))
}

/// Whether text in braces is more likely a mistyped parameter than JSON or code.
fn looks_like_a_name(text: &str) -> bool {
    let text = text.trim();
    text.starts_with(|first: char| first.is_alphabetic() || first == '_')
        && text.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c))
}

fn cause_for_gnu_parallel(inside: &str) -> String {
    format!("{{{inside:.40}}} is a placeholder of GNU parallel, not of steprun")
}

/// Whether GNU parallel would replace this text and the braces around it.
fn is_of_gnu_parallel(inside: &str) -> bool {
    if ["#", "%"].contains(&inside) {
        return true;
    }
    // In GNU parallel's `{2/.}`, a column's number, here 2, may come before the modifier `/.`.
    let unsigned = inside.strip_prefix('-').unwrap_or(inside);
    let modifier = if unsigned.starts_with(|first| ('1'..='9').contains(&first)) {
        unsigned.trim_start_matches(|c: char| c.is_ascii_digit())
    } else {
        inside
    };
    let is_perl = modifier.len() > 1 && modifier.starts_with('=') && modifier.ends_with('=');
    is_perl || ["", ".", "/", "//", "/."].contains(&modifier)
}
