//! Matches a sweep's items to the lines of its job log. An item is known by its values and not by
//! its number, so the user may add, remove and reorder items before `--resume`.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::LoggedTry;
use crate::modes::sweep::items::Items;
use crate::spec::ItemValues;

/// The values by which `--resume` recognises an item.
#[derive(PartialEq, Eq, Hash)]
enum ItemKey {
    /// The number of an item of `--array`, or the text of a line of the `--each-line` file.
    Text(String),
    /// The values of a grid's item, whatever the order of the parameters.
    Parameters(BTreeMap<String, String>),
}

impl ItemKey {
    fn of(item: &ItemValues) -> Self {
        match item.parameters() {
            [] => Self::Text(item.text().to_string_lossy().into()),
            parameters => Self::Parameters(parameters.iter().cloned().collect()),
        }
    }
}

/// What the job log says about one item of a sweep, or about several items that have equal values,
/// such as two equal lines of the `--each-line` file.
#[derive(Default)]
struct PastItem {
    /// The index that the sweep's item had in its latest try in the job log.
    last_index: u32,
    /// The index that the sweep's item had in each logged try that succeeded. An `--each-line` file
    /// may list the same line several times, and then needs as many successes.
    successes: Vec<u32>,
}

/// The items that appear in a job log.
#[derive(Default)]
pub struct PastItems(HashMap<ItemKey, PastItem>);

impl PastItems {
    pub fn add(&mut self, logged: LoggedTry) {
        let key = if logged.params.is_empty() {
            ItemKey::Text(logged.item)
        } else {
            ItemKey::Parameters(logged.params)
        };
        let past = self.0.entry(key).or_default();
        past.last_index = logged.index;
        if logged.status == 0 && !logged.interrupted {
            past.successes.push(logged.index);
        }
    }
}

/// Returns, for each of the sweep's items, whether the job log shows that it has succeeded. The
/// items of a parameter grid also get back the numbers that they have in the log.
pub fn find_done_items(mut past_items: PastItems, items: &mut Items) -> Vec<bool> {
    if items.is_grid() {
        restore_indices(&past_items, items);
    }
    for past in past_items.0.values_mut() {
        past.successes.sort_unstable();
    }
    // If the `--each-line` file has equal lines, a success in the job log first counts for the line
    // that has the logged line number.
    let mut done = vec![false; items.count()];
    let mut successes_used: HashMap<ItemKey, usize> = HashMap::new();
    for (position, item) in items.iter().enumerate() {
        let key = ItemKey::of(&item);
        if let Some(past) = past_items.0.get(&key)
            && past.successes.binary_search(&item.index).is_ok()
        {
            done[position] = true;
            *successes_used.entry(key).or_default() += 1;
        }
    }
    // The job log's successes that matched no line by number belong to lines that have moved in the
    // `--each-line` file.
    for (position, item) in items.iter().enumerate() {
        let key = ItemKey::of(&item);
        let Some(past) = past_items.0.get(&key) else { continue };
        let used = successes_used.entry(key).or_default();
        if !done[position] && *used < past.successes.len() {
            done[position] = true;
            *used += 1;
        }
    }
    done
}

/// A new value in a grid shifts the numbers of the later combinations, which would make `%a` name
/// another item's files. So a logged item keeps its number, and a new item gets an unused number.
fn restore_indices(past_items: &PastItems, items: &mut Items) {
    let logged_indices: HashSet<u32> = past_items.0.values().map(|it| it.last_index).collect();
    let mut taken = logged_indices.clone();
    let mut displaced_positions = Vec::new();
    for position in 0..items.count() {
        let item = items.values(position);
        if let Some(past) = past_items.0.get(&ItemKey::of(&item)) {
            items.set_index(position, past.last_index);
        } else if logged_indices.contains(&item.index) {
            displaced_positions.push(position);
        } else {
            taken.insert(item.index);
        }
    }
    let unused_indices = (1..).filter(|index| !taken.contains(index));
    for (position, index) in displaced_positions.into_iter().zip(unused_indices) {
        items.set_index(position, index);
    }
}
