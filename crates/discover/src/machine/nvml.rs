//! The facts about NVIDIA's cards that only NVML knows. Starting NVML can take seconds, so it is
//! asked only when a fact is needed, and its answers are cached for later launches.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::Gpu;

use super::driver::{self, Card, DriverFailure, Patience, Question};
use super::nvml_cache;

/// How long a cached "MIG mode is off" is believed for a card in persistence mode. MIG can be
/// turned on at any time, and in persistence mode it is cheap to ask again.
const MIG_MODE_LIFETIME: Duration = Duration::from_secs(60);

/// What NVML says of a card, or why NVML could not describe the card.
pub type Answer = Result<Card, DriverFailure>;

/// NVML's answers about the node's cards, by PCI address. They are fetched on first use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answers {
    /// The directory in which NVML's answers about GPU cards are cached for later launches.
    pub cache_directory: Option<PathBuf>,
    known: OnceLock<Result<BTreeMap<String, Answer>, DriverFailure>>,
}

impl Answers {
    /// Returns NVML's answers about the cards at `addresses`. Only the first call asks NVML. An
    /// error means that NVML could not be asked about any card.
    pub(super) fn about(
        &self,
        addresses: impl FnOnce() -> Vec<String>,
    ) -> Result<&BTreeMap<String, Answer>, &DriverFailure> {
        self.known.get_or_init(|| self.ask(addresses())).as_ref()
    }

    /// Returns NVML's answers about the GPU cards at `addresses`. Cached answers are used where
    /// they exist, NVML is asked about the other cards, and the cache is updated.
    fn ask(&self, mut addresses: Vec<String>) -> Result<BTreeMap<String, Answer>, DriverFailure> {
        let mut known = self.cached();
        addresses.retain(|address| !known.contains_key(address));
        if addresses.is_empty() {
            return Ok(known);
        }
        // NVML is asked for each GPU card by PCI address and not by index. That way NVML
        // initialises no other card, and an error is then known to be about the card at that
        // address.
        let answers = describe_all(addresses.iter().cloned().map(Question::CardByAddress))?;
        let mut is_cache_outdated = false;
        for (address, answer) in addresses.into_iter().zip(answers) {
            if let Some(answer) = answer.transpose() {
                is_cache_outdated |= to_cache(&answer).is_some();
                known.insert(address, answer);
            }
        }
        if is_cache_outdated && let Some(directory) = &self.cache_directory {
            let cards = known.iter().filter_map(|(pci, answer)| Some((pci, to_cache(answer)?)));
            nvml_cache::write(directory, cards.collect::<BTreeMap<_, _>>());
        }
        Ok(known)
    }

    /// Returns those of NVML's cached answers about cards that are not out of date.
    fn cached(&self) -> BTreeMap<String, Answer> {
        let (mut cards, age): (BTreeMap<String, Card>, _) =
            self.cache_directory.as_deref().and_then(nvml_cache::read).unwrap_or_default();
        if age > MIG_MODE_LIFETIME {
            cards.retain(|_, card| {
                card.is_persistent != Some(true) || card.is_in_mig_mode.is_none()
            });
        }
        cards.into_iter().map(|(pci, card)| (pci, Ok(card))).collect()
    }
}

/// Returns the card if NVML's answer about it may be cached. A card that is faulty or in MIG mode
/// is asked about on every launch, so that a repair or a change of mode is seen at once.
fn to_cache(answer: &Answer) -> Option<&Card> {
    answer.as_ref().ok().filter(|card| card.is_in_mig_mode != Some(true))
}

/// Asks NVML about every card that this process can open, in NVML's order.
pub fn all_cards() -> Result<Vec<Answer>, DriverFailure> {
    let count = driver::ask::<u32>(&[Question::CardCount], Patience::Full)?.remove(0)?;
    if count as usize > MAX_GPUS {
        return Err(DriverFailure::Error(format!("the driver counts more than {MAX_GPUS} GPUs")));
    }
    let answers = describe_all((0..count).map(Question::CardByIndex))?;
    Ok(answers.into_iter().filter_map(Result::transpose).collect())
}

/// Asks NVML about each card. If NVML does not start, the whole call fails, since that is no fault
/// of any one card.
fn describe_all(
    cards: impl Iterator<Item = Question>,
) -> Result<Vec<Result<Option<Card>, DriverFailure>>, DriverFailure> {
    let questions: Vec<Question> = [Question::StartNvml].into_iter().chain(cards).collect();
    let mut answers = driver::ask(&questions, Patience::Full)?;
    answers.remove(0)?;
    Ok(answers)
}

/// Copies what NVML said of a card into `gpu`, which is that card or one of its MIG instances.
pub fn learn(gpu: &mut Gpu, answer: &Answer) {
    match (answer, gpu.part) {
        (Err(fault), _) => gpu.fault = Some(super::one_line(fault)),
        (Ok(card), None) => {
            gpu.uuid.get_or_insert_with(|| card.uuid.clone());
            let is_in_mig_mode = card.is_in_mig_mode == Some(true);
            gpu.fault = if is_in_mig_mode { Some(Gpu::NO_INSTANCE.into()) } else { None };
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
