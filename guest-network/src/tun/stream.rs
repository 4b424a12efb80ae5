//! The far end of one of the guest's TCP connections, as smoltcp plays it.
//!
//! Each connection has an interface of its own, since an interface searches all of its sockets for every packet.

use std::cell::RefCell;
use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{RecvError, Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, TcpControl, TcpRepr, TcpSeqNumber};
use tokio::sync::Notify;

use super::Tun;
use super::device::Device;
use super::packet::{self, Ends, Packet};
use crate::relay::{KEEPALIVE, Stream};

/// A larger window would be scaled. Its edge then moves back as it is rounded, and smoltcp accepts a FIN even from a
/// segment that it cuts at that edge.
const RECEIVE_BYTES: usize = 65_535;
const SEND_BYTES: usize = 128_000;
/// The shortest wait for a timer, so that no state of a socket can keep the thread busy.
const TIMER_STEP: Duration = Duration::from_millis(10);

pub struct GuestStream {
    first_sequence_number: TcpSeqNumber,
    stack: RefCell<Stack>,
    changed: Notify,
}

impl GuestStream {
    /// Answers the guest's SYN.
    pub fn accept(tun: Tun, syn: &Packet, segment: &TcpRepr) -> Option<Self> {
        let mut socket =
            Socket::new(SocketBuffer::new(vec![0; RECEIVE_BYTES]), SocketBuffer::new(vec![0; SEND_BYTES]));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.listen(syn.ends.remote).ok()?;
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = fastrand::u64(..);
        let mut interface = Interface::new(config, &mut Device { tun: &tun, arrived: None }, now());
        interface.set_any_ip(true);
        let mut sockets = SocketSet::new(Vec::new());
        let handle = sockets.add(socket);
        let mut stack = Stack { tun, interface, sockets, handle, is_over: false, was_reset: false };
        stack.poll(Some(syn.bytes));
        Some(Self { first_sequence_number: segment.seq_number, stack: stack.into(), changed: Notify::new() })
    }

    pub fn began_with(&self, syn: &TcpRepr) -> bool {
        syn.seq_number == self.first_sequence_number
    }

    pub fn receive(&self, packet: &Packet, segment: &TcpRepr) {
        self.change(|stack| {
            let was_over = stack.is_over;
            if segment.window_len == 0 && !matches!(segment.control, TcpControl::Syn | TcpControl::Rst) {
                stack.acknowledge_first(packet.ends, segment);
            }
            stack.poll(Some(packet.bytes));
            stack.was_reset |= !was_over && stack.is_over && segment.control == TcpControl::Rst;
        });
    }

    /// Ends the connection without a word, since the guest has begun another from the same port.
    pub fn supersede(&self) {
        self.change(|stack| {
            stack.was_reset |= !stack.is_over;
            stack.is_over = true;
            stack.socket().abort();
        });
    }

    /// Returns false if the guest has given up meanwhile.
    pub async fn finish_handshake(&self) -> bool {
        self.wait_for(|stack| match stack.socket().state() {
            State::SynReceived => None,
            state => Some(state != State::Listen),
        })
        .await
    }

    /// Sends retransmissions and probes when they are due. It never returns.
    pub async fn run_timers(&self) {
        loop {
            let Some(delay) = self.stack.borrow_mut().delay() else {
                self.changed.notified().await;
                continue;
            };
            if tokio::time::timeout(delay.max(TIMER_STEP), self.changed.notified()).await.is_err() {
                self.change(|_| {});
            }
        }
    }

    /// Applies `change`, sends what follows from it, and wakes whatever waits.
    fn change(&self, change: impl FnOnce(&mut Stack)) {
        let mut stack = self.stack.borrow_mut();
        change(&mut stack);
        stack.poll(None);
        self.changed.notify_waiters();
    }

    async fn wait_for<T>(&self, mut attempt: impl FnMut(&mut Stack) -> Option<T>) -> T {
        loop {
            if let Some(result) = attempt(&mut self.stack.borrow_mut()) {
                return result;
            }
            self.changed.notified().await;
        }
    }
}

impl Stream for GuestStream {
    async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let attempt = |stack: &mut Stack| match stack.socket().recv_slice(buffer) {
            Ok(0) => None,
            Ok(count) => Some(Ok(count)),
            Err(RecvError::Finished) => Some(Ok(0)),
            Err(RecvError::InvalidState) => Some(Err(io::Error::from(io::ErrorKind::ConnectionReset))),
        };
        let count = self.wait_for(attempt).await?;
        self.change(|stack| {
            // A FIN does not say whether the guest still reads. If not, its kernel forgets the connection in silence.
            if count == 0 {
                stack.socket().set_keep_alive(Some(KEEPALIVE.into()));
            }
        });
        Ok(count)
    }

    async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let attempt = |stack: &mut Stack| match stack.socket().send_slice(bytes) {
                Ok(0) => None,
                result => Some(result.map_err(|_| io::ErrorKind::BrokenPipe)),
            };
            bytes = &bytes[self.wait_for(attempt).await?..];
            self.change(|_| {});
        }
        Ok(())
    }

    fn shut_down(&self) -> io::Result<()> {
        self.change(|stack| stack.socket().close());
        Ok(())
    }

    async fn flush(&self) {
        let is_acknowledged = |socket: &Socket| match socket.state() {
            State::Established | State::CloseWait => socket.send_queue() == 0,
            State::FinWait1 | State::Closing | State::LastAck => false,
            _ => true,
        };
        self.wait_for(|stack| is_acknowledged(stack.socket()).then_some(())).await;
    }

    async fn broken(&self) {
        self.wait_for(|stack| stack.was_reset.then_some(())).await;
    }
}

