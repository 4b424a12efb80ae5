//! Finds a name's addresses for the proxy, in `/etc/hosts` and then in DNS.
//!
//! The C library cannot do it. It would read the guest's `resolv.conf`, whose servers are in the other namespace, and a
//! static one would load modules that may crash it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{fs, io};

use smoltcp::wire::{
    DnsFlags, DnsOpcode, DnsPacket, DnsQueryType, DnsQuestion, DnsRcode, DnsRecord, DnsRecordData, DnsRepr,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::dns;
use crate::host::Host;
use crate::resolv_conf::ResolvConf;

const LABEL_BYTES: usize = 63;
const NAME_BYTES: usize = 255;
/// The most addresses of each family that are tried.
const MAX_ADDRESSES: usize = 8;

/// Returns at least one address, with those of IPv4 first.
pub async fn addresses(host: &Host, name: &str) -> io::Result<Vec<IpAddr>> {
    if let Ok(address) = name.parse::<IpAddr>() {
        return Ok(vec![address.to_canonical()]);
    }
    let listed =
        listed_addresses(&String::from_utf8_lossy(&fs::read("/etc/hosts").unwrap_or_default()), name);
    if !listed.is_empty() {
        return Ok(listed);
    }
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "no such host is known");
    for candidate in candidates(&host.resolv_conf, name).iter().filter_map(|name| encode_name(name)) {
        let mut found = match ask_all(&host.resolv_conf, &candidate, DnsQueryType::A).await {
            Ok(found) => found,
            Err(error) => {
                failure = error;
                continue;
            }
        };
        if host.has_ipv6 {
            found
                .extend(ask_all(&host.resolv_conf, &candidate, DnsQueryType::Aaaa).await.unwrap_or_default());
        }
        if !found.is_empty() {
            return Ok(found);
        }
    }
    Err(failure)
}

fn listed_addresses(hosts: &str, name: &str) -> Vec<IpAddr> {
    let mut found = Vec::new();
    for line in hosts.lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        if let Some(address) = words.next()
            && words.any(|word| word.eq_ignore_ascii_case(name))
        {
            found.extend(address.parse::<IpAddr>());
        }
    }
    found.sort_by_key(IpAddr::is_ipv6);
    found
}

/// The full names to try, in the order that resolv.conf(5) gives.
fn candidates(settings: &ResolvConf, name: &str) -> Vec<String> {
    if name.ends_with('.') {
        return vec![name.to_owned()];
    }
    let mut names: Vec<_> = settings.search.iter().map(|domain| format!("{name}.{domain}")).collect();
    let is_qualified = name.matches('.').count() >= settings.option("ndots").unwrap_or(1).into();
    names.insert(if is_qualified { 0 } else { names.len() }, name.to_owned());
    names
}

fn encode_name(name: &str) -> Option<Vec<u8>> {
    let mut encoded = Vec::new();
    for label in name.strip_suffix('.').unwrap_or(name).split('.') {
        if !(1..=LABEL_BYTES).contains(&label.len()) {
            return None;
        }
        encoded.push(label.len() as u8);
        encoded.extend(label.bytes());
    }
    encoded.push(0);
    (encoded.len() <= NAME_BYTES).then_some(encoded)
}

/// Asks each server in turn until one knows. A name that does not exist has no addresses.
async fn ask_all(settings: &ResolvConf, name: &[u8], kind: DnsQueryType) -> io::Result<Vec<IpAddr>> {
    let request = DnsRepr {
        transaction_id: fastrand::u16(..),
        opcode: DnsOpcode::Query,
        flags: DnsFlags::RECURSION_DESIRED,
        question: DnsQuestion { name, type_: kind },
    };
    let mut query = vec![0; request.buffer_len()];
    request.emit(&mut DnsPacket::new_unchecked(&mut query[..]));
    let wait = Duration::from_secs(settings.option("timeout").unwrap_or(5).clamp(1, 30).into());
    for _ in 0..settings.option("attempts").unwrap_or(2).clamp(1, 5) {
        for &server in &settings.servers {
            if let Some(found) = ask_one(server, &query, wait).await {
                return Ok(found);
            }
        }
    }
    Err(io::Error::other("no name server gives an answer"))
}

async fn ask_one(server: SocketAddr, query: &[u8], wait: Duration) -> Option<Vec<IpAddr>> {
    let mut answer = dns::ask(server, query, wait).await.ok()?;
    if DnsPacket::new_checked(&answer).ok()?.flags().contains(DnsFlags::TRUNCATED) {
        answer = timeout(wait, ask_over_tcp(server, query)).await.ok()?.ok()?;
    }
    parse_answer(&answer)
}

async fn ask_over_tcp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(server).await?;
    stream.write_all(&[&(query.len() as u16).to_be_bytes(), query].concat()).await?;
    let mut answer = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut answer).await?;
    Ok(answer)
}

fn parse_answer(answer: &[u8]) -> Option<Vec<IpAddr>> {
    let answer = DnsPacket::new_checked(answer).ok()?;
    if !matches!(answer.rcode(), DnsRcode::NoError | DnsRcode::NXDomain) {
        return None;
    }
    let (mut rest, _) = DnsQuestion::parse(answer.payload()).ok()?;
    let mut found = Vec::new();
    for _ in 0..answer.answer_record_count() {
        let record;
        (rest, record) = DnsRecord::parse(rest).ok()?;
        match record.data {
            DnsRecordData::A(address) => found.push(address.into()),
            DnsRecordData::Aaaa(address) => found.push(address.into()),
            _ => {}
        }
    }
    found.truncate(MAX_ADDRESSES);
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_found_in_the_hosts_file_by_any_alias() {
        let hosts = "2001:db8::1 store\n192.0.2.1 store.lab Store # old\n#192.0.2.2 store";
        let expected: [IpAddr; 2] = ["192.0.2.1".parse().unwrap(), "2001:db8::1".parse().unwrap()];
        assert_eq!(listed_addresses(hosts, "store"), expected);
        assert!(listed_addresses(hosts, "old").is_empty());
    }

    #[test]
    fn a_name_that_dns_cannot_carry_is_not_asked_for() {
        assert_eq!(encode_name("a.bc.").unwrap(), b"\x01a\x02bc\0");
        for name in [String::new(), "a..b".into(), "a".repeat(64), "a.".repeat(128)] {
            assert_eq!(encode_name(&name), None, "{name}");
        }
    }
}
