//! Turns the fuzzer's input bytes into choices, so that a target can build structured values from
//! them.

/// The bytes of the fuzzer's input that have not been used for a choice yet. Once the bytes run
/// out, every choice is the first option.
pub struct Dice<'a>(pub &'a [u8]);

impl Dice<'_> {
    /// Returns a number that is less than `sides`, taken from the fuzzer's input.
    pub fn below(&mut self, sides: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % sides)
    }

    pub fn one_in(&mut self, sides: usize) -> bool {
        self.below(sides) == sides - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Returns a subset of `all`, chosen by the bits of the next two input bytes.
    pub fn some<T, C: FromIterator<T>>(&mut self, all: impl Iterator<Item = T>) -> C {
        let dropped = self.below(256) | self.below(256) << 8;
        let kept = all.enumerate().filter(|(index, _)| dropped >> (index % 16) & 1 == 0);
        kept.map(|(_, member)| member).collect()
    }
}
