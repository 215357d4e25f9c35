use nccl_fabric::FindingId;

#[test]
fn the_page_of_findings_lists_every_id_once() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/findings.md"))
        .unwrap();
    let mut listed: Vec<&str> = page
        .lines()
        .filter_map(|row| row.strip_prefix("| `")?.split('`').next())
        .collect();
    let mut known: Vec<&str> = FindingId::ALL.iter().map(FindingId::as_str).collect();
    listed.sort_unstable();
    known.sort_unstable();
    assert_eq!(listed, known);
}
