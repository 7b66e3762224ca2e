"""`ds.dataset`: the samples in use, in the shape that training loops know from a `DataLoader`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loader_client.dataset import ZmqDataset


class DatasetView:
    """It has no single samples. An `ImageFolder` that was the source lends its other attributes."""

    def __init__(self, loader: "ZmqDataset", folder: object) -> None:
        self._loader, self._folder = loader, folder

    def __len__(self) -> int:
        return self._loader.num_samples

    @property
    def classes(self) -> list[str]:
        return self._loader.info.classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    @property
    def targets(self) -> list[int]:
        return self._loader.labels().tolist()

    @property
    def samples(self) -> list[tuple[str, int]]:
        part = self._loader._epochs.settings.part
        paths = self._loader.paths(range(len(self)) if part is None else part)
        return list(zip(paths, self.targets, strict=True))

    imgs = samples

    @property
    def transform(self) -> object:
        return self._loader.transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        self._loader.transform = transform

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._folder is None:
            raise AttributeError(f"ZmqDataset's dataset has no {name!r}.")
        return getattr(self._folder, name)
