//! The order in which one pass uses the weights.

use super::lists::Lists;

/// The steps of a pass. A step is the ids of the weights that are acquired together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Order(Lists);

impl Order {
    pub fn push(&mut self, step: &[usize]) {
        self.0.push(step.iter().copied());
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn step(&self, index: usize) -> &[usize] {
        &self.0[index]
    }

    pub fn steps(&self) -> impl ExactSizeIterator<Item = &[usize]> + Clone {
        self.0.iter()
    }

    pub(super) fn id_count(&self) -> usize {
        self.0.item_count()
    }
}

impl<Step: AsRef<[usize]>> FromIterator<Step> for Order {
    fn from_iter<Steps: IntoIterator<Item = Step>>(steps: Steps) -> Self {
        let mut order = Self::default();
        for step in steps {
            order.push(step.as_ref());
        }
        order
    }
}
