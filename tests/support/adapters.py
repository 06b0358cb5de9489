"""LoRA adapters with random factors, made and run by peft."""

import peft
import torch

from tests.support import reference


def _base(name, auto):
    return reference.model.__wrapped__(name, auto)


def adapter(base, folder, *, auto="AutoModelForCausalLM", seed=0, size=0.1, dtype=torch.float32, **settings):
    """peft starts B at zero, which would show nothing."""
    config = peft.LoraConfig(**{"target_modules": "all-linear", **settings})
    model = peft.get_peft_model(_base(base, auto), config)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.named_parameters():
        if "lora_" in name:
            tensor.data = (size * torch.randn(tensor.shape, generator=generator)).to(dtype)
    model.save_pretrained(folder)
    return folder


def adapted(base, folder, auto="AutoModelForCausalLM"):
    return peft.PeftModel.from_pretrained(_base(base, auto), folder).eval()


def adapted_logprobs(base, folder, ids):
    """Of each token but the first."""
    return reference.picked(adapted(base, folder)(torch.tensor([ids])).logits[0, :-1], ids[1:])
