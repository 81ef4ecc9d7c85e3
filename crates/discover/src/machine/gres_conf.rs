//! Reads Slurm's `gres.conf`, and turns one node's GPUs into the `[[gpu]]` entries of steprun's
//! config.

use std::cmp::Reverse;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::message::{Refusal, ranges};
use steprun_plan::node::Node;
use steprun_plan::units::CpuSet;

use super::{CpuGroups, GpuEntry};
use crate::host_list;
use crate::input::check_utf8;

const MAX_LINE_BYTES: usize = 16 << 10;
const KEYS: [&str; 13] = [
    "autodetect",
    "cores",
    "count",
    "cpus",
    "file",
    "files",
    "flags",
    "link",
    "links",
    "multiplefiles",
    "name",
    "nodename",
    "type",
];
const VENDOR_FLAGS: [(&str, &str); 3] =
    [("nvidia_gpu_env", "nvidia"), ("amd_gpu_env", "amd"), ("intel_gpu_env", "intel")];

/// Returns the GPUs that the `gres.conf` in `text` lists for the host called `name`, in the order
/// of Slurm's GPU numbers. `node` is that host's topology. The list is empty if the file leaves the
/// GPUs to `AutoDetect`.
pub fn entries(text: &str, name: &str, node: &Node) -> Result<Vec<GpuEntry>> {
    let cores = logical_cores(node);
    let mut host = HostGpus::default();
    for (number, line) in logical_lines(text) {
        host.add_line(&line, name, &cores).with_context(|| format!("line {number}"))?;
    }
    let HostGpus { mut entries, global_detection, local_detection } = host;
    let detection = local_detection.or(global_detection).filter(|mode| mode != "off");
    ensure!(
        detection.is_some() || !entries.is_empty(),
        Refusal::bad_config(format!("no line gives {name} a GPU with a File"))
            .remedy("for another node's GPUs, use --node-name")
    );
    if let Some(detection) = detection {
        sort_as_detected(&mut entries, &detection, node);
    }
    Ok(entries)
}

/// What the lines of `gres.conf` that have been read so far say about one host.
#[derive(Default)]
struct HostGpus {
    entries: Vec<GpuEntry>,
    /// The value of an `AutoDetect` that stands alone on its line of `gres.conf`, and so applies to
    /// every host.
    global_detection: Option<String>,
    /// The value of an `AutoDetect` that shares its line of `gres.conf` with other keys. This
    /// overrides an `AutoDetect` that stands alone on a line.
    local_detection: Option<String>,
}

impl HostGpus {
    fn add_line(&mut self, text: &str, host: &str, cores: &[&CpuSet]) -> Result<()> {
        let line = GresLine::parse(text)?;
        if !line.is_for(host)? {
            return Ok(());
        }
        if let Some(mode) = line.get("autodetect") {
            let is_global = line.0.len() == 1;
            let detection =
                if is_global { &mut self.global_detection } else { &mut self.local_detection };
            *detection = Some(mode.to_ascii_lowercase());
        }
        for entry in line.gpus(cores)? {
            let is_new = self.entries.iter().all(|other| other.file != entry.file);
            ensure!(is_new, "{} is listed twice", entry.file.display());
            ensure!(self.entries.len() < MAX_GPUS, "it lists more than {MAX_GPUS} GPUs");
            self.entries.push(entry);
        }
        Ok(())
    }
}

/// Sorts GPUs as Slurm numbers them under `AutoDetect`: by their position in the vendor's library,
/// which is PCI order, and otherwise by device file. `AutoDetect=nvidia` uses no library, so only
/// the files count there.
fn sort_as_detected(entries: &mut [GpuEntry], detection: &str, node: &Node) {
    entries.sort_by_cached_key(|entry| {
        let file = entry.file.to_string_lossy();
        let stem = file.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), file.len(), entry.file.clone())
    });
    if detection != "nvidia" {
        entries.sort_by_cached_key(|entry| position_on_node(entry, node).unwrap_or(usize::MAX));
    }
}

fn position_on_node(entry: &GpuEntry, node: &Node) -> Option<usize> {
    node.gpus.iter().position(|gpu| gpu.devices.iter().any(|device| device.file == entry.file))
}

/// Returns the file's lines without their comments, each with its line number. A line that ends in
/// a backslash is joined to the next.
fn logical_lines(text: &str) -> impl Iterator<Item = (usize, String)> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let mut lines = (1..).zip(lines.map(|line| line.split('#').next().unwrap_or(line).trim()));
    std::iter::from_fn(move || {
        let (number, mut line) = lines.next().map(|(number, line)| (number, line.to_owned()))?;
        while line.ends_with('\\') {
            line.pop();
            line += lines.next().map_or("", |(_, more)| more);
        }
        Some((number, line))
    })
}

/// Returns the node's cores in the order in which Slurm and hwloc number them: socket by socket,
/// and within a socket by NUMA node and L3 cache.
fn logical_cores(node: &Node) -> Vec<&CpuSet> {
    let numa = node.numa.iter().map(|numa| &numa.cpus).collect();
    let levels: [Vec<&CpuSet>; 3] = [node.sockets.iter().collect(), numa, node.l3.iter().collect()];
    let levels = levels.map(|groups| (CpuGroups::of(groups.iter().copied()), groups));
    let mut cores: Vec<&CpuSet> = node.cores.iter().collect();
    cores.sort_by_cached_key(|&core| {
        let around =
            levels.iter().filter_map(|(places, groups)| Some(groups[places.first_of(core)?]));
        let mut around: Vec<&CpuSet> = around.chain([core]).collect();
        around.sort_by_key(|group| Reverse(group.len()));
        around.into_iter().map(CpuSet::first).collect::<Vec<_>>()
    });
    cores
}

