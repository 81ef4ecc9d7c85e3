//! Parses one line of `sacct`'s output.

use steprun_plan::request::GpuEntry;

/// The `sacct` fields of a [`Row`], in order. The job's name is last, because a name may contain a
/// line break.
pub const FIELDS: &str = "JobID,User,State,Submit,Start,End,ElapsedRaw,TimelimitRaw,NNodes,NTasks,\
                      NodeList,AllocTRES,TotalCPU,TRESUsageInMax,TRESUsageInTot,JobName";

/// A line of `sacct`'s output, about a job or one of its steps. A step's row has no user and no
/// time limit. A job's row has no task count, and no figure of use except CPU time.
pub struct Row<'a> {
    pub id: &'a str,
    pub user: &'a str,
    pub state: &'a str,
    pub submitted: Option<u64>,
    pub started: Option<u64>,
    pub ended: Option<u64>,
    pub seconds: u32,
    pub limit_minutes: Option<u32>,
    pub nodes: usize,
    pub tasks: usize,
    pub node_list: &'a str,
    pub allocated: Tres<'a>,
    pub cpu_seconds: Option<f64>,
    /// For each resource that Slurm tracks, such as memory, the highest use by any one of the
    /// step's tasks.
    pub highest_use: Tres<'a>,
    /// For each resource that Slurm tracks, such as memory, the sum of the use by all the step's
    /// tasks.
    pub total_use: Tres<'a>,
    pub name: &'a str,
}

impl<'a> Row<'a> {
    /// Parses one line of `sacct`'s output. Returns `None` for a line that is only the rest of a
    /// job's name after a line break.
    pub fn parse(line: &'a str, delimiter: &str) -> Option<Self> {
        let mut fields = line.split(delimiter);
        Some(Self {
            id: fields.next()?,
            user: fields.next()?,
            // Only the first word is the state. In `CANCELLED by 1000`, the rest is the uid of
            // whoever cancelled.
            state: fields.next()?.split(' ').next()?,
            submitted: fields.next()?.parse().ok(),
            started: fields.next()?.parse().ok(),
            ended: fields.next()?.parse().ok(),
            seconds: fields.next()?.parse().unwrap_or(0),
            limit_minutes: fields.next()?.parse().ok(),
            nodes: count(fields.next()?),
            tasks: count(fields.next()?),
            node_list: fields.next()?,
            allocated: Tres(fields.next()?),
            cpu_seconds: duration(fields.next()?),
            highest_use: Tres(fields.next()?),
            total_use: Tres(fields.next()?),
            name: fields.next()?,
        })
    }
}

fn count(text: &str) -> usize {
    text.parse::<u32>().unwrap_or(0) as usize
}

/// Parses a duration of the form `[DAYS-][HH:]MM:SS[.mmm]` into seconds.
fn duration(text: &str) -> Option<f64> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let (clock, thousandths) = clock.split_once('.').unwrap_or((clock, "0"));
    let mut seconds = 0.0;
    for field in clock.splitn(3, ':') {
        seconds = seconds * 60.0 + f64::from(field.parse::<u32>().ok()?);
    }
    let days = f64::from(days.parse::<u32>().ok()?);
    Some(days * 86_400.0 + seconds + f64::from(thousandths.parse::<u16>().ok()?) / 1000.0)
}

/// A list of Slurm's trackable resources, such as `cpu=8,gres/gpu=4,mem=760M`.
#[derive(Clone, Copy)]
pub struct Tres<'a>(&'a str);

impl<'a> Tres<'a> {
    fn entries(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.split(',').filter_map(|entry| entry.split_once('='))
    }

    fn get(self, name: &str) -> Option<&'a str> {
        self.entries().find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    /// Returns the count or the number of bytes that the list gives a resource. Bytes may have a
    /// unit, as in `760M`.
    pub fn amount(self, name: &str) -> Option<u64> {
        let text = self.get(name)?;
        let digits = text.trim_end_matches(['K', 'M', 'G', 'T', 'P']);
        let power =
            ["", "K", "M", "G", "T", "P"].iter().position(|unit| *unit == &text[digits.len()..])?;
        let number = digits.parse::<f64>().ok().filter(|number| *number >= 0.0)?;
        Some((number * 1024_f64.powi(power as i32)) as u64)
    }

    pub fn cpu_seconds(self) -> Option<f64> {
        duration(self.get("cpu")?)
    }

    /// Returns the number of GPUs in the list. A site may account for GPUs in total, by type, or
    /// both ways.
    pub fn gpus(self) -> usize {
        let entries = GpuEntry::all_in(self.0);
        match entries.iter().find(|entry| entry.kind.is_none()) {
            Some(total) => count(total.amount),
            None => entries.iter().map(|of_type| count(of_type.amount)).sum(),
        }
    }

    /// Whether a GPU's type is that of a MIG instance, such as `1g.10gb` or `a100_3g.20gb`.
    pub fn has_mig(self) -> bool {
        let mut kinds = GpuEntry::all_in(self.0).into_iter().filter_map(|entry| entry.kind);
        kinds.any(|kind| kind.contains("g.") && kind.contains("gb"))
    }
}
