//! Chooses the descriptors that each task gets as its standard input, output and error.
//!
//! Wherever possible, a task gets the file, or steprun's own stream, directly. A relay process
//! stands in between only for labels, pseudo-terminals and input that has to be copied.

use std::fs::File;
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::files::{OutputFiles, open_input};
use crate::exec::relay::input::Feeder;
use crate::exec::relay::output::Gatherer;
use crate::exec::relay::terminal::{Pty, RawMode};
use crate::spec::targets::{Names, Pattern, Target, Targets};
use crate::spec::{OpenMode, TaskFlags};

/// A task's standard input, output and error. With `None`, the task inherits steprun's.
pub type Stdio = [Option<Rc<File>>; 3];

/// How an input reaches the tasks that are to read it.
enum Input {
    /// The tasks share one descriptor. `None` is steprun's own standard input.
    Shared(Option<Rc<File>>),
    /// The input file is opened again for each task, at this offset, so that each task reads all of
    /// it.
    Reopened(File, u64),
    /// An input relay copies the input to a pipe for each task. That relay is the last entry of
    /// `Streams::feeders`.
    Relayed,
}

/// Opens the tasks' streams one task at a time, and collects the work for the relay processes.
pub struct Streams<'a> {
    flags: &'a TaskFlags,
    targets: &'a Targets,
    names: Names<'a>,
    terminal: Option<&'a RawMode>,
    input: Input,
    /// The relay processes to start, which copy input to the tasks.
    pub feeders: Vec<Feeder>,
    /// The file that was last opened for standard output, and for standard error. Tasks share it
    /// unless its name differs for each task.
    shared: [Option<Rc<File>>; 2],
    null: Option<Rc<File>>,
    pub files: OutputFiles,
    /// The relay process that copies the tasks' output. It is started only if a stream has been
    /// added to it.
    pub gatherer: Gatherer,
    /// With `--pty`, the master side of task 0's pseudo-terminal.
    pub pty: Option<File>,
}

impl<'a> Streams<'a> {
    pub fn new(
        flags: &'a TaskFlags,
        targets: &'a Targets,
        names: Names<'a>,
        terminal: Option<&'a RawMode>,
        first_rank: usize,
        tasks: usize,
    ) -> Result<Self> {
        let mut feeders = Vec::new();
        let input = match &targets.input {
            Target::All => choose_input(None, tasks, &mut feeders)?,
            Target::Only(_) => choose_input(None, 1, &mut feeders)?,
            Target::File(pattern) if !pattern.is_per_task() => {
                choose_input(Some(open_input(&pattern.expand(&names, 0))?), tasks, &mut feeders)?
            }
            Target::File(pattern) if !pattern.expand(&names, first_rank).is_file() => {
                Input::Relayed
            }
            Target::File(_) | Target::Nobody => Input::Shared(None),
        };
        Ok(Self {
            flags,
            targets,
            names,
            terminal,
            input,
            feeders,
            shared: [None, None],
            null: None,
            files: OutputFiles::default(),
            gatherer: Gatherer::new(flags.unbuffered || flags.pty),
            pty: None,
        })
    }

    /// Returns the most descriptors that steprun keeps open for each task.
    pub fn descriptors_per_task(&self) -> usize {
        let mut count = 0;
        if self.flags.label || self.flags.unbuffered {
            count += 2 + self.targets.outputs.iter().filter(|target| is_per_task(target)).count();
        }
        if matches!(self.input, Input::Relayed) {
            count += 1 + usize::from(is_per_task(&self.targets.input));
        }
        count
    }

    /// Opens the streams of the task with this global rank. With `--pty`, only task 0 has any.
    pub fn for_task(&mut self, rank: usize) -> Result<Stdio> {
        match self.terminal {
            Some(terminal) if rank == 0 => self.on_terminal(terminal),
            Some(_) => Ok([self.null()?, self.null()?, self.null()?]),
            None => Ok([self.input(rank)?, self.output(0, rank)?, self.output(1, rank)?]),
        }
    }

    fn on_terminal(&mut self, terminal: &RawMode) -> Result<Stdio> {
        let Pty { master, slave } = Pty::like(terminal).context("cannot make a pseudo-terminal")?;
        if let Some(feeder) = self.feeders.last_mut() {
            feeder.add_terminal(master.try_clone()?)?;
        }
        self.gatherer.add(master.try_clone()?, None, &copy_of(io::stdout())?, "standard output")?;
        self.pty = Some(master);
        let slave = Some(Rc::new(slave));
        Ok([slave.clone(), slave.clone(), slave])
    }

