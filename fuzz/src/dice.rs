//! Choices that the fuzzer's bytes make. Once they run out, every choice is the first.

pub struct Dice<'a>(pub &'a [u8]);

impl Dice<'_> {
    pub fn below(&mut self, sides: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % sides)
    }

    pub fn one_in(&mut self, sides: usize) -> bool {
        self.below(sides) == sides - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Some of `all`, by the bits of two bytes.
    pub fn some<T, C: FromIterator<T>>(&mut self, all: impl Iterator<Item = T>) -> C {
        let dropped = self.below(256) | self.below(256) << 8;
        all.enumerate().filter(|(at, _)| dropped >> (at % 16) & 1 == 0).map(|it| it.1).collect()
    }
}
