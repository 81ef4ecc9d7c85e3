//! Visibility variables that steprun itself was given, read as each runtime reads them.

use std::collections::BTreeSet;

use steprun_plan::message::Refusal;
use steprun_plan::node::visibility::{
    BY_PCI_ADDRESS, CUDA, CUDA_ORDER, Counted, HIERARCHY, HIP, LEVEL_ZERO, LEVEL_ZERO_ORDER,
    OPENCL, ROCR, counted, is_uuid, runtimes_of,
};
use steprun_plan::node::{Gpu, NodeIndex, Vendor};

use super::Machine;

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;
type Narrowed<'a> = Result<Option<(Vec<Counted<'a>>, &'static str)>, Refusal>;

/// The GPUs, ascending, that inherited variables leave to a process that can open `openable`,
/// with the variable that says so. `None` when no variable narrows them.
///
/// A manager's indices are in PCI order: for those, have `variable` say so in `CUDA_DEVICE_ORDER`.
pub fn inherited(
    node: &Machine,
    openable: &[NodeIndex],
    variable: Environment<'_>,
) -> Result<Option<(Vec<NodeIndex>, &'static str)>, Refusal> {
    let mut left = inherited_in_order(node, openable, variable)?;
    left.iter_mut().for_each(|(gpus, _)| gpus.sort_unstable());
    Ok(left)
}

/// The same, with each vendor's GPUs in the order in which its runtime would number them.
pub fn inherited_in_order(
    node: &Machine,
    openable: &[NodeIndex],
    variable: Environment<'_>,
) -> Result<Option<(Vec<NodeIndex>, &'static str)>, Refusal> {
    let (mut left, mut source) = (openable.to_vec(), None);
    for runtime in runtimes_of(node) {
        let counted = counted(node, openable, runtime.vendor);
        let read = match runtime.vendor {
            Vendor::Nvidia => as_cuda,
            Vendor::Amd => as_rocm,
            Vendor::Intel => as_level_zero,
        };
        if let Some((kept, name)) = read(node, &counted, variable)? {
            let place = |index: &NodeIndex| kept.iter().position(|it| it.index == Some(*index));
            left.retain(|index| node[*index].vendor != runtime.vendor || place(index).is_some());
            if runtime.follows_the_list {
                left.sort_by_cached_key(place);
            }
            source = source.or(Some(name));
        }
    }
    Ok(source.map(|name| (left, name)))
}

/// The places in `counted` of the GPUs whose UUIDs start with `entry`.
fn by_uuid(node: &Machine, counted: &[Counted<'_>], entry: &str) -> Result<Vec<usize>, Refusal> {
    let named = node.gpus_named(entry)?;
    let is_named = |it: &Counted<'_>| match it.index {
        Some(index) => named.contains(&index),
        None => it.gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(entry)),
    };
    Ok((0..counted.len()).filter(|&place| is_named(&counted[place])).collect())
}

/// A number as C writes it, where `010` is 8.
fn c_number(entry: &str) -> Option<usize> {
    let entry = entry.trim().to_ascii_lowercase();
    let (digits, radix) = match entry.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None => (entry.as_str(), if entry.starts_with('0') { 8 } else { 10 }),
    };
    usize::from_str_radix(digits, radix).ok()
}

fn as_cuda<'a>(node: &Machine, counted: &[Counted<'a>], variable: Environment<'_>) -> Narrowed<'a> {
    let Some(list) = variable(CUDA) else { return Ok(None) };
    // An index counts cards, and means the first instance of one in MIG mode.
    let starts_a_card = |&place: &usize| {
        let gpu = counted[place].gpu;
        place == 0 || !gpu.is_mig() || gpu.pci != counted[place - 1].gpu.pci
    };
    let cards: Vec<usize> = (0..counted.len()).filter(starts_a_card).collect();
    let (places, has_index) = cuda_places(node, counted, &cards, &list)?;
    let unclear = || Refusal::bad_job(format!("{CUDA}={list} does not say which GPUs it means"));

    if has_index && counted.iter().any(|it| it.gpu.is_hidden() && it.gpu.pci.is_none()) {
        return Err(unclear()
            .detail("CUDA also counts GPUs that this container's /proc/driver/nvidia does not list")
            .remedy("unset it, or name them by UUID"));
    }
    // NVIDIA does not say where CUDA counts a card in MIG mode. Some who tried found it last.
    let mut mig_last = cards.clone();
    mig_last.sort_by_key(|&place| counted[place].gpu.is_mig());
    let set = |places: &[usize]| BTreeSet::from_iter(places.iter().copied());
    if mig_last != cards && set(&cuda_places(node, counted, &mig_last, &list)?.0) != set(&places) {
        return Err(unclear()
            .detail("CUDA may count the cards in MIG mode after the others, unlike nvidia-smi")
            .remedy("name them by the UUIDs that `nvidia-smi -L` shows"));
    }
    // Left to itself, CUDA puts the fastest first, and only it knows which that is.
    let sound = cards.iter().map(|&place| counted[place].gpu).filter(|gpu| gpu.fault.is_none());
    let models = sound.map(|gpu| gpu.model.as_deref()?.split(" MIG ").next());
    let is_mixed = models.collect::<BTreeSet<_>>().len() > 1;
    let is_in_bus_order = variable(CUDA_ORDER).is_some_and(|order| order == BY_PCI_ADDRESS);
    if has_index && is_mixed && !is_in_bus_order && places.len() < cards.len() {
        return Err(unclear()
            .detail(
                "this node's GPUs differ, and CUDA may count them in another order than nvidia-smi",
            )
            .remedy(format!("export {CUDA_ORDER}={BY_PCI_ADDRESS}, or name them by UUID")));
    }
    Ok(Some((places.into_iter().map(|place| counted[place]).collect(), CUDA)))
}

