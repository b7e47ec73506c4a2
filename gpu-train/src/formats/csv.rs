//! A trajectory from a CSV file.

use std::collections::HashSet;

use csv::{Reader, ReaderBuilder, StringRecord};

use super::number::{Decimal, is_date};
use super::{Parsed, Trajectory, quoted, refuse};

/// How far down the header may be.
const MAX_TITLE_LINES: usize = 100;

/// Names that say by themselves that a column holds no state.
const INDEX_NAMES: [&str; 11] = [
    "",
    "unnamed: 0",
    "index",
    "idx",
    "id",
    "row",
    "step",
    "date",
    "time",
    "datetime",
    "timestamp",
];

/// Words that stand for a missing number, so a column of them is no column of remarks.
const MISSING: [&str; 4] = ["na", "n/a", "null", "none"];

/// Decodes text whose lines end in `\n`.
pub fn decode(text: &str) -> Parsed<Trajectory> {
    let table = Table::find(text)?;
    let mut columns = table.columns()?;
    let decimal = table.decimal(&columns)?;
    table.for_each_row(|line, row| {
        for (column, cell) in columns.iter_mut().zip(row) {
            let taken = column.take(cell.trim(), decimal);
            taken.map_err(|why| format!("line {line}, column {}: {why}", quoted(&column.name)))?;
        }
        Ok(true)
    })?;

    let mut take = |key| {
        let index = columns.iter().position(|column| column.key == key);
        index.map(|index| columns.remove(index).values).unwrap_or_default()
    };
    let (u, p) = (take("u"), take("p"));
    let (mut states, ignored): (Vec<_>, Vec<_>) = columns.into_iter().partition(Column::is_state);
    states.sort_by_cached_key(|column| natural_order(&column.key));
    Ok(Trajectory {
        states: (0..u.len()).flat_map(|row| states.iter().map(move |c| c.values[row])).collect(),
        names: states.into_iter().map(|column| column.name).collect(),
        ignored: ignored.into_iter().map(|c| c.name).filter(|name| !name.is_empty()).collect(),
        u,
        p,
    })
}

fn number(cell: &str, decimal: Decimal) -> Parsed<f64> {
    match decimal.parse(cell) {
        Some(value) if (value as f32).is_finite() => Ok(value),
        Some(_) => refuse!("{} is not a finite number in the range of f32", quoted(cell)),
        None if cell.is_empty() => refuse!("the cell is empty"),
        None if Decimal::shown_by(cell).is_some() => {
            refuse!("{} lacks the decimal {} that earlier cells have", quoted(cell), decimal.name())
        }
        None => refuse!("{} is not a number", quoted(cell)),
    }
}

/// Sorts `x2` before `x10`.
fn natural_order(name: &str) -> (String, usize, String) {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    (stem.to_owned(), name.len(), name.to_owned())
}

/// A column's name as it is compared: in lower case, and without the `#` of NumPy's `savetxt`.
fn key(name: &str) -> String {
    name.trim().trim_start_matches('#').trim_start().to_lowercase()
}

/// The key without a unit, if that leaves a name with a meaning here: `u (V)`, `time [s]`.
fn role(name: &str) -> String {
    let key = key(name);
    let bare = key.split(['(', '[']).next().unwrap_or_default().trim_end();
    // `p[0]` and `p[1]` are states.
    let has_unit = key[bare.len()..].contains(|c: char| c.is_alphabetic() || "%-".contains(c));
    // With a unit, `id (A)` or `step (mm)` is a measurement.
    let has_meaning = ["u", "p", "t", "date", "time", "datetime", "timestamp"].contains(&bare);
    if has_unit && has_meaning { bare.to_owned() } else { key }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Numbers,
    /// Known by its name: dates, times or row numbers.
    Index,
    /// Known by its first cell.
    Dates,
    Remarks,
}

