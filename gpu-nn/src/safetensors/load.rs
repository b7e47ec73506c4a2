//! Matching a file's entries to parameters, and setting them all at once.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use gpu_tensor::{Parameter, Update};

use super::{Error, Misshapen, Reader, Report, Result, prefixed};
use crate::Module;
use crate::optim::is_master_copy;

/// A load from one file into any number of modules and parameters.
///
/// ```
/// # use gpu_nn::{Linear, Sequential, safetensors::{self, Reader}};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("net.safetensors");
/// # let device = gpu_tensor::Device::cpu().open()?;
/// let net = |classes| -> gpu_tensor::Result<_> {
///     Ok(Sequential::new().then(Linear::new(4, 8, &device)?).then(Linear::new(8, classes, &device)?))
/// };
/// safetensors::save(&net(1000)?, &path)?;
///
/// let (file, new) = (Reader::open(&path)?, net(3)?);
/// let report = file.load().module("", &new).filter(|name| !name.starts_with("1.")).run()?;
/// assert_eq!(report.skipped, ["1.bias", "1.weight"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a load does nothing until it is run"]
pub struct Load<'a> {
    reader: &'a Reader,
    targets: Vec<(String, Parameter)>,
    partial: bool,
    filter: Box<dyn Fn(&str) -> bool + 'a>,
    rename: Box<dyn Fn(&str) -> String + 'a>,
}

/// A parameter, and the entry that it is set from.
type Match<'a> = (&'a Parameter, &'a str);

impl<'a> Load<'a> {
    pub(super) fn new(reader: &'a Reader) -> Self {
        let (filter, rename) = (Box::new(|_: &str| true), Box::new(str::to_owned));
        Self { reader, targets: Vec::new(), partial: false, filter, rename }
    }

    /// Adds the weights and buffers of `module`, named after `prefix` and a dot unless that is empty.
    /// A tied one can be in the file under any of its names, or under several with the same values.
    pub fn module(self, prefix: &str, module: &(impl Module + ?Sized)) -> Self {
        self.parameters(prefix, module.named_state())
    }

    /// Adds any named parameters, such as an optimizer's state, likewise. The file need not have
    /// the master copies of `bf16` weights, which an optimizer makes again from the weights.
    pub fn parameters(
        mut self,
        prefix: &str,
        state: impl IntoIterator<Item = (String, Parameter)>,
    ) -> Self {
        self.targets.extend(prefixed(prefix, state));
        self
    }

    /// Whether names may be missing from the file or from the model. An entry of the wrong shape is
    /// still an error, and so is a file of which nothing matches.
    pub fn partial(self, partial: bool) -> Self {
        Self { partial, ..self }
    }

    /// Leaves out the names, of the model and of the renamed file, for which `keep` is false.
    pub fn filter(self, keep: impl Fn(&str) -> bool + 'a) -> Self {
        Self { filter: Box::new(keep), ..self }
    }

    /// Turns each of the file's names into the model's.
    pub fn rename(self, rename: impl Fn(&str) -> String + 'a) -> Self {
        Self { rename: Box::new(rename), ..self }
    }

    /// Sets the parameters, all of them or none. The host holds one entry at a time, so each is read
    /// twice: the first time, so that a bad one changes nothing. A file that fails only the second time
    /// [loses the device](gpu_tensor::Error::DeviceLost).
    pub fn run(self) -> Result<Report> {
        let (matches, mut report) = self.match_names()?;
        let incomplete = !report.missing.is_empty() || !report.extra.is_empty();
        if !report.misshapen.is_empty() || (incomplete && (!self.partial || matches.is_empty())) {
            report.loaded.clear();
            return Err(Error::Mismatch { path: self.reader.path.clone(), report: report.into() });
        }

        let reader = self.reader;
        let read = |&(parameter, entry): &Match<'_>| {
            let (entry, dtype) = (entry.to_owned(), parameter.dtype());
            move || reader.converted(&entry, dtype)
        };
        let (reads, mut firsts, mut update) =
            (Vec::from_iter(matches.iter().map(read)), HashMap::new(), Update::new());
        for (index, &(parameter, entry)) in matches.iter().enumerate() {
            let first = *firsts.entry(parameter).or_insert(index);
            if first == index {
                update.upload_with(parameter, &reads[index])?;
            } else if reads[first]()? != reads[index]()? {
                let other = matches[first].1;
                return Err(self.invalid(format!(
                    "the entries {other:?} and {entry:?} differ, but the model ties them"
                )));
            }
        }
        update.commit()?;
        Ok(report)
    }

    fn match_names(&self) -> Result<(Vec<Match<'_>>, Report)> {
        let mut skipped = BTreeSet::new();
        let mut keep = |name: &str| {
            let kept = (self.filter)(name);
            skipped.extend((!kept).then(|| name.to_owned()));
            kept
        };
        let mut entries = BTreeMap::new();
        for entry in self.reader.names() {
            let name = (self.rename)(entry);
            if keep(&name)
                && let Some(other) = entries.insert(name.clone(), entry)
            {
                let clash = format!("{other:?} and {entry:?} are both renamed to {name:?}");
                return Err(self.invalid(clash));
            }
        }

        let (mut report, mut matches) = (Report::default(), Vec::new());
        let (mut names, mut found, mut absent) = (HashSet::new(), HashSet::new(), Vec::new());
        for (name, parameter) in self.targets.iter().filter(|(name, _)| keep(name)) {
            if !names.insert(name) {
                return Err(self.invalid(format!("the model uses the name {name:?} twice")));
            }
            let Some(entry) = entries.remove(name) else {
                absent.push((name, parameter));
                continue;
            };
            found.insert(parameter);
            let (in_file, in_model) = (self.reader.shape(entry)?.to_vec(), parameter.shape());
            if in_file == in_model {
                report.loaded.push(name.clone());
                matches.push((parameter, entry));
            } else {
                report.misshapen.push(Misshapen { name: name.clone(), in_file, in_model });
            }
        }
        absent.retain(|(name, target)| !found.contains(target) && !is_master_copy(name));
        report.missing = absent.into_iter().map(|(name, _)| name.clone()).collect();
        report.extra = entries.into_keys().filter(|name| !is_master_copy(name)).collect();
        report.skipped = skipped.into_iter().collect();
        Ok((matches, report))
    }

    fn invalid(&self, reason: String) -> Error {
        Error::invalid(&self.reader.path, reason)
    }
}
