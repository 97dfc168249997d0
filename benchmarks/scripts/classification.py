"""An image classifier under DDP, in the manner of torchvision's reference training. It knows nothing of `sharded`.

torchrun --nproc-per-node=2 benchmarks/scripts/classification.py --out FOLDER [--epochs 2] [--resume]
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils import data


def network():
    def stage(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())

    return nn.Sequential(stage(3, 8), stage(8, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(10, (count,), generator=generator)
    return data.TensorDataset(torch.randn(count, 3, 8, 8, generator=generator) + labels.view(-1, 1, 1, 1) / 5, labels)


def train_one_epoch(model, average, loader, optimizer, device):
    model.train()
    for image, target in loader:
        loss = nn.functional.cross_entropy(model(image.to(device)), target.to(device), label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        average.update_parameters(model)


def evaluate(model, loader, device):
    model.eval()
    totals = torch.zeros(2, device=device)
    with torch.inference_mode():
        for image, target in loader:
            totals[0] += (model(image.to(device)).argmax(1) == target.to(device)).sum()
            totals[1] += len(target)
    dist.barrier()
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


def main(args):
    on_gpu, local_rank = torch.accelerator.is_available(), int(os.environ["LOCAL_RANK"])
    device = torch.device(torch.accelerator.current_accelerator().type, local_rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.accelerator.set_device_index(local_rank)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(0)
    sampler = data.DistributedSampler(training := images(24, 1))
    loader = data.DataLoader(training, 4, sampler=sampler, num_workers=args.workers)
    test_loader = data.DataLoader(test := images(10, 2), 4, sampler=data.DistributedSampler(test, shuffle=False))

    model = network().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    schedules = [lr_scheduler.LinearLR(optimizer, 0.5, total_iters=1), lr_scheduler.CosineAnnealingLR(optimizer, 5)]
    scheduler = lr_scheduler.SequentialLR(optimizer, schedules, milestones=[1])
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[local_rank] if on_gpu else None)
    average = swa_utils.AveragedModel(model.module, device, lambda old, new, _: 0.9 * old + 0.1 * new, use_buffers=True)

    parts = {"model": model.module, "average": average, "optimizer": optimizer, "scheduler": scheduler}
    path, first_epoch = os.path.join(args.out, "checkpoint.pt"), 0
    if args.resume:
        saved = torch.load(path, map_location="cpu", weights_only=False)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first_epoch = saved["epoch"] + 1

    for epoch in range(first_epoch, args.epochs):
        sampler.set_epoch(epoch)
        train_one_epoch(model, average, loader, optimizer, device)
        scheduler.step()
        accuracy, averaged = evaluate(model, test_loader, device), evaluate(average, test_loader, device)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: accuracy {accuracy:.2f}, and {averaged:.2f} of the average")
            os.makedirs(args.out, exist_ok=True)
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"epoch": epoch, "args": args}, path)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", required=True)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--resume", action="store_true")
    main(parser.parse_args())
