"""Fetch and verify the streaming graphs that Moonshine publishes."""

import shutil
from pathlib import Path

from ..runtime.errors import MoonshineError
from .download import fetch_snapshot, fetch_url
from .variants import Source, Variant

UPSTREAM_DIRECTORY = "upstream"
ASSETS = ("moonshine-ai/moonshine-voice-assets", "0bf2f2e5aff22e6fbba4300b00a4e00bbc4f8aae")
CDN = "https://download.moonshine.ai"
_RELEASES = {"en": "quantized_26_08_21", "de": "quantized_26_08_24"}
SHA256 = {
    "tiny-en": {
        "frontend.model.ort": "5121b561417b638afce0c6c31b760e37c93cf97f80d9b0031aad1fe7b6f25d61",
        "frontend.weights.ort": "217da24ac6f522ebf02da8ef288e77d1ac68d50d4a6821433182e4fbf4204bbd",
        "encoder.ort": "a8414e1a5dedf9f2093d7680601dd8a9b0433e7020260eafe0e370ead91134ca",
        "adapter.ort": "22ecc949e146c49667fda28d102d4e30749a107dc88a396292aa8f277ef1347c",
        "cross_kv.ort": "143a36667b8d05fd9d04e8c337b7ee121f37ef299aea6b3d82bdb3d3401950b4",
        "decoder_kv.ort": "8852553f312adb6c9aa4d17418015049b30f412209ee569d336548c0044627de",
        "streaming_config.json": "74fe5ddebd63b17caf59e8a3b18c17547ff7bce1642050edbb1c3962674f8950",
    },
    "small-en": {
        "frontend.model.ort": "09b1210ae30dc5f0f3e45f0ebab914c254741323114f53fbbe5ae62cca35058f",
        "frontend.weights.ort": "7ef97521bd4bad3928f5bb6808586f4fcc6e92bd5990394112eed7d4052ec338",
        "encoder.ort": "2d4d973e91e8aca08c51e7e7efa28a46ab265b63d809d5294d18b86bcd85b993",
        "adapter.ort": "c665f742364febad597cc9ac1e0b341ffbee0e24a1466e2f3bde95e6e4771762",
        "cross_kv.ort": "e2d3417144e9514055ebfefe8dcc4c0a55a55adcb8530435844c75c53e352bf6",
        "decoder_kv.ort": "1a05465b1dd955858dfcbee039c0020fb5dd982b0f5094c34e61735d518d771b",
        "streaming_config.json": "26f02b6afb22d60871a5efd85c3d38e569cc0ddb6c5eb6e93d3260152ae8a47a",
    },
    "medium-en": {
        "frontend.model.ort": "95768855c70c8251eeecc05fedf69999da1b8ab16f605c9f457fd3354b0ad6b5",
        "frontend.weights.ort": "5ac941f490cbe035b335b99a414cc393d62d4c6f9f2423495b286870d271d709",
        "encoder.ort": "12915e76ebac7dd287c5ea63965d06103a53ba1ce242a4a34f318f3958c60c37",
        "adapter.ort": "3f2a287def57cc094367a0eec3c4f5fc36a32ec420e86764b696920991b20281",
        "cross_kv.ort": "642f6e21cd305be79342207c6f9e6b681d469d55bc48c72b27b84846fb71fd1e",
        "decoder_kv.ort": "193bb366492b74fc4ad338c6778e8d8eb916aaa11b5aa264f9057f4db7759486",
        "streaming_config.json": "28e83b7a28e91472692a035e0dae3116422ae43aeb2bef5ed822c44ce89b88af",
    },
    "tiny-de": {
        "frontend.model.ort": "4445bb4c2f41b0dd993999e06dc9367a0dde0d42a2e777116e7d93be102dc43d",
        "frontend.weights.ort": "233fda61d583403bbf13ea71b6ba2335fdf57eac71be85a97dcbb90a6c2f4186",
        "encoder.ort": "74610b818058e396f4b9d9ffd730cf8e36772122464d989dd3011dfa76bd6baf",
        "adapter.ort": "23b91142a35cfbc533a7f03ad8387d0b6d32856b465c6fe7a14ede44a254a345",
        "cross_kv.ort": "25e6d9d4f16569c2ede7e23a381fe7c60cc4b0f141adc88580557d4530634f17",
        "decoder_kv.ort": "768b1464074fc4fb7327e8b863fc13dcd12cb7bbe8d8e9428fa7292f7fd9ca6e",
        "streaming_config.json": "d31afd7c2dd5ee9ae3fa232312c5b42cb3e4fe1c6e9c53d885f2bea63023790a",
    },
    "small-de": {
        "frontend.model.ort": "a93453223d93aa41d21691568cde3a01125fe00710a5f7004a825e1a322d3025",
        "frontend.weights.ort": "8b417e2e0ee762e34d7163d24383823bb8bd1d037fb6966c32b3f86a3de4961f",
        "encoder.ort": "f31ef482f940e23af87906aeec986bf2e0a4862cad577bbc745264caab5a1858",
        "adapter.ort": "be438a3eb12ba3697a9e474d20f899e52d8e27b43a6fc4c4c809d2a099646744",
        "cross_kv.ort": "0c329cbf001bebbb9e34835e95676b9eb29e010405da46f65af511b8da16620e",
        "decoder_kv.ort": "7da8ac9a1da2a486158ccde88c756fd876bf7f11ef1c2ba14b80e8edcd30028c",
        "streaming_config.json": "12d16c7f5ea6734d197b79baf47914ea7e996d6fca8d303a19aca10d0617cecc",
    },
}


def copy_published_graphs(variant: Variant, destination: Path) -> None:
    """Copy the graphs to `destination`: English from the hub mirror, German from the CDN."""
    if variant.name not in SHA256:
        raise MoonshineError(
            f"No hashes are known for Moonshine's {variant.name} graphs, only for "
            f"{', '.join(SHA256)}. Continue without them."
        )
    hashes = SHA256[variant.name]
    hint = "Try again, or continue without Moonshine's published graphs."
    prefix = f"model/{variant.size}-streaming-{variant.language}/{_RELEASES[variant.language]}"
    if variant.language == "en":
        pins = {f"{prefix}/{name}": digest for name, digest in hashes.items()}
        snapshot = fetch_snapshot(Source(*ASSETS, pins), list(pins), hint)
        files = [snapshot.directory / path for path in pins]
        snapshot.build_provenance(files)
    else:
        files = [fetch_url(f"{CDN}/{prefix}/{name}", hashes[name], hint) for name in hashes]
    destination.mkdir(exist_ok=True)
    for name, file in zip(hashes, files, strict=True):
        shutil.copyfile(file, destination / name)
