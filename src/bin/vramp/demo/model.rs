//! A stand-in for a neural network. Each layer copies its weights to an activation, which is read back and checked.

use vramp::api::{GraphHandle, RegionHandle};
use vramp::clients::region::{RegionOptions, Signature};
use vramp::driver::{Client, Ordinal, Stream};
use vramp::process::Process;
use vramp::size::MIB;

use crate::failure::{Outcome, Status};

pub const LAYERS: usize = 24;
pub const LAYER_SIZE: usize = 16 * MIB;
/// The layers are overlapping windows onto one run of noise, so they all differ and cost little host memory.
const WINDOW_STEP: usize = 4096;
/// Blocking copies are ordered on this stream.
const STREAM: Stream = Stream::LEGACY;

/// What happened to the layers and the allocations in one pass.
#[derive(Default)]
pub struct Pass {
    pub kept: usize,
    pub loaded: usize,
    pub streamed: usize,
    pub allocations: u64,
    pub replayed: u64,
}

pub struct Model<'a> {
    process: &'a Process,
    client: &'a Client,
    region: RegionHandle,
    base: usize,
    graph: GraphHandle,
    noise: Vec<u8>,
    /// Each layer's signature at its last upload.
    uploaded: [Option<Signature>; LAYERS],
    read_back: Vec<u8>,
    pub verified_bytes: usize,
}

impl<'a> Model<'a> {
    pub fn new(process: &'a Process, client: &'a Client, device: Ordinal) -> Outcome<Self> {
        let options = RegionOptions { size: LAYERS * LAYER_SIZE, page_size: Some(LAYER_SIZE), ..Default::default() };
        let region = process.regions.create(device, &options)?;
        Ok(Self {
            process,
            client,
            region,
            base: process.regions.stats(region)?.base,
            graph: process.graphs.create(STREAM, Default::default())?,
            noise: noise(LAYER_SIZE + LAYERS * WINDOW_STEP),
            uploaded: [None; LAYERS],
            read_back: vec![0; LAYER_SIZE],
            verified_bytes: 0,
        })
    }

    pub fn run_pass(&mut self) -> Outcome<Pass> {
        let (mut pass, before) = (Pass::default(), self.process.graphs.stats(self.graph)?);
        self.process.graphs.begin_pass(self.graph)?;
        for layer in 0..LAYERS {
            match self.process.regions.fault(self.region, layer * LAYER_SIZE, LAYER_SIZE)? {
                Some(signature) => self.run_resident(layer, signature, &mut pass)?,
                None => self.run_streamed(layer, &mut pass)?,
            }
        }
        self.process.graphs.pop_scope(self.graph)?;
        let after = self.process.graphs.stats(self.graph)?;
        pass.replayed = after.replayed - before.replayed;
        pass.allocations = pass.replayed + (after.placed - before.placed) + (after.heap_served - before.heap_served);
        Ok(pass)
    }

    /// Pressure lowers the region's watermark, and it stays down until the model asks again.
    pub fn take_memory_back(&self) -> Outcome {
        Ok(self.process.regions.prioritize(self.region)?)
    }

    fn run_resident(&mut self, layer: usize, signature: Signature, pass: &mut Pass) -> Outcome {
        let offset = layer * LAYER_SIZE;
        if self.uploaded[layer].replace(signature) == Some(signature) {
            pass.kept += 1;
        } else {
            self.client.upload(self.base + offset, self.weights(layer))?;
            pass.loaded += 1;
        }
        self.process.graphs.push_scope(self.graph, "resident layer")?;
        self.compute(layer, self.base + offset)?;
        self.process.graphs.pop_scope(self.graph)?;
        Ok(self.process.regions.unpin(self.region, offset, LAYER_SIZE, &[STREAM])?)
    }

    fn run_streamed(&mut self, layer: usize, pass: &mut Pass) -> Outcome {
        self.process.graphs.push_scope(self.graph, "streamed layer")?;
        let temporary = self.client.alloc_async(LAYER_SIZE, STREAM)?;
        self.client.upload(temporary, self.weights(layer))?;
        self.compute(layer, temporary)?;
        self.client.free_async(temporary, STREAM)?;
        self.process.graphs.pop_scope(self.graph)?;
        pass.streamed += 1;
        Ok(())
    }

    fn compute(&mut self, layer: usize, weights: usize) -> Outcome {
        let activation = self.client.alloc_async(LAYER_SIZE, STREAM)?;
        self.client.copy(activation, weights, LAYER_SIZE, STREAM)?;
        self.client.download(activation, &mut self.read_back)?;
        self.client.free_async(activation, STREAM)?;
        if self.read_back != self.weights(layer) {
            return Err(Status::Failed.because(format!("layer {layer} was read back with the wrong bytes")));
        }
        self.verified_bytes += self.read_back.len();
        Ok(())
    }

    fn weights(&self, layer: usize) -> &[u8] {
        &self.noise[layer * WINDOW_STEP..][..LAYER_SIZE]
    }
}

fn noise(size: usize) -> Vec<u8> {
    const ODD_MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;
    (1..).flat_map(|word: u64| word.wrapping_mul(ODD_MULTIPLIER).to_le_bytes()).take(size).collect()
}
