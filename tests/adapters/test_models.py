"""Loading and exporting models."""

import os
import subprocess
import sys

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

import stream_engine as se
from stream_adapters.models.card import card_of
from stream_adapters.models.cifar_resnet import CifarResNet
from support import PLAIN, frames, normalised, same, tiny_net


def test_preprocessing_comes_with_the_weights():
    resnet = card_of(se.load_model("resnet18.a1_in1k"))
    assert (resnet.size, resnet.mean[0], resnet.crop_fraction) == ((224, 224), 0.485, 0.95)
    assert (
        resnet.class_names[0] == "tench" and resnet.aliases["n01440764"] == resnet.aliases["Tinca tinca"] == 0
    )
    assert len(set(resnet.class_names)) == 1000
    vit = se.load_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", size=64)
    assert card_of(vit).mean == (0.5, 0.5, 0.5)
    assert se.adapt(vit, "frozen").step(frames(2, size=(90, 160))).probs.shape == (2, 1000)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("resnet18", lambda: timm.create_model("resnet18", num_classes=2)),
        ("torchvision:resnet18", lambda: torchvision.models.resnet18(num_classes=1)),
        ("cifar-resnet32", lambda: CifarResNet(32, num_classes=2)),
    ],
)
def test_a_users_own_head_is_taken_from_the_weights(tmp_path, name, build):
    state = build().state_dict()
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, tmp_path / "mine.pth"
    )
    model = se.load_model(name, tmp_path / "mine.pth", size=32, class_names=["good", "bad"])
    assert same(dict(model.state_dict()), dict(state))
    assert se.adapt(model, "frozen").class_names == ["good", "bad"]


def test_torchvision_weights_bring_their_own_crop(tmp_path):
    save_file(torchvision.models.mobilenet_v2().state_dict(), tmp_path / "w.safetensors")
    names = ("torchvision:mobilenet_v2.IMAGENET1K_V1", "torchvision:mobilenet_v2")
    cards = [card_of(se.load_model(name, tmp_path / "w.safetensors")) for name in names]
    assert [card.crop_fraction for card in cards] == [224 / 256, 224 / 232]


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Payload()}, tmp_path / "w.pt")
    with pytest.raises(se.AdapterError, match="not safe to load"):
        se.load_model("cifar-resnet20", tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("resnet81", None, "Unknown model 'resnet81'. Did you mean 'resnet"),
        ("resnet18.a1_in1", None, "Did you mean 'resnet18.a1_in1k'"),
        ("torchvision:resnet19", None, "Did you mean 'resnet18'"),
        ("torchvision:resnet18.v9", None, "It has: IMAGENET1K_V1"),
        ("cifar-resnet20", None, "--weights"),
        ("cifar-resnet20", "absent.pt", "does not exist"),
        ("cifar-resnet20", "text.safetensors", "damaged"),
        ("cifar-resnet32", "20.safetensors", r"do not fit cifar-resnet32. Tensors: 60 missing"),
        ("absent.py:make", None, "does not exist"),
        ("model.py", None, "Write model.py:NAME"),
        ("model.py:mak", None, "Did you mean 'make'"),
        ("model.py:make", None, "must return a torch.nn.Module"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, name, weights, message):
    monkeypatch.chdir(tmp_path)
    save_file(CifarResNet().state_dict(), "20.safetensors")
    (tmp_path / "text.safetensors").write_text("version https://git-lfs")
    (tmp_path / "model.py").write_text("def make():\n    return 3\n")
    with pytest.raises(se.AdapterError, match=message):
        se.load_model(name, weights)


@pytest.mark.parametrize("method", ["frozen", "norm", "tent", "cotta"])
def test_exported_weights_load_into_the_original_architecture(tmp_path, method):
    from safetensors.torch import load_file

    learner = se.adapt(tiny_net(), method, **PLAIN)
    learner.step(frames(64))
    se.export(learner, tmp_path / "adapted.safetensors")
    plain = tiny_net(seed=1)
    plain.load_state_dict(load_file(tmp_path / "adapted.safetensors"))
    images = frames(3, 5)
    torch.testing.assert_close(
        plain(normalised(images)), learner.predict(images).logits, atol=1e-4, rtol=1e-4
    )


def test_exported_weights_carry_their_card(tmp_path):
    values = {"size": (20, 24), "class_names": ["ok", "scratch"], "threshold": 0.2}
    se.export(se.adapt(CifarResNet(20, 1), "frozen", **PLAIN, **values), tmp_path / "w.safetensors")
    card = card_of(se.load_model("cifar-resnet20", tmp_path / "w.safetensors"))
    assert (card.size, card.class_names, card.threshold, card.std[0]) == (
        (20, 24),
        ("ok", "scratch"),
        0.2,
        0.25,
    )


def test_note_exports_a_program_that_runs_without_this_package(tmp_path):
    learner, images = se.adapt(tiny_net(), "note", **PLAIN, size=12), frames(5, 9)
    learner.step(frames(64))
    with pytest.raises(se.AdapterError, match=r"note\.pt2"):
        se.export(learner, tmp_path / "note.safetensors")
    se.export(learner, tmp_path / "note.pt2")
    torch.save((normalised(images), learner.predict(images).logits), tmp_path / "case.pt")
    script = """
import sys, torch
sys.modules["stream_adapters"] = sys.modules["stream_engine"] = None
net, (x, expected) = torch.export.load("note.pt2").module(), torch.load("case.pt")
for count in (1, 5):
    torch.testing.assert_close(net(x[:count]), expected[:count], atol=1e-3, rtol=1e-3)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
