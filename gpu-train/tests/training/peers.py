"""What transformers, PEFT, timm and TensorBoard make of our files. It prints JSON.

    peers.py FUNCTION ARGUMENT...
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch

PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"]
PHOTOGRAPHS += ["camera.png", "coins.png", "hubble_deep_field.jpg", "retina.jpg"]


def tokens(model: str, file: str) -> list[int]:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # AutoTokenizer would pass over the rule for digits in SmolLM2's tokenizer.json.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    text = Path(file).read_text()
    if not file.endswith(".jsonl"):
        return [*tokenizer(text).input_ids, AutoTokenizer.from_pretrained(model).eos_token_id]
    lines = [json.loads(line) for line in text.splitlines()]
    chats = [tokenizer.apply_chat_template(it["messages"], tools=it.get("tools")) for it in lines]
    return [token for chat in chats for token in chat["input_ids"]]


def logits(export: str, question: str) -> list[float]:
    """Those of the first token of the answer, from an adapter's folder or a model's."""
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    is_adapter = Path(export, "adapter_config.json").exists()
    loader = AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM
    model = loader.from_pretrained(export, **({"dtype": torch.float32} if is_adapter else {}))
    prompt = AutoTokenizer.from_pretrained(export).apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    return model(**prompt).logits[0, -1].tolist()


def photographs() -> list[str]:
    from skimage import data

    return [str(Path(data.data_dir, name)) for name in PHOTOGRAPHS]


def classes(name: str, *files: str) -> list[tuple[int, float]]:
    """The top class of each, and its probability."""
    import timm
    from PIL import Image

    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([prepare(Image.open(file).convert("RGB")) for file in files])
    shares, tops = model(images).softmax(1).max(1)
    return list(zip(tops.tolist(), shares.tolist()))


def scalars(folder: str) -> dict[str, Any]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(folder).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(it.step, it.value) for it in events.Scalars(tag)] for tag in tags}


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
