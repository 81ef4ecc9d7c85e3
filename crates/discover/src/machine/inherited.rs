//! Reads the visibility variables that steprun inherited, such as `CUDA_VISIBLE_DEVICES`, exactly
//! as each vendor's runtime would read them.

use std::collections::BTreeSet;

use steprun_plan::message::Refusal;
use steprun_plan::node::visibility::{
    BY_PCI_ADDRESS, CUDA, CUDA_ORDER, Counted, HIERARCHY, HIP, LEVEL_ZERO, LEVEL_ZERO_ORDER,
    OPENCL, ROCR, counted, is_uuid, runtimes_of,
};
use steprun_plan::node::{Gpu, NodeIndex, Vendor};

use super::Machine;

/// A function that returns the value of an environment variable.
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;
/// The GPUs that a GPU runtime such as CUDA would show, in its order, with the name of the
/// environment variable that selected them. `None` if no variable narrows that runtime's GPUs.
type Narrowed<'a> = Result<Option<(Vec<Counted<'a>>, &'static str)>, Refusal>;

/// Returns those of the `openable` GPUs that inherited variables such as `CUDA_VISIBLE_DEVICES`
/// leave visible, in ascending order, with the name of the variable that narrowed them. Returns
/// `None` if no such variable is set.
///
/// To read indices that a manager wrote, which are always in PCI order, have `variable` return
/// `PCI_BUS_ID` for `CUDA_DEVICE_ORDER`.
pub fn inherited(
    node: &Machine,
    openable: &[NodeIndex],
    variable: Environment<'_>,
) -> Result<Option<(Vec<NodeIndex>, &'static str)>, Refusal> {
    let mut left = inherited_in_order(node, openable, variable)?;
    if let Some((gpus, _)) = &mut left {
        gpus.sort_unstable();
    }
    Ok(left)
}

/// Returns the GPUs that `CUDA_VISIBLE_DEVICES` and the like leave visible, as [`inherited`] does,
/// but with each vendor's GPUs in the order in which that vendor's runtime would number them.
pub fn inherited_in_order(
    node: &Machine,
    openable: &[NodeIndex],
    variable: Environment<'_>,
) -> Result<Option<(Vec<NodeIndex>, &'static str)>, Refusal> {
    let mut left = openable.to_vec();
    let mut source = None;
    for runtime in runtimes_of(node) {
        let counted = counted(node, openable, runtime.vendor);
        let read = match runtime.vendor {
            Vendor::Nvidia => as_cuda,
            Vendor::Amd => as_rocm,
            Vendor::Intel => as_level_zero,
        };
        if let Some((kept, name)) = read(node, &counted, variable)? {
            left.retain(|index| {
                node[*index].vendor != runtime.vendor || position_in(&kept, *index).is_some()
            });
            if runtime.follows_the_list {
                left.sort_by_cached_key(|&index| position_in(&kept, index));
            }
            source = source.or(Some(name));
        }
    }
    Ok(source.map(|name| (left, name)))
}

fn position_in(counted: &[Counted<'_>], gpu: NodeIndex) -> Option<usize> {
    counted.iter().position(|candidate| candidate.index == Some(gpu))
}

/// Returns the positions in `counted` of the GPUs whose UUIDs start with `entry`.
fn by_uuid(node: &Machine, counted: &[Counted<'_>], entry: &str) -> Result<Vec<usize>, Refusal> {
    let named = node.gpus_named(entry)?;
    let mut positions = Vec::new();
    for (position, candidate) in counted.iter().enumerate() {
        let is_named = match candidate.index {
            Some(index) => named.contains(&index),
            None => candidate.gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(entry)),
        };
        if is_named {
            positions.push(position);
        }
    }
    Ok(positions)
}

/// Parses a number in C's notation, where `0x10` is 16 and `010` is 8.
fn c_number(entry: &str) -> Option<usize> {
    let entry = entry.trim().to_ascii_lowercase();
    let (digits, radix) = match entry.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None => (entry.as_str(), if entry.starts_with('0') { 8 } else { 10 }),
    };
    usize::from_str_radix(digits, radix).ok()
}

