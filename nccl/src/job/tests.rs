//! Tests of what the public interface does not reach.

mod channels;
mod frames;
mod launchers;

/// Looks names up in `NAME=value` pairs with spaces between. The last one wins.
pub(super) fn variables(text: &str) -> impl Fn(&str) -> Option<String> {
    move |name| {
        let mut pairs = text.rsplit(' ').filter_map(|pair| pair.split_once('='));
        pairs
            .find(|pair| pair.0 == name)
            .map(|pair| pair.1.to_owned())
    }
}
