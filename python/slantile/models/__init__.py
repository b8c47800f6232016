"""Hugging Face language models in 4 to 8 bits. Needs the `models` extra."""

from slantile._model_settings import Settings
from slantile.models import pretrained as _pretrained  # noqa: F401 (it registers a loader)
from slantile.models.calibration import Progress, quantize
from slantile.models.loading import load
from slantile.models.storage import load_tokenizer

__all__ = ["Progress", "Settings", "load", "load_tokenizer", "quantize"]
