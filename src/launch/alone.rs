//! Starting a task that has no other to wait for, with neither a gate nor a fork.

use std::ffi::CStr;

use anyhow::Result;

use super::child::{Child, Heritage, Image, Stage};
use super::program::Program;
use super::released::{Failure, Released, no_process};
use crate::exit;
use crate::sys::process;

pub fn start<'e>(
    heritage: &Heritage,
    child: &Child<'_>,
    program: &'e Program,
    environment: impl Iterator<Item = &'e CStr>,
) -> Result<Released> {
    let image = Image::new(program, environment);
    let mut failure = None;
    let spawned = process::spawn(&mut || {
        let (stage, errno) =
            child.set_up(heritage, false).err().unwrap_or_else(|| image.exec(heritage));
        failure = Some(Failure { rank: 0, stage, errno });
        exit::CANNOT_RUN
    });
    let pid = spawned.map_err(|errno| no_process(0, errno))?;
    match failure {
        Some(failure) if failure.stage != Stage::Exec => Err(failure.refusal().into()),
        _ => Ok(Released::alone(pid, failure)),
    }
}
