//! Presents the tun device to smoltcp.

use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;

use super::Tun;

/// An older kernel needs one run of pages for each packet, and may fail to find more than 32 KiB.
const PACKET_BYTES: usize = 32_000;

/// Gives smoltcp at most one packet, and writes its packets straight to the tun device.
pub(super) struct Device<'a> {
    pub tun: &'a Tun,
    pub arrived: Option<&'a [u8]>,
}

pub(super) struct Arrived<'a>(&'a [u8]);

impl phy::Device for Device<'_> {
    type RxToken<'a>
        = Arrived<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a Tun
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Arrived<'_>, &Tun)> {
        Some((Arrived(self.arrived.take()?), self.tun))
    }

    fn transmit(&mut self, _: Instant) -> Option<&Tun> {
        Some(self.tun)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = PACKET_BYTES;
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl phy::RxToken for Arrived<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &Tun {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut packet = vec![0; length];
        let result = fill(&mut packet);
        self.send(&packet);
        result
    }
}
