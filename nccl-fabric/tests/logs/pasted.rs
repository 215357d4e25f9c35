//! Text as people paste it gives the same result as the clean text.

use nccl_fabric::logs::{Explanation, ReadError, Reader};
use nccl_fabric::results::{Collective, Outcome, TransportKind};

use crate::support::*;

/// What must not depend on how the text was pasted.
fn gist(found: &Explanation) -> String {
    let runs = found.report.runs.iter();
    let runs = runs.map(|run| {
        (
            run.collective,
            run.ranks,
            &run.rows,
            run.verdict.result,
            run.verdict.busbw,
        )
    });
    format!(
        "{:?} {:?} {:?}",
        alarms(found),
        found.transport.kind,
        Vec::from_iter(runs)
    )
}

#[track_caller]
fn reads_the_same<T: AsRef<[u8]>>(how: &str, change: impl Fn(&str) -> T) {
    for clean in [HEALTHY, RING] {
        let changed = change(clean);
        let shown = String::from_utf8_lossy(changed.as_ref());
        assert_eq!(gist(&read(&changed)), gist(&read(clean)), "{how}:\n{shown}");
    }
}

#[test]
fn the_clean_text_is_read_in_full() {
    let found = read(HEALTHY);
    let [run] = &found.report.runs[..] else {
        panic!("{found:?}")
    };
    assert_eq!(
        (run.collective, run.ranks, run.rows.len()),
        (Some(Collective::AllGather), Some(2), 6)
    );
    assert_eq!(
        (run.verdict.result, run.verdict.busbw),
        (Outcome::Pass, Some(23.82))
    );
    assert_eq!(run.library.as_ref().unwrap().version, "2.28.9");
    assert_eq!(
        (&*run.settings["iters"], &*run.settings["warmup_iters"]),
        ("20", "1")
    );
    assert_eq!(run.transport.kind, TransportKind::Rdma);
    assert_eq!(
        run.transport.to_string(),
        "RDMA (IB) over spark-a: rocep1s0f1, roceP2p1s0f1; spark-b: rocep1s0f1, roceP2p1s0f1"
    );
    assert!(alarms(&found).is_empty() && found.unexplained.is_empty() && !found.failed);
}

#[test]
fn with_labels_before_each_line() {
    for label in [
        "[1,0]<stdout>:",
        "[1,0]<stdout>: ",
        "[1,0]&lt;stdout&gt;:",
        "[default0]:",
        "[rank1]: ",
        "\x1b[36m(RayWorkerWrapper pid=411, ip=10.0.0.2)\x1b[0m ",
        "0: ",
        "> ",
        "> > ",
        ">",
        "    ",
        "2026-03-02T10:15:43.123456789Z ",
        "worker-1  | ",
        "Mar 02 10:15:43 spark-a run.sh[881]: ",
    ] {
        reads_the_same(label, |text| {
            each_line(text, |line| format!("{label}{line}"))
        });
        reads_the_same(label, |text| {
            each_line(text, |line| format!("{label}{}", line.trim()))
        });
    }
}

#[test]
fn after_a_forum() {
    reads_the_same("no #", |text| {
        each_line(text, |line| line.trim_start_matches('#').into())
    });
    let squeeze = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    reads_the_same("single spaces", |text| each_line(text, squeeze));
    reads_the_same("tabs", |text| text.replace("  ", "\t"));
    reads_the_same("no-break spaces", |text| text.replace(' ', "\u{a0}"));
    reads_the_same("Latin-1", |text| {
        Vec::from_iter(text.bytes().map(|b| if b == b' ' { 0xa0 } else { b }))
    });
    reads_the_same("typography", |text| {
        text.replace("->", "→")
            .replace(" -1", " −1")
            .replace("<0>", "")
    });
    reads_the_same("Markdown", |text| {
        text.replace('_', "\\_")
            .replace('[', "\\[")
            .replace('#', "\\#")
    });
    reads_the_same("blank lines", |text| text.replace('\n', "\n\n"));
    reads_the_same("prose", |text| {
        format!("Hi! {{see}} below:\n[quote]\n```text\n{text}```\n[/quote]\nAny idea?")
    });
    reads_the_same("one line", |text| text.replace('\n', " "));
}

