"""Classification from class folders, in the shape of PyTorch's ImageNet example.

    python examples/classify.py shapes/train shapes/val [--loader dataloader]
    torchrun --standalone --nproc-per-node 8 examples/classify.py shapes/train shapes/val

Run it again to resume from the checkpoint. With a ZmqDataset, it resumes in mid-epoch too.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torchvision
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchvision.transforms import v2

from loader_client import ZmqDataset


def transforms(size):
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    floats.append(v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    return (
        v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), *floats]),
        v2.Compose([v2.Resize(size * 8 // 7), v2.CenterCrop(size), *floats]),
    )


def with_loader_server(flags, device):
    augment, crop = transforms(flags.size)
    common = {"batch_size": flags.batch_size, "device": device}
    train = ZmqDataset(
        flags.train, augment, shuffle=True, drop_last=True, fields=("image", "label"), **common
    )
    same_classes = ["--classes", flags.train]
    val = ZmqDataset(
        flags.val, crop, fields=("image", "label", "is_padding"), server_args=same_classes, **common
    )
    return train, val, len(train.info.classes)


def with_dataloader(flags, rank, world_size):
    augment, crop = transforms(flags.size)
    train = torchvision.datasets.ImageFolder(flags.train, augment)
    val = torchvision.datasets.ImageFolder(flags.val, crop)
    common = {
        "batch_size": flags.batch_size,
        "num_workers": 2,
        "pin_memory": torch.cuda.is_available(),
    }
    return (
        DataLoader(
            train, sampler=DistributedSampler(train, world_size, rank), drop_last=True, **common
        ),
        DataLoader(Subset(val, range(rank, len(val), world_size)), **common),
        len(train.classes),
    )


@torch.no_grad()
def validate(model, batches, device):
    """Return how many samples are right and how many there are, over all ranks."""
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for images, labels, *is_padding in batches:
        right = model(images.to(device)).argmax(1) == labels.to(device)
        right = right[~is_padding[0]] if is_padding else right
        counts[0] += right.sum()
        counts[1] += len(right)
    if dist.is_initialized():
        dist.all_reduce(counts)
    return counts.tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--loader", choices=["server", "dataloader"], default="server")
    parser.add_argument("--arch", default="resnet18")
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--checkpoint", default="runs/classify.pt")
    parser.add_argument("--save-every", type=int, default=1000, help="steps")
    flags = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ours = flags.loader == "server"
    train, val, classes = (
        with_loader_server(flags, device) if ours else with_dataloader(flags, rank, world_size)
    )

    model = torchvision.models.get_model(flags.arch, num_classes=classes).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    parts = {"model": model, "optimizer": optimizer} | ({"data": train} if ours else {})
    first_epoch = 0
    if os.path.exists(flags.checkpoint):
        saved = torch.load(flags.checkpoint, map_location=device)
        first_epoch = saved["epoch"]
        for name in parts.keys() & saved.keys():
            parts[name].load_state_dict(saved[name])
    shared = torch.nn.parallel.DistributedDataParallel(model) if world_size > 1 else model

    def save(epoch):
        if rank == 0:
            os.makedirs(os.path.dirname(flags.checkpoint) or ".", exist_ok=True)
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"epoch": epoch}, f"{flags.checkpoint}.new")
            os.replace(f"{flags.checkpoint}.new", flags.checkpoint)

    for epoch in range(first_epoch, flags.epochs):
        (train if ours else train.sampler).set_epoch(epoch)
        optimizer.param_groups[0]["lr"] = 0.1 ** (1 + epoch // 30)
        model.train()
        for step, (images, labels) in enumerate(train, 1):
            outputs = shared(images.to(device, non_blocking=True))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(outputs, labels.to(device)).backward()
            optimizer.step()
            if ours and step % flags.save_every == 0:
                save(train.state_dict()["epoch"])
        right, count = validate(model, val, device)
        save(epoch + 1)
        if rank == 0:
            print(f"epoch {epoch}: {right} of {count} right ({right / count:.1%})")
    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
