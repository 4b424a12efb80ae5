//! A client of the API over TCP, in clear. It is bare, so that tests see just what is sent.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::{Site, TIMEOUT};

#[derive(Clone)]
pub struct Web {
    /// `HOST:PORT`.
    pub address: String,
    pub secret: Option<String>,
}

/// An answer whose head has been read.
pub struct Answer {
    pub status: u16,
    /// In lower case.
    pub head: String,
    stream: BufReader<TcpStream>,
    /// Read from the stream, and not yet given out as an event.
    unread: String,
}

impl Site {
    /// Makes a token, and opens the listener if need be.
    #[track_caller]
    pub fn web(&self, name: &str, scope: &str) -> Web {
        let secret = self.ok(&["token", "create", name, "--scope", scope]).trim().into();
        Web { secret: Some(secret), ..self.stranger() }
    }

    #[track_caller]
    pub fn stranger(&self) -> Web {
        Web { address: self.ok(&["api"]).trim().split_once("://").unwrap().1.into(), secret: None }
    }
}

impl Web {
    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    /// A route is under `/api/v1` unless it starts with a slash.
    pub fn request(&self, method: &str, route: &str, body: &str) -> String {
        let prefix = if route.starts_with('/') { "" } else { "/api/v1/" };
        let token = self.secret.as_ref().map(|secret| format!("Authorization: Bearer {secret}\r\n"));
        format!(
            "{method} {prefix}{route} HTTP/1.1\r\nHost: {}\r\n{}Content-Length: {}\r\n\r\n{body}",
            self.address,
            token.unwrap_or_default(),
            body.len()
        )
    }

    pub fn send(&self, method: &str, route: &str, body: &str) -> Answer {
        Answer::to(BufReader::new(self.connect()), &self.request(method, route, body))
    }

    /// The answer to a call that must succeed.
    #[track_caller]
    pub fn get(&self, route: &str) -> Value {
        self.send("GET", route, "").json()
    }

    #[track_caller]
    pub fn post(&self, route: &str, body: Value) -> Value {
        self.send("POST", route, &body.to_string()).json()
    }
}

impl Answer {
    pub fn to(mut stream: BufReader<TcpStream>, request: &str) -> Self {
        stream.get_mut().write_all(request.as_bytes()).unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert!(stream.read_line(&mut head).unwrap() > 0, "no answer but {head:?}");
        }
        let status = head.split(' ').nth(1).unwrap().parse().unwrap();
        Self { status, head: head.to_lowercase(), stream, unread: String::new() }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
    }

    /// Fails if the body is cut short.
    pub fn body(&mut self) -> io::Result<Vec<u8>> {
        if let Some(length) = self.header("content-length") {
            return self.exactly(length.parse().unwrap());
        }
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk()? {
            body.extend(chunk);
        }
        Ok(body)
    }

    pub fn text(&mut self) -> String {
        String::from_utf8(self.body().unwrap()).unwrap()
    }

    #[track_caller]
    pub fn json(&mut self) -> Value {
        let text = self.text();
        assert_eq!(self.status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    pub fn refused(mut self, status: u16, words: &str) {
        let problem: api::Problem = serde_json::from_str(&self.text()).unwrap();
        assert!(self.status == status && problem.message.contains(words), "{}: {problem:?}", self.status);
    }

    /// The next server-sent event's name and data. Keep-alives have the name "".
    pub fn event(&mut self) -> (String, Value) {
        while !self.unread.contains("\n\n") {
            let chunk = self.chunk().unwrap().expect("the stream goes on");
            self.unread += std::str::from_utf8(&chunk).unwrap();
        }
        let event: String = self.unread.drain(..self.unread.find("\n\n").unwrap() + 2).collect();
        let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
        let data = field("data: ").map_or(Value::Null, |data| serde_json::from_str(data).unwrap());
        (field("event: ").unwrap_or_default().into(), data)
    }

    /// The connection, for another request. The body must have been read.
    pub fn into_stream(self) -> BufReader<TcpStream> {
        self.stream
    }

    fn chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        let length = usize::from_str_radix(line.trim(), 16).map_err(|_| io::ErrorKind::UnexpectedEof)?;
        let chunk = self.exactly(length)?;
        self.exactly(2)?;
        Ok((length > 0).then_some(chunk))
    }

    fn exactly(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }
}
