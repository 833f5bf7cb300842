//! Legacy IPC between two processes that both run vramp.
//!
//! The driver shares mapped pages only as descriptors, which a 64-byte handle cannot carry. So the handle names a
//! channel to the exporter, and a secret that is good for as long as the allocation lives.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::allocations::{Allocation, Source, new_buffer_id};
use super::device::{Locked, State};
use super::pointers::{PointerFacts, PointerKind};
use super::reclaim::{Failure, Requester};
use super::{Answer, Runtime};
use crate::arena::{Arena, Marks, PageId};
use crate::driver::{Code, Context, IpcHandle, Ordinal};
use crate::heap::PlainBlock;
use crate::os::channel::{self, Descriptor, Server};
use crate::os::{tell_user, tell_user_once};

/// The digit is the version of the handle and of the exchange.
const MAGIC: &[u8; 8] = b"vrampip1";
const SLOWEST_IMPORTER: Duration = Duration::from_secs(30);
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
/// The block's offset in its first page, its size, and the size of each page.
type Layout = [usize; 3];

#[derive(Clone, Copy)]
struct Handle {
    server: u128,
    secret: u128,
    address: usize,
}

impl Handle {
    /// The rest stays zero. The driver looks for its own object there, and so refuses the handle.
    fn encode(self) -> IpcHandle {
        let fields = [&MAGIC[..], &self.server.to_le_bytes(), &self.secret.to_le_bytes(), &self.address.to_le_bytes()];
        let (fields, mut bytes) = (fields.concat(), [0; 64]);
        bytes[..fields.len()].copy_from_slice(&fields);
        IpcHandle(bytes)
    }

    fn decode(bytes: &[u8; 64]) -> Option<Self> {
        let (server, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (secret, rest) = rest.split_first_chunk()?;
        let address = usize::from_le_bytes(*rest.first_chunk()?);
        Some(Self { server: u128::from_le_bytes(*server), secret: u128::from_le_bytes(*secret), address })
    }
}

struct Import {
    secret: u128,
    context: Context,
    opens: usize,
    size: usize,
    buffer_id: usize,
    mapped: Range<usize>,
    pages: Vec<PageId>,
}

impl Import {
    fn close(self, arena: &mut Arena, last_use: &Marks) {
        arena.unback(self.mapped.start, self.pages, last_use);
        arena.put_addresses(self.mapped);
    }
}

/// One device's share of it, by address.
#[derive(Default)]
pub(super) struct Sharing {
    secrets: FxHashMap<usize, u128>,
    imports: BTreeMap<usize, Import>,
    reception: Reception,
}

/// What has become of the handles given out. A process without vramp cannot open one, nor tell that it has tried.
#[derive(Default)]
enum Reception {
    #[default]
    NoneGiven,
    NoneOpenedSince(Instant),
    /// One was opened, or the user has been told.
    Settled,
}

impl Sharing {
    /// Makes the handle of a freed allocation useless.
    pub fn withdraw(&mut self, address: usize) {
        if !self.secrets.is_empty() && self.secrets.remove(&address).is_some() {
            self.tell_of_unopened(true);
        }
    }

    /// Until it `is_over`, an importer may only be slow to start.
    pub fn tell_of_unopened(&mut self, is_over: bool) {
        if matches!(self.reception, Reception::NoneOpenedSince(since) if is_over || since.elapsed() > SLOWEST_IMPORTER)
        {
            self.reception = Reception::Settled;
            tell_user(
                "no process has opened the memory that this one shared. One that runs without vramp cannot: \
                 start it with `vramp run` too, or start this one with --mode count",
            );
        }
    }

    pub fn import_facts(&self, address: usize, device: Ordinal) -> Option<PointerFacts> {
        let (&start, &Import { size, buffer_id, context, .. }) = self.imports.range(..=address).next_back()?;
        let kind = PointerKind::Plain { buffer_id, context, exportable: false };
        (address - start < size).then_some(PointerFacts {
            range: start..start + size,
            kind,
            device,
            sync_memops: false,
        })
    }

    pub fn close_imports_of(&mut self, arena: &mut Arena, context: Context) {
        let closed = self.imports.extract_if(.., |_, import| import.context == context);
        closed.for_each(|(_, import)| import.close(arena, &Marks::default()));
    }

    fn open_again(&mut self, secret: u128, context: Context) -> Option<usize> {
        let (address, import) =
            self.imports.iter_mut().find(|(_, held)| (held.secret, held.context) == (secret, context))?;
        import.opens += 1;
        Some(*address)
    }
}

impl Runtime {
    pub fn ipc_server(&self) -> Option<&Server> {
        self.ipc_server.get()
    }

