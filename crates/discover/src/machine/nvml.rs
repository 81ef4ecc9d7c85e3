//! What only NVML knows of NVIDIA's cards. Starting it can take seconds, so it is asked only when
//! the answer is needed, and through the driver process.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::Gpu;

use super::driver::{self, Card, Failure, Patience, Question};
use super::nvml_cache;

/// MIG mode can be turned on at any time, and in persistence mode asking again is cheap.
const MIG_MODE_LIFETIME: Duration = Duration::from_secs(60);

/// A card, or what is wrong with it.
pub type Answer = Result<Card, Failure>;

/// NVML's answers, by PCI address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answers {
    /// Where they are kept for later launches.
    pub cache_directory: Option<PathBuf>,
    known: OnceLock<Result<BTreeMap<String, Answer>, String>>,
}

impl Answers {
    /// Only the first call asks. The error is why NVML answers for no card.
    pub(super) fn about(
        &self,
        addresses: impl FnOnce() -> Vec<String>,
    ) -> Result<&BTreeMap<String, Answer>, &String> {
        let ask = || self.ask(addresses()).map_err(|error| format!("{error:#}"));
        self.known.get_or_init(ask).as_ref()
    }

    fn ask(&self, mut addresses: Vec<String>) -> Result<BTreeMap<String, Answer>> {
        let directory = self.cache_directory.as_deref();
        let (mut cards, age): (BTreeMap<String, Card>, _) =
            directory.and_then(nvml_cache::read).unwrap_or_default();
        cards.retain(|_, it| {
            age <= MIG_MODE_LIFETIME
                || it.is_persistent != Some(true)
                || it.is_in_mig_mode.is_none()
        });
        let mut known: BTreeMap<_, _> =
            cards.into_iter().map(|(pci, card)| (pci, Ok(card))).collect();
        addresses.retain(|address| !known.contains_key(address));
        if addresses.is_empty() {
            return Ok(known);
        }
        // By address, so that no other card is initialised, and a lost one is known by its own.
        let answers = describe_all(addresses.iter().cloned().map(Question::CardByAddress))?;
        let answers = addresses.into_iter().zip(answers);
        let learnt = answers.filter_map(|(address, answer)| Some((address, answer.transpose()?)));
        let learnt: Vec<(String, Answer)> = learnt.collect();
        let has_news = learnt.iter().any(|(_, answer)| to_keep(answer).is_some());
        known.extend(learnt);
        if let Some(directory) = directory.filter(|_| has_news) {
            let cards = known.iter().filter_map(|(pci, answer)| Some((pci, to_keep(answer)?)));
            nvml_cache::write(directory, cards.collect::<BTreeMap<_, _>>());
        }
        Ok(known)
    }
}

/// A fault or a MIG mode is asked about each time, so that its end is seen at once.
fn to_keep(answer: &Answer) -> Option<&Card> {
    answer.as_ref().ok().filter(|card| card.is_in_mig_mode != Some(true))
}

/// Every card that this process can open, in NVML's order.
pub fn all_cards() -> Result<Vec<Answer>> {
    let count = driver::ask::<u32>(&[Question::CardCount], Patience::Full)?.remove(0)?;
    ensure!(count as usize <= MAX_GPUS, "the driver counts more than {MAX_GPUS} GPUs");
    let answers = describe_all((0..count).map(Question::CardByIndex))?;
    Ok(answers.into_iter().filter_map(Result::transpose).collect())
}

/// Fails as a whole if NVML does not start, since that says nothing about any one card.
fn describe_all(
    cards: impl Iterator<Item = Question>,
) -> Result<Vec<Result<Option<Card>, Failure>>> {
    let questions: Vec<Question> = [Question::StartNvml].into_iter().chain(cards).collect();
    let mut answers = driver::ask(&questions, Patience::Full)?;
    answers.remove(0)?;
    Ok(answers)
}

/// Puts what NVML said of its card into `gpu`.
pub fn learn(gpu: &mut Gpu, answer: &Answer) {
    match (answer, gpu.part) {
        (Err(fault), _) => gpu.fault = Some(super::one_line(fault)),
        (Ok(card), None) => {
            gpu.uuid.get_or_insert_with(|| card.uuid.clone());
            gpu.fault = (card.is_in_mig_mode == Some(true)).then(|| Gpu::NO_INSTANCE.into());
        }
        (Ok(card), Some(part)) => {
            let Some(instance) = card.instances.iter().find(|it| it.part == part) else {
                return;
            };
            gpu.kind = instance.name.rsplit_once(" MIG ").map(|(_, profile)| profile.into());
            gpu.model = Some(instance.name.clone());
            gpu.uuid = Some(instance.uuid.clone());
        }
    }
}
