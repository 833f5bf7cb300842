//! The copies that find out what their addresses are, or name their contexts: lines, rows, layers and batches.

use super::copy::run_now;
use super::stream::DEFAULT_STREAM;
use crate::error::{INVALID_CONTEXT, INVALID_VALUE, NOT_SUPPORTED, Result, ensure};
use crate::state::{Call, Id, Place, Work};
use crate::types::Ptr;

const HOST: u32 = 1;
const DEVICE: u32 = 2;
const UNIFIED: u32 = 4;
const POINTER_OPERAND: u32 = 1;

#[derive(Clone, Copy)]
#[repr(C)]
struct RowsSide {
    offset: [usize; 2],
    kind: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

/// A `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Rows([RowsSide; 2], [usize; 2]);

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Side {
    offset: [usize; 3],
    level: usize,
    kind: u32,
    host: usize,
    device: usize,
    array: usize,
    context: Id,
    pitch: usize,
    rows: usize,
}

/// A `CUDA_MEMCPY3D` or a `CUDA_MEMCPY3D_PEER`: the source, the target and the extent.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Layers([Side; 2], [usize; 3]);

#[derive(Clone, Copy)]
#[repr(C)]
struct Operand {
    kind: u32,
    address: usize,
    pitch: usize,
    rows: usize,
    hint: usize,
}

/// A `CUDA_MEMCPY3D_BATCH_OP`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Operation([Operand; 2], [usize; 3], [u32; 2]);

/// A `CUmemcpyAttributes`, which begins with the source's order.
type Attributes = [u32; 6];

impl Side {
    fn at(address: usize, context: Id) -> Self {
        Self { kind: UNIFIED, device: address, context, ..Self::default() }
    }

