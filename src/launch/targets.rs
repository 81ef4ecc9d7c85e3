//! Where a step's input comes from and its output goes, as the flags say.

use anyhow::{Result, bail};

use super::TaskFlags;
use super::pattern::Target;
use crate::message::{Refusal, counted};

/// `-i`, `-o` and `-e`, parsed.
pub struct Targets {
    pub input: Target,
    pub outputs: [Target; 2],
}

impl Targets {
    pub fn parse(flags: &TaskFlags) -> Result<Self, Refusal> {
        Ok(Self {
            input: Target::parse("--input", flags.input.as_deref())?,
            outputs: [
                Target::parse("--output", flags.output.as_deref())?,
                Target::parse("--error", flags.error.as_deref().or(flags.output.as_deref()))?,
            ],
        })
    }

    pub fn has_files(&self) -> bool {
        self.outputs.iter().chain([&self.input]).any(|it| matches!(it, Target::File(_)))
    }

    pub fn shares_a_file_between_nodes(&self) -> bool {
        self.outputs.iter().any(|it| matches!(it, Target::File(name) if !name.is_per_node()))
    }

    pub fn ensure_directories_exist(&self) -> Result<()> {
        for target in &self.outputs {
            if let Target::File(pattern) = target
                && let Some(missing) = pattern.fixed_directory().filter(|path| !path.is_dir())
            {
                let cause = format!("cannot write in {}", missing.display());
                bail!(Refusal::new(cause).remedy("make that directory first"));
            }
        }
        Ok(())
    }

    pub fn ensure_ranks_exist(&self, tasks: usize) -> Result<()> {
        for (flag, target) in ["--input", "--output", "--error"].iter().zip([
            &self.input,
            &self.outputs[0],
            &self.outputs[1],
        ]) {
            if let Target::Only(rank) = *target
                && rank >= tasks
            {
                let cause = format!(
                    "{flag}={rank}: there is no rank {rank} in a step of {}",
                    counted(tasks, "task")
                );
                bail!(
                    Refusal::new(cause).remedy(format!("for a file of that name, write ./{rank}"))
                );
            }
        }
        Ok(())
    }
}
