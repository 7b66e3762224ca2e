"""`make demo`: race torch's `DataLoader` with one changed import, then train from a server."""

import contextlib
import sys

import torch

import loader_client
from benchmarks import dropin, inputs
from benchmarks.torchvision_baselines import Photos
from benchmarks.trial import Trial
from examples import landmarks
from loader_client import ZmqDataset
from loader_server.machine import usable_cores


def change_one_import(data: inputs.Inputs) -> None:
    print("\nOne Dataset, with Image.open and torchvision's transforms, under two imports:")
    dataset, speeds, firsts = Photos(data.list_of("photos")), [], []
    for module in (torch.utils.data, loader_client):
        torch.manual_seed(0)
        loader = module.DataLoader(
            dataset, inputs.BATCH, shuffle=True, num_workers=usable_cores(), persistent_workers=True
        )
        firsts.append([images[0].clone() for images, _ in loader])
        speeds.append(len(dataset) / min(dropin.epoch(loader)[1] for _ in range(2)))
        line = f"from {module.__name__} import DataLoader"
        print(f"{line:42}{speeds[-1]:8,.0f} images/s ({speeds[-1] / speeds[0]:.0f}x)", flush=True)
    theirs, ours = map(torch.stack, firsts)
    levels = float(((theirs - ours).abs() * torch.tensor(inputs.STD).view(3, 1, 1)).max()) * 255
    print(f"With one seed, their images differ by at most {levels:.0f} of 255 levels.\n{loader}")
    if levels > 4:
        sys.exit("The batches differ.")


def train_from_a_server(data: inputs.Inputs) -> None:
    print("\nA landmark model, trained from a ZmqDataset:", flush=True)
    torch.manual_seed(0)
    chain = [landmarks.CROP, *landmarks.AUGMENT, *landmarks.FINISH]
    with ZmqDataset(data.store("faces"), chain, batch_size=32, shuffle=True) as batches:
        model = landmarks.make_model(batches.info.num_landmarks)
        before = landmarks.error(model, batches)
        for epoch, loss in enumerate(landmarks.train(model, batches, epochs=3)):
            print(f"epoch {epoch}: loss {loss:.2f}", flush=True)
        after = landmarks.error(model, batches)
    print(f"The landmark error fell from {before:.1f} px to {after:.1f} px.")
    speeds = []
    for name, arguments in (
        ("torch's DataLoader", ("PlainFaces", data.list_of("faces"))),
        ("ZmqDataset", ("ours", data.store("faces"), "faces")),
    ):
        with contextlib.closing(Trial(*arguments)) as trial:
            speeds.append(trial.measure(data.flags.seconds)["images_per_second"])
        print(f"{name:42}{speeds[-1]:8,.0f} images/s ({speeds[-1] / speeds[0]:.0f}x)", flush=True)
    if after > before / 4:
        sys.exit("The model did not learn.")


def main() -> None:
    flags = inputs.parser(__doc__).parse_args(["--samples", "2048", *sys.argv[1:]])
    print("Drawing photos and faces. The first run also compiles the kernels.", flush=True)
    with inputs.prepared(flags) as data:
        change_one_import(data)
        train_from_a_server(data)


if __name__ == "__main__":
    main()
