"""The bundled photographs. Their authors are credited in ATTRIBUTION.md."""

from pathlib import Path

PHOTOS = Path(__file__).with_name("photos.parquet")
MODEL = "resnet18.tv_in1k"
QUICK_MODEL = "mobilenetv3_small_100.lamb_in1k"
CONDITIONS = {
    "clean": "clear day",
    "fog:3": "fog",
    "gaussian_noise:3": "sensor noise",
    "motion_blur:3": "shaken camera",
}
