//! Carries the guest's datagrams, through one socket of the host's for each pair of ends.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use rustix::net::{SendFlags, send};
use tokio::net::UdpSocket;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, timeout_at};

use super::Tun;
use super::packet::{self, Ends, Packet};
use crate::host::{Host, connect_udp};
use crate::limits;

/// How often a flow's destination is checked again, since the host may gain that address.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Flows {
    tun: Tun,
    host: Rc<Host>,
    limit: usize,
    table: RefCell<HashMap<Ends, (Rc<Flow>, AbortHandle)>>,
}

struct Flow {
    socket: UdpSocket,
    /// The start of the flow's first packet, for ICMP errors.
    quote: Vec<u8>,
    used: Cell<Instant>,
    checked: Cell<Instant>,
}

impl Flows {
    pub fn new(tun: Tun, host: Rc<Host>) -> Rc<Self> {
        Rc::new(Self { tun, host, limit: limits::udp_flows(), table: RefCell::default() })
    }

    pub fn receive(self: &Rc<Self>, packet: &Packet, payload: &[u8]) {
        match self.forward(packet, payload) {
            // A full queue drops the datagram, as on any link.
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                self.report(packet.ends, packet.quote(), &error);
            }
            _ => {}
        }
    }

    fn forward(self: &Rc<Self>, packet: &Packet, payload: &[u8]) -> io::Result<()> {
        let known = self.table.borrow().get(&packet.ends).map(|(flow, _)| flow.clone());
        let flow = match known {
            Some(flow) => flow,
            None => self.open(packet)?,
        };
        let now = Instant::now();
        if now >= flow.checked.get() + CHECK_INTERVAL {
            self.host.admit(packet.ends.remote)?;
            flow.checked.set(now);
        }
        flow.used.set(now);
        send(&flow.socket, payload, SendFlags::empty())?;
        Ok(())
    }

    fn open(self: &Rc<Self>, packet: &Packet) -> io::Result<Rc<Flow>> {
        self.host.admit(packet.ends.remote)?;
        let socket = connect_udp(packet.ends.remote)?;
        let mut table = self.table.borrow_mut();
        if table.len() >= self.limit {
            let oldest = table.iter().min_by_key(|(_, (flow, _))| flow.used.get()).map(|(ends, _)| *ends);
            if let Some((_, task)) = oldest.and_then(|ends| table.remove(&ends)) {
                task.abort();
            }
        }
        let now = Cell::new(Instant::now());
        let flow = Rc::new(Flow { socket, quote: packet.quote().to_vec(), used: now.clone(), checked: now });
        let task = spawn_local(self.clone().return_answers(packet.ends, flow.clone()));
        table.insert(packet.ends, (flow.clone(), task.abort_handle()));
        Ok(flow)
    }

    async fn return_answers(self: Rc<Self>, ends: Ends, flow: Rc<Flow>) {
        let mut buffer = vec![0; limits::DATAGRAM_BYTES];
        while flow.used.get().elapsed() < limits::UDP_IDLE {
            match timeout_at(flow.used.get() + limits::UDP_IDLE, flow.socket.recv(&mut buffer)).await {
                Ok(Ok(length)) => {
                    flow.used.set(Instant::now());
                    if let Some(datagram) = packet::datagram(ends, &buffer[..length]) {
                        self.tun.send(&datagram);
                    }
                }
                Ok(Err(error)) => self.report(ends, &flow.quote, &error),
                Err(_) => {}
            }
        }
        self.table.borrow_mut().remove(&ends);
    }

    fn report(&self, ends: Ends, quote: &[u8], error: &io::Error) {
        if let Some(message) = packet::unreachable(ends, quote, error) {
            self.tun.send(&message);
        }
    }
}