/// What `list` names if its indices count `cards`, and whether it uses any. An invalid entry ends
/// the list, and a repeated one voids it.
fn cuda_places(
    node: &Machine,
    counted: &[Counted<'_>],
    cards: &[usize],
    list: &str,
) -> Result<(Vec<usize>, bool), Refusal> {
    let (mut places, mut has_index) = (Vec::new(), false);
    for entry in list.split(',').map(str::trim) {
        let place = if is_uuid(entry) {
            let named = by_uuid(node, counted, entry)?;
            let is_one_mig_card = |first: &Gpu| {
                let is_on_it = |&other: &usize| counted[other].gpu.pci == first.pci;
                entry.starts_with("GPU-") && first.is_mig() && named.iter().all(is_on_it)
            };
            named
                .first()
                .copied()
                .filter(|&it| named.len() == 1 || is_one_mig_card(counted[it].gpu))
        } else {
            // As strtoul does, it stops at the first character that is not a digit.
            let sign = usize::from(entry.starts_with(['+', '-']));
            let digits = entry[sign..].bytes().take_while(u8::is_ascii_digit).count();
            let index = entry[..sign + digits].parse::<isize>().ok();
            let place = index.and_then(|index| cards.get(usize::try_from(index).ok()?).copied());
            has_index |= place.is_some();
            place
        };
        let Some(place) = place else { break };
        if places.contains(&place) {
            return Ok((Vec::new(), false));
        }
        places.push(place);
    }
    Ok((places, has_index))
}

/// ROCr filters first, and HIP or OpenCL again within what is left. An invalid entry ends a list.
fn as_rocm<'a>(node: &Machine, counted: &[Counted<'a>], variable: Environment<'_>) -> Narrowed<'a> {
    let set = |name: &'static str| variable(name).map(|list| (name, list));
    let has_nvidia = node.gpus.iter().any(|gpu| gpu.vendor == Vendor::Nvidia);
    let outer = set(ROCR);
    let inner = set(HIP).or_else(|| set(CUDA).filter(|_| !has_nvidia)).or_else(|| set(OPENCL));
    // Managers export one list under several names, and mean it once.
    let inner = inner.filter(|(_, list)| outer.as_ref().is_none_or(|(_, same)| same != list));
    let (mut left, mut source) = (counted.to_vec(), None);
    for (name, list) in outer.into_iter().chain(inner) {
        let read = if name == ROCR { rocr_entry } else { hip_entry };
        let mut places = Vec::new();
        for entry in list.split(',') {
            match read(node, &left, entry)?.filter(|&place| place < left.len()) {
                Some(place) if !places.contains(&place) => places.push(place),
                Some(_) if name != ROCR => {}
                _ => break,
            }
        }
        if source.is_none() || places.len() < left.len() {
            source = Some(name);
        }
        left = places.into_iter().map(|place| left[place]).collect();
    }
    Ok(source.map(|name| (left, name)))
}

/// Case and spaces do not matter, and the start of a UUID must be of one GPU alone.
fn rocr_entry(
    node: &Machine,
    counted: &[Counted<'_>],
    entry: &str,
) -> Result<Option<usize>, Refusal> {
    let entry = entry.trim().to_ascii_lowercase();
    let Some(digits) = entry.strip_prefix("gpu-").filter(|digits| !digits.is_empty()) else {
        return Ok(c_number(&entry));
    };
    let named = by_uuid(node, counted, &format!("GPU-{digits}"))?;
    Ok(named.first().copied().filter(|_| named.len() == 1))
}

/// A number has no space, sign or leading zero, and the start of a UUID means the first to have it.
fn hip_entry(
    node: &Machine,
    counted: &[Counted<'_>],
    entry: &str,
) -> Result<Option<usize>, Refusal> {
    if entry.starts_with("GPU-") {
        return Ok(by_uuid(node, counted, entry)?.first().copied());
    }
    Ok(entry.parse().ok().filter(|place: &usize| place.to_string() == entry))
}

/// Entries count tiles, or under the composite hierarchy are `CARD` or `CARD.TILE`. One that names
/// nothing is skipped.
fn as_level_zero<'a>(
    _: &Machine,
    counted: &[Counted<'a>],
    variable: Environment<'_>,
) -> Narrowed<'a> {
    let Some(list) = variable(LEVEL_ZERO).filter(|list| !["", "default"].contains(&list.as_str()))
    else {
        return Ok(None);
    };
    let mut counted = counted.to_vec();
    if variable(LEVEL_ZERO_ORDER).and_then(|it| c_number(&it)).is_some_and(|it| it != 0) {
        counted.sort_by_key(|it| it.gpu.bus_order());
    }
    let by_card = match variable(HIERARCHY).as_deref() {
        Some("COMPOSITE") => true,
        Some("FLAT" | "COMBINED") => false,
        _ => !counted.iter().any(|it| it.gpu.is_tile()),
    };
    let devices: Vec<&[Counted<'a>]> =
        counted.chunk_by(|a, b| by_card && a.gpu.is_tile() && a.gpu.pci == b.gpu.pci).collect();
    let named = |entry: &str| match entry.split_once('.') {
        None => devices.get(c_number(entry)?).copied(),
        Some((card, tile)) if by_card => {
            devices.get(c_number(card)?)?.get(c_number(tile)?).map(std::slice::from_ref)
        }
        Some(_) => None,
    };
    Ok(Some((list.split(',').filter_map(named).flatten().copied().collect(), LEVEL_ZERO)))
}
