//! Using a tuned language model: drawing text, and writing it for transformers and PEFT.

use std::fs;

use gpu_nn::Module;
use gpu_nn::models::{LanguageModel, Lora, Sampling};
use gpu_nn::safetensors::Writer;
use gpu_tensor::{DType, Device};
use gpu_train::formats::Tokenizer;
use gpu_train::{Error, Result};
use serde_json::Value;

use super::base::Base;
use super::{ADAPTERS, HAS_CHATS, Language, WEIGHT_TYPE, WHOLE_MODEL};
use crate::export::Export;
use crate::recipes::{Trained, read_json};
use crate::sample::{Request, Sample};
use crate::saved::{self, Saved};

const TOKENS: usize = 200;
const TEMPERATURE: f64 = 0.7;
const TOP_P: f64 = 0.95;
const ADAPTER_CONFIG: &str = "adapter_config.json";

impl Language {
    fn restored(&self, base: &Base, saved: &Saved) -> Result<Box<dyn LanguageModel>> {
        let Some(rank) = self.lora else {
            return saved.restored(WHOLE_MODEL, base.blank(DType::F32, &saved.device)?);
        };
        base.check_is_that_of(&saved.checkpoint)?;
        let is_rounded = saved.value::<String>(WEIGHT_TYPE)? == DType::Bf16.to_string();
        let mut model =
            base.load(if is_rounded { DType::Bf16 } else { DType::F32 }, &saved.device)?;
        saved.restored(ADAPTERS, Lora::builder(rank).build(&mut *model)?)?;
        Ok(model)
    }
}

impl Trained for Language {
    fn takes_prompt(&self) -> bool {
        true
    }

    fn sample(&self, saved: &Saved, request: &Request) -> Result<Sample> {
        let base = Base::find(self.model.as_deref())?;
        let (tokenizer, text) =
            (Tokenizer::read(&base.folder)?, request.prompt.as_deref().unwrap_or_default());
        if text.is_empty() {
            return Err(Error::Usage("a language model needs a --prompt".into()));
        }
        let is_chat = saved.value(HAS_CHATS)?;
        let prompt = if is_chat {
            tokenizer.encode_chat(&[("user", text)])
        } else {
            tokenizer.encode(text)
        }?;
        let room =
            base.positions().map_or(usize::MAX, |most| (most + 1).saturating_sub(prompt.len()));
        let count = request.count.unwrap_or(TOKENS.min(room));
        if !(1..=room).contains(&count) {
            return Err(Error::Usage(format!(
                "the prompt's {} tokens leave the model room for {room} more",
                prompt.len()
            )));
        }
        let sampling = Sampling::new(count).temperature(request.temperature.unwrap_or(TEMPERATURE));
        let model = self.restored(&base, saved)?;
        let drawn = model.generate(&prompt, sampling.top_p(TOP_P).seed(request.seed))?;
        Ok(Sample::Text(tokenizer.decode(&drawn.collect::<Result<Vec<_>, _>>()?)?))
    }

    fn export(&self, export: &Export<'_>) -> Result<()> {
        let (base, Export { saved, folder, merge }) = (Base::find(self.model.as_deref())?, export);
        let with_type = |dtype: DType| {
            let mut config = base.json.clone();
            for key in ["dtype", "torch_dtype"] {
                config[key] = if dtype == DType::Bf16 { "bfloat16" } else { "float32" }.into();
            }
            export.json("config.json", &config)
        };
        match self.lora {
            None => export.weights_of(WHOLE_MODEL).and_then(|_| with_type(DType::F32))?,
            Some(_) if *merge => {
                let mut model = self.restored(&base, saved)?;
                Lora::merge(&mut *model)?;
                export.weights(Writer::new().module("", &*model))?;
                with_type(model.head().dtype())?;
            }
            Some(rank) => {
                // The model is needed only for its names, so it takes no memory.
                let mut outline = base.blank(DType::F32, &Device::dry_run().open()?)?;
                let lora = Lora::builder(rank).build(&mut *outline)?;
                lora.to_device(&saved.device)?;
                saved.restored(ADAPTERS, lora)?.save(folder)?;
                let mut config: Value = read_json(&folder.join(ADAPTER_CONFIG))?;
                config["base_model_name_or_path"] = base.name().into();
                export.json(ADAPTER_CONFIG, &config)?;
            }
        }
        for name in Tokenizer::FILES.iter().chain(&["generation_config.json"]) {
            if let Ok(contents) = fs::read(base.folder.join(name)) {
                saved::write(&folder.join(name), contents)?;
            }
        }
        Ok(())
    }
}
