"""transformers' SAM 2 behind the layouts of jaxops."""

import numpy as np
import torch
from torch.nn.functional import interpolate
from transformers import Sam2Model


def load(name):
    return Sam2Model.from_pretrained(name).eval().requires_grad_(False)


def encode(model, pixels):
    return model.get_image_embeddings(torch.tensor(pixels).permute(0, 3, 1, 2))


def channels_last(model, embeddings):
    """transformers has added the no-memory embedding by now; jaxops adds it when decoding."""
    fine, medium, coarse = (x.permute(0, 2, 3, 1) for x in embeddings)
    return [x.numpy() for x in (fine, medium, coarse - model.no_memory_embedding)]


def decode(model, embeddings, points=None, labels=None, box=None, mask=None, multimask=False):
    given = {"points": points, "labels": labels, "boxes": box, "masks": mask}
    out = model(
        image_embeddings=embeddings,
        multimask_output=multimask,
        **{f"input_{name}": torch.tensor(x) for name, x in given.items() if x is not None},
    )
    return [x.numpy() for x in (out.pred_masks, out.iou_scores, out.object_score_logits[..., 0])]


def preprocess(image):
    """What `Sam2ImageProcessor` does. That class itself needs torchvision."""
    planar = torch.tensor(image).permute(2, 0, 1)[None]
    resized = interpolate(planar, (1024, 1024), mode="bilinear", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((resized.permute(0, 2, 3, 1) / 255 - mean) / deviation).numpy()


def segment(model, embeddings, size, points=None, labels=None, box=None, multimask=False):
    """Masks and scores, best first, for one object in a picture of `size`."""
    scale = np.float32(1024) / np.array(size[::-1], "f4")
    logits, scores, _ = decode(
        model,
        embeddings,
        points=None if points is None else np.array([[points]], "f4") * scale,
        labels=None if labels is None else np.array([[labels]]),
        box=None if box is None else np.array([[box]], "f4") * np.tile(scale, 2),
        multimask=multimask,
    )
    masks = interpolate(torch.from_numpy(logits[0]), size, mode="bilinear") > 0
    order = np.argsort(-scores[0, 0])
    return masks[0].numpy()[order], scores[0, 0, order]
