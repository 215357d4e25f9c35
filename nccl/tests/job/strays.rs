//! Whatever else reaches rank 0's port leaves the job unharmed.

use std::io::{Read, Write};
use std::net::TcpStream;

use nccl::job::JobError;

use crate::{LONG, assert_works, builder, eventually, free_port, joined, start};

fn connect(port: u16) -> TcpStream {
    let mut stream = None;
    eventually(|| {
        stream = TcpStream::connect(("127.0.0.1", port)).ok();
        stream.is_some()
    });
    stream.unwrap()
}

#[test]
fn garbage_oversized_frames_and_silence_are_shut_out() {
    let port = free_port();
    let host = start(builder(0, 2, port));
    let framed = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
    for garbage in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        u32::MAX.to_le_bytes().to_vec(),
        framed(b""),
        framed(b"\"Go\""),
        framed(&[b'['; 10_000]),
    ] {
        let mut stray = connect(port);
        stray.set_read_timeout(Some(LONG)).unwrap();
        stray.write_all(&garbage).unwrap();
        let hung_up = stray
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.kind());
        assert!(matches!(
            hung_up,
            Ok(_) | Err(std::io::ErrorKind::ConnectionReset)
        ));
    }
    let mut silent: Vec<_> = (0..100).map(|_| connect(port)).collect();
    silent[99].write_all(&framed(b"unfinished")[..8]).unwrap();
    assert_works(&joined([host, start(builder(1, 2, port))]));
}

#[test]
fn a_rank_of_another_job_is_turned_away_whatever_it_claims() {
    let port = free_port();
    let host = start(builder(0, 2, port).token("ours"));
    for stranger in [builder(1, 2, port), builder(1, 9, port).token("theirs")] {
        let error = stranger.join().unwrap_err();
        assert!(matches!(error, JobError::TurnedAway { .. }), "{error}");
        assert!(!error.to_string().contains("ours"), "{error}");
    }
    assert_works(&joined([host, start(builder(1, 2, port).token("ours"))]));
}
