"""The bundled photographs. Their authors are credited in ATTRIBUTION.md."""

from pathlib import Path

PHOTOS = Path(__file__).with_name("photos.parquet")
MODEL = "resnet18.tv_in1k"
