"""A published model's preprocessing against transformers' image processors."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fastnn.data import published_preprocessor
from fastnn.errors import UserError
from fastnn.zoo import ModelSettings, model_needs
from fastnn.zoo.published.export import image_processor

transformers = pytest.importorskip("transformers")
SQUARE = {"height": 24, "width": 24}
PROCESSORS = [
    ("vit", "ViT", {"size": {"height": 16, "width": 32}}),
    ("vit", "ViT", {"size": SQUARE, "do_normalize": False, "rescale_factor": 1 / 128}),
    ("dinov2", "Bit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
    ("dinov2", "Bit", {"size": {"shortest_edge": 31}, "crop_size": SQUARE}),
    ("dinov2", "Bit", {"size": {"shortest_edge": 34}, "crop_size": SQUARE}),
    ("resnet", "ConvNext", {"size": {"shortest_edge": 28}}),
    ("convnext", "ConvNext", {"size": {"shortest_edge": 384}}),
    ("efficientnet", "EfficientNet", {"size": SQUARE, "resample": 0, "image_std": [0.48, 0.47, 0.46]}),
    ("efficientnet", "EfficientNet", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
]


@pytest.fixture
def photo(tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (5, 8, 3), np.uint8)
    Image.fromarray(coarse).resize((96, 64), Image.Resampling.BICUBIC).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.mark.parametrize(("model_type", "name", "settings"), PROCESSORS)
def test_a_photo_is_prepared_as_its_processor_would(model_type, name, settings, photo, tmp_path):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours = published_preprocessor(tmp_path, model_needs(ModelSettings(pretrained=str(tmp_path))), ["a", "b"])
    ((_, prepared),) = ours.read([str(photo)], 1)
    one_grey_level = 1 / (255 * min(ours.std))
    for theirs in (processor, transformers.BitImageProcessorPil.from_dict(image_processor(ours))):
        np.testing.assert_allclose(prepared[0], theirs(Image.open(photo)).pixel_values[0], atol=1.1 * one_grey_level)
    with pytest.raises(UserError, match="no processor"):
        image_processor(replace(ours, fit="pad"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_processor_type": "SiglipImageProcessor"}, "SiglipImageProcessor"),
        ({"size": {"shortest_edge": 8}}, "`size: {'shortest_edge': 8}`"),
        ({"resample": 1}, "`resample: 1`"),
    ],
)
def test_preprocessing_that_cannot_be_followed_is_refused(settings, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=message):
        model_needs(ModelSettings(pretrained=str(tmp_path)))
