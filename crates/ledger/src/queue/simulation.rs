//! A seeded simulation of an overloaded lab machine, which drives the real rules of the queue.
//!
//! Several users keep submitting random steps for two simulated weeks. One user also holds a GPU for the
//! whole time, as a notebook does, and a program outside steprun occupies another GPU now and then.

use std::time::Duration;

use fastrand::Rng;
use steprun_plan::Resources;
use steprun_plan::node::NodeIndex;

use super::order::{Holder, Waiter, is_predecessor, order, reservations};
use crate::resources::WHOLE_GPU;

const GPUS: usize = 8;
const USERS: u32 = 4;
/// The most steps that one user has running or waiting at a time.
const STEPS_PER_USER: usize = 5;

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(60 * 60);
const LONGEST_STEP: Duration = Duration::from_secs(3 * 60 * 60);
const TICK: Duration = Duration::from_secs(5 * 60);
const SIMULATED_TIME: Duration = Duration::from_secs(14 * 24 * 60 * 60);

/// A step that waits for longer than this counts as starved. In this time, all the other steps in
/// the queue could each be overtaken for half an hour and then run alone.
const STARVED_AFTER: Duration =
    Duration::from_secs(USERS as u64 * STEPS_PER_USER as u64 * (LONGEST_STEP.as_secs() + 30 * 60));

/// The simulated machine. `holders` and `real_ends` are parallel, and so are `waiters` and `run_times`.
#[derive(Default)]
struct Lab {
    now: Duration,
    holders: Vec<Holder>,
    /// When each running step really ends, which may be well before its time limit.
    real_ends: Vec<Duration>,
    waiters: Vec<Waiter>,
    /// How long each waiting step will really run.
    run_times: Vec<Duration>,
    outsiders_gpu: Option<NodeIndex>,
    /// How many steps have started, by the number of GPUs that they took.
    started_by_size: [usize; GPUS + 1],
    /// How many steps have started while a step ahead of them in the queue had to go on waiting.
    passes: usize,
}

fn gpus(indices: impl IntoIterator<Item = usize>) -> Resources {
    Resources { gpus: indices.into_iter().map(NodeIndex).collect(), ..Resources::default() }
}

fn size(waiter: &Waiter) -> usize {
    waiter.needed.gpus.len()
}

impl Lab {
    fn with_notebook() -> Self {
        let notebook = Holder { holds: gpus([0]), gpu_share: WHOLE_GPU, ..Holder::default() };
        Self { holders: vec![notebook], real_ends: vec![Duration::MAX], ..Self::default() }
    }

    fn free_gpus(&self) -> Vec<NodeIndex> {
        let mut free = gpus(0..GPUS).gpus;
        free.retain(|gpu| self.holders.iter().all(|holder| !holder.holds.gpus.contains(gpu)));
        free.retain(|&gpu| self.outsiders_gpu != Some(gpu));
        free
    }

    /// Adds a random step for each user who has room for one. User 0, who has the notebook, often asks for
    /// all the other GPUs, and the other users mostly ask for one GPU.
    fn submit(&mut self, rng: &mut Rng) {
        for user in 0..USERS {
            let running = self.holders.iter().filter(|holder| holder.user == user).count();
            let waiting = self.waiters.iter().filter(|waiter| waiter.user == user).count();
            if running + waiting >= STEPS_PER_USER || rng.bool() {
                continue;
            }
            let sizes = if user == 0 { [1, 1, 4, GPUS - 1] } else { [1, 1, 1, 2] };
            let size = sizes[rng.usize(..sizes.len())];
            let longest = if rng.bool() { 30 * MINUTE } else { LONGEST_STEP };
            let limit = TICK * rng.u32(1..=(longest.as_secs() / TICK.as_secs()) as u32);
            self.run_times.push(limit.mul_f64(0.5 + rng.f64() / 2.0));
            self.waiters.push(Waiter {
                user,
                arrival: self.now.as_nanos() as u64 + u64::from(user),
                queued: self.now,
                time_limit: if rng.u8(..3) == 0 { None } else { Some(limit) },
                wanted: gpus(0..GPUS),
                needed: gpus(0..size),
                gpu_share: size as u64 * WHOLE_GPU,
                ..Waiter::default()
            });
        }
    }

    /// Ends the steps whose time has come. As in the real ledger, a step that ends resets the time
    /// from which its user counts as waiting for a turn.
    fn end_steps(&mut self) {
        while let Some(index) = self.real_ends.iter().position(|&end| end <= self.now) {
            self.real_ends.remove(index);
            let ended = self.holders.remove(index);
            if let Some(next) = self.waiters.iter_mut().find(|waiter| waiter.user == ended.user)
                && is_predecessor(ended.arrival, next.arrival)
            {
                next.queued = self.now;
            }
        }
    }

    /// Lets a process outside steprun take a free GPU about twice a day, and leave after about an
    /// hour. Each waiting step then reports that process, as it would after asking the GPU driver.
    fn move_outsider(&mut self, rng: &mut Rng) {
        match self.outsiders_gpu {
            Some(_) if rng.u8(..12) == 0 => self.outsiders_gpu = None,
            None if rng.u8(..144) == 0 => self.outsiders_gpu = self.free_gpus().pop(),
            _ => {}
        }
        for waiter in &mut self.waiters {
            waiter.occupied_gpus = Vec::from_iter(self.outsiders_gpu);
            // One simulated step, a notebook, holds a GPU for ever, so waiting steps can count on
            // only `GPUS - 1` GPUs.
            waiter.is_behind_outsider = size(waiter) > GPUS - 1 - waiter.occupied_gpus.len();
        }
    }

