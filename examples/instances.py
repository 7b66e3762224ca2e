"""Instance masks with torchvision's Mask R-CNN: python examples/instances.py train.json val.json

The sources are COCO files, such as those that `generate.py instances` draws. The score is COCO's
mean average precision of the masks, in the original images' pixels. `--loader dataloader` runs the
same transforms in a DataLoader.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign
from torchvision.transforms import v2

from loader_client import ZmqDataset, ops, to_targets

BATCH = 4


def transforms(size):
    """Return the transforms for training, and those for scoring."""
    last = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    augment = [
        v2.ScaleJitter((size, size), (0.8, 1.6)),
        v2.RandomCrop(size, pad_if_needed=True),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
    ]
    return v2.Compose(augment + last), v2.Compose([v2.Resize((size, size)), *last])


def from_server(flags):
    """Return the loaders for training and scoring, and what makes a batch images and targets."""
    training, scoring = transforms(flags.size)
    train = ZmqDataset(
        flags.train,
        [training, ops.InstanceMasks()],
        batch_size=BATCH,
        shuffle=True,
        seed=flags.seed,
        drop_last=True,
        server_args=flags.server_args,
    )
    like_train = ["--like", flags.train, *flags.server_args]
    val = ZmqDataset(flags.val, scoring, batch_size=BATCH, server_args=like_train)
    return train, val, to_targets


def from_dataloader(flags):
    """Return the same as `from_server`, with torchvision's dataset in a DataLoader."""

    def loader(file, transform, **options):
        dataset = CocoDetection(Path(file).parent, file, transforms=transform)
        dataset = wrap_dataset_for_transforms_v2(dataset, ("image_id", "boxes", "labels", "masks"))
        return DataLoader(dataset, BATCH, collate_fn=list, **options)

    training, scoring = transforms(flags.size)
    train = loader(flags.train, training, shuffle=True, drop_last=True)
    return train, loader(flags.val, scoring), lambda rows: zip(*rows, strict=True)


def mask_rcnn(classes, size):
    """Build a model that is small enough to learn on a CPU."""
    layers = (3, 16, 3, 2), (16, 32, 3, 2), (32, 32, 3, 1), (32, 32, 3, 1)
    backbone = nn.Sequential(*(Conv2dNormActivation(*layer) for layer in layers))
    backbone.out_channels = 32
    return MaskRCNN(
        backbone,
        min_size=size,
        max_size=size,
        rpn_anchor_generator=AnchorGenerator(((size // 5, size // 3),), ((1.0,),)),
        rpn_pre_nms_top_n_train=200,
        rpn_post_nms_top_n_train=32,
        rpn_post_nms_top_n_test=32,
        box_roi_pool=MultiScaleRoIAlign(["0"], 5, 1),
        box_head=TwoMLPHead(32 * 5 * 5, 128),
        box_predictor=FastRCNNPredictor(128, classes),
        box_batch_size_per_image=32,
        box_detections_per_img=10,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 10, 1),
        mask_head=MaskRCNNHeads(32, (32,), 1),
        mask_predictor=MaskRCNNPredictor(32, 16, classes),
    )


def coco_results(found, image):
    """Yield the instances found in one image as COCO's results, at the image's original size."""
    masks = nn.functional.interpolate(
        found["masks"], (image["height"], image["width"]), mode="bilinear"
    )
    for mask, label, score in zip(masks, found["labels"], found["scores"], strict=True):
        yield {
            "image_id": image["id"],
            "category_id": int(label),
            "score": float(score),
            "segmentation": rle.encode(np.asfortranarray((mask[0] > 0.5).cpu().numpy())),
        }


@torch.no_grad()
def mask_precision(model, batches, truth, device):
    """Return the masks' mean average precision over overlaps from 0.5 to 0.95."""
    results = []
    for images, targets in batches:
        for found, target in zip(model([x.to(device) for x in images]), targets, strict=True):
            results += coco_results(found, truth.imgs[int(target["image_id"])])
    if not results:
        return 0.0
    evaluation = COCOeval(truth, truth.loadRes(results), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--loader", choices=["server", "dataloader"], default="server")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--size", type=int, default=64, help="a multiple of 32")
    parser.add_argument("--seed", type=int, default=0)
    flags, flags.server_args = parser.parse_known_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(flags.seed)

    train, val, unpack = (from_server if flags.loader == "server" else from_dataloader)(flags)
    truth = COCO(flags.val)
    model = mask_rcnn(max(truth.cats) + 1, flags.size).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, flags.epochs * len(train))
    for epoch in range(flags.epochs):
        total = 0.0
        for images, targets in map(unpack, train):
            images = [image.to(device) for image in images]
            targets = [{k: x[k].to(device) for k in ("boxes", "labels", "masks")} for x in targets]
            loss = sum(model(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(train):.3f}", flush=True)
    print(f"mask mAP is {mask_precision(model.eval(), map(unpack, val), truth, device):.3f}")


if __name__ == "__main__":
    main()
