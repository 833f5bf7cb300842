//! A position in a table, kept in 32 bits. The records of the warm path then fit in registers and a cache line.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Index(u32);

impl Index {
    #[inline(always)]
    pub fn new(position: usize) -> Self {
        Self(u32::try_from(position).expect("no table comes near 2^32 entries"))
    }

    #[inline(always)]
    pub fn get(self) -> usize {
        self.0 as usize
    }
}
