//! A site's `gres.conf`, turned into `[[gpu]]` entries.

use std::cmp::Reverse;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::message::{Refusal, ranges};
use steprun_plan::node::Node;
use steprun_plan::units::CpuSet;

use super::{GpuEntry, Places};
use crate::brackets::{self, without_domain};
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

/// The GPUs that `text` gives the host `name`, whose cores are `node`'s. There are none if it
/// leaves them to `AutoDetect`.
pub fn entries(text: &str, name: &str, node: &Node) -> Result<Vec<GpuEntry>> {
    let cores = logical_cores(node);
    let mut entries = Vec::<GpuEntry>::new();
    let (mut global_detection, mut local_detection) = (None, None);
    for (number, text) in logical_lines(text) {
        let mut read = || {
            let line = Line::parse(&text)?;
            if line.is_for(name)? {
                if let Some(value) = line.get("autodetect") {
                    let is_global = line.0.len() == 1;
                    *if is_global { &mut global_detection } else { &mut local_detection } =
                        Some(value.to_ascii_lowercase());
                }
                for entry in line.gpus(&cores)? {
                    let is_new = entries.iter().all(|other| other.file != entry.file);
                    ensure!(is_new, "{} is listed twice", entry.file.display());
                    ensure!(entries.len() < MAX_GPUS, "it lists more than {MAX_GPUS} GPUs");
                    entries.push(entry);
                }
            }
            Ok(())
        };
        read().with_context(|| format!("line {number}"))?;
    }
    let detection = local_detection.or(global_detection).filter(|it| it != "off");
    ensure!(
        detection.is_some() || !entries.is_empty(),
        "no line gives {name} a GPU with a File\nfor another node's GPUs, use --node-name"
    );
    if let Some(detection) = detection {
        sort_as_detected(&mut entries, &detection, node);
    }
    Ok(entries)
}

/// With `AutoDetect`, Slurm numbers GPUs by file, and then by their place in the vendor's library,
/// which is PCI order. Its `nvidia` mode uses no library.
fn sort_as_detected(entries: &mut [GpuEntry], detection: &str, node: &Node) {
    entries.sort_by_cached_key(|entry| {
        let file = entry.file.to_string_lossy();
        let stem = file.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), file.len(), entry.file.clone())
    });
    let place = |entry: &GpuEntry| {
        node.gpus.iter().position(|gpu| gpu.devices.iter().any(|it| it.file == entry.file))
    };
    if detection != "nvidia" {
        entries.sort_by_cached_key(|entry| place(entry).unwrap_or(usize::MAX));
    }
}

/// Without comments, joined where they end in a backslash, each with the number of its first line.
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

/// Slurm numbers cores as hwloc does: socket by socket, and within one by NUMA node and cache.
fn logical_cores(node: &Node) -> Vec<&CpuSet> {
    let numa = node.numa.iter().map(|numa| &numa.cpus).collect();
    let levels: [Vec<&CpuSet>; 3] = [node.sockets.iter().collect(), numa, node.l3.iter().collect()];
    let levels = levels.map(|groups| (Places::of(groups.iter().copied()), groups));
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

/// Keys, in lower case, and their values.
struct Line<'a>(Vec<(String, &'a str)>);

impl<'a> Line<'a> {
    fn parse(mut rest: &'a str) -> Result<Self> {
        ensure!(rest.len() <= MAX_LINE_BYTES, "it is longer than {MAX_LINE_BYTES} bytes");
        check_utf8(rest).map_err(Error::msg)?;
        let mut line = Self(Vec::new());
        while let Some(word) = rest.split_whitespace().next() {
            ensure!(
                !word.eq_ignore_ascii_case("include"),
                "Include is not followed\njoin the files into one"
            );
            let pair =
                rest.split_once('=').filter(|(key, _)| !key.trim().contains(char::is_whitespace));
            let (spelled, after) = pair.with_context(|| format!("{word:?} is not KEY=VALUE"))?;
            let (key, after) = (spelled.trim().to_ascii_lowercase(), after.trim_start());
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

    fn is_for(&self, host: &str) -> Result<bool> {
        let Some(list) = self.get("nodename") else { return Ok(true) };
        let short = without_domain(host);
        Ok(brackets::contains(list, host).context("NodeName")? || brackets::contains(list, short)?)
    }

    fn gpus(&self, cores: &[&CpuSet]) -> Result<Vec<GpuEntry>> {
        if !self.get("name").is_some_and(|name| name.eq_ignore_ascii_case("gpu")) {
            return Ok(Vec::new());
        }
        let files = self.files()?;
        if let Some(count) = self.get("count").filter(|_| !files.is_empty()) {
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
        let entry = |file: String| GpuEntry {
            file: file.into(),
            kind: self.get("type").map(str::to_owned),
            cpus: cpus.clone(),
            memory: None,
            vendor: if let [(_, vendor)] = vendors[..] { Some((*vendor).into()) } else { None },
        };
        Ok(files.into_iter().map(entry).collect())
    }

    /// One for each GPU.
    fn files(&self) -> Result<Vec<String>> {
        let files = match (self.get("file").or(self.get("files")), self.get("multiplefiles")) {
            (None, None) => Vec::new(),
            (Some(list), None) => brackets::expand(list, MAX_GPUS).context("File")?,
            // They are all one GPU's. Its render node, or a MIG instance's last, is its alone.
            (None, Some(list)) => {
                let files = brackets::expand(list, MAX_GPUS).context("MultipleFiles")?;
                Vec::from_iter(files.into_iter().max_by_key(|file| file.contains("renderD")))
            }
            (Some(_), Some(_)) => bail!("it has both File and MultipleFiles"),
        };
        for file in &files {
            ensure!(file.starts_with('/'), "{file:?} is not an absolute path");
            ensure!(
                !file.starts_with("/dev/dri/card"),
                "{file} is a display node, and computing goes through /dev/dri/renderD*\n\
                 name those, or list no GPUs: steprun finds AMD's and Intel's by itself"
            );
        }
        Ok(files)
    }
}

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
