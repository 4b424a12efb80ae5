//! A large file each way between two sites, beside plain quinn. `GRIDLB_BENCH_BYTES` sets its size.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::Signer;
use quinn::Endpoint;
use site_agent::net::{SiteIdentity, tls};

use crate::harness::{Grid, Site, lines};
use crate::row;

const USUAL_BYTES: u64 = 5_000_000_000;
const BLOCK_BYTES: u64 = 1_000_000;
const RUNS: usize = 3;

pub fn transfer() {
    let bytes = std::env::var("GRIDLB_BENCH_BYTES").map_or(USUAL_BYTES, |text| text.parse().unwrap());
    let blocks = bytes.div_ceil(BLOCK_BYTES);
    let cases = [
        ("plain quinn, memory to memory", "MB/s"),
        ("a file written and synced", "MB/s"),
        ("an input stored at submit", "MB/s"),
        ("an input fetched and on disk", "MB/s"),
        ("an input fetched, and copied for its job", "MB/s"),
        ("a result fetched and on disk", "MB/s"),
        ("peak memory of either agent", "MB"),
        ("takeovers", ""),
    ];
    let runs: Vec<_> = (0..RUNS).map(|_| measure(blocks)).collect();
    for (at, (case, unit)) in cases.into_iter().enumerate() {
        row(&format!("{blocks} MB: {case}"), unit, runs.iter().map(|run| run[at]).collect());
    }
}

fn measure(blocks: u64) -> [f64; 8] {
    let speed = |start: Instant| blocks as f64 / start.elapsed().as_secs_f64();
    let block: Vec<_> = (0..BLOCK_BYTES).map(|_| fastrand::u8(..)).collect();
    let start = Instant::now();
    plain_quinn(&block, blocks);
    let plain = speed(start);

    let grid = Grid::of(&[0, 1]);
    let (home, host, epoch) = (&grid[0], &grid[1], grid[0].status().epoch);
    let start = Instant::now();
    let mut file = File::create(home.cwd.join("large")).unwrap();
    (0..blocks).for_each(|_| file.write_all(&block).unwrap());
    file.sync_all().unwrap();
    let disk = speed(start);

    let (start, began) = (Instant::now(), grid.shared().join("began"));
    let id = home
        .submit(&["--input", "large", "--results", "out"], &format!("mv large back; >{}", began.display()));
    let stored = speed(start);

    let start = Instant::now();
    wait(|| holds_a_list(host));
    let fetched = speed(start);
    wait(|| began.exists());
    let copied = speed(start);
    wait(|| names(&home.cwd).any(|name| name.starts_with(".gridlb-incoming") || name == "out"));
    let start = Instant::now();
    home.ok(&["wait", &id]);
    let returned = speed(start);

    assert_eq!(home.cwd.join("out/back").metadata().unwrap().len(), blocks * BLOCK_BYTES);
    let takeovers = home.status().epoch.max(host.status().epoch) - epoch;
    [
        plain,
        disk,
        stored,
        fetched,
        copied,
        returned,
        peak_memory(home).max(peak_memory(host)),
        takeovers as f64,
    ]
}

/// One stream with quinn's default settings, and a thread for each end, as agents have.
fn plain_quinn(block: &[u8], blocks: u64) {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (identity, loopback) = (SiteIdentity::generate(), ([127, 0, 0, 1], 0).into());
    let (mut server, mut client) = (tls::server(&identity), tls::client(&identity, identity.site()));
    server.transport_config(Arc::default());
    client.transport_config(Arc::default());
    let receiver = runtime();
    let listener = receiver.block_on(async { Endpoint::server(server, loopback).unwrap() });
    let address = listener.local_addr().unwrap();
    let send = async {
        let endpoint = Endpoint::client(loopback).unwrap();
        let connection = endpoint.connect_with(client, address, tls::NAME).unwrap().await.unwrap();
        let mut stream = connection.open_uni().await.unwrap();
        for _ in 0..blocks {
            stream.write_all(block).await.unwrap();
        }
        stream.finish().unwrap();
        connection.closed().await;
    };
    std::thread::scope(|scope| {
        scope.spawn(|| runtime().block_on(send));
        receiver.block_on(async {
            let connection = listener.accept().await.unwrap().await.unwrap();
            let mut stream = connection.accept_uni().await.unwrap();
            while stream.read_chunk(usize::MAX, true).await.unwrap().is_some() {}
            connection.close(0u32.into(), &[]);
            listener.wait_idle().await;
        });
    });
}

/// A manifest gets its plain name once all its files are on disk.
fn holds_a_list(site: &Site) -> bool {
    let inputs = site.dir.join("inputs");
    names(&inputs).any(|origin| names(&inputs.join(origin).join("lists")).any(|name| !name.contains('.')))
}

fn names(dir: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name().to_string_lossy().into())
}

/// With more patience than a test has.
fn wait(done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(3600), "the transfer is stuck");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn peak_memory(site: &Site) -> f64 {
    let status = lines(format!("/proc/{}/status", site.pid()).as_ref());
    let peak = status.iter().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()).unwrap();
    peak.parse::<f64>().unwrap() * 1024.0 / 1e6
}