    fn input(&mut self, rank: usize) -> Result<Option<Rc<File>>> {
        match &self.targets.input {
            Target::Nobody => return self.null(),
            &Target::Only(chosen) if chosen != rank => return self.null(),
            Target::File(pattern) if pattern.is_per_task() => {
                let file = open_input(&pattern.expand(&self.names, rank))?;
                self.input = choose_input(Some(file), 1, &mut self.feeders)?;
            }
            _ => {}
        }
        let file = match &mut self.input {
            Input::Shared(file) => return Ok(file.clone()),
            Input::Reopened(file, offset) => reopen(file, *offset)?,
            Input::Relayed => {
                let (reader, writer) = pipe()?;
                self.feeders.last_mut().context("the input has no relay")?.add(rank, writer)?;
                reader
            }
        };
        Ok(Some(Rc::new(file)))
    }

    /// Opens one output stream of a task: `stream` is 0 for standard output and 1 for standard
    /// error.
    fn output(&mut self, stream: usize, rank: usize) -> Result<Option<Rc<File>>> {
        let (file, name) = match &self.targets.outputs[stream] {
            Target::Nobody => return self.null(),
            &Target::Only(chosen) if chosen != rank => return self.null(),
            Target::All | Target::Only(_) => {
                (None, ["standard output", "standard error"][stream].into())
            }
            Target::File(pattern) => {
                let path = pattern.expand(&self.names, rank);
                if self.shared[stream].is_none() || pattern.is_per_task() {
                    let mode = self.open_mode(pattern);
                    self.shared[stream] = Some(Rc::new(self.files.open(&path, mode)?));
                }
                (self.shared[stream].clone(), path.display().to_string())
            }
        };
        let on_pty = self.flags.unbuffered && stream == 0;
        if !self.flags.label && !on_pty {
            return Ok(file);
        }
        let destination = match file.or(self.shared[stream].take()) {
            Some(file) => file,
            None if stream == 0 => Rc::new(copy_of(io::stdout())?),
            None => Rc::new(copy_of(io::stderr())?),
        };
        let (reader, writer) = if on_pty {
            let pty = Pty::transparent().context("cannot make a pseudo-terminal")?;
            (pty.master, pty.slave)
        } else {
            pipe()?
        };
        let of_item = self.names.item.map_or("", |item| &item.output_prefix);
        let label = if self.flags.label { Some(format!("{of_item}{rank}: ")) } else { None };
        self.gatherer.add(reader, label, &destination, &name)?;
        self.shared[stream] = Some(destination);
        Ok(Some(Rc::new(writer)))
    }

    /// Decides what happens to an existing output file. The items of a sweep append to a file that
    /// they share, whatever `--open-mode` says.
    fn open_mode(&self, pattern: &Pattern) -> OpenMode {
        match (self.names.item, self.flags.open_mode) {
            (Some(item), _) if !pattern.is_per_item(item) => OpenMode::Append,
            (Some(item), None) if item.keeps_earlier_output => OpenMode::KeepBeside,
            (_, mode) => mode.unwrap_or_default(),
        }
    }

    fn null(&mut self) -> Result<Option<Rc<File>>> {
        if self.null.is_none() {
            self.null = Some(Rc::new(null()?));
        }
        Ok(self.null.clone())
    }
}

fn is_per_task(target: &Target) -> bool {
    matches!(target, Target::File(pattern) if pattern.is_per_task())
}

/// Decides how `readers` tasks each get all of one input, and adds a relay to `feeders` if that takes
/// one. `named` is the file of `-i`; without it, the input is steprun's own.
fn choose_input(named: Option<File>, readers: usize, feeders: &mut Vec<Feeder>) -> Result<Input> {
    // Tasks are not in the terminal's foreground process group, so even a single task needs a relay
    // to read a terminal.
    if named.is_none() && readers == 1 && !io::stdin().is_terminal() {
        return Ok(Input::Shared(None));
    }
    let mut source = named.map_or_else(|| copy_of(io::stdin()), Ok)?;
    let kind = source.metadata()?.file_type();
    if (kind.is_file() && readers == 1) || (kind.is_char_device() && !source.is_terminal()) {
        return Ok(Input::Shared(Some(Rc::new(source))));
    }
    if kind.is_file() && reopen(&source, 0).is_ok() {
        let offset = source.stream_position()?;
        return Ok(Input::Reopened(source, offset));
    }
    feeders.push(Feeder::new(source)?);
    Ok(Input::Relayed)
}

/// Opens the same file again, so that the new descriptor has an offset of its own.
fn reopen(file: &File, offset: u64) -> Result<File> {
    let mut copy = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    copy.seek(SeekFrom::Start(offset))?;
    Ok(copy)
}

pub fn null() -> Result<File> {
    File::options().read(true).write(true).open("/dev/null").context("cannot open /dev/null")
}

pub fn pipe() -> Result<(File, File)> {
    let (reader, writer) = io::pipe().context("cannot make a pipe")?;
    Ok((OwnedFd::from(reader).into(), OwnedFd::from(writer).into()))
}

/// Duplicates a descriptor.
pub fn copy_of(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}
