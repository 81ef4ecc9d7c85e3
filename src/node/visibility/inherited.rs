//! Visibility variables that steprun itself was given, read as each runtime reads them.

use super::{
    BY_PCI_ADDRESS, CUDA, CUDA_ORDER, Counted, HIERARCHY, HIP, LEVEL_ZERO, OPENCL, ROCR, counted,
    runtimes_of,
};
use crate::message::Refusal;
use crate::node::{Node, NodeIndex, Vendor};

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;
type Narrowed<'a> = Result<Option<(Vec<Counted<'a>>, &'static str)>, Refusal>;
pub(super) type Reader = for<'a> fn(&Node, &[Counted<'a>], Environment<'_>) -> Narrowed<'a>;

/// The GPUs, ascending, that inherited variables leave to a process that can open `openable`,
/// with the variable that says so. `None` when no variable narrows them.
///
/// A manager's indices are in PCI order: for those, have `variable` say so in `CUDA_DEVICE_ORDER`.
pub fn inherited(
    node: &Node,
    openable: &[NodeIndex],
    variable: Environment<'_>,
) -> Result<Option<(Vec<NodeIndex>, &'static str)>, Refusal> {
    let (mut left, mut source) = (openable.to_vec(), None);
    for runtime in runtimes_of(node) {
        let counted = counted(node, openable, runtime.vendor);
        if let Some((kept, name)) = (runtime.read)(node, &counted, variable)? {
            left.retain(|&index| {
                node[index].vendor != runtime.vendor
                    || kept.iter().any(|it| it.index == Some(index))
            });
            source = source.or(Some(name));
        }
    }
    left.sort_unstable();
    Ok(source.map(|name| (left, name)))
}

/// The place in `counted` of the one GPU whose UUID starts with `entry`.
fn by_uuid(node: &Node, counted: &[Counted<'_>], entry: &str) -> Result<Option<usize>, Refusal> {
    let named = node.gpus_named(entry)?;
    let is_named = |it: &Counted<'_>| match it.index {
        Some(index) => named.contains(&index),
        None => it.gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(entry)),
    };
    let mut places = (0..counted.len()).filter(|&place| is_named(&counted[place]));
    // CUDA takes a card in MIG mode to mean its first instance.
    let is_same_card = |first: usize, other: usize| {
        entry.starts_with("GPU-")
            && counted[first].gpu.is_mig()
            && counted[first].gpu.pci == counted[other].gpu.pci
    };
    Ok(places.next().filter(|&first| places.all(|other| is_same_card(first, other))))
}

/// An invalid entry ends the list, and a repeated one voids it.
pub(super) fn as_cuda<'a>(
    node: &Node,
    counted: &[Counted<'a>],
    variable: Environment<'_>,
) -> Narrowed<'a> {
    let Some(list) = variable(CUDA) else { return Ok(None) };
    // An index counts cards, and means the first instance of one in MIG mode.
    let starts_a_card = |&place: &usize| {
        let gpu = counted[place].gpu;
        place == 0 || !gpu.is_mig() || gpu.pci != counted[place - 1].gpu.pci
    };
    let cards: Vec<usize> = (0..counted.len()).filter(starts_a_card).collect();
    let (mut places, mut has_index) = (Vec::new(), false);
    for entry in list.split(',').map(str::trim) {
        let place = if entry.starts_with("GPU-") || entry.starts_with("MIG-") {
            by_uuid(node, counted, entry)?
        } else {
            // As strtoul does, it stops at the first character that is not a digit.
            let digits = entry.strip_prefix('+').unwrap_or(entry);
            let digits = digits.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
            let place = digits.parse().ok().and_then(|card: usize| cards.get(card).copied());
            has_index |= place.is_some();
            place
        };
        match place {
            None => break,
            Some(place) if places.contains(&place) => return Ok(Some((Vec::new(), CUDA))),
            Some(place) => places.push(place),
        }
    }
    // Left to itself, CUDA puts the fastest first, and only it knows which that is.
    let model = |place: usize| counted[place].gpu.model.as_deref()?.split(" MIG ").next();
    let is_mixed = cards.windows(2).any(|pair| model(pair[0]) != model(pair[1]));
    let is_in_bus_order = variable(CUDA_ORDER).is_some_and(|order| order == BY_PCI_ADDRESS);
    if has_index && is_mixed && !is_in_bus_order && places.len() < cards.len() {
        return Err(Refusal::new(format!("{CUDA}={list} does not say which GPUs it means"))
            .detail(
                "this node's GPUs differ, and CUDA may count them in another order than nvidia-smi",
            )
            .remedy(format!("export {CUDA_ORDER}={BY_PCI_ADDRESS}, or name them by UUID")));
    }
    Ok(Some((places.into_iter().map(|place| counted[place]).collect(), CUDA)))
}

/// ROCr filters first, and HIP or OpenCL again within what is left.
pub(super) fn as_rocm<'a>(
    node: &Node,
    counted: &[Counted<'a>],
    variable: Environment<'_>,
) -> Narrowed<'a> {
    let set = |name: &'static str| variable(name).map(|list| (name, list));
    let has_nvidia = node.gpus.iter().any(|gpu| gpu.vendor == Vendor::Nvidia);
    let outer = set(ROCR);
    let inner = set(HIP).or_else(|| set(CUDA).filter(|_| !has_nvidia)).or_else(|| set(OPENCL));
    // Managers export one list under several names, and mean it once.
    let inner = inner.filter(|(_, list)| outer.as_ref().is_none_or(|(_, same)| same != list));
    let (mut left, mut source) = (counted.to_vec(), None);
    for (name, list) in outer.into_iter().chain(inner) {
        let mut places = Vec::new();
        for entry in list.split(',').map(str::trim) {
            let place = match entry.parse::<usize>() {
                Ok(place) => (place < left.len()).then_some(place),
                Err(_) if entry.starts_with("GPU-") => by_uuid(node, &left, entry)?,
                Err(_) => None,
            };
            match place {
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

/// Entries count tiles, or under another hierarchy are `CARD` or `CARD.TILE`. One that names
/// nothing is skipped.
pub(super) fn as_level_zero<'a>(
    _: &Node,
    counted: &[Counted<'a>],
    variable: Environment<'_>,
) -> Narrowed<'a> {
    let Some(list) = variable(LEVEL_ZERO).filter(|list| !["", "default"].contains(&list.as_str()))
    else {
        return Ok(None);
    };
    let by_card = variable(HIERARCHY).is_some_and(|it| it == "COMPOSITE");
    let devices: Vec<&[Counted<'a>]> =
        counted.chunk_by(|a, b| by_card && a.gpu.is_tile() && a.gpu.pci == b.gpu.pci).collect();
    let named = |entry: &str| match entry.trim().split_once('.') {
        None => devices.get(entry.trim().parse::<usize>().ok()?).copied(),
        Some((card, tile)) if by_card => {
            let tiles = devices.get(card.parse::<usize>().ok()?)?;
            tiles.get(tile.parse::<usize>().ok()?).map(std::slice::from_ref)
        }
        Some(_) => None,
    };
    Ok(Some((list.split(',').filter_map(named).flatten().copied().collect(), LEVEL_ZERO)))
}
