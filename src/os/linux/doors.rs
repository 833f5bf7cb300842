//! How to reach a running program of the same user: an abstract socket, which goes with its process.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::channel::secret;

/// A visitor answers as soon as it is greeted.
const PATIENCE_WITH_VISITOR: Duration = Duration::from_secs(2);

pub struct Connection(UnixStream);

impl Read for Connection {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        self.0.read(to)
    }
}

impl Write for Connection {
    /// A peer that has gone must not raise SIGPIPE in the host.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(&self.0, bytes, net::SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn prefix() -> String {
    format!("vramp-control-{}-", rustix::process::geteuid().as_raw())
}

/// The peer's process id, if it is this user's. It is zero for one that this process cannot see.
fn own_peer(stream: &UnixStream) -> Option<u32> {
    let (mut peer, mut size) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>().try_into().ok()?);
    // SAFETY: the output is a live local of that size. rustix's wrapper cannot represent an id of zero.
    let status = unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size)
    };
    (status == 0 && peer.uid == rustix::process::geteuid().as_raw()).then_some(peer.pid.cast_unsigned())
}

pub struct Door {
    /// The program may close any descriptor, and its number may then be another file's.
    listener: ManuallyDrop<UnixListener>,
    name: String,
}

impl Door {
    /// The name is random, since containers that share a network can have the same process ids.
    pub fn open() -> io::Result<Self> {
        let name = format!("{}{:032x}", prefix(), secret()?);
        Ok(Self {
            listener: ManuallyDrop::new(UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?),
            name,
        })
    }

    fn is_still_ours(&self) -> bool {
        self.listener.local_addr().is_ok_and(|address| address.as_abstract_name() == Some(self.name.as_bytes()))
    }

    /// Waits for a visitor of this user. `None` once the program has closed the socket.
    pub fn admit(&self) -> Option<Connection> {
        while self.is_still_ours() {
            match self.listener.accept() {
                Ok((stream, _)) if own_peer(&stream).is_some() => {
                    let _ = stream.set_read_timeout(Some(PATIENCE_WITH_VISITOR));
                    let _ = stream.set_write_timeout(Some(PATIENCE_WITH_VISITOR));
                    return Some(Connection(stream));
                }
                Ok(_) => {}
                // Descriptors have run out.
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
        None
    }

    /// A forked child has the socket but not the thread, and would keep it listed once its parent has gone.
    ///
    /// # Safety
    /// Call it in a forked child that never uses the door again.
    pub unsafe fn close_inherited(&self) {
        if self.is_still_ours() {
            // SAFETY: nothing else uses the descriptor in this process.
            unsafe { libc::close(self.listener.as_raw_fd()) };
        }
    }
}

/// Where a program may have a door.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(String);

pub fn list() -> io::Result<BTreeSet<Address>> {
    let (sockets, start) = (std::fs::read("/proc/net/unix")?, format!(" @{}", prefix()));
    let address = |line: &str| Some(Address(line[line.find(&start)? + 2..].into()));
    Ok(String::from_utf8_lossy(&sockets).lines().filter_map(address).collect())
}

/// A connection to the program, with its process id, if it is this user's. It never waits.
pub fn knock(Address(name): &Address) -> Option<(u32, Connection)> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?).ok()?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false).ok()?;
    Some((own_peer(&stream).filter(|id| *id != 0)?, Connection(stream)))
}
