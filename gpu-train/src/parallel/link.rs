//! The three collectives that training needs, over whatever suits the device.

use std::path::Path;

use gpu_tensor::{Collective, Device, DeviceKind, Tensor};

use super::roll::Roll;
use super::{Rank, files};
use crate::error::{Error, Result};

pub(super) enum Link {
    Nccl(Roll, Collective),
    Files(Roll),
    /// A dry run has no peers.
    Dry(Collective),
}

impl Link {
    pub fn open(rank: Rank, device: &Device, folder: &Path) -> Result<Self> {
        let join = |id, wait: &mut dyn FnMut() -> bool| {
            Ok(Collective::join(device, id, rank.index(), rank.count(), wait)?)
        };
        match device.kind() {
            DeviceKind::DryRun => join([0; _], &mut || true).map(Self::Dry),
            DeviceKind::Cpu => Ok(Self::Files(Roll::meet(folder, rank, false, Vec::new())?.0)),
            _ => {
                // A failure waits until after the meeting, so that the peers hear of it.
                let made = (rank.index() == 0).then(Collective::new_id).transpose();
                let id = made.iter().flatten().flatten().copied().collect();
                let (roll, id) = Roll::meet(folder, rank, true, id)?;
                made.inspect_err(|error| roll.leave(&error.to_string()))?;
                let no_id = |_| Error::Ranks("rank 0 stopped: it could not start NCCL".into());
                let id = id.try_into().map_err(no_id)?;
                let collective = roll.attend(|wait| join(id, wait))?;
                Ok(Self::Nccl(roll, collective))
            }
        }
    }

    pub fn average(&mut self, tensor: Tensor) -> Result<Tensor> {
        match self {
            Self::Nccl(roll, nccl) => roll.attend(|wait| Ok(nccl.average(tensor, wait)?)),
            Self::Files(roll) => roll.attend(|wait| files::average(roll, tensor, wait)),
            Self::Dry(dry) => Ok(dry.average(tensor, || true)?),
        }
    }

    pub fn sum(&mut self, values: &mut [f64]) -> Result<()> {
        match self {
            Self::Nccl(roll, nccl) => roll.attend(|wait| Ok(nccl.sum(values, wait)?)),
            Self::Files(roll) => roll.attend(|wait| files::sum(roll, values, wait)),
            Self::Dry(_) => Ok(()),
        }
    }

    pub fn broadcast(&mut self, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::Nccl(roll, nccl) => roll.attend(|wait| Ok(nccl.broadcast(bytes, wait)?)),
            Self::Files(roll) => roll.attend(|wait| files::broadcast(roll, bytes, wait)),
            Self::Dry(_) => Ok(()),
        }
    }

    pub fn roll(&self) -> Option<&Roll> {
        match self {
            Self::Nccl(roll, _) | Self::Files(roll) => Some(roll),
            Self::Dry(_) => None,
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.roll().into_iter().for_each(Roll::linger);
        if let Self::Files(roll) = self {
            files::tidy(roll);
        }
    }
}
