"""The detectors and their loss against transformers itself."""

import json

import jax
import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import jaxops
from jaxops.models import GroundingDino, RfDetr, Sam2, detection_loss
from tests.models import clips, detectors, scenes
from tests.support import relative_error

pytestmark = pytest.mark.oracle
torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
from tests.models import detector_peers as peers  # noqa: E402

IDS = np.array(
    [
        [101, 200, 1012, 202, 203, 1012, 201, 204, 1029, 102],
        [101, 202, 203, 1012, 9, 1012, 7, 102, 0, 0],
    ]
)
UNSHARED = {"decoder_bbox_embed_share": False, "decoder_cls_embed_share": False}
GROUNDING = {
    "plain": ("GroundingDino", peers.SMALL_GROUNDING),
    "mm": ("MMGroundingDino", peers.SMALL_GROUNDING | UNSHARED | {"auxiliary_loss": True}),
}


def padded_batch(height, width):
    mask = np.ones((2, height, width), bool)
    mask[1, 3 * height // 4 :] = mask[1, :, 2 * width // 3 :] = False
    return np.random.default_rng(0).standard_normal((*mask.shape, 3), "f4") * mask[..., None], mask


def assert_same(out, theirs):
    assert np.mean(out.proposal_boxes < 1) > 0.9
    logits = theirs.logits[..., : out.logits.shape[-1]].detach().numpy()
    largest = abs(logits[np.isfinite(logits)]).max()
    np.testing.assert_allclose(out.logits, logits, rtol=0, atol=1e-4 * max(1, largest / 10))
    np.testing.assert_allclose(out.boxes, theirs.pred_boxes.detach(), rtol=1e-5, atol=1e-4)


def assert_same_gradients(gradient, peer):
    tensors = {name: x.grad for name, x in peer.named_parameters(remove_duplicate=False)}
    zeros = {name: torch.zeros_like(x) for name, x in peer.state_dict().items()}
    found = {name: x for name, x in tensors.items() if x is not None}
    want = type(gradient).from_state_dict(zeros | found, peer.config).state_dict()
    largest = max(np.linalg.norm(x) for x in want.values())
    assert largest > 0
    for name, got in gradient.state_dict().items():
        error = np.linalg.norm(got - want[name])
        assert error <= 1e-3 * np.linalg.norm(want[name]) + 1e-6 * largest, name


@pytest.fixture(scope="module", params=GROUNDING)
def grounding(request, tmp_path_factory):
    kind, config = GROUNDING[request.param]
    peer, folder = peers.make(kind, **config), tmp_path_factory.mktemp(kind)
    peer.save_pretrained(folder)
    (folder / "vocab.txt").write_text(detectors.VOCABULARY, newline="\r\n")
    size = {"size": {"shortest_edge": 96, "longest_edge": 160}}
    (folder / "preprocessor_config.json").write_text(json.dumps(size))
    return GroundingDino.from_pretrained(folder), peer, folder


@pytest.fixture(scope="module")
def rf(tmp_path_factory):
    peer, folder = peers.make("RfDetr", **peers.SMALL_RF), tmp_path_factory.mktemp("rf")
    peer.save_pretrained(folder)
    return RfDetr.from_pretrained(folder), peer, folder


def test_grounding_dino_and_its_loss_on_a_padded_batch(grounding):
    (model, peer, _), (pixels, mask) = grounding, padded_batch(75, 110)
    # transformers finds the second picture's phrases only if it has as many as the first.
    targets = detectors.targets([3, 1], 3)

    def loss(model):
        out = model(pixels, IDS, IDS > 0, mask)
        return detection_loss(out, *targets), out

    (value, out), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(model)
    inputs = {"input_ids": IDS, "attention_mask": IDS > 0, "pixel_mask": mask}
    theirs = peers.run(peer, pixels, out.selected, targets, **inputs)
    assert_same(out, theirs)
    np.testing.assert_allclose(value, theirs.loss.item(), rtol=1e-5)
    theirs.loss.backward()
    assert_same_gradients(gradient, peer)


def test_rf_detr_and_its_loss_on_a_padded_batch(rf):
    (model, peer, _), (pixels, mask) = rf, padded_batch(48, 48)
    targets = detectors.targets([4, 2], 5, slots=14)  # There are more slots than queries.

    def loss(model):
        out = model(pixels, mask, training=True)
        return detection_loss(out, *targets), out

    (value, out), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(model)
    theirs = peers.run(peer.train(), pixels, out.selected, targets, pixel_mask=mask)
    peer.eval()
    assert_same(out, theirs)
    np.testing.assert_allclose(value, theirs.loss.item(), rtol=1e-5)
    theirs.loss.backward()
    assert_same_gradients(gradient, peer)


def assert_same_detections(found, theirs):
    order = np.argsort(-theirs["scores"].numpy(), kind="stable")
    assert 0 < len(found) == len(order)
    np.testing.assert_allclose(found.scores, theirs["scores"][order], atol=1e-4)
    np.testing.assert_allclose(found.boxes, theirs["boxes"][order], atol=0.05)
    return order


@pytest.mark.parametrize("grounding", ["mm"], indirect=True)
def test_detecting_phrases(grounding):
    (model, peer, _), image, phrases = (
        grounding,
        data.chelsea()[:, :420],
        ["Cats", "remote control"],
    )
    processor = transformers.GroundingDinoProcessor(
        transformers.GroundingDinoImageProcessorPil(
            size={"shortest_edge": 96, "longest_edge": 160}
        ),
        transformers.BertTokenizer({x: i for i, x in enumerate(detectors.VOCABULARY.split())}),
    )
    inputs, (pixels, mask) = processor(image, phrases, return_tensors="np"), model.preprocess(image)
    planar, ids = inputs["pixel_values"][0], inputs["input_ids"]
    assert (pixels.shape, planar.shape, mask.sum()) == ((96, 144, 3), (3, 96, 134), 96 * 134)
    np.testing.assert_allclose(pixels[:, :134], planar.transpose(1, 2, 0), atol=1e-6)
    assert model.tokenize(phrases).tolist() == [*ids[0], *[0] * 8]
    with torch.no_grad():
        out = peers.run(peer, pixels[None], input_ids=ids, pixel_mask=mask[None])
    threshold = out.logits.sigmoid().amax(-1).mean().item()
    (theirs,) = processor.post_process_grounded_object_detection(
        out, threshold=threshold, target_sizes=[image.shape[:2]]
    )
    found = model.detect(image, phrases, threshold)
    order, logits = assert_same_detections(found, theirs), out.logits[0]
    logits = logits[logits.sigmoid().amax(-1) > threshold][order]
    is_second = logits[:, 4:6].amax(-1) > logits[:, 1:3].amax(-1)
    assert found.labels == [phrases[int(x)] for x in is_second]


def test_detecting_classes(rf):
    """The processor needs torchvision, so its steps are taken here."""
    (model, peer, _), image = rf, data.chelsea()
    planar = torch.tensor(image).permute(2, 0, 1)[None] / 255
    resized = torch.nn.functional.interpolate(planar, (40, 40), mode="bilinear").permute(0, 2, 3, 1)
    pixels = ((resized.numpy() - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype("f4")
    np.testing.assert_allclose(model.preprocess(image), pixels[0], atol=1e-4)
    with torch.no_grad():
        out = peers.run(peer, pixels)
    scores, best = out.logits.sigmoid().flatten().topk(12)
    corners = transformers.image_transforms.center_to_corners_format(out.pred_boxes[0, best // 5])
    found = model.detect(image, threshold=0)
    assert_same_detections(
        found, {"scores": scores, "boxes": corners * torch.tensor([451, 300] * 2)}
    )
    assert found.labels == ["abcde"[i] for i in best % 5]


def assert_round_trips(model, peer, folder, tmp_path):
    """Changed weights reach transformers, and every form of the tensors gives the same model."""
    kind, changed = type(model), jax.tree.map(lambda x: np.asarray(x) + 1, model)
    changed.save_pretrained(tmp_path, base=folder)
    reloaded, report = type(peer).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    jaxops.save(tmp_path / "own.safetensors", changed)
    whole = kind.from_pretrained(tmp_path), jaxops.load(tmp_path / "own.safetensors")
    assert all(jax.tree.structure(x) == jax.tree.structure(model) for x in whole)
    for other in (*whole, kind.from_state_dict(reloaded.state_dict(), reloaded.config)):
        for got, want in zip(jax.tree.leaves(other), jax.tree.leaves(changed), strict=True):
            np.testing.assert_array_equal(got, want)


def test_saving_grounding_dino(grounding, tmp_path):
    assert_round_trips(*grounding, tmp_path)


def test_saving_rf_detr(rf, tmp_path):
    assert_round_trips(*rf, tmp_path)


@pytest.mark.parametrize("grounding", ["plain"], indirect=True)
def test_older_files_of_grounding_dino(grounding):
    """They have Swin's older names, buffers, and any of the copies of a shared head."""
    model, peer, _ = grounding
    tensors = {
        name.replace("bbox_embed.0", "model.decoder.bbox_embed.2"): x
        for name, x in model.state_dict().items()
    }
    swin = "model.backbone.conv_encoder.model.encoder.layers.0.blocks.0"
    tensors[f"{swin}.attention.self.relative_position_index"] = np.zeros((9, 9), int)
    tensors["model.text_backbone.embeddings.position_ids"] = np.arange(512)[None]
    loaded = GroundingDino.from_state_dict(tensors, peer.config)
    assert (
        relative_error(loaded.box_heads[0].layers[0].weight, model.box_heads[0].layers[0].weight)
        == 0
    )


@pytest.mark.exhaustive
def test_the_published_sizes(tmp_path):
    """Swin and BERT have their real weights."""
    peer, (pixels, mask) = peers.make("GroundingDino"), padded_batch(400, 534)
    swin = transformers.SwinModel.from_pretrained("microsoft/swin-tiny-patch4-window7-224")
    bert = transformers.BertModel.from_pretrained(
        "google-bert/bert-base-uncased", add_pooling_layer=False
    )
    peer.model.backbone.conv_encoder.model.swin.load_state_dict(swin.state_dict())
    peer.model.text_backbone.load_state_dict(bert.state_dict())
    out = GroundingDino.from_state_dict(peer.state_dict(), peer.config)(pixels, IDS, None, mask)
    inputs = {"input_ids": IDS, "attention_mask": IDS > 0, "pixel_mask": mask}
    with torch.no_grad():
        assert_same(out, peers.run(peer, pixels, out.selected, **inputs))

    peer, (pixels, mask) = peers.make("RfDetr", num_labels=91), padded_batch(560, 560)
    peer.save_pretrained(tmp_path)
    out = RfDetr.from_pretrained(tmp_path)(pixels, mask)
    with torch.no_grad():
        assert_same(out, peers.run(peer, pixels, out.selected, pixel_mask=mask))


@pytest.mark.exhaustive
def test_each_object_keeps_one_identity():
    """With the real SAM 2. The detector boxes whatever differs from the empty scene."""
    frames, empty = (np.stack(list(clips.photo_clip(22, x))) for x in (False, True))
    things = (frames != empty).any(-1)

    def detect(_):
        found = ndimage.find_objects(ndimage.label(things[tracker.index])[0])
        return [(x.start, y.start, x.stop, y.stop) for y, x in found if x.stop - x.start > 20]

    tracker = Sam2.from_pretrained(scenes.TINY).tracker(size=512, detect=detect, every=3)
    masks, is_low = list(map(tracker.step, frames)), np.arange(frames.shape[1])[:, None] > 145
    assert (list(masks[0]), tracker.names) == (["object-1"], ["object-1", "object-2"])
    assert not (things[17] & is_low).any() and not masks[17]["object-1"].any()
    for index in (*range(12), *range(25, 36)):
        for name, mask in masks[index].items():
            want = things[index] & (is_low == (name == "object-1"))
            assert (mask & want).sum() / (mask | want).sum() > 0.85, (index, name)
