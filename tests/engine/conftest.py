import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from media import pictures, png, write_video

FACTORY = """
import torch
from torch import nn

from layers import Body


class Inspector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Body(), nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))[:, 0]


def make():
    print("a model that prints")
    torch.manual_seed(0)
    return Inspector()
"""
LAYERS = """
from torch import nn


class Body(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU())
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, as the working directory: a single-logit model in two files, a table and a video."""
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "model.py").write_text(FACTORY)
    (tmp_path / "nets" / "layers.py").write_text(LAYERS)
    images = [png(image) for image in pictures(150, (16, 16))]
    pq.write_table(
        pa.table({"image": images, "label": ["good", "bad", None] * 50}), tmp_path / "parts.parquet"
    )
    write_video(tmp_path / "line.avi", count=70)
    monkeypatch.chdir(tmp_path)
    return tmp_path
