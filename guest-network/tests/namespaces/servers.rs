//! The mock servers of the host and of the far machine.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream, UdpSocket};
use std::sync::{Condvar, Mutex};
use std::thread;

use crate::guest::{PATIENCE, reset};
use crate::world::{FAR, FAR_IPV6, HOST, MOVING, ip};

/// Both machines serve TCP and UDP here, at all of their addresses.
pub const PORT: u16 = 7000;
/// The host serves this on its IPv4 loopback, and opens it to guests.
pub const OPENED_PORT: u16 = 7001;
pub const UNUSED_PORT: u16 = 7002;

static UPLOADS: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());
static UPLOAD_ENDED: Condvar = Condvar::new();

pub fn start_on_host() {
    start_everywhere();
    serve_tcp(TcpListener::bind(("127.0.0.1", OPENED_PORT)).unwrap(), obey);
    for address in ["127.0.0.53", HOST] {
        start_name_server(address);
    }
    serve_udp(UdpSocket::bind("127.0.0.99:53").unwrap(), |_| None);
}

pub fn start_far() {
    start_everywhere();
    start_name_server(FAR);
}

fn start_everywhere() {
    serve_tcp(TcpListener::bind(("::", PORT)).unwrap(), obey);
    serve_udp(UdpSocket::bind(("::", PORT)).unwrap(), |datagram| Some(datagram.to_vec()));
}

fn serve_tcp(listener: TcpListener, serve: fn(TcpStream) -> io::Result<()>) {
    thread::spawn(move || {
        for stream in listener.incoming() {
            thread::spawn(move || serve(stream?));
        }
    });
}

fn serve_udp(socket: UdpSocket, answer: fn(&[u8]) -> Option<Vec<u8>>) {
    thread::spawn(move || {
        let mut buffer = vec![0; 65_535];
        while let Ok((length, sender)) = socket.recv_from(&mut buffer) {
            if let Some(answer) = answer(&buffer[..length]) {
                socket.send_to(&answer, sender).unwrap();
            }
        }
    });
}

/// Bytes in which a loss or a repeat shows.
pub fn pattern(length: usize) -> Vec<u8> {
    let mut bytes = (0..251).collect::<Vec<u8>>().repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

/// Does what the connection's first line says.
fn obey(mut stream: TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(stream.try_clone()?);
    let mut line = String::new();
    reader.read_line(&mut line)?;
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["echo"] => drop(io::copy(&mut reader, &mut stream)?),
        ["send", length] => stream.write_all(&pattern(length.parse().unwrap()))?,
        ["reset"] => {
            stream.write_all(b"partial")?;
            reset(stream);
        }
        ["upload"] => {
            stream.write_all(b"ready")?;
            take_upload(reader);
        }
        ["close-then-upload"] => {
            stream.shutdown(Shutdown::Write)?;
            take_upload(reader);
        }
        ["stall"] => thread::sleep(PATIENCE),
        ["report"] => stream.write_all(next_upload().as_bytes())?,
        ["gain-address"] => ip(&format!("address add {MOVING}/24 dev lan")),
        ["POST", ..] => {
            while !line.ends_with("\r\n\r\n") && reader.read_line(&mut line)? > 0 {}
            stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
            reader.read_line(&mut line)?;
            write!(stream, "HTTP/1.1 200 OK\r\nConnection: keep-alive\r\n\r\n{line}")?;
        }
        _ => {}
    }
    Ok(())
}

fn take_upload(mut reader: impl Read) {
    let mut bytes = Vec::new();
    let outcome = match reader.read_to_end(&mut bytes) {
        Ok(length) if bytes == pattern(length) => length.to_string(),
        Ok(_) => "damaged".to_owned(),
        Err(error) => error.kind().to_string(),
    };
    UPLOADS.lock().unwrap().push_back(outcome);
    UPLOAD_ENDED.notify_all();
}

/// The length of the next upload that ends, or why it failed.
pub fn next_upload() -> String {
    let uploads = UPLOADS.lock().unwrap();
    let (mut uploads, _) = UPLOAD_ENDED.wait_timeout_while(uploads, PATIENCE, |all| all.is_empty()).unwrap();
    uploads.pop_front().expect("no upload has ended")
}

fn start_name_server(address: &str) {
    serve_udp(UdpSocket::bind((address, 53)).unwrap(), |query| Some(answer_query(query, false)));
    serve_tcp(TcpListener::bind((address, 53)).unwrap(), |mut stream| {
        loop {
            let mut length = [0; 2];
            stream.read_exact(&mut length)?;
            let mut query = vec![0; u16::from_be_bytes(length).into()];
            stream.read_exact(&mut query)?;
            let answer = answer_query(&query, true);
            stream.write_all(&[&(answer.len() as u16).to_be_bytes()[..], &answer].concat())?;
        }
    });
}

fn answer_query(query: &[u8], is_tcp: bool) -> Vec<u8> {
    let name_end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap();
    let addresses: &[&str] = match &query[12..name_end] {
        b"\x03far\x03lab\x04test" | b"\x04long\x03lab\x04test" => &[FAR],
        b"\x03six\x03lab\x04test" => &[FAR_IPV6],
        b"\x04host\x03lab\x04test" => &[HOST, "127.0.0.1"],
        b"\x05mixed\x03lab\x04test" => &["127.0.0.1", FAR],
        _ => &[],
    };
    let mut answer = query[..name_end + 5].to_vec();
    answer[2..12].copy_from_slice(&[
        0x81,
        if addresses.is_empty() { 0x83 } else { 0x80 },
        0,
        1,
        0,
        0,
        0,
        0,
        0,
        0,
    ]);
    if !is_tcp && query[12..].starts_with(b"\x04long") {
        // This bit says that the answer is cut short.
        answer[2] |= 2;
        return answer;
    }
    for address in addresses {
        let (kind, octets) = match address.parse().unwrap() {
            IpAddr::V4(address) => (1, address.octets().to_vec()),
            IpAddr::V6(address) => (28, address.octets().to_vec()),
        };
        if kind == query[name_end + 2] {
            answer[7] += 1;
            answer.extend([0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 60, 0, octets.len() as u8]);
            answer.extend(octets);
        }
    }
    answer
}
