//! The value of `--dependency`, in the syntax of Slurm's flag of the same name.

use std::fmt;
use std::str::FromStr;

/// How an earlier step must end for the step that depends on it to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DependencyType {
    /// `afterok`: the earlier step must exit with status 0.
    AfterOk,
    /// `afternotok`: the earlier step must fail.
    AfterNotOk,
    /// `afterany`: the earlier step must end, in any way.
    AfterAny,
}

const TYPE_NAMES: [(&str, DependencyType); 3] = [
    ("afterok", DependencyType::AfterOk),
    ("afternotok", DependencyType::AfterNotOk),
    ("afterany", DependencyType::AfterAny),
];

/// The dependency types that Slurm has for jobs and steprun does not have for steps.
const TYPES_OF_SLURM_ONLY: [&str; 5] =
    ["after", "afterburstbuffer", "aftercorr", "expand", "singleton"];

/// One condition of `--dependency`, such as `afterok:12`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dependency {
    pub kind: DependencyType,
    /// The id or the name of the earlier step that this condition of `--dependency` waits for.
    pub step: String,
}

/// The whole value of `--dependency`. An empty value has no conditions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dependencies {
    pub conditions: Vec<Dependency>,
    /// True if the conditions of `--dependency` were joined by `?`, so that any one condition is
    /// enough. False if they were joined by commas, so that all the conditions must be met.
    pub is_any_enough: bool,
    /// A dependency type in the value of `--dependency` that only Slurm's jobs have, such as
    /// `singleton`.
    pub type_of_slurm_only: Option<&'static str>,
}

impl Dependencies {
    /// The remedy for a dependency type that steprun does not have.
    pub const REMEDY: &str = "write afterok:STEP, afternotok:STEP or afterany:STEP";
}

impl FromStr for Dependencies {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Ok(Self::default());
        }
        let is_any_enough = text.contains('?');
        if is_any_enough && text.contains(',') {
            return Err("join the conditions either by commas or by question marks".into());
        }
        let mut conditions = Vec::new();
        let mut type_of_slurm_only = None;
        for group in text.split([',', '?']) {
            let type_name = group.split(':').next().unwrap_or_default().to_ascii_lowercase();
            if let Some(&name) = TYPES_OF_SLURM_ONLY.iter().find(|name| **name == type_name) {
                type_of_slurm_only = Some(name);
                continue;
            }
            let (kind, steps) = parse_group(group)?;
            for step in steps.split(':') {
                if step.is_empty() {
                    return Err(format!("a step's id or name is missing in \"{group}\""));
                }
                conditions.push(Dependency { kind, step: step.into() });
            }
        }
        Ok(Self { conditions, is_any_enough, type_of_slurm_only })
    }
}

/// Splits `afterok:3:4` into its type and `3:4`. As in Slurm, an id alone means `afterany`.
fn parse_group(group: &str) -> Result<(DependencyType, &str), String> {
    if group.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok((DependencyType::AfterAny, group));
    }
    let (type_name, steps) = group.split_once(':').unwrap_or((group, ""));
    let type_name = type_name.to_ascii_lowercase();
    if let Some(&(_, kind)) = TYPE_NAMES.iter().find(|(name, _)| *name == type_name) {
        return Ok((kind, steps));
    }
    let mut error = format!("\"{type_name}\" is not a dependency type\n{}", Dependencies::REMEDY);
    if !group.contains(':') {
        error += &format!("\nif that is a step's name, write --dependency=afterok:{group}");
    }
    Err(error)
}

impl fmt::Display for DependencyType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = TYPE_NAMES.iter().find(|(_, kind)| kind == self).map_or("", |(name, _)| name);
        formatter.write_str(name)
    }
}
