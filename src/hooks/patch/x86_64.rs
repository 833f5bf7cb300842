//! Rewrites entry points on x86-64 Linux. The detour crates read `/proc/self/maps` several times for each function,
//! which takes longer than most programs take to start.

use std::ops::Range;
use std::sync::atomic::Ordering;

use iced_x86::{
    BlockEncoder, BlockEncoderOptions, Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionBlock,
    Mnemonic,
};

use super::{Callers, Site, relay, undisturbed};
use crate::error::Result;
use crate::os::code::{self, CodePage};

/// The length of the jump that replaces an entry point's first bytes.
const JUMP_BYTES: usize = 5;
const LONGEST_INSTRUCTION: usize = 15;
/// For one site's relay, and then its trampoline.
const RELAY_BYTES: usize = 16;
const SITE_BYTES: usize = 96;

/// The sites that lie in one segment of one binary, with the jump for each.
struct Batch<'a> {
    segment: code::Segment,
    jumps: Vec<(&'a Site, [u8; JUMP_BYTES])>,
}

pub fn rewrite(sites: &[Site], callers: Callers) -> Result<()> {
    let (mut batches, mut rest) = (Vec::new(), Vec::from_iter(sites));
    while let Some(&first) = rest.first() {
        let segment = code::segment_at(first.entry).ok_or_else(|| first.refusal("it is not in a library's code"))?;
        let inside: Vec<_> = rest.extract_if(.., |site| segment.addresses.contains(&site.entry)).collect();
        batches.push(Batch { jumps: prepare(&inside, &segment.addresses)?, segment });
    }
    undisturbed(sites, JUMP_BYTES, callers, || batches.iter().try_for_each(Batch::write))
}

/// Builds the relays and trampolines, within a jump's reach of the entries.
fn prepare<'a>(sites: &[&'a Site], segment: &Range<usize>) -> Result<Vec<(&'a Site, [u8; JUMP_BYTES])>> {
    let first = sites[0];
    let mut page = CodePage::near(first.entry, sites.len() * SITE_BYTES).map_err(|error| first.refusal(error))?;
    let mut jumps = Vec::new();
    for (&site, room) in sites.iter().zip(page.bytes().chunks_mut(SITE_BYTES)) {
        let (at, relay) = (room.as_ptr().addr(), relay(site.route));
        let trampoline = move_prologue(site, segment, at + RELAY_BYTES)?;
        let distance = i32::try_from(at.wrapping_sub(site.entry + JUMP_BYTES).cast_signed());
        let (Ok(distance), Some(rest)) = (distance, room.get_mut(RELAY_BYTES..RELAY_BYTES + trampoline.len())) else {
            return Err(site.refusal("its trampoline is too far away or too long"));
        };
        rest.copy_from_slice(&trampoline);
        room[..relay.len()].copy_from_slice(&relay);
        site.route.store(at + RELAY_BYTES, Ordering::Release);
        let [a, b, c, d] = distance.to_le_bytes();
        jumps.push((site, [0xe9, a, b, c, d]));
    }
    page.seal().map_err(|error| first.refusal(error))?;
    Ok(jumps)
}

/// The instructions that the jump will replace, encoded for the address `to`, and then a jump back to the rest.
fn move_prologue(site: &Site, segment: &Range<usize>, to: usize) -> Result<Vec<u8>> {
    let len = (JUMP_BYTES + LONGEST_INSTRUCTION).min(segment.end - site.entry);
    // SAFETY: the bytes lie in a loaded segment of code, which nothing writes to meanwhile.
    let bytes = unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(site.entry), len) };
    let mut decoder = Decoder::with_ip(64, bytes, site.entry as u64, DecoderOptions::NONE);
    let (mut moved, mut has_left) = (Vec::new(), false);
    while decoder.position() < JUMP_BYTES {
        let instruction = decoder.decode();
        if instruction.is_invalid() || (has_left && !matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)) {
            return Err(site.refusal("it is shorter than a jump, or begins with an unknown instruction"));
        }
        has_left |= matches!(
            instruction.flow_control(),
            FlowControl::Return | FlowControl::UnconditionalBranch | FlowControl::IndirectBranch
        );
        moved.push(instruction);
    }
    moved.push(Instruction::with_branch(Code::Jmp_rel32_64, decoder.ip()).map_err(|error| site.refusal(error))?);
    let block = BlockEncoder::encode(64, InstructionBlock::new(&moved, to as u64), BlockEncoderOptions::NONE);
    block.map(|block| block.code_buffer).map_err(|error| site.refusal(error))
}

impl Batch<'_> {
    /// The entries that were rewritten before a failure do no harm, since their switches stay off.
    fn write(&self) -> Result<()> {
        let place = |site: &Site| std::ptr::with_exposed_provenance_mut::<[u8; JUMP_BYTES]>(site.entry);
        // SAFETY: the segment is writable meanwhile, the relays are ready, and no other thread is in these bytes.
        let write = || self.jumps.iter().for_each(|(site, jump)| unsafe { place(site).write_volatile(*jump) });
        self.segment.while_writable(write).map_err(|error| self.jumps[0].0.refusal(error))?;
        // SAFETY: code can be read.
        let undone = self.jumps.iter().find(|(site, jump)| unsafe { place(site).read_volatile() } != *jump);
        undone.map_or(Ok(()), |(site, _)| Err(site.refusal("its entry does not lead to the hook after patching")))
    }
}
