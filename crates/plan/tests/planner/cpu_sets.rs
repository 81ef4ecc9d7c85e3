//! Compares `CpuSet`, which is a bitmap, with the standard library's `BTreeSet`.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use steprun_plan::units::CpuSet;

use crate::random;

/// Generates a few runs of numbers, long enough to cross the words of a bitmap.
fn numbers() -> impl Strategy<Value = BTreeSet<usize>> {
    vec((0..200_usize, 1..150_usize), 0..4).prop_map(|runs| {
        runs.into_iter().flat_map(|(start, length)| start..start + length).collect()
    })
}

fn cpu_set(numbers: &BTreeSet<usize>) -> CpuSet {
    numbers.iter().copied().collect()
}

#[test]
fn cpu_sets_behave_as_ordered_sets_of_numbers() {
    proptest!(random::config(300), |(left in numbers(), right in numbers())| {
        let left_cpus = cpu_set(&left);
        let right_cpus = cpu_set(&right);
        assert!(left_cpus.iter().eq(left.iter().copied()));
        assert_eq!(&left_cpus & &right_cpus, cpu_set(&(&left & &right)));
        assert_eq!(&left_cpus | &right_cpus, cpu_set(&(&left | &right)));
        assert_eq!(&left_cpus - &right_cpus, cpu_set(&(&left - &right)));
        assert_eq!(left_cpus.is_subset(&right_cpus), left.is_subset(&right));
        assert_eq!(left_cpus.intersects(&right_cpus), !left.is_disjoint(&right));
        assert_eq!(left_cpus.to_string().parse().as_ref(), Ok(&left_cpus));
        assert_eq!(CpuSet::from_mask(&left_cpus.to_mask()).as_ref(), Ok(&left_cpus));
    });
}
