//! Reading workloads from CSV files, as programs and spreadsheets save them.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::StringRecord;

type Reader<'a> = csv::Reader<&'a [u8]>;

const DELIMITERS: [u8; 4] = *b",;\t|";

/// Gives `parse` the named columns of each row, trimmed and in lower case. The header is the first
/// line that names them all. Errors name the file and the line.
pub fn read<T, const N: usize>(
    path: &Path,
    columns: [&str; N],
    parse: impl FnMut([&str; N]) -> Result<T>,
) -> Result<Vec<T>> {
    let bytes = std::fs::read(path).map_err(Into::into);
    bytes
        .and_then(|bytes| parse_rows(&bytes, columns, parse))
        .with_context(|| path.display().to_string())
}

fn parse_rows<T, const N: usize>(
    bytes: &[u8],
    columns: [&str; N],
    mut parse: impl FnMut([&str; N]) -> Result<T>,
) -> Result<Vec<T>> {
    // A byte order mark selects UTF-16.
    let text = encoding_rs::UTF_8.decode(bytes).0.to_lowercase();
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (mut reader, header, places) = find_header(&text, columns)?;
    let mut rows = Vec::new();
    for record in reader.records() {
        let record = record?;
        if record.iter().all(str::is_empty) {
            continue;
        }
        let mut row = || {
            // A number such as 1,024 would otherwise be read as 1, and shift the fields after it.
            let is_wider = record.iter().skip(header.len()).any(|field| !field.is_empty());
            ensure!(!is_wider, "it has more fields than the header's {}", header.len());
            parse(places.map(|place| record.get(place).unwrap_or("")))
        };
        rows.push(row().with_context(|| line(&text, &record))?);
    }
    ensure!(!rows.is_empty(), "it has no rows");
    Ok(rows)
}

/// Tries each delimiter. Gives a reader that stands after the header, the header, and the place of
/// each column.
fn find_header<'a, const N: usize>(
    text: &'a str,
    columns: [&str; N],
) -> Result<(Reader<'a>, StringRecord, [usize; N])> {
    let (mut most, mut fault) = (0, format!("no line names the columns {}", columns.join(", ")));
    for delimiter in DELIMITERS {
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .from_reader(text.as_bytes());
        let mut record = StringRecord::new();
        while reader.read_record(&mut record)? {
            let places = columns.map(|name| record.iter().position(|field| field == name));
            let Some(missing) = places.iter().position(Option::is_none) else {
                return Ok((reader, record, places.map(Option::unwrap_or_default)));
            };
            let found = places.iter().flatten().count();
            if found > most {
                let (line, name) = (line(text, &record), columns[missing]);
                (most, fault) = (found, format!("{line}: the header has no column {name:?}"));
            }
        }
    }
    bail!(fault)
}

fn line(text: &str, record: &StringRecord) -> String {
    // A record's position is that of the empty lines before it.
    let (before, rest) = text.split_at(record.position().map_or(0, |at| at.byte() as usize));
    let skipped = rest.lines().take_while(|line| line.is_empty());
    format!("line {}", before.matches('\n').count() + skipped.count() + 1)
}

/// A whole number. `12.0` is one, but `12.000` could be twelve thousand.
pub fn number(column: &str, field: &str) -> Result<usize> {
    let whole = [".0", ".00", ",0", ",00"].iter().find_map(|zeros| field.strip_suffix(zeros));
    let number = whole.unwrap_or(field).parse();
    number.map_err(|_| anyhow!("{column} must be a whole number in plain digits, not {field:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(bytes: impl AsRef<[u8]>) -> Result<Vec<usize>, String> {
        parse_rows(bytes.as_ref(), ["id", "size"], |[_, size]| number("size", size))
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn takes_what_spreadsheets_write() {
        for text in [
            "\u{feff}id, Size \r\n\r\na, 1\r\n  \r\nb,2",
            "id;size;note\r\na;1;x,y\r\n;;\r\nb;2,0;\r\n",
            "sep=;\n\"id\";\"size\"\n\"a;b\";\"1\"\nc;2\n",
            "size\tid\r1\ta\r2.0\tb\r",
            "id|size\na|1\nb|2|\n",
            "Sizes, by id\n\n#,id,size\n#1,a,1\n#2,b,2\n",
        ] {
            assert_eq!(sizes(text), Ok(vec![1, 2]), "{text:?}");
        }
    }

    #[test]
    fn takes_the_encodings_of_windows() {
        let units = "\u{feff}id\tsize\r\né\t1\r\n".encode_utf16();
        assert_eq!(sizes(units.flat_map(u16::to_le_bytes).collect::<Vec<_>>()), Ok(vec![1]));
        assert_eq!(sizes(b"id,size\n\xe9,1\n"), Ok(vec![1]));
    }

    #[test]
    fn errors_name_the_line() {
        let not_whole = "size must be a whole number in plain digits, not";
        for (text, error) in [
            ("id,size\r\n\r\n , \r\na,x", &*format!("line 4: {not_whole} \"x\"")),
            ("id;size\ra;1.000", &format!("line 2: {not_whole} \"1.000\"")),
            ("id,size\na,1,024", "line 2: it has more fields than the header's 2"),
            ("\nid;bytes\na;1", "line 2: the header has no column \"size\""),
            ("id,size\n", "it has no rows"),
            ("", "no line names the columns id, size"),
        ] {
            assert_eq!(sizes(text).unwrap_err(), error);
        }
    }
}
