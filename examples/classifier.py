"""A torchvision model as a graph, from a batch of photos to each one's five likeliest classes.

The service uses it. Install PyTorch and torchvision yourself, in the builds that suit your machine.
"""

import pickle

import numpy as np
import torch
import torchvision
from pytorch_stage import device_of
from torchvision.transforms.functional import center_crop, resize

from runtime import torch_task
from scheduler import Graph


class Classifier:
    def __init__(self, runner, architecture, weights=None):
        """`weights` is a file from `torch.save(model.state_dict())`. Without it they are random."""
        # These two were trained on other scaling, which torchvision undoes only if it is told to.
        options = {"transform_input": True} if architecture in ("googlenet", "inception_v3") else {}
        self.model = torchvision.models.get_model(architecture, **options)
        self.model.to(device_of(runner)).eval()
        published = torchvision.models.get_model_weights(architecture).DEFAULT  # downloads nothing
        self.recipe, self.labels = published.transforms(), published.meta.get("categories", ())
        if not hasattr(self.recipe, "crop_size") or len(self.labels) != 1000:
            raise ValueError(f"{architecture} does not classify photos")
        try:
            if weights:
                self.model.load_state_dict(torch.load(weights, "cpu", weights_only=True))
        except (RuntimeError, TypeError, EOFError, LookupError, pickle.UnpicklingError) as error:
            cause = " ".join(str(error).split())[:200]
            raise ValueError(f"{weights} is not a state dict of {architecture}: {cause}") from None

    def resized(self, image):
        """Photos are cut to one size as they are decoded, so that any of them can share a batch."""
        if max(image.size) > 8 * min(image.size):  # or resizing a sliver would take gigabytes
            image = center_crop(
                image, [min(side, 8 * min(image.size)) for side in image.size[::-1]]
            )
        image = resize(image, self.recipe.resize_size, self.recipe.interpolation)
        return np.asarray(center_crop(image, self.recipe.crop_size))

    async def open(self, runner, most, **options):
        """A function from one resized photo to its classes. Concurrent callers share a run."""
        g, (side,) = Graph(), self.recipe.crop_size
        batch = g.size(most, "batch")
        photos = g.input("photo", (batch, side, side, 3), "uint8").astype("float32") / 255
        scaled = (photos - np.float32(self.recipe.mean)) / np.float32(self.recipe.std)
        logits = g.zeros((batch, len(self.labels)), "float32")
        g.add(torch_task(self.model, scaled.transpose(0, 3, 1, 2), out=logits))
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances, classes = g.top_k(powers / powers.sum(axis=1, keepdims=True), 5)
        g.output("chances", chances)
        g.output("classes", classes)
        return (await g.compile(runner, **options)).batched(batch)
