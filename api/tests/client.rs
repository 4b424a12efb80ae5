//! The client against a scripted server.

use std::path::{Path, PathBuf};

use gridlb_api::{Client, ClientError, LogQuery, ProblemKind, SOCKET};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;

/// Accepts one connection, gives these answers on it, and hangs up.
fn serve(dir: &Path, answers: Vec<String>) {
    let listener = UnixListener::bind(dir.join(SOCKET)).unwrap();
    tokio::spawn(async move {
        let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
        drop(listener);
        for answer in answers {
            while !lines.next_line().await.unwrap().unwrap().is_empty() {}
            lines.get_mut().write_all(answer.as_bytes()).await.unwrap();
        }
    });
}

fn answer(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

#[tokio::test]
async fn one_connection_carries_every_call_under_a_long_path() {
    let temp = tempfile::tempdir().unwrap();
    let long: PathBuf = temp.path().join("x".repeat(200));
    let answers =
        [answer(404, r#"{"kind":"not_found","message":"no"}"#), answer(200, r#"{"id":"lab-1","tasks":2}"#)];
    serve(temp.path(), answers.into());
    std::fs::create_dir(&long).unwrap();
    std::fs::rename(temp.path().join(SOCKET), long.join(SOCKET)).unwrap();

    let (client, id) = (Client::new(long), "1".parse().unwrap());
    let refusal = client.cancel(&id).await;
    assert!(matches!(refusal, Err(ClientError::Problem(problem)) if problem.kind == ProblemKind::NotFound));
    assert_eq!(client.cancel(&id).await.unwrap().tasks, 2);
}

#[tokio::test]
async fn a_stream_cut_short_is_not_taken_for_its_end() {
    let temp = tempfile::tempdir().unwrap();
    serve(temp.path(), vec!["HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n".into()]);

    let client = Client::new(temp.path());
    let mut stream = client.logs(&"1".parse().unwrap(), &LogQuery::default()).await.unwrap();
    assert_eq!(stream.next().await.unwrap().unwrap(), "hi");
    assert!(matches!(stream.next().await, Err(ClientError::Lost)));
    assert!(matches!(client.status().await, Err(ClientError::NoAgent(_))));
}