struct Column {
    name: String,
    key: String,
    kind: Kind,
    values: Vec<f32>,
    /// Kept as `f64`, in which a clock's ticks do not round together.
    last: Option<f64>,
    rises: bool,
}

impl Column {
    fn take(&mut self, cell: &str, decimal: Decimal) -> Parsed<()> {
        if self.kind == Kind::Numbers {
            let value = number(cell, decimal)?;
            self.rises &= self.last.replace(value).is_none_or(|last| last < value);
            self.values.push(value as f32);
        } else if self.kind == Kind::Dates && decimal.parse(cell).is_some() {
            refuse!("{} is a number, and the column's first cell looks like a date", quoted(cell));
        } else if self.kind != Kind::Remarks && !has_digit(cell) {
            refuse!("{} is no date or index: if this row holds totals, delete it", quoted(cell));
        }
        Ok(())
    }

    fn is_state(&self) -> bool {
        // Else `T` may well be a temperature.
        let is_clock = self.key == "t" && self.rises;
        let counts_from = |first| self.values.iter().zip(first..).all(|(&v, n)| v == n as f32);
        let counts_rows = self.values.len() > 3 && (counts_from(0) || counts_from(1));
        self.kind == Kind::Numbers && !is_clock && !counts_rows
    }
}

fn has_digit(cell: &str) -> bool {
    cell.contains(|c: char| c.is_ascii_digit())
}

fn is_remark(cell: &str) -> bool {
    cell.starts_with(char::is_alphabetic)
        && cell.parse::<f64>().is_err()
        && !MISSING.contains(&cell.to_lowercase().as_str())
}

/// The text from the header on.
struct Table<'a> {
    text: &'a str,
    delimiter: u8,
    header: StringRecord,
    header_line: usize,
}

impl<'a> Table<'a> {
    /// The header is the first line that some delimiter splits into names with `u` and `p`.
    fn find(mut text: &'a str) -> Parsed<Self> {
        let mut nearest = None;
        for (line, header_line) in text.split_inclusive('\n').zip(1..=MAX_TITLE_LINES) {
            for delimiter in *b",;\t|" {
                let Some(Ok(header)) = reader(line, delimiter).records().next() else { continue };
                match ["u", "p"].map(|wanted| header.iter().any(|name| role(name) == wanted)) {
                    [true, true] => return Ok(Self { text, delimiter, header, header_line }),
                    [true, false] => nearest = nearest.or(Some((header_line, "p"))),
                    [false, true] => nearest = nearest.or(Some((header_line, "u"))),
                    [false, false] => {}
                }
            }
            text = &text[line.len()..];
        }
        match nearest {
            Some((line, missing)) => refuse!("line {line}: the header has no column {missing}"),
            None => refuse!(
                "no header in its first {MAX_TITLE_LINES} lines: expected the names u, p and those \
                 of the states, with commas, semicolons or tabs between them"
            ),
        }
    }

    fn columns(&self) -> Parsed<Vec<Column>> {
        let mut first_row = StringRecord::new();
        self.for_each_row(|_, row| {
            first_row = row.clone();
            Ok(false)
        })?;
        let (remarks, mut keys) = (self.remarks()?, HashSet::new());
        let columns = self.header.iter().enumerate().map(|(index, name)| {
            let (key, name) = (role(name), name.trim().to_owned());
            if !key.is_empty() && !keys.insert(key.clone()) {
                refuse!("line {}: two columns are named {}", self.header_line, quoted(&key));
            }
            let first = first_row.get(index).unwrap_or_default().trim();
            let is_index = INDEX_NAMES.contains(&key.as_str());
            let kind = match key.as_str() {
                "u" | "p" => Kind::Numbers,
                _ if is_index && has_digit(first) => Kind::Index,
                _ if is_date(first) => Kind::Dates,
                _ if is_index || remarks[index] => Kind::Remarks,
                _ => Kind::Numbers,
            };
            Ok(Column { name, key, kind, values: Vec::new(), last: None, rises: true })
        });
        columns.collect()
    }

