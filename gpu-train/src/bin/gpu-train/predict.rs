//! `gpu-train predict`: the class of each image.

use std::path::PathBuf;

use clap::Args;
use gpu_tensor::no_grad;
use gpu_train::{Error, Result};
use serde::Serialize;

use crate::options::{Hardware, up_to};
use crate::outcome::printable;
use crate::saved::{self, Location};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    location: Location,

    /// An image or a folder of them, or for a run on IDX files, one of those
    #[arg(long, value_name = "PATH")]
    data: PathBuf,

    /// The file to write [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    /// Write JSON in place of CSV, as an --out that ends in .json does too
    #[arg(long)]
    json: bool,

    /// Images at a time
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = up_to(1 << 12))]
    batch: usize,

    #[command(flatten)]
    hardware: Hardware,
}

#[derive(Serialize)]
pub struct Prediction {
    /// Its path, or its number in an IDX file.
    pub image: String,
    pub class: String,
    pub probability: f32,
}

pub fn run(Options { location, data, out, json, batch, hardware }: &Options) -> Result<String> {
    if out
        .as_ref()
        .is_some_and(|out| out.exists() && out.canonicalize().ok() == data.canonicalize().ok())
    {
        return Err(Error::Usage("--out is the data itself".into()));
    }
    let (recipe, saved) = location.open(out.as_deref(), || hardware.open(hardware.builder()))?;
    let predictions = no_grad(|| recipe.predict(&saved, data, *batch))?;
    let is_json = *json || out.as_ref().is_some_and(|out| out.extension() == Some("json".as_ref()));
    let text = if is_json {
        serde_json::to_string(&predictions).map_err(Into::into)
    } else {
        as_csv(predictions)
    };
    let text = text.map_err(|error| Error::Usage(error.to_string()))?;
    let Some(path) = out else {
        return Ok(if is_json { text } else { printable(text.trim_end()) });
    };
    saved::write(path, text).map(|()| format!("wrote {}", path.display()))
}

fn as_csv(predictions: Vec<Prediction>) -> Result<String, Box<dyn std::error::Error>> {
    // A spreadsheet would run such a cell as a formula. After `./`, a path still leads to its file.
    let as_text = |cell: String, guard: &str| {
        let is_formula =
            cell.trim_start().starts_with(['=', '+', '-', '@']) || cell.starts_with(['\t', '\r']);
        if is_formula { format!("{guard}{cell}") } else { cell }
    };
    // Quotes keep a semicolon in a name from starting a cell, where that is the delimiter.
    let mut table =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    for Prediction { image, class, probability } in predictions {
        table.serialize(Prediction {
            image: as_text(image, "./"),
            class: as_text(class, "'"),
            probability,
        })?;
    }
    Ok(String::from_utf8(table.into_inner()?)?)
}
