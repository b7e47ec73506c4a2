//! Labelled images, from IDX files or from a folder of photographs for each class.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::ValueEnum;
use gpu_train::formats::{ImageSet, Images, LabelledImages, Photos};
use gpu_train::{Error, Result};

use crate::note;
use crate::recipes::{fingerprint, note_skipped, note_skipped_images, shape_bytes};

/// In any case. Beside a folder for training, the first of those for testing that is there is used.
const TRAINING_FOLDERS: &[&str] = &["train", "training"];
const TEST_FOLDERS: &[&str] = &["val", "valid", "validation", "test", "testing"];
/// So that a wrong layout shows at once.
const CLASSES_SHOWN: usize = 10;

#[derive(Clone)]
pub enum Image {
    Grey { set: Arc<Images>, index: usize },
    Photo(PathBuf),
}

/// An image and its class.
pub type Example = (Image, usize);

#[derive(Clone, Copy, ValueEnum)]
pub enum HoldOut {
    EachClass,
    Last,
}

pub struct Examples {
    pub classes: Vec<String>,
    pub training: Vec<Example>,
    pub tested: Vec<Example>,
    /// The height and width of IDX images. Photographs have any.
    pub size: Option<[usize; 2]>,
}

impl Image {
    pub fn all_of(images: Images) -> impl Iterator<Item = Self> {
        let set = Arc::new(images);
        (0..set.count).map(move |index| Self::Grey { set: set.clone(), index })
    }

    /// An IDX image's pixels, or else the name of a photograph's file.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Grey { set, index } => {
                &set.pixels[index * set.height * set.width..][..set.height * set.width]
            }
            Self::Photo(path) => path.file_name().unwrap_or_default().as_encoded_bytes(),
        }
    }
}

impl Examples {
    pub fn read(path: &Path, hold_out: HoldOut) -> Result<Self> {
        let mut all = match ImageSet::read(path) {
            Ok(set) => note_skipped_images(path).map(|()| Self::of_idx(set))?,
            Err(error) if !path.is_dir() => return Err(error),
            Err(error) => {
                let photos = Photos::list(path)?;
                let is_idx = |file: &PathBuf| file.to_string_lossy().contains("-ubyte");
                if photos.files.is_empty() || photos.skipped.iter().any(is_idx) {
                    return Err(error);
                }
                Self::of_photos(path, photos)?
            }
        };
        let (count, has_test) = (all.training.len(), !all.tested.is_empty());
        if !has_test {
            all.hold_out(hold_out);
        }
        let Self { classes, training, tested, size, .. } = &all;
        if training.len() < 2 || classes.len() < 2 || tested.is_empty() {
            return Err(Error::data(
                path,
                "it needs two classes, two images to train on, and one to test on",
            ));
        }
        let how = match (has_test, hold_out) {
            (true, _) => format!("{} to test", tested.len()),
            (_, HoldOut::Last) => {
                format!("no test files, so the last {} are held out", tested.len())
            }
            (_, HoldOut::EachClass) => {
                format!("no test files, so {} are held out, a tenth of each class", tested.len())
            }
        };
        let size =
            size.map(|[height, width]| format!(" of {width} x {height}")).unwrap_or_default();
        note(format_args!("data: {count} images{size} in {} classes, {how}", classes.len()));
        let [seen, all_tested] =
            [training, tested].map(|part| BTreeSet::from_iter(part.iter().map(|it| it.1)));
        let unseen = Vec::from_iter(
            all_tested.difference(&seen).map(|&class| classes[class].escape_debug().to_string()),
        );
        if !unseen.is_empty() {
            note(format_args!(
                "classes that are tested on, and never trained on: {{{}}}",
                unseen.join(", ")
            ));
        }
        Ok(all)
    }

