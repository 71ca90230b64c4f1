"""Names of the ImageNet classes."""

from typing import Any


def imagenet_classes() -> dict[str, Any]:
    """Card values for the 1,000 classes: words as names; WordNet ids and unshared synonyms as aliases."""
    from timm.data.imagenet_info import ImageNetInfo
    from torchvision.models import ResNet18_Weights

    info = ImageNetInfo()
    owners: dict[str, set[int]] = {}
    for index, wordnet_id in enumerate(info.label_names()):
        description = info.label_name_to_description(wordnet_id)
        for alias in (wordnet_id, description, *description.split(", ")):
            owners.setdefault(alias, set()).add(index)
    return {
        "class_names": ResNet18_Weights.IMAGENET1K_V1.meta["categories"],
        "aliases": {alias: min(ids) for alias, ids in owners.items() if len(ids) == 1},
    }
