//! Follows the guest's TCP connections. Each is accepted only once the remote end has accepted the host's.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::io::ErrorKind::{ConnectionRefused, ConnectionReset};
use std::rc::Rc;
use std::sync::Arc;

use smoltcp::wire::{TcpControl, TcpRepr};
use tokio::sync::Semaphore;
use tokio::task::spawn_local;

use super::Tun;
use super::packet::{self, Content, Ends, Packet};
use super::stream::GuestStream;
use crate::host::Host;
use crate::relay::{Socket, relay};
use crate::uploads::Upload;

pub struct Connections {
    tun: Tun,
    host: Rc<Host>,
    permits: Arc<Semaphore>,
    table: RefCell<HashMap<Ends, Connection>>,
}

enum Connection {
    /// The host is connecting, and the guest's latest SYN waits for the outcome.
    Opening {
        syn: Vec<u8>,
    },
    Open(Rc<GuestStream>),
}

impl Connections {
    pub fn new(tun: Tun, host: Rc<Host>, permits: Arc<Semaphore>) -> Rc<Self> {
        Rc::new(Self { tun, host, permits, table: RefCell::default() })
    }

    pub fn receive(self: &Rc<Self>, packet: &Packet, segment: &TcpRepr) {
        let is_syn = segment.control == TcpControl::Syn && segment.ack_number.is_none();
        let mut table = self.table.borrow_mut();
        match table.get_mut(&packet.ends) {
            Some(Connection::Opening { syn }) if is_syn => *syn = packet.bytes.to_vec(),
            Some(Connection::Opening { .. }) => {}
            Some(Connection::Open(stream)) if !is_syn || stream.began_with(segment) => {
                stream.receive(packet, segment);
            }
            earlier if is_syn => {
                if let Some(Connection::Open(stream)) = earlier {
                    stream.supersede();
                }
                // Past the limit the SYN is dropped, and the guest's kernel sends it again.
                let Ok(permit) = self.permits.clone().try_acquire_owned() else { return };
                table.insert(packet.ends, Connection::Opening { syn: packet.bytes.to_vec() });
                let (this, ends) = (self.clone(), packet.ends);
                spawn_local(async move {
                    this.serve(ends).await;
                    drop(permit);
                });
            }
            _ => {
                if let Some(answer) = packet::reset(packet.ends, segment) {
                    self.tun.send(&answer);
                }
            }
        }
    }

    async fn serve(&self, ends: Ends) {
        let remote = self.connect(ends).await;
        let Some(Connection::Opening { syn }) = self.table.borrow_mut().remove(&ends) else { return };
        let Some(syn) = Packet::parse(&syn) else { return };
        let Content::Tcp(segment) = &syn.content else { return };
        let answer = match remote {
            Ok(remote) => return self.accept(&syn, segment, remote).await,
            Err(error) if matches!(error.kind(), ConnectionRefused | ConnectionReset) => {
                packet::reset(ends, segment)
            }
            Err(error) => packet::unreachable(ends, syn.quote(), &error),
        };
        if let Some(answer) = answer {
            self.tun.send(&answer);
        }
    }

    async fn connect(&self, ends: Ends) -> io::Result<Socket> {
        self.host.admit(ends.remote)?;
        self.host.connect(&[ends.remote]).await
    }

    async fn accept(&self, syn: &Packet<'_>, segment: &TcpRepr<'_>, remote: Socket) {
        let upload = Upload::begin();
        let Some(guest) = GuestStream::accept(self.tun.clone(), syn, segment).map(Rc::new) else { return };
        self.table.borrow_mut().insert(syn.ends, Connection::Open(guest.clone()));
        let transfer = async {
            if guest.finish_handshake().await {
                relay(&*guest, &remote, upload).await;
            }
        };
        tokio::select! {
            () = transfer => {}
            () = guest.run_timers() => {}
        }
        let mut table = self.table.borrow_mut();
        if matches!(table.get(&syn.ends), Some(Connection::Open(stream)) if Rc::ptr_eq(stream, &guest)) {
            table.remove(&syn.ends);
        }
    }
}
