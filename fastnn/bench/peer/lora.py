"""The peer of a LoRA run: transformers and PEFT."""

import torch
from torch import Tensor, nn

from fastnn.files import JsonObject
from fastnn.optional import require


class AdaptedModel(nn.Module):
    """In bf16 the adapters are 16-bit too, which is PEFT at its fastest. fastnn keeps float32 masters."""

    def __init__(self, model: JsonObject, precision: str) -> None:
        super().__init__()
        transformers, peft = (require(name, "--against torch with model.lora") for name in ("transformers", "peft"))
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
        with torch.device("cpu"):
            base = transformers.AutoModelForCausalLM.from_pretrained(model["folder"], dtype=dtype)
            if not getattr(base.config, "sliding_window", None):
                # Compiled, transformers builds a dense mask, which rules out flash attention.
                # It builds none for a name that it does not know.
                transformers.AttentionInterface.register("causal", transformers.AttentionInterface()["sdpa"])
                base.set_attn_implementation("causal")
            adapters = peft.LoraConfig(**model["lora"])
            self.inner = peft.get_peft_model(base, adapters, autocast_adapter_dtype=precision == "fp16").train()

    def forward(self, ids: Tensor) -> Tensor:
        return self.inner(input_ids=ids, use_cache=False).logits
