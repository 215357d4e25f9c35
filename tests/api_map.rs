//! The page that maps C to Rust leaves no function out.

#[test]
fn every_function_of_the_bindings_is_on_the_page() {
    let page = include_str!("../docs/api-map.md");
    let names: Vec<_> = include_str!("../nccl-sys/src/bindings.rs")
        .lines()
        .filter_map(|line| {
            line.trim()
                .strip_prefix("required fn ")
                .or(line.trim().strip_prefix("optional fn "))
        })
        .filter_map(|signature| signature.split('(').next())
        .collect();
    assert!(
        names.contains(&"ncclAllReduce"),
        "the bindings have changed shape"
    );
    let missing: Vec<_> = names
        .iter()
        .filter(|name| !page.contains(&format!("`{name}`")))
        .collect();
    assert!(missing.is_empty(), "docs/api-map.md lacks {missing:?}");
}
