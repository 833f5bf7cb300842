//! What is said to a running program, and what it answers. Each message is a line of JSON.
//!
//! The program speaks first. So a request is never left waiting in a stopped program, to take effect long afterwards.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const LONGEST_REQUEST: u64 = 4096;
const LONGEST_REPLY: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Greeting {
    version: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    /// Each setting's name, and its value as it was typed.
    Set(Vec<(String, String)>),
    Sleep,
    Wake,
    /// It gets an optional `Standing`, which a program that does not take turns leaves out. The others get the status.
    Bid(Bid),
}

/// A device's UUID, since each program numbers the devices in its own way.
pub type Card = [u8; 16];

/// A place in the queue for a card. The lower one goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    pub drawn: SystemTime,
    pub process: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bid {
    pub card: Card,
    /// With none, the asker only wants to know what the program holds.
    pub ticket: Option<Ticket>,
    /// With none, it only waits until the program is not ahead of it.
    pub bytes: usize,
}

/// The answer to a bid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// It is waiting with an earlier ticket, is busy in its turn, or has work that must end before it can give.
    pub is_ahead: bool,
    pub given: usize,
    pub held: usize,
    pub idle_for: Duration,
}

/// The error is the program's own refusal.
pub type Reply<T> = Result<T, String>;

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

fn send(connection: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    connection.write_all(&[serde_json::to_vec(message)?, vec![b'\n']].concat())
}

/// Each side sends one message and then waits, so nothing is lost with the buffer.
fn receive<T: DeserializeOwned>(connection: &mut impl Read, longest: u64) -> io::Result<T> {
    let mut line = Vec::new();
    let length = BufReader::new(connection.take(longest)).read_until(b'\n', &mut line)?;
    match line.last() {
        Some(b'\n') => serde_json::from_slice(&line).map_err(|error| invalid(format!("malformed message: {error}"))),
        _ if length as u64 == longest => Err(invalid(format!("a message has {longest} bytes at most"))),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// The program's side of one connection.
pub fn serve<T: Serialize>(
    connection: &mut (impl Read + Write),
    answer: impl FnOnce(Request) -> Reply<T>,
) -> io::Result<()> {
    send(connection, &Greeting { version: VERSION })?;
    let request = receive(connection, LONGEST_REQUEST).map_err(|error| error.to_string());
    send(connection, &request.and_then(answer))
}

/// Waits for the program to speak. Call `ask` next.
pub(super) fn await_greeting(connection: &mut impl Read) -> io::Result<()> {
    match receive(connection, LONGEST_REQUEST)? {
        Greeting { version: VERSION } => Ok(()),
        Greeting { version } => Err(invalid(format!(
            "it speaks version {version} of vramp's control channel, and this command speaks version {VERSION}"
        ))),
    }
}

pub(super) fn ask<T: DeserializeOwned>(
    connection: &mut (impl Read + Write),
    request: &Request,
) -> io::Result<Reply<T>> {
    send(connection, request)?;
    receive(connection, LONGEST_REPLY)
}

/// Serves any bytes as a request, and panics unless the answer is one whole reply. For tests and the fuzzer.
#[doc(hidden)]
pub fn serve_bytes(input: &[u8]) -> (Option<Request>, Reply<()>) {
    struct Duplex<'a>(&'a [u8], Vec<u8>);
    impl Read for Duplex<'_> {
        fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
            self.0.read(to)
        }
    }
    impl Write for Duplex<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let (mut connection, mut seen) = (Duplex(input, Vec::new()), None);
    let answer = |request| {
        seen = Some(request);
        Ok(())
    };
    serve(&mut connection, answer).expect("a vector takes any write");
    assert!((input.len() - connection.0.len()) as u64 <= LONGEST_REQUEST);
    let lines: Vec<_> = connection.1.split_inclusive(|byte| *byte == b'\n').collect();
    let [mut greeting, mut reply] = lines[..] else { panic!("{} lines", lines.len()) };
    await_greeting(&mut greeting).expect("the greeting is this version's");
    (seen, receive(&mut reply, LONGEST_REPLY).expect("the reply can be read"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_bad_request_is_refused_with_its_cause() {
        let nested = format!("{{\"set\":{}\n", "[".repeat(4000));
        let cases = [
            (&b"\"reboot\"\n"[..], "unknown variant"),
            (b"\xff\n", "malformed"),
            (b"\"status\"", "end of file"),
            (&[b' '; 5000], "4096 bytes at most"),
            (nested.as_bytes(), "malformed"),
            (b"{\"bid\":{\"card\":[1],\"ticket\":null,\"bytes\":-1}}\n", "malformed"),
        ];
        for (input, cause) in cases {
            let (seen, reply) = serve_bytes(input);
            assert!(seen.is_none() && reply.as_ref().is_err_and(|why| why.contains(cause)), "{reply:?}");
        }
    }

    #[test]
    fn another_version_is_named() {
        let refusal = await_greeting(&mut &b"{\"version\":2,\"more\":1}\n"[..]).unwrap_err().to_string();
        assert!(refusal.contains("version 2") && refusal.contains("version 1"), "{refusal}");
    }

    proptest! {
        #[test]
        fn a_request_arrives_as_it_was_sent_and_a_damaged_one_is_still_answered(
            changes in prop::collection::vec(any::<(String, String)>(), 0..4),
            place: prop::sample::Index,
            byte: u8,
        ) {
            let (request, mut line) = (Request::Set(changes), Vec::new());
            send(&mut line, &request).unwrap();
            prop_assert_eq!(serve_bytes(&line).0, Some(request));
            *place.get_mut(&mut line) = byte;
            let (seen, reply) = serve_bytes(&line);
            prop_assert_eq!(seen.is_some(), reply.is_ok());
        }
    }
}
