//! NVML's answers, kept for the rest of the boot. Each user has a file of their own and believes
//! no other, so that no one can give another user, or root, false answers.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::nvml::{Answer, Card};
use super::tree::Tree;

/// MIG mode can be turned on at any time, and in persistence mode asking again is cheap.
const MIG_MODE_LIFETIME: Duration = Duration::from_secs(60);
const PRIVATE: u32 = 0o600;

#[derive(Serialize, Deserialize)]
struct Cache {
    boot: String,
    cards: BTreeMap<String, Card>,
}

/// A fault or a MIG mode is asked about each time, so that its end is seen at once.
pub fn keeps(answer: &Answer) -> bool {
    answer.as_ref().is_ok_and(|card| card.is_in_mig_mode != Some(true))
}

pub fn read(directory: &Path) -> Option<BTreeMap<String, Answer>> {
    let safely = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(safely).open(path_in(directory)).ok()?;
    let status = file.metadata().ok()?;
    let is_ours = status.uid() == geteuid().as_raw() && status.mode() & 0o777 & !PRIVATE == 0;
    if !(is_ours && status.is_file() && status.nlink() == 1) {
        return None;
    }
    let Cache { boot, mut cards } = serde_json::from_reader(std::io::BufReader::new(file)).ok()?;
    if status.modified().ok()?.elapsed().is_ok_and(|age| age > MIG_MODE_LIFETIME) {
        cards.retain(|_, card| !card.is_persistent || card.is_in_mig_mode.is_none());
    }
    (boot == boot_id()?).then(|| cards.into_iter().map(|(pci, card)| (pci, Ok(card))).collect())
}

/// A failure only means that the next launch asks again.
pub fn write(directory: &Path, answers: &BTreeMap<String, Answer>) -> Option<()> {
    let kept = answers.iter().filter(|(_, answer)| keeps(answer));
    let cards = kept.filter_map(|(pci, answer)| Some((pci.clone(), answer.clone().ok()?)));
    let text = serde_json::to_vec(&Cache { boot: boot_id()?, cards: cards.collect() }).ok()?;
    // Past `ulimit -f`, a write would kill this process.
    if getrlimit(Resource::RLIMIT_FSIZE).ok()?.0 < text.len() as u64 {
        return None;
    }
    let path = path_in(directory);
    let draft = path.with_extension(std::process::id().to_string());
    let mut file = File::options().write(true).create_new(true).mode(PRIVATE).open(&draft).ok()?;
    let written = file.write_all(&text).and_then(|()| fs::rename(&draft, &path));
    written.or_else(|_| fs::remove_file(&draft)).ok()
}

fn path_in(directory: &Path) -> PathBuf {
    directory.join(format!(".nvml-{}", geteuid()))
}

fn boot_id() -> Option<String> {
    Tree::live().text("proc/sys/kernel/random/boot_id").ok()?
}
