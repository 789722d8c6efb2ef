//! A subset of a sequence of members, as one bit per member. A streamed reply holds it while its client reads.

/// A set of indexes into a sequence.
pub struct Selection {
    words: Vec<u64>,
    selected_count: usize,
}

impl Selection {
    /// Creates an empty selection from a sequence of `sequence_len` items.
    pub fn new(sequence_len: usize) -> Self {
        Self { words: vec![0; sequence_len.div_ceil(64)], selected_count: 0 }
    }

    /// Selects `index`, which must not be selected yet.
    #[inline]
    pub fn insert(&mut self, index: usize) {
        self.words[index / 64] |= 1 << (index % 64);
        self.selected_count += 1;
    }

    /// Iterates over the selected items of `sequence`.
    pub fn filter_items<T>(&self, sequence: impl Iterator<Item = T>) -> impl ExactSizeIterator<Item = T> {
        let mut items = sequence.enumerate();
        (0..self.selected_count).map(move |_| {
            let item = items.find(|(index, _)| self.words[index / 64] >> (index % 64) & 1 != 0);
            item.expect("every selected index is in the sequence").1
        })
    }
}