/// Reads `CUDA_VISIBLE_DEVICES` as CUDA does. Refuses a list of indices whose meaning depends on an
/// order that only CUDA knows.
fn as_cuda<'a>(node: &Machine, counted: &[Counted<'a>], variable: Environment<'_>) -> Narrowed<'a> {
    let Some(list) = variable(CUDA) else { return Ok(None) };
    // CUDA's indices count cards. The index of a card in MIG mode means its first instance.
    let cards: Vec<usize> =
        (0..counted.len()).filter(|&place| is_first_of_its_card(counted, place)).collect();
    let (places, has_index) = cuda_places(node, counted, &cards, &list)?;
    let unclear = Refusal::bad_job(format!("{CUDA}={list} does not say which GPUs it means"));

    if has_index && counted.iter().any(|it| it.gpu.is_hidden() && it.gpu.pci.is_none()) {
        return Err(unclear
            .detail("CUDA also counts GPUs that this container's /proc/driver/nvidia does not list")
            .remedy("unset it, or name them by UUID"));
    }
    // NVIDIA does not document where CUDA counts a card in MIG mode, and some users have found such
    // cards counted last. So CUDA_VISIBLE_DEVICES is accepted only if it means the same GPUs
    // whether such cards are counted in PCI order or last.
    let mut mig_last = cards.clone();
    mig_last.sort_by_key(|&place| counted[place].gpu.is_mig());
    if mig_last != cards
        && BTreeSet::from_iter(&cuda_places(node, counted, &mig_last, &list)?.0)
            != BTreeSet::from_iter(&places)
    {
        return Err(unclear
            .detail("CUDA may count the cards in MIG mode after the others, unlike nvidia-smi")
            .remedy("name them by the UUIDs that `nvidia-smi -L` shows"));
    }
    // Unless CUDA_DEVICE_ORDER says otherwise, CUDA counts the fastest GPU first, and only CUDA
    // knows which model it takes to be the fastest.
    let sound = cards.iter().map(|&place| counted[place].gpu).filter(|gpu| gpu.fault.is_none());
    let models = sound.map(|gpu| gpu.model.as_deref()?.split(" MIG ").next());
    let is_mixed = models.collect::<BTreeSet<_>>().len() > 1;
    let is_in_bus_order = variable(CUDA_ORDER).is_some_and(|order| order == BY_PCI_ADDRESS);
    if has_index && is_mixed && !is_in_bus_order && places.len() < cards.len() {
        return Err(unclear
            .detail(
                "this node's GPUs differ, and CUDA may count them in another order than nvidia-smi",
            )
            .remedy(format!("export {CUDA_ORDER}={BY_PCI_ADDRESS}, or name them by UUID")));
    }
    Ok(Some((places.into_iter().map(|place| counted[place]).collect(), CUDA)))
}

