//! Many short lists of indexes in two allocations.

use std::ops::{Index, Range};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Lists {
    items: Vec<usize>,
    ends: Vec<usize>,
}

impl Lists {
    pub fn push(&mut self, list: impl IntoIterator<Item = usize>) {
        self.items.extend(list);
        self.ends.push(self.items.len());
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn item_count(&self) -> usize {
        self.items.len()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[usize]> + Clone {
        (0..self.len()).map(|index| &self[index])
    }

    /// For each item below `item_limit`, the lists that hold it, ascending.
    pub fn transposed(&self, item_limit: usize) -> Self {
        let mut cursors = vec![0; item_limit];
        for &item in &self.items {
            cursors[item] += 1;
        }
        let mut start = 0;
        for cursor in &mut cursors {
            start += std::mem::replace(cursor, start);
        }
        let mut items = vec![0; self.items.len()];
        for (index, list) in self.iter().enumerate() {
            for &item in list {
                items[cursors[item]] = index;
                cursors[item] += 1;
            }
        }
        Self { items, ends: cursors }
    }
}

impl Index<usize> for Lists {
    type Output = [usize];

    fn index(&self, index: usize) -> &[usize] {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.items[start..self.ends[index]]
    }
}

/// The consecutive ranges from 0 that have these ends.
pub fn ranges(ends: &[usize]) -> impl Iterator<Item = Range<usize>> {
    ends.iter().scan(0, |start, &end| Some(std::mem::replace(start, end)..end))
}