    fn start_ipc_server(&'static self) -> std::io::Result<&'static Server> {
        let _alone = self.settings.lock();
        match self.ipc_server.get() {
            Some(server) => Ok(server),
            None => Server::start(|request| self.hand_over(Handle::decode(&request)?))
                .map(|server| self.ipc_server.get_or_init(|| server)),
        }
    }

    pub fn export(&'static self, address: usize) -> Answer<IpcHandle> {
        let owner = self.lock_owner(address).map(|state| state.device);
        let Some((device, _)) = owner.zip(self.current_device()) else { return Answer::Forward };
        if !device.lock().arena.can_export() {
            tell_user_once!("mapped memory cannot be shared between processes here; use --mode count");
            return Answer::Refused(Code::NOT_SUPPORTED);
        }
        let started = self.start_ipc_server().and_then(|server| Ok((server.id, channel::secret()?)));
        let Ok((server, fresh)) = started.inspect_err(|error| tracing::warn!(%error, "cannot share memory")) else {
            return Answer::Refused(Code::OPERATING_SYSTEM);
        };
        let mut state = device.lock();
        let Some((address, _, Allocation { source: Source::Plain(block, _), .. })) = state.allocations.around(address)
        else {
            return Answer::Refused(Code::INVALID_VALUE);
        };
        if matches!(block, PlainBlock::Spilled(_)) || state.arena.is_asleep() {
            tell_user_once!("memory that has spilled or is asleep cannot be shared with another process");
            return Answer::Refused(Code::NOT_SUPPORTED);
        }
        if device.explains && matches!(state.sharing.reception, Reception::NoneGiven) {
            state.sharing.reception = Reception::NoneOpenedSince(Instant::now());
        }
        let secret = *state.sharing.secrets.entry(address).or_insert(fresh);
        Answer::Served(Handle { server, secret, address }.encode())
    }

    /// Answers an importer, on the server's thread.
    fn hand_over(&self, Handle { secret, address, .. }: Handle) -> Option<(Vec<u8>, Vec<Descriptor>)> {
        let is_exporter =
            |state: &Locked| state.sharing.secrets.get(&address) == Some(&secret) && !state.arena.is_asleep();
        let mut state = self.devices_in_use().map(|device| device.lock()).find(is_exporter)?;
        state.sharing.reception = Reception::Settled;
        let State { arena, plain, allocations, .. } = &mut *state;
        let &Allocation { size, source: Source::Plain(block, _), .. } = allocations.get(address)? else { return None };
        let pages = plain.pages_under(arena, block, address..address + size);
        let (first, _) = pages.first()?;
        let layout: Layout = [address - first.start, size, first.len()];
        let descriptors: Result<_, _> = pages.iter().map(|(_, page)| arena.export(*page)).collect();
        Some((layout.map(usize::to_le_bytes).concat(), descriptors.ok()?))
    }

    pub fn import(&self, bytes: &IpcHandle, flags: u32) -> Answer<usize> {
        let Some((handle, (context, device))) = Handle::decode(&bytes.0).zip(self.current_device()) else {
            return Answer::Forward;
        };
        if flags > LAZY_ENABLE_PEER_ACCESS {
            return Answer::Refused(Code::INVALID_VALUE);
        }
        if self.ipc_server().is_some_and(|own| own.id == handle.server) {
            return Answer::Refused(Code::INVALID_CONTEXT);
        }
        let (reply, descriptors) = match channel::ask::<{ size_of::<Layout>() }>(handle.server, &bytes.0) {
            Ok(answer) => answer,
            Err(error) => {
                tracing::warn!(%error, "an IPC handle's memory is freed, or its process is gone or out of reach");
                use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, PermissionDenied};
                let is_final = [ConnectionRefused, ConnectionReset, NotFound, PermissionDenied, BrokenPipe]
                    .contains(&error.kind());
                return Answer::Refused(if is_final { Code::INVALID_HANDLE } else { Code::OPERATING_SYSTEM });
            }
        };
        let [offset, size, page_size]: Layout =
            std::array::from_fn(|index| usize::from_le_bytes(reply.as_chunks().0[index]));
        let mut state = device.lock();
        if let Some(address) = state.sharing.open_again(handle.secret, context) {
            return Answer::Served(address);
        }
        let requester = Requester::Hook { queue: None, graph: None };
        match state.persist(requester, |state, _| state.arena.import(&descriptors, page_size)) {
            Ok((mapped, pages)) => {
                let (address, buffer_id) = (mapped.start + offset, new_buffer_id());
                let import = Import { secret: handle.secret, context, opens: 1, size, buffer_id, mapped, pages };
                state.sharing.imports.insert(address, import);
                Answer::Served(address)
            }
            Err(Failure::Driver(error)) => Answer::Refused(error.code),
            Err(_) => Answer::Refused(Code::OUT_OF_MEMORY),
        }
    }

    pub fn close_import(&self, address: usize) -> Answer<()> {
        let owner = self.lock_owner(address);
        let Some(mut state) = owner else { return Answer::Forward };
        let Some(mut import) = state.sharing.imports.remove(&address) else {
            return Answer::Refused(Code::INVALID_VALUE);
        };
        let answer = match (import.opens == 1).then(|| state.synchronize(import.context)) {
            Some(Ok(last_use)) => {
                import.close(&mut state.arena, &last_use.into_iter().collect());
                state.arena.release_pool();
                return Answer::Served(());
            }
            Some(Err(error)) => Answer::Refused(error.code),
            None => {
                import.opens -= 1;
                Answer::Served(())
            }
        };
        state.sharing.imports.insert(address, import);
        answer
    }
}
