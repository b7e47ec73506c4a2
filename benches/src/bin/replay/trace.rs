//! Reading allocation traces.

use gpu_alloc::Arena;
use std::collections::{HashMap, hash_map::Entry};
use std::{fs, path::Path};

/// A request. Blocks are numbered in the order of their allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Allocate { bytes: usize, line: usize },
    Free { block: usize },
}

/// What is wrong, and on which line.
type Fault = (usize, String);

const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";

/// Reads a trace or a minimalloc table, either of which may be compressed with xz.
pub fn read(path: &Path) -> Result<Vec<Step>, String> {
    let name = path.display().to_string();
    let bytes = fs::read(path).map_err(|error| format!("cannot read {name}: {error}"))?;
    parse(&name, &bytes)
}

pub fn parse(name: &str, file: &[u8]) -> Result<Vec<Step>, String> {
    let mut unpacked = Vec::new();
    let bytes = if file.starts_with(XZ_MAGIC) {
        lzma_rs::xz_decompress(&mut { file }, &mut unpacked)
            .map_err(|error| format!("cannot decompress {name}: {error}"))?;
        &unpacked
    } else {
        file
    };
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        format!("{name}:{line}: this is not text")
    })?;
    let text = text.trim_start_matches('\u{feff}');
    let is_table = text.trim_start().lines().next().is_some_and(|line| line.contains(','));
    match if is_table { parse_table(text) } else { parse_requests(text) } {
        Ok(steps) if steps.is_empty() => Err(format!("{name} holds no requests")),
        Ok(steps) => Ok(steps),
        Err((line, reason)) => Err(format!("{name}:{line}: {reason}")),
    }
}

/// The most bytes that are live at once, as an arena counts them.
pub fn peak(steps: &[Step]) -> usize {
    let (mut charges, mut live, mut peak) = (Vec::new(), 0, 0);
    for &step in steps {
        match step {
            Step::Allocate { bytes, .. } => {
                let charge = Arena::charge(bytes) as u128;
                charges.push(charge);
                live += charge;
                peak = live.max(peak);
            }
            Step::Free { block } => live -= charges[block],
        }
    }
    peak.try_into().unwrap_or(usize::MAX)
}

fn size(text: &str, line: usize) -> Result<usize, Fault> {
    text.parse().map_err(|_| (line, format!("{text:?} is not a number of bytes")))
}

/// Lines of `a ID BYTES` and `f ID`.
fn parse_requests(text: &str) -> Result<Vec<Step>, Fault> {
    let (mut steps, mut live, mut blocks) = (Vec::new(), HashMap::new(), 0);
    for (line, request) in (1..).zip(text.lines()) {
        match request.split_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            ["a", id, bytes] => {
                let Entry::Vacant(entry) = live.entry(id) else {
                    return Err((line, format!("block {id} is allocated while it is live")));
                };
                entry.insert(blocks);
                blocks += 1;
                steps.push(Step::Allocate { bytes: size(bytes, line)?, line });
            }
            ["f", id] => match live.remove(id) {
                Some(block) => steps.push(Step::Free { block }),
                None => return Err((line, format!("block {id} is freed while it is not live"))),
            },
            _ => {
                let found: String = request.chars().take(60).collect();
                return Err((line, format!("expected `a ID BYTES` or `f ID`, found {found:?}")));
            }
        }
    }
    Ok(steps)
}

/// Rows of `id,lower,upper,size`: a block lives from `lower` until just before `upper`.
fn parse_table(text: &str) -> Result<Vec<Step>, Fault> {
    // The reader puts a row's position before the blank lines and the line feed that precede it.
    let line_at = |position: Option<&csv::Position>| {
        position.map_or(1, |at| {
            let rest = text.bytes().skip(at.byte() as usize);
            let breaks = rest.take_while(|byte| b"\r\n".contains(byte));
            at.line() as usize + breaks.filter(|&byte| byte == b'\n').count()
        })
    };
    let malformed = |error: csv::Error| (line_at(error.position()), error.to_string());
    let mut reader =
        csv::ReaderBuilder::new().trim(csv::Trim::All).flexible(true).from_reader(text.as_bytes());
    let header = reader.headers().map_err(malformed)?.clone();
    let column = |name: &str| {
        let missing = || (1, format!("no `{name}` column: expected `id,lower,upper,size`"));
        header.iter().position(|title| title == name).ok_or_else(missing)
    };
    let (lower, upper, bytes) = (column("lower")?, column("upper")?, column("size")?);

    // Sorting puts the frees of one moment before its allocations, and keeps the rows' order.
    let mut events = Vec::new();
    for (index, row) in reader.records().enumerate() {
        let row = row.map_err(malformed)?;
        let line = line_at(row.position());
        if row.len() != header.len() {
            return Err((line, format!("expected {} fields, found {}", header.len(), row.len())));
        }
        let time = |text: &str| text.parse().map_err(|_| (line, format!("{text:?} is not a time")));
        let (start, end): (i64, i64) = (time(&row[lower])?, time(&row[upper])?);
        if start > end {
            return Err((line, format!("the block ends at {end}, before it starts at {start}")));
        }
        let bytes = size(&row[bytes], line)?;
        if start < end {
            events.extend([(start, Some((index, bytes, line)), index), (end, None, index)]);
        }
    }
    events.sort_unstable();

    let mut blocks = HashMap::new();
    let step = |(_, allocation, row)| match allocation {
        Some((_, bytes, line)) => {
            blocks.insert(row, blocks.len());
            Step::Allocate { bytes, line }
        }
        None => Step::Free { block: blocks[&row] },
    };
    Ok(events.into_iter().map(step).collect())
}