    fn place(&self, call: &mut Call, [width, row, layer]: [usize; 3], is_peer: bool) -> Result<Place> {
        ensure([HOST, DEVICE, UNIFIED].contains(&self.kind), NOT_SUPPORTED)?;
        let [x, y, z] = self.offset;
        let base = if self.kind == HOST { self.host } else { self.device };
        let address = base + ((z + layer) * self.rows + y + row) * self.pitch + x;
        if self.kind == HOST || (self.kind == UNIFIED && !call.is_device_address(address)) {
            return call.host_place(address, width);
        }
        let place = call.device_place(address, width)?;
        ensure(!is_peer || call.contexts.contains_key(&self.context), INVALID_CONTEXT)?;
        Ok(if is_peer { Place::Through(address, self.context) } else { place })
    }
}

fn copy(call: &mut Call, Layers([from, to], extent): Layers, stream: Option<Id>, is_peer: bool) -> Result {
    let (queue, [width, rows, layers]) = (call.queue_of(stream.unwrap_or(DEFAULT_STREAM))?, extent);
    if is_peer {
        call.refuse_if_stream_captures(queue)?;
    }
    ensure(rows * layers <= 1 || from.pitch.min(to.pitch) >= width, INVALID_VALUE)?;
    for at in (0..layers).flat_map(|layer| (0..rows).map(move |row| [width, row, layer])).filter(|_| width > 0) {
        let (to, from) = (to.place(call, at, is_peer)?, from.place(call, at, is_peer)?);
        let must_wait = match (stream, [to, from]) {
            (Some(_), places) => places.iter().any(|place| matches!(place, Place::Pageable(_))),
            (None, places) => places.iter().any(|place| place.is_host()) || call.syncs_memops()?,
        };
        let work = Work::Copy { to, from, size: width };
        if must_wait { run_now(call, queue, work) } else { call.submit(queue, work) }?;
    }
    Ok(())
}

fn line(to: usize, from: usize, size: usize) -> Layers {
    peer_line((to, 0), (from, 0), size)
}

fn peer_line(to: (usize, Id), from: (usize, Id), size: usize) -> Layers {
    Layers([Side::at(from.0, from.1), Side::at(to.0, to.1)], [size, 1, 1])
}

impl From<Rows> for Layers {
    fn from(Rows(sides, [width, rows]): Rows) -> Self {
        let side = |RowsSide { offset: [x, y], kind, host, device, array, pitch }| Side {
            offset: [x, y, 0],
            kind,
            host,
            device,
            array,
            pitch,
            ..Side::default()
        };
        Self(sides.map(side), [width, rows, 1])
    }
}

pub fn any(call: &mut Call, to: usize, from: usize, size: usize) -> Result {
    copy(call, line(to, from, size), None, false)
}

pub fn any_in_stream(call: &mut Call, to: usize, from: usize, size: usize, stream: Id) -> Result {
    copy(call, line(to, from, size), Some(stream), false)
}

pub fn peer(call: &mut Call, to: usize, target: Id, from: usize, source: Id, size: usize) -> Result {
    copy(call, peer_line((to, target), (from, source), size), None, true)
}

pub fn peer_in_stream(
    call: &mut Call,
    to: usize,
    target: Id,
    from: usize,
    source: Id,
    size: usize,
    stream: Id,
) -> Result {
    copy(call, peer_line((to, target), (from, source), size), Some(stream), true)
}

pub fn rows(call: &mut Call, shape: Ptr<Rows>) -> Result {
    copy(call, shape.read()?.into(), None, false)
}

pub fn rows_in_stream(call: &mut Call, shape: Ptr<Rows>, stream: Id) -> Result {
    copy(call, shape.read()?.into(), Some(stream), false)
}

pub fn layers(call: &mut Call, shape: Ptr<Layers>) -> Result {
    copy(call, shape.read()?, None, false)
}

pub fn layers_in_stream(call: &mut Call, shape: Ptr<Layers>, stream: Id) -> Result {
    copy(call, shape.read()?, Some(stream), false)
}

pub fn peer_layers(call: &mut Call, shape: Ptr<Layers>) -> Result {
    copy(call, shape.read()?, None, true)
}

pub fn peer_layers_in_stream(call: &mut Call, shape: Ptr<Layers>, stream: Id) -> Result {
    copy(call, shape.read()?, Some(stream), true)
}

pub fn with(call: &mut Call, to: usize, from: usize, size: usize, attributes: Ptr<Attributes>, stream: Id) -> Result {
    ensure((1..=3).contains(&attributes.read()?[0]), INVALID_VALUE)?;
    any_in_stream(call, to, from, size, stream)
}

#[expect(clippy::too_many_arguments)]
pub fn batch(
    call: &mut Call,
    to: Ptr<usize>,
    from: Ptr<usize>,
    sizes: Ptr<usize>,
    count: usize,
    attributes: Ptr<Attributes>,
    firsts: Ptr<usize>,
    attribute_count: usize,
    stream: Id,
) -> Result {
    let firsts = firsts.read_array(attribute_count)?;
    ensure(firsts.first() == Some(&0) && firsts.iter().all(|first| *first < count), INVALID_VALUE)?;
    (0..count).try_for_each(|index| {
        let own = attributes.at(firsts.partition_point(|first| *first <= index) - 1);
        with(call, to.at(index).read()?, from.at(index).read()?, sizes.at(index).read()?, own, stream)
    })
}

pub fn layers_with(call: &mut Call, operation: Ptr<Operation>, flags: u64, stream: Id) -> Result {
    let Operation(operands, extent @ [width, rows, _], [order, _]) = operation.read()?;
    ensure(flags == 0 && (1..=3).contains(&order), INVALID_VALUE)?;
    ensure(operands.iter().all(|operand| operand.kind == POINTER_OPERAND), NOT_SUPPORTED)?;
    let side =
        |one: Operand| Side { pitch: one.pitch.max(width), rows: one.rows.max(rows), ..Side::at(one.address, 0) };
    copy(call, Layers(operands.map(side), extent), Some(stream), false)
}

pub fn layers_batch(call: &mut Call, count: usize, operations: Ptr<Operation>, flags: u64, stream: Id) -> Result {
    (0..count).try_for_each(|index| layers_with(call, operations.at(index), flags, stream))
}