#[test]
fn in_other_encodings_and_line_endings() {
    reads_the_same("CRLF", |text| text.replace('\n', "\r\n"));
    reads_the_same("CR", |text| text.replace('\n', "\r"));
    reads_the_same("mark", |text| format!("\u{feff}{}", text.trim_end()));
    for mark in ["", "\u{feff}"] {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            reads_the_same("UTF-16", |text| {
                Vec::from_iter(format!("{mark}{text}").encode_utf16().flat_map(order))
            });
        }
    }
    reads_the_same("Docker's JSON log", |text| {
        each_line(text, |line| {
            serde_json::json!({"log": format!("{line}\n"), "stream": "stdout"}).to_string()
        })
    });
}

#[test]
fn with_colour_codes() {
    reads_the_same("lines", |text| {
        each_line(text, |line| format!("\x1b[1;32m{line}\x1b[0m"))
    });
    reads_the_same("grep", |text| {
        text.replace("NCCL", "\x1b[01;31m\x1b[KNCCL\x1b[m\x1b[K")
    });
    reads_the_same("shown", |text| {
        each_line(text, |line| format!("^[[36m{line}^[[0m"))
    });
}

#[test]
fn wrapped_at_any_width() {
    for width in (60..=200).step_by(7).chain([80, 100, 120, 132]) {
        reads_the_same(&format!("cut at {width}"), |text| cut_at(text, width));
        reads_the_same(&format!("folded at {width}"), |text| folded_at(text, width));
    }
    for width in [72, 80, 100, 120] {
        let trimmed = |text: &str| each_line(&cut_at(text, width), |line| line.trim_end().into());
        reads_the_same(&format!("cut at {width} and trimmed"), trimmed);
        let quoted = |text: &str| each_line(&folded_at(text, width), |line| format!("> {line}"));
        reads_the_same(&format!("folded at {width} and quoted"), quoted);
    }
}

#[test]
fn with_log_lines_inside_the_rows() {
    let logged = [
        info("spark-a", &["Connected all trees"]),
        info(
            "spark-b",
            &[
                "Connected all trees",
                "Channel 02/0 : 1[0] -> 0[0] [send] via NET/IB/0",
            ],
        ),
        info("3f2a9c", &["Connected all trees"]),
        format!(
            "[2026-03-02 10:15:43] {}",
            info("spark-a", &["Connected all trees"])
        ),
        warn("spark-a", "GIN Proxy will not be using GDRCopy"),
    ];
    for log in &logged {
        // nccl-tests writes a row in three pieces.
        for at in [52, 85, 118] {
            let split = |line: &str| match line.contains("float") {
                true => format!("{}{log}{}", &line[..at], &line[at..]),
                false => line.to_owned(),
            };
            reads_the_same(log, |text| each_line(text, split));
        }
    }
}

/// `text` with `inside` between the pieces in which nccl-tests writes each row.
fn between_pieces(text: &str, inside: &str) -> String {
    each_line(text, |line| match line.contains("float") {
        true => [&line[..52], &line[52..85], &line[85..]].join(inside),
        false => line.to_owned(),
    })
}

#[test]
fn with_mpiruns_tag_on_each_piece_of_a_row() {
    for tag in ["[1,0]<stdout>:", "[prterun-spark-a-77@1,0]<stdout>: "] {
        reads_the_same(tag, |text| {
            each_line(&between_pieces(text, tag), |line| format!("{tag}{line}"))
        });
    }
}

