//! The socket of one cluster bus link, with its input and output buffers.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::rc::Rc;

use bytes::{Buf, Bytes};

use super::BusOwner;
use crate::cluster::LinkId;
use crate::cluster::packet::{MalformedPacket, parse_packet_length};
use crate::event_loop::{EventLoop, FileHandler, Interest};
use crate::net::SocketStream;

/// The maximum number of bytes read from one link per tick.
const MAX_READ_BYTES: usize = 64 * 1024;
const MAX_PACKETS_PER_WRITE: usize = 64;

#[derive(Default)]
pub struct BusConnection {
    /// `None` while the host name is being resolved.
    stream: Option<SocketStream>,
    input: Vec<u8>,
    output: VecDeque<Bytes>,
    /// The total length of the packets in `output`.
    pub output_bytes: usize,
    pub error: Option<io::Error>,
}

impl BusConnection {
    pub fn open(&mut self, event_loop: &mut EventLoop<impl BusOwner>, link: LinkId, stream: io::Result<SocketStream>) {
        let result = stream.and_then(|stream| {
            let fd = self.stream.insert(stream).as_raw_fd();
            event_loop.on_readable(fd, build_file_handler(link, |connection, _, _| connection.read_input()))?;
            // The barrier runs the write handler before the read handler, so that no reply to this tick's input is sent
            // before `before_sleep` has checked whether the nodes file must be saved.
            event_loop.set_barrier(fd, true);
            Ok(())
        });
        self.error = result.err();
    }

    pub fn close(self, event_loop: &mut EventLoop<impl BusOwner>) {
        self.stream.iter().for_each(|stream| event_loop.remove(stream.as_raw_fd(), Interest::all()));
    }

    fn read_input(&mut self) {
        if let Some(stream) = &mut self.stream {
            self.input.reserve(MAX_READ_BYTES);
            self.error = stream.read_into(&mut self.input, MAX_READ_BYTES).err().or(self.error.take());
        }
    }

    /// Takes the complete packets from the input buffer. A malformed packet ends the list with an error.
    pub fn take_packets(&mut self, max_message_bytes: usize) -> Vec<Result<Bytes, MalformedPacket>> {
        let (mut lengths, mut consumed_bytes) = (Vec::new(), 0);
        let parse_error = loop {
            match parse_packet_length(&self.input[consumed_bytes..], max_message_bytes) {
                Ok(Some(length)) if consumed_bytes + length <= self.input.len() => {
                    lengths.push(length);
                    consumed_bytes += length;
                }
                result => break result.err(),
            }
        };
        let mut complete_packets = Bytes::new();
        if consumed_bytes > 0 || self.input.is_empty() {
            let incomplete_input = self.input.split_off(consumed_bytes);
            complete_packets = std::mem::replace(&mut self.input, incomplete_input).into();
        }
        lengths.into_iter().map(|length| Ok(complete_packets.split_to(length))).chain(parse_error.map(Err)).collect()
    }

    pub fn queue_packet(&mut self, packet: Bytes) {
        self.output_bytes += packet.len();
        self.output.push_back(packet);
    }

    /// Writes as much output as the socket accepts, and registers a write handler if output remains.
    pub fn flush(&mut self, event_loop: &mut EventLoop<impl BusOwner>, link: LinkId) {
        if self.error.is_none() {
            self.error = self.write_output(event_loop, link).err();
        }
    }

    fn write_output(&mut self, event_loop: &mut EventLoop<impl BusOwner>, link: LinkId) -> io::Result<()> {
        let Some(stream) = &mut self.stream else { return Ok(()) };
        loop {
            let slices =
                Vec::from_iter(self.output.iter().take(MAX_PACKETS_PER_WRITE).map(|bytes| IoSlice::new(bytes)));
            let mut written_bytes = match stream.write(&slices) {
                // Some platforms return this error for a socket that is still connecting.
                Err(error) if error.kind() == io::ErrorKind::NotConnected => 0,
                result => result?,
            };
            if written_bytes == 0 {
                break;
            }
            self.output_bytes -= written_bytes;
            while let Some(written_packet) =
                self.output.pop_front_if(|first_packet| first_packet.len() <= written_bytes)
            {
                written_bytes -= written_packet.len();
            }
            self.output.front_mut().into_iter().for_each(|first_packet| first_packet.advance(written_bytes));
        }
        if stream.get_interest(true, self.output_bytes > 0).contains(Interest::WRITABLE) {
            return event_loop.on_writable(stream.as_raw_fd(), build_file_handler(link, Self::flush));
        }
        event_loop.remove(stream.as_raw_fd(), Interest::WRITABLE);
        Ok(())
    }
}

/// Returns a file handler that calls `action` on the connection of `link`, and marks the link dirty.
fn build_file_handler<S: BusOwner>(
    link: LinkId,
    action: fn(&mut BusConnection, &mut EventLoop<S>, LinkId),
) -> FileHandler<S> {
    Rc::new(move |event_loop, state, _| {
        let bus = state.cluster_bus_mut();
        bus.connections.get_mut(&link).into_iter().for_each(|connection| action(connection, event_loop, link));
        bus.dirty_links.insert(link);
    })
}