impl Drop for GuestStream {
    fn drop(&mut self) {
        self.change(|stack| stack.socket().abort());
    }
}

struct Stack {
    tun: Tun,
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// Whether the last packet has passed. Polling then stops, since the end of TIME-WAIT would discard unread bytes.
    is_over: bool,
    was_reset: bool,
}

impl Stack {
    fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    fn poll(&mut self, arrived: Option<&[u8]>) {
        if !self.is_over {
            self.interface.poll(now(), &mut Device { tun: &self.tun, arrived }, &mut self.sockets);
            self.is_over = !self.socket().is_active();
        }
    }

    /// If one segment both acknowledges bytes and closes the window, smoltcp stops its retransmission timer for good.
    /// Linux sends such a segment when it drops data for want of memory. So smoltcp is told the two things apart.
    fn acknowledge_first(&mut self, ends: Ends, segment: &TcpRepr) {
        let acknowledgement = TcpRepr {
            seq_number: segment.seq_number,
            ack_number: segment.ack_number,
            window_len: 1,
            ..packet::empty_segment(ends.guest, ends.remote)
        };
        if !self.is_over {
            let bytes = packet::tcp(ends.guest, ends.remote, &acknowledgement);
            let mut device = Device { tun: &self.tun, arrived: bytes.as_deref() };
            self.interface.poll_ingress_single(now(), &mut device, &mut self.sockets);
            self.is_over = !self.socket().is_active();
        }
    }

    fn delay(&mut self) -> Option<Duration> {
        if self.is_over { None } else { self.interface.poll_delay(now(), &self.sockets).map(Into::into) }
    }
}

/// smoltcp's own clock is the wall clock, which may jump.
fn now() -> Instant {
    static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    Instant::ZERO + START.elapsed().into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;
    use std::rc::Rc;

    use super::*;
    use crate::tun::GUEST_IPV4;
    use crate::tun::packet::Content;

    /// Plays the guest's kernel, in the cases that a real one does not produce on demand.
    struct Guest {
        stream: GuestStream,
        /// The sequence number of the stream's first byte to the guest.
        start: TcpSeqNumber,
        _link: UnixDatagram,
    }

    fn with_packet<T>(segment: TcpRepr, take: impl FnOnce(&Packet, &TcpRepr) -> T) -> T {
        let bytes = packet::tcp(ends().guest, ends().remote, &segment).unwrap();
        let packet = Packet::parse(&bytes).unwrap();
        let Content::Tcp(segment) = &packet.content else { panic!("it is not TCP") };
        take(&packet, segment)
    }

    fn ends() -> Ends {
        Ends { guest: (GUEST_IPV4, 4000).into(), remote: ([192, 0, 2, 1], 80).into() }
    }

    impl Guest {
        fn connect() -> Self {
            let (device, link) = UnixDatagram::pair().unwrap();
            device.set_nonblocking(true).unwrap();
            let tun = Tun(Rc::new(crate::sys::watch_for_input(device.into()).unwrap()));
            let syn =
                TcpRepr { control: TcpControl::Syn, ..packet::empty_segment(ends().guest, ends().remote) };
            let stream = with_packet(syn, |packet, syn| GuestStream::accept(tun, packet, syn)).unwrap();
            let mut answer = [0; 100];
            link.recv(&mut answer).unwrap();
            let start = smoltcp::wire::TcpPacket::new_unchecked(&answer[20..]).seq_number() + 1;
            let guest = Self { stream, start, _link: link };
            guest.send(0, 1000, TcpControl::None, b"");
            guest
        }

        fn send(&self, acknowledged: usize, window_len: u16, control: TcpControl, payload: &[u8]) {
            let (seq_number, ack_number) = (TcpSeqNumber(1), Some(self.start + acknowledged));
            let empty = packet::empty_segment(ends().guest, ends().remote);
            let segment = TcpRepr { seq_number, ack_number, window_len, control, payload, ..empty };
            with_packet(segment, |packet, segment| self.stream.receive(packet, segment));
        }

        fn has_timer(&self) -> bool {
            self.stream.stack.borrow_mut().delay().is_some()
        }
    }

    #[tokio::test]
    async fn bytes_that_the_guest_drops_as_it_closes_its_window_are_due_to_be_sent_again() {
        let guest = Guest::connect();
        guest.stream.write_all(&[0; 800]).await.unwrap();
        guest.send(400, 0, TcpControl::None, b"");
        guest.send(400, 1000, TcpControl::None, b"");
        assert!(guest.has_timer());
        guest.send(800, 1000, TcpControl::None, b"");
        assert!(!guest.has_timer());
    }

    #[tokio::test]
    async fn no_timer_discards_the_last_bytes_of_a_closed_connection() {
        let guest = Guest::connect();
        guest.stream.shut_down().unwrap();
        guest.send(1, 1000, TcpControl::Fin, b"last");
        assert!(!guest.has_timer());
        assert_eq!(guest.stream.read(&mut [0; 9]).await.unwrap(), 4);
        assert_eq!(guest.stream.read(&mut [0; 9]).await.unwrap(), 0);
    }

    #[tokio::test]
    async fn a_connection_whose_port_the_guest_uses_again_is_reset() {
        let guest = Guest::connect();
        guest.stream.supersede();
        assert_eq!(guest.stream.read(&mut [0]).await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}
