//! Reading workloads from CSV files.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

/// Gives `parse` the named columns of each row, trimmed and in lower case. Errors name the file and
/// the line.
pub fn read<T, const N: usize>(
    path: &Path,
    columns: [&str; N],
    parse: impl FnMut([&str; N]) -> Result<T>,
) -> Result<Vec<T>> {
    let rows = std::fs::read_to_string(path).map_err(Into::into);
    rows.and_then(|text| parse_rows(&text, columns, parse))
        .with_context(|| path.display().to_string())
}

fn parse_rows<T, const N: usize>(
    text: &str,
    columns: [&str; N],
    mut parse: impl FnMut([&str; N]) -> Result<T>,
) -> Result<Vec<T>> {
    let text = text.trim_start_matches('\u{feff}').to_lowercase();
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes());
    let (mut places, mut rows) = (None, Vec::new());
    for record in reader.records() {
        let record = record?;
        if record.iter().all(str::is_empty) {
            continue;
        }
        // A record's position is that of the line ends before it.
        let line = || {
            let start = record.position().map_or(0, |position| position.byte() as usize);
            let before = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
            format!("line {}", text[..before].matches('\n').count() + 1)
        };
        let Some(places) = &places else {
            let place = |name: &&str| {
                let place = record.iter().position(|field| field == *name);
                place.with_context(|| format!("{}: the header has no column {name:?}", line()))
            };
            places = Some(columns.iter().map(place).collect::<Result<Vec<_>>>()?);
            continue;
        };
        let fields = std::array::from_fn(|column| record.get(places[column]).unwrap_or(""));
        rows.push(parse(fields).with_context(line)?);
    }
    ensure!(!rows.is_empty(), "it has no rows");
    Ok(rows)
}

pub fn number(column: &str, field: &str) -> Result<usize> {
    field.parse().map_err(|_| anyhow!("{column} must be a whole number, not {field:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(text: &str) -> Result<Vec<usize>, String> {
        parse_rows(text, ["size"], |[size]| number("size", size))
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn takes_what_spreadsheets_write() {
        assert_eq!(sizes("\u{feff}id, Size \r\n\r\na, 1\r\n  \r\nb,2"), Ok(vec![1, 2]));
    }

    #[test]
    fn errors_name_the_line() {
        assert_eq!(
            sizes("size\r\n\r\nx").unwrap_err(),
            "line 3: size must be a whole number, not \"x\""
        );
        assert_eq!(sizes("id\n1").unwrap_err(), "line 1: the header has no column \"size\"");
        assert_eq!(sizes("").unwrap_err(), "it has no rows");
    }
}
