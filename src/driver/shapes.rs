//! The structs that describe a copy of rows and layers. Their kinds are numbers, because a program may pass any.

use super::Context;

const HOST: u32 = 1;
const DEVICE: u32 = 2;
const ARRAY: u32 = 3;
const POINTER_OPERAND: u32 = 1;
const READ_DURING_CALL: u32 = 2;

/// One end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Host,
    /// Memory of any kind.
    Address(usize),
    Array,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct FlatSide {
    x: usize,
    y: usize,
    kind: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

/// A `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Rows {
    from: FlatSide,
    to: FlatSide,
    width: usize,
    height: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Side {
    x: usize,
    y: usize,
    z: usize,
    level: usize,
    kind: u32,
    host: usize,
    device: usize,
    array: usize,
    context: Context,
    pitch: usize,
    height: usize,
}

/// A `CUDA_MEMCPY3D`, or with its contexts a `CUDA_MEMCPY3D_PEER`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Layers {
    from: Side,
    to: Side,
    extent: [usize; 3],
}

/// A `CUmemcpy3DOperand`, read as a pointer.
#[repr(C)]
#[derive(Clone, Copy)]
struct Operand {
    kind: u32,
    address: usize,
    row_length: usize,
    layer_height: usize,
    hint: usize,
}

/// A `CUDA_MEMCPY3D_BATCH_OP`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct BatchedLayers {
    from: Operand,
    to: Operand,
    extent: [usize; 3],
    pub order: SourceOrder,
    flags: u32,
}

/// A `CUmemcpyAttributes`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CopyAttributes {
    pub order: SourceOrder,
    hints_and_flags: [u32; 5],
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct SourceOrder(u32);

impl SourceOrder {
    /// Whether the caller may change the source as soon as the call returns.
    pub fn is_during_call(self) -> bool {
        self.0 == READ_DURING_CALL
    }
}

impl From<Rows> for Layers {
    fn from(Rows { from, to, width, height }: Rows) -> Self {
        let side = |FlatSide { x, y, kind, host, device, array, pitch }| Side {
            x,
            y,
            kind,
            host,
            device,
            array,
            pitch,
            height: y.saturating_add(height),
            ..Side::default()
        };
        Self { from: side(from), to: side(to), extent: [width, height, 1] }
    }
}

impl BatchedLayers {
    /// `None` if either end is an array, whose sizes count elements that only the driver knows.
    pub fn between_pointers(self) -> Option<Layers> {
        let [width, height, _] = self.extent;
        let or_packed = |given, packed| if given == 0 { packed } else { given };
        let side = |operand: Operand| {
            let (pitch, height) = (or_packed(operand.row_length, width), or_packed(operand.layer_height, height));
            let side = Side { kind: DEVICE, device: operand.address, pitch, height, ..Side::default() };
            (operand.kind == POINTER_OPERAND).then_some(side)
        };
        Some(Layers { from: side(self.from)?, to: side(self.to)?, extent: self.extent })
    }
}

impl Layers {
    /// The target, and then the source.
    pub fn ends(&self) -> [End; 2] {
        [self.to, self.from].map(|side| match side.kind {
            HOST => End::Host,
            ARRAY => End::Array,
            _ => End::Address(side.device),
        })
    }

    /// For a copy in which neither end is the host's.
    pub fn between(self, [to, from]: [Context; 2]) -> Self {
        let side =
            |side: Side, context| Side { kind: if side.kind == ARRAY { ARRAY } else { DEVICE }, context, ..side };
        Self { from: side(self.from, from), to: side(self.to, to), ..self }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys::{CUDA_MEMCPY2D, CUDA_MEMCPY3D_BATCH_OP, CUDA_MEMCPY3D_PEER, CUmemcpyAttributes};

    use super::*;

    #[test]
    fn the_structs_are_laid_out_as_in_cudas_header() {
        assert_eq!(size_of::<Rows>(), size_of::<CUDA_MEMCPY2D>());
        assert_eq!(offset_of!(Rows, to.device), offset_of!(CUDA_MEMCPY2D, dstDevice));
        assert_eq!(size_of::<Layers>(), size_of::<CUDA_MEMCPY3D_PEER>());
        assert_eq!(offset_of!(Layers, to.context), offset_of!(CUDA_MEMCPY3D_PEER, dstContext));
        assert_eq!(size_of::<BatchedLayers>(), size_of::<CUDA_MEMCPY3D_BATCH_OP>());
        assert_eq!(offset_of!(BatchedLayers, order), offset_of!(CUDA_MEMCPY3D_BATCH_OP, srcAccessOrder));
        assert_eq!(size_of::<CopyAttributes>(), size_of::<CUmemcpyAttributes>());
    }
}
