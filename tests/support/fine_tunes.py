"""Fine-tuned checkpoints, adapters and model cards."""

import copy

import torch

CC_BY_NC = "Attribution-NonCommercial 4.0 International\n\nA stand-in for the legal code.\n"
COMMUNITY_TEXT = "MOONSHINE AI COMMUNITY LICENSE AGREEMENT\n" + "A stand-in clause. " * 600


def write_card(directory, *lines):
    directory.mkdir(exist_ok=True)
    (directory / "README.md").write_text("\n".join(["---", *lines, "---", "# A model", ""]))
    return directory


def save_adapter(model, directory, base, added_tokens=0, **settings):
    """Save a LoRA with random weights, and return the model with it attached, not merged."""
    import peft

    torch.manual_seed(0)
    model = copy.deepcopy(model)
    if added_tokens:
        model.tie_weights()
        model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
    settings = {"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            torch.nn.init.normal_(weight, std=0.002)
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    adapted.save_pretrained(directory, save_embedding_layers=bool(added_tokens))
    return adapted.eval()


def compute_logits(model, clip):
    audio = torch.tensor(clip.samples[:16000])[None]
    tokens = torch.tensor([[1, 300, 301, 302]])
    with torch.no_grad():
        mask = torch.ones_like(audio).long()
        return model(input_values=audio, attention_mask=mask, decoder_input_ids=tokens).logits
