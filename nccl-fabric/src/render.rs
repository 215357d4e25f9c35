//! Findings as text.

use std::collections::HashMap;

use crate::Finding;

const WIDTH: usize = 96;

/// `text` with control characters written as escapes, so that it cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let invisible = matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}');
        if c.is_control() || invisible {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// The findings in the order given, each ending in a newline; empty if there are none.
///
/// Findings that differ only in their node are shown once. Evidence is wrapped; a fix never is,
/// so that it can be pasted.
pub fn render_findings(findings: &[Finding]) -> String {
    let mut groups: Vec<(&Finding, Vec<&str>)> = Vec::new();
    let mut index = HashMap::new();
    for finding in findings {
        let key = (
            &finding.id,
            finding.severity,
            &finding.evidence,
            &finding.fix,
        );
        let group = *index.entry(key).or_insert_with(|| {
            groups.push((finding, Vec::new()));
            groups.len() - 1
        });
        let nodes = &mut groups[group].1;
        if !finding.node.is_empty() && !nodes.contains(&finding.node.as_str()) {
            nodes.push(&finding.node);
        }
    }
    let blocks: Vec<String> = groups.iter().map(|(f, nodes)| block(f, nodes)).collect();
    blocks.join("\n")
}

fn block(finding: &Finding, nodes: &[&str]) -> String {
    let mut heading = format!("{} [{}]", finding.severity, finding.id);
    if !nodes.is_empty() {
        heading += &format!(" on {}", nodes.join(", "));
    }
    let summary = finding.id.summary().replace('`', "");
    let mut text = format!("{}: {summary}\n", printable(&heading));
    for line in finding.evidence.lines().flat_map(|l| wrap(&printable(l))) {
        text += &format!("  {line}\n");
    }
    if !finding.fix.is_empty() {
        text += "  Fix:\n";
    }
    for line in finding.fix.lines() {
        text += &format!("    {}\n", printable(line));
    }
    text
}

fn wrap(paragraph: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in paragraph.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => {
                line.push(' ');
                line.push_str(word);
            }
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}