/// Whether the GPU at this position is a whole card, or the first MIG instance of its card.
fn is_first_of_its_card(counted: &[Counted<'_>], place: usize) -> bool {
    let gpu = counted[place].gpu;
    place == 0 || !gpu.is_mig() || gpu.pci != counted[place - 1].gpu.pci
}

/// Returns the positions in `counted` of the GPUs that a value of `CUDA_VISIBLE_DEVICES` names, and
/// whether any was named by index. Index N means the position `cards[N]`.
///
/// As in CUDA, an invalid entry ends the list, and a repeated entry makes the whole list empty.
fn cuda_places(
    node: &Machine,
    counted: &[Counted<'_>],
    cards: &[usize],
    list: &str,
) -> Result<(Vec<usize>, bool), Refusal> {
    let mut places = Vec::new();
    let mut has_index = false;
    for entry in list.split(',').map(str::trim) {
        let place = if is_uuid(entry) {
            cuda_uuid_entry(node, counted, entry)?
        } else {
            leading_number(entry).and_then(|index| cards.get(index).copied())
        };
        let Some(place) = place else { break };
        if places.contains(&place) {
            return Ok((Vec::new(), false));
        }
        has_index |= !is_uuid(entry);
        places.push(place);
    }
    Ok((places, has_index))
}

/// Returns the position of the GPU that CUDA takes a UUID, or the start of a UUID, to mean. The
/// UUID of a card in MIG mode means the card's first instance.
fn cuda_uuid_entry(
    node: &Machine,
    counted: &[Counted<'_>],
    entry: &str,
) -> Result<Option<usize>, Refusal> {
    let named = by_uuid(node, counted, entry)?;
    let Some(&first) = named.first() else { return Ok(None) };
    let first_gpu: &Gpu = counted[first].gpu;
    let is_one_mig_card = entry.starts_with("GPU-")
        && first_gpu.is_mig()
        && named.iter().all(|&other| counted[other].gpu.pci == first_gpu.pci);
    Ok(if named.len() == 1 || is_one_mig_card { Some(first) } else { None })
}

/// Parses the number at the start of `entry` and ignores the rest, as `strtoul` does.
fn leading_number(entry: &str) -> Option<usize> {
    let sign = usize::from(entry.starts_with(['+', '-']));
    let digits = entry[sign..].bytes().take_while(u8::is_ascii_digit).count();
    usize::try_from(entry[..sign + digits].parse::<isize>().ok()?).ok()
}

/// Reads AMD's variables as ROCm does. `ROCR_VISIBLE_DEVICES` selects first, and HIP's or OpenCL's
/// variable selects again among the GPUs that are left. An invalid entry ends a list.
fn as_rocm<'a>(node: &Machine, counted: &[Counted<'a>], variable: Environment<'_>) -> Narrowed<'a> {
    let has_nvidia = node.gpus.iter().any(|gpu| gpu.vendor == Vendor::Nvidia);
    let outer = variable(ROCR).map(|list| (ROCR, list));
    // HIP also reads CUDA_VISIBLE_DEVICES, but on a node that has NVIDIA's GPUs that variable is
    // taken to be meant only for NVIDIA's.
    let inner_names: &[&'static str] =
        if has_nvidia { &[HIP, OPENCL] } else { &[HIP, CUDA, OPENCL] };
    let inner = inner_names.iter().find_map(|&name| Some((name, variable(name)?)));
    // Resource managers export the same list of GPUs in several variables, and mean it to be
    // applied only once.
    let inner = inner.filter(|(_, list)| outer.as_ref().is_none_or(|(_, same)| same != list));
    let mut left = counted.to_vec();
    let mut source = None;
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

/// Reads one entry of `ROCR_VISIBLE_DEVICES`. ROCr ignores case and spaces, and accepts the start
/// of a UUID only if exactly one GPU has it.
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
    Ok(if let [only] = named[..] { Some(only) } else { None })
}

/// Reads one entry of `HIP_VISIBLE_DEVICES`. HIP accepts no space, sign or leading zero in a
/// number, and takes the start of a UUID to mean the first GPU that has it.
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

/// Reads `ZE_AFFINITY_MASK` as Intel's Level Zero does. An entry is the number of a tile or, under
/// the composite hierarchy, is `CARD` or `CARD.TILE`. An entry that names no GPU is skipped.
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
    let mut shown = Vec::new();
    for entry in list.split(',') {
        shown.extend_from_slice(level_zero_entry(&devices, by_card, entry).unwrap_or_default());
    }
    Ok(Some((shown, LEVEL_ZERO)))
}

/// Returns the GPUs that one entry of `ZE_AFFINITY_MASK` names. Each of `devices` is a card's tiles
/// if `by_card` is set, and a single GPU otherwise.
fn level_zero_entry<'a, 'b>(
    devices: &[&'b [Counted<'a>]],
    by_card: bool,
    entry: &str,
) -> Option<&'b [Counted<'a>]> {
    match entry.split_once('.') {
        None => devices.get(c_number(entry)?).copied(),
        Some((card, tile)) if by_card => {
            devices.get(c_number(card)?)?.get(c_number(tile)?).map(std::slice::from_ref)
        }
        Some(_) => None,
    }
}