    /// For each column, whether it has words and no cell that is a number.
    fn remarks(&self) -> Parsed<Vec<bool>> {
        let mut has_words = vec![false; self.header.len()];
        let mut open: Vec<_> = (0..self.header.len()).collect();
        self.for_each_row(|_, row| {
            open.retain(|&index| {
                let cell = row.get(index).unwrap_or_default().trim();
                has_words[index] |= is_remark(cell);
                Decimal::Point.parse(cell).or(Decimal::Comma.parse(cell)).is_none()
                    && !self.header[index].trim().is_empty()
            });
            Ok(!open.is_empty())
        })?;
        let is_open = |index| open.binary_search(&index).is_ok();
        Ok(has_words.iter().enumerate().map(|(index, &words)| words && is_open(index)).collect())
    }

    /// The decimal mark, from the first cell that can be read in only one way.
    fn decimal(&self, columns: &[Column]) -> Parsed<Decimal> {
        let (usual, unusual_mark) =
            if self.delimiter == b';' { (Decimal::Comma, '.') } else { (Decimal::Point, ',') };
        let (mut shown, mut doubt) = (None, None);
        self.for_each_row(|line, row| {
            for (column, cell) in
                columns.iter().zip(row).filter(|(column, _)| column.kind == Kind::Numbers)
            {
                shown = shown.or_else(|| Decimal::shown_by(cell.trim()));
                if doubt.is_none()
                    && cell.contains(unusual_mark)
                    && usual.parse(cell.trim()).is_some()
                {
                    doubt = Some((line, quoted(&column.name), quoted(cell)));
                }
            }
            Ok(shown.is_none())
        })?;
        match (shown, doubt) {
            (None, Some((line, column, cell))) => refuse!(
                "line {line}, column {column}: {cell} may have a decimal mark or a thousands \
                 separator: save the file with no separators, or with more or fewer decimals"
            ),
            _ => Ok(shown.unwrap_or(usual)),
        }
    }

    /// Visits each row that is not empty, with its line number, for as long as `visit` gives true.
    fn for_each_row(
        &self,
        mut visit: impl FnMut(usize, &StringRecord) -> Parsed<bool>,
    ) -> Parsed<()> {
        let is_blank = |cell: &str| cell.trim().is_empty();
        let names: Vec<&str> = self.header.iter().collect();
        let width = names.iter().rposition(|name| !is_blank(name)).map_or(0, |last| last + 1);
        let first_named = names.iter().position(|name| !is_blank(name)).unwrap_or(0);
        let body = self.text.split_once('\n').map_or("", |(_, body)| body);
        let (mut reader, mut row) = (reader(body, self.delimiter), StringRecord::new());
        loop {
            // The reader's position is from before the empty lines that it skips.
            let start = reader.position();
            let skipped =
                body.as_bytes()[start.byte() as usize..].iter().take_while(|&&b| b == b'\n');
            let line = self.header_line + start.line() as usize + skipped.count();
            if !reader.read_record(&mut row).map_err(|error| format!("line {line}: {error}"))? {
                return Ok(());
            }
            if row.iter().all(is_blank) {
                continue;
            }
            let cells = row.len();
            if cells < width {
                refuse!(
                    "line {line} has {cells} of the header's {width} cells: it is cut short, or no row"
                );
            }
            if !row.iter().skip(width).all(is_blank) {
                let hint = if self.delimiter == b',' { ": decimal commas need quotes" } else { "" };
                refuse!("line {line} has {cells} cells, and the header names {width}{hint}");
            }
            if let Some(index) =
                (first_named..width).find(|&i| is_blank(names[i]) && !is_blank(&row[i]))
            {
                refuse!("line {line}: column {} has a value, and no name in the header", index + 1);
            }
            if !visit(line, &row)? {
                return Ok(());
            }
        }
    }
}

fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes())
}
