"""transformers' detectors with random weights, behind the layouts of jaxops."""

from unittest import mock

import numpy as np
import torch
import transformers

SWIN = {"embed_dim": 8, "depths": [2, 2, 2, 1], "num_heads": [1, 2, 2, 4], "window_size": 3}
BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 1030}
SMALL_GROUNDING = {
    "backbone_config": {"model_type": "swin", "out_indices": [2, 3, 4], **SWIN},
    "text_config": {"model_type": "bert", "intermediate_size": 24, **BERT},
    **{"d_model": 64, "num_queries": 20, "encoder_layers": 2, "decoder_layers": 3},
    **{"encoder_ffn_dim": 48, "decoder_ffn_dim": 40, "encoder_attention_heads": 4},
}
SMALL_RF = {
    "backbone_config": {
        **{"model_type": "rf_detr_dinov2", "hidden_size": 16, "num_attention_heads": 2},
        **{"num_hidden_layers": 4, "out_indices": [1, 3, 4], "num_windows": 2},
        **{"patch_size": 4, "image_size": 36},
    },
    **{"d_model": 32, "num_queries": 12, "group_detr": 3, "decoder_ffn_dim": 40},
    **{"id2label": dict(enumerate("abcde")), "dropout": 0.0, "decoder_n_points": 2},
}


def make(kind, **config):
    """Offsets, biases and gains start at 0 or near it, where a mistake in them would not show."""
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForObjectDetection")
    model = model(getattr(transformers, f"{kind}Config")(**config))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "_param" in name:
                weight.fill_(0.5)
            fan_in = weight[0].numel() if weight.ndim > 1 else 25
            weight += 0.5 * torch.randn_like(weight) / fan_in**0.5
            if name == "model.enc_output.bias":  # Or the pixels that are masked may all be chosen.
                weight.zero_()
    return model.eval()


def run(model, pixels, selected=None, targets=None, **arrays):
    """With `selected`, its proposals are those, in that order. Its own must score as well."""
    inputs = {name: torch.tensor(np.asarray(x)).long() for name, x in arrays.items()}
    if targets is not None:
        inputs["labels"] = [
            {"boxes": torch.tensor(boxes[valid]), "class_labels": torch.tensor(labels[valid])}
            for boxes, labels, valid in zip(*targets, strict=True)
        ]
    top, groups = torch.topk, []

    def forced(scores, count, dim):
        start, (best, _) = count * len(groups), top(scores, count, dim)
        groups.append(torch.tensor(np.asarray(selected[:, start : start + count])).long())
        torch.testing.assert_close(scores.gather(1, groups[-1]), best, rtol=1e-4, atol=1e-4)
        return best, groups[-1]

    with mock.patch("torch.topk", top if selected is None else forced):
        return model(torch.tensor(pixels).permute(0, 3, 1, 2).contiguous(), **inputs)
