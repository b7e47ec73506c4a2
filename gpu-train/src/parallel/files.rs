//! The stand-in for NCCL among ranks on the CPU, be they processes or threads: an exchange of files.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use gpu_tensor::{DType, Tensor};

use super::roll::Roll;
use crate::error::{Error, Result};

const POLL_EVERY: Duration = Duration::from_micros(200);

type KeepWaiting<'a> = &'a mut dyn FnMut() -> bool;

pub fn broadcast(roll: &Roll, bytes: &mut [u8], keep_waiting: KeepWaiting<'_>) -> Result<()> {
    let all = gather(roll, bytes, keep_waiting)?;
    bytes.copy_from_slice(&all[0]);
    Ok(())
}

/// Adds in the order of the ranks, so that all get the same bits.
pub fn sum(roll: &Roll, values: &mut [f64], keep_waiting: KeepWaiting<'_>) -> Result<()> {
    let all = gather(roll, bytemuck::cast_slice(values), keep_waiting)?;
    values.fill(0.0);
    for bytes in all {
        let terms = bytes.as_chunks().0.iter().map(|&term| f64::from_ne_bytes(term));
        values.iter_mut().zip(terms).for_each(|(total, term)| *total += term);
    }
    Ok(())
}

/// The tensor goes before its mean comes, so this takes no more of the budget than NCCL would.
pub fn average(roll: &Roll, tensor: Tensor, keep_waiting: KeepWaiting<'_>) -> Result<Tensor> {
    let (dtype, shape, device) = (tensor.dtype(), tensor.shape().to_vec(), tensor.device().clone());
    let mut values = match dtype {
        DType::F64 => tensor.to_vec()?,
        _ => tensor.to_vec::<f32>()?.into_iter().map(f64::from).collect::<Vec<_>>(),
    };
    drop(tensor);
    sum(roll, &mut values, keep_waiting)?;
    let means = values.into_iter().map(|total| total / roll.rank.count() as f64);
    let bytes: Vec<u8> = match dtype {
        DType::F64 => means.flat_map(f64::to_le_bytes).collect(),
        DType::Bf16 => means.flat_map(|mean| half::bf16::from_f64(mean).to_le_bytes()).collect(),
        _ => means.flat_map(|mean| (mean as f32).to_le_bytes()).collect(),
    };
    Ok(Tensor::from_bytes(&bytes, dtype, &shape, &device)?)
}

/// Removes what this rank has sent.
pub fn tidy(roll: &Roll) {
    for turn in 0..2 {
        let _ = fs::remove_file(slot(roll, roll.rank.index(), turn));
    }
}

/// No rank gets two collectives ahead of another, so each needs two files.
fn slot(roll: &Roll, rank: usize, turn: u64) -> PathBuf {
    roll.folder.join(format!("{rank}.{}", turn % 2))
}

/// Every rank's `bytes`, in order.
fn gather(roll: &Roll, bytes: &[u8], keep_waiting: KeepWaiting<'_>) -> Result<Vec<Vec<u8>>> {
    let (own, turn) = (roll.rank.index(), roll.done());
    let stamp = |rank: usize| roll.tokens[rank].wrapping_add(turn).to_le_bytes();
    let (path, draft) = (slot(roll, own, turn), roll.folder.join(format!("{own}.draft")));
    // Some file systems wait for the disk when a rename replaces a file.
    let _ = fs::remove_file(&path);
    let sent = fs::write(&draft, [&stamp(own), bytes].concat());
    sent.and_then(|()| fs::rename(&draft, &path)).map_err(|error| Error::write(&path, error))?;

    let read = |rank| -> io::Result<_> {
        let (mut file, mut head) = (File::open(slot(roll, rank, turn))?, [0; 8]);
        let mut rest = Vec::new();
        file.read_exact(&mut head)?;
        let is_due = head == stamp(rank) && file.read_to_end(&mut rest)? == bytes.len();
        Ok(is_due.then_some(rest))
    };
    let receive = |rank| loop {
        match read(rank) {
            Ok(Some(bytes)) => return Ok(bytes),
            _ if keep_waiting() => thread::sleep(POLL_EVERY),
            _ => return Err(Error::Ranks(format!("rank {rank} did not answer"))),
        }
    };
    (0..roll.rank.count()).map(receive).collect()
}
