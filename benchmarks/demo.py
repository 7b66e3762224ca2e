"""`make demo`: draw faces, serve them, train a small model, and race the plain `DataLoader`."""

import contextlib
import sys

import torch

from benchmarks import inputs
from benchmarks.trial import Trial
from examples import landmarks
from loader_client import ZmqDataset


def main() -> None:
    flags = inputs.parser(__doc__).parse_args(["--samples", "1024", *sys.argv[1:]])
    print("Drawing faces. The first run also compiles the kernels.", flush=True)
    with inputs.prepared(flags) as data:
        torch.manual_seed(0)
        chain = [landmarks.CROP, *landmarks.AUGMENT, *landmarks.FINISH]
        with ZmqDataset(data.store("faces"), chain, batch_size=32, shuffle=True) as batches:
            model = landmarks.make_model(batches.info.num_landmarks)
            before = landmarks.error(model, batches)
            for epoch, loss in enumerate(landmarks.train(model, batches, epochs=6)):
                print(f"epoch {epoch}: loss {loss:.2f}", flush=True)
            after = landmarks.error(model, batches)
        print(f"The landmark error fell from {before:.1f} px to {after:.1f} px.")
        speeds = []
        for name, arguments in (
            ("DataLoader", ("PlainFaces", data.list_of("faces"))),
            ("ZmqDataset", ("ours", data.store("faces"), "faces")),
        ):
            with contextlib.closing(Trial(*arguments)) as trial:
                speeds.append(trial.measure(flags.seconds)["images_per_second"])
            print(
                f"{name}: {speeds[-1]:8,.0f} images/s ({speeds[-1] / speeds[0]:.0f}x)", flush=True
            )
    if after > before / 4:
        sys.exit("The model did not learn.")


if __name__ == "__main__":
    main()
