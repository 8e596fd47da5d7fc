"""Wrote recorded/format1.tar.xz, with jaxops 0.1.0 (commit c3c007b) on the path.

`python record_format1.py FOLDER` writes `models.safetensors`, with a model of every kind, and
`facts.npz`, with each one's leaves in their order and its results. It uses only public names, so
the tests run `CALLS` on today's models. Weights repeat with a short period, to compress well.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

import jaxops
from jaxops import models, nn

KEY, LEVELS = jax.random.key(0), ((4, 6), (2, 3))


def pattern(name, shape, dtype="f4"):
    period = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(251)
    return (np.resize(period, shape) / np.sqrt(np.prod(shape[1:]) + 3)).astype(dtype)


PIXELS, SOURCE, POINTS = (
    80 * pattern("a", (1, 32, 32, 3)),
    pattern("b", (30, 4)),
    np.full((30, 2, 2), 0.4, "f4"),
)


def tracking(sam):
    features = sam.encode(PIXELS[0])
    state, _ = sam.track(sam.track_state(32), features, 0, np.float32([[9, 20]]))
    state, masks = sam.track(state, features, 1)
    return features, masks, state.memories.values.astype("f4").mean(0)


CALLS = {
    "sam2": tracking,
    "sam2.0": tracking,
    "int8": lambda sam: sam.encode(PIXELS),
    "swin": lambda swin: swin(PIXELS),
    "dinov2": lambda dinov2: dinov2(PIXELS[:, :8, :12]),
    "naf": lambda naf: naf.upsample(PIXELS, PIXELS[:, ::8, ::8]),
    "nafs": jax.vmap(lambda naf: naf.upsample(PIXELS, PIXELS[:, ::8, ::8], 8)),
    "l2": lambda net: net(PIXELS[:, :8, :8]),
    "encoder": lambda layer: layer(SOURCE, POINTS, LEVELS),
    "decoder": lambda layer: layer(SOURCE, SOURCE, POINTS, LEVELS),
}


def _pretrained(kind, peer, **options):
    tensors = {
        name: pattern(name, x.shape)
        for name, x in peer.state_dict().items()
        if x.is_floating_point()
    }
    tensors |= {
        name: x + 3 for name, x in tensors.items() if name.endswith("score_head.proj_out.bias")
    }
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, "model.safetensors"))
        Path(folder, "config.json").write_text(json.dumps(peer.config.to_dict()))
        return kind.from_pretrained(folder, **options)


def _made():
    import transformers as hf

    from tests.models.clips import SMALL_VIDEO_CONFIG

    def sam2(int8=False, **changes):
        config = hf.Sam2VideoConfig.from_dict(json.loads(json.dumps(SMALL_VIDEO_CONFIG)) | changes)
        return _pretrained(models.Sam2, hf.Sam2VideoModel(config), int8=int8)

    def filled(model):
        def fill(path, x):
            return x if "periods" in str(path) else pattern(str(path), x.shape, x.dtype)

        return jax.tree.map_with_path(fill, model)

    def naf(key):
        return models.Naf.init(key, channels=16, heads=1, blocks=1, kernel_size=3, border="zero")

    older = (
        "enable_occlusion_spatial_embedding",
        "enable_temporal_pos_encoding_for_object_pointers",
    )
    swin = hf.SwinConfig(
        embed_dim=4, depths=[2, 1], num_heads=[1, 2], window_size=2, id2label={0: "cat", 1: '猫"'}
    )
    dinov2 = hf.Dinov2Config(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=2, patch_size=2, image_size=6
    )
    sizes, unet = (
        {"heads": 2, "levels": 2, "points": 2, "hidden": 4},
        {"channels": (8, 8, 8), "heads": (1, 1, 1)},
    )
    sam = sam2()
    return {
        "sam2": sam,
        "sam2.0": sam2(**dict.fromkeys(older, False)),
        "int8": sam2(int8=True),
        "parts": {"stage": sam.image_encoder.stages[-1], "decoder": sam.mask_decoder},
        "swin": _pretrained(models.Swin, hf.SwinForImageClassification(swin)),
        "dinov2": _pretrained(models.Dinov2, hf.Dinov2Model(dinov2)),
        "naf": filled(naf(KEY)),
        "nafs": filled(jax.vmap(naf)(jax.random.split(KEY))),
        "l2": filled(models.WindowUNet.init(KEY, 3, 3, outer_blocks=False, **unet)),
        "fp8": filled(models.WindowUNet.init(KEY, 3, 3, kind="fp8", **unet).to_fp8()),
        "encoder": filled(nn.DeformableEncoderLayer.init(KEY, 4, **sizes)),
        "decoder": filled(nn.DeformableDecoderLayer.init(KEY, 4, **sizes)),
        "hiera": filled(
            nn.WindowBlock.init(
                KEY, 4, heads=2, window=2, kind="hiera", pool_to=6, dtype="bfloat16"
            )
        ),
    }


def fingerprints(model):
    """Of each leaf's dtype and bits, in their order."""
    leaves = map(np.asarray, jax.tree.leaves(model))
    return [zlib.crc32(x.dtype.name.encode() + x.tobytes()) for x in leaves]


if __name__ == "__main__":
    folder, made = Path(sys.argv[1]), _made()
    jaxops.save(folder / "models.safetensors", made | {"step": 1500})
    facts = {f"leaves/{name}": fingerprints(model) for name, model in made.items()}
    for name, call in CALLS.items():
        results = jax.tree.leaves(jax.jit(call)(made[name]))
        facts |= {f"results/{name}/{i:02}": x for i, x in enumerate(results)}
    np.savez(folder / "facts.npz", **facts)
