//! Parses the heads of requests and responses, and rewrites them for their next hop.

use std::io;

use http::{StatusCode, Uri};
use httparse::{EMPTY_HEADER, Header, Status};

use super::Refusal;
use crate::limits::{HEAD_BYTES, HEAD_FIELDS};
use crate::relay::Stream;

/// The fields that are meant for one hop. Bodies pass unchanged, so the fields that frame them stay.
const HOP_FIELDS: [&str; 5] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "upgrade"];

pub struct Request {
    pub host: String,
    pub port: u16,
    /// A CONNECT has none.
    pub head_for_server: Option<Vec<u8>>,
}

pub async fn read_more(stream: &impl Stream, received: &mut Vec<u8>) -> io::Result<()> {
    let mut buffer = [0; 4096];
    match stream.read(&mut buffer).await? {
        0 => return Err(io::ErrorKind::UnexpectedEof.into()),
        count => received.extend_from_slice(&buffer[..count]),
    }
    Ok(())
}

/// Takes a request's head from the front of `received`, once it is whole.
pub(super) fn take_request(received: &mut Vec<u8>) -> Result<Option<Request>, Refusal> {
    let mut fields = [EMPTY_HEADER; HEAD_FIELDS];
    let mut head = httparse::Request::new(&mut fields);
    let length = match head.parse(&received[..received.len().min(HEAD_BYTES)]) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if received.len() < HEAD_BYTES => return Ok(None),
        Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            let cause =
                format!("a request's head may have {} KiB and {HEAD_FIELDS} fields", HEAD_BYTES >> 10);
            return Err(Refusal::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, cause));
        }
        Err(error) => {
            return Err(Refusal::new(StatusCode::BAD_REQUEST, format!("this is not HTTP: {error}")));
        }
    };
    let request = interpret(&head).ok_or_else(|| {
        Refusal::new(StatusCode::BAD_REQUEST, "ask for a whole http:// address, or for CONNECT HOST:PORT")
    })?;
    received.drain(..length);
    Ok(Some(request))
}

fn interpret(head: &httparse::Request) -> Option<Request> {
    let (method, target) = (head.method?, head.path?.parse::<Uri>().ok()?);
    let host = target.host()?.trim_start_matches('[').trim_end_matches(']').to_owned();
    if method == "CONNECT" {
        return Some(Request { host, port: target.port_u16()?, head_for_server: None });
    }
    if target.scheme_str()? != "http" {
        return None;
    }
    let authority = target.authority()?.as_str().rsplit('@').next()?;
    let port = match authority.strip_prefix(target.host()?)? {
        "" | ":" => 80,
        _ => target.port_u16()?,
    };
    let query = target.query().map(|query| format!("?{query}")).unwrap_or_default();
    let start = format!("{method} {}{query} HTTP/1.{}\r\nHost: {authority}", target.path(), head.version?);
    let fields = head.headers.iter().filter(|field| !field.name.eq_ignore_ascii_case("host"));
    Some(Request { host, port, head_for_server: Some(closing_head(&start, fields)) })
}

/// Takes a response's head from the front of `received`, once it is whole. Also returns whether it is the final one.
pub fn take_response(received: &mut Vec<u8>) -> io::Result<Option<(Vec<u8>, bool)>> {
    let mut fields = [EMPTY_HEADER; HEAD_FIELDS];
    let mut head = httparse::Response::new(&mut fields);
    let length = match head.parse(received) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if received.len() < HEAD_BYTES => return Ok(None),
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    let (version, code) = (head.version.unwrap_or_default(), head.code.unwrap_or_default());
    if code < 200 {
        return Ok(Some((received.drain(..length).collect(), false)));
    }
    let start = format!("HTTP/1.{version} {code} {}", head.reason.unwrap_or_default());
    let rewritten = closing_head(&start, head.headers.iter());
    received.drain(..length);
    Ok(Some((rewritten, true)))
}

fn closing_head<'a>(start: &str, fields: impl Iterator<Item = &'a Header<'a>>) -> Vec<u8> {
    let mut head = format!("{start}\r\n").into_bytes();
    for field in fields {
        if !HOP_FIELDS.iter().any(|name| field.name.eq_ignore_ascii_case(name)) {
            head.extend([field.name.as_bytes(), b": ", field.value, b"\r\n"].concat());
        }
    }
    head.extend(b"Connection: close\r\n\r\n");
    head
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status_of(text: &str) -> Option<u16> {
        take_request(&mut text.into()).err().map(|refusal| refusal.status.as_u16())
    }

    #[test]
    fn a_request_goes_on_without_what_was_meant_for_the_proxy() {
        let mut received = b"PUT http://me@[2001:db8::1]:81?a HTTP/1.1\r\nhost: other\r\n\
            Proxy-Authorization: x\r\nConnection: keep-alive\r\nContent-Length: 4\r\n\r\nbody"
            .to_vec();
        let request = take_request(&mut received).ok().flatten().unwrap();
        assert_eq!((&*request.host, request.port, &*received), ("2001:db8::1", 81, &b"body"[..]));
        let expected =
            "PUT /?a HTTP/1.1\r\nHost: [2001:db8::1]:81\r\nContent-Length: 4\r\nConnection: close\r\n\r\n";
        assert_eq!(request.head_for_server.unwrap(), expected.as_bytes());
    }

    #[test]
    fn a_request_that_names_no_server_and_port_is_refused() {
        for line in
            ["GET /", "GET ftp://a/", "GET http://a:99999/", "CONNECT a", "CONNECT a:b", "\u{16}\u{3} a"]
        {
            assert_eq!(status_of(&format!("{line} HTTP/1.1\r\n\r\n")), Some(400), "{line}");
        }
    }

    #[test]
    fn a_head_is_awaited_only_up_to_its_limit() {
        let start = "GET http://a/ HTTP/1.1\r\n";
        assert_eq!(status_of(start), None);
        assert_eq!(status_of(&format!("{start}A: {}", "a".repeat(HEAD_BYTES))), Some(431));
        assert_eq!(status_of(&format!("{start}{}\r\n", "A: a\r\n".repeat(HEAD_FIELDS + 1))), Some(431));
    }
}