#[test]
fn with_any_label_on_rows_that_log_lines_split() {
    let log = info("spark-a", &["Connected all trees"]);
    for label in [
        "spark-a: ",
        "10.0.0.1: ",
        "[0] ",
        "[2026-03-02 10:15:43] ",
        "Mar 02 10:15:43 spark-a run.sh[881]: ",
        "Mon Mar  2 10:15:43 2026[1,0]<stdout>:",
    ] {
        let split =
            |text: &str| each_line(&between_pieces(text, &log), |line| format!("{label}{line}"));
        reads_the_same(label, split);
        // Here the message is the longest line, so what follows could be its wrapped end.
        let row = gather(16 * GIB, 23.5);
        assert_eq!(only_run(&split(&row)).rows, only_run(&row).rows, "{label}");
    }
}

#[test]
fn with_other_output_inside_the_rows() {
    for other in [
        "NCCL version 2.28.9+cuda13.0\n",
        "# rank 0 sends 4096 bytes\n",
        "Warning: Permanently added 'b' (ED25519) to the list of known hosts.\n",
    ] {
        reads_the_same(other, |text| between_pieces(text, other));
    }
}

#[test]
fn as_the_source_of_a_web_page() {
    let escaped = |text: &str| text.replace('<', "&lt;").replace('>', "&gt;");
    reads_the_same("breaks", |text| escaped(text).replace('\n', "<br />"));
    reads_the_same("highlighted", |text| {
        let code = escaped(text).replace("float", "<span class=\"hljs-type\">float</span>");
        format!("<pre><code>{code}</code></pre>")
    });
    reads_the_same("references", |text| {
        text.replace('#', "&#35;").replace("  ", " &#xa0;")
    });
}

#[test]
fn one_message_wrapped_at_any_width() {
    let modify = "Call to ibv_modify_qp failed with 110 Connection timed out, on dev rocep1s0f0:1, \
                  curr state INIT, next state RTR, local GID index 3, local GID ::ffff:10.0.0.1, \
                  remote GID ::ffff:10.1.0.2";
    for text in [
        warn("spark-a", "Failed to initialize any NET plugin"),
        warn("spark-a", "Cuda failure 2 'out of memory'"),
        warn("spark-a", modify),
        format!("[rank0]: Last error:\n[rank0]: {modify}\n"),
    ] {
        let clean = alarms(&read(&text));
        assert!(!clean.is_empty());
        for width in [80, 100, 120] {
            assert_eq!(alarms(&read(cut_at(&text, width))), clean, "{width} {text}");
        }
        for width in 80..=130 {
            let folded = folded_at(&text, width);
            assert_eq!(alarms(&read(&folded)), clean, "{folded}");
        }
    }
}

#[test]
fn each_rank_in_a_file_of_its_own() {
    let mut reader = Reader::new();
    for part in ["spark-a:", "", "spark-b:"] {
        let wanted = |line: &&str| {
            if part.is_empty() {
                !line.starts_with("spark-")
            } else {
                line.starts_with(part)
            }
        };
        reader
            .read(
                Vec::from_iter(HEALTHY.lines().filter(wanted))
                    .join("\n")
                    .as_bytes(),
            )
            .unwrap();
    }
    assert_eq!(reader.finish().report, read(HEALTHY).report);
}

#[test]
fn text_with_nothing_recognisable_is_an_error() {
    let error = |text: &[u8]| Reader::new().read(text).unwrap_err();
    for text in [
        "Dear all, my NCCL is slow.",
        "export NCCL_DEBUG=INFO",
        "1 2 3\n4 5 6",
        "Using network cables",
        "ssh: Connection reset by peer",
        "{\"a\": 1}",
        "12 3 float numbers here",
        "./all_gather_perf -b 1G",
    ] {
        assert!(
            matches!(error(text.as_bytes()), ReadError::Unrecognised),
            "{text}"
        );
    }
    let commas = b"1024 128 float none -1 20,00 0,05 0,03 0 20,00 0,05 0,03 0";
    assert!(matches!(error(commas), ReadError::Garbled));
    assert!(matches!(error(b" \n"), ReadError::Empty));
    assert!(error(b"\x1f\x8b\x08").to_string().contains("zcat"));
    assert!(error(b"\x89PNG\r\n").to_string().contains("picture"));
}