    /// It covers what is trained on. Reading every photograph would take long, so only their names count.
    pub fn fingerprint(&self) -> String {
        let labels = self.training.iter().map(|&(_, label)| label);
        let meaning = match &self.training[0].0 {
            Image::Grey { set, .. } => {
                labels.map(|label| label as u8).chain(shape_bytes(set)).collect()
            }
            Image::Photo(_) => Vec::from_iter(labels.flat_map(|label| self.classes[label].bytes())),
        };
        fingerprint(&Vec::from_iter(
            self.training.iter().map(|(image, _)| image.bytes()).chain([&meaning[..]]),
        ))
    }

    fn hold_out(&mut self, which: HoldOut) {
        let (count, mut index, mut seen) = (self.training.len(), 0, vec![0; self.classes.len()]);
        (self.training, self.tested) = self.training.drain(..).partition(|&(_, label)| {
            (index, seen[label]) = (index + 1, seen[label] + 1);
            match which {
                HoldOut::Last => index <= count - count.div_ceil(10),
                // From the second, so that a class of one image is trained on.
                HoldOut::EachClass => seen[label] % 10 != 2,
            }
        });
    }

    fn of_idx(set: ImageSet) -> Self {
        let classes = (0..set.classes()).map(|class| class.to_string()).collect();
        let size = Some([set.train.images.height, set.train.images.width]);
        let examples = |LabelledImages { images, labels, .. }| {
            Image::all_of(images).zip(labels.into_iter().map(usize::from)).collect()
        };
        Self {
            classes,
            size,
            training: examples(set.train),
            tested: set.test.map(examples).unwrap_or_default(),
        }
    }

    fn of_photos(root: &Path, Photos { files, skipped, .. }: Photos) -> Result<Self> {
        note_skipped(root, &skipped, "hidden or not JPEG or PNG");
        let tops = BTreeSet::from_iter(files.iter().filter_map(|file| class_of(file, root)));
        let with_classes = |names: &[&str]| {
            let named = names
                .iter()
                .flat_map(|name| tops.iter().filter(move |top| top.eq_ignore_ascii_case(name)));
            named
                .map(|top| root.join(top))
                .find(|folder| files.iter().any(|file| class_of(file, folder).is_some()))
        };
        let (training, tested) = match with_classes(TRAINING_FOLDERS) {
            Some(training) => (training, with_classes(TEST_FOLDERS)),
            None => (root.into(), None),
        };
        let classes =
            BTreeSet::from_iter(files.iter().filter_map(|file| class_of(file, &training)));
        let classes = Vec::from_iter(classes);
        let (mut parts, mut strays) = ([Vec::new(), Vec::new()], Vec::new());
        for file in &files {
            let in_tested = || Some((1, class_of(file, tested.as_ref()?)?));
            match class_of(file, &training).map(|class| (0, class)).or_else(in_tested) {
                Some((part, class)) => match classes.binary_search(&class) {
                    Ok(label) => parts[part].push((Image::Photo(file.clone()), label)),
                    Err(_) => {
                        return Err(Error::data(
                            file,
                            format!("there is no class {class:?} to train on"),
                        ));
                    }
                },
                None => strays.push(file.clone()),
            }
        }
        note_skipped(root, &strays, "in no class's folder");
        if classes.len() < 2 {
            return Err(Error::data(
                root,
                "it needs a folder of images for each of two or more classes",
            ));
        }
        let more = if classes.len() > CLASSES_SHOWN { " and more" } else { "" };
        note(format_args!("classes: {:?}{more}", &classes[..classes.len().min(CLASSES_SHOWN)]));
        let ([training, tested], classes) =
            (parts, classes.iter().map(|name| name.to_string_lossy().into()));
        Ok(Self { classes: classes.collect(), training, tested, size: None })
    }
}

/// The name of the folder in `folder` that holds `file`, however deep.
fn class_of<'a>(file: &'a Path, folder: &Path) -> Option<&'a OsStr> {
    file.parent()?.strip_prefix(folder).ok()?.iter().next()
}
