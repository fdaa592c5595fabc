"""A very small streaming Moonshine, overfitted to four of the bundled clips.

It trains in a subprocess, `python trained_model.py DIR`, so that its global PyTorch settings do not
affect the tests.
"""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from filelock import FileLock

from moonshine_export.runtime.audio.segments import normalize_loudness
from moonshine_export.validate.clips import load_bundled_clips

CLIPS = load_bundled_clips("en")[:4]
CACHE = Path.home() / ".cache/moonshine-export-tests"
STEPS = 400
LEARNED_PIECE_COUNT = 150


def get_checkpoint_directory():
    recipe = Path(__file__).read_bytes() + b"".join(clip.path.read_bytes() for clip in CLIPS)
    return CACHE / hashlib.sha256(recipe).hexdigest()[:16]


def get_trained_checkpoint():
    """Return the checkpoint directory, training first if it is not in `CACHE`."""
    directory = get_checkpoint_directory()
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "training.lock"):
        if not directory.is_dir():
            partial = directory.with_suffix(".partial")
            subprocess.run([sys.executable, "-P", __file__, partial], check=True)
            partial.rename(directory)
    return directory


def train_bpe_tokenizer():
    """Moonshine's layout: three special tokens, 256 byte-fallback tokens, then merged pieces."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
    )
    trainer = trainers.BpeTrainer(vocab_size=LEARNED_PIECE_COUNT, show_progress=False)
    learner.train_from_iterator([clip.text for clip in CLIPS], trainer)
    learned = json.loads(learner.to_str())["model"]
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = list(map(tuple, learned["merges"]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


def build_config(vocab_size):
    """Unequal hidden sizes, a layer without right context, num_heads * head_dim != hidden_size."""
    from moonshine_export.upstream.stand_in import StandInDimensions, build_model_config

    config = build_model_config(
        StandInDimensions(56, 48, 2, 2, 24, 0.5), vocab_size, is_non_english=True
    )
    config.encoder_config.sliding_windows = [[17, 5], [17, 1]]
    return config


def train_model(tokenizer):
    import torch
    from transformers import MoonshineStreamingForConditionalGeneration

    # Gradients of masked scores become denormal numbers, which are many times slower.
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    config = build_config(tokenizer.get_vocab_size())
    model = MoonshineStreamingForConditionalGeneration(config).train()
    for name, weight in model.named_parameters():
        if "embedder" in name and weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight)
    texts = [torch.tensor([*tokenizer.encode(clip.text).ids, 2]) for clip in CLIPS]
    labels = torch.nn.utils.rnn.pad_sequence(texts, True, -100)
    decoder_input_ids = torch.nn.functional.pad(labels.clamp(min=0), (1, -1), value=1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for _ in range(STEPS):
        # Moonshine's SDK ends a segment right after the speech, and our streams pad it further.
        length = 1280 * rng.integers(52, 82)
        batch = np.zeros((len(CLIPS), length), np.float32)
        for row, clip in zip(batch, CLIPS, strict=True):
            delay = rng.integers(np.clip(length - len(clip.samples), 3000, 12000))
            samples = np.pad(normalize_loudness(clip.samples), (delay, 0))[rng.integers(3000) :]
            row[: len(samples)] = samples[: len(row)] * rng.uniform(0.3, 1.5)
        audio = torch.tensor(batch)
        mask = torch.ones_like(audio).long()
        logits = model(audio, attention_mask=mask, decoder_input_ids=decoder_input_ids).logits
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    return model.eval()


if __name__ == "__main__":
    tokenizer = train_bpe_tokenizer()
    train_model(tokenizer).save_pretrained(sys.argv[1])
    tokenizer.save(f"{sys.argv[1]}/tokenizer.json")