/// One line of `gres.conf`, as pairs of a key in lower case and the key's value.
struct GresLine<'a>(Vec<(String, &'a str)>);

impl<'a> GresLine<'a> {
    fn parse(mut rest: &'a str) -> Result<Self> {
        ensure!(rest.len() <= MAX_LINE_BYTES, "it is longer than {MAX_LINE_BYTES} bytes");
        check_utf8(rest).map_err(Error::msg)?;
        let mut line = Self(Vec::new());
        while let Some(word) = rest.split_whitespace().next() {
            ensure!(
                !word.eq_ignore_ascii_case("include"),
                Refusal::bad_config("Include is not followed").remedy("join the files into one")
            );
            let pair =
                rest.split_once('=').filter(|(key, _)| !key.trim().contains(char::is_whitespace));
            let (spelled, after) = pair.with_context(|| format!("{word:?} is not KEY=VALUE"))?;
            let key = spelled.trim().to_ascii_lowercase();
            let after = after.trim_start();
            ensure!(KEYS.contains(&&*key), "{:?} is not a key of gres.conf", spelled.trim());
            ensure!(line.get(&key).is_none(), "{} is given twice", spelled.trim());
            let value;
            (value, rest) = match after.strip_prefix('"') {
                Some(quoted) => quoted.split_once('"').context("a quote is not closed")?,
                None => after.split_once(char::is_whitespace).unwrap_or((after, "")),
            };
            ensure!(
                !value.is_empty() && !value.contains('='),
                "{} has no value of its own: it is followed by {value:?}",
                spelled.trim()
            );
            line.0.push((key, value));
        }
        Ok(line)
    }

    fn get(&self, key: &str) -> Option<&'a str> {
        self.0.iter().find(|(name, _)| name == key).map(|&(_, value)| value)
    }

    /// Whether the line applies to `host`. A line with no `NodeName` applies to every host.
    fn is_for(&self, host: &str) -> Result<bool> {
        let Some(list) = self.get("nodename") else { return Ok(true) };
        host_list::contains_host(list, host).context("NodeName")
    }

    fn gpus(&self, cores: &[&CpuSet]) -> Result<Vec<GpuEntry>> {
        if !self.get("name").is_some_and(|name| name.eq_ignore_ascii_case("gpu")) {
            return Ok(Vec::new());
        }
        let files = self.files()?;
        if let Some(count) = self.get("count")
            && !files.is_empty()
        {
            ensure!(
                count.parse() == Ok(files.len()),
                "Count is {count}, but File names {}",
                files.len()
            );
        }
        let key = if self.get("cores").is_some() { "Cores" } else { "CPUs" };
        let listed = self.get(&key.to_ascii_lowercase());
        let cpus = listed.map(|list| cpus_of(list, cores).context(key)).transpose()?;
        let flags = self.get("flags").unwrap_or_default().to_ascii_lowercase();
        let vendors: Vec<_> =
            VENDOR_FLAGS.iter().filter(|(flag, _)| flags.contains(flag)).collect();
        let vendor = if let [(_, vendor)] = vendors[..] { Some(*vendor) } else { None };
        let mut entries = Vec::new();
        for file in files {
            entries.push(GpuEntry {
                file: file.into(),
                kind: self.get("type").map(str::to_owned),
                cpus: cpus.clone(),
                memory: None,
                vendor: vendor.map(str::to_owned),
            });
        }
        Ok(entries)
    }

    /// Returns one device file for each GPU that the line lists.
    fn files(&self) -> Result<Vec<String>> {
        let files = match (self.get("file").or(self.get("files")), self.get("multiplefiles")) {
            (None, None) => Vec::new(),
            (Some(list), None) => host_list::expand(list, MAX_GPUS).context("File")?,
            // All the files in `MultipleFiles` belong to one GPU. That GPU is identified by the
            // file that no other GPU shares: its render node or, for a MIG instance, the last file.
            (None, Some(list)) => {
                let files = host_list::expand(list, MAX_GPUS).context("MultipleFiles")?;
                Vec::from_iter(files.into_iter().max_by_key(|file| file.contains("renderD")))
            }
            (Some(_), Some(_)) => bail!("it has both File and MultipleFiles"),
        };
        for file in &files {
            ensure!(file.starts_with('/'), "{file:?} is not an absolute path");
            ensure!(
                !file.starts_with("/dev/dri/card"),
                Refusal::bad_config(format!(
                    "{file} is a display node, and computing goes through /dev/dri/renderD*"
                ))
                .remedy("name those, or list no GPUs: steprun finds AMD's and Intel's by itself")
            );
        }
        Ok(files)
    }
}

/// Translates the value of `Cores=`, which has Slurm's core numbers, into the kernel's CPU numbers.
fn cpus_of(list: &str, cores: &[&CpuSet]) -> Result<CpuSet> {
    let numbers: CpuSet =
        list.trim_matches(['[', ']']).parse().map_err(|cause: String| anyhow!(cause))?;
    let Some(past) = numbers.iter().find(|&number| number >= cores.len()) else {
        return Ok(numbers.iter().map(|number| cores[number]).collect());
    };
    let cause = format!("there is no core {past} among this node's {}", cores.len());
    let remedy = if numbers.is_subset(&cores.iter().copied().collect()) {
        let theirs = (0..cores.len()).filter(|&core| cores[core].intersects(&numbers));
        format!(
            "Slurm counts cores here, not threads: for the kernel's CPUs {numbers}, write Cores={}",
            ranges(theirs)
        )
    } else {
        "run this on that node, or give its --topology".into()
    };
    bail!(Refusal::bad_config(cause).remedy(remedy))
}
