//! NumPy's `.npy` format, for a matrix of floats.

use super::{Parsed, Trajectory, quoted, refuse};

const CUT_SHORT: &str = "it is cut short in its .npy header";

pub fn decode(bytes: &[u8]) -> Parsed<Trajectory> {
    let (header, data) = split(bytes)?;
    let header = String::from_utf8_lossy(header).replace('"', "'").replace(' ', "");
    let field = |opening: &str, closing: &[char]| {
        let value = header.split_once(opening).and_then(|(_, rest)| rest.split_once(closing));
        value.map(|(value, _)| value).ok_or(format!("its .npy header is damaged: no {opening}"))
    };
    if header.contains("'descr':[") {
        refuse!("it is an array of records: save a plain matrix of float32 or float64");
    }
    let (size, float): (usize, fn(&[u8]) -> f32) = match field("'descr':'", &['\''])? {
        "<f4" => (4, |bytes| f32::from_le_bytes(array(bytes))),
        ">f4" => (4, |bytes| f32::from_be_bytes(array(bytes))),
        "<f8" => (8, |bytes| f64::from_le_bytes(array(bytes)) as f32),
        ">f8" => (8, |bytes| f64::from_be_bytes(array(bytes)) as f32),
        other => refuse!("its type is {}: save it as float32 or float64", quoted(other)),
    };
    let by_column = match field("'fortran_order':", &[',', '}'])? {
        "True" => true,
        "False" => false,
        other => refuse!("its .npy header is damaged: fortran_order is {}", quoted(other)),
    };
    let shape = field("'shape':(", &[')'])?;
    // Python 2 wrote its long integers with an L.
    let lengths = shape.split_terminator(',').map(|length| length.trim_end_matches('L').parse());
    let Ok(&[rows, columns @ (3..)]) = lengths.collect::<Result<Vec<usize>, _>>().as_deref() else {
        refuse!("its shape is {}: expected rows by columns u, p and the states", quoted(shape));
    };
    if rows == 0 {
        refuse!("it has no rows");
    }
    if rows.checked_mul(columns).and_then(|count| count.checked_mul(size)) != Some(data.len()) {
        refuse!(
            "its header claims {rows} by {columns} numbers, and it holds {}: it is cut short or \
             damaged",
            data.len() / size
        );
    }

    let names = (1..=columns - 2).map(|state| format!("x{state}")).collect();
    let mut trajectory = Trajectory { names, ..Trajectory::default() };
    for row in 0..rows {
        for column in 0..columns {
            let index = if by_column { column * rows + row } else { row * columns + column };
            let value = float(&data[index * size..]);
            match column {
                _ if !value.is_finite() => refuse!("element [{row}, {column}] is {value} as f32"),
                0 => trajectory.u.push(value),
                1 => trajectory.p.push(value),
                _ => trajectory.states.push(value),
            }
        }
    }
    Ok(trajectory)
}

/// The header's text, and the data.
fn split(bytes: &[u8]) -> Parsed<(&[u8], &[u8])> {
    let (length, rest) = match bytes.get(6..).unwrap_or_default() {
        [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        [version @ (0 | 4..), ..] => refuse!("it is .npy version {version}: 1 to 3 are read"),
        _ => refuse!("{CUT_SHORT}"),
    };
    rest.split_at_checked(length as usize).ok_or(CUT_SHORT.into())
}

fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes[index])
}
