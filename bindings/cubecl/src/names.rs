//! CubeCL numbers a kernel's shared arrays in the order of a hash table, which differs in each process. The
//! library finds a compiled kernel by its text, so nearly every product would be compiled again.

use rustc_hash::{FxHashMap, FxHashSet};

/// What follows the name where a shared array is declared.
const DECLARATION: &str = " = reinterpret_cast<";

/// Deals the names of such variables out again, in the order of their declarations.
pub(crate) fn in_fixed_order(source: &str) -> String {
    let before = source.match_indices(DECLARATION).map(|(at, _)| &source[..at]);
    let declared = before.filter_map(|text| text.rsplit_once(" const ")).map(|(_, name)| name);
    let mut declared: Vec<_> = declared.filter(|name| is_numbered(name)).collect();
    let mut seen = FxHashSet::default();
    declared.retain(|name| seen.insert(*name));
    let mut sorted = declared.clone();
    sorted.sort_unstable();
    let new_names: FxHashMap<_, _> = declared.into_iter().zip(sorted).collect();

    let mut renamed = String::with_capacity(source.len());
    let mut is_quoted = false;
    let mut is_escaped = false;
    for piece in source.split_inclusive(|letter| !is_of_a_word(letter)) {
        let word = piece.trim_end_matches(|letter| !is_of_a_word(letter));
        let end = &piece[word.len()..];
        renamed += new_names.get(word).filter(|_| !is_quoted).unwrap_or(&word);
        renamed += end;
        is_escaped &= word.is_empty();
        is_quoted = end != "\n" && is_quoted != (end == "\"" && !is_escaped);
        is_escaped = end == "\\" && !is_escaped;
    }
    renamed
}

fn is_of_a_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

fn is_numbered(name: &str) -> bool {
    name.strip_prefix('v').is_some_and(|number| number.parse::<u64>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::in_fixed_order;

    fn kernel(first: &str, second: &str) -> String {
        format!(
            r#"array<float, 4> * const {first} = reinterpret_cast<array<float, 4> *>(&v1[0]);
            array<float, 8> * const {second} = reinterpret_cast<array<float, 8> *>(&v1[16]);
            float const v40 = (*{second})[0] + (*{first})[v24] + my_v2;
            asm("ld.v4.f32 \"v2\" v2\\" :: "l"({second}), "l"({first}));"#
        )
    }

    #[test]
    fn only_the_names_of_shared_arrays_change() {
        assert_eq!(in_fixed_order(&kernel("v4", "v2")), kernel("v2", "v4"));
        assert_eq!(in_fixed_order(&kernel("v2", "v4")), kernel("v2", "v4"));
    }
}
