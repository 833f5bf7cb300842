//! A model whose every weight has a word of its own, and is checked at every use.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Write;

use vramp::api::ModelHandle;
use vramp::clients::model::{ModelOptions, ModelStats};
use vramp::driver::HostBytes;
use vramp::transfer::Source;

use super::{Block, GIB, Gpu, Ordinal, Stream, TemporaryFile, for_ever};

pub struct Network {
    gpu: &'static Gpu,
    pub model: ModelHandle,
    pub weights: Vec<Block>,
    pub file: TemporaryFile,
}

impl Network {
    pub fn empty(gpu: &'static Gpu, budget: Option<usize>) -> Self {
        let options = ModelOptions { capacity: GIB, budget, ..ModelOptions::default() };
        Self {
            gpu,
            model: gpu.models.create(Ordinal(0), options).unwrap(),
            weights: Vec::new(),
            file: TemporaryFile::new(),
        }
    }

    pub fn new(gpu: &'static Gpu, budget: Option<usize>, sizes: &[usize]) -> Self {
        let mut network = Self::empty(gpu, budget);
        sizes.iter().for_each(|size| network.declare(*size, None));
        network
    }

    pub fn in_file(gpu: &'static Gpu, sizes: &[usize]) -> Self {
        let mut network = Self::empty(gpu, None);
        let mut file = File::create(&network.file).unwrap();
        let tags: Vec<_> = sizes.iter().map(|_| fastrand::u32(1..)).collect();
        sizes.iter().zip(&tags).for_each(|(size, tag)| file.write_all(&tag.to_ne_bytes().repeat(size / 4)).unwrap());
        let mut offset = 0;
        for (size, tag) in sizes.iter().zip(tags) {
            let source = gpu.copies.transfers().file(&network.file, offset, *size).unwrap();
            let (_, address) = gpu.models.declare(network.model, &source, None).unwrap();
            network.weights.push(Block::of(address, *size, tag));
            offset += *size as u64;
        }
        network
    }

    /// Host memory that is never freed, with the word that fills it.
    pub fn source(&self, size: usize) -> (Source, u32) {
        let tag = fastrand::u32(1..);
        let words = for_ever(vec![tag; size.div_ceil(4)]);
        // SAFETY: the words are leaked and never written again.
        (self.gpu.copies.transfers().memory(unsafe { HostBytes::new(words.as_ptr().cast(), size) }), tag)
    }

    pub fn declare(&mut self, size: usize, offset: Option<usize>) {
        let (source, tag) = self.source(size);
        let (_, address) = self.gpu.models.declare(self.model, &source, offset).unwrap();
        self.weights.push(Block::of(address, size, tag));
    }

    pub fn step_on(&self, ids: &[usize], stream: Stream) {
        self.gpu.models.acquire(self.model, ids, stream).unwrap();
        ids.iter().for_each(|id| self.gpu.check(self.weights[*id], stream));
        self.gpu.models.release(self.model, ids, stream).unwrap();
    }

    pub fn run(&self, order: impl IntoIterator<Item = usize>) {
        order.into_iter().for_each(|id| self.step_on(&[id], self.gpu.stream));
    }

    pub fn passes(&self, count: usize) -> ModelStats {
        (0..count).for_each(|_| self.run(0..self.weights.len()));
        self.stats()
    }

    pub fn stats(&self) -> ModelStats {
        self.gpu.models.stats(self.model).unwrap()
    }

    pub fn destroy(self) {
        self.gpu.models.destroy(self.model).unwrap();
    }
}
