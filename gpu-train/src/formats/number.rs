//! Numbers as spreadsheets write them.

/// What stands between a number's whole part and its fraction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decimal {
    Point,
    Comma,
}

impl Decimal {
    /// The only mark with which `cell` is a number, if there is just one.
    pub fn shown_by(cell: &str) -> Option<Self> {
        match (Self::Point.parse(cell), Self::Comma.parse(cell)) {
            (Some(_), None) => Some(Self::Point),
            (None, Some(_)) => Some(Self::Comma),
            _ => None,
        }
    }

    /// Parses a number whose thousands may be grouped by the other mark, a space or an apostrophe.
    pub fn parse(self, cell: &str) -> Option<f64> {
        if (self == Self::Point || !cell.contains('.'))
            && let Ok(number) = cell.parse()
        {
            return Some(number);
        }
        let (mark, other) = if self == Self::Point { ('.', ',') } else { (',', '.') };
        let (sign, digits) = match cell.strip_prefix(['-', '\u{2212}']) {
            Some(digits) => ("-", digits),
            None => ("+", cell.strip_prefix('+').unwrap_or(cell)),
        };
        let (whole, fraction) = digits.split_once(mark).unwrap_or((digits, ""));
        let separators = [other, ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];
        let mut groups = whole.split(separators);
        let first = groups.next()?;
        let may_lead = (1..=3).contains(&first.len()) && !first.starts_with('0');
        let is_triple = |group: &str| group.len() == 3 && group.bytes().all(|b| b.is_ascii_digit());
        if !groups.all(|group| may_lead && is_triple(group)) {
            return None;
        }
        let point = if fraction.is_empty() { "" } else { "." };
        format!("{sign}{}{point}{fraction}", whole.replace(separators, "")).parse().ok()
    }

    pub fn name(self) -> &'static str {
        if self == Self::Point { "point" } else { "comma" }
    }
}

/// Whether a cell is a date or a time of day, such as `2024-01-31`, `31 Jan 2024` or `9:30`.
pub fn is_date(cell: &str) -> bool {
    const MONTHS: [&str; 12] =
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
    if Decimal::Point.parse(cell).or(Decimal::Comma.parse(cell)).is_some() {
        return false;
    }
    let cell = cell.to_lowercase();
    let joins = |mark| {
        let is_join = |w: &&[u8]| w[1] == mark && w[0].is_ascii_digit() && w[2].is_ascii_digit();
        cell.as_bytes().windows(3).filter(is_join).count()
    };
    let has_month = MONTHS.iter().any(|month| cell.contains(month));
    joins(b':') > 0
        || b"-/.".iter().any(|&mark| joins(mark) == 2)
        || (has_month && cell.contains(|c: char| c.is_ascii_digit()))
}