    /// Lets the waiting steps look at the queue in random order, until no more of them can start.
    fn start_steps(&mut self, rng: &mut Rng) {
        loop {
            let mut lookers: Vec<usize> = (0..self.waiters.len()).collect();
            rng.shuffle(&mut lookers);
            if !lookers.into_iter().any(|index| self.try_to_start(index)) {
                return;
            }
        }
    }

    fn try_to_start(&mut self, index: usize) -> bool {
        let mut usable = self.free_gpus();
        let size = size(&self.waiters[index]);
        if usable.len() < size {
            return false;
        }
        for reservation in reservations(self.now, &self.holders, &self.waiters, index) {
            usable.retain(|gpu| !reservation.resources.gpus.contains(gpu));
        }
        if usable.len() < size {
            return false;
        }
        if let Some(&head) = self.keeping_gpus_free().first()
            && head != index
        {
            assert!(self.may_pass(index, head), "a step delayed the next step at {:?}", self.now);
            self.passes += 1;
        }
        let waiter = self.waiters.remove(index);
        self.real_ends.push(self.now + self.run_times.remove(index));
        self.started_by_size[size] += 1;
        self.holders.push(Holder {
            user: waiter.user,
            arrival: waiter.arrival,
            started: self.now,
            ends: waiter.time_limit.map(|limit| self.now + limit),
            holds: gpus(usable[..size].iter().map(|gpu| gpu.0)),
            gpu_share: waiter.gpu_share,
        });
        true
    }

    /// Returns the waiting steps that no process outside steprun keeps from starting, in the order
    /// of the queue.
    fn keeping_gpus_free(&self) -> Vec<usize> {
        let mut queue = order(self.now, &self.holders, &self.waiters);
        queue.retain(|&index| !self.waiters[index].is_behind_outsider);
        queue
    }

    /// The manual's rule for overtaking in the queue, worked out here without the code under test:
    /// the step `later` must end before the step `earlier` could start or, where that is unknown,
    /// within 30 minutes.
    fn may_pass(&self, later: usize, earlier: usize) -> bool {
        let Some(limit) = self.waiters[later].time_limit else { return false };
        let mut free_at = vec![self.now; self.free_gpus().len()];
        for holder in &self.holders {
            if let Some(end) = holder.ends {
                free_at.extend(vec![end; holder.holds.gpus.len()]);
            }
        }
        free_at.sort();
        match free_at.get(size(&self.waiters[earlier]) - 1) {
            Some(&start) => self.now + limit <= start,
            None => limit <= 30 * MINUTE,
        }
    }

    /// A step may wait beside enough free GPUs only if a larger step ahead of it in the queue may
    /// not be overtaken.
    fn assert_no_gpu_idles_needlessly(&self) {
        let free = self.free_gpus().len();
        let queue = self.keeping_gpus_free();
        for (place, &index) in queue.iter().enumerate() {
            let is_held_back = queue[..place]
                .iter()
                .any(|&ahead| size(&self.waiters[ahead]) > free && !self.may_pass(index, ahead));
            let waiter = &self.waiters[index];
            assert!(
                size(waiter) > free || is_held_back,
                "{free} GPUs idle at {:?}: {waiter:?}",
                self.now
            );
        }
    }

    fn assert_no_step_starves(&self) {
        for waiter in &self.waiters {
            let waited = self.now.saturating_sub(Duration::from_nanos(waiter.arrival));
            assert!(waited < STARVED_AFTER, "starved at {:?}: {waiter:?}", self.now);
        }
    }
}

#[test]
fn no_step_starves_and_no_gpu_idles_while_a_step_that_may_use_it_waits() {
    for seed in 0..3 {
        let rng = &mut Rng::with_seed(seed);
        let mut lab = Lab::with_notebook();
        lab.now = HOUR;
        while lab.now < SIMULATED_TIME {
            lab.end_steps();
            lab.submit(rng);
            lab.move_outsider(rng);
            lab.start_steps(rng);
            lab.assert_no_gpu_idles_needlessly();
            lab.assert_no_step_starves();
            lab.now += TICK;
        }
        // The simulation has shown something only if large steps ran, and small steps overtook them
        // in the queue.
        let large_steps = lab.started_by_size[GPUS - 1];
        assert!(
            large_steps >= 10 && lab.passes >= 100,
            "seed {seed}: {large_steps}, {}",
            lab.passes
        );
    }
}

#[test]
fn a_users_steps_that_passed_a_waiting_step_do_not_count_against_that_step() {
    const SECOND: u64 = 1_000_000_000;
    let large = Waiter {
        user: 0,
        arrival: 100 * SECOND,
        queued: Duration::from_secs(100),
        ..Waiter::default()
    };
    let rival = Waiter {
        user: 1,
        arrival: 300 * SECOND,
        queued: Duration::from_secs(300),
        ..Waiter::default()
    };
    let waiters = [large, rival];
    for (holder_arrived, expected) in [(50, [1, 0]), (200, [0, 1])] {
        let holder = Holder {
            user: 0,
            arrival: holder_arrived * SECOND,
            started: Duration::from_secs(holder_arrived),
            gpu_share: WHOLE_GPU,
            ..Holder::default()
        };
        assert_eq!(order(Duration::from_secs(400), &[holder], &waiters), expected);
    }
}
