//! Using a trained classifier: predicting, and writing it for timm or as plain safetensors.

use std::path::Path;
use std::sync::Arc;

use gpu_train::formats::{Images, Photos};
use gpu_train::{Error, Result, Sampler};
use serde_json::json;

use super::examples::Image;
use super::feed::{Augment, Feed};
use super::net::{Architecture, Net, Scaling};
use super::{Classify, NET};
use crate::export::Export;
use crate::predict::Prediction;
use crate::recipes::{Trained, note_skipped};
use crate::sample::{Request, Sample};
use crate::saved::Saved;

impl Classify {
    /// A checkpoint that has none is from IDX files, of a size that it does not tell: 0 stands for that.
    fn saved_net(&self, saved: &Saved) -> Result<Net> {
        if let Some(json) = saved.checkpoint.metadata(NET) {
            return serde_json::from_str(json).map_err(|error| saved.fault(error));
        }
        let classes = saved.checkpoint.tensor("model.23.bias", &saved.device)?.len();
        let (architecture, input) =
            (Architecture::SixConvolutions { channels: self.channels }, Scaling::plain([1, 0, 0]));
        Ok(Net {
            architecture,
            input,
            classes: (0..classes).map(|class| class.to_string()).collect(),
        })
    }
}

/// The images at `path`, which must be of the kind that `input` is for.
fn images_for(input: &mut Scaling, path: &Path) -> Result<Vec<Image>> {
    let [channels, height, width] = input.input_size;
    if channels > 1 {
        let Photos { files, skipped, .. } = Photos::list(path)?;
        note_skipped(path, &skipped, "hidden or not JPEG or PNG");
        if files.is_empty() {
            return Err(Error::data(path, "there is no JPEG or PNG file in or below this folder"));
        }
        return Ok(files.into_iter().map(Image::Photo).collect());
    }
    if path.is_dir() {
        return Err(Error::data(path, "the run was on IDX files, so name one file of images"));
    }
    let images = Images::read(path)?;
    input.input_size = [1, images.height, images.width];
    if height > 0 && input.input_size != [1, height, width] {
        return Err(Error::data(
            path,
            format!("its images are not {width} x {height}, as those of the run were"),
        ));
    }
    Ok(Image::all_of(images).collect())
}

impl Trained for Classify {
    fn sample(&self, saved: &Saved, _: &Request) -> Result<Sample> {
        Err(saved.fault("it is a classifier, which draws nothing: use `predict`"))
    }

    fn predict(&self, saved: &Saved, data: &Path, batch: usize) -> Result<Vec<Prediction>> {
        let mut net = self.saved_net(saved)?;
        let examples: Arc<[_]> =
            images_for(&mut net.input, data)?.into_iter().map(|image| (image, 0)).collect();
        let model = saved.restored("model", net.build(&saved.device)?)?;
        let feed = Feed {
            examples: examples.clone(),
            input: net.input.clone(),
            augment: Augment::None,
            is_real: true,
        };
        let mut predictions = Vec::new();
        for batch in feed.loader(Sampler::batches_of(batch))?.epoch() {
            let shares = model.forward(&net.input.upload(&batch?.0, &saved.device)?)?.softmax(1)?;
            let (classes, shares) = (shares.argmax(1)?.to_vec::<i64>()?, shares.max(1)?.to_vec()?);
            for (class, probability) in classes.into_iter().zip(shares) {
                let image = match &examples[predictions.len()].0 {
                    Image::Photo(path) => path.to_string_lossy().into(),
                    Image::Grey { index, .. } => index.to_string(),
                };
                predictions.push(Prediction {
                    image,
                    class: net.classes[class as usize].clone(),
                    probability,
                });
            }
        }
        Ok(predictions)
    }

    fn export(&self, export: &Export<'_>) -> Result<()> {
        let Net { architecture, classes, input } = self.saved_net(export.saved)?;
        let mut scaling = json!(input);
        if let Architecture::SixConvolutions { .. } = architecture {
            let input = "(pixel / 255 - mean) / std, as [batch, channels, height, width]";
            return export
                .plain("model", json!({ "input": input, "scaling": scaling, "classes": classes }));
        }
        (scaling["interpolation"], scaling["num_classes"]) =
            ("bicubic".into(), classes.len().into());
        (scaling["first_conv"], scaling["classifier"]) = ("conv1".into(), "fc".into());
        export.weights_of("model")?;
        let config = json!({ "architecture": architecture, "num_classes": classes.len(), "label_names": classes, "pretrained_cfg": scaling });
        export.json("config.json", &config)
    }
}
